"""Runs the podgc command against a sandbox, and reads its logs, metrics and audit events."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from podgc.demo.objects import make_node
from podgc.demo.processes import find_free_port, kill_process, spawn_process, wait_until

PODGC = (sys.executable, "-m", "podgc")
WRITE_VERBS = ("create", "update", "patch", "delete", "deletecollection")


def run_podgc(*args, env=None, stdin=""):
    return subprocess.run(
        [*PODGC, *map(str, args)],
        env=os.environ | (env or {}),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=180,
        check=False,
    )


class ControllerProcess:
    """A `podgc run` process.

    `env` replaces the process environment, and `program` replaces the `python -m podgc` command.
    """

    def __init__(self, directory, *args, env=None, program=None, log_file=None):
        self.address = f"127.0.0.1:{find_free_port()}"
        self.log_file = log_file or directory / f"podgc-{secrets.token_hex(4)}.log"
        command = [*(program or PODGC), "run", "--listen", self.address, *args]
        self.process = spawn_process(list(map(str, command)), self.log_file, env)

    def get(self, path):
        return urllib3.request("GET", f"http://{self.address}{path}", retries=False, timeout=30)

    def is_ready(self):
        assert self.process.poll() is None, self.log_file.read_text()
        try:
            return self.get("/readyz").status == 200
        except urllib3.exceptions.HTTPError:
            return False

    def wait_until_ready(self):
        wait_until(self.is_ready)
        return self

    def get_metric(self, name, **labels):
        """Return the sum of the samples of metric `name` that have all of `labels`."""
        families = text_string_to_metric_families(self.get("/metrics").data.decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            sample.value
            for sample in samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def get_logs(self, event=None):
        complete_lines = self.log_file.read_text().split("\n")[:-1]
        records = [json.loads(line) for line in complete_lines if line.startswith("{")]
        return [record for record in records if event in (None, record["event"])]

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(30)


class Cluster:
    """One test's view of a control plane. On exit, kills the controllers that the test started."""

    def __init__(self, plane, directory):
        self.plane, self.admin, self.seed_objects = plane, plane.admin, plane.seed_objects
        self.directory = directory
        self.kubeconfig = plane.write_kubeconfig()
        self.cleanup = contextlib.ExitStack()

    def __enter__(self):
        self.directory.mkdir(exist_ok=True)
        for resource in ("pods", "minions", "events", "leases"):
            self.plane.etcd.delete_prefix(f"/registry/{resource}")
        self.seed_objects(make_node("node-1"))
        self._audit_start = self.plane.audit_log.stat().st_size
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def run_podgc(self, command, *args, kubeconfig=None, **options):
        return run_podgc(command, "--kubeconfig", kubeconfig or self.kubeconfig, *args, **options)

    def start_controller(self, *args, kubeconfig=None, env=None):
        kubeconfig_flags = "--kubeconfig", kubeconfig or self.kubeconfig
        controller = ControllerProcess(
            self.directory, *kubeconfig_flags, *args, env=os.environ | (env or {})
        )
        self.cleanup.callback(kill_process, controller.process)
        return controller

    def run_kubectl(self, *args, stdin=None):
        kubeconfig = self.plane.write_kubeconfig("admin")
        flags = ["--kubeconfig", kubeconfig, "--cache-dir", self.plane.directory / "kubectl"]
        command = [self.plane.bin_directory / "kubectl", *flags, *args]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def create_user_with_rules(self, verbs, resources, namespace=None):
        """Grant the user `guest` `verbs` on `resources` for this test, and return its kubeconfig.

        The permissions apply in `namespace`, or cluster-wide if that is None.
        """
        kind, namespace_flags = ("role", ["-n", namespace]) if namespace else ("clusterrole", [])
        name = f"guest-{secrets.token_hex(4)}"
        for rbac_kind, *flags in (
            (kind, f"--verb={verbs}", f"--resource={resources}"),
            (f"{kind}binding", f"--{kind}={name}", "--user=guest"),
        ):
            self.run_kubectl("create", rbac_kind, name, *flags, *namespace_flags)
            self.cleanup.callback(self.run_kubectl, "delete", rbac_kind, name, *namespace_flags)
        return self.plane.write_kubeconfig("guest")

    def list_pod_names(self):
        return self.admin.list_pod_names()

    def wait_for_pods(self, names, timeout=60):
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: self.list_pod_names() == set(names), timeout, poll_interval=0.1)
        assert self.list_pod_names() == set(names)

    def get_audit_events(self, user="podgc", *, verbs=None, resource=None):
        """Return one audit event per request that `user` (None: any user) sent during this test."""
        with self.plane.audit_log.open("rb") as log:
            log.seek(self._audit_start)
            events = [json.loads(line) for line in log if line.endswith(b"\n")]
        # Exclude watches that an earlier test opened and that ended during this test.
        received_ids = {event["auditID"] for event in events if event["stage"] == "RequestReceived"}
        # Keep the last stage of each request, which has the request body and the response status.
        return [
            event
            for event in {event["auditID"]: event for event in events}.values()
            if event["auditID"] in received_ids
            and user in (None, event["user"].get("username"))
            and (verbs is None or event["verb"] in verbs)
            and resource in (None, event.get("objectRef", {}).get("resource"))
        ]

    def get_pod_writes(self, user="podgc"):
        """Return (verb, pod name) for each pod write by `user`, in order of arrival."""
        writes = self.get_audit_events(user, verbs=WRITE_VERBS, resource="pods")
        return [(write["verb"], write["objectRef"].get("name")) for write in writes]
