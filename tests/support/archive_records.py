"""Writes archive records without running a controller."""

import json
from pathlib import Path

from podgc.archive.format import StoredLog, get_log_file_name
from podgc.archive.log_capture import LogRingBuffer
from podgc.archive.recorder import build_record
from podgc.archive.redaction import RedactedPod
from podgc.archive.store import Store
from podgc.archive.writer import ArchiveWriter
from podgc.policy.schema import compile_patterns
from tests.support.planning import NOW, convert_object


async def write_record(archive, item, log=b"hello\n", *, at=NOW, is_final=True):
    """Store the pod `item` with one log, as if archived at time `at`."""
    Path(archive.address).mkdir(exist_ok=True)
    pod, buffer = convert_object(item), LogRingBuffer(2**20)
    buffer.add(log)
    file_name = get_log_file_name("main", previous=False)
    logs = [StoredLog(container="main", previous=False, file=file_name, size=len(log))]
    redacted = RedactedPod(json.dumps(item).encode(), compile_patterns(()))
    record = build_record(pod, redacted, "main", logs, [], None, at)
    job_name = pod.owner.name if pod.owner else None
    writer = ArchiveWriter(Store(archive.address))
    return await writer.put_record(record, {file_name: buffer}, job_name, is_final=is_final)
