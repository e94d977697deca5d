"""`podgc sweep`: runs the controller for the pods that the user confirmed, until none is left."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator

from podgc.archive.store import Store
from podgc.controller.attempt import AttemptResult, BlockReason, Observer
from podgc.controller.executor import get_archive_permissions, get_decision_permissions
from podgc.controller.manager import Controller, ControllerOptions
from podgc.controller.reconciler import Triggers
from podgc.errors import PodgcError
from podgc.kube.client import Reader, Writer
from podgc.kube.errors import ApiError
from podgc.kube.rbac import require_permissions
from podgc.planning.decisions import Decision
from podgc.planning.index import ClusterIndex
from podgc.util.asyncio import (
    get_loop_time,
    run_in_background,
    run_until_first_completes,
    wait_with_timeout,
)
from podgc.util.time import NEVER

_PROGRESS_INTERVAL_SECONDS = 0.3
_OUTAGE_TIMEOUT_SECONDS = 60
_EVENT_FLUSH_TIMEOUT_SECONDS = 5
_ARCHIVE_FAILURE_TIMEOUT_SECONDS = 20
# How long to wait for the cache to resolve a conflict, a lost response or a blocked pod.
_RESOLUTION_TIMEOUT_SECONDS = 10
_STOP_POLL_INTERVAL_SECONDS = 0.25
# Writes pause while the last successful `check_stop` is older than this.
_MAX_STOP_CHECK_AGE_SECONDS = 3


class _Results(Observer):
    def __init__(self) -> None:
        # A pod is deselected after one failed attempt, or retries could prolong a sweep forever.
        self.selected_uids: set[str] = set()
        # Both by uid. A failure includes its error message.
        self.removed: dict[str, Decision] = {}
        self.failures: dict[str, tuple[Decision, str]] = {}

    def record_failure(self, decision: Decision, message: str) -> None:
        self.failures[decision.pod.uid] = decision, message
        self.selected_uids.discard(decision.pod.uid)

    def is_pending(self, uid: str) -> bool:
        return uid in self.selected_uids and uid not in self.removed

    def on_deleted(self, decision: Decision, lag: float, confirmed: bool) -> None:
        self.removed[decision.pod.uid] = decision
        self.failures.pop(decision.pod.uid, None)

    def on_deleted_unattributed(self, decision: Decision) -> None:
        self.failures.pop(decision.pod.uid, None)

    def on_failed(self, decision: Decision, error: ApiError) -> None:
        self.record_failure(decision, str(error))

    def on_skipped(self, decision: Decision, result: AttemptResult) -> None:
        if result is AttemptResult.CONTRADICTED:
            self.selected_uids.discard(decision.pod.uid)


class _StopMonitor:
    """Polls the install's emergency stop, and pauses writes while the last result is stale."""

    def __init__(self, check_stop: Callable[[], Awaitable[None]]) -> None:
        self._check_stop, self._checked_at = check_stop, -NEVER

    def get_pause_reason(self) -> BlockReason | None:
        is_stale = time.monotonic() - self._checked_at > _MAX_STOP_CHECK_AGE_SECONDS
        return BlockReason.STOPPED if is_stale else None

    async def run(self, on_checked: Callable[[], None]) -> None:
        """Raise on a stop, on a permanent read error, or after a long series of transient ones."""
        succeeded_at = time.monotonic()
        try:
            while True:
                outage_seconds = time.monotonic() - succeeded_at
                try:
                    await self._check_stop()
                    self._checked_at = succeeded_at = time.monotonic()
                    on_checked()
                except ApiError as error:
                    if not error.is_transient or outage_seconds > _OUTAGE_TIMEOUT_SECONDS:
                        raise PodgcError(
                            f"cannot check whether the install is stopped: {error}"
                        ) from None
                await asyncio.sleep(_STOP_POLL_INTERVAL_SECONDS)
        except PodgcError:
            self._checked_at = -NEVER
            raise


class Sweep:
    """Keeps planning while it runs, so a confirmed pod that is no longer due is not deleted."""

    def __init__(
        self,
        reader: Reader,
        writer: Writer,
        cluster_index: ClusterIndex,
        triggers: Triggers,
        qps: float,
        archive: Store | None,
        on_listed: Callable[[int, int | None], None],
        check_stop: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`check_stop` is polled during `run`, and raises PodgcError to end the sweep."""
        self._writer, self._results = writer, _Results()
        self._stop_monitor = monitor = _StopMonitor(check_stop) if check_stop else None
        options = ControllerOptions(
            qps=qps,
            archive=archive,
            selected_uids=self._results.selected_uids,
            get_pause_reason=monitor.get_pause_reason if monitor else lambda: None,
            observers=[self._results],
            on_pods_listed=on_listed,
        )
        self._controller = Controller(reader, writer, cluster_index, triggers, options)
        self.cache, self._queue = self._controller.cache, self._controller.queue
        self.removed, self.failures = self._results.removed, self._results.failures

    @property
    def awaits_quarantine(self) -> bool:
        """Whether no attempt is running, and a decision waits for `nodeQuarantine` to end."""
        return not self._queue.work.running_count and bool(self._controller.reconciler.quarantined)

    async def check_permissions(self, decisions: list[Decision], namespace: str | None) -> None:
        """`namespace` contains all `decisions`, and may be narrower than the cache's scope."""
        required = [*get_decision_permissions(decisions, namespace)]
        if self._controller.archiver and decisions:
            required += get_archive_permissions(self.cache.cluster_index.scope.namespace)
        await require_permissions(self._writer, required)

    async def run(self, decisions: list[Decision], show_progress: Callable[[], None]) -> None:
        self._results.selected_uids.update(decision.pod.uid for decision in decisions)
        controller_loops = run_until_first_completes(*self._controller.create_loops())
        async with run_in_background(controller_loops) as (controller_task,):
            try:
                coroutines = [self._finish_deletions(controller_task, show_progress)]
                if self._stop_monitor:
                    coroutines.append(self._stop_monitor.run(self._queue.work.notify))
                await run_until_first_completes(*coroutines)
            finally:
                await self._controller.stop()

    async def _finish_deletions(
        self, controller_task: asyncio.Task[None], show_progress: Callable[[], None]
    ) -> None:
        async def propagate_controller_error() -> None:
            # Shielded, so that after Ctrl-C the writes in flight still finish and are logged.
            await asyncio.shield(controller_task)

        await run_until_first_completes(
            self._wait_until_settled(), self._monitor(show_progress), propagate_controller_error()
        )
        self._fail_unconfirmed_pods()
        show_progress()
        if self._controller.events:
            await self._controller.events.flush(_EVENT_FLUSH_TIMEOUT_SECONDS)
        if self._controller.archiver:
            await self._controller.archiver.flush(_OUTAGE_TIMEOUT_SECONDS)

    async def _wait_until_settled(self) -> None:
        """Return when no pod is left to delete, or the remaining ones stay unresolved too long."""
        work = self._queue.work
        while True:
            await work.join()
            await work.wait_until(lambda: not self._has_pending_work())
            await wait_with_timeout(
                _RESOLUTION_TIMEOUT_SECONDS,
                work.wait_until(
                    lambda: self._has_pending_work() or not self._has_unresolved_pods()
                ),
            )
            if not self._has_pending_work():
                return

    async def _monitor(self, show_progress: Callable[[], None]) -> None:
        """Show the progress, and enforce the timeouts for the watches and for the archive."""
        synced_at = get_loop_time()
        while True:
            show_progress()
            await asyncio.sleep(_PROGRESS_INTERVAL_SECONDS)
            if self.cache.has_synced():
                synced_at = get_loop_time()
            elif get_loop_time() - synced_at > _OUTAGE_TIMEOUT_SECONDS:
                raise PodgcError("lost the cluster's watches; run the sweep again")
            self._fail_unarchivable_pods()
            self._queue.work.notify()

    def _fail_unarchivable_pods(self) -> None:
        if archiver := self._controller.archiver:
            for decision in self._iter_archiving():
                failing_since, message = archiver.get_last_error(decision.pod.uid) or (NEVER, "")
                if get_loop_time() - failing_since > _ARCHIVE_FAILURE_TIMEOUT_SECONDS:
                    self._results.record_failure(decision, f"not archived: {message}")

    def _fail_unconfirmed_pods(self) -> None:
        """Record a failure for each selected pod that a stale cache has blocked until the end."""
        for decision in self._queue.iter_planned():
            uid = decision.pod.uid
            is_stale = self._queue.get_block_reason(uid) is BlockReason.CACHE_STALE
            if is_stale and self._results.is_pending(uid):
                message = "no consistent read confirmed the caches; run the sweep again"
                self._results.record_failure(decision, message)

    def _iter_archiving(self) -> Iterator[Decision]:
        if archiver := self._controller.archiver:
            for decision in self._queue.iter_planned():
                uid = decision.pod.uid
                if self._results.is_pending(uid) and archiver.is_archiving(uid):
                    yield decision

    def _has_pending_work(self) -> bool:
        quarantined = self._controller.reconciler.quarantined
        return (
            not (self._queue.work.is_idle and self._queue.has_complete_plan)
            or any(self._results.is_pending(decision.pod.uid) for decision in quarantined)
            or next(self._iter_archiving(), None) is not None
        )

    def _has_unresolved_pods(self) -> bool:
        """Whether a selected pod is still in the queue, or may be queued by a pending plan."""
        is_replanning = not self._controller.reconciler.is_up_to_date
        return any(
            self._queue.get_state(uid) or (is_replanning and uid in self.cache.cluster_index.pods)
            for uid in self._results.selected_uids - self.removed.keys()
        )
