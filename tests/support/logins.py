"""Writes kubeconfigs, and compares the identities that kubectl and podgc get from them."""

import json
import os
import secrets
import subprocess
import sys

import yaml

from podgc.demo.control_plane import encode_base64
from podgc.demo.processes import wait_until
from tests.support.runner import run_podgc


class Logins:
    def __init__(self, cluster):
        self.cluster, self.plane, self.directory = cluster, cluster.plane, cluster.directory
        self.tokens = self.plane.tokens
        self.kubectl_program = self.plane.bin_directory / "kubectl"
        # podgc's output must contain none of these. Tests use "s3cret" for their own secrets.
        self.secrets = ["s3cret", *self.tokens.values()]

    def make_config(self, user=None, **cluster):
        """`cluster` overrides cluster fields, with _ in place of -. None removes a field."""
        fields = {"server": self.plane.url, "certificate_authority": str(self.plane.ca_file)}
        fields = {k.replace("_", "-"): v for k, v in (fields | cluster).items() if v is not None}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "main",
            "contexts": [{"name": "main", "context": {"cluster": "main", "user": "main"}}],
            "clusters": [{"name": "main", "cluster": fields}],
            "users": [{"name": "main", "user": user or {"token": self.tokens["podgc"]}}],
        }

    def write_kubeconfig(self, user=None, **cluster):
        return self.write_file("kube/config", self.make_config(user, **cluster))

    def write_file(self, name, content):
        """Replace the file atomically, as the kubelet does for projected volumes."""
        content = yaml.safe_dump(content) if isinstance(content, dict) else content
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        temp_file = path.with_name("temp_file")
        temp_file.write_bytes(content.encode() if isinstance(content, str) else content)
        return temp_file.replace(path)

    def issue_certificate(self, name):
        """Return the PEM certificate and key of the user `name` in system:masters."""
        issued = self.plane.certificate_authority.issue_cert(
            "client.invalid", common_name=name, organization_name="system:masters"
        )
        key = issued.private_key_pem.bytes()
        self.secrets += [key.decode().splitlines()[1], encode_base64(key)[60:120]]
        return issued.cert_chain_pems[0].bytes(), key

    def create_service_account(self):
        return ServiceAccount(self)

    def run_kubectl_whoami(self, *args, env=None):
        command = [self.kubectl_program, "--cache-dir", self.plane.directory / "kubectl", *args]
        return subprocess.run(
            [*command, "auth", "whoami", "-o", "json"],
            env=os.environ | (env or {}),
            input="",
            capture_output=True,
            text=True,
            check=False,
        )

    def run_report(self, *args, env=None):
        """Run `podgc report`, and assert that it changes no kubeconfig and prints no secret."""
        before = self._snapshot_kubeconfigs()
        result = run_podgc("report", "-o", "json", *args, env=env)
        assert self._snapshot_kubeconfigs() == before
        self.assert_no_secret(result.stdout + result.stderr)
        return result

    def assert_no_secret(self, text):
        assert "Traceback" not in text, text
        assert [secret for secret in self.secrets if secret in text] == []

    def get_identity(self, *args, env=None):
        """Return kubectl's UserInfo, after asserting that podgc's requests have the same one."""
        whoami = self.run_kubectl_whoami(*args, env=env)
        assert whoami.returncode == 0, whoami.stderr
        expected = json.loads(whoami.stdout)["status"]["userInfo"]
        event_count = len(self.get_audit_events())
        result = self.run_report(*args, env=env)
        assert result.returncode == 0, result.stderr
        for request in wait_until(lambda: self.get_audit_events()[event_count:]):
            assert _get_effective_user(request) == expected
        return expected

    def get_username(self, kubeconfig, env=None):
        return self.get_identity("--kubeconfig", kubeconfig, env=env)["username"]

    def get_error(self, kubeconfig, *args, code=2, env=None):
        """Assert that podgc exits with `code` and a one-line error, and return that line."""
        result = self.run_report("--kubeconfig", kubeconfig, *args, env=env)
        assert (result.returncode, result.stdout) == (code, ""), result.stderr
        (line,) = result.stderr.splitlines()
        return line

    def get_error_like_kubectl(self, kubeconfig, *args, code=2, env=None):
        """Like `get_error`, and also assert that kubectl fails with this kubeconfig."""
        assert self.run_kubectl_whoami("--kubeconfig", kubeconfig, *args, env=env).returncode
        return self.get_error(kubeconfig, *args, code=code, env=env)

    def get_audit_events(self, **filters):
        """Return the audit events with podgc's User-Agent, for any user."""
        events = self.cluster.get_audit_events(None, **filters)
        return [event for event in events if event.get("userAgent", "").startswith("podgc/")]

    def wait_for_deleter(self, name):
        """Wait until podgc has deleted the pod `name`, and return the username that it used."""

        def find_deleters():
            return [
                event["user"]["username"]
                for event in self.get_audit_events(verbs=["delete"])
                if event["objectRef"]["name"] == name
                and event.get("responseStatus", {}).get("code") == 200
            ]

        (deleter,) = wait_until(find_deleters, 90, poll_interval=0.2)
        return deleter

    def _snapshot_kubeconfigs(self):
        files = (path for path in self.directory.rglob("config*") if path.is_file())
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


class ServiceAccount:
    """A real ServiceAccount that is bound to cluster-admin, with a token."""

    _ACCOUNTS = "/api/v1/namespaces/default/serviceaccounts"
    _BINDINGS = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings"

    def __init__(self, logins):
        self._admin, self._name = logins.cluster.admin, f"login-{secrets.token_hex(4)}"
        self.username = f"system:serviceaccount:default:{self._name}"
        metadata = {"metadata": {"name": self._name}}
        self._admin.ensure_namespaces(["default"])
        self._admin.request("POST", self._ACCOUNTS, metadata)
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "User", "name": self.username}],
        }
        self._admin.request("POST", self._BINDINGS, metadata | binding)
        logins.cluster.cleanup.callback(
            self._admin.request, "DELETE", f"{self._BINDINGS}/{self._name}"
        )
        self.token = self._admin.create_service_account_token("default", self._name)
        logins.secrets.append(self.token.rpartition(".")[2])
        self._logins = logins

    def revoke(self):
        """Delete the account, and wait out the API server's 10 s cache of valid tokens."""
        self._admin.request("DELETE", f"{self._ACCOUNTS}/{self._name}")
        kubeconfig = self._logins.plane.write_kubeconfig(token=self.token)
        wait_until(
            lambda: (
                "Unauthorized" in self._logins.run_kubectl_whoami("--kubeconfig", kubeconfig).stderr
            ),
            poll_interval=1,
        )


def _get_effective_user(event):
    if "impersonatedUser" not in event:
        return event["user"]
    # Some versions add this group only after they have written the audit event.
    user = event["impersonatedUser"]
    groups = dict.fromkeys([*user.get("groups", ()), "system:authenticated"])
    return user | {"groups": list(groups)}


class ExecPlugin:
    """An exec credential plugin with configurable output, which records each call."""

    _SCRIPT = """\
import json, os, pathlib, sys
script = pathlib.Path(__file__)
with script.with_suffix(".calls").open("a") as calls:
    call = {"args": sys.argv[1:], "env": dict(os.environ), "has_terminal": os.isatty(0)}
    print(json.dumps(call), file=calls)
reply = json.loads(script.with_suffix(".reply").read_text())
sys.stderr.write(reply["stderr"])
sys.stdout.write(reply["stdout"])
sys.exit(reply["code"])
"""

    def __init__(self, logins, name="kube/bin/login", version="v1"):
        self._logins, self._name = logins, name
        self.api_version = f"client.authentication.k8s.io/{version}"
        self.path = logins.write_file(name, f"#!{sys.executable} -IS\n{self._SCRIPT}")
        self.path.chmod(0o755)

    def make_user(self, **fields):
        mode = {"interactiveMode": "Never"} if self.api_version.endswith("v1") else {}
        return {"exec": {"apiVersion": self.api_version, "command": str(self.path)} | mode | fields}

    def set_credential(self, *, stderr="", **status):
        reply = {"kind": "ExecCredential", "apiVersion": self.api_version, "status": status}
        self.set_output(json.dumps(reply), stderr)

    def set_output(self, stdout, stderr="", code=0):
        self._logins.write_file(
            f"{self._name}.reply", json.dumps({"stdout": stdout, "stderr": stderr, "code": code})
        )

    def get_calls(self):
        record = self.path.with_suffix(".calls")
        return list(map(json.loads, record.read_text().splitlines())) if record.exists() else []
