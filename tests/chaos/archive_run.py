"""A chaos run with an archive: adds an S3 gateway, a fake kubelet and a concurrent reader."""

import contextlib
import json
import math
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import urllib3

from podgc.demo.objects import make_node
from podgc.demo.processes import wait_until
from tests.chaos.archive_checker import (
    INTERIM_FILE,
    RECORD_FILE,
    ArchiveChecker,
    ArchiveSnapshot,
    ProcessLifetime,
    validate_record,
)
from tests.chaos.audit import get_deleted_uids
from tests.chaos.kubelet import FakeKubelet
from tests.chaos.policy import MAX_WAIT_SECONDS
from tests.chaos.run import CONVERGENCE_TIMEOUT_SECONDS, ChaosRun
from tests.chaos.s3_gateway import S3Gateway
from tests.chaos.workload import STABLE_NODE
from tests.support import runner

_READ_INTERVAL_SECONDS = 0.3
# A slower pod read counts as failed. podgc's last attempt at a log may have a timeout of only 1 s,
# and the proxy observes only part of that time.
_SLOW_READ_SECONDS = 0.5


class ArchiveChaosRun(ChaosRun):
    def __init__(self, cluster, *args, s3_server, flags=(), **options):
        self.store = cluster.cleanup.enter_context(S3Gateway(s3_server))
        self.kubelet = cluster.cleanup.enter_context(FakeKubelet(cluster.plane))
        cluster.admin.set_status(make_node(STABLE_NODE), self.kubelet.node_status)
        self._lifetimes, self._started_at, self._last_stopped_at = [], {}, 0
        self._finished = threading.Event()
        self._reader_future = cluster.cleanup.enter_context(ThreadPoolExecutor(1)).submit(
            self._validate_new_records
        )
        cluster.cleanup.callback(self._finished.set)
        super().__init__(
            cluster,
            *args,
            flags=("--archive", self.store.address, *flags),
            policy={"archive": {"maxWait": f"{MAX_WAIT_SECONDS}s"}},
            env=self.store.environment,
            **options,
        )
        self.workload.node_status = self.kubelet.node_status
        self.run_log.outages = self.store.outages

    def start_podgc(self):
        started_at, podgc = time.time(), super().start_podgc()
        self._started_at[podgc] = started_at
        return podgc

    def on_podgc_stopping(self, podgc, *, is_last=False):
        lost_count = len(podgc.get_logs("record lost"))
        if is_last:
            wait_until(
                lambda: not podgc.get_metric("podgc_archive_pending"),
                CONVERGENCE_TIMEOUT_SECONDS,
                0.5,
            )
        # A process that is still starting does not serve /metrics yet.
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            lost_count = max(
                lost_count, podgc.get_metric("podgc_archive_records_total", result="lost")
            )
        # A standby is responsible for records only after the previous leader has stopped.
        since = max(self._started_at[podgc], self._last_stopped_at)
        self._lifetimes.append(
            ProcessLifetime(since, math.inf if is_last else time.time(), lost_count)
        )

    def _stop_podgc(self, *, gracefully):
        super()._stop_podgc(gracefully=gracefully)
        self._last_stopped_at = time.time()

    def get_violating_pods(self):
        return super().get_violating_pods() | dict(self._check_archive().violations).keys()

    def finish(self):
        result = super().finish()
        self._finished.set()
        checker = self._check_archive()
        result.invalid_records = [
            *checker.violations,
            *self._reader_future.result(),
            *self._check_history_output(),
        ]
        result.record_counts = dict(checker.valid_counts)
        return result

    def _check_archive(self):
        lifecycles = self.check().lifecycles
        failure_spans = defaultdict(
            list, {k: list(v) for k, v in dict(self.kubelet.failure_spans).items()}
        )
        for read in self.proxy.get_requests(verb="get", resource="pods"):
            if read.status != 200 or read.closed_at - read.received_at > _SLOW_READ_SECONDS:
                failure_spans[f"{read.namespace}/{read.name}"].append(self.get_time_span(read))
        with self.open_audit_log() as log:
            audited_uids = get_deleted_uids(log)
        files = {key: self.store.get(key) for key in self.store.list_keys() if "/pods/" in key}
        store = self.store
        snapshot = ArchiveSnapshot(
            files,
            store.written_at,
            failure_spans,
            audited_uids,
            self._lifetimes,
            store.recovery_times,
        )
        return ArchiveChecker(lifecycles, snapshot)

    def _list_record_keys(self):
        keys = self.store.list_keys()
        return {key for key in keys if key.endswith((RECORD_FILE, INTERIM_FILE))}

    def _validate_new_records(self):
        """Validate each record as soon as it is listed. Return (key, message) for each error."""
        seen, errors = set(), []
        while not self._finished.wait(_READ_INTERVAL_SECONDS):
            for key in self._list_record_keys() - seen:
                seen.add(key)
                if error := validate_record(key, self.store.get):
                    errors.append((key, f"the concurrent reader found {error}"))
        return errors

    def _check_history_output(self):
        """Return (UID, message) for each stored pod that `podgc history` does not list once."""
        flags = "--archive", self.store.address, "-o", "json"
        history = runner.run_podgc("history", *flags, env=self.store.environment)
        assert (history.returncode, history.stderr) == (0, ""), history.stderr
        listed = Counter(row["uid"] for row in json.loads(history.stdout)["pods"])
        stored = {key.split("/")[3] for key in self._list_record_keys()}
        return [(uid, f"listed {listed[uid]} times") for uid in stored if listed[uid] != 1]
