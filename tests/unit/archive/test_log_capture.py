"""The ring buffer that holds the end of a log."""

import gzip
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podgc.archive.log_capture import LogRingBuffer
from podgc.archive.store import StoreError
from podgc.util.text import get_last_lines


@given(st.lists(st.binary(max_size=30), max_size=8), st.integers(1, 40), st.integers(0, 4))
def test_ring_buffer_retains_last_bytes(chunks, max_bytes, line_count):
    buffer, stream = LogRingBuffer(max_bytes), b"".join(chunks)
    for chunk in chunks:
        buffer.add(chunk)
    assert (gzip.decompress(buffer.compress()), buffer.received_bytes) == (
        stream[-max_bytes:],
        len(stream),
    )
    text = bytes(b"\na"[byte % 2] for byte in stream)
    assert get_last_lines(text, line_count) == b"".join(
        text.splitlines(True)[::-1][:line_count][::-1]
    )


def test_full_disk_raises_store_error_and_buffer_still_closes(monkeypatch):
    full_disk = Path("/dev/full").open("w+b")  # noqa: SIM115 - closed by the buffer
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: full_disk)
    buffer = LogRingBuffer(2**20)

    with pytest.raises(StoreError, match="No space left"):
        for _ in range(1000):
            buffer.add(b"x" * 1000)
    with suppress(OSError):
        full_disk.write(b"still in the buffer")
    buffer.close()

    assert full_disk.closed
