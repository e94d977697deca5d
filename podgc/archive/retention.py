"""Removes records older than `archive.keep`, and counts them beforehand for the brake.

Only keys that belong to an index entry written by podgc are ever removed.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import batched
from typing import Protocol

from podgc.archive.format import (
    DELETION_FILE,
    INTERIM_FILE,
    RECORD_FILE,
    IndexEntry,
    IndexKey,
    PodKey,
    PodRecord,
    UnreadableObjectError,
    decode_document,
    format_key_time,
    is_log_file_name,
)
from podgc.archive.reader import list_day_index, read_record
from podgc.archive.store import Store, StoreError
from podgc.kube.clock import ServerClock
from podgc.planning.decisions import Decision
from podgc.planning.index import ClusterIndex
from podgc.util.asyncio import map_concurrently
from podgc.util.logging import log
from podgc.util.time import format_time

_REMOVE_CONCURRENCY = 4
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 1, 3600
# The count for the brake includes records that expire within this time. Otherwise a `keep` of a
# few minutes could pass the brake with a count of 0, and remove every record soon afterwards.
_LOOKAHEAD_SECONDS = 3600
_COUNT_BATCH_SIZE = 256
_COUNT_POLL_INTERVAL_SECONDS = 0.1
_COUNT_RETRY_SECONDS = 5


class RecordCountListener(Protocol):
    """The brake, which needs the number of expiring records before it allows new settings."""

    @property
    def needs_record_count(self) -> bool: ...
    def set_expired_records(self, record_count: int, /) -> None: ...
    def set_count_failed(self) -> None: ...


async def remove_expired_records(
    store: Store, namespace: str | None, before: float, may_remove: Callable[[str], bool]
) -> int:
    """Remove the records older than `before` for which `may_remove(pod_uid)`.

    Return their count.
    """
    cutoff = format_time(max(before, 0))

    async def remove_record(index_key: IndexKey) -> bool:
        try:
            return may_remove(index_key.pod_key.uid) and await _remove_pod_files(
                store, index_key, cutoff
            )
        except UnreadableObjectError:
            # The file may belong to another program or to a newer podgc, so it is not removed.
            return False

    index_keys = await list_day_index(store, namespace, "", format_key_time(cutoff))
    return sum(await map_concurrently(remove_record, index_keys, _REMOVE_CONCURRENCY))


def _is_expired(record: PodRecord, cutoff: str) -> bool:
    # `stored_at` counts too, so that the record of an old pod is not removed as soon as stored.
    return max(record.ended_at, record.stored_at) <= cutoff


async def _remove_pod_files(store: Store, index_key: IndexKey, cutoff: str) -> bool:
    """Remove the pod's files unless its record is unexpired. Return True if it had a record."""
    if not (data := await store.get(index_key.day_key)):
        return False
    entry, pod_key = decode_document(data, IndexEntry, index_key.day_key), index_key.pod_key
    record = await read_record(store, pod_key)
    if record and not _is_expired(record, cutoff):
        return False
    # Delete the record first, so that readers never see one with missing logs. Delete the index
    # entry last, so that the next pass finds any files left by a crash.
    logs = filter(is_log_file_name, entry.logs)
    for name in (INTERIM_FILE, RECORD_FILE, DELETION_FILE, *logs):
        await store.delete(pod_key.get_file_key(name))
    if entry.job:
        await store.delete(index_key.get_job_key(entry.job))
    await store.delete(index_key.day_key)
    return record is not None


async def expire_records(
    store: Store, cluster_index: ClusterIndex, clock: ServerClock, may_delete: Callable[[], bool]
) -> None:
    """Remove expired records periodically while `may_delete()` is True. Never returns."""
    keep = cluster_index.resolved_policy.archive.keep

    def may_remove(uid: str) -> bool:
        # Keep the record of an existing pod: the archiver remembers it as stored, and would allow
        # its deletion without writing it again.
        return may_delete() and not cluster_index.find_pod(uid)

    while True:
        while not may_delete():  # noqa: ASYNC110 - `may_delete` has no event to await
            await asyncio.sleep(_MIN_INTERVAL_SECONDS)
        try:
            removed_count = await remove_expired_records(
                store, cluster_index.scope.namespace, clock.now() - keep, may_remove
            )
        except StoreError as error:
            log.warning("old records not removed", error=str(error))
        else:
            if removed_count:
                log.info("old records removed", records=removed_count, limit=f"archive.keep={keep}")
        await asyncio.sleep(max(min(keep, _MAX_INTERVAL_SECONDS), _MIN_INTERVAL_SECONDS))


async def count_expiring_records(
    store: Store,
    cluster_index: ClusterIndex,
    clock: ServerClock,
    brake: RecordCountListener,
    get_plan: Callable[[], Iterable[Decision] | None],
) -> None:
    """Report the number of expiring records whenever `brake` needs it. Never returns.

    `get_plan` returns None on a standby replica, and until the first plan is complete.
    """
    while True:
        if not brake.needs_record_count or (plan := get_plan()) is None:
            await asyncio.sleep(_COUNT_POLL_INTERVAL_SECONDS)
            continue
        try:
            await _count_records(store, cluster_index, clock.now(), brake, plan)
        except StoreError as error:
            log.warning("old records not counted", error=str(error))
            brake.set_count_failed()
            await asyncio.sleep(_COUNT_RETRY_SECONDS)


async def _count_records(
    store: Store,
    cluster_index: ClusterIndex,
    now: float,
    brake: RecordCountListener,
    plan: Iterable[Decision],
) -> None:
    resolved_policy, horizon = cluster_index.resolved_policy, now + _LOOKAHEAD_SECONDS
    # The record of an existing pod expires only if the pod is deleted before `horizon`.
    to_delete = {decision.pod.uid: decision.pod for decision in plan} | {
        pod.uid: pod
        for pod in cluster_index.pods.values()
        if pod.termination
        and not cluster_index.get_retention_protection(pod)
        and cluster_index.build_entry(pod, pod.termination).expires_at <= horizon
    }
    expiring_uids: set[str] = set()
    if resolved_policy.archive.keep <= _LOOKAHEAD_SECONDS:
        # The records of these pods may not be stored yet, but will expire within the lookahead.
        expiring_uids = {uid for uid, pod in to_delete.items() if cluster_index.should_archive(pod)}

    cutoff = format_time(max(horizon - resolved_policy.archive.keep, 0))

    async def add_if_expired(pod_key: PodKey) -> None:
        with suppress(UnreadableObjectError):
            if (record := await read_record(store, pod_key)) and _is_expired(record, cutoff):
                expiring_uids.add(pod_key.uid)

    namespace = cluster_index.scope.namespace
    pod_keys = {
        key.pod_key
        for key in await list_day_index(store, namespace, "", format_key_time(cutoff))
        if key.pod_key.uid in to_delete or not cluster_index.find_pod(key.pod_key.uid)
    }
    for batch in batched(pod_keys, _COUNT_BATCH_SIZE, strict=False):
        await map_concurrently(add_if_expired, batch)
        # Counting a large archive takes minutes, so engage the brake once the limit is exceeded.
        if len(expiring_uids) > resolved_policy.policy.brake_limit:
            brake.set_expired_records(len(expiring_uids))
    brake.set_expired_records(len(expiring_uids))
