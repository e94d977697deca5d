"""Read-only commands and `run --dry-run` send no write request."""

import signal

from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from tests.support import patched_podgc, runner
from tests.support.control_plane import get_object_path
from tests.support.fault_harness import POLICY
from tests.support.installation import run_cli_on_cluster
from tests.support.runner import WRITE_VERBS


def test_dry_run_client_sends_get_when_asked_to_delete(cluster, monkeypatch):
    cluster.seed_objects(old := make_pod("old"))
    command = patched_podgc.build_command(
        patched_podgc.send_delete_through_read_clients, get_object_path(old)
    )
    monkeypatch.setattr(runner, "PODGC", command)
    podgc = cluster.start_controller(*POLICY, "--dry-run").wait_until_ready()

    podgc.process.send_signal(signal.SIGUSR1)

    (record,) = wait_until(lambda: podgc.is_ready() and podgc.get_logs("delete attempted"))
    assert (record["methods"], cluster.list_pod_names()) == (["GET"], {"old"})


def test_report_explain_and_dry_run_send_no_write(cluster):
    cluster.seed_objects(make_pod("old"), make_pod("orphan", "Running", node="gone"))
    flags = "--ttl-succeeded=1m", "--node-quarantine=0"
    assert "2 to delete" in run_cli_on_cluster(cluster, "report", *flags).stdout
    explain = run_cli_on_cluster(cluster, "explain", "default/old", *flags)
    assert "due for deletion" in explain.stdout
    controller = cluster.start_controller(
        *flags, "--leader-elect", env={"PODGC_DRY_RUN": "true"}
    ).wait_until_ready()
    wait_until(lambda: len(controller.get_logs("pod would be deleted")) == 2)
    assert controller.get_metric("podgc_pods_due") == 2
    assert controller.get_metric("podgc_pods_deleted_total") == 0
    assert controller.stop() == 0
    assert cluster.get_audit_events(verbs=["list"])
    assert cluster.get_audit_events(verbs=WRITE_VERBS) == []
    assert cluster.list_pod_names() == {"old", "orphan"}
