"""Precedence and limits of the `podgc/` annotations on pods and Namespaces."""

import pytest

from podgc.util.time import format_time
from tests.support.objects import make_namespace
from tests.support.planning import DAY, HOUR, NOW, get_deletions, get_entries, make_pod

OVERRIDE = "overrides: [{match: {namespaces: [default]}, ttl: {failed: 2d}%s}]\n"
ANNOTATIONS_ENABLED, ANNOTATIONS_DISABLED = OVERRIDE % "", OVERRIDE % ", annotations: false"
CDI = {"cdi.kubevirt.io/storage.pod.retainAfterCompletion": "true"}
KEEP, MAX_TTL_POLICY = {"podgc/keep": "true"}, ANNOTATIONS_ENABLED + "maxTtl: 5d"


@pytest.mark.parametrize(
    ("text", "namespace_annotations", "pod_annotations", "days"),
    [
        (ANNOTATIONS_ENABLED, {}, {}, 2),
        (ANNOTATIONS_ENABLED, {"podgc/ttl-failed": "3d"}, {}, 3),
        (ANNOTATIONS_ENABLED, {"podgc/ttl-failed": " 1D "}, {}, 1),
        (ANNOTATIONS_ENABLED, {"podgc/ttl-succeeded": "3d"}, {}, 2),
        (ANNOTATIONS_ENABLED, {"podgc/ttl-failed": "3d"}, {"podgc/ttl": "4d"}, 4),
        (ANNOTATIONS_ENABLED, {"podgc/ttl-failed": "soon"}, {}, None),
        (ANNOTATIONS_ENABLED, {"podgc/ttl-failed": "1d"}, CDI, None),
        (ANNOTATIONS_ENABLED, KEEP, {}, None),
        (ANNOTATIONS_ENABLED, KEEP, {"podgc/ttl": "1d"}, None),
        (ANNOTATIONS_ENABLED, KEEP, {"podgc/keep": "false"}, 2),
        (
            ANNOTATIONS_ENABLED + "namespaceAnnotations: false",
            KEEP | {"podgc/ttl-failed": "3d"},
            {},
            2,
        ),
        (MAX_TTL_POLICY, {}, {"podgc/ttl": "4d"}, 4),
        (MAX_TTL_POLICY, {}, {"podgc/ttl": "6d"}, 5),
        (MAX_TTL_POLICY, {}, {"podgc/ttl": "never"}, 5),
        (MAX_TTL_POLICY, {}, {"podgc/ttl": ""}, 5),
        (MAX_TTL_POLICY, {}, CDI, 5),
        (MAX_TTL_POLICY, {"podgc/ttl-failed": "never"}, {}, 5),
        (MAX_TTL_POLICY, {"podgc/ttl-failed": "soon"}, {}, 5),
        (MAX_TTL_POLICY, {}, KEEP, None),
        (ANNOTATIONS_ENABLED + "maxTtl: 1d", {}, {}, 2),
        (ANNOTATIONS_DISABLED, KEEP | {"podgc/ttl-failed": "soon"}, KEEP | {"podgc/ttl": "9d"}, 2),
    ],
)
def test_pod_annotation_precedes_namespace_annotation_and_override(
    text, namespace_annotations, pod_annotations, days
):
    item = make_pod("p", "Failed", age=HOUR, annotations=pod_annotations)
    entry = get_entries(text, make_namespace("default", namespace_annotations), item)["p"]
    assert entry.due_at == (days and format_time(NOW - HOUR + days * DAY))


def test_annotations_false_also_applies_to_labels_and_node_rules():
    pods = (
        make_pod("old", "Failed", age=3 * DAY, labels=KEEP),
        make_pod("lost", "Running", node="gone", labels=KEEP),
    )
    assert get_deletions(ANNOTATIONS_ENABLED, *pods) == {}
    assert get_deletions(ANNOTATIONS_DISABLED, *pods) == {"lost": "orphaned", "old": "ttl"}
    assert (
        get_deletions(
            "{}", make_namespace("default", KEEP), make_pod("lost", "Running", node="gone")
        )
        == {}
    )


def test_max_ttl_and_namespace_ttl_do_not_lift_gitops_protection():
    synced = {"labels": {"karmada.io/managed": "true"}, "age": 9 * DAY}
    pods = [
        make_pod(ttl, annotations={"podgc/ttl": ttl}, **synced) for ttl in ("1h", "never", "soon")
    ]
    namespace = make_namespace("default", {"podgc/ttl-succeeded": "1h"})
    assert get_deletions("maxTtl: 1d", namespace, make_pod("plain", **synced), *pods) == {
        "1h": "ttl"
    }


def test_namespace_ttl_does_not_raise_rank_and_applies_to_disrupted_pod_by_phase():
    long_ttl_namespace = make_namespace("long-ttl", {"podgc/ttl-succeeded": "never"})
    assert get_deletions(
        "threshold: 1",
        long_ttl_namespace,
        make_pod("a", namespace="long-ttl", age=DAY),
        make_pod("b"),
    ) == {"a": "terminated"}
    namespace = make_namespace("default", {"podgc/ttl-failed": "1m"})
    assert get_deletions("{}", namespace, make_pod("evicted", "Failed", reason="Evicted")) == {
        "evicted": "ttl"
    }
