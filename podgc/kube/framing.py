"""Splits a streamed response into objects, buffering at most one incomplete object.

`feed` and `close` raise ValueError for a response that is malformed, too large or truncated.
"""

from podgc.kube.protobuf import MAGIC
from podgc.util.varint import TruncatedVarintError, read_varint

# etcd stores at most 1.5 MiB by default; JSON can make that several times longer.
MAX_MESSAGE_BYTES = 16 * 2**20
MAX_LINE_BYTES = 64 * 2**20
_LENGTH_BYTES = 4
# The wire type of every field of a list and of its envelope.
_LENGTH_DELIMITED_WIRE_TYPE = 2
_ENVELOPE_CONTENT_FIELD = 2
LIST_METADATA, LIST_ITEM = 1, 2


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"an object is larger than the limit of {limit >> 20} MiB")


class _Splitter:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def close(self) -> None:
        if self._buffer:
            raise ValueError("the response is truncated in the middle of an object")


class LineSplitter(_Splitter):
    """Splits a JSON watch. The line limit of aiohttp's reader is below the largest valid pod."""

    def feed(self, chunk: bytes) -> list[bytes]:
        self._buffer += chunk
        lines: list[bytearray] = []
        if b"\n" in chunk:
            *lines, self._buffer = self._buffer.split(b"\n")
        _check_size(len(self._buffer), MAX_LINE_BYTES)
        return list(map(bytes, lines))


class FrameSplitter(_Splitter):
    """Splits a protobuf watch, in which each event has a 4-byte length prefix."""

    def feed(self, chunk: bytes) -> list[bytes]:
        buffer, frames, start = self._buffer, [], 0
        buffer += chunk
        while (body_start := start + _LENGTH_BYTES) <= len(buffer):
            size = int.from_bytes(buffer[start:body_start])
            _check_size(size, MAX_MESSAGE_BYTES)
            if body_start + size > len(buffer):
                break
            start = body_start + size
            frames.append(bytes(buffer[body_start:start]))
        del buffer[:start]
        return frames


class ListSplitter(_Splitter):
    """Splits a protobuf list into (LIST_METADATA or LIST_ITEM, encoded message) pairs."""

    def __init__(self) -> None:
        super().__init__()
        self._has_read_magic = False
        # The unread size of the list. None until the envelope's content field begins.
        self._remaining_bytes: int | None = None

    def feed(self, chunk: bytes) -> list[tuple[int, bytes]]:
        buffer, fields, start = self._buffer, [], 0
        buffer += chunk
        if not self._has_read_magic:
            if not MAGIC.startswith(buffer[: len(MAGIC)]):
                raise ValueError("invalid protobuf list: the k8s magic prefix is missing")
            if len(buffer) < len(MAGIC):
                return []
            self._has_read_magic, start = True, len(MAGIC)
        while start < len(buffer):
            number, wire_type = divmod(buffer[start], 8)
            try:
                size, body_start = read_varint(buffer, start + 1)
            except TruncatedVarintError:
                break
            if wire_type != _LENGTH_DELIMITED_WIRE_TYPE or number >= 16:
                raise ValueError(
                    f"invalid protobuf list: unexpected field {number} of wire type {wire_type}"
                )
            if self._remaining_bytes is None and number == _ENVELOPE_CONTENT_FIELD:
                self._remaining_bytes, start = size, body_start
                continue
            _check_size(size, MAX_MESSAGE_BYTES)
            if (end := body_start + size) > len(buffer):
                break
            if self._remaining_bytes:
                self._remaining_bytes -= end - start
                if self._remaining_bytes < 0:
                    raise ValueError(
                        "invalid protobuf list: an item extends past the end of the list"
                    )
                fields.append((number, bytes(buffer[body_start:end])))
            start = end
        del buffer[:start]
        return fields

    def close(self) -> None:
        super().close()
        if self._remaining_bytes != 0:
            raise ValueError("the protobuf list is truncated")
