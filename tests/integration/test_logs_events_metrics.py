"""The controller's log lines, Kubernetes Events, metrics and health endpoint."""

import secrets
import signal

from podgc.controller.telemetry.health import HEARTBEAT_TIMEOUT_SECONDS
from podgc.demo.objects import make_node, make_pod
from podgc.demo.processes import wait_until
from tests.support import patched_podgc, runner
from tests.support.control_plane import AdminError
from tests.support.fault_harness import CONTROL_PODS, POLICY, make_pods
from tests.support.proxy import Proxy, hold_request


def test_deletion_is_logged_in_one_line_with_diagnostics(cluster, tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_text("overrides: [{name: oom, match: {exitCodes: [137]}, ttl: {failed: 10m}}]")
    killed_pod = make_pod("killed", "Failed", exit_code=137, owner="Job/train", namespace="ml")
    cluster.seed_objects(killed_pod)
    controller = cluster.start_controller("--policy", policy)
    (line,) = wait_until(lambda: controller.get_logs("pod deleted"))
    assert line | {"time": None} == {
        "event": "pod deleted",
        "level": "info",
        "time": None,
        "namespace": "ml",
        "pod": "killed",
        "uid": killed_pod["metadata"]["uid"],
        "owner": "Job/train",
        "node": "node-1",
        "rule": "ttl",
        "limit": "ttl.failed=10m",
        "limitSource": "override oom",
        "phase": "Failed",
        "status": "Error",
        "outcome": "failed",
        "finishedAt": killed_pod["status"]["conditions"][0]["lastTransitionTime"],
        "reason": None,
        "message": None,
        "terminationMessage": None,
        "exits": [{"container": "main", "code": 137, "reason": "Error", "sidecar": False}],
    }
    assert controller.get_logs("started")[0]["policy"] == str(policy)


def test_only_node_rules_create_events_and_blocked_event_delays_no_delete(cluster):
    cluster.seed_objects(
        make_pod("expired"), *(make_pod(f"orphan-{i}", "Running", node="gone") for i in range(2))
    )
    with Proxy(cluster.plane) as proxy:
        with proxy.inject(hold_request(), resource="events"):
            cluster.start_controller(
                "--ttl-succeeded=1m", "--node-quarantine=0", kubeconfig=proxy.write_kubeconfig()
            )
            cluster.wait_for_pods(set())

        def list_events():
            return cluster.admin.request("GET", "/api/v1/namespaces/default/events")["items"]

        wait_until(lambda: len(list_events()) == 2)
    event_subjects = {(event["involvedObject"]["name"], event["reason"]) for event in list_events()}
    assert event_subjects == {("orphan-0", "Orphaned"), ("orphan-1", "Orphaned")}


def test_gauges_track_cluster_and_reset_to_zero(cluster):
    blocked_pod = make_pod("held", grace=0, finalizers=["example.com/hold"], namespace="a")
    cluster.seed_objects(
        blocked_pod,
        make_pod("evicted", "Failed", reason="Evicted", namespace="a"),
        make_node("other"),
    )
    controller = cluster.start_controller().wait_until_ready()
    wait_until(lambda: controller.get_metric("podgc_stuck_pods", namespace="a", cause="finalizer"))
    assert controller.get_metric("podgc_finished_pods", namespace="a", outcome="disrupted") == 1
    assert controller.get("/healthz").status == 200
    cluster.plane.etcd.delete_prefix("/registry/pods")
    wait_until(lambda: not controller.get_metric("podgc_stuck_pods"))
    wait_until(lambda: not controller.get_metric("podgc_finished_pods"))
    assert (
        b'podgc_finished_pods{namespace="a",outcome="disrupted"} 0'
        in controller.get("/metrics").data
    )


def test_namespace_exports_only_series_for_existing_pods(cluster):
    cluster.seed_objects(make_pod("web", "Running", namespace="quiet"), make_pod("recent", age=0))
    podgc = cluster.start_controller(*POLICY).wait_until_ready()

    series = podgc.get("/metrics").data.decode().splitlines()

    assert [line for line in series if "namespace=" in line] == [
        'podgc_finished_pods{namespace="default",outcome="succeeded"} 1.0'
    ]


def test_events_rejected_by_terminating_namespace_log_no_warning(harness):
    namespace, admin = f"leaving-{secrets.token_hex(4)}", harness.admin
    path = f"/api/v1/namespaces/{namespace}"
    admin.ensure_namespaces([namespace])
    admin.request("DELETE", path)
    finalized = {"metadata": {"name": namespace}, "spec": {"finalizers": []}}
    harness.cluster.cleanup.callback(admin.request, "PUT", f"{path}/finalize", finalized)

    def is_rejecting_creates():
        try:
            admin.request("POST", f"{path}/configmaps?dryRun=All", {"metadata": {"name": "probe"}})
        except AdminError as error:
            return error.code == 403
        return False

    wait_until(is_rejecting_creates)
    podgc = harness.start_controller()
    harness.seed_objects(*make_pods(3, "orphan", "Running", namespace=namespace, node="gone"))

    harness.wait_for_requests(3, resource="events", status=403)
    harness.cluster.wait_for_pods(CONTROL_PODS)
    assert podgc.stop() == 0
    assert harness.get_warnings() == []


def test_healthz_fails_and_names_hung_loop(cluster, monkeypatch):
    monkeypatch.setattr(
        runner, "PODGC", patched_podgc.build_command(patched_podgc.block_node_requests)
    )
    podgc = cluster.start_controller(*POLICY).wait_until_ready()
    assert podgc.get("/healthz").status == 200

    for _ in range(2 * HEARTBEAT_TIMEOUT_SECONDS // patched_podgc.SECONDS_PER_SIGNAL):
        podgc.process.send_signal(signal.SIGUSR1)
        response = podgc.get("/healthz")

    assert (response.status, response.data) == (503, b"not ok: nodes informer has stopped\n")
