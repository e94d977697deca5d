"""Keeps a `ClusterIndex` in sync with a cluster. Only lists and watch events change the index."""

import asyncio
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, Protocol

from podgc.cache.freshness import CacheFreshness
from podgc.kube import types
from podgc.kube.client import Reader, list_names
from podgc.kube.clock import ServerClock
from podgc.kube.errors import ApiError
from podgc.kube.informer import Informer, InformerState, NamespacePoller, read_namespace
from podgc.kube.lister_watcher import ListerWatcher
from podgc.kube.transport import build_api_path
from podgc.model import FINISHED_PHASES, AnnotatedSettings, Pod
from podgc.planning.index import ClusterIndex, DirtyFlags, can_delay_deletions
from podgc.pods.convert import convert_namespace, convert_node, convert_pod
from podgc.pods.metadata import get_owners, get_pod_group
from podgc.policy.scope import MissingNamespaceError
from podgc.util.asyncio import map_concurrently
from podgc.util.logging import log

_DIAGNOSTICS_CONCURRENCY = 4
_DIAGNOSTICS_INTERVAL_SECONDS = 30


class CacheListener(Protocol):
    """Is notified after the index has been updated."""

    def on_pod_changed(self, uid: str, pod: Pod | None, dirty: DirtyFlags) -> None:
        """`pod` is None if it was deleted."""

    def on_node_changed(self, name: str, dirty: DirtyFlags) -> None: ...

    def on_sync_changed(self, resource: str, *, has_missed_events: bool) -> None:
        """`has_missed_events`: a list replaces a failed watch, so its events are lost."""

    def on_confirmed(self, resource: str, age: float) -> None:
        """The index has every change of `resource` that is more than `age` seconds old."""


class PodEventHandler(Protocol):
    """Is notified of pods before the listeners, and receives the last state of deleted pods."""

    def on_pod_changed(self, pod: Pod) -> None: ...

    def on_pod_deleted(self, pod: Pod, last_state: bytes | None) -> None:
        """`last_state` is the pod's JSON, or None if it was deleted while no watch was open."""


class ClusterCache:
    """Owns the informers, and is the only record of which of them have synced."""

    def __init__(
        self,
        reader: Reader,
        cluster_index: ClusterIndex,
        on_pods_listed: Callable[[int, int | None], None] | None = None,
        field_selector: str | None = None,
        *,
        pod_handler: PodEventHandler | None = None,
        on_list_heartbeat: Callable[[str], None] | None = None,
        focus: str | None = None,
    ) -> None:
        """With a `focus` namespace, pods that cannot affect its decisions are not indexed.

        During a list, `on_pods_listed` receives the number of pods so far and their total, if
        known, and `on_list_heartbeat` receives the name of the resource.
        """
        self._reader, self.cluster_index = reader, cluster_index
        self._on_pods_listed, self._on_list_heartbeat = on_pods_listed, on_list_heartbeat
        self.listeners: list[CacheListener] = []
        self.freshness = CacheFreshness()
        # Setting this event makes `run_diagnostics_loader` read the pods of NotReady nodes.
        self.needs_diagnostics = asyncio.Event()
        self._synced_resources: set[str] = set()
        self._pod_store = pod_store = PodStore(
            cluster_index,
            reader.clock,
            self.listeners,
            pod_handler,
            with_diagnostics=bool(field_selector),
            focus=focus,
        )
        self._namespace_store = store = NamespaceStore(cluster_index, pod_store.notify)
        # No label selector is sent, because the guards need the unselected pods too.
        namespace = cluster_index.scope.namespace
        path = build_api_path("pods", namespace=namespace)
        on_deleted = pod_store.set_last_state if pod_handler else None
        self._pod_source = ListerWatcher(reader, types.Pod, path, field_selector, on_deleted)
        # By resource. `load` removes an optional informer if its list is forbidden.
        self.informers: dict[str, Informer[Any] | NamespacePoller] = {
            "pods": Informer("pods", self._pod_source, pod_store, self, has_preconditions=True)
        }
        if cluster_index.has_node_list:
            nodes = ListerWatcher(reader, types.Node, build_api_path("nodes"))
            node_store = NodeStore(cluster_index, self.listeners)
            self.informers["nodes"] = Informer("nodes", nodes, node_store, self)
        if namespace and cluster_index.resolved_policy.policy.reads_namespaces:
            self.informers["namespaces"] = NamespacePoller(reader, namespace, store, self)
        elif cluster_index.resolved_policy.policy.reads_namespaces:
            namespaces = ListerWatcher(reader, types.Namespace, build_api_path("namespaces"))
            self.informers["namespaces"] = Informer("namespaces", namespaces, store, self)

    def has_synced(self, resource: str | None = None) -> bool:
        """Whether the informer of `resource`, or every informer, is synced and watching."""
        if resource:
            return resource in self._synced_resources
        return self._synced_resources >= self.informers.keys()

    async def load(self, *, needs_namespaces: bool = True) -> None:
        await self.load_pods(needs_namespaces=needs_namespaces)
        # Nodes are listed after pods, so that a listed pod's node is missing only if it is deleted.
        await self.load_nodes()

    async def load_pods(self, *, needs_namespaces: bool) -> None:
        """List pods and Namespaces. Unless `needs_namespaces`, the latter may be forbidden."""
        cluster_index, namespace = self.cluster_index, self.cluster_index.scope.namespace
        await self.informers["pods"].list()
        try:
            await self._load_namespaces()
        except ApiError as error:
            if error.code != 403:
                raise
            if needs_namespaces:
                raise _build_permission_error(namespace) from None
            del self.informers["namespaces"]
            return
        if namespace and not (cluster_index.pods or cluster_index.namespaces.settings):
            await _require_namespace_exists(self._reader, namespace)

    async def load_nodes(self) -> None:
        """List nodes. In a namespaced scope, a forbidden list only disables the node rules."""
        try:
            if self.cluster_index.has_node_list:
                await self.informers["nodes"].list()
        except ApiError as error:
            if error.code != 403 or not self.cluster_index.scope.namespace:
                raise
            self.cluster_index.has_node_list = False
            del self.informers["nodes"]

    async def _load_namespaces(self) -> None:
        """Call this after listing pods, so that a pod's unlisted Namespace cannot just be new."""
        if informer := self.informers.get("namespaces"):
            await informer.list()
            self._namespace_store.flush()
            index = self.cluster_index
            absent = index.namespace_pod_counts.keys() - index.namespaces.settings.keys()
            index.update_namespaces(dict.fromkeys(absent))
            index.namespaces.is_required = True

    async def load_diagnostics(self, nodes: Iterable[str]) -> None:
        """List the pods of `nodes` again, to add the diagnostics that healthy pods omit."""

        async def load_node(node: str) -> None:
            pods = self.cluster_index.pods_by_node.get(node, {}).values()
            if any(not (pod.termination or pod.diagnostics) for pod in pods):
                # A failure affects only the reported resource requests, and no decision.
                with suppress(ApiError):
                    put = self._pod_store.add_diagnostics
                    await self._pod_source.list_cached(f"spec.nodeName={node}", put)

        await map_concurrently(load_node, list(nodes), _DIAGNOSTICS_CONCURRENCY)

    async def run_diagnostics_loader(self) -> None:
        while True:
            await self.needs_diagnostics.wait()
            self.needs_diagnostics.clear()
            await self.load_diagnostics(self.cluster_index.not_ready_nodes)
            await asyncio.sleep(_DIAGNOSTICS_INTERVAL_SECONDS)

    # The next four methods implement `InformerListener`.

    def on_state_changed(self, resource: str, state: InformerState) -> None:
        # A synced informer lists only to confirm its store, and has then missed no event.
        has_missed_events = state is InformerState.LISTING and not self.has_synced(resource)
        if state is InformerState.SYNCED:
            self._synced_resources.add(resource)
            log.info("cache synced", resource=resource)
        else:
            self._synced_resources.discard(resource)
        for listener in self.listeners:
            listener.on_sync_changed(resource, has_missed_events=has_missed_events)

    def on_confirmed(self, resource: str, age: float) -> None:
        # The confirmation covers the buffered Namespace changes too, so apply them first.
        self._namespace_store.flush()
        for listener in self.listeners:
            listener.on_confirmed(resource, age)

    def on_list_progress(self, resource: str, listed: int, total: int | None) -> None:
        if self._on_list_heartbeat:
            self._on_list_heartbeat(resource)
        if self._on_pods_listed and resource == "pods":
            self._on_pods_listed(listed, total)

    def on_watch_failed(self, resource: str, error: ApiError) -> None:
        log.warning("watch failed", resource=resource, code=error.code, error=str(error))


class PodStore:
    """The pod informer's store: converts each pod and writes it to the index."""

    def __init__(
        self,
        cluster_index: ClusterIndex,
        clock: ServerClock,
        listeners: Sequence[CacheListener],
        handler: PodEventHandler | None,
        *,
        with_diagnostics: bool,
        focus: str | None,
    ) -> None:
        self._cluster_index, self._clock = cluster_index, clock
        self._listeners, self._handler = listeners, handler
        self._with_diagnostics, self._focus = with_diagnostics, focus
        self._last_state: bytes | None = None
        self._selector_keys = cluster_index.resolved_policy.policy.get_selector_keys(
            cluster_index.scope, cluster_index.resolved_policy.install_exclude
        )

    def __len__(self) -> int:
        return len(self._cluster_index.pods) + len(self._cluster_index.unselected_pods)

    def keys(self) -> Collection[str]:
        return self._cluster_index.pods.keys() | self._cluster_index.unselected_pods.keys()

    def get_key(self, identity: types.Identity) -> str:
        return identity.uid

    def put(self, item: types.Pod) -> None:
        metadata = item.metadata
        if self._focus and not _can_affect_namespace(self._focus, item, metadata):
            return
        cached = self._cluster_index.find_pod(metadata.uid)
        if not cached or cached.resource_version != metadata.resource_version:
            is_node_down = cached is not None and cached.node in self._cluster_index.not_ready_nodes
            self._upsert(item, with_diagnostics=self._with_diagnostics or is_node_down)

    def add_diagnostics(self, item: types.Pod) -> None:
        cached = self._cluster_index.pods.get(item.metadata.uid)
        is_same_version = cached and cached.resource_version == item.metadata.resource_version
        if cached and is_same_version and not (cached.termination or cached.diagnostics):
            self._upsert(item, with_diagnostics=True)

    def notify(self, pod: Pod, dirty: DirtyFlags = DirtyFlags.EVERYTHING) -> None:
        if self._handler:
            self._handler.on_pod_changed(pod)
        for listener in self._listeners:
            listener.on_pod_changed(pod.uid, pod, dirty)

    def set_last_state(self, last_state: bytes) -> None:
        """Receive the JSON of the pod that the next `drop` removes."""
        self._last_state = last_state

    def drop(self, key: str) -> None:
        last_state, self._last_state = self._last_state, None
        if self._handler and (pod := self._cluster_index.find_pod(key)):
            self._handler.on_pod_deleted(pod, last_state)
        dirty = self._cluster_index.remove_pod(key, self._clock.now())
        for listener in self._listeners:
            listener.on_pod_changed(key, None, dirty)

    def _upsert(self, item: types.Pod, *, with_diagnostics: bool) -> None:
        pod = convert_pod(item, self._selector_keys, with_diagnostics=with_diagnostics)
        self.notify(pod, self._cluster_index.upsert_pod(pod))


class NodeStore:
    def __init__(self, cluster_index: ClusterIndex, listeners: Sequence[CacheListener]) -> None:
        self._cluster_index, self._listeners = cluster_index, listeners

    def __len__(self) -> int:
        return len(self._cluster_index.nodes)

    def keys(self) -> Collection[str]:
        return self._cluster_index.nodes

    def get_key(self, identity: types.Identity) -> str:
        return identity.name

    def put(self, item: types.Node) -> None:
        node = convert_node(item)
        self._notify(node.name, self._cluster_index.upsert_node(node))

    def drop(self, key: str) -> None:
        self._notify(key, self._cluster_index.remove_node(key))

    def _notify(self, name: str, dirty: DirtyFlags) -> None:
        for listener in self._listeners:
            listener.on_node_changed(name, dirty)


class NamespaceStore:
    """Buffers the changes of one event loop iteration, because each batch scans all pods."""

    def __init__(self, cluster_index: ClusterIndex, on_pod_affected: Callable[[Pod], None]) -> None:
        self._cluster_index, self._on_pod_affected = cluster_index, on_pod_affected
        # By name. None marks a deleted Namespace.
        self._changes: dict[str, AnnotatedSettings | None] = {}

    def __len__(self) -> int:
        return len(self.keys())

    def keys(self) -> Collection[str]:
        """Return the names of the Namespaces, including the buffered changes."""
        merged = {**self._cluster_index.namespaces.settings, **self._changes}
        return [name for name, settings in merged.items() if settings is not None]

    def get_key(self, identity: types.Identity) -> str:
        return identity.name

    def put(self, item: types.Namespace) -> None:
        self._buffer_change(sys.intern(item.metadata.name), convert_namespace(item))

    def drop(self, key: str) -> None:
        self._buffer_change(key, None)

    def flush(self) -> None:
        changes, self._changes = self._changes, {}
        for pod in self._cluster_index.update_namespaces(changes):
            self._on_pod_affected(pod)

    def _buffer_change(self, name: str, settings: AnnotatedSettings | None) -> None:
        if not self._changes:
            asyncio.get_running_loop().call_soon(self.flush)
        self._changes[name] = settings


def _can_affect_namespace(namespace: str, pod: types.Pod, metadata: types.Metadata) -> bool:
    """Whether `pod` can change a decision in `namespace`, through the cluster-wide threshold.

    An unfinished pod in another namespace can do so only by delaying a finished pod's deletion.
    """
    if metadata.namespace == namespace or pod.status.phase in FINISHED_PHASES:
        return True
    controller, owner_pod_uids = get_owners(metadata, metadata.namespace)
    return can_delay_deletions(controller or get_pod_group(metadata), owner_pod_uids)


async def _require_namespace_exists(reader: Reader, namespace: str) -> None:
    """Raise MissingNamespaceError if `namespace` does not exist. A forbidden read is ignored."""
    try:
        if await read_namespace(reader, namespace):
            return
    except ApiError as error:
        if error.code != 403:
            raise
        return
    existing_names: list[str] = []
    with suppress(ApiError):
        existing_names = await list_names(reader, "namespaces")
    raise MissingNamespaceError(namespace, reader.server, existing_names)


def _build_permission_error(namespace: str | None) -> ApiError:
    action = f"get the Namespace {namespace}" if namespace else "list and watch Namespaces"
    return ApiError(
        f"permission denied: this user cannot {action}, whose annotations can keep pods. Grant "
        "that (an upgrade of the chart or the manifests does), or set namespaceAnnotations: false "
        "in the policy",
        403,
    )
