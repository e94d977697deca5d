"""Boundary cases of the checker that the mutation tests do not reach."""

import math
from dataclasses import replace

import pytest

from podgc.demo import objects
from tests.chaos.builders import CAPS, FINISHED_POD, NO_TTL_POD, make_creations, make_newer_pods
from tests.chaos.checker import Checker, RunLog
from tests.chaos.history import NAMESPACE, NODE, POD, Change
from tests.chaos.oracle import find_overdue_pods
from tests.chaos.policy import (
    GANG_KIND,
    LONG_MIN_AGE_LABELS,
    NO_OWNER_WAIT_LABELS,
    OVERRIDE_KIND,
    UNTRUSTED_KIND,
)
from tests.chaos.states import parse_pod

JOB_POD = replace(NO_TTL_POD, owner="job")
GANG_POD = replace(FINISHED_POD, owner="gang", owner_kind=GANG_KIND)
UNTRUSTED_POD = replace(
    FINISHED_POD, owner="run", owner_kind=UNTRUSTED_KIND, is_owner_trusted=False
)
INTERRUPTED_POD = replace(FINISHED_POD, grace=0, deadline=110)
LONG_TTL_POD = replace(FINISHED_POD, ttl=10**15)


def check_deletion(changes, deleted_at, **run_log):
    """Return the rule that allows deleting pod ns/a at `deleted_at`, or None."""
    deletion = Change(99, deleted_at, POD, "ns/a", None)
    checker = Checker([*changes, deletion], replace(RunLog(), **run_log), CAPS)
    assert len(checker.rule_counts) + len(checker.wrong_deletions) == 1
    return next(iter(checker.rule_counts), None)


@pytest.mark.parametrize(
    ("pods", "deleted_at", "rule"),
    [
        ([FINISHED_POD], 103, "ttl"),
        ([FINISHED_POD], 102.9, None),
        ([replace(FINISHED_POD, keep=True)], 200, None),
        ([replace(FINISHED_POD, status_written_at=110)], 112, "ttl"),
        ([replace(FINISHED_POD, status_written_at=110)], 111.9, None),
        ([replace(FINISHED_POD, node="gone")], 102, "orphaned"),
        ([replace(FINISHED_POD, node="gone")], 101.9, None),
        ([JOB_POD, *make_newer_pods(JOB_POD, "bc")], 102, "owner-cap"),
        ([JOB_POD, *make_newer_pods(JOB_POD, "bc")], 101.9, None),
        ([JOB_POD, *make_newer_pods(JOB_POD, "b")], 200, None),
        ([NO_TTL_POD, *make_newer_pods(NO_TTL_POD, "bcd")], 200, "namespace-cap"),
        # Pods that another rule deletes do not count towards a cap. Disrupted pods rank lowest.
        ([NO_TTL_POD, *make_newer_pods(JOB_POD, "bcd")], 200, None),
        ([NO_TTL_POD, *make_newer_pods(FINISHED_POD, "bcd")], 200, None),
        ([NO_TTL_POD, *make_newer_pods(NO_TTL_POD, "bcd", outcome="Disrupted")], 200, None),
        ([NO_TTL_POD, *make_newer_pods(NO_TTL_POD, "bcde", namespace="other")], 200, None),
        (
            [
                NO_TTL_POD,
                *make_newer_pods(NO_TTL_POD, "bcd", namespace="other"),
                *make_newer_pods(NO_TTL_POD, "e"),
            ],
            200,
            "terminated",
        ),
        ([GANG_POD, *make_newer_pods(GANG_POD, "b")], 103, "ttl"),
        ([GANG_POD, *make_newer_pods(GANG_POD, "b", status_written_at=110)], 111.9, None),
        ([GANG_POD, *make_newer_pods(GANG_POD, "b", outcome=None)], 200, None),
        ([FINISHED_POD, *make_newer_pods(FINISHED_POD, "b", owner="a")], 200, "ttl"),
        ([FINISHED_POD, *make_newer_pods(NO_TTL_POD, "b", owner="a")], 200, None),
        ([FINISHED_POD, *make_newer_pods(NO_TTL_POD, "b", owner="a", grace=30)], 200, "ttl"),
        ([replace(FINISHED_POD, is_mirror=True)], 200, None),
        # Only the threshold counts or deletes the pods of an untrusted owner.
        ([UNTRUSTED_POD], 200, None),
        ([UNTRUSTED_POD, *make_newer_pods(UNTRUSTED_POD, "bcd")], 200, None),
        ([UNTRUSTED_POD, *make_newer_pods(NO_TTL_POD, "bcd")], 200, None),
        ([UNTRUSTED_POD, *make_newer_pods(UNTRUSTED_POD, "bcde")], 200, "terminated"),
        ([NO_TTL_POD, *make_newer_pods(UNTRUSTED_POD, "bcd")], 200, None),
        ([NO_TTL_POD, *make_newer_pods(UNTRUSTED_POD, "bcde")], 200, "terminated"),
        ([replace(UNTRUSTED_POD, outcome="Disrupted")], 103, "ttl"),
        ([replace(UNTRUSTED_POD, outcome="Failed", restarts_always=True)], 103, "ttl"),
        # An interrupted delete needs a rule again, and counts towards no cap.
        ([INTERRUPTED_POD], 111, "ttl"),
        ([INTERRUPTED_POD], 110.9, None),
        ([replace(INTERRUPTED_POD, ttl=math.inf)], 200, None),
        ([replace(INTERRUPTED_POD, keep=True)], 200, None),
        (
            [replace(INTERRUPTED_POD, ttl=math.inf), *make_newer_pods(NO_TTL_POD, "bcd")],
            200,
            "namespace-cap",
        ),
        ([NO_TTL_POD, *make_newer_pods(INTERRUPTED_POD, "bcd", ttl=math.inf)], 200, None),
    ],
)
def test_deletion_is_valid_only_once_a_rule_matches(pods, deleted_at, rule):
    assert check_deletion(make_creations(*pods), deleted_at) == rule


@pytest.mark.parametrize(
    ("writes", "rule"),
    [([(118, 130)], "owner-cap"), ([(118.1, 130)], None), ([(118, 119), (129, 130)], None)],
)
def test_cap_must_be_exceeded_within_max_staleness_of_the_write(writes, rule):
    changes = [
        *make_creations(JOB_POD, *make_newer_pods(JOB_POD, "bc")),
        Change(9, 110, POD, "ns/c", None),
    ]

    assert check_deletion(changes, 130, removed_uids={"c"}, writes={"ns/a": writes}) == rule


@pytest.mark.parametrize(
    ("deleted_at", "stall_spans", "rule"),
    [
        (112, [], "orphaned"),
        (111.9, [], None),
        (111.9, [(99, 120)], "orphaned"),
        (111.9, [(105, 120)], None),
        (111.9, [(99, 105)], None),
    ],
)
def test_quarantine_applies_only_if_podgc_observed_the_node(deleted_at, stall_spans, rule):
    changes = [
        *make_creations(replace(FINISHED_POD, outcome=None)),
        Change(9, 110, NODE, "node", None),
    ]
    run_log = {"node_lifetimes": {"node": [(100, 110)]}, "stall_spans": stall_spans}

    assert check_deletion(changes, deleted_at, **run_log) == rule


def test_pod_past_ttl_or_over_cap_is_overdue():
    assert find_overdue_pods(
        make_creations(FINISHED_POD, *make_newer_pods(JOB_POD, "bcd")), CAPS, 100
    ) == {"ns/a", "ns/b"}


def test_interrupted_delete_is_overdue_only_if_a_rule_matches():
    pods = (
        INTERRUPTED_POD,
        *make_newer_pods(INTERRUPTED_POD, "b", ttl=math.inf),
        *make_newer_pods(UNTRUSTED_POD, "c"),
    )

    assert find_overdue_pods(make_creations(*pods), CAPS, 100) == {"ns/a"}


@pytest.mark.parametrize(("sent_at", "wrong_count"), [(109, 0), (129, 1)])
def test_repeated_delete_is_verified_again(sent_at, wrong_count):
    changes = [
        *make_creations(FINISHED_POD),
        Change(8, 110, POD, "ns/a", INTERRUPTED_POD),
        Change(9, 115, NAMESPACE, "ns", state=True),
        Change(10, 130, POD, "ns/a", None),
    ]

    checker = Checker(changes, RunLog(writes={"ns/a": [(sent_at, 130)]}), CAPS)

    assert len(checker.wrong_deletions) == wrong_count


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (UNTRUSTED_KIND, {}, True),
        (UNTRUSTED_KIND, {"annotations": {"podgc/ttl": "never"}}, True),
        (UNTRUSTED_KIND, {"annotations": {"podgc/ttl": "4s"}}, False),
        (UNTRUSTED_KIND, {"labels": NO_OWNER_WAIT_LABELS}, False),
        (UNTRUSTED_KIND, {"spec": {"restartPolicy": "Always"}}, False),
        (UNTRUSTED_KIND, {"reason": "Evicted"}, False),
        (OVERRIDE_KIND, {}, False),
        (OVERRIDE_KIND, {"labels": LONG_MIN_AGE_LABELS}, True),
        (GANG_KIND, {}, False),
        ("Job", {}, False),
    ],
)
def test_pod_is_exempt_unless_its_owner_is_trusted(kind, options, expected):
    stored = objects.make_pod("a", "Failed", owner=f"{kind}/run", **options)

    assert parse_pod(stored).is_exempt is expected


@pytest.mark.parametrize(
    ("deleted_at", "stall_spans", "rule"),
    [
        (111.9, [], "ttl"),
        (112.1, [], None),
        (117.9, [(109, 130)], "ttl"),
        (118.1, [(109, 130)], None),
    ],
)
def test_missed_namespace_keep_is_valid_only_within_max_staleness(deleted_at, stall_spans, rule):
    changes = [*make_creations(FINISHED_POD), Change(9, 110, NAMESPACE, "ns", state=True)]

    assert check_deletion(changes, deleted_at, stall_spans=stall_spans) == rule


def create_pods_over_headroom(*pods, excess=1):
    """Add mirror pods until the finished pods are `excess` more than headroom allows."""
    mirror_count = CAPS.max_finished_count + excess - sum(bool(pod.outcome) for pod in pods)
    mirrors = make_newer_pods(
        FINISHED_POD, [f"mirror-{n}" for n in range(mirror_count)], is_mirror=True
    )
    namespaces = [Change(0, 0, NAMESPACE, name, name == "kept") for name in ("ns", "kept")]
    return [*namespaces, *make_creations(*pods, *mirrors)]


@pytest.mark.parametrize(
    ("other_pods", "deleted_at", "rule"),
    [
        ([], 200, None),
        (make_newer_pods(LONG_TTL_POD, "x", keep=True), 200, "headroom"),
        (make_newer_pods(LONG_TTL_POD, "x", keep=True), 101.9, None),
        (make_newer_pods(LONG_TTL_POD, "x", keep=True, outcome=None), 200, None),
        (make_newer_pods(LONG_TTL_POD, "x", keep=True, is_mirror=True), 200, None),
        (make_newer_pods(LONG_TTL_POD, "x", namespace="kept"), 200, "headroom"),
        (make_newer_pods(LONG_TTL_POD, "x", namespace="unknown"), 200, None),
        (make_newer_pods(NO_TTL_POD, "x", namespace="other"), 200, "headroom"),
        (make_newer_pods(UNTRUSTED_POD, "x"), 200, None),
        (
            [*make_newer_pods(GANG_POD, "x"), *make_newer_pods(GANG_POD, "y", outcome=None)],
            3701,
            "headroom",
        ),
        (
            [*make_newer_pods(GANG_POD, "x"), *make_newer_pods(GANG_POD, "y", outcome=None)],
            3700,
            None,
        ),
    ],
)
def test_headroom_requires_a_pod_that_justifies_it(other_pods, deleted_at, rule):
    changes = create_pods_over_headroom(
        LONG_TTL_POD, *make_newer_pods(LONG_TTL_POD, "bc"), *other_pods
    )

    assert check_deletion(changes, deleted_at) == rule


@pytest.mark.parametrize(
    ("other_pods", "excess", "rule"),
    [
        (make_newer_pods(LONG_TTL_POD, "bc"), 0, None),
        # Fewer than half of the threshold would remain.
        (make_newer_pods(LONG_TTL_POD, "b"), 1, None),
        # A lower-ranking pod is deleted first.
        (
            [
                *make_newer_pods(LONG_TTL_POD, "bc"),
                *make_newer_pods(LONG_TTL_POD, "d", outcome="Disrupted"),
            ],
            1,
            None,
        ),
        (
            [
                *make_newer_pods(LONG_TTL_POD, "bc"),
                *make_newer_pods(LONG_TTL_POD, "d", outcome="Disrupted"),
            ],
            2,
            "headroom",
        ),
    ],
)
def test_headroom_deletes_no_more_pods_than_required(other_pods, excess, rule):
    pods = LONG_TTL_POD, *other_pods, *make_newer_pods(FINISHED_POD, "x", keep=True)

    assert check_deletion(create_pods_over_headroom(*pods, excess=excess), 200) == rule


def test_ttl_never_does_not_justify_deleting_its_own_pod():
    changes = create_pods_over_headroom(NO_TTL_POD, *make_newer_pods(LONG_TTL_POD, "bc"))

    assert check_deletion(changes, 200) is None


@pytest.mark.parametrize(("is_kept", "expected"), [(True, {"ns/a"}), (False, set())])
def test_missing_headroom_is_overdue(is_kept, expected):
    pods = (
        LONG_TTL_POD,
        *make_newer_pods(LONG_TTL_POD, "bc"),
        *make_newer_pods(LONG_TTL_POD, "x", namespace="other", keep=is_kept),
    )

    assert find_overdue_pods(create_pods_over_headroom(*pods), CAPS, 100) == expected
