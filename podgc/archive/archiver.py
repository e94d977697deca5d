"""Decides which pods are archived and when, and whether a deletion must wait for the archive."""

import asyncio
import contextlib
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from podgc.archive.events import PodEvents
from podgc.archive.format import DeletionRecord, PodKey
from podgc.archive.log_capture import LogCapture
from podgc.archive.recorder import PodArchiveState, Recorder, RecordResult
from podgc.archive.store import Store, StoreError
from podgc.archive.writer import ArchiveWriter
from podgc.kube.client import Reader
from podgc.kube.errors import ApiError
from podgc.model import NODE_RULES, Pod, Rule
from podgc.planning.decisions import Action, Decision
from podgc.planning.index import ClusterIndex
from podgc.util.asyncio import get_loop_time, run_until_first_completes, wait_with_timeout
from podgc.util.logging import RECORD_LOST_EVENT, log
from podgc.util.time import NEVER, format_time
from podgc.util.workqueue import WorkQueue

RESULTS = ("stored", "incomplete", "lost", "failed")
_BACKOFF_SECONDS = (1, 60)
# The store counts as down once its writes have failed for this long.
_STORE_DOWN_AFTER_SECONDS = 10
# While the store is down, one attempt starts per interval, so that few logs are read in vain.
_STORE_PROBE_INTERVAL_SECONDS = 1
_MAX_STORE_BACKOFF_SECONDS = 2
# A pod that finished this recently may be deleted soon by its owner, so it is archived first.
_FRESH_POD_SECONDS = 300
# The maximum age of an unfinished pod's interim record when a remedy deletes the pod.
_MAX_INTERIM_AGE_SECONDS = 600
# A standby remembers a deleted pod for this long, which exceeds the duration of a failover.
_STANDBY_RETENTION_SECONDS = 60
# The API server can still be processing a delete of the previous leader after this long.
_LATE_DELETE_SECONDS = 60
_EVENT_LIST_TIMEOUT_SECONDS = 10
_HEARTBEAT_INTERVAL_SECONDS = 30
# For a pod that is deleted before its Namespace is in the cache.
_NAMESPACE_POLL_INTERVAL_SECONDS, _NAMESPACE_TIMEOUT_SECONDS = 1, 3600
# A log read that lasts longer releases its worker and continues, up to this many reads.
_SLOW_READ_SECONDS, _MAX_SLOW_READS = 1, 64
# A kubelet gets no more requests while this many have had no response for this long.
_MAX_UNANSWERED_READS, _UNANSWERED_READ_SECONDS = 24, 2
# These bound the memory that deleted pods use while the store is down.
_MAX_DELETED_PODS, _MAX_LAST_STATE_BYTES = 50_000, 2**25


class Priority(Enum):
    # The pod has just finished, and may be deleted soon.
    FRESH = auto()
    # A deletion waits for the pod's record.
    AWAITED = auto()
    BACKLOG = auto()


class State(Enum):
    DUE = auto()
    RUNNING = auto()
    BACKING_OFF = auto()
    # Nothing more can be stored until the pod changes or is deleted.
    IDLE = auto()


@dataclass(slots=True, eq=False)
class Entry(PodArchiveState):
    """A pod in the backlog. Its times are in event loop time."""

    state: State = State.IDLE
    priority: Priority = Priority.BACKLOG
    # The pod changed during the running attempt, so another attempt must follow.
    is_dirty: bool = False
    # When the current series of failed attempts began, and the last error message.
    last_error: tuple[float, str] | None = None
    # When an interim record was last stored with every readable log.
    interim_stored_at: float = -NEVER
    # The compressed JSON of a deleted pod.
    last_state: bytes = b""
    # Reset to None once it is stored.
    deletion_record: DeletionRecord | None = None
    is_deleted_by_podgc: bool = False
    is_lost: bool = False
    # None once the pod's Namespace is in the cache.
    awaits_namespace_since: float | None = None


class StoreHealth:
    def __init__(self) -> None:
        # When the current series of failed writes began, in event loop time, and the last message.
        self.last_error: tuple[float, str] | None = None
        self.is_down = False
        self.recovered_at = -NEVER

    def record_success(self) -> None:
        if self.is_down:
            self.recovered_at = get_loop_time()
        self.last_error, self.is_down = None, False

    def record_failure(self, message: str) -> bool:
        """Return True if this is the failure with which the store begins to count as down."""
        now, was_down = get_loop_time(), self.is_down
        self.last_error = self.last_error[0] if self.last_error else now, message
        self.is_down = now - self.last_error[0] >= _STORE_DOWN_AFTER_SECONDS
        return self.is_down and not was_down


class Backlog:
    """The pods that are not fully archived. No namespace, kubelet or log can occupy all workers."""

    def __init__(self) -> None:
        # Fresh pods have their own workers. The other two priorities share theirs.
        self.queue: WorkQueue[Entry] = WorkQueue(("fresh", "other"), _BACKOFF_SECONDS)
        # By uid.
        self.entries: dict[str, Entry] = {}
        self._captures: dict[Entry, LogCapture] = {}
        # The node name of each read that has released its worker.
        self._slow_reads: dict[LogCapture, str | None] = {}
        self._deleted_count = self._last_state_bytes = 0

    @property
    def is_over_capacity(self) -> bool:
        return self._deleted_count > _MAX_DELETED_PODS

    def add(self, pod: Pod) -> Entry:
        entry = self.entries[pod.uid] = Entry(pod)
        return entry

    def remove(self, entry: Entry) -> None:
        self.queue.forget(self.entries.pop(entry.pod.uid))
        self._deleted_count -= entry.is_deleted
        self._last_state_bytes -= len(entry.last_state)
        entry.state, entry.last_state = State.IDLE, b""
        self.queue.notify()

    def mark_deleted(self, entry: Entry, last_state: bytes | None) -> None:
        entry.is_deleted = True
        self._deleted_count += 1
        if last_state and self._last_state_bytes < _MAX_LAST_STATE_BYTES:
            entry.last_state = zlib.compress(last_state, 1)
            self._last_state_bytes += len(entry.last_state)
        # A log that is already streaming ends by itself.
        if (capture := self._captures.get(entry)) and capture.is_awaiting_response:
            capture.interrupt()

    def enqueue(self, entry: Entry, priority: Priority | None = None) -> None:
        """Queue an attempt for `entry`, by default with its previous priority."""
        priority = priority or entry.priority
        if entry.state is State.RUNNING:
            entry.is_dirty = True
        elif (entry.state, entry.priority) != (State.DUE, priority):
            entry.state, entry.priority = State.DUE, priority
            is_deferred = priority is Priority.BACKLOG
            self.queue.add(entry, entry.pod.namespace, _get_pool(entry), is_deferred=is_deferred)

    def delay(self, entry: Entry, seconds: float) -> None:
        entry.state = State.BACKING_OFF
        self.queue.delay(entry, seconds, self.enqueue)

    @contextlib.contextmanager
    def occupy_worker(self, entry: Entry, capture: LogCapture) -> Iterator[None]:
        """Occupy a worker until the block ends, or until `capture` proves to be a slow read."""
        loop, timer = asyncio.get_running_loop(), None

        def check_read() -> None:
            nonlocal timer
            if capture.is_reading and len(self._slow_reads) < _MAX_SLOW_READS:
                self._slow_reads[capture] = entry.pod.node
                self.queue.mark_done(entry)
                return
            if capture.is_reading:
                capture.interrupt()
            # A slow write to the store retains its worker, which throttles further reads.
            timer = loop.call_later(_SLOW_READ_SECONDS, check_read)

        self.queue.mark_running(entry, entry.pod.namespace, _get_pool(entry))
        self._captures[entry], timer = capture, loop.call_later(_SLOW_READ_SECONDS, check_read)
        try:
            yield
        finally:
            timer.cancel()
            del self._captures[entry]
            if capture in self._slow_reads:
                del self._slow_reads[capture]
            else:
                self.queue.mark_done(entry)

    def get_skip_reason(self, node: str | None) -> str | None:
        """Return why no log may be requested from the kubelet on `node` now, or None."""
        started_before = get_loop_time() - _UNANSWERED_READ_SECONDS
        unanswered_count = sum(
            name == node and read.started_at < started_before and read.is_awaiting_response
            for read, name in self._slow_reads.items()
        )
        is_unresponsive = unanswered_count >= _MAX_UNANSWERED_READS
        return f"the kubelet on {node} does not answer" if is_unresponsive else None


class OptOuts:
    """Tells whether `podgc/archive` is off for a pod, on the pod itself or on its Namespace.

    The two watches are independent, so a Namespace can leave the cache before its last pod does.
    The opt-out of a deleted Namespace is therefore retained while the cache has pods of it.
    """

    def __init__(self, cluster_index: ClusterIndex) -> None:
        self._cluster_index = cluster_index
        self._namespaces: set[str] = set()

    def is_opted_out(self, pod: Pod) -> bool:
        if (is_enabled := pod.metadata.settings.archive) is None:
            if (settings := self._cluster_index.namespaces.settings.get(pod.namespace)) is None:
                is_enabled = pod.namespace not in self._namespaces
            else:
                is_enabled = settings.archive is not False
        return not is_enabled and self._cluster_index.resolved_policy.uses_annotations(pod)

    def record_namespace(self, name: str) -> None:
        """Record the cached opt-out of the Namespace `name`, in case the Namespace is deleted."""
        if (settings := self._cluster_index.namespaces.settings.get(name)) is None:
            return
        if settings.archive is not False:
            self._namespaces.discard(name)
        elif name not in self._namespaces:
            populated = self._cluster_index.namespace_pod_counts
            self._namespaces = {other for other in self._namespaces if other in populated} | {name}

    def record_and_check(self, pod: Pod) -> bool:
        """Call `record_namespace`, then return whether `pod` is opted out of the archive."""
        self.record_namespace(pod.namespace)
        return self.is_opted_out(pod)


class Deletions(Protocol):
    """The part of the controller's deletion queue that the archiver uses."""

    def may_be_due(self, uid: str) -> bool: ...
    def unblock(self, uid: str) -> None: ...
    async def wait_until_finished(self, uid: str) -> None: ...


class Archiver:
    """A pod is in the backlog from when it finishes until all of its data is stored."""

    def __init__(
        self,
        reader: Reader,
        store: Store,
        cluster_index: ClusterIndex,
        deletions: Deletions,
        *,
        is_leader: Callable[[], bool],
        on_store_down: Callable[[], None],
        is_on_demand: bool,
    ) -> None:
        """With `is_on_demand`, a pod is archived only when `request_record` asks for it."""
        self._reader, self._cluster_index, self._deletions = reader, cluster_index, deletions
        self._is_leader, self._leading_since = is_leader, NEVER
        self._on_store_down, self._is_on_demand = on_store_down, is_on_demand
        self._policy, self._health = cluster_index.resolved_policy.archive, StoreHealth()
        # Only a write shows that the store works, because a full store still serves reads.
        self._writer = ArchiveWriter(store, on_written=self._health.record_success)
        self._events = PodEvents(reader, cluster_index.scope.namespace, self._may_need_events)
        self._opt_outs, self._backlog = OptOuts(cluster_index), Backlog()
        self._recorder = Recorder(
            reader,
            self._writer,
            cluster_index.resolved_policy,
            self._events,
            self._opt_outs.record_and_check,
        )
        # The existing pods whose final record is stored.
        self._stored_uids: set[str] = set()
        self.results: Counter[str] = Counter()

    @property
    def is_store_down(self) -> bool:
        return self._health.is_down

    def count_pending(self) -> int:
        """Return 0 on a standby, which does not know what the leader has stored."""
        uids = self._backlog.entries if self._is_leader() else ()
        return sum(self.is_archiving(uid) and uid not in self._stored_uids for uid in uids)

    def is_archiving(self, uid: str) -> bool:
        entry = self._backlog.entries.get(uid)
        return entry is not None and entry.state is not State.IDLE

    def get_last_error(self, uid: str) -> tuple[float, str] | None:
        """Return since when archiving the pod has failed, in event loop time, and the message."""
        entry = self._backlog.entries.get(uid)
        return (entry.last_error or self._health.last_error) if entry else None

    def allows_deletion(self, decision: Decision) -> bool:
        """Whether the pod's record is stored, or `decision` does not have to wait for it."""
        pod = decision.pod
        if pod.uid in self._stored_uids or decision.rule in NODE_RULES:
            return True
        # Above its threshold, PodGC would delete these pods, and protected ones with them.
        if decision.rule is Rule.TERMINATED and self._health.is_down:
            return True
        if (entry := self._backlog.entries.get(pod.uid)) is None:
            return not self._should_archive(pod)
        interim_age = get_loop_time() - entry.interim_stored_at
        return not pod.termination and interim_age < _MAX_INTERIM_AGE_SECONDS

    def request_record(self, pod: Pod) -> None:
        """Archive `pod` ahead of the backlog, because its deletion is waiting."""
        entry = self._backlog.entries.get(pod.uid) or self._backlog.add(pod)
        is_in_backlog = entry.state is State.DUE and entry.priority is Priority.BACKLOG
        if entry.state is State.IDLE or is_in_backlog:
            self._backlog.enqueue(entry, Priority.AWAITED)

    def on_pod_changed(self, pod: Pod) -> None:
        """Also called when the pod's Namespace is added or changed."""
        self._opt_outs.record_namespace(pod.namespace)
        entry = self._backlog.entries.get(pod.uid)
        if not (pod.termination or pod.deletion or entry) or pod.uid in self._stored_uids:
            return
        is_selected = pod.uid in self._cluster_index.pods and self._should_archive(pod)
        is_namespace_known = self._cluster_index.namespaces.is_known(pod.namespace)
        if not entry:
            if is_selected and not self._is_on_demand:
                entry = self._backlog.add(pod)
                entry.awaits_namespace_since = None if is_namespace_known else get_loop_time()
                self._backlog.enqueue(entry, self._get_priority(pod))
            return
        previous, entry.pod = entry.pod, pod
        is_needed = is_selected or entry.has_interim_record or entry.deletion_record
        is_unneeded = not is_needed or self._opt_outs.is_opted_out(pod)
        if entry.state is not State.RUNNING and is_unneeded:
            self._remove(entry)
        elif entry.awaits_namespace_since is not None and is_namespace_known:
            entry.awaits_namespace_since = None
            self._backlog.enqueue(entry, self._get_priority(pod))
        elif _get_stage(previous) != _get_stage(pod):
            if pod.termination and not previous.termination:
                entry.first_attempt_at = NEVER
            self._backlog.enqueue(entry, Priority.FRESH)

    def on_pod_deleted(self, pod: Pod, last_state: bytes | None) -> None:
        is_stored, entry = pod.uid in self._stored_uids, self._backlog.entries.get(pod.uid)
        if not (entry or is_stored):
            self._events.remove_pod(pod.uid)
            return
        entry = entry or self._backlog.add(pod)
        self._backlog.mark_deleted(entry, None if is_stored else last_state)
        if not entry.is_deleted_by_podgc:
            # The previous leader may have deleted the pod without having time to record that.
            is_new_leader = get_loop_time() < self._leading_since + _LATE_DELETE_SECONDS
            may_be_podgc = is_new_leader and self._deletions.may_be_due(pod.uid)
            is_other = self._is_leader() and not may_be_podgc
            entry.deletion_record = _build_external_deletion(
                pod, self._reader.clock.now(), is_other=is_other
            )
        self._backlog.enqueue(entry, Priority.FRESH)
        if self._backlog.is_over_capacity and entry.state is not State.RUNNING:
            self._count_as_lost(entry, "too many pods are waiting for the store")
            self._remove(entry)
        elif not self._is_leader():
            loop = asyncio.get_running_loop()
            loop.call_later(_STANDBY_RETENTION_SECONDS, self._remove_entry_if_standby, entry)

    def record_deletion(self, decision: Decision, *, is_confirmed: bool) -> None:
        """Store that podgc deleted the pod, or, unless `is_confirmed`, that someone did."""
        # A pod whose finalizers podgc removes was deleted earlier, perhaps by another client.
        if decision.action is Action.RELEASE:
            return
        pod, now = decision.pod, self._reader.clock.now()
        if (entry := self._backlog.entries.get(pod.uid)) is None:
            if not (pod.uid in self._stored_uids or self._should_archive(pod, by_podgc=True)):
                return
            entry = self._backlog.add(pod)
            if not self._cluster_index.find_pod(pod.uid):
                self._backlog.mark_deleted(entry, None)
        entry.deletion_record = (
            _build_own_deletion(decision, now)
            if is_confirmed
            else _build_external_deletion(entry.pod, now, is_other=False)
        )
        entry.is_deleted_by_podgc = is_confirmed
        if decision.rule is Rule.TERMINATED:
            # Unstored logs are lost. The pod's other data is stored if the store recovers.
            self._count_as_lost(entry, "the store is down, and the threshold cannot wait")
        self._backlog.enqueue(entry, Priority.FRESH)

    async def run(self, record_heartbeat: Callable[[], None]) -> None:
        """Archive pods until cancelled. Call this once this replica is the leader."""
        self._leading_since = get_loop_time()
        await run_until_first_completes(self._events.run(), self._dispatch(record_heartbeat))

    async def flush(self, timeout: float) -> None:
        """Wait until the deletion of every deleted pod is stored, unless the store is down."""

        def is_flushed() -> bool:
            if self._health.is_down or not self._is_leader():
                return True
            return not any(
                e.deletion_record or e.is_deleted for e in self._backlog.entries.values()
            )

        await wait_with_timeout(timeout, self._backlog.queue.wait_until(is_flushed))

    async def _dispatch(self, record_heartbeat: Callable[[], None]) -> None:
        await wait_with_timeout(
            _EVENT_LIST_TIMEOUT_SECONDS, self._events.first_list_finished.wait()
        )
        queue, next_probe_at = self._backlog.queue, -NEVER
        async with asyncio.TaskGroup() as attempts:
            while True:
                record_heartbeat()
                if self._health.is_down and get_loop_time() < next_probe_at:
                    await queue.wait_for_change(next_probe_at - get_loop_time())
                elif not self._is_leader() or (entry := queue.pop()) is None:
                    await queue.wait_for_change(_HEARTBEAT_INTERVAL_SECONDS)
                else:
                    next_probe_at = get_loop_time() + _STORE_PROBE_INTERVAL_SECONDS
                    if self._prepare_attempt(entry):
                        attempts.create_task(self._run_attempt(entry))
                    # Let the attempt occupy its worker before the next pod is selected.
                    await asyncio.sleep(0)

    def _prepare_attempt(self, entry: Entry) -> bool:
        """Return True if `entry` may be archived now. Otherwise remove or postpone it."""
        since = entry.awaits_namespace_since
        if self._opt_outs.record_and_check(entry.pod):
            self._remove_opted_out(entry)
        elif since is None or self._cluster_index.namespaces.is_known(entry.pod.namespace):
            entry.state, entry.is_dirty, entry.awaits_namespace_since = State.RUNNING, False, None
            return True
        elif not entry.is_deleted:
            # `on_pod_changed` is called when the Namespace arrives, but only for existing pods.
            entry.state = State.IDLE
        elif get_loop_time() - since < _NAMESPACE_TIMEOUT_SECONDS:
            self._backlog.delay(entry, _NAMESPACE_POLL_INTERVAL_SECONDS)
        else:
            self._count_as_lost(entry, "its Namespace, which may opt out, never reached the cache")
            self._remove(entry)
        return False

    async def _run_attempt(self, entry: Entry) -> None:
        pod, capture = entry.pod, LogCapture(self._reader, entry.pod, self._policy.log_bytes)
        recorded: RecordResult | None = None
        if self._health.is_down or entry.first_attempt_at < self._health.recovered_at:
            entry.first_attempt_at = NEVER
        try:
            with self._backlog.occupy_worker(entry, capture):
                recorded = await self._store_pod(entry, capture)
            messages = (
                each.problem for each in capture.logs if each.problem and each.retry_timeout
            )
            message = next(messages, None) if recorded is RecordResult.LOG_PENDING else None
        except (StoreError, ApiError) as error:
            # `maxWait` applies to unreadable logs, so its timer restarts after any other failure.
            message, entry.first_attempt_at = str(error), NEVER
            self.results["failed"] += 1
            log.warning("archive failed", namespace=pod.namespace, pod=pod.name, error=message)
            if isinstance(error, StoreError) and self._health.record_failure(message):
                self._on_store_down()
        else:
            if message:
                log.warning("log not read", namespace=pod.namespace, pod=pod.name, error=message)
        finally:
            capture.close()
        self._finish_attempt(entry, recorded, message)

    async def _store_pod(self, entry: Entry, capture: LogCapture) -> RecordResult:
        pod, recorded = entry.pod, RecordResult.ALREADY_STORED
        if pod.uid not in self._stored_uids:
            last_state = zlib.decompress(entry.last_state) if entry.last_state else None
            skip_reason = self._backlog.get_skip_reason(pod.node)
            recorded = await self._recorder.record_pod(entry, capture, last_state, skip_reason)
            if recorded in (RecordResult.COMPLETE, RecordResult.INCOMPLETE) and not entry.is_lost:
                self.results["stored" if recorded is RecordResult.COMPLETE else "incomplete"] += 1
            if recorded in (
                RecordResult.ALREADY_STORED,
                RecordResult.COMPLETE,
                RecordResult.INCOMPLETE,
            ):
                self._stored_uids.add(pod.uid)
                self._events.remove_pod(pod.uid)
                self._deletions.unblock(pod.uid)
        if entry.is_deleted:
            # The watch event can precede the response that attributes the deletion to podgc.
            await self._deletions.wait_until_finished(pod.uid)
        record = entry.deletion_record
        if record and (pod.uid in self._stored_uids or entry.has_interim_record):
            key = PodKey.from_names(pod.namespace, pod.name, pod.uid)
            await self._writer.put_deletion_record(key, record)
            if entry.deletion_record is record:
                entry.deletion_record = None
        return recorded

    def _finish_attempt(
        self, entry: Entry, recorded: RecordResult | None, error: str | None
    ) -> None:
        now, uid = get_loop_time(), entry.pod.uid
        failing_since = entry.last_error[0] if entry.last_error else now
        entry.state, entry.last_error = State.IDLE, (failing_since, error) if error else None
        if recorded is RecordResult.INTERIM:
            entry.interim_stored_at = now
            self._deletions.unblock(uid)
        if self._opt_outs.record_and_check(entry.pod):
            self._remove_opted_out(entry)
        elif entry.is_dirty or recorded is RecordResult.OPTED_OUT:
            self._backlog.enqueue(entry, Priority.FRESH)
        elif error:
            delay = self._backlog.queue.record_failure(entry)
            if self._health.last_error:
                # `_dispatch` throttles these attempts, and a recovery must be noticed soon.
                delay = min(delay, _MAX_STORE_BACKOFF_SECONDS)
            if recorded is RecordResult.LOG_PENDING:
                delay = min(delay, entry.first_attempt_at + self._policy.max_wait - now)
            self._backlog.delay(entry, delay)
        elif uid in self._stored_uids and (entry.is_deleted or not entry.is_deleted_by_podgc):
            self._remove(entry)
        self._backlog.queue.notify()

    def _should_archive(self, pod: Pod, *, by_podgc: bool = False) -> bool:
        is_selected = self._cluster_index.should_archive(pod, by_podgc=by_podgc)
        return is_selected and not self._opt_outs.is_opted_out(pod)

    def _get_priority(self, pod: Pod) -> Priority:
        is_old = (
            pod.termination
            and self._reader.clock.now() - pod.result_visible_at >= _FRESH_POD_SECONDS
        )
        return Priority.BACKLOG if is_old else Priority.FRESH

    def _may_need_events(self, uid: str) -> bool:
        """Whether the pod `uid` is known and has no final record yet, which needs its Events."""
        is_known = uid in self._cluster_index.pods or uid in self._backlog.entries
        return is_known and uid not in self._stored_uids

    def _remove_entry_if_standby(self, entry: Entry) -> None:
        if not self._is_leader() and self._backlog.entries.get(entry.pod.uid) is entry:
            self._remove(entry)

    def _count_as_lost(self, entry: Entry, reason: str) -> None:
        """Count and log the pod's record as lost, once, unless its final record is stored."""
        pod = entry.pod
        if not (pod.uid in self._stored_uids or entry.is_lost):
            entry.is_lost = True
            self.results["lost"] += 1
            log.warning(RECORD_LOST_EVENT, namespace=pod.namespace, pod=pod.name, error=reason)

    def _remove_opted_out(self, entry: Entry) -> None:
        self._remove(entry)
        self._deletions.unblock(entry.pod.uid)

    def _remove(self, entry: Entry) -> None:
        self._backlog.remove(entry)
        if entry.is_deleted:
            self._stored_uids.discard(entry.pod.uid)
            self._events.remove_pod(entry.pod.uid)


def _get_pool(entry: Entry) -> str:
    return "fresh" if entry.priority is Priority.FRESH else "other"


def _get_stage(pod: Pod) -> tuple[bool, bool]:
    """Return whether `pod` has finished, and whether it is terminating."""
    return bool(pod.termination), bool(pod.deletion)


def _build_own_deletion(decision: Decision, now: float) -> DeletionRecord:
    limit, remedy_target = decision.limit, decision.remedy_target
    return DeletionRecord(
        deleted_at=format_time(now),
        by="podgc",
        rule=decision.rule,
        limit=str(limit) if limit else None,
        limit_source=limit.source if limit else None,
        stuck=remedy_target.finding.cause.name if remedy_target else decision.pod.applied_remedy,
    )


def _build_external_deletion(pod: Pod, now: float, *, is_other: bool) -> DeletionRecord:
    """`is_other` means that the client that deleted `pod` is known not to be podgc."""
    return DeletionRecord(
        deleted_at=format_time(now),
        by="other" if is_other else "unknown",
        stuck=pod.applied_remedy,
        disruption=pod.disruption_reason or None,
    )
