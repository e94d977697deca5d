"""Self-tests of the fault injection tools: the proxy, the webhook and the lagging API server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from tests.support import proxy as faults
from tests.support.control_plane import Admin, AdminError
from tests.support.lagging_apiserver import LaggingServer
from tests.support.webhook import Webhook, allow, deny, hang

PROTOBUF_MEDIA_TYPE = "application/vnd.kubernetes.protobuf"
WATCH_QUERY = "watch=true&resourceVersion=0"


def get_pods(harness, query="", accept=f"{PROTOBUF_MEDIA_TYPE},application/json"):
    plane = harness.cluster.plane
    pool = urllib3.PoolManager(ca_certs=str(plane.ca_file), retries=False, timeout=60)
    headers = {"Authorization": f"Bearer {plane.tokens['podgc']}", "Accept": accept}
    url = f"{harness.proxy.url}/api/v1/pods?{query}"
    return pool.request("GET", url, headers=headers, preload_content=False)


def test_sandbox_runs_requested_etcd_version(cluster, request):
    versions = urllib3.request("GET", f"{cluster.plane.etcd.url}/version").json()

    assert versions["etcdserver"].startswith(request.config.getoption("--etcd"))


def test_proxy_relays_complete_protobuf_frames_after_rewrite(harness):
    harness.inject(faults.rewrite(b"ADDED", b"<a longer word>"))

    frames = get_pods(harness, WATCH_QUERY).read_chunked()

    for frame in (next(frames), next(frames)):
        assert int.from_bytes(frame[:4]) == len(frame) - 4
        assert b"<a longer word>" in frame


def test_proxy_rewrite_spans_chunks_of_protobuf_list(harness):
    harness.seed_objects(make_pod("large", annotations={"text": "x" * 200_000}))
    harness.inject(faults.rewrite(b"x" * 200_000, b"y" * 200_000))

    assert b"y" * 200_000 in get_pods(harness).read()


@pytest.mark.parametrize("query", ["", WATCH_QUERY])
def test_proxy_truncates_protobuf_body(harness, query):
    harness.inject(faults.truncate_mid_chunk(), is_protobuf=True)

    with pytest.raises(urllib3.exceptions.ProtocolError):
        get_pods(harness, query).read()


def test_proxy_forces_json_and_splits_body(harness):
    harness.inject(faults.force_json())
    harness.inject(faults.split_every(7))

    chunks = list(get_pods(harness).read_chunked())

    assert max(map(len, chunks)) == 7
    assert len(json.loads(b"".join(chunks))["items"]) == 3


def test_proxy_classifies_list_requests(harness):
    for query in ("limit=1", "resourceVersion=0", "resourceVersion=1"):
        get_pods(harness, query).read()

    classifications = [
        (exchange.is_consistent_list, exchange.is_watch_cache_list, exchange.limit)
        for exchange in harness.proxy.get_requests()
    ]
    assert classifications == [(True, False, 1), (False, True, None), (False, False, None)]


def test_lagging_server_serves_stale_lists_until_released(harness):
    def is_listed(name):
        return name in get_pods(harness, "resourceVersion=0").read()

    with LaggingServer(harness.cluster.plane) as lagging_server:
        with lagging_server.stalled():
            harness.seed_objects(make_pod("new-pod"))
            wait_until(lambda: is_listed(b"new-pod"))
            harness.inject(faults.route_to(lagging_server), is_watch_cache_list=True)

            assert is_listed(b"running")
            assert not is_listed(b"new-pod")
        wait_until(lambda: is_listed(b"new-pod"))


def test_webhook_denies_hangs_and_delays_only_in_its_namespaces_while_registered(cluster):
    plane = cluster.plane
    client = Admin(plane.url, plane.ca_file, plane.tokens["podgc"])
    guarded = [make_pod(name, namespace="guarded") for name in "abc"]
    cluster.seed_objects(*guarded, make_pod("elsewhere"))

    with Webhook(plane, deny(409, "not today"), "guarded", timeout=1) as webhook:
        with pytest.raises(AdminError, match=r"409: .*not today"):
            client.delete(guarded[0])
        client.delete(make_pod("elsewhere"))
        cluster.admin.delete(guarded[2])
        webhook.verdict = hang()
        with pytest.raises(AdminError, match=r"500: .*failed calling webhook"):
            client.delete(guarded[0])
    with ThreadPoolExecutor() as pool, Webhook(plane, allow(delay=25)) as webhook:
        delayed = pool.submit(client.delete, guarded[0])
        wait_until(lambda: webhook.calls)
        assert cluster.list_pod_names() == {"a", "b"}
    delayed.result()
    client.delete(guarded[1])

    assert cluster.list_pod_names() == set()
