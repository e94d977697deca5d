"""Tracks each due pod from the plan that names it until the cache shows its deletion."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import assert_never

from podgc.controller.attempt import Attempt, AttemptResult, BlockReason, DeleteOutcome, Observer
from podgc.kube.errors import ApiError
from podgc.model import NODE_RULES, Pod, Rule
from podgc.planning.decisions import Decision
from podgc.util.asyncio import get_loop_time
from podgc.util.time import NEVER
from podgc.util.workqueue import WorkQueue

_BACKOFF_SECONDS = (5, 300)
# After a conflict the watch normally delivers a newer version. If not, retry after this delay.
_CONFLICT_RETRY_SECONDS = 60
# A pod that disappears this soon after a lost response counts as deleted by podgc.
_ATTRIBUTION_WINDOW_SECONDS = 5


class State(Enum):
    # Waiting for a worker.
    DUE = auto()
    # Refused by the write gate. The next plan, or `unblock`, makes the pod due again.
    BLOCKED = auto()
    RUNNING = auto()
    BACKING_OFF = auto()
    # A precondition failed. The pod is due again when a plan names a newer resourceVersion.
    CONFLICTED = auto()
    # The pod is deleted, but still in the cache.
    DONE = auto()


_WAITING_STATES = State.DUE, State.BLOCKED
# A new plan or consistent read does not clear these, so the pod is still counted under them.
_PERSISTENT_REASONS = BlockReason.ARCHIVE_PENDING, BlockReason.RETRYING


@dataclass(slots=True, eq=False)
class _Entry:
    decision: Decision
    priority: str
    # In event loop time.
    due_since: float
    state: State = State.DUE
    # Why the pod was last not deleted. None while nothing is known to block it.
    block_reason: BlockReason | None = None
    # The latest plan names the pod, and the cached pod has not changed since.
    is_planned: bool = True
    # The cache has shown the pod deleted, or with the decision's action completed.
    is_completed: bool = False
    # The running attempt, or the last attempt if the outcome of its delete is unknown.
    attempt: Attempt | None = None
    # The latest cached resourceVersion without a forced deletion, since `attempt` started.
    live_version: str | None = None
    # When the cache or a response first showed the pod deleted, since `attempt` started.
    seen_deleted_at: float = NEVER


class DeletionQueue:
    """Plans ignore requests in flight, so a pod's entry outlives the plan that created it."""

    def __init__(self, priorities: Sequence[str]) -> None:
        """`priorities` start with the highest. Each has its own plan and its own workers."""
        self.work: WorkQueue[_Entry] = WorkQueue(priorities, _BACKOFF_SECONDS)
        # Notified of the deletions that only the cache reveals, after a lost or failed request.
        self.observers: list[Observer] = []
        # Whether every planner has run since the caches last synced. The reconciler sets it.
        self.has_complete_plan = False
        # By uid. `_plans` has the entries of each priority's latest plan, in deletion order.
        self._entries: dict[str, _Entry] = {}
        self._plans: dict[str, dict[str, _Entry]] = {priority: {} for priority in priorities}
        self._blocked_priorities: set[str] = set()

    def __len__(self) -> int:
        return len(self._entries)

    def get_state(self, uid: str) -> State | None:
        return entry.state if (entry := self._entries.get(uid)) else None

    def get_planned_decision(self, uid: str) -> Decision | None:
        """Return the latest decision for the pod, unless the pod or the plan has changed since."""
        entry = self._entries.get(uid)
        return entry.decision if entry and entry.is_planned else None

    def iter_planned(self) -> Iterator[Decision]:
        return (entry.decision for entry in self._entries.values() if entry.is_planned)

    def may_be_due(self, uid: str) -> bool:
        """Whether the pod `uid` is in the queue, or the plan is still incomplete."""
        return uid in self._entries or not self.has_complete_plan

    def is_deletion_expected(self, uid: str) -> bool:
        """Whether the pod's delete is running or done, and the latest plan still includes it."""
        entry = self._entries.get(uid)
        if entry is None or entry.state not in (State.RUNNING, State.DONE):
            return False
        return uid in self._plans[entry.priority]

    def count_due(self) -> Counter[Rule] | None:
        """Return the number of due pods by rule, or None without a complete plan."""
        if not self.has_complete_plan:
            return None
        return Counter(decision.rule for decision in self.iter_planned())

    def get_block_reason(self, uid: str) -> BlockReason | None:
        return entry.block_reason if (entry := self._entries.get(uid)) else None

    def count_blocked(
        self, pause_reason: BlockReason | None, brake_reason: BlockReason | None
    ) -> Counter[BlockReason]:
        """Count the due pods that have no attempt running, by the last reason that blocked each.

        `pause_reason` and `brake_reason` take precedence, because a pause checks no pod.
        """
        pause_reason = pause_reason or (None if self.has_complete_plan else BlockReason.CACHE_STALE)
        groups = Counter(
            (entry.decision.rule in NODE_RULES, entry.block_reason)
            for entry in self._entries.values()
            if entry.is_planned and entry.state not in (State.RUNNING, State.DONE)
        )
        counts: Counter[BlockReason] = Counter()
        for (is_node_rule, last_reason), count in groups.items():
            if reason := pause_reason or (None if is_node_rule else brake_reason) or last_reason:
                counts[reason] += count
        return counts

    def replace_plan(self, priority: str, decisions: Iterable[Decision], due_since: float) -> None:
        """Queue `decisions`, and drop those of the previous plan of `priority` that it omits."""
        self.work.clear(priority)
        omitted, plan = self._plans[priority], {}
        for decision in decisions:
            uid = decision.pod.uid
            if (entry := self._entries.get(uid)) is None:
                entry = self._entries[uid] = _Entry(decision, priority, due_since)
            else:
                self._plans[entry.priority].pop(uid, None)
                if entry.state is State.CONFLICTED and not _has_same_version(entry, decision):
                    entry.state = State.DUE
                entry.decision, entry.priority = decision, priority
                entry.is_planned = not entry.is_completed
            plan[uid] = entry
        self._plans[priority] = plan
        for entry in omitted.values():
            entry.is_planned = False
            self._remove_if_idle(entry)
        self._enqueue_plan(priority)

    def unblock(self, uid: str | None = None) -> None:
        """Make the blocked pod `uid` due again, or every blocked pod if `uid` is None."""
        if uid is None:
            for priority in list(self._blocked_priorities):
                self.work.clear(priority)
                self._enqueue_plan(priority)
        elif (entry := self._entries.get(uid)) and entry.state in _WAITING_STATES:
            entry.block_reason = None
            if entry.state is State.BLOCKED:
                self._enqueue(entry)

    def pop(self) -> Decision | None:
        """Return the next decision for which a worker is free. Pass it to `block` or `start`."""
        return entry.decision if (entry := self.work.pop()) else None

    def block(self, decision: Decision, reason: BlockReason) -> None:
        entry = self._entries[decision.pod.uid]
        entry.state, entry.block_reason = State.BLOCKED, reason
        self._blocked_priorities.add(entry.priority)

    def start(self, decision: Decision) -> Attempt:
        """Occupy a worker and return a new attempt, which must be passed to `finish`."""
        entry = self._entries[decision.pod.uid]
        attempt = Attempt(decision, entry.due_since)
        if previous := entry.attempt:
            attempt.delete_outcome, attempt.outcome_unknown_since = (
                previous.delete_outcome,
                previous.outcome_unknown_since,
            )
        entry.state, entry.attempt, entry.block_reason = State.RUNNING, attempt, None
        entry.live_version, entry.seen_deleted_at = None, NEVER
        self.work.mark_running(entry, decision.pod.namespace, entry.priority)
        return attempt

    def finish(self, attempt: Attempt, result: AttemptResult | ApiError) -> None:
        entry = self._entries[attempt.decision.pod.uid]
        self.work.mark_done(entry)
        if result is AttemptResult.DONE or attempt.is_superseded_by(entry.live_version):
            attempt.delete_outcome = DeleteOutcome.KNOWN
        # A conflict can mean that a new pod has the same name. If not, the cache shows that later.
        if result in (AttemptResult.GONE, AttemptResult.CHANGED):
            entry.seen_deleted_at = min(entry.seen_deleted_at, get_loop_time())
        if entry.is_completed:
            self._remove_completed(entry)
            return
        if attempt.delete_outcome is DeleteOutcome.KNOWN:
            entry.attempt = None
        elif isinstance(result, ApiError):
            attempt.delete_outcome = DeleteOutcome.UNATTRIBUTED
        match result:
            case AttemptResult.DONE | AttemptResult.GONE:
                entry.state = State.DONE
            case AttemptResult.CHANGED if _has_same_version(entry, attempt.decision):
                entry.state, entry.block_reason = State.CONFLICTED, BlockReason.RETRYING
                self.work.delay(entry, _CONFLICT_RETRY_SECONDS, self._enqueue)
            case AttemptResult.CHANGED | AttemptResult.WITHHELD:
                self._enqueue(entry)
            case AttemptResult.CONTRADICTED | ApiError():
                retry_after = result.retry_delay if isinstance(result, ApiError) else 0
                delay = max(self.work.record_failure(entry), retry_after)
                entry.state, entry.block_reason = State.BACKING_OFF, BlockReason.RETRYING
                self.work.delay(entry, delay, self._enqueue)
            case _:
                assert_never(result)

    async def wait_until_finished(self, uid: str) -> None:
        """Wait until no attempt is running for the pod `uid`."""
        await self.work.wait_until(lambda: self.get_state(uid) is not State.RUNNING)

    def on_pod_changed(self, uid: str, pod: Pod | None) -> None:
        """Invalidate the decision for a pod that has changed, or was deleted if `pod` is None."""
        if (entry := self._entries.get(uid)) is None:
            return
        # If the decision is valid for the new version too, the next plan repeats it.
        entry.is_planned = False
        if entry.state is State.DUE:
            self.work.discard(entry)
        if pod is None or (entry.attempt or entry).decision.is_completed_by(pod):
            entry.is_completed = True
            entry.seen_deleted_at = min(entry.seen_deleted_at, get_loop_time())
            if entry.state is not State.RUNNING:
                self._remove_completed(entry)
        elif not (pod.deletion and pod.deletion.is_forced):
            entry.live_version = pod.resource_version
            # `finish` evaluates a running attempt, whose own phase patch can reach the cache
            # before the response does.
            attempt = None if entry.state is State.RUNNING else entry.attempt
            if attempt and attempt.is_superseded_by(pod.resource_version):
                entry.attempt = None
                if uid not in self._plans[entry.priority]:
                    self._remove_if_idle(entry)

    def _enqueue(self, entry: _Entry) -> None:
        entry.state = State.DUE
        if entry.is_planned:
            self.work.add(entry, entry.decision.pod.namespace, entry.priority)
        elif entry.decision.pod.uid not in self._plans[entry.priority]:
            self._remove_if_idle(entry)

    def _enqueue_plan(self, priority: str) -> None:
        self._blocked_priorities.discard(priority)
        waiting = [e for e in self._plans[priority].values() if e.state in _WAITING_STATES]
        for entry in waiting:
            entry.state = State.DUE
            if entry.block_reason not in _PERSISTENT_REASONS:
                entry.block_reason = None
        items = ((entry, entry.decision.pod.namespace) for entry in waiting if entry.is_planned)
        self.work.add_all(items, priority)

    def _remove_if_idle(self, entry: _Entry) -> None:
        """Remove a waiting `entry`, unless its delete request has an unknown outcome."""
        is_unresolved = entry.attempt and entry.attempt.delete_outcome is not DeleteOutcome.KNOWN
        if entry.state in _WAITING_STATES and not is_unresolved:
            self.work.forget(self._entries.pop(entry.decision.pod.uid))

    def _remove_completed(self, entry: _Entry) -> None:
        uid, attempt = entry.decision.pod.uid, entry.attempt
        self.work.forget(self._entries.pop(uid))
        self._plans[entry.priority].pop(uid, None)
        if attempt is None or attempt.delete_outcome is DeleteOutcome.KNOWN:
            return
        is_prompt = (
            entry.seen_deleted_at - attempt.outcome_unknown_since <= _ATTRIBUTION_WINDOW_SECONDS
        )
        lag = get_loop_time() - entry.due_since
        for observer in self.observers:
            if attempt.delete_outcome is DeleteOutcome.LIKELY_PODGC and is_prompt:
                observer.on_deleted(attempt.decision, lag, confirmed=False)
            else:
                observer.on_deleted_unattributed(attempt.decision)


def _has_same_version(entry: _Entry, decision: Decision) -> bool:
    return entry.decision.pod.resource_version == decision.pod.resource_version
