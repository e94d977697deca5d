"""Pods and nodes that change between the planning of a deletion and its write."""

import time

import pytest

from podgc.demo.objects import make_container, make_node, make_pod
from podgc.demo.processes import wait_until
from tests.support.proxy import Proxy, hold_request

TTL_FLAG = "--ttl-succeeded=1m"


def wait_for_reconcile(cluster, expected_pod_names):
    """Delete a sentinel pod through the controller, to prove that it processed earlier events."""
    cluster.seed_objects(make_pod("sentinel", annotations={"podgc/ttl": "1m"}))
    cluster.wait_for_pods(expected_pod_names)


@pytest.mark.parametrize(
    ("verb", "pod_fields"),
    [("delete", {}), ("patch", {"phase": "Running", "node": "gone"})],
    ids=["finished", "orphan"],
)
def test_pod_recreated_between_plan_and_write_survives(cluster, verb, pod_fields):
    original = make_pod("db-0", owner="StatefulSet/db", **pod_fields)
    cluster.seed_objects(original)
    with Proxy(cluster.plane) as proxy:
        with proxy.inject(hold_request(), verb=verb, name="db-0") as fault:
            controller = cluster.start_controller(
                TTL_FLAG, "--node-quarantine=0", kubeconfig=proxy.write_kubeconfig()
            )
            wait_until(lambda: fault.hits)
            cluster.admin.delete(original)
            (replacement,) = cluster.admin.create(
                make_pod("db-0", "Running", owner="StatefulSet/db")
            )
        wait_until(lambda: fault.hits[0].status)
        wait_for_reconcile(cluster, {"db-0"})
    assert fault.hits[0].status == 409
    assert cluster.admin.get(replacement) == replacement
    assert "db-0" not in {line["pod"] for line in controller.get_logs("pod deleted")}


def test_keep_added_while_delete_is_in_flight_saves_pod(cluster):
    cluster.seed_objects(make_pod("saved"))
    with Proxy(cluster.plane) as proxy:
        with proxy.inject(hold_request(), verb="delete") as fault:
            cluster.start_controller(TTL_FLAG, kubeconfig=proxy.write_kubeconfig())
            wait_until(lambda: fault.hits)
            cluster.run_kubectl("annotate", "pod", "saved", "podgc/keep=true")
        assert wait_until(lambda: fault.hits[0].status) == 409
        wait_for_reconcile(cluster, {"saved"})


def test_keep_added_to_queued_pod_cancels_delete(cluster):
    last = make_pod("last", age=100)
    cluster.seed_objects(last, *(make_pod(f"backlog-{i}") for i in range(100)))
    keep = {"metadata": {"annotations": {"podgc/keep": "true"}}}
    with Proxy(cluster.plane) as proxy:
        with proxy.inject(hold_request(), verb="delete") as fault:
            controller = cluster.start_controller(
                TTL_FLAG, kubeconfig=proxy.write_kubeconfig()
            ).wait_until_ready()
            wait_until(lambda: fault.hits and controller.get_metric("podgc_pods_due") == 101)
            cluster.admin.request("PATCH", "/api/v1/namespaces/default/pods/last", keep)
            wait_until(lambda: controller.get_metric("podgc_pods_due") == 100)
        cluster.wait_for_pods({"last"})
        wait_for_reconcile(cluster, {"last"})
    assert ("delete", "last") not in cluster.get_pod_writes()


def test_node_that_returns_within_quarantine_keeps_its_pods(cluster):
    cluster.seed_objects(make_node("flaky"), make_node("lost"))
    cluster.seed_objects(
        make_pod("retained", "Running", node="flaky"), make_pod("orphan", "Running", node="lost")
    )
    cluster.start_controller("--node-quarantine=6s").wait_until_ready()
    cluster.admin.delete(make_node("flaky"))
    time.sleep(0.5)
    cluster.admin.delete(make_node("lost"))
    assert cluster.list_pod_names() == {"retained", "orphan"}
    cluster.admin.create(make_node("flaky"))
    cluster.wait_for_pods({"retained"})
    assert cluster.get_pod_writes() == [("patch", "orphan"), ("delete", "orphan")]


def test_pod_blocked_by_finalizer_gets_exactly_one_delete(cluster):
    finalizer_fields = {"finalizers": ["example.com/hold"]}
    pods = [
        make_pod("finished", **finalizer_fields),
        make_pod("orphan", "Running", node="gone", **finalizer_fields),
    ]
    cluster.seed_objects(*pods)
    for _ in range(2):
        controller = cluster.start_controller(TTL_FLAG, "--node-quarantine=0").wait_until_ready()
        wait_until(
            lambda: all("deletionTimestamp" in cluster.admin.get(pod)["metadata"] for pod in pods)
        )
        cluster.run_kubectl(
            "label", "pods", "--all", "--overwrite", f"touched={controller.process.pid}"
        )
        wait_for_reconcile(cluster, {"finished", "orphan"})
        assert controller.stop() == 0
    writes = sorted(write for write in cluster.get_pod_writes() if write[1] != "sentinel")
    assert writes == [("delete", "finished"), ("delete", "orphan"), ("patch", "orphan")]


def test_threshold_deletes_no_excess_while_pods_keep_finishing(cluster):
    names = [f"job-{i:03}" for i in range(120)]
    cluster.seed_objects(*(make_pod(name, "Running", age=1000) for name in names))
    cluster.start_controller("--threshold=10", "--min-age=0").wait_until_ready()
    for index, name in enumerate(names):
        finished = make_pod(name, age=500 - index)
        cluster.admin.set_status(finished, finished["status"])
        assert set(names[max(index - 9, 0) :]) <= cluster.list_pod_names()
    cluster.wait_for_pods(names[-10:])
    assert sorted(cluster.get_pod_writes()) == [("delete", name) for name in names[:-10]]


def test_orphan_with_duplicate_env_names_and_ports_is_patched_and_deleted(cluster):
    duplicates = {"env": [{"name": "A", "value": "1"}] * 2, "ports": [{"containerPort": 80}] * 2}
    spec = {"containers": [make_container("main", **duplicates)]}
    cluster.admin.create(make_pod("odd", "Running", node="gone", spec=spec))
    assert cluster.run_podgc("sweep", "-A", "--yes", "--node-quarantine=0").returncode == 0
    assert cluster.get_pod_writes() == [("patch", "odd"), ("delete", "odd")]
    assert cluster.list_pod_names() == set()
