"""The controller recovers from API server restarts, compaction, throttling and 5xx responses."""

import time

import pytest

from podgc.demo.objects import make_node, make_pod
from podgc.demo.processes import kill_process, wait_until
from tests.support import proxy as faults
from tests.support.control_plane import ControlPlane
from tests.support.fault_harness import POLICY, FaultHarness
from tests.support.runner import Cluster


@pytest.fixture(scope="module")
def disruptible_plane(kubernetes_version):
    """A control plane that this module's tests may restart and compact.

    The watch cache is off, so that an etcd compaction expires old resourceVersions.
    """
    flags = ["--watch-cache=false"]
    with ControlPlane(kubernetes_version, audit=True, apiserver_flags=flags) as plane:
        yield plane


@pytest.fixture
def disruptible_cluster(disruptible_plane, tmp_path):
    with Cluster(disruptible_plane, tmp_path) as cluster:
        yield cluster


@pytest.fixture
def disruptible_harness(disruptible_cluster):
    with FaultHarness(disruptible_cluster) as harness:
        yield harness


def test_controller_recovers_after_api_server_restart(disruptible_harness):
    harness, plane = disruptible_harness, disruptible_harness.cluster.plane
    harness.seed_objects(make_node("leaving"), make_pod("orphan", "Running", node="leaving"))
    podgc = harness.start_controller()

    plane.kill_apiserver()
    harness.wait_for_metric("podgc_cache_synced", 0)
    assert podgc.get("/healthz").status == 200
    plane.start_apiserver()
    harness.seed_objects(make_pod("old"))
    harness.admin.delete(make_node("leaving"))

    assert harness.get_warnings("pods")
    harness.assert_remaining_pods()


def test_transient_403_after_reconnect_is_not_fatal(harness):
    podgc = harness.start_controller()
    forbidden = {"kind": "Status", "reason": "Forbidden", "code": 403, "message": "not yet"}

    with harness.inject(faults.respond_with(403, forbidden)):
        harness.proxy.close_connections(verb="watch")
        harness.wait_for_requests(resource="pods", status=403)
        harness.wait_for_requests(resource="nodes", status=403)
    harness.seed_objects(make_pod("old"), make_pod("orphan", "Running", node="gone"))

    harness.assert_remaining_pods()
    assert harness.get_warnings()
    assert podgc.get_metric("podgc_api_requests_total", code="403") >= 2


def test_watch_expired_by_compaction_triggers_relist(disruptible_harness):
    harness = disruptible_harness
    harness.seed_objects(
        make_node("leaving"),
        make_pod("orphan", "Running", node="leaving"),
        deleted_pod := make_pod("gone", age=0),
    )
    podgc = harness.start_controller()

    with harness.inject(faults.hold_request(), verb="watch") as fault:
        harness.proxy.close_connections(verb="watch")
        wait_until(lambda: len(fault.hits) >= 3)
        harness.seed_objects(make_pod("old"))
        harness.admin.delete(make_node("leaving"))
        harness.admin.delete(deleted_pod)
        harness.cluster.plane.etcd.compact()

    harness.assert_remaining_pods()
    harness.wait_for_metric("podgc_finished_pods", 2)
    assert podgc.get_metric("podgc_api_requests_total", verb="list") >= 4
    assert any(line["code"] == 410 for line in podgc.get_logs("watch failed"))


@pytest.mark.parametrize(
    ("paging_effect", "request_filter"),
    [
        (faults.force_json(), {}),
        (faults.respond_with(503, "no cache"), {"is_watch_cache_list": True}),
    ],
    ids=["json", "fallback"],
)
def test_list_restarts_after_continue_token_expires(
    disruptible_harness, paging_effect, request_filter
):
    """With only the first page of nodes, the pod on the last node would look like an orphan."""
    harness = disruptible_harness
    harness.seed_objects(*(make_node(f"node-{number:04}") for number in range(2100)))
    harness.seed_objects(make_pod("on-the-last-node", "Running", node="node-2099"), make_pod("old"))

    def compact(*_):
        harness.cluster.plane.etcd.compact()

    paging = harness.inject(paging_effect, resource="nodes", **request_filter)
    harness.inject(
        faults.Effect("request", compact), resource="nodes", is_continuation=True, times=1
    )
    podgc = harness.start_controller()

    harness.assert_remaining_pods("on-the-last-node", max_requests=40)
    assert paging.hits
    # After a watch cache list fails, pagination restarts from the first page.
    first_pages = harness.proxy.get_requests(resource="nodes", is_consistent_list=True, limit=500)
    assert len(first_pages) == (4 if request_filter else 2)
    assert harness.proxy.get_requests(verb="get", resource="nodes") == []
    assert podgc.get_metric("podgc_api_requests_total", verb="list", code="410") == 1


@pytest.mark.parametrize("verb", ["watch", "delete"])
def test_429_is_not_retried_before_retry_after(harness, verb):
    podgc = harness.start_controller()
    throttle = faults.respond_with(429, "Too many requests", {"Retry-After": "3"})
    fault = harness.inject(throttle, verb=verb, resource="pods", times=1)

    if verb == "watch":
        harness.proxy.close_connections(verb="watch", resource="pods")
    harness.seed_objects(make_pod("old"))

    harness.assert_remaining_pods()
    throttled, retried, *_ = harness.proxy.get_requests(
        verb=verb, resource="pods", since=fault.hits[0].received_at
    )
    assert retried.received_at - throttled.received_at >= 3
    assert podgc.get_metric("podgc_api_requests_total", code="429") == 1


@pytest.mark.parametrize(
    ("failure", "max_attempts"),
    [
        (faults.respond_with(429, "Too many requests", {"Retry-After": "2"}), 100),
        (faults.respond_with(503, "upstream connect error"), 275),
    ],
    ids=["429", "503"],
)
def test_failing_backlog_is_retried_within_qps_and_retry_after(harness, failure, max_attempts):
    podgc = harness.start_controller("--qps=50")

    with harness.inject(failure, verb="delete") as fault:
        harness.seed_objects(*(make_pod(f"old-{number}") for number in range(150)))
        wait_until(lambda: fault.hits)
        time.sleep(5)
        first_five_seconds = [
            hit for hit in fault.hits if hit.received_at < fault.hits[0].received_at + 5
        ]
        harness.wait_for_warning()

    assert len(first_five_seconds) <= max_attempts
    assert podgc.get_metric("podgc_delete_errors_total") > 0
    harness.assert_remaining_pods(max_requests=275)


@pytest.mark.parametrize(
    "failure",
    [
        faults.respond_with(500, "etcdserver: leader changed"),
        faults.respond_with(
            502, "<html>\n<h1>Bad Gateway</h1>\n" * 500, {"Content-Type": "text/html"}
        ),
    ],
    ids=["text", "html"],
)
def test_controller_recovers_from_5xx_with_non_json_body(harness, failure):
    podgc = harness.start_controller()

    # Lists fail only later, because podgc reads a pod's Namespace before it attempts a delete.
    with harness.inject(failure, verb=("get", "patch", "delete")):
        harness.seed_objects(make_pod("old"), make_pod("orphan", "Running", node="gone"))
        wait_until(lambda: podgc.get_metric("podgc_delete_errors_total") >= 2)
        with harness.inject(failure):
            harness.proxy.close_connections(verb="watch")
            harness.wait_for_requests(2, verb=("list", "watch"), status=(500, 502))

    harness.assert_remaining_pods()
    assert max(len(str(line)) for line in harness.get_warnings()) < 1000


def test_restart_completes_deletion_interrupted_between_patch_and_delete(harness):
    first = harness.start_controller()
    harness.inject(faults.hold_request(), verb="delete", name="orphan", times=1)
    orphan = make_pod("orphan", "Running", node="gone")
    harness.seed_objects(orphan)
    harness.wait_for_requests(verb="delete", name="orphan")

    kill_process(first.process)
    assert harness.admin.get(orphan)["status"]["phase"] == "Failed"
    # The restarted controller must neither wait for minAge nor patch the pod again.
    second = harness.start_controller("--min-age=20m")

    harness.assert_remaining_pods()
    assert len(harness.proxy.get_requests(verb="patch")) == 1
    assert second.get_metric("podgc_pods_deleted_total", rule="orphaned") == 1


def test_run_stays_unready_until_api_server_starts(disruptible_cluster):
    cluster = disruptible_cluster
    cluster.seed_objects(make_pod("old"), make_pod("running", "Running"))
    cluster.plane.kill_apiserver()

    podgc = cluster.start_controller(*POLICY)

    wait_until(lambda: podgc.get_logs("waiting for the API server") or podgc.process.poll())
    assert not podgc.is_ready()
    assert podgc.get("/healthz").status == 200
    cluster.plane.start_apiserver()
    cluster.wait_for_pods({"running"})
    assert "connection refused" in podgc.get_logs("waiting for the API server")[0]["error"]
