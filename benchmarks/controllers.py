"""Compares `podgc run` with PodGC in kube-controller-manager (KCM), one at a time."""

import statistics
import time
from functools import partial

import psutil
import urllib3

from benchmarks.measure import (
    get_peak_megabytes,
    get_server_cpu_seconds,
    measure_cpu_percent,
    print_comparison,
    print_result,
    start_kcm,
    start_podgc,
)
from benchmarks.reaction import ANNOTATED_NAMESPACE, CAPS, Probes, print_delays
from podgc.demo.processes import wait_until
from podgc.kube import protobuf

_TRIAL_COUNT = 20
_UNTHROTTLED_BACKLOG = 4000


def measure_start_and_memory(population):
    plane, flag = population.plane, f"--threshold={population.size}"
    starters = {
        "podgc": partial(start_podgc, plane, flag),
        "KCM": partial(start_kcm, plane, population.size),
    }
    runs = {program: [] for program in starters}
    for _ in range(3):
        for program, start_process in starters.items():
            before = get_server_cpu_seconds()
            with start_process() as client:
                cpu = get_server_cpu_seconds() - before
                time.sleep(1)
                runs[program].append((client.start_seconds, get_peak_megabytes(client), cpu))
    metrics = (
        ("Start to caches synced", "s"),
        ("Peak memory", "MB"),
        ("Server CPU for the start", "s"),
    )
    for index, (label, unit) in enumerate(metrics):
        podgc_value, kcm_value = (
            statistics.median(run[index] for run in runs[program]) for program in starters
        )
        print_comparison(label, unit, podgc_value, "KCM", kcm_value)


def measure_list_methods(population):
    """Measure the time and server CPU to receive all pods as protobuf, without decoding them."""
    plane = population.plane
    queries = {"from the watch cache": "resourceVersion=0", "consistent": ""}
    if plane.etcd_version != "3.4":
        queries["streamed as a watch"] = (
            "watch=1&sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=1"
        )
    pool = urllib3.PoolManager(ca_certs=str(plane.ca_file))
    headers = {"Authorization": f"Bearer {plane.tokens['admin']}", "Accept": protobuf.MEDIA_TYPE}

    def measure_list(query):
        started, cpu, tail = time.monotonic(), get_server_cpu_seconds(), b""
        url = f"{plane.url}/api/v1/pods?{query}"
        with pool.request("GET", url, headers=headers, preload_content=False) as response:
            while b"initial-events-end" not in tail and (chunk := response.read1(2**18)):
                tail = (tail + chunk[-1000:])[-2000:]
        return time.monotonic() - started, get_server_cpu_seconds() - cpu

    for method, query in queries.items():
        seconds, cpu = map(
            statistics.median, zip(*(measure_list(query) for _ in range(3)), strict=True)
        )
        print_result(f"A bare list, {method}", f"{seconds:.1f} s; servers' CPU {cpu:.1f} s")


def measure_delete_rate(population, count):
    """Return deletes per second, measured over about `count` deletes after the first."""
    initial = population.count_backlog()
    first = wait_until(
        lambda: (remaining := population.count_backlog()) < initial and remaining,
        300,
        poll_interval=0.1,
    )
    started = time.monotonic()
    wait_until(lambda: population.count_backlog() <= first - count, 300, poll_interval=0.2)
    return (first - population.count_backlog()) / (time.monotonic() - started)


def measure_default_rates(population):
    plane, threshold = population.plane, population.size // 2
    probes, rates = Probes(plane), {}
    start_podgc_with_threshold = partial(start_podgc, plane, f"--threshold={threshold}")
    for program, start_process, backlog in (
        ("KCM", partial(start_kcm, plane, threshold), 2000),
        ("podgc", start_podgc_with_threshold, 2000),
        ("podgc", start_podgc_with_threshold, 20000),
    ):
        population.add_backlog(backlog)
        with start_process():
            rates[program] = measure_delete_rate(population, 1000 if program == "podgc" else 100)
            trials = 10 if program == "podgc" else 1
            triggers = {"out-of-service": probes.create_out_of_service_pod}
            delays = probes.measure_delays(triggers, trials, trials / 3)["out-of-service"]
            print_result(
                f"Out-of-service behind {backlog:,}, {program}", f"at worst {max(delays):.2f} s"
            )
        population.remove_backlog()
    print_comparison("Deletes a second, defaults", "/s", rates["podgc"], "KCM", rates["KCM"])


def measure_unthrottled_rates(population):
    plane, threshold = population.plane, population.size // 2
    starters = {
        "podgc": partial(start_podgc, plane, f"--threshold={threshold}", "--qps=0"),
        "KCM": partial(start_kcm, plane, threshold, "--kube-api-qps=1000", "--kube-api-burst=50"),
    }
    count, rates = _UNTHROTTLED_BACKLOG * 0.8, {program: [] for program in starters}
    for _ in range(5):
        for program, start_process in starters.items():
            population.add_backlog(_UNTHROTTLED_BACKLOG)
            with start_process() as client:
                process_info = psutil.Process(client.pid)
                before = sum(process_info.cpu_times()[:2]), get_server_cpu_seconds()
                rates[program].append(measure_delete_rate(population, count))
                after = sum(process_info.cpu_times()[:2]), get_server_cpu_seconds()
                costs = ((b - a) * 1000 / count for a, b in zip(before, after, strict=True))
                cpu = "CPU for each: client {:.2f} ms, servers {:.2f} ms".format(*costs)
                print_result(f"  {program}", f"{rates[program][-1]:.0f} a second; {cpu}")
            population.remove_backlog()
    podgc_value, kcm_value = map(statistics.median, rates.values())
    print_comparison("Deletes a second, unthrottled", "/s", podgc_value, "KCM", kcm_value)


def measure_reaction_and_cpu(population):
    plane = population.plane
    probes = Probes(plane)
    probes.fill_cap("terminated", 2 * _TRIAL_COUNT)
    shared = {
        "terminated": partial(probes.exceed_cap, "terminated"),
        "out-of-service": probes.create_out_of_service_pod,
    }
    threshold = population.size // 2 + 2 * _TRIAL_COUNT
    with start_kcm(plane, threshold):
        print_delays("KCM", probes.measure_delays(shared, _TRIAL_COUNT, 38))

    for rule, cap in CAPS.items():
        probes.fill_cap(rule, cap)
    caps = [f"--max-per-{rule.removesuffix('-cap')}={cap}" for rule, cap in CAPS.items()]
    with start_podgc(plane, f"--threshold={threshold + sum(CAPS.values())}", *caps) as podgc:
        time.sleep(2)
        triggers = shared | {rule: partial(probes.exceed_cap, rule) for rule in CAPS}
        triggers |= {
            "unscheduled": probes.create_unscheduled_pod,
            "orphaned": probes.create_orphaned_pod,
        }
        delays = probes.measure_delays(triggers, _TRIAL_COUNT, 20)
        # Measured separately, because a pod that waits for its TTL counts towards the threshold.
        delays |= probes.measure_delays({"ttl": probes.create_expiring_pod}, _TRIAL_COUNT, 5)
        print_delays("podgc", delays)
        idle_percent = measure_cpu_percent(podgc.process, lambda: time.sleep(25))
        print_result("CPU, idle", f"{idle_percent:.2f}% of a core")
        # One namespace per run. A shared one would exceed --max-per-namespace and add deletions.
        runs = (partial(_generate_churn, population, f"ns-{number:04}", 20) for number in range(3))
        cpu_percents = [measure_cpu_percent(podgc.process, run) for run in runs]
        summary = f"median {statistics.median(cpu_percents):.1f}% of a core, of {cpu_percents}"
        print_result("CPU, 100 pod events a second", summary)
        print_result("Peak memory after churn", f"{get_peak_megabytes(podgc.process):.0f} MB")


def measure_namespace_keep_delay(population):
    """Measure the delay from removing a Namespace's `podgc/keep` until its pod is deleted."""
    plane, probes = population.plane, Probes(population.plane)
    plane.admin.ensure_namespaces([ANNOTATED_NAMESPACE])
    for scope, flags in (("all namespaces", []), ("with -n", ["-n", ANNOTATED_NAMESPACE])):
        with start_podgc(plane, "--threshold=0", *flags):
            delays = [probes.measure_keep_removal_delay() for _ in range(10)]
        print_delays("podgc", {f"Namespace podgc/keep removed, {scope}": delays})


def _generate_churn(population, namespace, seconds):
    """Generate 100 pod events/s: 25 pods start and finish, and 25 deletes cause 2 events each."""
    started, serials = time.monotonic(), population.allocate_serials(seconds * 25)
    for step in range(seconds * 50):
        time.sleep(max(started + step / 50 - time.monotonic(), 0))
        kind = "succeeded" if step % 2 else "running"
        population.plane.etcd.put([population.clone(kind, namespace, 100, serials[step // 2])])
