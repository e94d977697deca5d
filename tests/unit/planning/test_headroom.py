"""Headroom below the threshold of PodGC, which would delete protected pods."""

import pytest

from podgc.kube.selectors import Selector
from podgc.model import NO_SETTINGS, AnnotatedSettings
from podgc.planning.headroom import reclassify_for_headroom
from podgc.planning.index import ClusterIndex
from podgc.planning.plan import build_plan
from podgc.policy.scope import Scope
from tests.support.planning import (
    DAY,
    HOUR,
    NOW,
    build_report,
    convert_object,
    get_deletions,
    get_entries,
    load_policy,
    make_pod,
)

THRESHOLD_20_POLICY = "threshold: 20\nclusterThreshold: 20\n"
KEEP = {"annotations": {"podgc/keep": "true"}}
PENDING_ACK = {"labels": {"workflows.argoproj.io/completed": "false"}}


def make_unprotected_pods(count):
    """Return `count` finished pods, of which `p0` is the oldest."""
    return [make_pod(f"p{i}", age=2 * HOUR - i) for i in range(count)]


@pytest.mark.parametrize(
    "pod_needing_headroom",
    [
        make_pod("kept", age=DAY, **KEEP),
        make_pod("tracked", age=DAY, labels={"karmada.io/managed": "true"}),
        make_pod("never", age=100, annotations={"podgc/ttl": "never"}),
        make_pod("never-by-policy", "Failed", age=DAY),
        make_pod("waiting", age=DAY, **PENDING_ACK),
    ],
    ids=lambda item: item["metadata"]["name"],
)
def test_finished_pods_are_limited_to_95_percent_if_one_needs_headroom(pod_needing_headroom):
    text = THRESHOLD_20_POLICY + "ttl: {failed: never}"
    assert get_deletions(text, pod_needing_headroom, *make_unprotected_pods(18)) == {}
    assert get_deletions(text, pod_needing_headroom, *make_unprotected_pods(20)) == {
        "p0": "terminated",
        "p1": "terminated",
    }
    assert (
        "clusterThreshold=20"
        in get_entries(text, pod_needing_headroom, *make_unprotected_pods(19))["p0"].reason
    )


def test_only_threshold_applies_if_no_pod_needs_headroom():
    assert get_deletions(THRESHOLD_20_POLICY, *make_unprotected_pods(20)) == {}
    pods_within_timeout = [
        make_pod("waiting", age=HOUR - 1, **PENDING_ACK),
        *make_unprotected_pods(19),
    ]
    assert get_deletions(THRESHOLD_20_POLICY, *pods_within_timeout) == {}
    assert build_report(THRESHOLD_20_POLICY, *pods_within_timeout).plan.requeue_at == NOW + 1
    assert get_deletions(THRESHOLD_20_POLICY, *pods_within_timeout, now=NOW + 1) == {
        "p0": "terminated"
    }


@pytest.mark.parametrize(
    "text", [THRESHOLD_20_POLICY, THRESHOLD_20_POLICY + "exclude: {namespaces: [static]}"]
)
def test_mirror_pod_needs_no_headroom(text):
    mirror = make_pod(
        "mirror", namespace="static", annotations={"kubernetes.io/config.mirror": "1"}
    )
    assert get_deletions(text, mirror, *make_unprotected_pods(20)) == {}


def test_pod_in_uncached_namespace_needs_no_headroom():
    cluster_index = ClusterIndex.from_objects(
        load_policy(THRESHOLD_20_POLICY),
        map(convert_object, make_unprotected_pods(20)),
        None,
        namespaces={"default": NO_SETTINGS},
    )
    cluster_index.namespaces.is_required = True
    cluster_index.upsert_pod(convert_object(make_pod("early", namespace="new")))
    assert build_plan(cluster_index, NOW).deletions == []

    cluster_index.update_namespaces({"new": AnnotatedSettings(keep=True)})
    assert [decision.pod.name for decision in build_plan(cluster_index, NOW).deletions] == [
        "p0",
        "p1",
    ]


def test_pod_with_untrusted_owner_needs_no_headroom():
    untrusted = make_pod("untrusted", age=100, owner="Sandbox.example.com/a")
    assert (
        get_deletions(
            THRESHOLD_20_POLICY + "ttl: {succeeded: 1d}", untrusted, *make_unprotected_pods(19)
        )
        == {}
    )


def test_interrupted_delete_is_completed_before_another_pod_is_deleted():
    pods = (
        make_pod("interrupted", age=100, grace=0),
        make_pod("kept", **KEEP),
        *make_unprotected_pods(18),
    )
    assert get_deletions(THRESHOLD_20_POLICY, *pods) == {"interrupted": "terminated"}


def test_no_headroom_if_it_would_delete_the_pod_that_needs_it():
    oldest = make_pod("never", age=DAY, annotations={"podgc/ttl": "never"})
    assert get_deletions(THRESHOLD_20_POLICY, oldest, *make_unprotected_pods(19)) == {}


def test_half_of_threshold_is_reserved_for_unprotected_pods():
    kept = [make_pod(f"kept-{i}", **KEEP) for i in range(30)]
    assert get_deletions(THRESHOLD_20_POLICY, *kept, *make_unprotected_pods(15)).keys() == {
        f"p{i}" for i in range(5)
    }


@pytest.mark.parametrize(
    ("text", "scope"),
    [
        ("{threshold: 0, clusterThreshold: 20}", Scope()),
        ("{threshold: 21, clusterThreshold: 20}", Scope()),
        ("{threshold: 20, clusterThreshold: 0}", Scope()),
        (THRESHOLD_20_POLICY, Scope("default")),
        (THRESHOLD_20_POLICY, Scope(selector=Selector("!absent"))),
    ],
)
def test_headroom_requires_cluster_scope_and_threshold_within_cluster_threshold(text, scope):
    assert (
        get_deletions(text, make_pod("kept", **KEEP), *make_unprotected_pods(20), scope=scope) == {}
    )


def test_waiting_pod_is_counted_and_next_pod_is_deleted():
    waiting = make_pod("waiting", age=DAY, **PENDING_ACK)
    assert get_deletions(
        THRESHOLD_20_POLICY, waiting, make_pod("kept", **KEEP), *make_unprotected_pods(18)
    ) == {"p0": "terminated"}


def test_terminating_pod_is_counted_only_after_a_minute():
    blocked_pod = make_pod("held", age=59, grace=0, finalizers=["example.com/hold"])
    pods = blocked_pod, make_pod("kept", **KEEP), *make_unprotected_pods(18)
    assert get_deletions(THRESHOLD_20_POLICY, *pods) == {}
    assert get_deletions(THRESHOLD_20_POLICY, *pods, now=NOW + 1) == {"p0": "terminated"}


def test_expired_pods_are_reclassified_for_headroom_during_store_outage():
    text = "{threshold: 20, clusterThreshold: 20, ttl: {succeeded: 1m}}"
    expired = [make_pod(f"p{i:02}", age=7200 - i) for i in range(21)]

    def get_reclassified_names(*others):
        planned = build_report(text, *expired, *others)
        due = reclassify_for_headroom(planned.cluster_index, planned.plan.deletions)
        assert len(due) == len(expired)
        return [decision.pod.name for decision in due if decision.rule == "terminated"]

    assert get_reclassified_names(make_pod("kept", annotations={"podgc/keep": "true"})) == [
        "p00",
        "p01",
        "p02",
    ]
    assert get_reclassified_names() == []
