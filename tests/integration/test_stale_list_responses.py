"""Lists with `resourceVersion=0` that a load balancer routes to a lagging API server."""

import pytest

from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from podgc.kube import lister_watcher as source_module
from podgc.kube.errors import ApiError
from podgc.kube.protobuf import MEDIA_TYPE
from podgc.kube.transport import JSON
from tests.support import proxy as faults
from tests.support.fault_harness import POLICY
from tests.support.lister_watcher import RecordingStore, get_response_body, open_lister_watcher

# More than the first page, which podgc always reads consistently. Pods named z-* sort last.
FILLER_POD_NAMES = [f"filler-{i:03}" for i in range(510)]


@pytest.fixture
def seed_and_stall(harness, lagging_server):
    """A function that seeds the filler pods and its arguments, then stalls the lagging server.

    It returns the fault that routes watch cache lists of pods to that server.
    """

    def is_synced():
        cached = lagging_server.admin.list_metadata("/api/v1/pods?resourceVersion=0")
        return get_resource_versions(cached) == get_resource_versions(
            harness.admin.list_metadata("/api/v1/pods")
        )

    def seed_pods_and_stall(*pods):
        harness.seed_objects(*(make_pod(name, "Running") for name in FILLER_POD_NAMES), *pods)
        wait_until(is_synced)
        lagging_server.stall()
        return harness.inject(
            faults.route_to(lagging_server), is_watch_cache_list=True, resource="pods"
        )

    yield seed_pods_and_stall
    lagging_server.release()


def get_resource_versions(metadata):
    return {item["name"]: item["resourceVersion"] for item in metadata}


@pytest.mark.parametrize("command", ["report", "sweep", "run"])
def test_stale_watch_cache_list_is_not_used_to_report_or_delete(harness, seed_and_stall, command):
    revived, ended = make_pod("z-revived"), make_pod("z-ended", "Running")
    stale_lists = seed_and_stall(revived, ended)
    # Swapping the statuses changes neither the pod count nor the first page.
    revived["status"], ended["status"] = ended["status"], revived["status"]
    harness.seed_objects(revived, ended)

    if command == "run":
        harness.start_controller()
        wait_until(lambda: "z-ended" not in harness.cluster.list_pod_names())
        harness.assert_deletes_a_new_pod()
        output = harness.podgc.log_file.read_text()
    else:
        flags = ("-A", *POLICY, "--yes" if command == "sweep" else "--output=json")
        result = harness.cluster.run_podgc(
            command, *flags, kubeconfig=harness.proxy.write_kubeconfig()
        )
        assert result.returncode == 0, result.stderr
        output = result.stdout + result.stderr

    assert stale_lists.hits[0].status == 200
    assert "z-ended" in output
    assert "z-revived" not in output
    deleted = {exchange.name for exchange in harness.proxy.get_requests(verb="delete")} - {"canary"}
    assert deleted == (set() if command == "report" else {"z-ended"})


@pytest.mark.parametrize("changed", ["z-new", "filler-250"], ids=["count", "sample"])
async def test_count_or_sample_detects_large_stale_list(
    harness, seed_and_stall, monkeypatch, changed
):
    monkeypatch.setattr(source_module, "_MAX_PAGED_OBJECT_COUNT", 0)
    stale_lists, received = seed_and_stall(), RecordingStore()
    harness.seed_objects(make_pod(changed))

    async with open_lister_watcher(harness.proxy.write_kubeconfig()) as source:
        await received.list(source)

    assert len(stale_lists.hits) == 1
    listed = [(item.metadata.name, item.metadata.resource_version) for item in received.items]
    assert listed == list(
        get_resource_versions(harness.admin.list_metadata("/api/v1/pods")).items()
    )


async def test_large_watch_cache_list_without_missed_pods_is_not_repeated(
    harness, seed_and_stall, monkeypatch
):
    monkeypatch.setattr(source_module, "_MAX_PAGED_OBJECT_COUNT", 0)
    seed_and_stall()
    harness.cluster.plane.etcd.put([("/podgc/not-a-pod", b"")])
    received = RecordingStore()

    async with open_lister_watcher(harness.proxy.write_kubeconfig()) as source:
        await received.list(source)

    assert set(received.names) == harness.cluster.list_pod_names()
    assert harness.proxy.get_requests(is_continuation=True) == []


@pytest.mark.parametrize("accept", [MEDIA_TYPE, JSON], ids=["protobuf", "json"])
async def test_watch_error_event_is_raised_after_preceding_events(harness, lagging_server, accept):
    # The lagging server started later, so it answers resourceVersion=1 with an ERROR event.
    expired = "/api/v1/pods?watch=true&resourceVersion=1&timeoutSeconds=5"
    error = get_response_body(harness.cluster.plane, expired, accept, lagging_server.url)
    version = harness.admin.request("GET", "/api/v1/pods")["metadata"]["resourceVersion"]
    harness.seed_objects(make_pod("a"), make_pod("b"))
    received = RecordingStore()

    def append_error(exchange, _):
        exchange.data += error

    if accept == JSON:
        harness.inject(faults.force_json())
    harness.inject(faults.Effect("data", append_error), times=1)
    async with open_lister_watcher(harness.proxy.write_kubeconfig()) as source:
        with pytest.raises(ApiError, match="too old resource version") as raised:
            await received.watch(source, version, 2)

    assert (raised.value.code, received.names) == (410, ["a"])
