"""Writes a pod's index entries, logs and record, in that order.

The record is written last, so every log file that a record lists is guaranteed to exist.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress

from podgc.archive.format import (
    DELETION_FILE,
    INTERIM_FILE,
    RECORD_FILE,
    DeletionRecord,
    Document,
    IndexEntry,
    IndexKey,
    PodKey,
    PodRecord,
    StoredLog,
    UnreadableObjectError,
    decode_document,
    encode_document,
    format_key_time,
)
from podgc.archive.log_capture import LogRingBuffer
from podgc.archive.store import Store
from podgc.util.asyncio import gather_or_cancel

# Each multipart upload buffers two parts of 5 MB in memory.
_MAX_CONCURRENT_LARGE_UPLOADS = 3


class ArchiveWriter:
    def __init__(self, store: Store, on_written: Callable[[], None] | None = None) -> None:
        self.store, self._on_written = store, on_written
        self._large_uploads = asyncio.Semaphore(_MAX_CONCURRENT_LARGE_UPLOADS)

    async def has_file(self, pod_key: PodKey, file: str = RECORD_FILE) -> bool:
        return await self.store.has_object(pod_key.get_file_key(file))

    async def read_interim_logs(self, pod_key: PodKey) -> list[StoredLog]:
        """Return the logs that an earlier attempt stored with the pod's interim record."""
        record = await self._read_document(pod_key.get_file_key(INTERIM_FILE), PodRecord)
        return [log for log in record.logs if log.file] if record else []

    async def put_record(
        self,
        record: PodRecord,
        buffers: Mapping[str, LogRingBuffer],
        job: str | None,
        *,
        is_final: bool,
    ) -> bool:
        """Store `record` and `buffers`, which are keyed by log file name.

        Returns False if `is_final` is set and another writer has already stored a final record.
        """
        pod_key = PodKey.from_names(record.namespace, record.name, record.uid)
        index_key, store = IndexKey(format_key_time(record.ended_at), pod_key), self.store
        logs = [log.file for log in record.logs if log.file]
        # A failed attempt may have uploaded a log that this attempt could not read. Keep its name
        # in the index entry, so that `archive.keep` removes it.
        has_missing_logs = len(logs) < len(record.logs) or not logs
        if has_missing_logs and (
            previous_entry := await self._read_document(index_key.day_key, IndexEntry)
        ):
            logs = list(dict.fromkeys(logs + previous_entry.logs))
        await store.put(index_key.day_key, encode_document(IndexEntry(logs=logs, job=job)))
        await gather_or_cancel(
            *(
                self._put_log(pod_key.get_file_key(name), buffer)
                for name, buffer in buffers.items()
            ),
            *([store.put(index_key.get_job_key(job), b"")] if job else []),
        )
        # Never overwrite a final record: a later writer may have found the pod deleted, and have no
        # logs.
        key = pod_key.get_file_key(RECORD_FILE if is_final else INTERIM_FILE)
        return await self._write_document(key, record, may_replace=not is_final)

    async def put_deletion_record(self, pod_key: PodKey, deletion_record: DeletionRecord) -> None:
        """Store the deletion record. Only a record of podgc's own delete overwrites another."""
        await self._write_document(
            pod_key.get_file_key(DELETION_FILE),
            deletion_record,
            may_replace=deletion_record.by == "podgc",
        )

    async def _write_document(self, key: str, document: Document, *, may_replace: bool) -> bool:
        data, is_written = encode_document(document), True
        if may_replace:
            await self.store.put(key, data)
        else:
            is_written = await self.store.create(key, data)
        if self._on_written:
            self._on_written()
        return is_written

    async def _read_document[D: Document](self, key: str, kind: type[D]) -> D | None:
        data = await self.store.get(key)
        with suppress(UnreadableObjectError):
            return decode_document(data, kind, key) if data else None
        return None

    async def _put_log(self, key: str, buffer: LogRingBuffer) -> None:
        async with nullcontext() if buffer.is_small else self._large_uploads:
            await self.store.put(key, buffer.compress())
