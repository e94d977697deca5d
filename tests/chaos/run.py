"""One chaos run. The seed determines the random choices, but not the timing of the processes."""

import contextlib
import functools
import json
import math
import random
import statistics
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import psutil

from podgc.demo.processes import kill_process, wait_until
from tests.chaos.audit import find_invalid_requests, get_force_deleted_revisions
from tests.chaos.checker import Checker, RunLog
from tests.chaos.history import APISERVER_FLAGS, History
from tests.chaos.oracle import find_overdue_pods
from tests.chaos.policy import Caps, build_policy
from tests.chaos.workload import Workload
from tests.support import runner
from tests.support.control_plane import ControlPlane
from tests.support.lagging_apiserver import LaggingServer
from tests.support.proxy import Proxy

_SMALL_CAPS = Caps()
_STEPS_PER_SECOND = 25
_WATCHED_RESOURCES = {"pods", "nodes", "namespaces"}
CONVERGENCE_TIMEOUT_SECONDS = 150


@dataclass
class RunResult:
    wrong_deletions: list
    invalid_requests: list
    invalid_log_lines: list
    overdue: set
    seconds_to_converge: float
    pods_created: int
    deletions: dict
    fault_counts: dict
    # The median RSS in each quarter of the lifetime of the longest-running podgc process.
    memory_mib: list
    # Set only in a run with an archive.
    invalid_records: list = field(default_factory=list)
    record_counts: dict = field(default_factory=dict)

    @property
    def violations(self):
        overdue = [f"overdue: {key}" for key in sorted(self.overdue)]
        invalid = [*self.invalid_requests, *self.invalid_log_lines, *self.invalid_records]
        return [*self.wrong_deletions, *invalid, *overdue]


def get_steps(seconds):
    """Return the steps for `seconds`. Counting steps keeps the load equal on a slow machine."""
    return range(int(seconds * _STEPS_PER_SECOND))


@contextlib.contextmanager
def start_recorded_plane(version, *, watch_cache=True):
    """Yield a control plane and its `History`. Without `watch_cache`, compaction ends watches."""
    flags = [*APISERVER_FLAGS, f"--watch-cache={watch_cache}"]
    with (
        ControlPlane(version, audit=True, apiserver_flags=flags) as plane,
        History(plane.etcd) as history,
    ):
        history.sync()
        yield plane, history


@contextlib.contextmanager
def start_run(plane, history, directory, run_class=None, **options):
    """Remove all objects from `plane`, start podgc, and yield the run. `plane` can be reused."""
    with Proxy(plane) as proxy, runner.Cluster(plane, directory) as cluster:
        history.drop_deleted_objects()
        yield (run_class or ChaosRun)(cluster, proxy, history, **options)


class ChaosRun:
    def __init__(
        self,
        cluster,
        proxy,
        history,
        *,
        seed=1,
        caps=_SMALL_CAPS,
        workload=Workload,
        flags=(),
        policy=None,
        env=None,
    ):
        self.cluster, self.proxy, self.history, self.caps = cluster, proxy, history, caps
        self.rng = random.Random(f"faults {seed}")
        self.run_log = RunLog()
        self.workload = workload(
            cluster.plane, history, self.run_log, random.Random(f"workload {seed}")
        )
        self._order_rng = random.Random(f"order {seed}")
        self._fault_counts = Counter()
        self._audit_start = cluster.plane.audit_log.stat().st_size
        policy_path = cluster.directory / "policy.json"
        policy_path.write_text(json.dumps(build_policy(caps) | (policy or {})))
        self._flags, self._env = ("--policy", policy_path, *flags), env
        # RSS samples in bytes, by podgc process.
        self._rss_samples = {}
        self.podgc = self.start_podgc().wait_until_ready()

    @functools.cached_property
    def lagging_server(self):
        return self.cluster.cleanup.enter_context(LaggingServer(self.cluster.plane))

    @contextlib.contextmanager
    def record_watch_stall(self):
        """Record that a watch is stalled without an error for the duration of the block."""
        span = [time.time(), math.inf]
        self.run_log.stall_spans.append(span)
        try:
            yield
        finally:
            span[1] = time.time()

    def run_script(self, script):
        """Run one fault or scenario to completion, without the random workload."""
        for pause in script(self):
            time.sleep(pause)

    def restart_podgc(self):
        self._restart_if_exited()
        self._stop_podgc(gracefully=False)
        self.podgc = self.start_podgc()

    def replace_podgc(self, standby, *, gracefully):
        self._stop_podgc(gracefully=gracefully)
        self.podgc = standby

    def start_podgc(self):
        podgc = self.cluster.start_controller(
            *self._flags, kubeconfig=self.proxy.write_kubeconfig(), env=self._env
        )
        self._rss_samples[podgc] = []
        return podgc

    def on_podgc_stopping(self, podgc, *, is_last=False):
        """Hook that is called before `podgc` is stopped, while its metrics are still available."""

    def run_random_faults(self, steps, faults, *, mean_pauses=(1, 10), extra_fault_sets=()):
        """Run the workload for `steps`, while concurrent schedules inject overlapping faults.

        Each of `mean_pauses` (in seconds) gets one schedule that draws from `faults`. Each of
        `extra_fault_sets` gets a schedule of its own.
        """
        fault_iterator = self._iter_shuffled(faults)
        first_at = time.monotonic() + 3
        schedules = {
            self._run_schedule(fault_iterator, mean_pause): first_at + 5 * n
            for n, mean_pause in enumerate(mean_pauses)
        }
        schedules |= {
            self._run_schedule(self._iter_shuffled(fault_set), 2): first_at
            for fault_set in extra_fault_sets
        }
        for _ in steps:
            next_step = time.monotonic() + 1 / _STEPS_PER_SECOND
            self.workload.run_step()
            for schedule, wake_at in schedules.items():
                if time.monotonic() >= wake_at:
                    pause = next(schedule)
                    schedules[schedule] = time.monotonic() + pause
            self._restart_if_exited()
            self._rss_samples[self.podgc].append(
                psutil.Process(self.podgc.process.pid).memory_info().rss
            )
            time.sleep(max(0, next_step - time.monotonic()))
        for schedule in schedules:
            schedule.close()

    def check(self):
        """Return a `Checker` that has verified all changes so far."""
        changes = self._get_changes()
        writes = self.run_log.writes = defaultdict(list)
        for write in self.proxy.get_requests(
            verb=("patch", "delete"), resource="pods", injected_body=None
        ):
            writes[f"{write.namespace}/{write.name}"].append(self.get_time_span(write))
        with self.open_audit_log() as log:
            self.run_log.force_deleted_revisions = get_force_deleted_revisions(log)
        return Checker(changes, self.run_log, self.caps)

    def get_violating_pods(self):
        return dict(self.check().wrong_deletions).keys()

    @staticmethod
    def get_time_span(exchange):
        """Return the (start, end) of a proxied request as `time.time()` values."""
        to_wall_clock = time.time() - time.monotonic()
        return exchange.received_at + to_wall_clock, exchange.closed_at + to_wall_clock

    @contextlib.contextmanager
    def open_audit_log(self):
        with self.cluster.plane.audit_log.open("rb") as log:
            log.seek(self._audit_start)
            yield log

    def finish(self):
        """Wait until no pod is overdue, stop podgc, and return the verified result."""

        def has_converged():
            self._restart_if_exited()
            self.workload.run_final_step()
            return not self._find_overdue_pods()

        started_at = time.monotonic()
        with contextlib.suppress(TimeoutError):
            wait_until(has_converged, CONVERGENCE_TIMEOUT_SECONDS, poll_interval=1)
        seconds_to_converge = time.monotonic() - started_at
        self.podgc.wait_until_ready()
        self.on_podgc_stopping(self.podgc, is_last=True)
        assert self.podgc.stop() == 0
        checker = self.check()
        with self.open_audit_log() as log:
            requests = find_invalid_requests(log, checker.modified_keys)
        samples = max(self._rss_samples.values(), key=len)
        quarter = len(samples) // 4
        quarters = [samples[n * quarter : (n + 1) * quarter] for n in range(4)]
        return RunResult(
            wrong_deletions=checker.wrong_deletions,
            invalid_requests=requests,
            invalid_log_lines=self._check_logs(checker.lifecycles),
            overdue=self._find_overdue_pods(),
            seconds_to_converge=round(seconds_to_converge, 1),
            pods_created=self.workload.created_count,
            deletions=dict(checker.rule_counts),
            fault_counts=dict(self._fault_counts),
            memory_mib=[round(statistics.median(part) / 2**20, 1) for part in quarters if part],
        )

    def _stop_podgc(self, *, gracefully):
        self.on_podgc_stopping(self.podgc)
        if gracefully:
            self.podgc.stop()
        kill_process(self.podgc.process)

    def _restart_if_exited(self):
        """Restart podgc if it exited. Once it has synced, it may exit only for a lost Lease."""
        if self.podgc.process.poll() is not None:
            synced = {line["resource"] for line in self.podgc.get_logs("cache synced")}
            log_tail = self.podgc.log_file.read_text()[-3000:]
            assert not synced >= _WATCHED_RESOURCES or "lost the Lease" in log_tail, log_tail
            self.podgc = self.start_podgc()

    def _iter_shuffled(self, faults):
        while True:
            yield from self._order_rng.sample(faults, len(faults))

    def _run_schedule(self, fault_iterator, mean_pause):
        """Run the faults of `fault_iterator` one after another. Yields the seconds to wait."""
        while True:
            fault = next(fault_iterator)
            self._fault_counts[fault.__name__] += 1
            yield from fault(self)
            yield self.rng.uniform(0, 2 * mean_pause)

    def _find_overdue_pods(self):
        return find_overdue_pods(self._get_changes(), self.caps, time.time())

    def _get_changes(self):
        self.history.sync()
        return list(self.history.changes)

    def _check_logs(self, lifecycles):
        deleted = Counter(
            line["uid"] for podgc in self._rss_samples for line in podgc.get_logs("pod deleted")
        )
        deleted -= Counter(
            {uid: lifecycle.repeated_delete_count for uid, lifecycle in lifecycles.items()}
        )
        crashed = [
            podgc for podgc in self._rss_samples if "Traceback" in podgc.log_file.read_text()
        ]
        return [f"logged {n} times: {uid}" for uid, n in deleted.items() if n > 1] + [
            f"traceback in {podgc.log_file}" for podgc in crashed
        ]
