"""podgc decodes a real API server's protobuf and JSON responses to equal values."""

import json
import typing
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import NoneType, UnionType

import msgspec
import pytest

from podgc.kube import framing, protobuf, types
from podgc.kube.transport import JSON
from podgc.pods.convert import convert_node, convert_pod
from podgc.util.time import parse_time
from tests.support import proxy as faults
from tests.support.control_plane import get_object_path, get_storage_key
from tests.support.lister_watcher import RecordingStore, get_response_body, open_lister_watcher
from tests.support.random_objects import (
    SELECTOR_KEYS,
    RandomObjectFactory,
    inject_protobuf_only_values,
)

FIELDS_SINCE_1_34 = {
    "Container.restart_policy_rules",
    "RestartRule.action",
    "RestartRule.exit_codes",
    "ExitCodes.operator",
    "ExitCodes.values",
    "PodSpec.resources",
}


@cache
def get_numbered_fields(struct):
    """Return (name, type, "DeclaringClass.name") for each field with a protobuf number."""
    return [
        (name, typing.get_args(hint)[0], f"{owner.__name__}.{name}")
        for name, hint in typing.get_type_hints(struct, include_extras=True).items()
        if typing.get_origin(hint) is typing.Annotated
        for owner in [next(c for c in struct.__mro__ if name in c.__annotations__)]
    ]


def normalize(value, kind, populated):
    """Return `value` in a codec-independent form. Add each non-empty field to `populated`."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind == types.Quantity:
        return types.format_quantity(value)
    if origin in (typing.Union, UnionType):
        return normalize(value, next(part for part in parts if part is not NoneType), populated)
    if origin is Sequence:
        return [normalize(item, parts[0], populated) for item in value or ()]
    if origin in (dict, Mapping):
        return {key: normalize(value[key], parts[1], populated) for key in value or ()}
    if kind is types.Time:
        return parse_time(value)
    if kind is msgspec.Raw:
        # Protobuf has the same JSON, in a message of one field.
        return b"".join(bytes(value).partition(b"{")[1:]).replace(b" ", b"")
    if not issubclass(kind, msgspec.Struct):
        return value or None
    if not get_numbered_fields(kind):
        return bool(value)
    fields = {}
    for name, field_kind, full_name in get_numbered_fields(kind) if value else ():
        is_inline = name == "volume_source" and isinstance(value, types.Volume)
        if field := normalize(value if is_inline else getattr(value, name), field_kind, populated):
            fields[name] = field
            populated.add(full_name)
    return fields


def get_declared_fields(*structs):
    return {full_name for struct in structs for _, _, full_name in get_numbered_fields(struct)}


def store_objects(plane, objects):
    """Store `objects`, then rewrite some with protobuf-only values. Return the write count."""
    plane.seed_objects(*objects)
    marked = [item for item in objects if "~~~~" in json.dumps(item)][:40]
    plane.etcd.put(
        (
            get_storage_key(item),
            inject_protobuf_only_values(get_response_body(plane, get_object_path(item)), index),
        )
        for index, item in enumerate(marked)
    )
    return len(objects) + len(marked)


async def list_and_watch(kubeconfig, kind, version, event_count):
    listed, watched = RecordingStore(), RecordingStore()
    async with open_lister_watcher(kubeconfig, kind) as source:
        await listed.list(source)
        await watched.watch(source, version, event_count)
    return listed.items + watched.items


@pytest.mark.parametrize("seed", [1, 2])
async def test_generated_objects_give_equal_records_from_protobuf_and_json(
    cluster, kubernetes_version, seed
):
    generator, populated = RandomObjectFactory(seed), set()
    kinds = {
        types.Pod: (
            [generator.make_pod(f"p{i}") for i in range(300)],
            lambda p: convert_pod(p, SELECTOR_KEYS, with_diagnostics=True),
        ),
        types.Node: ([generator.make_node(f"n{i}") for i in range(40)], convert_node),
        types.Event: ([generator.make_event(f"e{i}") for i in range(40)], lambda e: e.metadata.uid),
    }

    for kind, (objects, convert) in kinds.items():
        async with open_lister_watcher(cluster.kubeconfig, kind) as source:
            version = await RecordingStore().list(source)
        event_count = store_objects(cluster.plane, objects)
        from_protobuf = await list_and_watch(cluster.kubeconfig, kind, version, event_count)
        with faults.Proxy(cluster.plane) as proxy:
            proxy.inject(faults.force_json())
            from_json = await list_and_watch(proxy.write_kubeconfig(), kind, version, event_count)

        assert len(from_json) >= len(objects) + event_count
        assert any("\ufffd" in repr(item) for item in from_json)
        for binary, text in zip(from_protobuf, from_json, strict=True):
            assert (isinstance(binary, kind), isinstance(text, kind)) == (False, True)
            assert normalize(binary, kind, populated) == normalize(text, kind, set())
            assert convert(binary) == convert(text)

    structs = {
        s for s in vars(types).values() if isinstance(s, type) and issubclass(s, types.ApiObject)
    }
    object_fields = get_declared_fields(
        *structs - {types.Status, types.StatusDetails, types.ListMetadata}
    )
    # The tests of deletions and of Namespace annotations already cover these fields.
    object_fields -= {"AnyObject.metadata", "Namespace.metadata"}
    is_older = tuple(map(int, kubernetes_version.split("."))) < (1, 34)
    assert object_fields - populated <= (FIELDS_SINCE_1_34 if is_older else set())


def test_status_fields_are_equal_in_protobuf_and_json(cluster):
    # The second request fails after three seconds, with retryAfterSeconds set.
    paths = ["/api/v1/nodes/absent", f"/api/v1/pods?resourceVersion={2**40}"]
    requests = [(path, accept) for path in paths for accept in (protobuf.MEDIA_TYPE, JSON)]
    with ThreadPoolExecutor(len(requests)) as pool:
        bodies = list(
            pool.map(lambda request: get_response_body(cluster.plane, *request), requests)
        )

    populated = set()
    for binary, text in zip(bodies[::2], bodies[1::2], strict=True):
        status = normalize(protobuf.decode_object(binary, types.Status), types.Status, populated)
        assert status == normalize(
            msgspec.json.decode(text, type=types.Status), types.Status, set()
        )
    assert populated == get_declared_fields(types.Status, types.StatusDetails)


def test_list_metadata_fields_are_equal_in_protobuf_and_json(cluster):
    cluster.seed_objects(*(RandomObjectFactory(1).make_pod(name) for name in "abc"))
    version = cluster.admin.request("GET", "/api/v1/pods")["metadata"]["resourceVersion"]
    path, populated = f"/api/v1/pods?limit=1&resourceVersion={version}", set()

    fields = dict(framing.ListSplitter().feed(get_response_body(cluster.plane, path)))
    binary = protobuf.get_decoder(types.ListMetadata)(fields[framing.LIST_METADATA])
    text = msgspec.json.decode(
        get_response_body(cluster.plane, path, JSON), type=types.ListOf[types.Pod]
    )

    assert normalize(binary, types.ListMetadata, populated) == normalize(
        text.metadata, types.ListMetadata, set()
    )
    assert populated == get_declared_fields(types.ListMetadata)
