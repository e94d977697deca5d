"""Measures how time and memory scale, and the controller's responsiveness under peak load."""

import itertools
import json
import random
import statistics
import time
from urllib.parse import urlsplit

import psutil
from msgspec.structs import replace

from benchmarks.commands import FULL_POLICY, write_policy
from benchmarks.measure import get_peak_megabytes, print_result, start_podgc
from podgc.planning.index import ClusterIndex
from podgc.planning.plan import build_plan
from podgc.util.time import parse_time
from tests.support.planning import NOW, convert_object, load_policy, make_pod
from tests.support.proxy import Proxy, respond_with

_LEASE_PATH = "/apis/coordination.k8s.io/v1/namespaces/default/leases/podgc"


def measure_controller_size(population):
    with start_podgc(population.plane, "--policy", write_policy(population.plane)) as podgc:
        time.sleep(2)
        summary = (
            f"start {podgc.start_seconds:.1f} s, peak {get_peak_megabytes(podgc.process):.0f} MB"
        )
        print_result("Controller, every key", summary)


def measure_many_overrides(population):
    """Measure start time with 1,000 overrides that rarely match, so most pods try them all."""
    matches = itertools.cycle(
        [
            lambda n: {"namespaces": [f"ns-{n:04}"], "ownerKinds": ["Job"]},
            lambda n: {"namespaces": [f"*-{n:03}?"], "reasons": ["Error"]},
            lambda n: {"selector": f"app=app-{n:04},tier=batch"},
            lambda n: {"selector": f"key-{n},!canary", "exitCodes": [137]},
        ]
    )
    seconds = []
    for count in (0, 1000):
        overrides = [{"match": next(matches)(n), "ttl": {"failed": "900d"}} for n in range(count)]
        path = population.plane.directory / "overrides.json"
        path.write_text(json.dumps({"threshold": 0, "overrides": overrides}))
        starts = []
        for _ in range(3):
            with start_podgc(population.plane, "--policy", path) as podgc:
                starts.append(podgc.start_seconds)
        seconds.append(statistics.median(starts))
    print_result("Start without, and with 1,000 overrides", "{:.1f} s, {:.1f} s".format(*seconds))


def measure_relist(population):
    """Measure /healthz latency and Lease renewal gaps while a 410 forces a relist and a plan."""
    plane, flags = population.plane, ("--leader-elect", "--policy", write_policy(population.plane))
    expired = {"kind": "Status", "code": 410, "reason": "Expired"}
    with (
        Proxy(plane) as proxy,
        start_podgc(plane, *flags, port=urlsplit(proxy.url).port) as podgc,
    ):
        proxy.inject(respond_with(410, expired), verb="watch", resource="pods", times=1)
        max_latency, renewals, finish_at = 0, set(), float("inf")
        while time.monotonic() < finish_at:
            started = time.monotonic()
            if podgc.get("/healthz").status != 200:
                raise RuntimeError("/healthz did not return 200 during the relist")
            max_latency = max(max_latency, time.monotonic() - started)
            time.sleep(0.2)
            if podgc.get_logs("leading"):
                renewals.add(
                    parse_time(plane.admin.request("GET", _LEASE_PATH)["spec"]["renewTime"])
                )
            if sum(line["resource"] == "pods" for line in podgc.get_logs("cache synced")) == 2:
                finish_at = min(finish_at, time.monotonic() + 3)
        gap = max(later - earlier for earlier, later in itertools.pairwise(sorted(renewals)))
        summary = f"/healthz at worst {max_latency:.2f} s, longest Lease gap {gap:.1f} s"
        print_result(
            "First plan and a relist", f"{summary}, peak {get_peak_megabytes(podgc.process):.0f} MB"
        )


def measure_planner():
    resolved_policy, rng = load_policy(FULL_POLICY.replace("1000000", "12500")), random.Random(1)
    template, indexes = convert_object(make_pod("p", owner="Job/j")), []
    running_pod = convert_object(make_pod("busy", "Running", owner="PyTorchJob.kubeflow.org/big"))

    def make_finished_pod(number, is_sibling):
        namespace = f"team-{number // 6 % 60}"
        owner = replace(template.owner, namespace=namespace, uid=f"{number // 6:036}")
        return replace(
            template,
            uid=f"{rng.getrandbits(128):036x}",
            name=f"pod-{number}",
            namespace=running_pod.namespace if is_sibling else namespace,
            owner=running_pod.owner if is_sibling else owner,
            finished_at=NOW - rng.expovariate(1 / 200_000),
        )

    for size, sibling_count in ((5_000, 0), (50_000, 0), (50_000, 20_000), (500_000, 0)):
        memory = psutil.Process().memory_info().rss
        pods = [
            running_pod,
            *(make_finished_pod(number, number < sibling_count) for number in range(size)),
        ]
        times = [time.monotonic()]
        indexes.append(ClusterIndex.from_objects(resolved_policy, pods, None))
        for _ in range(2):
            times.append(time.monotonic())
            build_plan(indexes[-1], NOW)
        durations = (b - a for a, b in itertools.pairwise([*times, time.monotonic()]))
        added_megabytes = (psutil.Process().memory_info().rss - memory) / 1e6
        summary = "index {:.3f} s, first plan {:.3f} s, next {:.3f} s".format(*durations)
        sibling_label = f", {sibling_count:,} of one owner" if sibling_count else ""
        print_result(
            f"Planner, {size:,} finished pods{sibling_label}",
            f"{summary}, {added_megabytes:.0f} MB",
        )
