"""Caches the Kubernetes Events of pods that may still be archived.

Events are not indexed by pod, so listing one pod's Events would make etcd read every Event in the
namespace.
"""

import asyncio
import sys
from collections.abc import Callable, Collection

from podgc.archive.format import StoredEvent
from podgc.kube import types
from podgc.kube.client import Reader
from podgc.kube.errors import ApiError
from podgc.kube.informer import Informer, InformerState
from podgc.kube.lister_watcher import ListerWatcher
from podgc.kube.transport import build_api_path
from podgc.util.logging import log
from podgc.util.text import truncate
from podgc.util.time import format_time, parse_time

_MAX_EVENTS_PER_POD = 50
_MAX_MESSAGE_LENGTH = 2000
# An Event younger than this is cached even if its pod is unknown, since the pod watch can lag.
_POD_WATCH_LAG_SECONDS = 30


class PodEvents:
    """The store and the listener of an Event informer.

    `may_archive` takes a pod UID, and returns whether that pod's Events are needed.
    """

    def __init__(
        self, reader: Reader, namespace: str | None, may_archive: Callable[[str], bool]
    ) -> None:
        path = build_api_path("events", namespace=namespace)
        lister_watcher = ListerWatcher(reader, types.Event, path, "involvedObject.kind=Pod")
        self._informer = Informer("events", lister_watcher, self, self, is_best_effort=True)
        self._clock, self._may_archive = reader.clock, may_archive
        # Keyed by pod UID, then by Event UID.
        self._events_by_pod: dict[str, dict[str, StoredEvent]] = {}
        self._pod_uid_by_event: dict[str, str] = {}
        # Set when the first list has succeeded or failed.
        self.first_list_finished = asyncio.Event()

    async def run(self) -> None:
        await self._informer.run(asyncio.Event(), lambda: None)

    def get_events(self, pod_uid: str) -> list[StoredEvent]:
        """Return the pod's Events, oldest first."""
        return sorted(self._events_by_pod.get(pod_uid, {}).values(), key=lambda event: event.time)

    def remove_pod(self, pod_uid: str) -> None:
        for event_uid in self._events_by_pod.pop(pod_uid, ()):
            del self._pod_uid_by_event[event_uid]

    def __len__(self) -> int:
        return len(self._pod_uid_by_event)

    def keys(self) -> Collection[str]:
        return self._pod_uid_by_event.keys()

    def put(self, item: types.Event) -> None:
        pod_uid = item.involved_object.uid
        times = item.last_timestamp, item.event_time, item.metadata.creation_timestamp
        occurred_at = max(map(parse_time, times))
        if (
            not self._may_archive(pod_uid)
            and occurred_at < self._clock.now() - _POD_WATCH_LAG_SECONDS
        ):
            return
        self.drop(uid := item.metadata.uid)
        self._pod_uid_by_event[uid] = pod_uid
        events = self._events_by_pod.setdefault(pod_uid, {})
        events[uid] = StoredEvent(
            time=format_time(occurred_at),
            type=sys.intern(item.type or ""),
            reason=sys.intern(item.reason or ""),
            message=truncate(item.message or "", _MAX_MESSAGE_LENGTH),
            count=item.count or 1,
        )
        if len(events) > _MAX_EVENTS_PER_POD:
            self.drop(min(events, key=lambda event_uid: events[event_uid].time))

    def get_key(self, identity: types.Identity) -> str:
        return identity.uid

    def drop(self, key: str) -> None:
        if (pod_uid := self._pod_uid_by_event.pop(key, None)) is not None:
            del self._events_by_pod[pod_uid][key]
            if not self._events_by_pod[pod_uid]:
                del self._events_by_pod[pod_uid]

    def on_state_changed(self, resource: str, state: InformerState) -> None:
        self.first_list_finished.set()

    def on_watch_failed(self, resource: str, error: ApiError) -> None:
        # A 410 is routine: the resourceVersion of an idle Event watch expires.
        if error.code != 410:
            log.warning("watch failed", resource=resource, code=error.code, error=str(error))

    def on_list_progress(self, resource: str, listed: int, total: int | None) -> None: ...
    def on_confirmed(self, resource: str, age: float) -> None: ...
