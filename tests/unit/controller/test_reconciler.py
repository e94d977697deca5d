"""The reconciler with its cache and queue, on a simulated clock."""

import asyncio
from types import SimpleNamespace

import pytest

from podgc.cache.cluster_cache import ClusterCache
from podgc.controller.attempt import AttemptResult
from podgc.controller.deletion_queue import DeletionQueue
from podgc.controller.reconciler import PRIORITIES, Reconciler, Trigger, Triggers
from podgc.demo.objects import make_node
from podgc.kube.informer import InformerState
from podgc.model import AnnotatedSettings
from podgc.planning.index import ClusterIndex, DirtyFlags
from podgc.util.time import NEVER
from tests.support.objects import add_owner
from tests.support.planning import NOW, convert_object, load_policy
from tests.support.scripted import get_loop_time, make_versioned_pod, run_tasks

CLOCK = SimpleNamespace(now=lambda: NOW)


class Scenario:
    """A reconciler whose planners the test runs. By default, a cap retains one of `a` and `b`."""

    def __init__(self, policy="maxPerNamespace: 1", pods=None):
        pods = pods or [
            convert_object(make_versioned_pod("a", age=7200)),
            convert_object(make_versioned_pod("b")),
        ]
        self.cluster_index = ClusterIndex.from_objects(
            load_policy(policy), pods, [convert_object(make_node())]
        )
        self.cache = ClusterCache(SimpleNamespace(clock=CLOCK), self.cluster_index)
        self.queue, self.triggers = DeletionQueue(PRIORITIES), Triggers()
        self.reconciler = Reconciler(self.cache, self.queue, self.triggers, CLOCK)
        self.cache.listeners.append(self.reconciler)
        for resource in self.cache.informers:
            self.cache.on_state_changed(resource, InformerState.SYNCED)

    def run_pending_planners(self):
        for flag in self.reconciler.planners:
            if (trigger := self.triggers.by_flag[flag]).is_pending:
                self.reconciler.reconcile(flag, trigger.consume_request())


@pytest.mark.looptime
async def test_stream_of_requests_does_not_postpone_a_reconcile():
    started_at, call_times, trigger = get_loop_time(), [], Trigger()

    def compute(_):
        call_times.append(get_loop_time() - started_at)
        return NEVER

    async with run_tasks(trigger.run(compute, cpu_share=1, record_heartbeat=lambda: None)):
        for _ in range(1000):
            trigger.request_reconcile()
            await asyncio.sleep(0.001)
    assert call_times[0] < 0.05
    assert 100 < len(call_times) < 250


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("steps", "is_recent"),
    [
        ("read", False),
        ("read plan", True),
        ("plan read", True),
        ("plan read wait", False),
        ("read down wait up plan", False),
        ("down read wait up plan", False),
    ],
)
async def test_confirmation_counts_after_planning_and_not_after_an_outage(steps, is_recent):
    scenario = Scenario()
    for step in steps.split():
        if step == "read":
            scenario.cache.on_confirmed("pods", 0)
        elif step == "plan":
            scenario.run_pending_planners()
        elif step == "wait":
            await asyncio.sleep(3)
        else:
            state = InformerState.SYNCED if step == "up" else InformerState.BACKING_OFF
            scenario.cache.on_state_changed("nodes", state)
    assert scenario.cache.freshness.is_recent("pods", 2) == is_recent


@pytest.mark.looptime
async def test_deleting_a_pod_that_the_latest_plan_retained_triggers_a_replan():
    scenario = Scenario()
    cluster_index, reconciler, queue = scenario.cluster_index, scenario.reconciler, scenario.queue
    scenario.run_pending_planners()
    attempt = queue.start(queue.pop())
    # While its delete is in flight, `a` turns out to be the newer one.
    newer = convert_object(make_versioned_pod("a", "2", age=1800))
    reconciler.on_pod_changed("a", newer, cluster_index.upsert_pod(newer))
    scenario.run_pending_planners()
    assert [decision.pod.uid for decision in queue.iter_planned()] == ["b"]

    reconciler.on_pod_changed("a", None, cluster_index.remove_pod("a", NOW))
    queue.finish(attempt, AttemptResult.GONE)
    scenario.run_pending_planners()

    assert queue.pop() is None


@pytest.mark.looptime
async def test_stale_plan_does_not_queue_an_owner_whose_namespace_now_keeps_it():
    driver = make_versioned_pod("driver", age=7200)
    pods = [
        convert_object(driver),
        convert_object(add_owner(driver, make_versioned_pod("executor", age=7200))),
    ]
    scenario = Scenario("ttl: {succeeded: 1h}", pods)
    cluster_index, reconciler = scenario.cluster_index, scenario.reconciler
    scenario.run_pending_planners()

    reconciler.on_pod_changed("executor", None, cluster_index.remove_pod("executor", NOW))
    for pod in cluster_index.update_namespaces({"default": AnnotatedSettings(keep=True)}):
        reconciler.on_pod_changed(pod.uid, pod, DirtyFlags.EVERYTHING)
    reconciler.reconcile(DirtyFlags.NODE_RULES, 0)

    assert scenario.queue.pop() is None


@pytest.mark.looptime
@pytest.mark.parametrize("has_watch_failed", [False, True])
async def test_node_list_restarts_the_quarantine_only_after_a_watch_failure(has_watch_failed):
    scenario = Scenario(
        "nodeQuarantine: 0s", [convert_object(make_versioned_pod("orphan", node="absent"))]
    )
    scenario.run_pending_planners()
    (decision,) = scenario.queue.iter_planned()
    if has_watch_failed:
        scenario.cache.on_state_changed("nodes", InformerState.BACKING_OFF)
    scenario.cache.on_state_changed("nodes", InformerState.LISTING)
    assert scenario.reconciler.quarantine.is_quarantined(decision) is has_watch_failed
