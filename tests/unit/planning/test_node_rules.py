"""The rules out-of-service, orphaned and unscheduled."""

from podgc.demo.objects import make_node
from tests.support.planning import DAY, HOUR, ZERO_TTL_POLICY, get_deletions, get_entries, make_pod

AGGRESSIVE_POLICY = (
    "{ttl: {succeeded: 0, failed: 0}, threshold: 1, maxPerOwner: 1, maxPerNamespace: 1}"
)


def test_pod_on_unreachable_node_is_deleted_only_if_node_is_tainted_or_missing():
    db = make_pod("db-0", "Running", owner="StatefulSet/db", node="far", grace=30)
    entry = get_entries(AGGRESSIVE_POLICY, db, make_node("far", ready=False))["db-0"]
    assert (entry.stuck, entry.action) == ("node-unreachable", "keep")
    assert get_deletions(AGGRESSIVE_POLICY, db, make_node("far", out_of_service=True)) == {}
    assert get_deletions(
        AGGRESSIVE_POLICY, db, make_node("far", ready=False, out_of_service=True)
    ) == {"db-0": "out-of-service"}
    assert get_deletions(AGGRESSIVE_POLICY, db) == {"db-0": "orphaned"}


def test_node_rule_deletions_precede_retention_deletions():
    order = get_deletions(
        ZERO_TTL_POLICY,
        make_node("off", ready=False, out_of_service=True),
        make_pod("b", age=HOUR),
        make_pod("a", age=HOUR),
        make_pod("older", age=DAY),
        make_pod("evicted", "Failed", reason="Evicted", age=100),
        make_pod("no-node", "Pending", node=None, grace=0, finalizers=["a/b"]),
        make_pod("orphan", "Running", node="gone"),
        make_pod("on-tainted-node", "Running", node="off", grace=30),
        make_pod("not-terminating", "Running", node="off"),
        make_pod("pending", "Pending", node=None),
    )
    assert list(order) == ["on-tainted-node", "orphan", "no-node", "evicted", "older", "a", "b"]


def test_orphan_marked_by_pod_gc_does_not_wait():
    marked = {
        "conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}]
    }
    fresh = {"node": "gone", "age": 1, "finalizers": ["batch.kubernetes.io/job-tracking"]}
    pods = (
        make_pod("marked", "Failed", status=marked, **fresh),
        make_pod("terminating", grace=30, **fresh),
    )
    assert get_deletions("{}", *pods) == {"marked": "orphaned", "terminating": "orphaned"}
