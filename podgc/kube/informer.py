"""Keeps a local store in sync with one resource, and verifies that the store is up to date."""

import asyncio
import math
import random
from collections.abc import Callable, Collection
from enum import Enum, auto
from typing import Protocol

from podgc.kube import types
from podgc.kube.client import Reader
from podgc.kube.errors import ApiError, retry_transient
from podgc.kube.lister_watcher import ListerWatcher, Sink, is_version_at_least
from podgc.kube.transport import METADATA_LIST, build_api_path
from podgc.util.asyncio import get_loop_time, run_until_first_completes, wait_with_timeout
from podgc.util.backoff import Backoff

_HTTP_GONE = 410
_MAX_LIST_ATTEMPTS = 3
# An idle watch and a dead connection are indistinguishable, so watches use a short
# timeoutSeconds. A watch that the server has not closed by then is treated as dead.
_WATCH_TIMEOUT_RANGE_SECONDS = (20, 30)
_BEST_EFFORT_WATCH_TIMEOUT_SECONDS = 120
# The API server sends a bookmark two seconds before a watch times out.
_BOOKMARK_WATCH_TIMEOUT_SECONDS = 3
_MIN_WATCH_DURATION_SECONDS = 1
_MIN_CONFIRM_INTERVAL_SECONDS, _MAX_CONFIRM_INTERVAL_SECONDS = 0.25, 20
_CATCH_UP_TIMEOUT_SECONDS = 5
_MAX_EVIDENCE_AGE_SECONDS = 1
# After this many consecutive catch-up timeouts, assume that an event was lost, and relist.
_MAX_CATCH_UP_TIMEOUTS = 3

_NAMESPACES = "namespaces"
_NAMESPACE_POLL_INTERVAL_SECONDS = 1
_NAMESPACE_GET_TIMEOUT_SECONDS, _NAMESPACE_LIST_TIMEOUT_SECONDS = 5, 20


class InformerState(Enum):
    # A list is replacing the store's contents in place, so the store is incomplete.
    LISTING = auto()
    # A watch is replaying missed events, and no consistent read has confirmed the store yet.
    CATCHING_UP = auto()
    SYNCED = auto()
    # A request failed or the store is stale. A new watch or list follows the back-off delay.
    BACKING_OFF = auto()


class _RelistRequiredError(Exception):
    """A confirmation was requested that only a new list can provide. No request has failed."""


class ObjectStore[T](Sink[T], Protocol):
    def __len__(self) -> int: ...
    def keys(self) -> Collection[str]: ...


class InformerListener(Protocol):
    def on_state_changed(self, resource: str, state: InformerState) -> None: ...
    def on_list_progress(self, resource: str, listed: int, total: int | None) -> None: ...
    def on_watch_failed(self, resource: str, error: ApiError) -> None: ...
    def on_confirmed(self, resource: str, age: float) -> None:
        """Called when the store is known to contain every change older than `age` seconds."""


class Informer[T: (types.Pod, types.Node, types.Namespace, types.Event)]:
    """Lists and watches a resource, and confirms the store against periodic consistent reads."""

    def __init__(
        self,
        resource: str,
        lister_watcher: ListerWatcher[T],
        store: ObjectStore[T],
        listener: InformerListener,
        *,
        has_preconditions: bool = False,
        is_best_effort: bool = False,
    ) -> None:
        """Create an informer. No request is sent before `list` or `run`.

        Set `has_preconditions` if every write to these objects has a resourceVersion precondition.
        A recent watch event and a matching object count then suffice to confirm the store. They
        do not rule out a missed update, but the precondition rejects a write that is based on one.

        Set `is_best_effort` if no deletion depends on the store. The informer then makes no
        consistent reads, uses longer watches and back-off delays, and retries every ApiError.
        """
        self._resource, self._listener = resource, listener
        self._lister_watcher: ListerWatcher[T] = lister_watcher
        self._store: ObjectStore[T] = store
        self._has_preconditions, self._is_best_effort = has_preconditions, is_best_effort
        self._state = InformerState.LISTING
        # The resourceVersion from which the next watch resumes. Empty if a list is required.
        self._resource_version = ""
        # The loop time of the last list or, with `has_preconditions`, of the last watch event.
        self._last_activity_at = -math.inf
        # The age in seconds of the evidence on which the last confirmation was based.
        self._evidence_age = 0.0
        self._has_watched = False
        self._watch_opened, self._watch_progressed = asyncio.Event(), asyncio.Event()
        self._bookmark_requested = asyncio.Event()
        self._server_sends_bookmarks = True
        self._catch_up_timeout_count = 0

    async def list(self) -> None:
        """Replace the store's contents with a list. An ApiError can leave them partly replaced."""
        self._resource_version, self._catch_up_timeout_count = "", 0
        self._set_state(InformerState.LISTING)
        for attempts_left in reversed(range(_MAX_LIST_ATTEMPTS)):
            try:
                self._resource_version = await self._list_once()
                break
            except ApiError as error:
                # Restart after a 410: its continue token gives an inconsistent list.
                if error.code != _HTTP_GONE or not attempts_left:
                    raise
        self._last_activity_at = get_loop_time()

    async def run(
        self, confirmation_requested: asyncio.Event, heartbeat: Callable[[], None]
    ) -> None:
        """List and watch until cancelled. Set `confirmation_requested` to get an `on_confirmed`.

        Raises ApiError if the server responds with a 403 before the first watch has opened.
        """
        backoff = Backoff(1, 60 if self._is_best_effort else 30)
        while True:
            heartbeat()
            started_at = get_loop_time()
            try:
                if not self._resource_version:
                    await self.list()
                await self._watch_and_confirm(confirmation_requested, heartbeat)
            except _RelistRequiredError:
                self._resource_version = ""
            except ApiError as error:
                if error.code == 403 and not (self._has_watched or self._is_best_effort):
                    raise
                was_synced = self._state is InformerState.SYNCED
                if was_synced and get_loop_time() - started_at > _CATCH_UP_TIMEOUT_SECONDS:
                    backoff.reset()
                has_lost_event = self._catch_up_timeout_count >= _MAX_CATCH_UP_TIMEOUTS
                if error.code == _HTTP_GONE or has_lost_event:
                    self._resource_version = ""
                self._set_state(InformerState.BACKING_OFF)
                self._listener.on_watch_failed(self._resource, error)
                await asyncio.sleep(max(backoff.get_next_delay(), error.retry_delay))

    async def _list_once(self) -> str:
        store, unseen_keys, listed_count = self._store, set[str](), 0

        def restart_list() -> None:
            nonlocal listed_count
            unseen_keys.update(store.keys())
            listed_count = 0

        def put_item(item: T, total_count: int | None) -> None:
            nonlocal listed_count
            store.put(item)
            if unseen_keys:
                unseen_keys.discard(store.get_key(item.metadata))
            listed_count += 1
            if not listed_count % 500:
                self._listener.on_list_progress(self._resource, listed_count, total_count)

        restart_list()
        resource_version = await self._lister_watcher.list_all(put_item, restart_list)
        for key in unseen_keys:
            store.drop(key)
        return resource_version

    async def _watch_and_confirm(
        self, confirmation_requested: asyncio.Event, heartbeat: Callable[[], None]
    ) -> None:
        """Run the watch loop and the confirmation loop until either raises."""
        while self._is_best_effort:
            self._set_state(InformerState.SYNCED)
            await self._watch(_BEST_EFFORT_WATCH_TIMEOUT_SECONDS)
        self._set_state(InformerState.CATCHING_UP)
        self._watch_opened.clear()
        self._bookmark_requested.clear()
        await run_until_first_completes(
            self._run_watch_loop(), self._run_confirmation_loop(confirmation_requested, heartbeat)
        )

    async def _run_watch_loop(self) -> None:
        """Renew the watch when it times out. A bookmark request replaces it with a short watch."""
        while True:
            timeout = random.randint(*_WATCH_TIMEOUT_RANGE_SECONDS)
            if self._bookmark_requested.is_set():
                timeout = _BOOKMARK_WATCH_TIMEOUT_SECONDS
            self._bookmark_requested.clear()
            await run_until_first_completes(self._watch(timeout), self._bookmark_requested.wait())

    async def _watch(self, timeout: int) -> None:
        has_bookmark = False
        watch = self._lister_watcher.watch(self._resource_version, timeout, self._store)
        async with watch as events:
            self._has_watched, opened_at = True, get_loop_time()
            self._watch_opened.set()
            async for resource_version, is_bookmark in events:
                self._resource_version = resource_version or self._resource_version
                if is_bookmark:
                    has_bookmark = True
                elif self._has_preconditions and self._state is InformerState.SYNCED:
                    self._last_activity_at = get_loop_time()
                self._watch_progressed.set()
        if get_loop_time() - opened_at < _MIN_WATCH_DURATION_SECONDS:
            raise ApiError("the server closed the watch immediately")
        if timeout == _BOOKMARK_WATCH_TIMEOUT_SECONDS and not has_bookmark:
            self._server_sends_bookmarks = False
            self._watch_progressed.set()

    async def _run_confirmation_loop(
        self, confirmation_requested: asyncio.Event, heartbeat: Callable[[], None]
    ) -> None:
        await self._watch_opened.wait()
        while True:
            is_confirmed = await self._confirm()
            self._catch_up_timeout_count = 0
            heartbeat()
            was_requested = confirmation_requested.is_set()
            confirmation_requested.clear()
            if was_requested and not is_confirmed:
                raise _RelistRequiredError
            self._set_state(InformerState.SYNCED)
            if is_confirmed:
                self._listener.on_confirmed(self._resource, self._evidence_age)
            await asyncio.sleep(_MIN_CONFIRM_INTERVAL_SECONDS)
            await wait_with_timeout(_MAX_CONFIRM_INTERVAL_SECONDS, confirmation_requested.wait())

    async def _confirm(self) -> bool:
        """Make a consistent read, and return True once the store has caught up with it.

        An API server that has lost its etcd connection keeps watches open without sending events.
        Reaching the read's resourceVersion rules that out, but this version advances with every
        resource in the cluster, so an idle watch never reaches it. An equal object count is
        therefore accepted too, together with evidence that the watch is alive: either the store has
        the watch cache's resourceVersion, or there was a recent list or event. In the second case
        the confirmation is dated to that list or event, since the watch may have stalled after it.

        Returns False if the counts are equal but a short watch received no bookmark, which means
        that the server has no watch cache or has stalled. Raises ApiError if the store is stale.
        """
        version_before_read, self._evidence_age = self._resource_version, 0
        activity_age = get_loop_time() - self._last_activity_at
        head = await self._lister_watcher.read_head()
        if (
            is_version_at_least(version_before_read, head.resource_version)
            and version_before_read != head.resource_version
        ):
            message = "the server's resourceVersion has decreased, as after an etcd restore"
            raise ApiError(message, _HTTP_GONE)
        self._server_sends_bookmarks, watch_cache_version = True, None
        try:
            async with asyncio.timeout(_CATCH_UP_TIMEOUT_SECONDS) as timeout:
                while not is_version_at_least(self._resource_version, head.resource_version):
                    self._watch_progressed.clear()
                    if head.count in (None, len(self._store)):
                        if activity_age < _MAX_EVIDENCE_AGE_SECONDS:
                            self._evidence_age = activity_age
                            return True
                        if not self._server_sends_bookmarks:
                            return False
                        is_first_check = watch_cache_version is None
                        if not watch_cache_version:
                            watch_cache_version = (
                                await self._lister_watcher.read_watch_cache_version()
                            )
                        if is_version_at_least(self._resource_version, watch_cache_version):
                            return True
                        if is_first_check:
                            self._bookmark_requested.set()
                    await self._watch_progressed.wait()
        except TimeoutError:
            # A TimeoutError raised by the store's own code is a bug, and must not be translated.
            if not timeout.expired():
                raise
            self._catch_up_timeout_count += 1
            raise ApiError("the watch is behind a consistent read; reconnecting") from None
        return True

    def _set_state(self, state: InformerState) -> None:
        if state is not self._state:
            self._state = state
            self._listener.on_state_changed(self._resource, state)


class NamespacePoller:
    """Replaces the Namespace informer in a namespaced install, by polling the Namespace `name`.

    A Role can grant `get` on its own Namespace, but not `list` or `watch`.
    """

    def __init__(
        self,
        reader: Reader,
        name: str,
        store: ObjectStore[types.Namespace],
        listener: InformerListener,
    ) -> None:
        self._reader, self._name, self._store, self._listener = reader, name, store, listener

    async def list(self) -> None:
        if namespace := await read_namespace(self._reader, self._name):
            self._store.put(namespace)
        else:
            self._store.drop(self._name)

    async def run(
        self, confirmation_requested: asyncio.Event, heartbeat: Callable[[], None]
    ) -> None:
        """Poll until cancelled. Unlike `Informer.run`, this ignores `confirmation_requested`."""
        previous_state = InformerState.LISTING
        while True:
            heartbeat()
            state, delay = InformerState.SYNCED, float(_NAMESPACE_POLL_INTERVAL_SECONDS)
            try:
                await self.list()
            except ApiError as error:
                state, delay = InformerState.BACKING_OFF, max(delay, error.retry_delay)
                self._listener.on_watch_failed(_NAMESPACES, error)
            if state is not previous_state:
                self._listener.on_state_changed(_NAMESPACES, previous_state := state)
            await asyncio.sleep(delay)


@retry_transient
async def read_namespace(reader: Reader, name: str) -> types.Namespace | None:
    """Return the Namespace `name` from a consistent read, or None if it does not exist."""
    timeout = _NAMESPACE_GET_TIMEOUT_SECONDS
    try:
        return await reader.find(_NAMESPACES, name, types.Namespace, timeout=timeout)
    except ApiError as get_error:
        if get_error.code != 403:
            raise
        # The ServiceAccount of a cluster-wide install may `list` Namespaces, but not `get` them.
        try:
            return next(iter(await _request_namespace_list(reader, name)), None)
        except ApiError as list_error:
            raise (get_error if list_error.code == 403 else list_error) from None


@retry_transient
async def list_namespaces(reader: Reader, name: str | None = None) -> list[types.Namespace]:
    """Return the Namespace `name`, or all Namespaces if `name` is None, from a consistent read."""
    return await _request_namespace_list(reader, name)


async def _request_namespace_list(reader: Reader, name: str | None) -> list[types.Namespace]:
    response = await reader.read(
        "list",
        build_api_path(_NAMESPACES),
        types.ListOf[types.Namespace],
        {"fieldSelector": f"metadata.name={name}"} if name else None,
        accept=METADATA_LIST,
        timeout=_NAMESPACE_GET_TIMEOUT_SECONDS if name else _NAMESPACE_LIST_TIMEOUT_SECONDS,
    )
    return response.items or []
