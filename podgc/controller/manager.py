"""Builds the controller that both `podgc run` and `podgc sweep` use, and lists its loops."""

from collections.abc import Callable, Container, Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial

from podgc.archive.archiver import Archiver
from podgc.archive.store import Store
from podgc.cache.cluster_cache import ClusterCache
from podgc.cache.freshness import NamespaceCheck
from podgc.controller.attempt import BlockReason, Observer
from podgc.controller.brake import LeaseControls
from podgc.controller.deletion_queue import DeletionQueue
from podgc.controller.dispatcher import Dispatcher
from podgc.controller.executor import DryRunExecutor, Execute, Executor
from podgc.controller.live_checks import LiveChecks
from podgc.controller.reconciler import PRIORITIES, Reconciler, Triggers
from podgc.controller.telemetry.health import Heartbeats
from podgc.controller.telemetry.observers import DeletionLogger, EventRecorder
from podgc.controller.write_gate import WriteGate
from podgc.kube.client import Reader, Writer
from podgc.kube.errors import ApiError
from podgc.kube.leader_election import LeaderElector, LeaseLock
from podgc.planning.decisions import Decision
from podgc.planning.index import ClusterIndex, DirtyFlags
from podgc.util.asyncio import run_until_first_completes
from podgc.util.logging import log
from podgc.util.workqueue import RateLimiter

_ARCHIVE_FLUSH_TIMEOUT_SECONDS = 2
# With a very low --qps, this many token requests of the workers can precede a loop's own.
_MAX_TOKEN_WAITERS = 200
type Loop = Coroutine[object, object, None]


@dataclass(frozen=True, kw_only=True)
class ControllerOptions:
    qps: float = 0
    # Must be None in a dry run.
    archive: Store | None = None
    # None disables leader election, the brake and the emergency stop.
    lease: LeaseLock | None = None
    # The value of --approved-policy.
    approved_hash: str | None = None
    # If not None, the uids of the only pods that may be deleted. The set may shrink at any time.
    selected_uids: Container[str] | None = None
    # The command's own reason to pause every write.
    get_pause_reason: Callable[[], BlockReason | None] = lambda: None
    observers: Sequence[Observer] = ()
    heartbeats: Heartbeats = field(default_factory=Heartbeats)
    # Receives the number of pods listed so far, and the total if it is known.
    on_pods_listed: Callable[[int, int | None], None] | None = None
    # Receives the duration of each planner run, in seconds.
    on_planned: Callable[[float], None] | None = None


class Controller:
    def __init__(
        self,
        reader: Reader,
        writer: Writer | None,
        cluster_index: ClusterIndex,
        triggers: Triggers,
        options: ControllerOptions,
    ) -> None:
        """Build each component from those before it. A `writer` of None makes this a dry run."""
        self._options, self._triggers, clock = options, triggers, reader.clock
        self.queue = queue = DeletionQueue(PRIORITIES)
        self.controls, self.elector = _build_election(cluster_index, queue, options)
        self.archiver = _build_archiver(
            reader, cluster_index, queue, triggers, self.elector, options
        )
        self.cache = ClusterCache(
            reader,
            cluster_index,
            options.on_pods_listed,
            pod_handler=self.archiver,
            on_list_heartbeat=lambda resource: options.heartbeats.make_heartbeat(
                f"{resource} informer"
            )(),
        )
        self.reconciler = Reconciler(
            self.cache,
            queue,
            triggers,
            clock,
            controls=self.controls,
            archiver=self.archiver,
            selected_uids=options.selected_uids,
            on_planned=options.on_planned,
        )
        self.gate = WriteGate(
            cache=self.cache,
            queue=queue,
            namespace_check=NamespaceCheck(reader, cluster_index, queue.unblock),
            elector=self.elector,
            controls=self.controls,
            archiver=self.archiver,
            get_pause_reason=options.get_pause_reason,
            selected_uids=options.selected_uids,
            is_dry_run=not writer,
        )
        limiter = RateLimiter(options.qps if writer else 0)
        self.events = (
            EventRecorder(writer, limiter, clock, self.gate.allows_events) if writer else None
        )
        observers = [
            DeletionLogger(dry_run=not writer),
            self.reconciler.quarantine,
            *options.observers,
            *([_ArchiveObserver(self.archiver)] if self.archiver else []),
            *([self.events] if self.events else []),
        ]
        self._checks = checks = LiveChecks(reader, cluster_index)
        execute: Execute = DryRunExecutor(checks).execute
        if writer:
            execute = Executor(writer, checks, cluster_index, limiter, clock, observers).execute
        self._dispatcher = Dispatcher(queue, self.gate, execute, limiter, observers)
        self.cache.listeners.append(self.reconciler)
        queue.observers.extend(observers)

    def is_leader(self) -> bool:
        return self.elector is None or self.elector.is_leader()

    def create_loops(self) -> list[Loop]:
        """Return the coroutines to run concurrently once the cache is loaded. None returns."""
        heartbeats, qps = self._options.heartbeats, self._options.qps
        token_wait_seconds = _MAX_TOKEN_WAITERS / qps if qps else 0
        loops = [self._dispatcher.run(heartbeats.make_heartbeat("dispatcher", token_wait_seconds))]
        for resource, informer in self.cache.informers.items():
            request = self.cache.freshness.requests[resource]
            loops.append(informer.run(request, heartbeats.make_heartbeat(f"{resource} informer")))
        if "namespaces" in self.cache.informers:
            loops.append(
                self.gate.namespace_check.run(heartbeats.make_heartbeat("namespace check"))
            )
        for flag, planner in self.reconciler.planners.items():
            reconcile = partial(self.reconciler.reconcile, flag)
            heartbeat = heartbeats.make_heartbeat(f"{planner.name} pass")
            loops.append(self._triggers.by_flag[flag].run(reconcile, planner.cpu_share, heartbeat))
        if self.events:
            loops.append(self.events.run(heartbeats.make_heartbeat("events", token_wait_seconds)))
        if self.elector or self.archiver:
            loops.append(self._run_as_leader())
        return loops

    async def stop(self) -> None:
        await self._dispatcher.drain()
        self._checks.node_check.close()
        if self.archiver:
            await self.archiver.flush(_ARCHIVE_FLUSH_TIMEOUT_SECONDS)

    async def _run_as_leader(self) -> None:
        """Acquire the Lease, then renew it and run the archiver. Raise if the Lease is lost."""
        loops: list[Loop] = []
        if self.elector:
            log.info("standing by", identity=self.elector.identity)
            await self.elector.acquire()
            log.info("leading", identity=self.elector.identity)
            self.queue.work.notify()
            loops.append(self.elector.renew_until_lost())
        if self.archiver:
            loops.append(self.archiver.run(self._options.heartbeats.make_heartbeat("archiver")))
        await run_until_first_completes(*loops)


class _ArchiveObserver(Observer):
    """Reports deletions to the archiver, whose package must not import the controller."""

    def __init__(self, archiver: Archiver) -> None:
        self._archiver = archiver

    def on_deleted(self, decision: Decision, lag: float, confirmed: bool) -> None:
        self._archiver.record_deletion(decision, is_confirmed=confirmed)

    def on_deleted_unattributed(self, decision: Decision) -> None:
        self._archiver.record_deletion(decision, is_confirmed=False)


def _build_election(
    cluster_index: ClusterIndex, queue: DeletionQueue, options: ControllerOptions
) -> tuple[LeaseControls | None, LeaderElector | None]:
    if not options.lease:
        return None, None
    controls = LeaseControls(
        cluster_index,
        queue,
        approved_hash=options.approved_hash,
        archive_address=options.archive.canonical_address if options.archive else None,
        get_pause_reason=options.get_pause_reason,
    )
    heartbeat = options.heartbeats.make_heartbeat("elector")
    elector = LeaderElector(options.lease, controls.update_annotations, _log_lease_error, heartbeat)
    return controls, elector


def _build_archiver(
    reader: Reader,
    cluster_index: ClusterIndex,
    queue: DeletionQueue,
    triggers: Triggers,
    elector: LeaderElector | None,
    options: ControllerOptions,
) -> Archiver | None:
    if not options.archive:
        return None
    return Archiver(
        reader,
        options.archive,
        cluster_index,
        queue,
        is_leader=elector.is_leader if elector else lambda: True,
        on_store_down=triggers.by_flag[DirtyFlags.RETENTION].request_reconcile,
        is_on_demand=options.selected_uids is not None,
    )


def _log_lease_error(error: ApiError) -> None:
    log.warning("lease request failed", code=error.code, error=str(error))
