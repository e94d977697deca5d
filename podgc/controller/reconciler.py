"""Runs the planners when the cache changes or a deadline passes, and queues their decisions."""

import asyncio
import time
from collections.abc import Callable, Container
from typing import NamedTuple

from podgc.archive.archiver import Archiver
from podgc.cache.cluster_cache import ClusterCache
from podgc.controller.attempt import AttemptResult, Observer
from podgc.controller.brake import BrakeState, LeaseControls
from podgc.controller.deletion_queue import DeletionQueue
from podgc.kube.clock import ServerClock
from podgc.model import Pod, Rule
from podgc.planning.decisions import Decision, Plan
from podgc.planning.headroom import reclassify_for_headroom
from podgc.planning.index import ClusterIndex, DirtyFlags
from podgc.planning.plan import plan_node_rules, split_owners
from podgc.planning.retention import plan_retention
from podgc.planning.stuck import plan_remedies
from podgc.util.asyncio import get_loop_time
from podgc.util.logging import log
from podgc.util.time import NEVER

# Coalesces a burst of watch events, such as the two that every deletion causes.
_COALESCE_SECONDS = 0.005
_MAX_THROTTLE_SECONDS = 1.5
# Timers do not follow steps of the wall clock, so a long delay is recomputed at this interval.
_MAX_REQUEUE_SECONDS = 60
# A confirmation that arrives before the other caches have synced remains usable for this long.
_EARLY_CONFIRMATION_TTL_SECONDS = 0.25
# An ownerReference can name any kind, so the set of kinds that were logged needs a bound.
_MAX_LOGGED_KINDS = 1000


class Trigger:
    """Coalesces the requests for one computation, and runs it."""

    def __init__(self) -> None:
        self._requested = asyncio.Event()
        self._requested_at = 0.0

    @property
    def is_pending(self) -> bool:
        return self._requested.is_set()

    def request_reconcile(self) -> None:
        if not self._requested.is_set():
            self._requested_at = get_loop_time()
            self._requested.set()

    def consume_request(self) -> float:
        """Clear the pending request, and return the event loop time at which it was made."""
        self._requested.clear()
        return self._requested_at

    async def run(
        self,
        compute: Callable[[float], float],
        cpu_share: float,
        record_heartbeat: Callable[[], None],
        min_interval: float = 0,
    ) -> None:
        """Call `compute(requested_at)` on request, and again after the seconds that it returns.

        Calls are throttled to `cpu_share`, not debounced, so a stream of requests postpones none.
        """
        self.request_reconcile()
        throttle = 0.0
        finished_at = get_loop_time()
        while True:
            await asyncio.sleep(max(_COALESCE_SECONDS, finished_at + throttle - get_loop_time()))
            record_heartbeat()
            cpu_at_start = time.thread_time()
            requeue_after = min(compute(self.consume_request()), _MAX_REQUEUE_SECONDS)
            cpu_seconds, finished_at = time.thread_time() - cpu_at_start, get_loop_time()
            throttle = min(cpu_seconds * (1 / cpu_share - 1), _MAX_THROTTLE_SECONDS)
            throttle = max(throttle, min_interval)
            timer = asyncio.get_running_loop().call_later(requeue_after, self.request_reconcile)
            try:
                await self._requested.wait()
            finally:
                timer.cancel()


class Triggers:
    """One trigger for each of the `DirtyFlags`."""

    def __init__(self) -> None:
        self.by_flag = {flag: Trigger() for flag in DirtyFlags}
        # Iterating over an IntFlag for each watch event would be slow.
        self._by_mask = [
            [self.by_flag[flag] for flag in DirtyFlags(mask)]
            for mask in range(DirtyFlags.EVERYTHING + 1)
        ]

    def request_reconcile(self, dirty: DirtyFlags = DirtyFlags.EVERYTHING) -> None:
        for trigger in self._by_mask[dirty]:
            trigger.request_reconcile()


class NodeQuarantine(Observer):
    """Delays the `orphaned` rule until a node has been missing for `nodeQuarantine` seconds."""

    def __init__(self, duration: float, node_rules_trigger: Trigger) -> None:
        self._duration, self._trigger = duration, node_rules_trigger
        # By node name, in event loop time. Counted from when synced caches first lacked the node.
        self.deadlines: dict[str, float] = {}

    def update(self, missing_nodes: set[str]) -> float:
        """Return the seconds until the next quarantine ends."""
        now = get_loop_time()
        self.deadlines = {n: self.deadlines.get(n, now + self._duration) for n in missing_nodes}
        return min((end - now for end in self.deadlines.values() if end > now), default=NEVER)

    def is_quarantined(self, decision: Decision) -> bool:
        if decision.rule is not Rule.ORPHANED:
            return False
        return get_loop_time() < self.deadlines.get(decision.pod.node or "", NEVER)

    def on_skipped(self, decision: Decision, result: AttemptResult) -> None:
        if result is AttemptResult.CONTRADICTED and decision.rule is Rule.ORPHANED:
            self.deadlines.pop(decision.pod.node or "", None)
            self._trigger.request_reconcile()


class Planner(NamedTuple):
    name: str
    build_plan: Callable[[ClusterIndex, float], Plan]
    cpu_share: float


# In order of priority. Each has its own loop and its own workers, so none waits for another.
_PLANNERS = {
    DirtyFlags.NODE_RULES: Planner("node rules", plan_node_rules, cpu_share=0.2),
    DirtyFlags.RETENTION: Planner("retention", plan_retention, cpu_share=0.05),
    DirtyFlags.REMEDIES: Planner("remedies", plan_remedies, cpu_share=0.02),
}
# For pods that own other pods. Whether such a pod is due depends on all plans together.
_OWNERS_PRIORITY = "owners"
PRIORITIES = (*(planner.name for planner in _PLANNERS.values()), _OWNERS_PRIORITY)


class Reconciler:
    """A `CacheListener` that keeps the plans in the deletion queue current."""

    def __init__(
        self,
        cache: ClusterCache,
        queue: DeletionQueue,
        triggers: Triggers,
        clock: ServerClock,
        *,
        controls: LeaseControls | None = None,
        archiver: Archiver | None = None,
        selected_uids: Container[str] | None = None,
        on_planned: Callable[[float], None] | None = None,
    ) -> None:
        """Pods outside `selected_uids` count in the plans as usual, but are never queued."""
        self._cache, self._cluster_index, self._queue = cache, cache.cluster_index, queue
        self._triggers, self._clock = triggers, clock
        self._controls, self._archiver = controls, archiver
        self._selected_uids, self._on_planned = selected_uids, on_planned
        policy = cache.cluster_index.resolved_policy.policy
        self.quarantine = NodeQuarantine(
            policy.node_quarantine, triggers.by_flag[DirtyFlags.NODE_RULES]
        )
        # The decisions of the latest plan that wait for the node quarantine.
        self.quarantined: list[Decision] = []
        self.planners = dict(_PLANNERS)
        if not policy.remedies:
            # The remedy planner would find nothing, but would delay each cache confirmation.
            del self.planners[DirtyFlags.REMEDIES]
        self._logged_kinds: set[str] = set()
        # Each planner's latest plan since the caches last synced.
        self._plans: dict[DirtyFlags, Plan] = {}
        # By resource: when a confirmation arrived, and the age of its evidence in seconds.
        self._received_confirmations: dict[str, tuple[float, float]] = {}
        # By resource: the planners that must run before a confirmation counts, and its age.
        self._deferred_confirmations: dict[str, tuple[set[DirtyFlags], float]] = {}

    @property
    def is_up_to_date(self) -> bool:
        """Whether the plans reflect every change in the cache."""
        return self._queue.has_complete_plan and not self._get_pending_planners()

    def get_node_rule_uids(self) -> set[str]:
        """Return the uids of the pods that a node rule deletes, including quarantined ones."""
        plan = self._plans.get(DirtyFlags.NODE_RULES, Plan())
        return {decision.pod.uid for decision in plan.deletions}

    def reconcile(self, flag: DirtyFlags, requested_at: float) -> float:
        """Run the planner for `flag`. Return the seconds until its plan changes without events."""
        if not self._cache.has_synced():
            return NEVER
        planner, started_at, now = self.planners[flag], time.monotonic(), self._clock.now()
        plan = self._plans[flag] = planner.build_plan(self._cluster_index, now)
        if (selected := self._selected_uids) is not None:
            plan.deletions = [d for d in plan.deletions if d.pod.uid in selected]
            plan.owner_deletions = [d for d in plan.owner_deletions if d.pod.uid in selected]
        due, requeue_after = plan.deletions, plan.requeue_at - now
        if flag is DirtyFlags.NODE_RULES:
            quarantine_seconds = self.quarantine.update(self._cluster_index.get_missing_nodes())
            requeue_after = min(requeue_after, quarantine_seconds)
            due, self.quarantined = [], []
            for decision in plan.deletions:
                is_quarantined = self.quarantine.is_quarantined(decision)
                (self.quarantined if is_quarantined else due).append(decision)
            self._triggers.request_reconcile(DirtyFlags.STUCK)
        elif flag is DirtyFlags.RETENTION:
            self._cache.freshness.schedule_renewal(requeue_after)
            self._log_untrusted_kinds()
            if self._archiver and self._archiver.is_store_down:
                due = reclassify_for_headroom(self._cluster_index, due)
        self._queue.replace_plan(planner.name, due, requested_at)
        self._queue.replace_plan(
            _OWNERS_PRIORITY, self._get_due_owner_pod_decisions(), requested_at
        )
        self._queue.has_complete_plan = len(self._plans) == len(self.planners)
        if self._controls and self._controls.brake_state is BrakeState.UNDECIDED:
            # Evaluate the brake now, instead of at the next renewal of the Lease.
            self._controls.evaluate_brake()
        for resource, (pending, age) in list(self._deferred_confirmations.items()):
            self._confirm_after(pending - {flag}, resource, age)
        if self._on_planned:
            self._on_planned(time.monotonic() - started_at)
        return requeue_after

    def on_pod_changed(self, uid: str, pod: Pod | None, dirty: DirtyFlags) -> None:
        if not self._cache.has_synced("pods") and len(self._queue) == 0:
            # Request no plan during the initial list. Every planner runs once the caches sync.
            return
        if dirty is DirtyFlags.EVERYTHING:
            # The pod's Namespace may have changed, which its resourceVersion does not show.
            for plan in self._plans.values():
                plan.owner_deletions = [d for d in plan.owner_deletions if d.pod.uid != uid]
        elif (pod is None or pod.deletion) and self._queue.is_deletion_expected(uid):
            # The plan already counts this pod as deleted, so no other pod's retention changes.
            dirty &= ~DirtyFlags.RETENTION
        self._queue.on_pod_changed(uid, pod)
        self._triggers.request_reconcile(dirty)

    def on_node_changed(self, name: str, dirty: DirtyFlags) -> None:
        if name in self._cluster_index.nodes:
            self.quarantine.deadlines.pop(name, None)
        self._triggers.request_reconcile(dirty)

    def on_sync_changed(self, resource: str, *, has_missed_events: bool) -> None:
        if has_missed_events and resource == "nodes":
            # A node may have been created and deleted again while the watch was down.
            self.quarantine.deadlines.clear()
        self._plans.clear()
        self.quarantined, self._queue.has_complete_plan = [], False
        # These confirmations could be arbitrarily old when the planners next run.
        self._deferred_confirmations.clear()
        self._triggers.request_reconcile()

    def on_confirmed(self, resource: str, age: float) -> None:
        self._received_confirmations[resource] = get_loop_time(), age
        if not self._cache.has_synced():
            return
        received, self._received_confirmations = self._received_confirmations, {}
        for name, (received_at, evidence_age) in received.items():
            is_recent = get_loop_time() - received_at < _EARLY_CONFIRMATION_TTL_SECONDS
            if is_recent and name not in self._deferred_confirmations:
                self._confirm_after(self._get_pending_planners(), name, evidence_age)

    def _get_pending_planners(self) -> set[DirtyFlags]:
        return {flag for flag in self.planners if self._triggers.by_flag[flag].is_pending}

    def _confirm_after(self, pending: set[DirtyFlags], resource: str, age: float) -> None:
        """Record a confirmation of `resource` once the `pending` planners have used its data."""
        if pending:
            self._deferred_confirmations[resource] = pending, age
        else:
            self._deferred_confirmations.pop(resource, None)
            self._cache.freshness.record_confirmation(resource, age)
            self._queue.unblock()

    def _log_untrusted_kinds(self) -> None:
        for kind, pod_count in self._cluster_index.untrusted_kind_counts.items():
            if kind not in self._logged_kinds and len(self._logged_kinds) < _MAX_LOGGED_KINDS:
                self._logged_kinds.add(kind)
                log.info("owner kind not trusted", ownerKind=kind, pods=pod_count)

    def _get_due_owner_pod_decisions(self) -> list[Decision]:
        pods, plans = self._cluster_index.pods, self._plans.values()
        # Skip the decisions for pods that have changed since their planner last ran.
        owners = [
            decision
            for plan in plans
            for decision in plan.owner_deletions
            if (pod := pods.get(decision.pod.uid))
            and pod.resource_version == decision.pod.resource_version
        ]
        if not owners:
            return []
        deleted_uids = {decision.pod.uid for plan in plans for decision in plan.deletions}
        deletable, _ = split_owners(self._cluster_index, owners, deleted_uids)
        return [decision for decision in deletable if not self.quarantine.is_quarantined(decision)]
