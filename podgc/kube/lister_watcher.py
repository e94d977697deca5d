"""The list, watch and consistency requests of an informer.

Lists and watches prefer protobuf, which takes far less CPU than JSON, but accept both.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Protocol

import aiohttp
import msgspec
from msgspec import Raw, Struct

from podgc.kube import framing, protobuf, types
from podgc.kube.client import Reader
from podgc.kube.errors import ApiError, retry_transient
from podgc.kube.transport import JSON, METADATA_LIST
from podgc.util.varint import OverlongVarintError, TruncatedVarintError

_PROTOBUF_OR_JSON = f"{protobuf.MEDIA_TYPE},{JSON}"
_PAGE_QUERY = {"limit": "500"}
# Collections of up to this size are paged from etcd when the watch cache may be stale. For larger
# ones that is too expensive, so the watch cache is checked against a sample instead.
_MAX_PAGED_OBJECT_COUNT = 5000
_LIST_TIMEOUT_SECONDS = 70
_METADATA_TIMEOUT_SECONDS = 5
# Small chunks keep the event loop responsive for Lease renewals and health probes.
_CHUNK_BYTES = 2**18
_WATCH_GRACE_SECONDS = 5
_BATCH_DELAY_SECONDS = 0.05
# No object can have this name, so a list with this field selector is empty and cheap.
_MATCH_NOTHING = "metadata.name=-"


class ListHead(Struct, frozen=True):
    """The resourceVersion and size of a collection, from a consistent read."""

    resource_version: str
    # The number of objects, or None if the server did not report remainingItemCount.
    count: int | None


class Sink[T](Protocol):
    """Receives watch events: `put` for an added or modified object, `drop` for a deleted one."""

    def put(self, item: T) -> None: ...
    def get_key(self, identity: types.Identity) -> str: ...
    def drop(self, key: str) -> None: ...


class _JsonEvent(Struct):
    type: str
    object: Raw


def is_version_at_least(version: str, other: str) -> bool:
    """Compare resourceVersions as etcd revisions, or for equality if one is not a number."""
    if version.isdecimal() and other.isdecimal():
        return int(version) >= int(other)
    return version == other


class ListerWatcher[T: (types.Pod, types.Node, types.Namespace, types.Event)]:
    def __init__(
        self,
        reader: Reader,
        kind: type[T],
        path: str,
        field_selector: str | None = None,
        on_deleted: Callable[[bytes], None] | None = None,
    ) -> None:
        """`on_deleted` is called with the JSON of each deleted object, before `Sink.drop`."""
        self._reader, self._path, self._on_deleted = reader, path, on_deleted
        self._kind: type[T] = kind
        self._query = {"fieldSelector": field_selector} if field_selector else {}

    async def list_all(
        self, put: Callable[[T, int | None], None], restart: Callable[[], None]
    ) -> str:
        """Call `put(item, total_count)` for each object, and return the list's resourceVersion.

        `total_count` is None while it is unknown. A call to `restart` means that the list starts
        again, and that the objects passed so far may be stale or deleted.
        """
        # The resourceVersion of each object on the first page, by UID.
        sample: dict[str, str] = {}

        def put_and_sample(item: T) -> None:
            sample[item.metadata.uid] = item.metadata.resource_version
            put(item, None)

        @retry_transient
        async def read_first_page() -> tuple[types.ListMetadata, bool]:
            restart()
            sample.clear()
            return await self._read_list(_PAGE_QUERY, put_and_sample)

        metadata, is_protobuf = await read_first_page()
        head = _build_list_head(metadata, len(sample))
        if metadata.continue_token and is_protobuf and head.count:
            restart()
            if version := await self._list_from_cache(head, sample, put):
                return version
            metadata, _ = await read_first_page()
        version = metadata.resource_version
        while token := metadata.continue_token:
            metadata = await self._read_next_page(token, lambda item: put(item, head.count))
        return version

    @retry_transient
    async def list_cached(self, field_selector: str, put: Callable[[T], None]) -> None:
        """List from the watch cache. This is cheap for an indexed field, but may be stale."""
        await self._read_list({"resourceVersion": "0", "fieldSelector": field_selector}, put)

    @retry_transient
    async def read_head(self) -> ListHead:
        """Return the collection's resourceVersion and size, from a consistent one-item list."""
        response = await self._list_metadata(self._query | {"limit": "1"})
        return _build_list_head(response.metadata, len(response.items or ()))

    @retry_transient
    async def read_watch_cache_version(self) -> str:
        """Return the resourceVersion that the API server's watch cache has reached."""
        response = await self._list_metadata(
            {"resourceVersion": "0", "fieldSelector": _MATCH_NOTHING}
        )
        return response.metadata.resource_version

    @asynccontextmanager
    async def watch(
        self, version: str, timeout: int, sink: Sink[T]
    ) -> AsyncIterator[AsyncIterator[tuple[str, bool]]]:
        """Open a watch that applies events to `sink`, and yields (resourceVersion, is_bookmark)."""
        query = self._query | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            "timeoutSeconds": str(timeout),
        }
        accept = JSON if self._on_deleted else _PROTOBUF_OR_JSON
        async with self._reader.open(
            "watch", self._path, query, accept=accept, timeout=timeout + _WATCH_GRACE_SECONDS
        ) as response:
            yield self._iter_events(response, sink)

    async def _list_from_cache(
        self, head: ListHead, sample: dict[str, str], put: Callable[[T, int | None], None]
    ) -> str | None:
        """List from the watch cache in one request, and return the list's resourceVersion.

        Returns None after a transient error, or if the result may be older than `head`. `sample`
        maps UIDs to resourceVersions from a consistent read; matching entries are removed.
        """
        count = 0

        def check_and_put(item: T) -> None:
            nonlocal count
            count += 1
            if sample and sample.get(item.metadata.uid) == item.metadata.resource_version:
                del sample[item.metadata.uid]
            put(item, head.count)

        try:
            metadata, _ = await self._read_list({"resourceVersion": "0"}, check_and_put)
        except ApiError as error:
            if not error.is_transient:
                raise
            await asyncio.sleep(error.retry_delay)
            return None
        version = metadata.resource_version
        # Before etcd 3.5, an up-to-date watch cache reports the resourceVersion of its last event,
        # which can be below `head.version`. A matching count and sample are accepted instead,
        # although an update to an object outside the sample goes undetected.
        matches_sample = count == head.count and not sample and count > _MAX_PAGED_OBJECT_COUNT
        is_current = is_version_at_least(version, head.resource_version) or matches_sample
        return version if is_current and not metadata.continue_token else None

    @retry_transient
    async def _read_next_page(self, token: str, put: Callable[[T], None]) -> types.ListMetadata:
        return (await self._read_list(_PAGE_QUERY | {"continue": token}, put))[0]

    async def _read_list(
        self, query: dict[str, str], put: Callable[[T], None]
    ) -> tuple[types.ListMetadata, bool]:
        """Send one list request. Return its metadata, and whether the response was protobuf."""
        async with self._reader.open(
            "list",
            self._path,
            self._query | query,
            accept=_PROTOBUF_OR_JSON,
            timeout=_LIST_TIMEOUT_SECONDS,
        ) as response:
            is_protobuf = response.content_type == protobuf.MEDIA_TYPE
            with self._translate_timestamp_errors():
                read = self._read_protobuf_list if is_protobuf else self._read_json_list
                metadata = await read(response, put)
        if not metadata.resource_version:
            raise ApiError(f"{self._reader.server} sent a list without a resourceVersion")
        return metadata, is_protobuf

    async def _read_protobuf_list(
        self, response: aiohttp.ClientResponse, put: Callable[[T], None]
    ) -> types.ListMetadata:
        metadata, fields = types.ListMetadata(), framing.ListSplitter()
        decode = protobuf.get_decoder(self._kind)
        async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
            for field_number, data in self._decode(fields.feed, chunk):
                if field_number == framing.LIST_ITEM:
                    put(self._decode(decode, data))
                elif field_number == framing.LIST_METADATA:
                    metadata = self._decode(protobuf.get_decoder(types.ListMetadata), data)
            await asyncio.sleep(0)
        self._decode(fields.close)
        return metadata

    async def _read_json_list(
        self, response: aiohttp.ClientResponse, put: Callable[[T], None]
    ) -> types.ListMetadata:
        response_type = types.ListOf[self._kind]  # type: ignore[name-defined]
        page = self._decode(_decode_json, await response.read(), response_type)
        for item in page.items or ():
            put(item)
        return page.metadata

    async def _list_metadata(self, query: dict[str, str]) -> types.ListOf[types.AnyObject]:
        response_type = types.ListOf[types.AnyObject]
        return await self._reader.read(
            "list",
            self._path,
            response_type,
            query,
            accept=METADATA_LIST,
            timeout=_METADATA_TIMEOUT_SECONDS,
        )

    async def _iter_events(
        self, response: aiohttp.ClientResponse, sink: Sink[T]
    ) -> AsyncIterator[tuple[str, bool]]:
        is_protobuf = response.content_type == protobuf.MEDIA_TYPE
        splitter = framing.FrameSplitter() if is_protobuf else framing.LineSplitter()
        with self._translate_timestamp_errors():
            async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
                for event in self._decode(splitter.feed, chunk):
                    yield self._apply_event(event, sink, is_protobuf=is_protobuf)
                is_caught_up = len(chunk) < _CHUNK_BYTES // 2
                await (_wait_for_event_batch(response) if is_caught_up else asyncio.sleep(0))
            self._decode(splitter.close)

    def _apply_event(self, event: bytes, sink: Sink[T], *, is_protobuf: bool) -> tuple[str, bool]:
        decode_event = protobuf.decode_event if is_protobuf else _decode_json_event
        event_type, data = self._decode(decode_event, event)

        def decode[S](struct: type[S]) -> S:
            if is_protobuf:
                return self._decode(protobuf.decode_object, data, struct)
            return self._decode(_decode_json, data, struct)

        if event_type in ("ADDED", "MODIFIED"):
            item = decode(self._kind)
            sink.put(item)
            return item.metadata.resource_version, False
        if event_type == "ERROR":
            status = decode(types.Status)
            raise ApiError.from_status(status.code, status, self._reader.server)
        if event_type not in ("DELETED", "BOOKMARK"):
            raise ApiError.from_decode_error(
                self._reader.server, ValueError("a watch event has an unknown type")
            )
        identity = decode(types.AnyObject).metadata
        if event_type == "DELETED":
            if self._on_deleted and not is_protobuf:
                self._on_deleted(data)
            sink.drop(sink.get_key(identity))
        return identity.resource_version, event_type == "BOOKMARK"

    def _decode[*A, R](self, decode: Callable[[*A], R], *arguments: *A) -> R:
        """Call `decode`, and raise ApiError if its input is malformed.

        Do not call a sink or callback through this method: the same exception types from podgc's
        own code are bugs, and must not be reported as API errors.
        """
        try:
            return decode(*arguments)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ApiError.from_decode_error(self._reader.server, error) from None

    @contextmanager
    def _translate_timestamp_errors(self) -> Iterator[None]:
        """Raise ApiError for a malformed protobuf timestamp, which a callback decodes lazily."""
        try:
            yield
        except (OverlongVarintError, TruncatedVarintError) as error:
            raise ApiError.from_decode_error(self._reader.server, error) from None


async def _wait_for_event_batch(response: aiohttp.ClientResponse) -> None:
    """Pause reading briefly, because decrypting and decoding events in batches uses less CPU."""
    transport = response.connection and response.connection.transport
    if transport:
        transport.pause_reading()
    try:
        await asyncio.sleep(_BATCH_DELAY_SECONDS)
    finally:
        if transport and not transport.is_closing():
            transport.resume_reading()


def _decode_json[S](data: bytes, kind: type[S]) -> S:
    return msgspec.json.decode(data, type=kind)


def _decode_json_event(line: bytes) -> tuple[str, bytes]:
    event = _decode_json(line, _JsonEvent)
    return event.type, bytes(event.object)


def _build_list_head(metadata: types.ListMetadata, item_count: int) -> ListHead:
    if not metadata.continue_token:
        return ListHead(metadata.resource_version, item_count)
    remaining = metadata.remaining_item_count
    return ListHead(metadata.resource_version, item_count + remaining if remaining else None)
