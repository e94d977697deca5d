"""Starts the measured processes, measures their time, CPU and memory, and prints results."""

import compileall
import os
import re
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from podgc.demo.processes import kill_process, wait_until
from tests.support.runner import ControllerProcess

_PROJECT_ROOT = Path(__file__).parent.parent
_IN_CLUSTER_SCRIPT = Path(__file__).with_name("in_cluster.py")
# Equivalent to the `podgc` console script.
PODGC_COMMAND = (
    sys.executable,
    "-c",
    'from podgc.cli.main import main; main(prog_name="podgc")',
)
# A child's ru_maxrss starts at its parent's RSS, so a minimal interpreter starts the command.
_MEASURE_SCRIPT = """
import os, subprocess, sys, time
started = time.monotonic()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.monotonic() - started, usage.ru_maxrss * 1024 / 1e6, status)
"""


def compile_podgc():
    """Write bytecode as an installer does, so that no measured start includes compilation."""
    compileall.compile_dir(_PROJECT_ROOT / "podgc", quiet=1)


def print_result(label, text):
    print(f"{label:52} {text}", flush=True)


def print_comparison(label, unit, podgc_value, peer_name, peer_value):
    ratio = max(podgc_value, peer_value) / min(podgc_value, peer_value)
    print_result(
        label,
        f"podgc {podgc_value:,.4g} {unit}, {peer_name} {peer_value:,.4g} {unit} ({ratio:.1f}x)",
    )


def measure_command(*command, runs=1, env=None):
    """Run `command` `runs` times. Return the median seconds and the highest peak RSS in MB."""
    samples = []
    for _ in range(runs):
        fields = subprocess.check_output(
            [sys.executable, "-S", "-c", _MEASURE_SCRIPT, *map(str, command)],
            env=os.environ | (env or {}),
        ).split()
        if int(fields[2]):
            raise RuntimeError(f"command failed with wait status {int(fields[2])}: {command}")
        samples.append((float(fields[0]), float(fields[1])))
    return statistics.median(s for s, _ in samples), max(megabytes for _, megabytes in samples)


def get_peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6


def measure_cpu_percent(process, work):
    """Call `work`, and return the CPU use of `process` meanwhile, in percent of one core."""
    process_info = psutil.Process(process.pid)
    process_info.measure_cpu_percent()
    work()
    return process_info.measure_cpu_percent()


def get_server_cpu_seconds():
    """Return the CPU seconds that kube-apiserver and etcd have used since they started."""
    servers = (p for p in psutil.Process().children() if p.name() in ("kube-apiserver", "etcd"))
    return sum(sum(server.cpu_times()[:2]) for server in servers)


class _InClusterController(ControllerProcess):
    """Uses in-cluster credentials, so that podgc neither loads a kubeconfig nor requests gzip."""

    def __init__(self, plane, port, flags, env):
        account_directory = plane.directory / "account"
        account_directory.mkdir(exist_ok=True)
        (account_directory / "token").write_text(plane.tokens["podgc"])
        (account_directory / "ca.crt").write_bytes(plane.ca_file.read_bytes())
        env = env | {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(port)}
        # Override HOME so that podgc does not find the user's ~/.kube/config.
        env |= {"HOME": str(account_directory)}
        super().__init__(
            plane.directory,
            *flags,
            env=env,
            program=(sys.executable, _IN_CLUSTER_SCRIPT, account_directory),
        )
        self.pid = self.process.pid


@contextmanager
def start_podgc(plane, *flags, port=None, env=None):
    """Run `podgc run`. Yield the process once it is ready, with its `start_seconds` set."""
    started = time.monotonic()
    controller = _InClusterController(plane, port or plane.port, flags, env or {})
    try:
        wait_until(controller.is_ready, 600)
        controller.start_seconds = time.monotonic() - started
        yield controller
    finally:
        kill_process(controller.process)


@contextmanager
def start_kcm(plane, threshold, *flags):
    """Run kube-controller-manager (KCM) with only PodGC. Yields like `start_podgc`."""
    log = plane.directory / "kube-controller-manager.log"
    log.write_text("")
    started = time.monotonic()
    process = plane.start_controller_manager(
        "pod-garbage-collector-controller", f"--terminated-pod-gc-threshold={threshold}", *flags
    )
    try:
        wait_until(lambda: re.search("Caches are synced.*GC", log.read_text()), 600)
        process.start_seconds = time.monotonic() - started
        yield process
    finally:
        kill_process(process)
