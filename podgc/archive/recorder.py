"""Performs one attempt to archive a pod: reads the pod and its logs, and writes its record."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import msgspec
from msgspec import Raw
from msgspec.structs import asdict, replace

from podgc.archive.events import PodEvents
from podgc.archive.format import (
    INTERIM_FILE,
    PodKey,
    PodRecord,
    StoredEvent,
    StoredExit,
    StoredJob,
    StoredLog,
    get_log_file_name,
)
from podgc.archive.log_capture import POD_DELETED_MESSAGE, LogCapture, LogRingBuffer, read_pod
from podgc.archive.redaction import RedactedPod
from podgc.archive.writer import ArchiveWriter
from podgc.kube import types
from podgc.kube.client import Reader
from podgc.kube.errors import ApiError
from podgc.kube.transport import build_api_path
from podgc.model import Owner, Pod
from podgc.planning.resolved_policy import ResolvedPolicy
from podgc.pods.convert import convert_pod
from podgc.pods.metadata import get_cron_job_reference
from podgc.pods.termination import REDACTION_PLACEHOLDER, get_termination_message
from podgc.policy.schema import compile_patterns
from podgc.stuck.containers import get_main_container_name
from podgc.util.asyncio import get_loop_time
from podgc.util.time import NEVER, format_time

_MIN_READ_TIMEOUT_SECONDS = 3
_JOB_TIMEOUT_SECONDS = 5


def build_record(
    pod: Pod,
    redacted: RedactedPod | None,
    main_container: str | None,
    logs: list[StoredLog],
    events: list[StoredEvent],
    job: StoredJob | None,
    now: float,
) -> PodRecord:
    """Build the record of `pod`.

    `redacted` is None if the full Pod object is unavailable. Secrets cannot be identified in that
    case, so the messages of Warning Events are removed entirely.
    """

    def redact_event(event: StoredEvent) -> StoredEvent:
        if event.type == "Normal":
            return event
        return replace(
            event,
            message=redacted.redact_message(event.message) if redacted else REDACTION_PLACEHOLDER,
        )

    data = msgspec.json.encode(redacted and redacted.pod)
    item, termination = msgspec.json.decode(data, type=types.Pod | None), pod.termination
    finished_at = pod.adjust_clock_skew(now).finished_at
    message = item.status.message if item else termination.message if termination else None
    exits = termination.exits if termination else ()
    return PodRecord(
        namespace=pod.namespace,
        name=pod.name,
        uid=pod.uid,
        node=pod.node,
        owner=str(pod.owner) if pod.owner else None,
        labels=dict((item.metadata.labels if item else pod.metadata.labels) or {}),
        created_at=item.metadata.creation_timestamp if item else None,
        ended_at=format_time(min(finished_at, now) if termination else now),
        stored_at=format_time(now),
        phase=pod.phase,
        status=pod.status,
        outcome=termination.outcome if termination else None,
        finished_at=format_time(finished_at) if termination else None,
        reason=(termination.reason if termination else None) or None,
        message=message or None,
        disruption=pod.disruption_reason or None,
        exits=[StoredExit(**asdict(container_exit)) for container_exit in exits],
        termination_message=(item and get_termination_message(item.status)) or None,
        job=job,
        default_container=main_container,
        logs=logs,
        events=[redact_event(event) for event in events],
        pod=Raw(data),
    )


class RecordResult(Enum):
    # Nothing was written, because the archive has a final record or a more complete interim one.
    ALREADY_STORED = auto()
    COMPLETE = auto()
    # The final record was written, but a log or the Pod object is missing from it.
    INCOMPLETE = auto()
    # The pod has not terminated, so only an interim record was written.
    INTERIM = auto()
    # A log read failed and will be retried. An interim record has the other data.
    LOG_PENDING = auto()
    # The pod was just deleted, and the watch has not yet delivered its final state.
    POD_NOT_FOUND = auto()
    # `podgc/archive` was set to "false" during the attempt, so nothing was written.
    OPTED_OUT = auto()


@dataclass(slots=True, eq=False)
class PodArchiveState:
    """The state of one pod that is carried from one archive attempt to the next."""

    pod: Pod
    is_deleted: bool = False
    # The loop time at which the first attempt with a failed log read started.
    first_attempt_at: float = NEVER
    has_interim_record: bool = False


class Recorder:
    def __init__(
        self,
        reader: Reader,
        writer: ArchiveWriter,
        resolved_policy: ResolvedPolicy,
        events: PodEvents,
        is_opted_out: Callable[[Pod], bool],
    ) -> None:
        self._reader, self._writer, self._policy = reader, writer, resolved_policy.archive
        self._events, self._sidecar_pattern = events, resolved_policy.policy.sidecar_pattern
        self._stored_annotations = compile_patterns(self._policy.annotations)
        self._may_read_jobs, self._is_opted_out = True, is_opted_out

    async def record_pod(
        self,
        subject: PodArchiveState,
        capture: LogCapture,
        last_state: bytes | None,
        skip_reason: str | None,
    ) -> RecordResult:
        """Make one attempt to archive `subject.pod`.

        `last_state` is the JSON from the pod's DELETED watch event, if there was one. If
        `skip_reason` is set, no log is requested and the record gives that reason.
        """
        pod, is_gone = subject.pod, subject.is_deleted
        pod_key = PodKey.from_names(pod.namespace, pod.name, pod.uid)
        if await self._writer.has_file(pod_key):
            return RecordResult.ALREADY_STORED
        if is_gone and not last_state and await self._writer.has_file(pod_key, INTERIM_FILE):
            # Keep the interim record, which has more data than could be written now.
            return RecordResult.ALREADY_STORED
        data = last_state if is_gone else await read_pod(self._reader, pod, Raw)
        redacted = RedactedPod(bytes(data), self._stored_annotations) if data else None
        if not is_gone and not (redacted and redacted.pod["metadata"].get("uid") == pod.uid):
            return RecordResult.POD_NOT_FOUND
        main_container = None
        if data and redacted:
            # Use the unredacted JSON, because redaction removes the default-container annotation.
            item = msgspec.json.decode(data, type=types.Pod)
            pod, main_container = (
                convert_pod(item),
                get_main_container_name(item, self._sidecar_pattern),
            )
            capture.add_containers(redacted.pod)

        is_pending = await self._read_logs(subject, pod, capture, is_gone, skip_reason)
        if (
            is_pending
            and subject.has_interim_record
            and not any(log.has_data for log in capture.logs)
        ):
            return RecordResult.LOG_PENDING
        is_final = is_gone or (pod.termination is not None and not is_pending)
        now = self._reader.clock.now()
        logs, buffers = await self._select_logs(pod_key, capture, now)
        job = pod.owner if pod.owner and pod.owner.is_job else None
        stored_job = await self._read_job(job) if job else None
        if self._is_opted_out(subject.pod):
            return RecordResult.OPTED_OUT
        events, job_name = self._events.get_events(pod.uid), job.name if job else None
        record = build_record(pod, redacted, main_container, logs, events, stored_job, now)
        if not await self._writer.put_record(record, buffers, job_name, is_final=is_final):
            return RecordResult.ALREADY_STORED
        if not is_final:
            subject.has_interim_record = True
            return RecordResult.LOG_PENDING if is_pending else RecordResult.INTERIM
        failed_containers = {log.container for log in logs if log.problem}
        is_incomplete = not redacted or failed_containers & capture.started_containers
        return RecordResult.INCOMPLETE if is_incomplete else RecordResult.COMPLETE

    async def _read_logs(
        self,
        subject: PodArchiveState,
        pod: Pod,
        capture: LogCapture,
        is_gone: bool,
        skip_reason: str | None,
    ) -> bool:
        """Read the logs into `capture`. Return True if a failed read should be retried."""
        max_wait = self._policy.max_wait
        first_try_at = min(subject.first_attempt_at, get_loop_time())
        if is_gone:
            capture.skip(POD_DELETED_MESSAGE)
        elif not pod.node:
            capture.skip("the pod had no node")
        elif skip_reason:
            capture.skip(skip_reason, NEVER)
        else:
            timeout = max(first_try_at + max_wait - get_loop_time(), _MIN_READ_TIMEOUT_SECONDS)
            # Follow the logs of a terminating pod: the kubelet removes them when it has stopped.
            await capture.read(timeout, follow=bool(pod.deletion and not pod.termination))
        elapsed = get_loop_time() - first_try_at
        is_pending = any(
            log.problem and elapsed < min(log.retry_timeout, max_wait) for log in capture.logs
        )
        if any(log.problem and log.retry_timeout for log in capture.logs):
            subject.first_attempt_at = first_try_at
        return is_pending

    async def _select_logs(
        self, pod_key: PodKey, capture: LogCapture, now: float
    ) -> tuple[list[StoredLog], dict[str, LogRingBuffer]]:
        """Select each log from `capture`, unless it is incomplete and the interim copy is longer.

        Returns the log entries for the record, and the buffers to upload by file name.
        """
        is_complete = capture.logs and not any(log.problem for log in capture.logs)
        interim_logs = [] if is_complete else await self._writer.read_interim_logs(pod_key)
        selected, buffers = {(log.container, log.previous): log for log in interim_logs}, {}
        for log in capture.logs:
            key, buffer = (log.container, log.previous), log.buffer
            interim_log = selected.pop(key, None)
            interim_bytes = interim_log.size + interim_log.dropped_bytes if interim_log else 0
            if interim_log and log.problem and buffer.received_bytes <= interim_bytes:
                selected[key] = interim_log
                continue
            file = get_log_file_name(log.container, previous=log.previous) if log.has_data else None
            if file:
                buffers[file] = buffer
            selected[key] = StoredLog(
                container=log.container,
                previous=log.previous,
                file=file,
                read_at=format_time(now) if file else None,
                size=buffer.size,
                dropped_bytes=buffer.received_bytes - buffer.size,
                problem=log.problem,
            )
        return list(selected.values()), buffers

    async def _read_job(self, owner: Owner) -> StoredJob | None:
        """Read the Job settings that can explain a later deletion. Return None on any error."""
        if not self._may_read_jobs:
            return None
        path = build_api_path("jobs", owner.name, namespace=owner.namespace)
        try:
            job = await self._reader.read("get", path, types.Job, timeout=_JOB_TIMEOUT_SECONDS)
        except ApiError as error:
            self._may_read_jobs = error.code != 403
            return None
        if job.metadata.uid != owner.uid:
            return None
        parent = get_cron_job_reference(job)
        return StoredJob(
            ttl_seconds_after_finished=job.spec.ttl_seconds_after_finished,
            cron_job=parent.name if parent else None,
        )
