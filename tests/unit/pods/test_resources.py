"""The effective resource requests of a pod."""

import pytest

from podgc.demo.objects import make_container, make_node
from tests.support.planning import DAY, NOW, build_report, get_entries, make_pod
from tests.support.stuck_pods import StuckPodFactory


def get_reserved(**spec):
    item = make_pod("p", "Running", grace=30, spec=spec)
    total = build_report("{}", item, make_node(ready=False)).reserved_requests
    return total.cores, total.memory_bytes, total.gpus


def test_requests_are_max_of_apps_and_init_peak_plus_overhead():
    apps = [
        make_container("a", {"cpu": "500m", "memory": "1Gi"}),
        make_container("b", {"cpu": "1", "amd.com/gpu": "2"}),
    ]
    sidecar = make_container("s", {"cpu": "250m", "memory": "1e6"}, restartPolicy="Always")
    large_init = make_container("i", {"cpu": "4", "memory": "1M"})
    assert get_reserved(containers=apps, initContainers=[sidecar]) == (1.75, 2**30 + 10**6, 2)
    assert get_reserved(containers=apps, initContainers=[sidecar, large_init])[0] == 4.25
    assert get_reserved(containers=apps, initContainers=[large_init, sidecar])[0] == 4
    assert get_reserved(containers=apps, overhead={"cpu": "100m"})[0] == 1.6


def test_pod_level_request_overrides_only_its_resource():
    apps = [make_container("a", {"cpu": "1", "memory": "1Ki"})]
    pod_level = {"requests": {"cpu": "3"}}
    assert get_reserved(containers=apps, resources=pod_level, overhead={"cpu": "1"}) == (4, 1024, 0)


def test_finished_pod_reserves_nothing():
    blocked_pod = make_pod("p", grace=0, finalizers=["a/b"], requests={"cpu": "1"})
    assert build_report("{}", blocked_pod).stuck
    assert build_report("{}", blocked_pod).reserved_requests.cores == 0


@pytest.mark.parametrize(("pending", "cores"), [(None, 4), ("Deferred", 4), ("Infeasible", 2)])
def test_requests_during_resize_match_scheduler(pending, cores):
    item = StuckPodFactory(NOW).make_crash_loop(DAY, 300, requests={"cpu": "4", "memory": "1Gi"})
    actual = {"cpu": "2", "memory": "3Gi"}
    item["status"]["containerStatuses"][0] |= {"resources": {"requests": actual}}
    item["status"]["conditions"] = [{"type": "PodResizePending", "reason": pending}]
    entry = get_entries("{}", item)["p"]
    assert (entry.cpu, entry.memory_bytes) == (cores, 3 * 2**30)
