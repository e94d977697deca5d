"""The owner cap, the namespace cap and `threshold`, and their shared ranking."""

import pytest

from tests.support.planning import DAY, build_report, get_deletions, make_pod


def test_caps_delete_rejected_pods_first():
    rejected = {"reason": "UnexpectedAdmissionError", "owner": "ReplicaSet/gpu"}
    rejected_pods = [make_pod(f"gpu-{i}", "Failed", age=100 + i, **rejected) for i in range(1200)]
    others = [make_pod(f"other-{i}", "Failed", age=DAY, namespace="team") for i in range(10)]
    assert get_deletions("threshold: 10", *rejected_pods, *others).keys() == {
        f"gpu-{i}" for i in range(1200)
    }
    capped = get_deletions("maxPerOwner: {disrupted: 5}", *rejected_pods, *others)
    assert capped == {f"gpu-{i}": "owner-cap" for i in range(5, 1200)}


def test_pods_blocked_by_finalizer_are_neither_counted_nor_deleted():
    blocked_pods = [
        make_pod(f"blocked-{i}", age=100, grace=0, finalizers=["a/b"], node=n)
        for i, n in enumerate(["node-1", "gone", None])
    ]
    assert get_deletions("threshold: 1", *blocked_pods, make_pod("old", age=DAY)) == {}


def test_ttl_never_raises_rank_in_policy_but_not_in_annotation():
    text = "{threshold: 1, overrides: [{match: {selector: audit}, ttl: {succeeded: never}}]}"
    pods = [
        make_pod("by-policy", age=9 * DAY, labels={"audit": ""}),
        make_pod("by-annotation", age=8 * DAY, annotations={"podgc/ttl": "never"}),
        make_pod("shortened", age=7 * DAY, labels={"audit": ""}, annotations={"podgc/ttl": "30d"}),
        make_pod("new", age=100),
    ]
    assert list(get_deletions(text, *pods)) == ["by-annotation", "shortened", "new"]


@pytest.mark.parametrize("threshold", [0, -1])
def test_threshold_of_zero_or_less_is_disabled(threshold):
    assert get_deletions(f"threshold: {threshold}", make_pod("a"), make_pod("b")) == {}


def test_owner_cap_counts_by_owner_and_outcome():
    pods = [
        make_pod("ok-new", owner="Job/a", age=100),
        make_pod("ok-old", owner="Job/a"),
        make_pod("failed", "Failed", owner="Job/a"),
        make_pod("other", owner="Job/b"),
        make_pod("bare-1"),
        make_pod("bare-2"),
    ]
    assert get_deletions("maxPerOwner: 1", *pods) == {"ok-old": "owner-cap"}
    assert get_deletions("maxPerOwner: {failed: 1}", *pods) == {}


def test_cross_namespace_owner_reference_does_not_count_toward_owner_cap():
    owned_pod, cross_namespace_pod = (
        make_pod("owned", owner="Job/a"),
        make_pod("cross-namespace", namespace="x", age=100),
    )
    cross_namespace_pod["metadata"]["ownerReferences"] = owned_pod["metadata"]["ownerReferences"]
    assert get_deletions("maxPerOwner: 1", owned_pod, cross_namespace_pod) == {}


def test_only_retained_pods_count_toward_caps():
    newer = {"age": 30}
    pods = [
        make_pod("terminating", grace=30, **newer),
        make_pod("expired", annotations={"podgc/ttl": "1s"}, **newer),
        make_pod("orphan", node="gone", **newer),
        make_pod("protected", annotations={"podgc/keep": ""}, **newer),
        make_pod("sibling-1", owner="Job/a", age=20),
        make_pod("sibling-2", owner="Job/a", **newer),
        make_pod("old"),
    ]
    assert get_deletions("{threshold: 2, maxPerNamespace: 2, maxPerOwner: 1}", *pods) == {}
    assert get_deletions("{maxPerNamespace: 1, maxPerOwner: 1}", *pods) == {"old": "namespace-cap"}


def test_caps_take_precedence_over_ttls_and_summary_counts_that():
    result = build_report(
        "{threshold: 1, ttl: {succeeded: 9d}}",
        make_pod("a"),
        make_pod("b"),
        make_pod("0", "Failed"),
    )
    assert [d.pod.name for d in result.plan.deletions] == ["0", "a"]
    assert result.build_summary()["deleteBeforeTtl"] == 1
