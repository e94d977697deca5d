"""Tracks how recently a consistent read has confirmed the cached data that a decision uses.

A write's preconditions cover only the pod itself, and not other pods, nodes or Namespaces.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from podgc.kube.client import Reader
from podgc.kube.errors import ApiError
from podgc.kube.informer import list_namespaces, read_namespace
from podgc.model import AnnotatedSettings
from podgc.planning.index import ClusterIndex
from podgc.pods.convert import convert_namespace
from podgc.util.asyncio import gather_or_cancel, get_loop_time, wait_with_timeout
from podgc.util.logging import log
from podgc.util.time import NEVER

# The maximum age of the pod cache for a decision that depends on other pods, as a cap does.
MAX_AGE_OTHER_PODS_SECONDS = 2
# Any other decision is invalidated only if a finished pod gains a dependent, which is rare.
MAX_AGE_SINGLE_POD_SECONDS = 6
# The maximum age of the node cache and of the Namespace cache.
MAX_CLUSTER_CACHE_AGE_SECONDS = 6
# In a quiet cluster a confirmation waits for a watch bookmark, which takes up to this long.
_MAX_CONFIRMATION_SECONDS = 3
# No read of a Namespace is used for longer than this after it was started.
MAX_READ_AGE_SECONDS = 6
# A read by name is cheap to repeat, so it expires this soon after its response.
SINGLE_READ_TTL_SECONDS = 2
# With more Namespaces than this in use, one list of all replaces the reads by name.
MAX_SINGLE_READS = 32
_RETRY_INTERVAL_SECONDS = 1
_HEARTBEAT_INTERVAL_SECONDS = 30


class CacheFreshness:
    """Records the last confirmation of each resource's cache, and requests new ones."""

    def __init__(self) -> None:
        # By resource. Setting an event asks that resource's informer for a consistent read.
        self.requests: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._confirmed_at: dict[str, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def is_recent(self, resource: str, max_age: float) -> bool:
        """Whether the cache of `resource` was known to be current within `max_age` seconds."""
        return get_loop_time() - self._confirmed_at.get(resource, -NEVER) < max_age

    def request_renewal(self, resource: str, max_age: float) -> None:
        """Request a consistent read of `resource` once a third of `max_age` has passed."""
        if not self.is_recent(resource, max_age / 3):
            self.requests[resource].set()

    def record_confirmation(self, resource: str, age: float = 0) -> None:
        """Record that the cache of `resource` was current `age` seconds ago."""
        previous = self._confirmed_at.get(resource, -NEVER)
        self._confirmed_at[resource] = max(previous, get_loop_time() - age)

    def schedule_renewal(self, due_in: float) -> None:
        """Schedule a consistent read of pods just before a TTL expires in `due_in` seconds."""
        if self._timer:
            self._timer.cancel()
        if due_in < NEVER:
            loop = asyncio.get_running_loop()
            due_at = loop.time() + due_in
            self._timer = loop.call_at(
                due_at - _MAX_CONFIRMATION_SECONDS, self._request_read_if_stale_at, due_at
            )

    def _request_read_if_stale_at(self, due_at: float) -> None:
        if due_at >= self._confirmed_at.get("pods", -NEVER) + MAX_AGE_SINGLE_POD_SECONDS:
            self.requests["pods"].set()


class _Snapshot(NamedTuple):
    # By Namespace name. A Namespace that does not exist has no entry.
    settings: Mapping[str, AnnotatedSettings]
    # In event loop time.
    received_at: float
    expires_at: float


class NamespaceCheck:
    """Compares a cached Namespace with a consistent read before podgc changes one of its pods.

    The informer cannot prove that a quiet cache is current: an annotation changes no object count,
    and a bookmark takes a second or more. A read by name is exact, and takes one round trip.
    """

    def __init__(
        self, reader: Reader, cluster_index: ClusterIndex, unblock_queue: Callable[[], None]
    ) -> None:
        self._reader, self._cluster_index = reader, cluster_index
        self._unblock_queue = unblock_queue
        # The reads by name since the last list, which are therefore newer than it.
        self._snapshots_by_name: dict[str, _Snapshot] = {}
        self._list_snapshot: _Snapshot | None = None
        self._requested_names: set[str] = set()
        self._has_requests = asyncio.Event()
        self._has_blocked_pods = False
        self._retry_timer: asyncio.TimerHandle | None = None

    def matches_cache(self, name: str) -> bool:
        """Whether an unexpired read of the Namespace `name` equals the cached Namespace."""
        snapshot = self._snapshots_by_name.get(name, self._list_snapshot)
        if snapshot is None or get_loop_time() >= snapshot.expires_at:
            return False
        return snapshot.settings.get(name) == self._cluster_index.namespaces.settings.get(name)

    def request_renewal(self, name: str) -> None:
        """Request a read of the Namespace `name` if the last is unusable or halfway to its expiry.

        If `matches_cache` is False, `unblock_queue` is called once its result may have changed.
        """
        now, snapshot = get_loop_time(), self._snapshots_by_name.get(name, self._list_snapshot)
        if snapshot and self.matches_cache(name):
            if now >= (snapshot.received_at + snapshot.expires_at) / 2:
                self._request_read(name)
        elif snapshot is None or now >= min(
            snapshot.expires_at, snapshot.received_at + _RETRY_INTERVAL_SECONDS
        ):
            self._has_blocked_pods = True
            self._request_read(name)
        elif self._retry_timer is None:
            # A recent read differs from the cache. Retry later, in case the read is the stale one.
            # If the cache is stale, its next update starts a new plan.
            loop = asyncio.get_running_loop()
            self._retry_timer = loop.call_later(_RETRY_INTERVAL_SECONDS, self._retry_mismatches)

    async def run(self, record_heartbeat: Callable[[], None]) -> None:
        """Serve the requested reads until cancelled. Sends nothing while no pod is due."""
        while True:
            record_heartbeat()
            if not await wait_with_timeout(_HEARTBEAT_INTERVAL_SECONDS, self._has_requests.wait()):
                continue
            try:
                await self._read_requested()
            except ApiError as error:
                log.warning(
                    "watch failed", resource="namespaces", code=error.code, error=str(error)
                )
                self._requested_names.clear()
                record_heartbeat()
                await asyncio.sleep(max(_RETRY_INTERVAL_SECONDS, error.retry_delay))
            if not self._requested_names:
                self._has_requests.clear()
            if self._has_blocked_pods:
                self._has_blocked_pods = False
                self._unblock_queue()

    def _request_read(self, name: str) -> None:
        self._requested_names.add(name)
        self._has_requests.set()

    def _retry_mismatches(self) -> None:
        self._retry_timer = None
        self._unblock_queue()

    async def _read_requested(self) -> None:
        started_at, names = get_loop_time(), set(self._requested_names)
        if self._list_snapshot and self._list_snapshot.expires_at <= started_at:
            self._list_snapshot = None
        # A read by name is removed only after any older list has expired.
        self._snapshots_by_name = {
            name: snapshot
            for name, snapshot in self._snapshots_by_name.items()
            if self._list_snapshot or snapshot.expires_at > started_at
        }
        expires_at = started_at + MAX_READ_AGE_SECONDS
        if len(names | self._snapshots_by_name.keys()) > MAX_SINGLE_READS:
            listed = await list_namespaces(self._reader)
            settings = {item.metadata.name: convert_namespace(item) for item in listed}
            self._list_snapshot = _Snapshot(settings, get_loop_time(), expires_at)
            self._snapshots_by_name.clear()
            self._requested_names.clear()
        else:
            settings = await self._read_by_name(names)
            expires_at = min(expires_at, get_loop_time() + SINGLE_READ_TTL_SECONDS)
            snapshot = _Snapshot(settings, get_loop_time(), expires_at)
            self._snapshots_by_name |= dict.fromkeys(names, snapshot)
            self._requested_names -= names

    async def _read_by_name(self, names: Collection[str]) -> dict[str, AnnotatedSettings]:
        if namespace := self._cluster_index.scope.namespace:
            found = await read_namespace(self._reader, namespace)
            return {namespace: convert_namespace(found)} if found else {}
        lists = await gather_or_cancel(*(list_namespaces(self._reader, name) for name in names))
        return {item.metadata.name: convert_namespace(item) for items in lists for item in items}
