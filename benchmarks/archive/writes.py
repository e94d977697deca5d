"""Measures `podgc run --archive`: throughput, resource use, and the delay of deletions."""

import itertools
import statistics
import threading
import time
from collections import Counter
from functools import partial

import psutil

from benchmarks.archive.cluster import generate_log
from benchmarks.archive.seeding import DirectoryWriter, RecordTemplate
from benchmarks.measure import get_peak_megabytes, measure_cpu_percent, print_result, start_podgc
from benchmarks.reaction import Probes
from podgc.archive.format import DELETION_FILE, RECORD_FILE, PodKey
from podgc.demo.processes import find_free_port, wait_until
from tests.support.archive import Archive

_BURST_POD_COUNT, _WAITING_POD_COUNT, _FINISHED_POD_COUNT = 1500, 20_000, 25_000
_CHURN_SECONDS = 10


def _wait_for_records(podgc, count):
    """Wait for `count` records. Raise RuntimeError unless all were stored with all their logs."""
    metric = partial(podgc.get_metric, "podgc_archive_records_total")
    wait_until(lambda: metric() >= count, 90, poll_interval=0.25)
    if metric(result="stored") < count:
        raise RuntimeError(f"fewer than {count} records are complete: {podgc.get_logs()[-3:]}")


def _get_cpu_seconds(podgc):
    own_process, seconds = psutil.Process(), Counter()
    known_names = {own_process.pid: "log server", podgc.pid: "podgc"}
    for process in (own_process, *own_process.children()):
        name = known_names.get(process.pid) or process.name()
        seconds[name] += sum(process.cpu_times()[:2])
    return seconds


def measure_rate(cluster):
    """Measure records per second for a burst of finished pods, from when podgc is ready."""
    for store_name, archive in cluster.create_archives().items():
        cluster.finish_pods(cluster.start_pods(_BURST_POD_COUNT))
        with cluster.start_podgc(archive) as podgc:
            started, before = time.monotonic(), _get_cpu_seconds(podgc)
            _wait_for_records(podgc, _BURST_POD_COUNT)
            rate = _BURST_POD_COUNT / (time.monotonic() - started)
            cpu = _get_cpu_seconds(podgc) - before
            peak = get_peak_megabytes(podgc.process)
        print_result(
            f"Pods a second, two 10 KB logs each, to {store_name}",
            f"{rate:.0f}; peak {peak:.0f} MB",
        )
        costs = (
            f"{name} {seconds * 1000 / _BURST_POD_COUNT:.1f}" for name, seconds in cpu.most_common()
        )
        print_result("  CPU for each, in ms", ", ".join(costs))
        cluster.clear()


def measure_delay(cluster):
    """Measure the delay from a pod's finish until its record is listed, one pod at a time."""

    def measure_one_pod(archive, serial):
        prefix, started = PodKey(*cluster.get_identity(serial)).get_file_key(""), time.monotonic()
        cluster.finish_pods([serial])
        list_objects = partial(archive.objects.list, prefix)
        wait_until(
            lambda: any(x["path"].endswith(RECORD_FILE) for x in list_objects().collect()),
            poll_interval=0.005,
        )
        return time.monotonic() - started

    for store_name, archive in cluster.create_archives().items():
        serials = cluster.start_pods(50)
        with cluster.start_podgc(archive):
            delays = [measure_one_pod(archive, serial) for serial in serials]
        summary = f"median {statistics.median(delays):.3f} s, at worst {max(delays):.3f} s"
        print_result(f"Finish to stored, {store_name}", f"{summary}, n={len(delays)}")
        cluster.clear()


def measure_large_logs(cluster):
    """Measure memory for 200 MB logs. The default `logBytes` keeps the last 32 MiB of each."""
    megabyte, count = generate_log(10**6), 20

    def serve_large_log(barrier, request):
        if request.container != "main":
            return b"set up\n"
        barrier.wait(10)
        return itertools.repeat(megabyte, 200)

    for store_name, archive in cluster.create_archives().items():
        serials = cluster.start_pods(count)
        cluster.kubelet.log_handler = partial(serve_large_log, threading.Barrier(count))
        with cluster.start_podgc(archive) as podgc:
            time.sleep(1)
            started, before = time.monotonic(), psutil.Process(podgc.pid).memory_info().rss / 1e6
            for serial in serials:
                cluster.finish_pods([serial])
            _wait_for_records(podgc, count)
            added, seconds = get_peak_megabytes(podgc.process) - before, time.monotonic() - started
        stored = sum(item["size"] for item in archive.objects.list().collect()) / 1e6
        summary = f"add {added:.0f} MB to {before:.0f}; {seconds:.0f} s, {stored:.0f} MB stored"
        print_result(f"Twenty 200 MB logs at once, to {store_name}", summary)
        cluster.clear()


def measure_node_rules(cluster):
    """Measure node-rule latency while 20,000 expired pods wait for a failing archive."""
    cluster.finish_pods(cluster.population.allocate_serials(_WAITING_POD_COUNT), age=3600)
    probes, finished = Probes(cluster.plane), threading.Event()
    unreachable_archive = Archive(
        cluster.create_s3_archive().address, cluster.s3.get_environment(port=find_free_port())
    )

    def block_request(_request):
        finished.wait()
        return b""

    for fault_name, archive, log_handler in (
        ("store unreachable", unreachable_archive, cluster.kubelet.log_handler),
        ("every kubelet hung", cluster.create_directory_archive(), block_request),
    ):
        cluster.kubelet.log_handler = log_handler
        with cluster.start_podgc(archive, "--ttl-succeeded=1m", "--threshold=0") as podgc:
            delays = probes.measure_delays({"": probes.create_out_of_service_pod}, 40, 18)[""]
            waiting = podgc.get_metric("podgc_archive_pending")
            peak = get_peak_megabytes(podgc.process)
        summary = f"median {statistics.median(delays):.3f} s, at worst {max(delays):.2f} s"
        print_result(
            f"Out-of-service behind {waiting:,.0f}, {fault_name}", f"{summary}, peak {peak:.0f} MB"
        )
    finished.set()


def measure_restart_and_cpu(cluster):
    """Measure a restart with 50,000 pods, 25,000 of them already archived, and then churn."""
    archive = cluster.create_directory_archive()
    template = RecordTemplate(cluster)
    population = cluster.population
    writer, serials = DirectoryWriter(archive), population.allocate_serials(_FINISHED_POD_COUNT)
    for serial in serials:
        copy = template.iter_objects(*cluster.get_identity(serial), time.time() - 3600)
        writer.write(pair for pair in copy if not pair[0].endswith(DELETION_FILE))
    cluster.plane.kill_apiserver()
    cluster.finish_pods(serials, age=3600)
    cluster.plane.etcd.put(population.clone("running") for _ in serials)
    cluster.plane.start_apiserver()

    def list_object_versions():
        return {(x["path"], x["e_tag"]) for x in archive.objects.list().collect()}

    threshold = f"--threshold={_FINISHED_POD_COUNT}"
    before = list_object_versions()
    started = time.monotonic()
    with cluster.start_podgc(archive, threshold) as podgc:
        wait_until(lambda: not podgc.get_metric("podgc_archive_pending"), 180, poll_interval=0.5)
        seconds = (
            f"ready in {podgc.start_seconds:.1f} s, settled in {time.monotonic() - started:.1f} s"
        )
        write_count = len(list_object_versions() ^ before)
        activity = f"{len(cluster.kubelet.requests)} log requests, {write_count} writes"
        print_result(f"Restart with {_FINISHED_POD_COUNT:,} pods stored", f"{seconds}; {activity}")
        _measure_churn(cluster, podgc, "with an archive")
        _wait_for_records(podgc, 25 * _CHURN_SECONDS)
    with start_podgc(cluster.plane, threshold) as podgc:
        _measure_churn(cluster, podgc, "without")


def _measure_churn(cluster, podgc, label):
    """Generate 100 pod events/s: 25 pods start and finish, and 25 deletes cause 2 events each."""

    def generate_churn():
        started = time.monotonic()
        for step, serial in enumerate(cluster.population.allocate_serials(25 * _CHURN_SECONDS)):
            time.sleep(max(started + step / 25 - time.monotonic(), 0))
            running = cluster.population.clone("job-running", age=100, serial=serial)
            cluster.plane.etcd.put([running, *cluster.iter_related_objects(serial)])
            time.sleep(0.02)
            cluster.finish_pods([serial], age=100)

    percent = measure_cpu_percent(podgc.process, generate_churn)
    peak = get_peak_megabytes(podgc.process)
    print_result(
        f"100 pod events a second, {label}", f"{percent:.1f}% of a core, peak {peak:.0f} MB"
    )
