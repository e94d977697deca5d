"""The deletion queue's states, priorities and fairness, on a simulated clock."""

import asyncio
from collections import Counter

import pytest
from msgspec.structs import replace

from podgc.controller.attempt import AttemptResult, BlockReason, DeleteOutcome
from podgc.controller.deletion_queue import DeletionQueue, State
from podgc.controller.dispatcher import report_result
from podgc.kube.errors import ApiError
from podgc.model import Rule
from podgc.planning.decisions import Decision
from tests.support.planning import convert_object
from tests.support.scripted import RecordingObserver, get_loop_time, make_versioned_pod

pytestmark = pytest.mark.looptime
POD = convert_object(make_versioned_pod("p"))


def make_decision(uid, namespace="default", version="1", rule=Rule.TTL):
    return Decision(
        replace(POD, uid=uid, namespace=namespace, resource_version=version), rule, None
    )


def start_next(queue):
    return queue.start(decision) if (decision := queue.pop()) else None


class Scenario:
    """Applies steps to the pod `p`: a method name, an `AttemptResult`, or seconds to wait."""

    def __init__(self):
        self.observer, self.version = RecordingObserver(), "1"
        self.queue = DeletionQueue(["first", "second"])
        self.queue.observers.append(self.observer)

    async def run(self, steps):
        for step in steps.split():
            if step[0].isdigit():
                await asyncio.sleep(float(step.removesuffix("s")))
            elif step.isupper():
                self.finish(AttemptResult[step])
            else:
                getattr(self, step)()

    def finish(self, result):
        report_result(self.observer, self.attempt, result)
        self.queue.finish(self.attempt, result)

    def plan(self, priority="first"):
        decision = make_decision("p", version=self.version)
        self.queue.replace_plan(priority, [decision], get_loop_time())

    def reprioritize(self):
        self.plan("second")

    def remove_from_plan(self):
        self.queue.replace_plan("first", [], get_loop_time())

    def start(self):
        self.attempt = start_next(self.queue)
        assert self.attempt

    def block(self):
        self.queue.block(self.queue.pop(), BlockReason.CACHE_STALE)

    def unblock(self):
        self.queue.unblock()

    def fail(self):
        self.finish(ApiError("internal error", 500))

    def fail_with_429(self):
        error = ApiError("too many requests", 429)
        error.retry_after = 30
        self.finish(error)

    def record_no_response(self):
        self.attempt.delete_outcome, self.attempt.outcome_unknown_since = (
            DeleteOutcome.LIKELY_PODGC,
            get_loop_time(),
        )

    def record_500(self):
        self.attempt.delete_outcome, self.attempt.outcome_unknown_since = (
            DeleteOutcome.UNATTRIBUTED,
            get_loop_time(),
        )

    def patch_phase(self):
        self.attempt.patched_version = "2"

    def update(self):
        self.version = "2"
        self.queue.on_pod_changed("p", replace(POD, resource_version="2"))

    def await_finalizer(self):
        pod = make_versioned_pod("p", "2", grace=0, finalizers=["a.b/c"])
        self.queue.on_pod_changed("p", convert_object(pod))

    def remove(self):
        self.queue.on_pod_changed("p", None)


@pytest.mark.parametrize(
    ("steps", "state", "can_start"),
    [
        ("plan", State.DUE, True),
        ("plan remove_from_plan", None, False),
        ("plan remove", None, False),
        ("plan update", State.DUE, False),
        ("plan update plan", State.DUE, True),
        ("plan reprioritize remove_from_plan", State.DUE, True),
        ("plan reprioritize start", State.RUNNING, False),
        ("plan block", State.BLOCKED, False),
        ("plan block unblock", State.DUE, True),
        ("plan block remove_from_plan", None, False),
        ("plan start plan", State.RUNNING, False),
        ("plan start remove_from_plan", State.RUNNING, False),
        ("plan start WITHHELD", State.DUE, True),
        ("plan start remove_from_plan WITHHELD", None, False),
        ("plan start remove WITHHELD", None, False),
        ("plan start DONE plan", State.DONE, False),
        ("plan start DONE remove", None, False),
        ("plan start DONE await_finalizer", None, False),
        ("plan start GONE plan", State.DONE, False),
        ("plan start CHANGED plan 59s", State.CONFLICTED, False),
        ("plan start CHANGED 61s", State.DUE, True),
        ("plan start CHANGED update plan", State.DUE, True),
        ("plan start update plan CHANGED", State.DUE, True),
        ("plan start CONTRADICTED", State.BACKING_OFF, False),
        ("plan start fail plan 4.9s", State.BACKING_OFF, False),
        ("plan start fail 6.1s", State.DUE, True),
        ("plan start fail 6.1s start fail 9.9s", State.BACKING_OFF, False),
        ("plan " + "start fail 361s " * 12, State.DUE, True),
        ("plan start fail_with_429 29s", State.BACKING_OFF, False),
        ("plan start fail remove_from_plan 7s", None, False),
        ("plan start fail remove 7s", None, False),
        ("plan start record_500 fail remove_from_plan 7s", State.DUE, False),
        ("plan start record_500 fail remove_from_plan 7s update", None, False),
    ],
)
async def test_state_transitions(steps, state, can_start):
    scenario = Scenario()
    await scenario.run(steps)
    assert scenario.queue.get_state("p") is state
    assert (start_next(scenario.queue) is not None) == can_start


@pytest.mark.parametrize(
    ("steps", "reports"),
    [
        ("DONE remove", ["deleted"]),
        ("remove DONE", ["deleted"]),
        ("GONE remove", []),
        ("fail remove", ["failed"]),
        ("record_no_response DONE remove", ["deleted"]),
        ("record_no_response remove WITHHELD", ["deleted unconfirmed"]),
        ("record_no_response await_finalizer 60s WITHHELD", ["deleted unconfirmed"]),
        ("record_no_response WITHHELD 1s remove", ["deleted unconfirmed"]),
        ("record_no_response GONE 60s remove", ["deleted unconfirmed"]),
        ("record_no_response CHANGED 30s remove", ["deleted unconfirmed"]),
        ("update patch_phase record_no_response remove WITHHELD", ["deleted unconfirmed"]),
        ("record_no_response WITHHELD 60s remove", ["unattributed"]),
        ("record_no_response WITHHELD 60s start GONE remove", ["unattributed"]),
        ("record_no_response 60s remove WITHHELD", ["unattributed"]),
        ("record_no_response fail remove", ["failed", "unattributed"]),
        ("record_no_response CHANGED update remove", []),
        ("update remove record_no_response WITHHELD", []),
        ("record_500 GONE remove", ["unattributed"]),
        ("record_500 fail 7s start DONE remove", ["failed", "deleted"]),
    ],
)
async def test_deletion_is_attributed_to_podgc_only_with_evidence(steps, reports):
    scenario = Scenario()
    await scenario.run(f"plan start {steps}")
    assert scenario.observer.reports == reports
    assert len(scenario.queue) == scenario.queue.work.running_count == 0


@pytest.mark.parametrize(
    ("steps", "is_planned"),
    [("", True), ("plan", True), ("remove_from_plan", False), ("update", False)],
)
async def test_running_attempt_has_a_decision_only_while_planned(steps, is_planned):
    scenario = Scenario()
    await scenario.run(f"plan start {steps}")
    assert (scenario.queue.get_planned_decision("p") is not None) == is_planned


@pytest.mark.parametrize(
    ("pause_reason", "brake_reason", "has_complete_plan", "expected"),
    [
        (None, None, True, {"dependents": 1}),
        (None, BlockReason.BRAKED, True, {"braked": 2}),
        (None, BlockReason.BRAKE_UNDECIDED, True, {"brake-undecided": 2}),
        (BlockReason.STOPPED, BlockReason.BRAKED, True, {"stopped": 3}),
        (None, None, False, {"cache-stale": 3}),
    ],
)
async def test_waiting_pods_are_counted_by_reason(
    pause_reason, brake_reason, has_complete_plan, expected
):
    queue = Scenario().queue
    decisions = [make_decision(uid) for uid in ("running", "blocked", "due")]
    queue.replace_plan("first", [*decisions, make_decision("orphan", rule=Rule.ORPHANED)], 0)
    queue.has_complete_plan = has_complete_plan
    start_next(queue)
    queue.block(queue.pop(), BlockReason.DEPENDENTS)

    assert queue.count_blocked(pause_reason, brake_reason) == expected


@pytest.mark.parametrize("steps", ["fail", "fail plan", "fail 60s", "fail 60s plan", "CHANGED"])
async def test_pod_is_counted_as_retrying_until_its_next_attempt(steps):
    scenario = Scenario()
    scenario.queue.has_complete_plan = True
    await scenario.run(f"plan start {steps}")
    assert scenario.queue.count_blocked(None, None) == {"retrying": 1}
    assert scenario.queue.count_blocked(BlockReason.STOPPED, None) == {"stopped": 1}
    await scenario.run("120s start")
    assert scenario.queue.count_blocked(None, None) == {}


async def test_pod_is_counted_as_archive_pending_across_plans_until_its_record_is_stored():
    scenario = Scenario()
    scenario.queue.has_complete_plan = True
    await scenario.run("plan")
    scenario.queue.block(scenario.queue.pop(), BlockReason.ARCHIVE_PENDING)
    await scenario.run("unblock plan")
    assert scenario.queue.count_blocked(None, None) == {"archive-pending": 1}
    scenario.queue.unblock("p")
    assert scenario.queue.count_blocked(None, None) == {}


def make_backlog(**pod_counts):
    return [
        make_decision(f"{name}{n}", name) for name, size in pod_counts.items() for n in range(size)
    ]


def start_all(queue):
    return [attempt.decision.pod for attempt in iter(lambda: start_next(queue), None)]


async def test_priorities_are_ordered_and_namespaces_are_round_robin():
    queue = Scenario().queue
    queue.replace_plan("second", make_backlog(a=3, b=1, c=2), 0)
    queue.replace_plan("first", make_backlog(d=2), 0)
    assert [pod.uid for pod in start_all(queue)] == ["d0", "d1", "a0", "b0", "c0", "a1", "c1", "a2"]


async def test_new_plan_retains_round_robin_position():
    queue, order = Scenario().queue, []
    for _ in range(4):
        queue.replace_plan("first", make_backlog(a=5, b=5, c=5), 0)
        order.append(start_next(queue).decision.pod.uid)
    assert order == ["a0", "b0", "c0", "a1"]


@pytest.mark.parametrize(("hung", "max_per_namespace"), [(1, 24), (2, 16), (5, 8), (60, 1)])
async def test_namespaces_with_hanging_deletes_leave_a_worker_free(hung, max_per_namespace):
    queue, pods = Scenario().queue, make_backlog(**{f"hung{n}-": 30 for n in range(hung)})
    queue.replace_plan("first", pods, 0)
    assert max(Counter(pod.namespace for pod in start_all(queue)).values()) == max_per_namespace

    queue.replace_plan("first", pods + make_backlog(late=1), 0)

    assert [pod.uid for pod in start_all(queue)] == ["late0"]


async def test_saturated_priority_does_not_delay_another():
    queue = Scenario().queue
    queue.replace_plan("first", make_backlog(**{f"hung{n}-": 1 for n in range(200)}), 0)
    assert len(start_all(queue)) == 96
    queue.replace_plan("second", make_backlog(other=1), 0)
    assert [pod.uid for pod in start_all(queue)] == ["other0"]


async def test_failed_pod_is_retried_after_the_others():
    scenario = Scenario()
    await scenario.run("plan start fail 7s")
    scenario.queue.replace_plan("first", [make_decision("p"), *make_backlog(default=2)], 0)
    assert [pod.uid for pod in start_all(scenario.queue)] == ["default0", "default1", "p"]
