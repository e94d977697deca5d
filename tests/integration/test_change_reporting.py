"""Each change to a pod produces an Event and a log line, even if no delete follows."""

import sys

import pytest

from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from tests.support import proxy as faults
from tests.support import runner
from tests.support.archive import Archive
from tests.support.planning import DAY
from tests.support.remedies import write_remedy_policy
from tests.support.stuck_pods import StuckPodFactory, make_job_options

PODGC_WITH_SHORT_JOB_TIMEOUT = """
from unittest import mock
from podgc.cli.main import main
mock.patch("podgc.controller.executor._JOB_TIMEOUT_SECONDS", 3).start()
main()
"""


def list_event_messages(cluster):
    return [event["message"] for event in cluster.admin.request("GET", "/api/v1/events")["items"]]


def wait_for_event(cluster, prefix):
    wait_until(lambda: any(text.startswith(prefix) for text in list_event_messages(cluster)), 15)


def test_sidecar_remedy_is_reported_when_the_job_controller_is_late(
    cluster, kubelet, tmp_path, monkeypatch
):
    monkeypatch.setattr(runner, "PODGC", (sys.executable, "-c", PODGC_WITH_SHORT_JOB_TIMEOUT))
    archive, item = (
        Archive(str(tmp_path / "archive")),
        StuckPodFactory().make_sidecar(DAY, "istio-proxy", **make_job_options()),
    )
    flags = (
        *write_remedy_policy(tmp_path, "sidecar"),
        *archive.flags,
        "--ttl-succeeded=0",
        "--min-age=0",
    )
    cluster.seed_objects(item)
    controller = cluster.start_controller(*flags).wait_until_ready()

    wait_for_event(cluster, "Phase set to Succeeded by podgc (rule stuck): sidecar since")
    (line,) = controller.get_logs("pod phase set")
    assert (line["phase"], line["newPhase"], line["stuck"]) == ("Running", "Succeeded", "sidecar")
    wait_until(lambda: controller.get_logs("pod kept: its Job has not recorded the success"), 90)
    assert (
        controller.get_logs("delete failed"),
        controller.get_metric("podgc_delete_errors_total"),
    ) == (
        [],
        0,
    )
    assert (controller.stop(), cluster.get_pod_writes()) == (0, [("patch", "p")])

    cluster.run_kubectl("patch", "pod/p", "--type=merge", '-p={"metadata": {"finalizers": null}}')
    restarted = cluster.start_controller(*flags)

    deletion = archive.wait_for("p", "deleted.json")
    assert (deletion["by"], deletion["rule"], deletion["stuck"]) == ("podgc", "ttl", "sidecar")
    assert restarted.get_logs("pod deleted")[0]["stuck"] == "sidecar"
    assert "sidecar remedy had set it to Succeeded" in archive.get_history()[0]["reason"]
    wait_for_event(cluster, "Deleted by podgc (rule ttl): the sidecar remedy had set its phase")


@pytest.mark.parametrize(
    ("verb", "effect", "confirmed"),
    [
        ("delete", faults.respond_with(403), True),
        (
            "delete",
            faults.respond_with(409, {"kind": "Status", "code": 409, "reason": "Conflict"}),
            True,
        ),
        ("patch", faults.drop_response(), False),
    ],
    ids=["delete-refused", "delete-conflicts", "patch-reply-lost"],
)
def test_orphan_phase_is_reported_without_its_delete(cluster, verb, effect, confirmed):
    cluster.seed_objects(make_pod("orphan", "Running", node="gone"))
    proxy = cluster.cleanup.enter_context(faults.Proxy(cluster.plane))
    proxy.inject(effect, verb=verb, times=1)

    controller = cluster.start_controller(
        "--node-quarantine=0", kubeconfig=proxy.write_kubeconfig()
    ).wait_until_ready()

    wait_for_event(cluster, "Phase set to Failed by podgc (rule orphaned): its node gone no longer")
    (line,) = controller.get_logs("pod phase set")
    assert (line["newPhase"], line.get("confirmed", True)) == ("Failed", confirmed)


def test_one_event_reports_phase_patch_and_delete_of_orphan(cluster):
    cluster.seed_objects(make_pod("orphan", "Running", node="gone"))

    assert cluster.run_podgc("sweep", "-A", "--yes", "--node-quarantine=0").returncode == 0

    assert list_event_messages(cluster) == [
        "Phase set to Failed. Deleted by podgc (rule orphaned): its node gone no longer exists"
    ]
