"""Decoding of fragmented, truncated and corrupted API server responses, in protobuf and JSON."""

import random

import pytest

from podgc.demo.objects import make_container, make_pod
from podgc.kube import framing, protobuf, types
from podgc.kube.errors import ApiError
from podgc.pods.convert import convert_node, convert_pod
from tests.support import proxy as faults
from tests.support.lister_watcher import RecordingStore, get_response_body, open_lister_watcher
from tests.support.random_objects import SELECTOR_KEYS, RandomObjectFactory, encode_varint

# Field number 1000 in each wire type: varint, 64-bit, length-delimited and 32-bit.
UNKNOWN_FIELDS = b"".join(
    encode_varint(1000 << 3 | kind) + value
    for kind, value in {0: b"\x96\x01", 1: bytes(8), 2: b"\x02\xff\xff", 5: bytes(4)}.items()
)


@pytest.fixture(params=["protobuf", "json"])
def proxy(request, cluster):
    with faults.Proxy(cluster.plane) as running_proxy:
        if request.param == "json":
            running_proxy.inject(faults.force_json())
        yield running_proxy
        completed = [
            exchange for exchange in running_proxy.get_requests() if exchange.reply_headers
        ]
        assert {exchange.is_protobuf for exchange in completed} == {request.param == "protobuf"}


@pytest.fixture
async def lister_watcher(proxy):
    async with open_lister_watcher(proxy.write_kubeconfig()) as opened:
        yield opened


@pytest.fixture
def initial_resource_version(cluster):
    """A resourceVersion from before the test creates its pods."""
    return cluster.admin.request("GET", "/api/v1/pods")["metadata"]["resourceVersion"]


@pytest.fixture(scope="module")
def recorded_bodies(shared_plane):
    """Real list and watch response bodies, keyed by the splitter class that parses each."""
    plane, path = shared_plane, "/api/v1/namespaces/recorded/pods"
    version = plane.admin.request("GET", path)["metadata"]["resourceVersion"]
    pods = [RandomObjectFactory(seed).make_pod(f"p{seed}") for seed in range(3)]
    for item in pods:
        item["metadata"]["namespace"] = "recorded"
    plane.seed_objects(*pods)
    watch = f"{path}?watch=true&timeoutSeconds=1&resourceVersion={version}"
    return {
        framing.ListSplitter: get_response_body(plane, path),
        framing.FrameSplitter: get_response_body(plane, watch),
        framing.LineSplitter: get_response_body(plane, watch, "application/json"),
    }


def split_chunks(splitter_type, *chunks):
    splitter = splitter_type()
    messages = [message for chunk in chunks for message in splitter.feed(chunk)]
    splitter.close()
    return messages


def extract_list_items(body):
    return [
        data
        for number, data in split_chunks(framing.ListSplitter, body)
        if number == framing.LIST_ITEM
    ]


@pytest.mark.parametrize(
    "splitter", [framing.ListSplitter, framing.FrameSplitter, framing.LineSplitter]
)
def test_body_split_at_any_offset_yields_same_messages(recorded_bodies, splitter):
    body = recorded_bodies[splitter]
    all_messages = split_chunks(splitter, body)

    assert len(all_messages) >= 3
    assert split_chunks(splitter, *(bytes([byte]) for byte in body)) == all_messages
    for offset in range(len(body)):
        assert split_chunks(splitter, body[:offset], body[offset:]) == all_messages


@pytest.mark.parametrize(
    "splitter", [framing.ListSplitter, framing.FrameSplitter, framing.LineSplitter]
)
def test_body_truncated_at_any_offset_is_rejected_or_yields_only_complete_messages(
    recorded_bodies, splitter
):
    body, accepted = recorded_bodies[splitter], []
    all_messages = split_chunks(splitter, body)

    for offset in range(len(body)):
        try:
            accepted.append(split_chunks(splitter, body[:offset]))
        except ValueError:
            continue

    if splitter is framing.ListSplitter:
        # The envelope ends with two empty fields, so truncating before either is harmless.
        assert accepted == [all_messages, all_messages]
    else:
        assert accepted == [all_messages[:count] for count in range(len(all_messages))]


def test_unknown_protobuf_fields_of_every_wire_type_are_skipped(recorded_bodies):
    decode = protobuf.get_decoder(types.Pod)
    # Protobuf merges repeated occurrences of a message field, so these bytes add unknown fields to
    # the pod's metadata (1), spec (2) and status (3).
    nested_unknown_fields = b"".join(
        bytes([number << 3 | 2, len(UNKNOWN_FIELDS)]) + UNKNOWN_FIELDS for number in (1, 2, 3)
    )
    items, frames = (
        extract_list_items(recorded_bodies[framing.ListSplitter]),
        recorded_bodies[framing.FrameSplitter],
    )

    for item, frame in zip(items, split_chunks(framing.FrameSplitter, frames), strict=True):
        assert convert_pod(decode(UNKNOWN_FIELDS + item + nested_unknown_fields)) == convert_pod(
            decode(item)
        )
        assert protobuf.decode_event(UNKNOWN_FIELDS + frame) == protobuf.decode_event(frame)


def corrupt_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        offset = rng.randrange(len(data) + 1)
        patch = rng.choice([b"", b"\x80", b"\xff" * 11, rng.randbytes(1), rng.randbytes(4)])
        data[offset : offset + rng.choice([len(patch), len(patch), 0, 50])] = patch
    return bytes(data)


def test_corrupted_bodies_raise_only_value_error(recorded_bodies):
    rng, outcomes = random.Random(1), set()
    items = extract_list_items(recorded_bodies[framing.ListSplitter])

    def split_corrupted_body(splitter):
        body, size = corrupt_bytes(recorded_bodies[splitter], rng), rng.randint(50, 5000)
        return split_chunks(
            splitter, *(body[offset : offset + size] for offset in range(0, len(body), size))
        )

    def read_list():
        for number, data in split_corrupted_body(framing.ListSplitter):
            if number == framing.LIST_ITEM:
                convert_pod(protobuf.get_decoder(types.Pod)(data), SELECTOR_KEYS)

    def read_watch():
        for frame in split_corrupted_body(framing.FrameSplitter):
            convert_pod(
                protobuf.decode_object(protobuf.decode_event(frame)[1], types.Pod), SELECTOR_KEYS
            )

    def read_item():
        convert_pod(
            protobuf.get_decoder(types.Pod)(corrupt_bytes(rng.choice(items), rng)), SELECTOR_KEYS
        )

    def read_as_other_kinds():
        data = corrupt_bytes(rng.choice(items), rng)
        protobuf.get_decoder(types.ListMetadata)(data)
        convert_node(protobuf.get_decoder(types.Node)(data))
        protobuf.get_decoder(types.Status)(data)

    readers = [read_list, read_watch, read_item, read_as_other_kinds]
    for read in readers * 1500:
        try:
            read()
            outcomes.add((read, "read"))
        except ValueError:
            outcomes.add((read, "rejected"))

    assert {(read, outcome) for read in readers[:3] for outcome in ("read", "rejected")} <= outcomes


@pytest.mark.parametrize(
    ("splitter", "start", "limit"),
    [
        (framing.FrameSplitter, (framing.MAX_MESSAGE_BYTES + 1).to_bytes(4), 0),
        (
            framing.ListSplitter,
            b"k8s\0\x12" + encode_varint(2**40) + b"\x12" + encode_varint(2**39),
            0,
        ),
        (framing.LineSplitter, b"", framing.MAX_LINE_BYTES),
    ],
    ids=["frame", "item", "line"],
)
def test_oversized_object_is_rejected_before_it_is_buffered(splitter, start, limit):
    chunks = [start, *[bytes(2**20)] * (limit >> 20), b"x"]

    with pytest.raises(ValueError, match="larger than the limit"):
        split_chunks(splitter, *chunks)


async def test_pods_of_1_5_mb_are_decoded_from_list_and_watch(
    cluster, initial_resource_version, lister_watcher
):
    bulk = make_container("main", env=[{"name": "BULK", "value": "x" * 1_500_000}])
    cluster.seed_objects(*(make_pod(name, spec={"containers": [bulk]}) for name in "ab"))
    received = RecordingStore()

    await received.list(lister_watcher)
    await received.watch(lister_watcher, initial_resource_version, 4)

    assert received.names == ["a", "b", "a", "b"]
    assert {item.status.phase for item in received.items} == {"Succeeded"}


async def test_responses_in_three_byte_chunks_are_decoded(
    cluster, initial_resource_version, proxy, lister_watcher
):
    cluster.seed_objects(make_pod("a"))
    cluster.admin.delete(make_pod("a"))
    cluster.seed_objects(make_pod("b"))
    proxy.inject(faults.split_every(3))
    listed, watched = RecordingStore(), RecordingStore()

    await listed.list(lister_watcher)
    await watched.watch(lister_watcher, initial_resource_version, 4)

    assert (listed.names, watched.names, watched.dropped) == (["b"], ["a", "a", "b"], ["a"])


def truncate_with_clean_end():
    """Truncate the body but end the HTTP response cleanly, like a proxy whose upstream died."""

    def truncate(exchange, _):
        exchange.data = exchange.data[: len(exchange.data) // 2]
        exchange.reply.read = exchange.reply.read1 = exchange.reply.readline = lambda *_: b""
        exchange.status = None

    return faults.Effect("data", truncate)


@pytest.mark.parametrize("make_truncation", [faults.truncate_mid_chunk, truncate_with_clean_end])
async def test_truncated_list_or_watch_raises_api_error(
    cluster, initial_resource_version, proxy, lister_watcher, make_truncation
):
    cluster.seed_objects(make_pod("a"), make_pod("b"), make_pod("c"))
    proxy.inject(make_truncation())
    listed, watched = RecordingStore(), RecordingStore()

    with pytest.raises(ApiError):
        await listed.list(lister_watcher)
    with pytest.raises(ApiError):
        await watched.watch(lister_watcher, initial_resource_version, 3)

    # A list is decoded incrementally, so the first half of the body may yield the first pod.
    assert listed.names in ([], ["a"])
    assert watched.names == []


async def test_truncated_watch_cache_list_is_retried_with_pagination(cluster):
    names = [f"p{i:03}" for i in range(510)]
    cluster.seed_objects(*map(make_pod, names))
    received = RecordingStore()

    with faults.Proxy(cluster.plane) as proxy:
        fault = proxy.inject(faults.truncate_mid_chunk(), is_watch_cache_list=True)
        async with open_lister_watcher(proxy.write_kubeconfig()) as lister_watcher:
            await received.list(lister_watcher)

    assert fault.hits
    assert received.names == names


@pytest.mark.parametrize("bytes_per_write", [None, 1])
async def test_forbidden_response_is_decoded_as_status_at_any_chunk_size(proxy, bytes_per_write):
    proxy.inject(faults.split_every(bytes_per_write))

    async with open_lister_watcher(proxy.write_kubeconfig("guest")) as lister_watcher:
        with pytest.raises(ApiError, match=r'permission denied: .*"guest" cannot list') as raised:
            await RecordingStore().list(lister_watcher)

    assert (raised.value.code, raised.value.status.reason) == (403, "Forbidden")


def test_controller_works_behind_json_only_proxy(harness):
    harness.inject(faults.force_json())
    harness.seed_objects(make_pod("listed"))
    harness.start_controller()

    harness.seed_objects(make_pod("watched"), make_pod("orphan", "Running", node="gone"))

    harness.assert_remaining_pods()
    assert harness.proxy.get_requests(is_protobuf=True) == []
