"""An exception from podgc's own callback is a bug, and must not become an ApiError."""

import subprocess
import sys

import pytest

from podgc.demo.objects import make_pod
from podgc.kube import types
from podgc.kube.errors import ApiError
from podgc.pods.convert import convert_pod
from tests.support import proxy as faults
from tests.support.fault_harness import POLICY
from tests.support.lister_watcher import RecordingStore, open_lister_watcher
from tests.support.random_objects import encode_varint

ERROR_TYPES = [ValueError, RecursionError, OSError, ConnectionResetError, TimeoutError]
FAILING_PODGC = """
import sys
from podgc.cli.main import main
from {module} import {class_name} as Store

def raise_error(*_):
    raise ValueError("injected handler bug")

Store.put = raise_error
main(sys.argv[1:])
"""


class FailingSink(RecordingStore):
    def __init__(self, method_name, error):
        super().__init__()

        def raise_error(*_):
            raise error

        setattr(self, method_name, raise_error)


def get_resource_version(cluster):
    return cluster.admin.request("GET", "/api/v1/pods")["metadata"]["resourceVersion"]


def create_event(cluster):
    event = {
        "metadata": {"name": "example"},
        "involvedObject": {"kind": "Pod", "namespace": "default", "name": "a", "uid": "a"},
    }
    cluster.admin.request("POST", "/api/v1/namespaces/default/events", event)


@pytest.mark.parametrize("codec", ["protobuf", "json"])
@pytest.mark.parametrize("kind", [types.Pod, types.Event])
async def test_callback_error_propagates_from_list_and_watch(harness, codec, kind):
    version = get_resource_version(harness.cluster)
    harness.seed_objects(make_pod("a"))
    harness.admin.delete(make_pod("a"))
    create_event(harness.cluster)
    if codec == "json":
        harness.inject(faults.force_json())

    async with open_lister_watcher(harness.proxy.write_kubeconfig(), kind) as lister_watcher:
        for error_type in ERROR_TYPES:
            error = error_type("injected")
            with pytest.raises(error_type, match="injected"):
                await FailingSink("put", error).list(lister_watcher)
            for method_name in ("put", "get_key", "drop") if kind is types.Pod else ("put",):
                with pytest.raises(error_type, match="injected"):
                    await FailingSink(method_name, error).watch(lister_watcher, version, 100)

    assert len(harness.proxy.get_requests(verb="list")) == len(ERROR_TYPES)


@pytest.mark.parametrize(
    ("command", "module", "class_name"),
    [
        ("run", "podgc.cache.cluster_cache", "PodStore"),
        ("sweep", "podgc.cache.cluster_cache", "NamespaceStore"),
        ("run", "podgc.archive.events", "PodEvents"),
    ],
)
def test_handler_error_ends_process_with_traceback(harness, tmp_path, command, module, class_name):
    create_event(harness.cluster)
    script = FAILING_PODGC.format(module=module, class_name=class_name)
    (archive_directory := tmp_path / "archive").mkdir()
    flags = {
        "run": ["--listen=127.0.0.1:0", f"--archive={archive_directory}"],
        "sweep": ["-A", "--yes"],
    }[command]
    kubeconfig = f"--kubeconfig={harness.proxy.write_kubeconfig('admin')}"

    result = subprocess.run(
        [sys.executable, "-c", script, command, kubeconfig, *POLICY, *flags],
        capture_output=True,
        text=True,
        timeout=20,
        check=False,
    )

    output = result.stdout + result.stderr
    assert result.returncode == 1
    assert "Traceback" in output
    assert "ValueError: injected handler bug" in output
    assert "API server" not in output


async def test_malformed_timestamp_is_api_error_although_callback_decodes_it(harness):
    seconds = 1_700_000_000
    harness.seed_objects(make_pod("a", now=seconds, age=0))
    encoded = encode_varint(seconds) + b"\x10\x00"
    harness.inject(faults.rewrite(encoded, b"\xff" * len(encoded)))

    async with open_lister_watcher(harness.proxy.write_kubeconfig()) as lister_watcher:
        with pytest.raises(ApiError, match="the data ends inside a varint"):
            await lister_watcher.list_all(lambda item, _: convert_pod(item), lambda: None)


async def test_timeout_while_reading_body_is_api_error(harness, monkeypatch):
    monkeypatch.setattr("podgc.kube.lister_watcher._LIST_TIMEOUT_SECONDS", 0.3)
    harness.inject(faults.hold_data())

    async with open_lister_watcher(harness.proxy.write_kubeconfig()) as lister_watcher:
        with pytest.raises(ApiError, match="request timed out"):
            await RecordingStore().list(lister_watcher)
