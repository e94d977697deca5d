"""Deletes are blocked while a cache that the decision depends on (Namespaces, nodes, pods) is
stale.
"""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from podgc.cache.freshness import MAX_AGE_SINGLE_POD_SECONDS
from podgc.demo.objects import make_node, make_pod
from podgc.demo.processes import wait_until
from tests.support import proxy as faults
from tests.support.archive import write_policy
from tests.support.fault_harness import CONTROL_PODS
from tests.support.objects import add_owner
from tests.support.stuck_pods import StuckPodFactory

LEASES_PATH = "/apis/coordination.k8s.io/v1/namespaces/default/leases"


def set_keep(harness, namespace, value="true"):
    patch = {"metadata": {"annotations": {"podgc/keep": value}}}
    harness.admin.request("PATCH", f"/api/v1/namespaces/{namespace}", patch)


def get_written_pod_names(harness):
    return {exchange.name for exchange in harness.proxy.get_requests(verb=("delete", "patch"))}


@pytest.fixture
def namespace(harness):
    """A new Namespace with one running pod, `resident`."""
    name = f"stale-{secrets.token_hex(4)}"
    harness.seed_objects(make_pod("resident", "Running", namespace=name))
    return name


@pytest.mark.parametrize("stall", ["connection", "watch cache"])
def test_run_keeps_pods_while_namespace_watch_is_stalled(lagging_server, harness, namespace, stall):
    if stall == "watch cache":
        # Consistent reads reach the healthy server, so neither the object count nor the
        # resourceVersion reveals the stall.
        harness.inject(faults.route_to(lagging_server), verb="watch", resource="namespaces")
        harness.inject(
            faults.route_to(lagging_server), is_watch_cache_list=True, resource="namespaces"
        )
    podgc = harness.start_controller()
    # The watch delivers an event just before it stalls.
    set_keep(harness, namespace, "false")

    with (
        lagging_server.stalled()
        if stall == "watch cache"
        else harness.inject(faults.hold_data(), verb="watch", resource="namespaces")
    ):
        set_keep(harness, namespace)
        harness.seed_objects(
            make_pod("expired", namespace=namespace),
            make_pod("orphan", "Running", namespace=namespace, node="gone"),
            make_pod("unscheduled", "Pending", namespace=namespace, node=None, grace=30),
        )
        wait_until(
            lambda: get_written_pod_names(harness) or podgc.get_metric("podgc_pods_due") == 3
        )
        harness.assert_deletes_a_new_pod()
        assert get_written_pod_names(harness) == {"canary"}

    harness.wait_for_metric("podgc_pods_due", 0)
    assert get_written_pod_names(harness) == {"canary"}
    set_keep(harness, namespace, None)
    harness.cluster.wait_for_pods(CONTROL_PODS | {"resident"})


def test_run_keeps_pod_while_namespace_poll_hangs(harness, namespace):
    kubeconfig = harness.proxy.write_kubeconfig()
    flags = "--ttl-succeeded=30m", "--min-age=0", "-n", namespace
    harness.podgc = harness.cluster.start_controller(
        *flags, kubeconfig=kubeconfig
    ).wait_until_ready()

    with harness.inject(faults.hold_response(), resource="namespaces") as fault:
        wait_until(lambda: fault.hits)
        set_keep(harness, namespace)
        harness.seed_objects(make_pod("expired", namespace=namespace))
        wait_until(lambda: get_written_pod_names(harness) or len(fault.hits) > 2)

    harness.wait_for_metric("podgc_pods_due", 0)
    assert get_written_pod_names(harness) == set()
    set_keep(harness, namespace, None)
    harness.cluster.wait_for_pods(CONTROL_PODS | {"resident"})


def test_sweep_keeps_pod_while_namespace_watch_is_stalled(harness, namespace):
    harness.seed_objects(make_pod("expired", namespace=namespace), make_pod("unprotected"))

    with (
        ThreadPoolExecutor() as executor,
        harness.inject(faults.hold_data(), verb="watch", resource="namespaces"),
    ):
        # Nodes are listed last, so the sweep has listed the Namespaces and cannot delete yet.
        with harness.inject(faults.hold_request(), verb="list", resource="nodes") as fault:
            sweep = executor.submit(harness.run_sweep)
            wait_until(lambda: fault.hits)
            set_keep(harness, namespace)
        wait_until(lambda: get_written_pod_names(harness) or sweep.done(), 60)
        time.sleep(0.5)

    assert "Traceback" not in sweep.result().stderr
    assert get_written_pod_names(harness) == {"unprotected"}


def test_sweep_fails_for_pod_whose_namespace_cannot_be_confirmed(harness):
    harness.seed_objects(make_pod("expired"))
    failure = faults.respond_with(500, "internal error")

    def fail_read_by_name(exchange, *args):
        is_by_name = "metadata.name" in exchange.query.get("fieldSelector", "")
        return failure.apply(exchange, *args) if is_by_name else None

    with harness.inject(faults.Effect("request", fail_read_by_name), resource="namespaces"):
        result = harness.run_sweep()

    assert (result.returncode, get_written_pod_names(harness)) == (1, set())
    assert "no consistent read confirmed the caches" in result.stdout


def test_threshold_waits_while_another_namespace_is_stale(harness, namespace):
    set_keep(harness, namespace)
    harness.seed_objects(make_pod("oldest", namespace=namespace, age=60))
    podgc = harness.start_controller("--threshold=2")

    with harness.inject(faults.hold_data(), verb="watch", resource="namespaces"):
        set_keep(harness, namespace, None)
        time.sleep(6.5)
        harness.seed_objects(make_pod("older", age=30), make_pod("newer", age=10))
        wait_until(lambda: get_written_pod_names(harness) or podgc.get_metric("podgc_pods_due"))
        time.sleep(1)
        assert get_written_pod_names(harness) == set()

    harness.cluster.wait_for_pods(CONTROL_PODS | {"resident", "newer"})


def test_backlog_in_many_namespaces_is_checked_with_one_list(harness):
    harness.seed_objects(
        *(make_pod(f"old-{index}", namespace=f"backlog-{index}") for index in range(40))
    )

    harness.start_controller()

    harness.cluster.wait_for_pods(CONTROL_PODS)
    reads = harness.proxy.get_requests(is_consistent_list=True, resource="namespaces", limit=None)
    assert reads[0].query == {}
    assert reads[0].received_at < harness.proxy.get_requests(verb="delete")[0].received_at


def assert_delete_waits_for_node_watch(harness, *pods):
    with harness.inject(faults.hold_data(), verb="watch", resource="nodes"):
        # An update, which leaves the node count unchanged.
        harness.seed_objects(make_node("node-1", ready=False))
        time.sleep(MAX_AGE_SINGLE_POD_SECONDS + 0.5)
        harness.seed_objects(*pods)
        wait_until(
            lambda: (
                harness.proxy.get_requests(verb="delete")
                or harness.podgc.get_metric("podgc_pods_due")
            )
        )
        time.sleep(1)
        assert harness.proxy.get_requests(verb="delete") == []


def test_cap_waits_while_node_watch_is_stalled(harness):
    harness.start_controller("--max-per-namespace=2")
    ages = {"oldest": 9, "middle": 6, "newest": 3}

    assert_delete_waits_for_node_watch(
        harness, *(make_pod(name, namespace="capped", age=age) for name, age in ages.items())
    )

    harness.cluster.wait_for_pods(CONTROL_PODS | {"middle", "newest"})


def test_remedy_waits_while_node_watch_is_stalled(harness, tmp_path):
    harness.start_controller(*write_policy(tmp_path, "remedies: [{cause: crash-loop, after: 1m}]"))

    assert_delete_waits_for_node_watch(
        harness, StuckPodFactory().make_crash_loop(86400, 300, name="looping")
    )

    harness.wait_for_metric("podgc_pods_due", 0)
    assert harness.proxy.get_requests(verb="delete") == []


def hold_lease(harness):
    """Give the Lease to another holder, so that podgc plans deletions but does not send them."""
    spec = {"holderIdentity": "another", "leaseDurationSeconds": 600}
    harness.admin.request("POST", LEASES_PATH, {"metadata": {"name": "podgc"}, "spec": spec})


def assert_no_delete_after_takeover(harness):
    """Release the Lease, and assert that podgc withdraws its due pods without deleting any."""
    harness.admin.request("PATCH", f"{LEASES_PATH}/podgc", {"spec": {"holderIdentity": ""}})
    wait_until(
        lambda: (
            harness.proxy.get_requests(verb="delete")
            or not harness.podgc.get_metric("podgc_pods_due")
        )
    )
    assert harness.proxy.get_requests(verb="delete") == []


@pytest.mark.parametrize("added_pod_names", [[], ["added"]], ids=["fewer-pods", "same-pod-count"])
def test_cap_blocks_deletes_while_pod_watch_is_stale(lagging_server, harness, added_pod_names):
    capped = [
        make_pod(name, namespace="capped", age=age) for name, age in (("a", 9), ("b", 6), ("c", 3))
    ]
    harness.seed_objects(*capped)
    hold_lease(harness)
    route = harness.inject(faults.route_to(lagging_server), verb="watch", resource="pods")
    harness.start_controller("--max-per-namespace=2", "--leader-elect")
    harness.wait_for_metric("podgc_pods_due", 1)

    with lagging_server.stalled():
        harness.admin.delete(capped[2])
        for name in added_pod_names:
            harness.seed_objects(make_pod(name, "Running"))
        # Wait until the last consistent read is older than the 2 s that a cap accepts.
        time.sleep(2.5)
        assert_no_delete_after_takeover(harness)
        route.remove()
        harness.wait_for_metric("podgc_finished_pods", 2, namespace="capped")

    harness.proxy.close_connections(verb="watch", resource="pods")
    harness.assert_remaining_pods("a", "b", *added_pod_names)


def test_ttl_retains_pod_that_gained_dependent_while_pod_watch_is_stale(lagging_server, harness):
    harness.seed_objects(driver := make_pod("driver"))
    hold_lease(harness)
    route = harness.inject(faults.route_to(lagging_server), verb="watch", resource="pods")
    harness.start_controller("--leader-elect")
    harness.wait_for_metric("podgc_pods_due", 1)

    with lagging_server.stalled():
        harness.seed_objects(add_owner(driver, make_pod("executor", "Running")))
        time.sleep(MAX_AGE_SINGLE_POD_SECONDS + 0.5)
        assert_no_delete_after_takeover(harness)
        route.remove()

    harness.proxy.close_connections(verb="watch", resource="pods")
    harness.assert_remaining_pods("driver", "executor")
