"""Loads the snapshot for a report, from saved files or from a live cluster."""

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
lazy import asyncio

from msgspec.structs import replace

from podgc.cli.render.progress import ProgressBar, show_progress
from podgc.errors import PodgcError
from podgc.kube import types
from podgc.model import Pod
from podgc.planning.index import ClusterIndex
from podgc.pods.metadata import get_cron_job_reference
from podgc.policy.scope import MissingNamespaceError, Scope, require_namespace
from podgc.report.input.snapshot import Snapshot
from podgc.report.jobs import JobIndex
from podgc.report.snapshot import (
    ClusterSnapshot,
    ReportRequest,
    find_terminating_pvcs,
    narrow_snapshot,
)
from podgc.util.time import NEVER

# Reading saved files needs neither asyncio nor aiohttp, which are slow to import.
lazy from podgc.archive.reader import ArchiveReader
lazy from podgc.archive.store import Store
lazy from podgc.cache.cluster_cache import ClusterCache
lazy from podgc.cli.connection import get_connection
lazy from podgc.kube.client import Reader
lazy from podgc.kube.errors import ApiError
lazy from podgc.kube.lister_watcher import ListerWatcher
lazy from podgc.kube.transport import METADATA_LIST, Transport, build_api_path


def load_snapshot(
    request: ReportRequest,
    files: tuple[str, ...] = (),
    now: float | None = None,
    pod: tuple[str, str] | None = None,
) -> ClusterSnapshot:
    """Read `files`, or else the cluster. With `pod`, read only the inputs of its decision."""
    try:
        if files:
            snapshot = _read_files(request, files, now, pod)
        else:
            connection = get_connection()
            snapshot = connection.run(_read_cluster(connection.transport, request, now, pod))
    except MissingNamespaceError as error:
        # The archive can explain a pod after its namespace was deleted.
        if not (pod and request.archive and _is_archived(request.archive, *pod)):
            raise
        empty_index = ClusterIndex(request.policy, request.scope)
        return ClusterSnapshot(request, empty_index, now or time.time(), error.origin, files)
    return narrow_snapshot(snapshot, for_single_pod=bool(pod))


def build_live_snapshot(
    transport: Transport, request: ReportRequest, index: ClusterIndex, now: float | None = None
) -> ClusterSnapshot:
    clock, origin = transport.clock, f"{transport.config.name} ({transport.server})"
    return ClusterSnapshot(request, index, now or clock.now(), origin, clock_skew=clock.get_skew())


def _is_archived(address: str, namespace: str, name: str) -> bool:
    archive = ArchiveReader(Store(address))
    return bool(asyncio.run(archive.find_by_name(namespace, name, None)) or archive.errors)


def _read_files(
    request: ReportRequest, files: tuple[str, ...], now: float | None, pod: tuple[str, str] | None
) -> ClusterSnapshot:
    scope = request.scope_to_read
    saved = Snapshot(scope.namespace, request.policy.get_selector_keys(scope))
    with show_progress("Reading"):
        saved.read_paths(files)
        namespaces, pods = saved.namespaces, saved.pods
        nodes = list(saved.nodes.values()) or None
        index = ClusterIndex.from_objects(request.policy, pods, nodes, scope, namespaces)
    origin = ", ".join("standard input" if file == "-" else file for file in files)
    namespace = pod[0] if pod else request.namespace
    has_pods = any(each.namespace == namespace for each in pods)
    require_namespace(namespace, origin, namespaces, has_pods=has_pods)
    return replace(
        ClusterSnapshot(request, index, now or time.time(), origin, files, saved.is_partial),
        jobs=saved.jobs,
        terminating_pvcs=frozenset(saved.terminating_pvcs),
        skipped_files=tuple(saved.skipped_files),
    )


async def _read_cluster(
    transport: Transport, request: ReportRequest, now: float | None, pod: tuple[str, str] | None
) -> ClusterSnapshot:
    reader = Reader(transport)
    with show_progress("Listing pods") as bar:
        loader = _ClusterLoader(reader, request, bar)
        index, pods = await (loader.load_for_pod(*pod) if pod else loader.load_all())
        jobs = await _read_jobs(reader, pods[0]) if pod and pods else JobIndex()
        claims = await _list_deleted_pvcs(reader, pods, pod[0] if pod else request.namespace)
    return replace(
        build_live_snapshot(transport, request, index, now),
        is_namespace_limited=loader.is_namespace_limited,
        cluster_pod_count=loader.cluster_pod_count,
        jobs=jobs,
        terminating_pvcs=claims,
    )


class _ClusterLoader:
    """The public methods return a loaded index and the requested pods in that index."""

    def __init__(self, reader: Reader, request: ReportRequest, bar: ProgressBar) -> None:
        self._reader, self._request, self._bar = reader, request, bar
        self.is_namespace_limited = False
        self.cluster_pod_count: int | None = None

    async def load_all(self) -> tuple[ClusterIndex, list[Pod]]:
        namespace = self._request.namespace
        index, cache = await self._load_permitted_scope(namespace)
        await cache.load_diagnostics(index.not_ready_nodes | index.get_missing_nodes())
        has_pods = namespace in index.namespace_pod_counts
        known_namespaces = index.namespaces.settings
        require_namespace(namespace, self._reader.server, known_namespaces, has_pods=has_pods)
        return index, list(index.pods.values())

    async def load_for_pod(self, namespace: str, name: str) -> tuple[ClusterIndex, list[Pod]]:
        """Load the inputs of one pod's decision. Return the index, and `[pod]` if it exists."""
        request = self._request
        index = request.create_index(replace(request.scope, namespace=namespace))
        # Within one namespace, the API server resolves this field selector without a full scan.
        cache = ClusterCache(self._reader, index, self._bar.update, f"metadata.name={name}")
        await cache.load_pods(needs_namespaces=False)
        pod = next(iter(index.pods.values()), None)
        if not (pod and pod.termination):
            await cache.load_nodes()
        if not pod:
            return index, []
        may_be_remedied = request.policy.remedies and pod.uid in index.stuck_candidates
        if pod.termination or index.get_node_rule(pod) or may_be_remedied:
            # Caps, sibling pods and owned pods can change the decision, so other pods are needed.
            if await self._is_below_threshold():
                scope = replace(request.scope_to_read, namespace=namespace)
                index, cache = await self._load_scope(scope, None)
            else:
                index, cache = await self._load_permitted_scope(namespace, focus=namespace)
            if pod.node and not pod.termination:
                await cache.load_diagnostics([pod.node])
        return index, [pod]

    async def _is_below_threshold(self) -> bool:
        """Whether the cluster has so few pods that other namespaces cannot affect a decision."""
        scope = self._request.scope_to_read
        if scope.namespace:
            return False
        index = self._request.create_index(scope)
        threshold = index.resolved_policy.threshold
        max_pods = min(threshold.value, index.max_finished_count) if threshold else NEVER
        with suppress(ApiError):
            head = await ListerWatcher(self._reader, types.Pod, build_api_path("pods")).read_head()
            if head.count is not None and head.count <= max_pods:
                self.cluster_pod_count = head.count
        return self.cluster_pod_count is not None

    async def _load_permitted_scope(
        self, namespace: str | None, focus: str | None = None
    ) -> tuple[ClusterIndex, ClusterCache]:
        """Load the request's scope, or only `namespace` if an install's scope returns 403."""
        scope = self._request.scope_to_read
        try:
            return await self._load_scope(scope, focus)
        except ApiError as error:
            if error.code != 403 or scope.namespace or not self._request.installed:
                raise
            if not namespace:
                hint = "With -n NAMESPACE, permissions in that namespace are sufficient"
                raise PodgcError(f"{error}. {hint}") from None
        self.is_namespace_limited = True
        return await self._load_scope(replace(scope, namespace=namespace), focus)

    async def _load_scope(
        self, scope: Scope, focus: str | None
    ) -> tuple[ClusterIndex, ClusterCache]:
        index = self._request.create_index(scope)
        cache = ClusterCache(self._reader, index, self._bar.update, focus=focus)
        await cache.load(needs_namespaces=False)
        return index, cache


async def _list_deleted_pvcs(
    reader: Reader, pods: Iterable[Pod], namespace: str | None
) -> frozenset[tuple[str, str]]:
    """List terminating PVCs if a finished pod may use one. An API error gives an empty set."""
    if any(pod.termination and pod.diagnostics for pod in pods):
        path = build_api_path("persistentvolumeclaims", namespace=namespace)
        list_type, query = types.ListOf[types.PersistentVolumeClaim], {"resourceVersion": "0"}
        with suppress(ApiError):
            listed = await reader.read("list", path, list_type, query, accept=METADATA_LIST)
            return find_terminating_pvcs(listed.items or ())
    return frozenset()


async def _read_jobs(reader: Reader, pod: Pod) -> JobIndex:
    """Read the pod's Job, its CronJob and the namespace's Jobs. Stop at the first API error."""
    jobs = JobIndex()
    if not (pod.owner and pod.termination and pod.owner.is_job):
        return jobs
    build_path = partial(build_api_path, namespace=pod.namespace)
    with suppress(ApiError):
        job = await reader.read("get", build_path("jobs", pod.owner.name), types.Job)
        jobs.add(job)
        if parent := get_cron_job_reference(job):
            cron_job = await reader.read("get", build_path("cronjobs", parent.name), types.CronJob)
            listed = await reader.read("list", build_path("jobs"), types.ListOf[types.Job])
            for other in listed.items or ():
                jobs.add(other)
            jobs.add_cron_job(cron_job)
    return jobs
