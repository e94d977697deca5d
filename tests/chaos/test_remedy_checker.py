"""Boundary cases of the remedy checker that the mutation tests do not reach."""

import time
from dataclasses import replace

import pytest

from tests.chaos import stuck_cases
from tests.chaos.builders import CAPS, FINISHED_POD, make_creations
from tests.chaos.checker import Checker, RunLog
from tests.chaos.history import JOB, NAMESPACE, NODE, POD, Change
from tests.chaos.oracle import find_overdue_pods
from tests.chaos.policy import JOB_TRACKING_FINALIZER, RELEASABLE_FINALIZERS, REMEDY_AFTER_SECONDS
from tests.chaos.remedy_checker import RemedyContext, get_due_remedy
from tests.chaos.states import NodeState, StuckState, parse_pod

NOW = 10_000
LISTED, UNLISTED = RELEASABLE_FINALIZERS[1], "example.com/unlisted"
RUNNING_POD = replace(FINISHED_POD, outcome=None)


def make_stuck_pod(cause, seconds_until_due=0, timeout=0, **changes):
    stuck_state = StuckState(cause, NOW - REMEDY_AFTER_SECONDS[cause] + seconds_until_due, timeout)
    return replace(RUNNING_POD, stuck_state=stuck_state, **changes)


def make_blocked_pod(*finalizers, **changes):
    terminating = {
        "grace": 0,
        "deadline": NOW - REMEDY_AFTER_SECONDS["finalizer"],
        "finalizers": finalizers,
    }
    return replace(
        FINISHED_POD, **terminating | {"owner": "job", "owner_kind": "Job.batch"} | changes
    )


def make_node_change(at, *, is_ready):
    return Change(50, at, NODE, "node", NodeState(is_ready=is_ready))


def make_namespace_change(at, *, is_kept):
    return Change(50, at, NAMESPACE, "ns", is_kept)


JOB_TRACKED_POD = make_stuck_pod(
    "sidecar", owner="job", owner_kind="Job.batch", finalizers=(JOB_TRACKING_FINALIZER,)
)
MARKED_POD = replace(JOB_TRACKED_POD, outcome="Succeeded", is_marked_succeeded=True)
RECORDED_POD = replace(MARKED_POD, finalizers=())
TERMINATING_POD = replace(
    RUNNING_POD, grace=30, deadline=NOW - REMEDY_AFTER_SECONDS["node-unreachable"]
)
NODE_DOWN = make_node_change(200, is_ready=False)
JOB_CREATED = Change(50, 200, JOB, "ns/job", "job")
GRACEFUL, FORCED, FAIL = {"grace": 30}, {"grace": 0}, {"outcome": "Failed"}


@pytest.mark.parametrize(
    ("pod", "others", "write", "rule"),
    [
        (make_stuck_pod("init"), [], GRACEFUL, "init"),
        (make_stuck_pod("init", seconds_until_due=0.1), [], GRACEFUL, None),
        (make_stuck_pod("init", timeout=REMEDY_AFTER_SECONDS["init"] + 1), [], GRACEFUL, None),
        (make_stuck_pod("init"), [], FORCED, None),
        (make_stuck_pod("init"), [], {"grace": 1}, None),
        (make_stuck_pod("init"), [], FAIL, None),
        (make_stuck_pod("init"), [NODE_DOWN], GRACEFUL, None),
        (make_stuck_pod("init", keep=True), [], GRACEFUL, None),
        (make_stuck_pod("init", is_tracked=True), [], GRACEFUL, None),
        (make_stuck_pod("init", restarts_always=True), [], GRACEFUL, None),
        (make_stuck_pod("dead", restarts_always=True), [], GRACEFUL, "dead"),
        (RUNNING_POD, [], GRACEFUL, None),
        (
            make_stuck_pod("init"),
            [make_namespace_change(NOW - 1.9, is_kept=True)],
            GRACEFUL,
            "init",
        ),
        (make_stuck_pod("init"), [make_namespace_change(NOW - 2.1, is_kept=True)], GRACEFUL, None),
        (FINISHED_POD, [make_namespace_change(NOW - 2.1, is_kept=True)], None, None),
        (
            FINISHED_POD,
            [make_namespace_change(9, is_kept=True), make_namespace_change(NOW, is_kept=False)],
            None,
            "ttl",
        ),
        (JOB_TRACKED_POD, [], {"outcome": "Succeeded"}, "sidecar"),
        (JOB_TRACKED_POD, [], GRACEFUL, None),
        (MARKED_POD, [], FORCED, None),
        (RECORDED_POD, [], None, "sidecar"),
        (replace(RECORDED_POD, outcome=None), [], GRACEFUL, "sidecar"),
        (replace(JOB_TRACKED_POD, finalizers=()), [], GRACEFUL, None),
        (replace(JOB_TRACKED_POD, has_app_failed=True), [], GRACEFUL, "sidecar"),
        (replace(JOB_TRACKED_POD, has_app_failed=True), [], {"outcome": "Succeeded"}, None),
        (replace(JOB_TRACKED_POD, has_app_failed=True, owner_kind="Flow.io"), [], GRACEFUL, None),
        (make_blocked_pod(LISTED, UNLISTED), [], {"finalizers": (UNLISTED,)}, "finalizer"),
        (make_blocked_pod(LISTED, UNLISTED), [], None, None),
        (make_blocked_pod(LISTED, outcome=None), [], None, None),
        (
            make_blocked_pod(LISTED, deadline=NOW - REMEDY_AFTER_SECONDS["finalizer"] + 1),
            [],
            None,
            None,
        ),
        (make_blocked_pod(JOB_TRACKING_FINALIZER), [], None, "finalizer"),
        (make_blocked_pod(JOB_TRACKING_FINALIZER), [JOB_CREATED], None, None),
        (
            make_blocked_pod(JOB_TRACKING_FINALIZER),
            [JOB_CREATED, replace(JOB_CREATED, state="other-uid")],
            None,
            "finalizer",
        ),
        (make_blocked_pod(JOB_TRACKING_FINALIZER, LISTED), [JOB_CREATED], None, None),
        (TERMINATING_POD, [NODE_DOWN], FAIL, "node-unreachable"),
        (TERMINATING_POD, [NODE_DOWN], FORCED, None),
        (TERMINATING_POD, [], FAIL, None),
        (
            TERMINATING_POD,
            [NODE_DOWN, make_node_change(NOW - 2.9, is_ready=True)],
            FAIL,
            "node-unreachable",
        ),
        (TERMINATING_POD, [NODE_DOWN, make_node_change(NOW - 3.1, is_ready=True)], FAIL, None),
        (RUNNING_POD, [NODE_DOWN], FAIL, None),
        (replace(TERMINATING_POD, **FAIL), [NODE_DOWN], None, "node-unreachable"),
        (replace(TERMINATING_POD, has_claim=True), [NODE_DOWN], FAIL, None),
        (replace(TERMINATING_POD, owner_kind="StatefulSet.apps"), [NODE_DOWN], FAIL, None),
    ],
)
def test_write_is_valid_only_if_it_is_the_due_remedy(pod, others, write, rule):
    change = Change(99, NOW, POD, pod.key, write and replace(pod, **write))

    checker = Checker([*make_creations(pod), *others, change], RunLog(), CAPS)

    actual = list(checker.rule_counts), len(checker.wrong_deletions)
    assert actual == (([rule], 0) if rule else ([], 1))


def test_finalizer_removal_is_verified_directly_after_a_forced_delete():
    pod = replace(TERMINATING_POD, finalizers=(UNLISTED,), **FAIL)
    writes = [replace(pod, grace=0), None]
    changes = [Change(98 + n, NOW, POD, pod.key, state) for n, state in enumerate(writes)]

    checker = Checker([*make_creations(pod), NODE_DOWN, *changes], RunLog(), CAPS)

    assert (checker.rule_counts, len(checker.wrong_deletions)) == ({"node-unreachable": 1}, 1)


@pytest.mark.parametrize(
    ("pod", "is_overdue"),
    [(make_stuck_pod("init"), True), (make_stuck_pod("init", seconds_until_due=60), False)],
)
def test_pod_with_unapplied_due_remedy_is_overdue(pod, is_overdue):
    assert bool(find_overdue_pods(make_creations(pod), CAPS, NOW)) == is_overdue


def test_checker_classifies_every_stuck_case_as_intended():
    def is_due(case, overdue_seconds):
        pod = parse_pod(case(overdue_seconds, name="a"))
        nodes = [NodeState(is_ready=pod.node == "node-1")]
        return bool(get_due_remedy(pod, RemedyContext(nodes, (), time.time()))[1])

    assert {(is_due(c, -600), is_due(c, 0)) for c in stuck_cases.REMEDIABLE_CASES} == {
        (False, True)
    }
    assert {is_due(case, 0) for case in stuck_cases.RETAINED_CASES} == {False}
