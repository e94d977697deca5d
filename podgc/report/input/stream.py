"""A buffered input stream, and the limits that bound its memory use and reject endless input."""

import codecs
import json
import os
import re
import stat
import sys
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import BinaryIO
lazy import fcntl  # Windows lacks this module.

CHUNK_BYTES = 2**19
MAX_LINE_BYTES = 4096
# Three times a dump of 150,000 pods, the most that Kubernetes supports.
MAX_FILE_BYTES = 8 * 2**30
# Ten times etcd's default request limit, to allow for indentation.
MAX_OBJECT_BYTES = 16 * 2**20
MAX_PIPED_OBJECTS = 500_000
MAX_REPEATED_OBJECTS = 50_000
MAX_REPEATED_BYTES = 256 * 2**20
# YAML is slower to parse than JSON, so each byte counts this many times in MAX_REPEATED_BYTES.
YAML_BYTE_WEIGHT = 16


class EndlessInputError(ValueError):
    """A pipe exceeded one of its limits."""


def check_object_size(size: int) -> None:
    if size > MAX_OBJECT_BYTES:
        raise ValueError(f"has an object larger than the limit of {MAX_OBJECT_BYTES >> 20} MiB")


class Stream:
    """`data[position:]` is the buffered input that is not yet consumed, in UTF-8."""

    def __init__(self, file: BinaryIO) -> None:
        self.data, self.position = b"", 0
        self._bytes_read = 0
        self._is_pipe = True
        with suppress(OSError):
            self._is_pipe = not stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            if self._is_pipe and sys.platform == "linux":
                # With a larger pipe buffer, the writer does not block while a chunk is decoded.
                fcntl.fcntl(file, fcntl.F_SETPIPE_SZ, 2 * CHUNK_BYTES)
        self._object_hashes: set[int] = set()
        # Both are reset by each object that was not seen before.
        self._repeated_objects = self._repeated_bytes = 0
        start = file.read(4)
        chunks = chain([start], iter(partial(file.read, CHUNK_BYTES), b""))
        encoding = json.detect_encoding(start)
        # UTF-8 is not decoded: that would be slow, and container logs may hold any bytes.
        is_utf8 = encoding.startswith("utf-8")
        self._chunks = chunks if is_utf8 else map(str.encode, codecs.iterdecode(chunks, encoding))

    @property
    def buffered_bytes(self) -> int:
        return len(self.data) - self.position

    @property
    def offset(self) -> int:
        return self._bytes_read - self.buffered_bytes

    def fill_buffer(self, size: int, *, is_log: bool = False) -> bool:
        """Buffer at least `size` bytes. Return False if the file ends first."""
        if (missing := size - self.buffered_bytes) <= 0:
            return True
        parts: list[bytes | memoryview] = [memoryview(self.data)[self.position :]]
        while missing > 0 and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            missing -= len(chunk)
            self._bytes_read += len(chunk)
            if self._bytes_read > MAX_FILE_BYTES:
                raise ValueError(f"is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
            if not is_log:
                self.count_bytes(len(chunk))
        if len(parts) > 1:
            self.data, self.position = b"".join(parts), 0
        return missing <= 0

    def peek(self, size: int = MAX_LINE_BYTES) -> bytes:
        self.fill_buffer(size)
        return self.data[self.position : self.position + size]

    def read(self, size: int) -> memoryview:
        """Consume `size` bytes, which must be buffered already."""
        self.position += size
        return memoryview(self.data)[self.position - size : self.position]

    def unread(self, text: bytes) -> None:
        self.data, self.position = text + self.data[self.position :], 0

    def find_pattern(self, pattern: re.Pattern[bytes]) -> int:
        """Return the number of bytes before the next match, or before the end of the file.
        `pattern` may look ahead by up to MAX_LINE_BYTES."""
        size = 0
        while True:
            is_at_end = not self.fill_buffer(size + 2 * MAX_LINE_BYTES)
            searchable = self.buffered_bytes - (0 if is_at_end else MAX_LINE_BYTES)
            match = pattern.search(self.data, self.position + size)
            size = min(match.start() - self.position, searchable) if match else searchable
            check_object_size(size)
            if is_at_end or size < searchable:
                return size

    def skip_log(self, end_marker: bytes) -> None:
        while (index := self.data.find(end_marker, self.position)) < 0:
            self.position = max(self.position, len(self.data) - len(end_marker))
            if not self.fill_buffer(self.buffered_bytes + 1, is_log=True):
                raise ValueError("is truncated in a container's log")
        self.position = index + len(end_marker)

    def count_object(self, identity: Hashable = None) -> None:
        """Apply the object limits of a pipe. A regular file always ends, so it has none."""
        if not self._is_pipe:
            return
        self._repeated_objects += 1
        if (key := hash(identity)) not in self._object_hashes:
            self._object_hashes.add(key)
            self._repeated_objects = self._repeated_bytes = 0
        if self._repeated_objects > MAX_REPEATED_OBJECTS:
            raise EndlessInputError(f"{MAX_REPEATED_OBJECTS:,} objects in a row are duplicates")
        if len(self._object_hashes) > MAX_PIPED_OBJECTS:
            raise EndlessInputError(f"the limit for a pipe is {MAX_PIPED_OBJECTS:,} objects")

    def count_bytes(self, size: int) -> None:
        self._repeated_bytes += size
        if self._is_pipe and self._repeated_bytes > MAX_REPEATED_BYTES:
            limit = MAX_REPEATED_BYTES >> 20
            raise EndlessInputError(
                f"no new object in {limit} MiB of JSON or {limit // YAML_BYTE_WEIGHT} MiB of YAML"
            )
