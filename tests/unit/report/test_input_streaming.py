"""Streaming of saved input: bounded memory, chunk boundaries, and limits on endless input."""

import io
import itertools
import json
import random
import tracemalloc

import pytest

from podgc.demo.objects import make_node
from podgc.errors import InputError
from podgc.model import SelectorKeys
from podgc.report.input import json_reader, stream
from podgc.report.input.snapshot import Snapshot
from tests.support.planning import encode_list, make_pod

POD = json.dumps(make_pod("p")).encode()
LOG = b"==== %b logs for container c of pod a/b ====\n"


class Pipe(io.RawIOBase):
    def __init__(self, chunks):
        self._chunks, self._rest = iter(chunks), memoryview(b"")

    def readable(self):
        return True

    def readinto(self, buffer):
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        chunk, self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]
        buffer[: len(chunk)] = chunk
        return len(chunk)


def read_snapshot(chunks):
    snapshot = Snapshot(None, SelectorKeys())
    snapshot.read_file(io.BufferedReader(Pipe(chunks)), "pipe")
    return snapshot


def repeat_forever(start, repeated):
    return itertools.chain([start + repeated], itertools.repeat(repeated * 1000))


def set_chunk_size(monkeypatch, size):
    for module in (stream, json_reader):
        monkeypatch.setattr(module, "CHUNK_BYTES", size)


def test_result_is_independent_of_chunk_size(monkeypatch):
    rng = random.Random(6)
    items = [make_pod(f"p{i}", annotations={"a": '"},{"\\é' * rng.randrange(9)}) for i in range(30)]
    for item in rng.sample(items, 10):
        item["z"] = [make_pod("nested"), make_pod("nested"), 12345.5e10, True]
    items.insert(15, make_node("node-1"))
    document = {"count": 1234567, "items": items, "kind": "List", "metadata": {"continue": "x"}}
    expected = read_snapshot([encode_list(*items)])
    assert len(expected.pods) == 30
    for _ in range(60):
        set_chunk_size(monkeypatch, rng.choice([rng.randrange(2, 50), rng.randrange(50, 20_000)]))
        actual = read_snapshot([json.dumps(document, indent=rng.choice([None, 0, 2])).encode()])
        assert (actual.pods, actual.nodes, actual.is_partial) == (
            expected.pods,
            expected.nodes,
            True,
        )


@pytest.mark.parametrize("chunk_size", [64, stream.CHUNK_BYTES])
def test_json_truncated_at_any_byte_is_rejected(monkeypatch, chunk_size):
    set_chunk_size(monkeypatch, chunk_size)
    data = encode_list(make_node("a"), make_node("b"), make_node("c"))
    for size in range(1, len(data)):
        with pytest.raises(InputError, match="is truncated"):
            read_snapshot([data[:size]])


@pytest.mark.parametrize("chunk_size", [64, stream.CHUNK_BYTES])
@pytest.mark.parametrize("text", [b"[%b,]", b"[%b {}]", b'{"items": [%b] "kind": "List"}'])
def test_malformed_json_around_items_is_rejected(monkeypatch, chunk_size, text):
    set_chunk_size(monkeypatch, chunk_size)
    with pytest.raises(InputError, match="malformed"):
        read_snapshot([text % POD])


@pytest.mark.parametrize(
    ("start", "item", "end"),
    [
        (b'{"items": [', POD + b" " * 50_000 + b",", POD + b'], "kind": "List"}'),
        (b"items:\n", b"- " + POD + b" " * 10_000 + b"\n", b"kind: List\n"),
        (POD + b"\n" + LOG % b"START", b"x" * 50_000, LOG % b"END"),
    ],
    ids=["json", "yaml", "log"],
)
def test_memory_does_not_grow_with_the_input(start, item, end):
    tracemalloc.start()
    try:
        snapshot = read_snapshot([start, *[item] * (12_000_000 // len(item)), end])
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert len(snapshot.pods) == 1


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        (b"", b"y\n"),
        (b"", b"\n"),
        (b"", b"# comment\n"),
        (b'{"a": "', b"x"),
        (b'{"items": [{"a": [', b"1,"),
        (b'{"items": [', b" "),
        (b'{"items": [], ', b'"a": 1, '),
        (b"items:\n- a: |\n", b"    text\n"),
    ],
)
def test_endless_object_exceeds_size_limit(start, repeated):
    with pytest.raises(InputError, match="larger than the limit of 16 MiB"):
        read_snapshot(repeat_forever(start, repeated * 20))


def test_object_just_under_size_limit_is_read():
    item = make_pod("p", annotations={"a": "x" * (stream.MAX_OBJECT_BYTES - 2000)})
    assert len(read_snapshot([encode_list(item)]).pods) == 1


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        (b"", POD + b"\n"),
        (b"", b"[]"),
        (b"", b"---\n"),
        (b"", b"$ \n"),
        (b"", b"kind: Secret\n"),
        (b"", LOG % b"START" + LOG % b"END"),
        (b'{"items": [', b"{},"),
        (b"items:\n", b"- kind: Secret\n"),
    ],
)
def test_pipe_with_repeated_objects_is_rejected(monkeypatch, start, repeated):
    monkeypatch.setattr(stream, "MAX_REPEATED_OBJECTS", 100)
    with pytest.raises(InputError, match="100 objects in a row"):
        read_snapshot(repeat_forever(start, repeated))


@pytest.mark.parametrize(
    ("module", "limit", "start", "repeated", "message"),
    [
        (stream, "MAX_REPEATED_BYTES", b"", POD + b"\n", "of JSON or"),
        (stream, "MAX_FILE_BYTES", LOG % b"START", b"log\n", "is larger than the limit"),
        (
            json_reader,
            "_MAX_PENDING_BYTES",
            b'{"items": [',
            b'{"a": "%b"},' % (b"x" * 999),
            "before",
        ),
    ],
    ids=["repeats", "log", "items without a kind"],
)
def test_endless_input_exceeds_byte_limit(monkeypatch, module, limit, start, repeated, message):
    monkeypatch.setattr(module, limit, 2**21)
    with pytest.raises(InputError, match=message):
        read_snapshot(repeat_forever(start, repeated))


def test_pipe_limits_exempt_regular_files_and_distinct_objects(monkeypatch, tmp_path):
    monkeypatch.setattr(stream, "MAX_REPEATED_OBJECTS", 5)
    monkeypatch.setattr(stream, "MAX_PIPED_OBJECTS", 50)
    items = [item for i in range(60) for item in [make_pod(f"p{i}")] * 3]
    assert len(read_snapshot([encode_list(*items[:120])]).pods) == 40
    with pytest.raises(InputError, match="the limit for a pipe is 50 objects"):
        read_snapshot([encode_list(*items)])
    (tmp_path / "file").write_bytes(encode_list(*items, *items))
    snapshot = Snapshot(None, SelectorKeys())
    snapshot.read_paths([str(tmp_path / "file")])
    assert len(snapshot.pods) == 60


def test_offsets_are_read_from_msgspec_error_text():
    """JsonReader depends on this undocumented text. Check it before raising msgspec's bound."""
    assert len(read_snapshot([POD + json.dumps(make_pod("q")).encode()]).pods) == 2
    with pytest.raises(InputError, match=rf"invalid character \(byte {len(POD) + 6}\)"):
        read_snapshot([POD + b'{"a": ?}'])
