"""`podgc demo`: the real commands against a temporary control plane."""

import json
import os
import signal
import sys
import time
from pathlib import Path
lazy import subprocess

from podgc.cli import options
from podgc.errors import PodgcError
from podgc.util.text import pluralize
lazy from podgc.cli.render.page import Page
lazy from podgc.demo.binaries import OFFLINE_DEMO_HINT
lazy from podgc.demo.control_plane import ControlPlane, LogRequest, LogServer
lazy from podgc.demo.objects import SAMPLE_POLICY, make_pod, make_sample_cluster
lazy from podgc.demo.processes import find_free_port, kill_process, spawn_process, wait_until

_PODGC = (sys.executable, "-m", "podgc")
# An extra pod that fails while the controller runs. The override gives it a TTL of one second.
_NAMESPACE, _FAILING_POD = "etl", "import-orders"
_POLICY_OVERRIDES = f"""\
overrides:
  - {{name: brief, match: {{namespaces: [{_NAMESPACE}]}}, minAge: 1s, ttl: {{failed: 1s}}}}
"""
_FAILING_LOG = b"""\
reading orders.csv
imported 18204 of 20000 rows
ERROR row 18205: no customer has the id 77031
"""


@options.command("demo")
def run_demo() -> None:
    """Demonstrate podgc on a temporary local control plane.

    The demo never reads your kubeconfig.
    """
    try:
        _run_steps()
    except ModuleNotFoundError:
        raise PodgcError(
            f"the demo needs the sandbox extra (pip install '.[sandbox]'); or {OFFLINE_DEMO_HINT}"
        ) from None
    except TimeoutError:
        raise PodgcError(f"the demo's control plane timed out; {OFFLINE_DEMO_HINT}") from None


def _run_steps() -> None:
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    page, policy = Page(), SAMPLE_POLICY + _POLICY_OVERRIDES
    page.write_heading("1. Starting etcd and kube-apiserver on loopback", "cyan")
    with ControlPlane() as plane, LogServer(plane, _get_log) as kubelet:
        plane.seed_objects(*make_sample_cluster(time.time()))
        plane.seed_objects(
            kubelet.make_node(), make_pod(_FAILING_POD, "Running", namespace=_NAMESPACE, age=90)
        )
        before = plane.admin.list_pod_names()
        page.write_paragraph(
            f"{plane.url} holds {pluralize(len(before), 'sample pod')}. The policy:"
        )
        print(f"\n{policy}", end="")
        (plane.directory / "policy.yaml").write_text(policy)
        # The user's PODGC_ environment variables must not affect the demo.
        env = {name: value for name, value in os.environ.items() if not name.startswith("PODGC_")}
        env["PODGC_KUBECONFIG"] = str(plane.write_kubeconfig())
        env["PODGC_POLICY"] = str(plane.directory / "policy.yaml")
        env["PODGC_ARCHIVE"] = str(plane.directory / "archive")

        page.write_heading("2. podgc report", "cyan")
        _run_podgc(env, "report")
        planned = json.loads(_run_podgc(env, "report", "-o", "json", capture=True))["pods"]
        to_delete = {_FAILING_POD, *(row["name"] for row in planned if row["action"] == "delete")}

        page.write_heading("3. podgc run, with a directory as its archive", "cyan")
        log, started = plane.directory / "podgc.log", time.monotonic()
        controller = spawn_process(
            [*_PODGC, "run", "--listen", f"127.0.0.1:{find_free_port()}"], log, env
        )
        try:
            page.write_paragraph(f"Meanwhile, {_NAMESPACE}/{_FAILING_POD} fails.")
            status = f"/api/v1/namespaces/{_NAMESPACE}/pods/{_FAILING_POD}/status"
            plane.admin.request(
                "PATCH", status, {"status": make_pod("", "Failed", age=0)["status"]}
            )
            wait_until(
                lambda: controller.poll() or not to_delete & plane.admin.list_pod_names(),
                poll_interval=0.2,
            )
            controller.terminate()
            if controller.wait():
                raise PodgcError(f"the controller failed: {log.read_text()[-300:]}")
        finally:
            kill_process(controller)
        _write_log(page, log)
        deleted = pluralize(len(before - plane.admin.list_pod_names()), "pod")
        page.write_paragraph(
            f"Deleted {deleted} in {time.monotonic() - started:.0f} s, quarantine included."
        )

        page.write_heading("4. podgc report, again", "cyan")
        _run_podgc(env, "report")

        page.write_heading(f"5. podgc logs {_NAMESPACE}/{_FAILING_POD}, which is gone", "cyan")
        _run_podgc(env, "logs", f"{_NAMESPACE}/{_FAILING_POD}")
    page.write_heading(
        "The control plane is gone. Next: podgc report, on a cluster of your own.", "cyan"
    )


def _get_log(request: LogRequest) -> bytes:
    """Return the log that the stand-in kubelet serves. The demo runs no containers."""
    return _FAILING_LOG if request.pod == _FAILING_POD else f"{request.pod} has started\n".encode()


def _run_podgc(env: dict[str, str], *arguments: str, capture: bool = False) -> bytes:
    stdout = subprocess.PIPE if capture else None
    result = subprocess.run([*_PODGC, *arguments], env=env, stdout=stdout, check=False)
    if result.returncode:
        raise PodgcError(f"`podgc {arguments[0]}` failed in the demo")
    return result.stdout


def _write_log(page: Page, log: Path) -> None:
    records = (json.loads(line) for line in log.read_text().splitlines())
    first_by_rule: dict[str, list[str]] = {}
    for record in records:
        if record["event"] == "pod deleted":
            row = [record["rule"], f"{record['namespace']}/{record['pod']}", record["limit"] or ""]
            first_by_rule.setdefault(record["rule"], row)
    page.write_paragraph("From its log, the first deletion by each rule:")
    page.write_table(["RULE", "POD", "LIMIT"], list(first_by_rule.values()))
