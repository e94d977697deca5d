"""Exec credential plugins get the same inputs from podgc as from kubectl."""

import json
import os
import pty
import subprocess
import time

import pytest

from podgc.kube.auth import exec_plugin
from podgc.kube.auth.kubeconfig import load_client_config
from podgc.kube.clock import ServerClock
from podgc.kube.errors import ApiError
from podgc.kube.transport import Transport
from podgc.util.time import format_time
from tests.support.logins import ExecPlugin
from tests.support.runner import PODGC

# The command, the version and the other fields, as each provider's own tool writes them.
PROVIDERS = {
    "eks": (
        "aws",
        "v1beta1",
        {
            "args": ["--region", "eu-west-1", "eks", "get-token", "--cluster-name", "my cluster"],
            "env": [{"name": "AWS_PROFILE", "value": "prod"}],
        },
    ),
    "gke": (
        "gke-gcloud-auth-plugin",
        "v1beta1",
        {"args": None, "env": None, "installHint": "Install it", "provideClusterInfo": True},
    ),
    "aks": (
        "kubelogin",
        "v1beta1",
        {
            "args": ["get-token", "--login", "azurecli", "--server-id", "6dae42f8"],
            "env": None,
            "interactiveMode": "IfAvailable",
            "provideClusterInfo": False,
        },
    ),
    "v1": ("login", "v1", {"provideClusterInfo": True}),
}


def prepend_to_path(directory):
    return {"PATH": f"{directory}{os.pathsep}{os.environ['PATH']}"}


def parse_call(call):
    request = json.loads(call["env"].pop("KUBERNETES_EXEC_INFO"))
    # Go serializes an absent config as null.
    request["spec"].get("cluster", {}).setdefault("config", None)
    return call, request


@pytest.mark.parametrize("provider", PROVIDERS)
def test_plugin_is_called_once_with_same_inputs_as_from_kubectl(logins, provider):
    command, version, fields = PROVIDERS[provider]
    plugin = ExecPlugin(logins, f"bin/{command}", version)
    plugin.set_credential(
        token=logins.tokens["kcm"], expirationTimestamp=format_time(time.time() + 840)
    )
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
    details = {"extensions": [extension], "tls_server_name": "localhost"} if version == "v1" else {}
    kubeconfig = logins.write_kubeconfig(plugin.make_user(command=command, **fields), **details)

    assert (
        logins.get_username(
            kubeconfig, prepend_to_path(plugin.path.parent) | {"AWS_PROFILE": "dev"}
        )
        == "kcm"
    )

    by_kubectl, by_podgc = map(parse_call, plugin.get_calls())
    assert by_podgc == by_kubectl


def test_relative_command_resolves_against_kubeconfig(logins):
    plugin = ExecPlugin(logins, "kube/bin/login")
    plugin.set_credential(token=logins.tokens["kcm"])

    assert (
        logins.get_username(logins.write_kubeconfig(plugin.make_user(command="./bin/login")))
        == "kcm"
    )


def test_path_in_plugin_env_does_not_affect_command_lookup(logins):
    plugin, same_name_plugin = ExecPlugin(logins, "bin/login"), ExecPlugin(logins, "other/login")
    plugin.set_credential(token=logins.tokens["kcm"])
    same_name_plugin.set_credential(token=logins.tokens["admin"])
    user = plugin.make_user(
        command="login", env=[{"name": "PATH", "value": str(same_name_plugin.path.parent)}]
    )

    assert (
        logins.get_username(logins.write_kubeconfig(user), prepend_to_path(plugin.path.parent))
        == "kcm"
    )


def test_plugin_can_return_client_certificate(logins):
    plugin, (certificate, key) = ExecPlugin(logins), logins.issue_certificate("carol")
    plugin.set_credential(clientCertificateData=certificate.decode(), clientKeyData=key.decode())

    assert logins.get_username(logins.write_kubeconfig(plugin.make_user())) == "carol"


def test_static_token_disables_plugin(logins):
    plugin = ExecPlugin(logins)
    plugin.set_credential(token=logins.tokens["kcm"])

    assert (
        logins.get_username(
            logins.write_kubeconfig(plugin.make_user() | {"token": logins.tokens["podgc"]})
        )
        == "podgc"
    )
    assert plugin.get_calls() == []


def test_plugin_stderr_is_forwarded_and_report_stays_valid(logins):
    plugin, prompts = ExecPlugin(logins), "Open the login page and enter the code.\n" * 10_000
    plugin.set_credential(token=logins.tokens["kcm"], stderr=prompts)
    kubeconfig = logins.write_kubeconfig(plugin.make_user())
    assert logins.get_username(kubeconfig) == "kcm"

    result = logins.run_report("--kubeconfig", kubeconfig)

    assert result.stderr.startswith(prompts)
    assert json.loads(result.stdout)["pods"] == []


FAILURES = {
    "failed with exit code 3": lambda plugin: plugin.set_output("s3cret", code=3),
    "did not print an ExecCredential": lambda plugin: plugin.set_output("Your token is s3cret"),
    "neither a token nor a certificate": lambda plugin: plugin.set_credential(),
    "only one of a certificate and its key": lambda plugin: plugin.set_credential(
        clientKeyData="s3cret"
    ),
    "returned an apiVersion other than": lambda plugin: plugin.set_output(
        json.dumps({"apiVersion": f"{plugin.api_version}beta1", "status": {"token": "s3cret"}})
    ),
    "cannot be run (Permission denied)": lambda plugin: plugin.path.chmod(0o644),
}


@pytest.mark.parametrize("expected_message", FAILURES)
def test_plugin_failure_is_reported_and_prevents_requests(logins, expected_message):
    plugin = ExecPlugin(logins)
    FAILURES[expected_message](plugin)
    user = plugin.make_user(args=["--secret=s3cret"], env=[{"name": "SECRET", "value": "s3cret"}])

    error = logins.get_error_like_kubectl(logins.write_kubeconfig(user), code=1)

    assert f"the exec credential plugin {plugin.path}" in error
    assert expected_message in error
    assert logins.get_audit_events() == []


def test_missing_plugin_error_includes_install_hint(logins):
    user = ExecPlugin(logins).make_user(
        command="no-such-plugin", installHint="Ask the\nplatform team."
    )

    error = logins.get_error_like_kubectl(logins.write_kubeconfig(user), code=1)

    assert error.endswith("no-such-plugin is not on PATH. Ask the platform team.")


def test_interactive_mode_always_fails_without_terminal(logins):
    plugin = ExecPlugin(logins)
    kubeconfig = logins.write_kubeconfig(plugin.make_user(interactiveMode="Always"))

    assert "needs a terminal" in logins.get_error_like_kubectl(kubeconfig, code=1)
    assert plugin.get_calls() == []


@pytest.mark.parametrize(("mode", "interactive"), [("IfAvailable", True), ("Never", False)])
def test_interactive_mode_matches_kubectl(logins, mode, interactive):
    plugin = ExecPlugin(logins)
    plugin.set_credential(token=logins.tokens["kcm"])
    flags = ["--kubeconfig", logins.write_kubeconfig(plugin.make_user(interactiveMode=mode))]
    whoami = [logins.kubectl_program, "auth", "whoami", "--cache-dir", logins.directory / "cache"]
    master_fd, terminal_fd = pty.openpty()
    with os.fdopen(master_fd), os.fdopen(terminal_fd) as stdin:
        for command in (whoami, [*PODGC, "report"]):
            subprocess.run([*command, *flags], stdin=stdin, capture_output=True, check=True)

    (call, request), by_podgc = map(parse_call, plugin.get_calls())
    assert by_podgc == (call, request)
    assert call["has_terminal"] == request["spec"]["interactive"] == interactive


async def test_hanging_plugin_times_out(logins, monkeypatch):
    monkeypatch.setattr(exec_plugin, "_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(exec_plugin, "_INTERACTIVE_TIMEOUT_SECONDS", 0.2)
    # The plugin's child keeps stdout open until podgc closes the read end.
    script = "(while echo; do sleep 0.1; done) & wait"
    kubeconfig = logins.write_kubeconfig(
        ExecPlugin(logins).make_user(command="sh", args=["-c", script])
    )

    with pytest.raises(ApiError, match="sh timed out"):
        await Transport(load_client_config(str(kubeconfig), None), ServerClock()).authenticate()
