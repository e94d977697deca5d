"""`podgc_pods_blocked` and the leader's status say why a due pod is not being deleted."""

from podgc.controller.attempt import BlockReason
from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from podgc.installation.lease_annotations import LAST_LIVE, parse_leader_status
from tests.support.installation import (
    create_lease,
    get_approval_hash,
    get_lease_annotations,
    run_cli_on_cluster,
)

REASONS = set(BlockReason) - {BlockReason.NOT_SELECTED}


def wait_for_blocked(cluster, controller, expected):
    def get_metric_counts():
        counts = {r: controller.get_metric("podgc_pods_blocked", reason=r) for r in REASONS}
        return {reason: count for reason, count in counts.items() if count}

    def get_status_counts():
        status = parse_leader_status(get_lease_annotations(cluster))
        return status and status.blocked

    wait_until(lambda: get_status_counts() == expected)
    wait_until(lambda: get_metric_counts() == expected)


def test_reason_follows_brake_stop_and_archive(cluster, kubelet, local_archive):
    cluster.admin.ensure_namespaces(["podgc"])
    create_lease(cluster, "", {LAST_LIVE: "0123abcd"})
    kubelet.logs["unreadable"] = 500, "the runtime is busy"
    cluster.seed_objects(make_pod("unreadable"), make_pod("a"), make_pod("b"))
    policy = cluster.directory / "policy.yaml"
    policy.write_text("{brake: 2, minAge: 0s, ttl: {succeeded: 0s}}")
    flags = "--leader-elect", "--lease-namespace", "podgc", "--policy", policy
    controller = cluster.start_controller(*flags, *local_archive.flags).wait_until_ready()

    wait_for_blocked(cluster, controller, {"braked": 3})
    assert controller.get("/metrics").data.count(b"podgc_pods_blocked{") == len(REASONS)

    assert run_cli_on_cluster(cluster, "approve", get_approval_hash(controller)).exit_code == 0
    cluster.wait_for_pods({"unreadable"})
    wait_for_blocked(cluster, controller, {"archive-pending": 1})

    assert run_cli_on_cluster(cluster, "stop").exit_code == 0
    wait_for_blocked(cluster, controller, {"stopped": 1})

    del kubelet.logs["unreadable"]
    assert run_cli_on_cluster(cluster, "resume").exit_code == 0
    cluster.wait_for_pods(set())
    wait_for_blocked(cluster, controller, {})
