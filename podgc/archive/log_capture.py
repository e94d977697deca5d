"""Reads the logs of all of a pod's containers into bounded buffers."""

import asyncio
import gzip
import tempfile
import zlib
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from podgc.archive.store import StoreError
from podgc.kube import types
from podgc.kube.client import Reader
from podgc.kube.errors import ApiError, retry_transient
from podgc.kube.logs import ContainerRemovedError, open_log, raise_for_kubelet_error
from podgc.kube.transport import JSON
from podgc.model import Pod
from podgc.util.asyncio import (
    gather_or_cancel,
    get_loop_time,
    run_in_background,
    run_until_first_completes,
)
from podgc.util.time import NEVER

POD_DELETED_MESSAGE = "the pod was deleted before its log could be read"
# The kubelet rotates a log at 10 MiB by default, so a stream this long is treated as endless.
_MAX_STREAM_BYTES = 2**31
_METADATA_ONLY = f"{JSON};as=PartialObjectMetadata;g=meta.k8s.io;v=v1,{JSON}"
# A kubelet that has just restarted responds with 404 until it has synced its pods.
_NOT_FOUND_RETRY_SECONDS = 5
_STATUS_KEYS = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
_MAX_IN_MEMORY_BYTES = 2**17
_CHUNK_BYTES = 2**20
_GZIP_LEVEL = 3
_GZIP_WBITS = 31


class LogRingBuffer:
    """Retains the last `max_bytes` of a log stream, in a temporary file once they are large.

    The log API cannot do this: its `limitBytes` parameter returns the start of a log.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = int(max_bytes)
        self._file = tempfile.SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115 - closed by `close`
        # The total length of the stream, including the bytes that were overwritten.
        self.received_bytes = 0

    @property
    def size(self) -> int:
        return min(self.received_bytes, self._max_bytes)

    @property
    def is_small(self) -> bool:
        """Whether `size` is at most _MAX_IN_MEMORY_BYTES."""
        return self.size <= _MAX_IN_MEMORY_BYTES

    def add(self, data: bytes) -> None:
        remaining = memoryview(data)[-self._max_bytes :]
        self.received_bytes += len(data) - len(remaining)
        with _translate_disk_errors():
            while remaining:
                offset = self.received_bytes % self._max_bytes
                self._file.seek(offset)
                written = self._file.write(remaining[: self._max_bytes - offset])
                self.received_bytes += written
                remaining = remaining[written:]

    def clear(self) -> None:
        self.received_bytes = 0

    def read(self) -> bytes:
        return b"".join(self._iter_chunks())

    def compress(self) -> bytes | AsyncIterator[bytes]:
        if not self.is_small:
            return self._iter_compressed()
        return gzip.compress(self.read(), _GZIP_LEVEL, mtime=0)

    def close(self) -> None:
        # On a full disk the final flush fails, but the file is still closed.
        with suppress(OSError):
            self._file.close()

    async def _iter_compressed(self) -> AsyncIterator[bytes]:
        compressor = zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_WBITS)
        for chunk in self._iter_chunks():
            yield await asyncio.to_thread(compressor.compress, chunk)
        yield compressor.flush()

    def _iter_chunks(self) -> Iterator[bytes]:
        has_wrapped = self.received_bytes > self._max_bytes
        oldest_offset = self.received_bytes % self._max_bytes if has_wrapped else 0
        with _translate_disk_errors():
            for start, end in ((oldest_offset, self.size), (0, oldest_offset)):
                self._file.seek(start)
                for offset in range(start, end, _CHUNK_BYTES):
                    yield self._file.read(min(_CHUNK_BYTES, end - offset))


@contextmanager
def _translate_disk_errors() -> Iterator[None]:
    """Raise StoreError for a disk error, so that the pod is kept as during a store outage."""
    try:
        yield
    except OSError as error:
        raise StoreError(f"cannot buffer a log in a temporary file: {error.strerror}") from None


@dataclass(slots=True, eq=False)
class CapturedLog:
    container: str
    previous: bool
    buffer: LogRingBuffer
    # Why the log is missing or incomplete. None once it has been read to its end.
    problem: str | None = "the read timed out before it started"
    # For how many seconds after the first attempt a failed read is retried.
    retry_timeout: float = NEVER
    # Set when the log request has received its response headers, or has failed.
    response_received: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def has_data(self) -> bool:
        return not self.problem or self.buffer.received_bytes > 0

    def discard(self, problem: str, timeout: float = NEVER) -> None:
        self.problem, self.retry_timeout = problem, timeout
        self.buffer.clear()


class LogCapture:
    """One attempt to read a pod's logs.

    Call `add_containers`, then `read` or `skip`, then `close`.
    """

    def __init__(self, reader: Reader, pod: Pod, log_bytes: int) -> None:
        self._reader, self._pod, self._log_bytes = reader, pod, log_bytes
        self.logs: list[CapturedLog] = []
        # The names of the containers that have started at least once, and so can have a log.
        self.started_containers: set[str] = set()
        self.is_reading = False
        self.started_at = get_loop_time()
        self._interrupted = asyncio.Event()

    @property
    def is_awaiting_response(self) -> bool:
        return not all(log.response_received.is_set() for log in self.logs)

    def interrupt(self) -> None:
        """Make `read` return now, with the data received so far."""
        self._interrupted.set()

    def close(self) -> None:
        for log in self.logs:
            log.buffer.close()

    def add_containers(self, pod_json: dict[str, Any]) -> None:
        """Add a log for each container, and a previous log for each one that has restarted."""
        spec, status = pod_json.get("spec", {}), pod_json.get("status", {})
        statuses = [entry for key in _STATUS_KEYS for entry in status.get(key) or ()]
        restarted = {entry["name"] for entry in statuses if entry.get("restartCount")}
        started = {
            entry["name"] for entry in statuses if entry.get("state", {}).keys() - {"waiting"}
        }
        self.started_containers = restarted | started
        for key in ("initContainers", "containers", "ephemeralContainers"):
            for name in (container["name"] for container in spec.get(key) or ()):
                for previous in (False, True) if name in restarted else (False,):
                    self.logs.append(CapturedLog(name, previous, LogRingBuffer(self._log_bytes)))

    def skip(self, problem: str, timeout: float = 0) -> None:
        for log in self.logs:
            log.discard(problem, timeout)

    async def read(self, timeout: float, *, follow: bool) -> None:
        """Read all logs for at most `timeout` seconds. With `follow`, until the containers exit."""
        timer = asyncio.get_running_loop().call_later(timeout, self.interrupt)
        self.is_reading = True
        reads = (self._read_log(log, follow) for log in self.logs)
        try:
            async with run_in_background(*reads) as tasks:
                responses = (log.response_received.wait() for log in self.logs)
                await self._wait_unless_interrupted(gather_or_cancel(*responses))
                answered = [log for log in self.logs if log.response_received.is_set()]
                # Verify the UID before reading to the end: by then a terminating pod is deleted.
                uid_error = await self._verify_pod_uid() if answered else None
                if answered and not uid_error:
                    await self._wait_unless_interrupted(asyncio.wait(tasks))
                for task in tasks:
                    if task.done():
                        task.result()
        finally:
            self.is_reading = False
            timer.cancel()
        for log in self.logs:
            if log not in answered:
                log.discard(f"the kubelet on {self._pod.node} does not answer")
        if uid_error:
            self.skip(*uid_error)

    async def _wait_unless_interrupted(self, coroutine: Coroutine[Any, Any, object]) -> None:
        await run_until_first_completes(coroutine, self._interrupted.wait())

    async def _read_log(self, log: CapturedLog, follow: bool) -> None:
        follow = follow and not log.previous
        try:
            async with open_log(
                self._reader, self._pod, log.container, previous=log.previous, follow=follow
            ) as chunks:
                log.problem = "the log had not ended when podgc stopped reading"
                log.response_received.set()
                async for chunk in chunks:
                    log.buffer.add(chunk)
                    if log.buffer.received_bytes > _MAX_STREAM_BYTES:
                        log.retry_timeout = 0
                        return
            if log.buffer.is_small:
                raise_for_kubelet_error(log.buffer.read())
            log.problem = None
        except ContainerRemovedError:
            log.problem, log.retry_timeout = "the kubelet removed the container during the read", 0
        except ApiError as error:
            # Prefer the Status message, because `str(error)` includes the API server's address.
            log.problem = error.status.message if error.status is not None else str(error)
            log.retry_timeout = {400: 0, 404: _NOT_FOUND_RETRY_SECONDS}.get(error.code, NEVER)
            if error.code:
                log.buffer.clear()
        finally:
            log.response_received.set()

    async def _verify_pod_uid(self) -> tuple[str, float] | None:
        """Check that the logs belong to this pod, and not to a newer pod with the same name.

        Returns None if they do. Otherwise returns the error message, and the number of seconds for
        which to retry.
        """
        try:
            current_pod = await read_pod(self._reader, self._pod, types.AnyObject, _METADATA_ONLY)
        except ApiError as error:
            return f"could not verify the pod's UID: {error}", NEVER
        is_same_pod = current_pod and current_pod.metadata.uid == self._pod.uid
        return None if is_same_pod else (POD_DELETED_MESSAGE, 0)


@retry_transient
async def read_pod[T](
    reader: Reader, pod: Pod, response_type: type[T], accept: str = JSON
) -> T | None:
    """Get the pod by name. The result can be a different pod, so the caller must check its UID."""
    return await reader.find(
        "pods", pod.name, response_type, namespace=pod.namespace, accept=accept
    )
