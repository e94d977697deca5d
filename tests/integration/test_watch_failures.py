"""The controller with silent, closed, corrupted and delayed watches."""

import time

import pytest

from podgc.demo.objects import make_node, make_pod
from podgc.demo.processes import wait_until
from tests.support import proxy as faults


def get_latest_pod_watch(harness):
    """Return a list of at most one open pod watch, ignoring short watches that fetch a bookmark."""
    watches = harness.proxy.get_requests(verb="watch", resource="pods", is_open=True)
    return [watch for watch in watches if int(watch.query["timeoutSeconds"]) > 10][-1:]


def test_silent_watch_is_detected_and_replaced(harness):
    harness.start_controller()
    [silent] = wait_until(lambda: get_latest_pod_watch(harness))
    harness.inject(faults.hold_data(), connection=silent.connection)

    harness.seed_objects(make_pod("old"))

    harness.assert_remaining_pods()
    # Either a consistent read or the watch's own timeout detects the silence, but only one warns.
    [warning] = harness.get_warnings()
    assert (warning["event"], warning["resource"]) == ("watch failed", "pods")
    wait_until(lambda: get_latest_pod_watch(harness) not in ([], [silent]))


def test_watch_that_closes_immediately_is_retried_with_backoff(harness):
    harness.start_controller()

    with harness.inject(faults.respond_with(200), verb="watch", resource="pods") as fault:
        harness.proxy.close_connections(verb="watch", resource="pods")
        wait_until(lambda: len(fault.hits) >= 3)
        harness.wait_for_metric("podgc_cache_synced", 0, resource="pods")
        harness.seed_objects(make_pod("old"))

    first, second, third = (hit.received_at for hit in fault.hits[:3])
    assert second - first > 0.5
    assert third - second > 1.5
    assert harness.get_warnings("pods")
    harness.assert_remaining_pods()


def test_truncated_watch_event_is_fetched_again(harness):
    podgc = harness.start_controller()
    fault = harness.inject(faults.truncate_mid_chunk(), verb="watch", resource="pods", times=2)

    harness.seed_objects(make_pod("old"))

    harness.assert_remaining_pods()
    assert len(fault.hits) == 2
    assert harness.get_warnings("pods")
    assert podgc.get_metric("podgc_api_requests_total", verb="watch", code="error") == 2


@pytest.mark.parametrize("codec", ["protobuf", "json"])
def test_undecodable_watch_event_is_fetched_again(harness, codec):
    if codec == "json":
        harness.inject(faults.force_json())
    harness.start_controller()
    corruption = faults.rewrite(b'"ADDED"' if codec == "json" else b"ADDED", b"<html>")

    with harness.inject(corruption, verb="watch", resource="pods") as fault:
        harness.seed_objects(make_pod("old"))
        harness.wait_for_warning("sent an invalid API response")
        harness.wait_for_metric("podgc_cache_synced", 0, resource="pods")

    assert {hit.is_protobuf for hit in fault.hits} == {codec == "protobuf"}
    harness.assert_remaining_pods()


@pytest.mark.parametrize("resource", ["pods", "nodes"])
def test_nothing_is_deleted_while_watch_is_down(harness, resource):
    harness.start_controller()
    harness.seed_objects(make_pod("soon", age=0, annotations={"podgc/ttl": "6s"}))
    due_at = time.monotonic() + 6

    with harness.inject(
        faults.respond_with(503, "away"), verb=("list", "watch"), resource=resource
    ):
        harness.proxy.close_connections(verb="watch", resource=resource)
        harness.wait_for_metric("podgc_cache_synced", 0, resource=resource)
        down_since = time.monotonic()
        time.sleep(max(0, due_at + 1 - down_since))
        assert harness.proxy.get_requests(verb="delete", since=down_since) == []
        assert harness.podgc.get("/healthz").status == 200

    harness.assert_remaining_pods()


def test_pod_on_node_missing_from_stale_cache_is_retained(harness):
    harness.start_controller()

    with harness.inject(faults.hold_data(), verb="watch", resource="nodes"):
        harness.admin.create(make_node("new"), make_pod("early", "Running", node="new"))
        harness.wait_for_requests(verb="get", resource="nodes", name="new", status=200)
        harness.assert_deletes_a_new_pod()
        harness.wait_for_warning("new")

    harness.assert_remaining_pods("early")
    assert harness.proxy.get_requests(name="early") == []
    assert harness.podgc.get_metric("podgc_api_requests_total", verb="get", code="200") >= 1


def test_pod_on_node_that_recovered_during_watch_stall_is_retained(harness):
    harness.seed_objects(make_node("fenced", ready=False, out_of_service=True))
    harness.start_controller()

    with harness.inject(faults.hold_data(), verb="watch", resource="nodes"):
        harness.seed_objects(
            make_node("fenced"), make_pod("stopping", "Running", node="fenced", grace=30, age=0)
        )
        harness.wait_for_requests(verb="get", resource="nodes", name="fenced", status=200)
        harness.assert_deletes_a_new_pod()

    harness.assert_remaining_pods("stopping")
    assert harness.get_warnings("fenced")
    assert harness.proxy.get_requests(name="stopping") == []


def test_node_that_returns_after_live_check_keeps_its_new_pods(harness):
    harness.start_controller()

    with harness.inject(faults.hold_data(), verb="watch", resource="nodes"):
        with harness.inject(faults.hold_response(), verb="get", resource="nodes") as fault:
            harness.seed_objects(make_pod("orphan", "Running", node="back"))
            wait_until(lambda: fault.hits)
            harness.seed_objects(make_node("back"), make_pod("new-pod", "Running", node="back"))
            harness.assert_deletes_a_new_pod()
        harness.assert_deletes_a_new_pod()

    harness.assert_remaining_pods("new-pod")
    assert harness.proxy.get_requests(name="new-pod") == []


def test_pods_replaced_or_protected_during_watch_stall_are_retained(harness):
    harness.start_controller()

    with harness.inject(faults.hold_request(), verb="delete") as held_deletes:
        harness.seed_objects(make_pod("replaced"), protected := make_pod("protected"))
        wait_until(lambda: len(held_deletes.hits) == 2)
        watch_stall = harness.inject(faults.hold_data(), verb="watch", resource="pods")
        protected["metadata"]["annotations"]["podgc/keep"] = "true"
        harness.seed_objects(make_pod("replaced", "Running"), protected)
    harness.wait_for_requests(2, verb="delete", status=409)
    watch_stall.remove()

    harness.assert_remaining_pods("replaced", "protected")
    assert len(harness.proxy.get_requests(name=("replaced", "protected"))) == 2
    assert harness.podgc.get_metric("podgc_api_requests_total", verb="delete", code="409") == 2
