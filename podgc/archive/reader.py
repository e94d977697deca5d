"""Queries the archive. Each query lists only the key prefixes that can contain a match."""

import gzip
import zlib
from collections.abc import Iterable
from itertools import chain

from msgspec import Raw, Struct
from msgspec.structs import replace

from podgc.archive.format import (
    DELETION_FILE,
    INTERIM_FILE,
    RECORD_FILE,
    DeletionRecord,
    IndexKey,
    PodKey,
    PodRecord,
    StoredLog,
    UnreadableObjectError,
    decode_document,
    encode_segment,
    format_key_time,
    get_days_prefix,
    get_job_prefix,
    get_log_file_name,
    get_pod_prefix,
)
from podgc.archive.store import Store
from podgc.util.asyncio import map_concurrently
from podgc.util.time import format_time

# When two pods had the same name, the newer one can be stored first, by at most this long.
_MAX_WRITE_REORDER_SECONDS = 86400


class ArchivedPod(Struct, frozen=True):
    record: PodRecord
    # None if the pod still exists, or if its deletion was not observed.
    deletion_record: DeletionRecord | None


class ArchiveReader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.address = store.address
        # An error message for each unreadable object that a query skipped.
        self.errors: list[str] = []

    async def find_by_name(self, namespace: str, name: str, uid: str | None) -> ArchivedPod | None:
        """Return the pod with `uid` or, if `uid` is None, the newest pod named `name`."""
        if uid:
            return await self._read_pod(PodKey.from_names(namespace, name, uid))
        listing = await self._store.list_keys(get_pod_prefix(namespace, name))
        record_times = [
            (PodKey(parts[0], parts[2], parts[3]), written_at)
            for key, written_at in listing.items()
            if len(parts := key.split("/")) == 5 and parts[4] in (RECORD_FILE, INTERIM_FILE)
        ]
        cutoff = max((time for _, time in record_times), default=0) - _MAX_WRITE_REORDER_SECONDS
        found = await self._read_pods(key for key, time in record_times if time >= cutoff)
        return max(found, key=lambda pod: _get_age_sort_key(pod.record), default=None)

    async def find_by_job(self, namespace: str, job: str, uid: str | None) -> ArchivedPod | None:
        """Return the Job's pod with `uid` or, if `uid` is None, its pod that ended last."""
        index_keys = _parse_index_keys(await self._store.list_keys(get_job_prefix(namespace, job)))
        for index_key in sorted(
            index_keys, key=lambda index_key: index_key.timestamp, reverse=True
        ):
            is_match = not uid or index_key.pod_key.uid == encode_segment(uid)
            if is_match and (found := await self._read_pod(index_key.pod_key)):
                return found
        return None

    async def list_since(self, namespace: str | None, earliest: float) -> list[ArchivedPod]:
        """Return the pods that ended at or after `earliest`, newest first.

        To save memory, the returned records omit their `events` and `pod` fields.
        """
        cutoff = format_time(max(earliest, 0))
        index_keys = await list_day_index(self._store, namespace, format_key_time(cutoff), "9")
        found = await self._read_pods((key.pod_key for key in index_keys), is_summary=True)
        recent = (pod for pod in found if pod.record.ended_at >= cutoff)
        return sorted(
            recent, key=lambda pod: (pod.record.ended_at, pod.record.namespaced_name), reverse=True
        )

    async def read_log(self, record: PodRecord, log: StoredLog) -> bytes:
        pod_key = PodKey.from_names(record.namespace, record.name, record.uid)
        key = pod_key.get_file_key(get_log_file_name(log.container, previous=log.previous))
        data, address = await self._store.get(key), self._store.get_address(key)
        if not data:
            raise UnreadableObjectError(
                f"{address} is listed in the record, but is missing or empty"
            )
        try:
            return gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise UnreadableObjectError(f"{address} is damaged: {error}") from None

    async def _read_pods(
        self, pod_keys: Iterable[PodKey], *, is_summary: bool = False
    ) -> list[ArchivedPod]:
        found = await map_concurrently(
            lambda pod_key: self._read_pod(pod_key, is_summary=is_summary), set(pod_keys)
        )
        return [pod for pod in found if pod]

    async def _read_pod(self, pod_key: PodKey, *, is_summary: bool = False) -> ArchivedPod | None:
        record = deletion_record = None
        try:
            record = await read_record(self._store, pod_key)
            if record and (
                data := await self._store.get(key := pod_key.get_file_key(DELETION_FILE))
            ):
                deletion_record = decode_document(
                    data, DeletionRecord, self._store.get_address(key)
                )
        except UnreadableObjectError as error:
            self.errors.append(str(error))
        if record and is_summary:
            record = replace(record, pod=Raw(b"null"), events=[])
        return ArchivedPod(record, deletion_record) if record else None


async def read_record(store: Store, pod_key: PodKey) -> PodRecord | None:
    """Return the pod's final record, or else its interim record, or else None."""
    for key in (pod_key.get_file_key(RECORD_FILE), pod_key.get_file_key(INTERIM_FILE)):
        if (data := await store.get(key)) is not None:
            return decode_document(data, PodRecord, store.get_address(key))
    return None


async def list_day_index(
    store: Store, namespace: str | None, first: str, last: str
) -> list[IndexKey]:
    """Return the day index keys whose timestamp is between `first` and `last`, inclusive."""

    async def list_namespace(name: str) -> list[IndexKey]:
        prefix = get_days_prefix(name)
        days = [day for day in await store.list_prefixes(prefix) if first[:8] <= day <= last[:8]]
        listing = await map_concurrently(
            lambda day: store.list_keys(f"{prefix}/{day}"), days, concurrency=4
        )
        index_keys = _parse_index_keys(chain.from_iterable(listing))
        return [key for key in index_keys if first <= key.timestamp <= last]

    # Skip prefixes that are not namespaces, such as a volume's unreadable lost+found directory.
    prefixes = [namespace] if namespace else await store.list_prefixes()
    names = [name for name in prefixes if namespace or encode_segment(name) == name]
    return list(chain.from_iterable(await map_concurrently(list_namespace, names, concurrency=16)))


def _parse_index_keys(keys: Iterable[str]) -> list[IndexKey]:
    return [index_key for key in keys if (index_key := IndexKey.parse(key))]


def _get_age_sort_key(record: PodRecord) -> tuple[str, str, str]:
    return record.created_at or record.ended_at, record.ended_at, record.stored_at
