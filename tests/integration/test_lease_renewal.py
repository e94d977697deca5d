"""The leader renews its Lease under load, and exits when it cannot."""

import fcntl
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from podgc.demo.objects import make_node, make_pod
from podgc.demo.processes import kill_process, wait_until
from tests.support import proxy as faults
from tests.support import runner
from tests.support.fault_harness import POLICY, get_pod_names, make_pods
from tests.support.webhook import Webhook, allow

LEASE_PATH = "/apis/coordination.k8s.io/v1/namespaces/default/leases/podgc"


def wait_for_renewals(cluster, podgc, count):
    renew_times = set()

    def has_renewed():
        assert podgc.process.poll() is None, "podgc has exited"
        renew_times.add(cluster.admin.request("GET", LEASE_PATH)["spec"]["renewTime"])
        return len(renew_times) > count

    wait_until(has_renewed, 30 + 10 * count, poll_interval=0.2)


@pytest.fixture
def throttled_kubeconfig(cluster):
    """A kubeconfig whose API Priority and Fairness level has one queue and about three seats."""
    admin, group = cluster.admin, "/apis/flowcontrol.apiserver.k8s.io"
    flow_control = f"{group}/{admin.request('GET', group)['preferredVersion']['version']}"
    queuing = {"queues": 1, "handSize": 1, "queueLengthLimit": 500}
    limited = {
        "nominalConcurrencyShares": 1,
        "borrowingLimitPercent": 0,
        "limitResponse": {"type": "Queue", "queuing": queuing},
    }
    wildcards = {key: ["*"] for key in ("verbs", "apiGroups", "resources", "namespaces")}
    rule = {
        "subjects": [{"kind": "User", "user": {"name": "guest"}}],
        "resourceRules": [wildcards | {"clusterScope": True}],
    }
    schema = {"priorityLevelConfiguration": {"name": "throttled"}, "matchingPrecedence": 100}
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "User", "name": "guest"}],
    }
    for path, fields in {
        "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings": binding,
        f"{flow_control}/prioritylevelconfigurations": {
            "spec": {"type": "Limited", "limited": limited}
        },
        f"{flow_control}/flowschemas": {"spec": schema | {"rules": [rule]}},
    }.items():
        admin.request("POST", path, {"metadata": {"name": "throttled"}, **fields})
        cluster.cleanup.callback(admin.request, "DELETE", f"{path}/throttled")
    wait_until(lambda: admin.request("GET", f"{flow_control}/flowschemas/throttled").get("status"))
    return cluster.plane.write_kubeconfig("guest")


class PipedController(runner.ControllerProcess):
    """A controller that logs to a 4 KiB pipe, which blocks until the test reads `pipe`."""

    def __init__(self, cluster, *args):
        fifo = cluster.directory / "pipe"
        os.mkfifo(fifo)
        descriptor = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 4096)
        self.pipe = cluster.cleanup.enter_context(os.fdopen(descriptor))
        super().__init__(
            cluster.directory, "--kubeconfig", cluster.kubeconfig, *args, log_file=fifo
        )
        self.log_file = cluster.directory / "unused.log"
        self.log_file.touch()
        cluster.cleanup.callback(kill_process, self.process)


def test_leader_renews_lease_while_deletes_saturate_its_priority_level(
    cluster, throttled_kubeconfig
):
    podgc = cluster.start_controller(
        *POLICY, "--leader-elect", "--qps=0", kubeconfig=throttled_kubeconfig
    )
    wait_until(lambda: podgc.get_logs("leading"))

    with Webhook(cluster.plane, allow(delay=2)) as webhook:
        cluster.seed_objects(*make_pods(100))
        wait_until(lambda: webhook.calls)
        wait_for_renewals(cluster, podgc, 2)

        assert podgc.get_logs("lease request failed"), "no renewal was queued behind the deletes"
        assert len(cluster.list_pod_names()) < 100
    cluster.wait_for_pods(set())
    assert podgc.get_metric("podgc_leader") == 1


def test_leader_renews_lease_while_planning_with_1000_overrides(cluster):
    """Matching every override against every orphan in one pass would outlast the Lease."""
    # Worst case for matching: only the last requirement of each selector excludes the pod.
    negated_labels = ",".join(f"!hold-{number}" for number in range(80))
    overrides = [
        {"match": {"selector": f"{negated_labels},team={number}"}} for number in range(1000)
    ]
    policy = cluster.directory / "policy.json"
    policy.write_text(json.dumps({"minAge": "24h", "nodeQuarantine": 0, "overrides": overrides}))
    recent_pods = make_pods(2000, "young", node="leaving")
    cluster.seed_objects(
        removed_node := make_node("leaving"),
        *recent_pods,
        make_pod("orphan", "Running", node="leaving"),
    )
    podgc = cluster.start_controller("--policy", policy, "--leader-elect")
    wait_until(lambda: podgc.is_ready() and podgc.get_logs("leading"), 120)

    cluster.admin.delete(removed_node)

    wait_until(lambda: podgc.get_logs("pod deleted") or podgc.process.poll(), 120)
    assert "lost the Lease" not in podgc.log_file.read_text()
    wait_for_renewals(cluster, podgc, 1)
    assert [line["pod"] for line in podgc.get_logs("pod deleted")] == ["orphan"]


def test_renewal_timeout_exits_with_one_line_error(harness):
    podgc = harness.start_controller("--leader-elect")
    wait_until(lambda: podgc.get_logs("leading"))

    harness.inject(faults.hold_request(), resource="leases")

    assert podgc.process.wait(60) == 1
    lines = podgc.log_file.read_text().splitlines()
    assert [line for line in lines if not line.startswith("{")] == [
        "podgc: lost the Lease podgc; exiting, so that another replica leads"
    ]


def test_blocked_log_pauses_deletes_but_not_renewals_or_probes(cluster):
    podgc = PipedController(cluster, *POLICY, "--leader-elect", "--qps=0").wait_until_ready()
    cluster.seed_objects(*(backlog := make_pods(250)))
    wait_until(lambda: len(cluster.list_pod_names()) < 245)

    assert podgc.get("/healthz").status == 200
    wait_for_renewals(cluster, podgc, 2)
    assert podgc.get("/readyz").status == 200
    assert podgc.get_metric("podgc_leader") == 1
    assert len(cluster.list_pod_names()) > 100

    with ThreadPoolExecutor() as pool:
        text = pool.submit(podgc.pipe.read)
        try:
            cluster.wait_for_pods(set())
        finally:
            podgc.stop()
    lines = map(json.loads, text.result().splitlines())
    logged_names = {line["pod"] for line in lines if line["event"] == "pod deleted"}
    assert logged_names == get_pod_names(backlog)
