"""Reads protobuf varints, for the code that parses protobuf without a message class."""

_MAX_VARINT_BYTES = 10


class TruncatedVarintError(ValueError):
    """The data ends inside a varint."""


class OverlongVarintError(ValueError):
    """A varint is longer than the 10 bytes that protobuf allows."""


def read_varint(data: bytes | bytearray, offset: int) -> tuple[int, int]:
    """Return the value of the varint at `offset`, and the offset of the next byte."""
    value = shift = 0
    for byte in data[offset : offset + _MAX_VARINT_BYTES]:
        offset += 1
        if byte < 0x80:
            return value | byte << shift, offset
        value |= (byte - 0x80) << shift
        shift += 7
    if shift < 7 * _MAX_VARINT_BYTES:
        raise TruncatedVarintError("invalid protobuf: the data ends inside a varint")
    raise OverlongVarintError(f"invalid protobuf: a varint exceeds {_MAX_VARINT_BYTES} bytes")
