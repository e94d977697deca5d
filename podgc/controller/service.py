"""`podgc run`: the controller with leader election, metrics, health probes and signal handling."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from functools import partial

from msgspec import Struct

from podgc import __version__
from podgc.archive.retention import count_expiring_records, expire_records
from podgc.archive.store import Store
from podgc.controller.attempt import BlockReason
from podgc.controller.executor import (
    GET_NODES,
    get_archive_permissions,
    get_remedy_permissions,
    get_required_permissions,
)
from podgc.controller.manager import Controller, ControllerOptions, Loop
from podgc.controller.reconciler import Triggers
from podgc.controller.telemetry.gauges import Gauges
from podgc.controller.telemetry.health import Heartbeats, serve_endpoints
from podgc.controller.telemetry.log_stream import LogStream
from podgc.controller.telemetry.metrics import Metrics
from podgc.kube.auth.kubeconfig import ClientConfig
from podgc.kube.client import Reader, Writer
from podgc.kube.clock import ServerClock
from podgc.kube.errors import ApiError
from podgc.kube.leader_election import LeaseLock
from podgc.kube.rbac import Permission, is_allowed, require_permissions
from podgc.kube.transport import Transport
from podgc.planning.decisions import Action, Decision
from podgc.planning.index import ClusterIndex, DirtyFlags
from podgc.policy.schema import Policy
from podgc.policy.scope import Scope
from podgc.util.asyncio import get_loop_time, run_until_first_completes
from podgc.util.backoff import Backoff
from podgc.util.logging import log
from podgc.util.time import NEVER

# Only metrics use the count of stuck pods, so it may lag.
_STUCK_COUNT_CPU_SHARE, _STUCK_COUNT_MIN_INTERVAL_SECONDS = 0.005, 1
_STARTUP_BACKOFF_SECONDS = (1, 10)
# An API server that is starting returns 403 to every client until it has loaded its RBAC roles.
_FORBIDDEN_GRACE_SECONDS = 30


class ServiceSettings(Struct, frozen=True, kw_only=True):
    policy: Policy
    policy_source: str
    scope: Scope
    qps: float
    dry_run: bool
    listen: tuple[str, int]
    # The Lease's namespace and name. None disables leader election.
    lease: tuple[str, str] | None
    # The value of --approved-policy.
    approved_hash: str | None
    # Always None in a dry run.
    archive: Store | None


async def run_service(config: ClientConfig, settings: ServiceSettings, logs: LogStream) -> None:
    """Run until SIGTERM or SIGINT. Raise if the start fails or the Lease is lost."""
    metrics, triggers, heartbeats = Metrics(settings.policy), Triggers(), Heartbeats()
    signalled = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, signalled.set)
    async with AsyncExitStack() as stack:
        clock = ServerClock(on_step=triggers.request_reconcile)
        transport = await stack.enter_async_context(Transport(config, clock, metrics.count_request))
        reader, writer = Reader(transport), None if settings.dry_run else Writer(transport)
        lease = None
        if settings.lease and writer:
            dedicated = await stack.enter_async_context(transport.clone_with_new_pool())
            lease = LeaseLock(Reader(dedicated), Writer(dedicated), *settings.lease)
        options = ControllerOptions(
            qps=settings.qps,
            archive=settings.archive if writer else None,
            lease=lease,
            approved_hash=settings.approved_hash,
            # The log line can be the only record of a deleted pod.
            get_pause_reason=lambda: BlockReason.LOG_BACKLOG if logs.is_backed_up else None,
            observers=[metrics] if writer else [],
            heartbeats=heartbeats,
            on_planned=metrics.plan_duration.observe,
        )
        cluster_index = ClusterIndex(settings.policy, settings.scope)
        controller = Controller(reader, writer, cluster_index, triggers, options)
        gauges = Gauges(metrics, controller, clock)
        metrics.registry.register(gauges)
        if controller.elector:
            # The stack unwinds in reverse order, so the Lease is released after the last write.
            stack.push_async_callback(controller.elector.release)
        await stack.enter_async_context(
            serve_endpoints(
                settings.listen,
                metrics.registry,
                heartbeats.get_stalled_loops,
                controller.cache.has_synced,
            )
        )

        async def run_controller() -> None:
            heartbeat = heartbeats.make_heartbeat("pods informer")
            await _retry_until_reachable(controller.cache.load, heartbeat)
            if writer:
                check = partial(_check_permissions, writer, cluster_index, options)
                await _retry_until_reachable(check, heartbeat)
            _log_start(settings, reader, cluster_index)
            await run_until_first_completes(
                *controller.create_loops(),
                *_create_archive_loops(controller, settings.archive, clock),
                controller.cache.run_diagnostics_loader(),
                triggers.by_flag[DirtyFlags.STUCK].run(
                    gauges.count_stuck_pods,
                    _STUCK_COUNT_CPU_SHARE,
                    heartbeats.make_heartbeat("census"),
                    _STUCK_COUNT_MIN_INTERVAL_SECONDS,
                ),
            )
            raise RuntimeError("a loop of the controller returned")

        async def stop_on_signal() -> None:
            await signalled.wait()
            await controller.stop()

        await run_until_first_completes(
            run_controller(), stop_on_signal(), logs.raise_when_closed()
        )
    log.info("stopped")


def _create_archive_loops(
    controller: Controller, store: Store | None, clock: ServerClock
) -> list[Loop]:
    """Return the loops that apply `archive.keep`, and that count its effect for the brake."""
    cluster_index, queue = controller.cache.cluster_index, controller.queue
    if not store or cluster_index.resolved_policy.archive.keep == NEVER:
        return []

    def get_leader_plan() -> Iterable[Decision] | None:
        return queue.iter_planned() if controller.is_leader() and queue.has_complete_plan else None

    loops: list[Loop] = [
        expire_records(store, cluster_index, clock, controller.gate.allows_record_expiry)
    ]
    if controls := controller.controls:
        loops.append(count_expiring_records(store, cluster_index, clock, controls, get_leader_plan))
    return loops


async def _retry_until_reachable(
    step: Callable[[], Awaitable[None]], record_heartbeat: Callable[[], None]
) -> None:
    """Retry `step` while the API server is unavailable. Raise any other ApiError."""
    backoff, unavailable_at = Backoff(*_STARTUP_BACKOFF_SECONDS), -NEVER
    while True:
        record_heartbeat()
        try:
            return await step()
        except ApiError as error:
            if error.is_transient and not error.is_misconfigured:
                unavailable_at = get_loop_time()
            elif error.code != 403 or get_loop_time() - unavailable_at > _FORBIDDEN_GRACE_SECONDS:
                raise
            log.warning("waiting for the API server", code=error.code, error=str(error))
            await asyncio.sleep(max(backoff.get_next_delay(), error.retry_delay))


async def _check_permissions(
    writer: Writer, cluster_index: ClusterIndex, options: ControllerOptions
) -> None:
    """Raise if a required RBAC permission is missing, and warn about missing optional ones."""
    namespace = cluster_index.scope.namespace
    for_node_rules = get_required_permissions(Action.FAIL_AND_DELETE, namespace)
    if cluster_index.has_node_list:
        required = [*for_node_rules, GET_NODES]
    else:
        # The built-in `edit` role cannot patch pods/status, which retention does not need.
        required = get_required_permissions(Action.DELETE, namespace)
    required += get_remedy_permissions(cluster_index.resolved_policy.policy, namespace)
    if options.archive:
        required += get_archive_permissions(namespace)
    if options.lease:
        required += options.lease.required_permissions
    await require_permissions(writer, required)
    for permission in [Permission("create", "events", namespace), *for_node_rules]:
        if permission not in required and not await is_allowed(writer, permission):
            log.warning("permission missing", resource=permission.resource, need=str(permission))


def _log_start(settings: ServiceSettings, reader: Reader, cluster_index: ClusterIndex) -> None:
    log.info(
        "started",
        version=__version__,
        cluster=reader.server,
        scope=str(settings.scope),
        policy=settings.policy_source,
        policyHash=settings.policy.digest,
        approvalHash=settings.policy.compute_approval_hash(settings.scope),
        dryRun=settings.dry_run,
        archive=settings.archive and settings.archive.address,
        pods=len(cluster_index.pods),
    )
    if not cluster_index.has_node_list:
        log.warning("nodes may not be listed: the orphaned and out-of-service rules are off")
    if skew := reader.clock.get_skew():
        log.warning("this clock is ahead: using the API server's", seconds=round(skew))
