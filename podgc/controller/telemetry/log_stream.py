"""A non-blocking log writer, so that a full stdout pipe cannot block the event loop."""

import asyncio
import contextlib
import os
import select
import threading
import time
from collections import deque
from typing import Self, TextIO

from podgc.errors import PodgcError

# Deletes pause when this many lines are buffered, which limits the number of deletions that a
# SIGKILL could leave unlogged.
_BACKPRESSURE_LINE_COUNT = 100
# Further lines are dropped. With deletes paused, only rate-limited warnings are logged, so this
# limit takes days to reach.
_MAX_BUFFERED_LINES = 100_000
_CLOSE_TIMEOUT_SECONDS = 2
_THREAD_POLL_INTERVAL_SECONDS = 2
_RETRY_DELAY_SECONDS = 1


class LogStream:
    """Writes lines directly if that cannot block, and otherwise from a background thread.

    Use it as a context manager. On exit it waits briefly for the buffered lines to be written.
    """

    def __init__(self, target: TextIO) -> None:
        self._descriptor, self._encoding = target.fileno(), target.encoding
        # The lines for the background thread. Each is removed only after it has been written.
        self._lines: deque[bytes] = deque()
        self._has_lines, self._is_closing = threading.Event(), False
        self._thread = threading.Thread(target=self._drain_buffer, name="log", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing = True
        self._has_lines.set()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    @property
    def is_backed_up(self) -> bool:
        return len(self._lines) >= _BACKPRESSURE_LINE_COUNT or not self._thread.is_alive()

    async def raise_when_closed(self) -> None:
        """Raise PodgcError once the reader has closed the pipe. Never returns."""
        while self._thread.is_alive():  # noqa: ASYNC110 - a thread cannot be awaited
            await asyncio.sleep(_THREAD_POLL_INTERVAL_SECONDS)
        raise PodgcError("the log pipe was closed; exiting, because deletions cannot be logged")

    def write(self, line: str) -> None:
        data = line.encode(self._encoding, "backslashreplace")
        # A direct write is faster than waking the thread, and is not lost on a SIGKILL. Up to
        # PIPE_BUF bytes to a writable pipe cannot block.
        if not self._lines and len(data) <= select.PIPE_BUF and self._is_writable():
            with contextlib.suppress(OSError):
                data = data[os.write(self._descriptor, data) :]
        if data and len(self._lines) < _MAX_BUFFERED_LINES:
            self._lines.append(data)
            self._has_lines.set()

    def _is_writable(self) -> bool:
        return bool(select.select([], [self._descriptor], [], 0)[1])

    def _drain_buffer(self) -> None:
        while self._lines or not self._is_closing:
            self._has_lines.clear()
            if not self._lines and not self._is_closing:
                self._has_lines.wait()
            line_count = len(self._lines)
            try:
                self._write_blocking(b"".join(self._lines[index] for index in range(line_count)))
            except BrokenPipeError:
                return
            for _ in range(line_count):
                self._lines.popleft()

    def _write_blocking(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BrokenPipeError:
                raise
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                # For example, the disk is full. Retry, because space may be freed.
                time.sleep(_RETRY_DELAY_SECONDS)
