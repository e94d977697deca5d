"""Verifies the archive of a chaos run from the stored objects. Independent of podgc's code."""

import gzip
import json
import math
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.chaos.checker import NODE_RULES
from tests.chaos.kubelet import make_log
from tests.chaos.policy import MAX_STALENESS_SECONDS, MAX_WAIT_SECONDS, REMEDY_AFTER_SECONDS

RECORD_FILE, INTERIM_FILE, DELETION_FILE = "record.json", "interim.json", "deleted.json"
# The maximum delay between an etcd change and its timestamp in `History`.
_HISTORY_DELAY_SECONDS = 1
# The maximum time from the last log request to the record, with a slow store and Job read.
_MAX_STORE_SECONDS = 10
# podgc stops requesting logs from a kubelet that has this many requests hung for this long.
_MAX_HUNG_REQUESTS = 24
_HUNG_SECONDS = 2


class ProcessLifetime(NamedTuple):
    """One podgc process, from its start until its count of lost records was last sampled."""

    started_at: float
    sampled_at: float
    lost_count: int


@dataclass
class ArchiveSnapshot:
    """The archive's content and the run's observations. Timestamps are from `time.time()`."""

    # The content and the first write time of each object, by object key.
    files: dict
    written_at: dict
    # By pod key: the (start, end) of each request for the pod or its log that was slow or failed.
    failure_spans: dict = field(default_factory=dict)
    # The UIDs of the pods that podgc deleted, according to the audit log.
    audited_uids: set = field(default_factory=set)
    lifetimes: list = field(default_factory=list)
    # The times at which the store recovered from an outage.
    recovery_times: list = field(default_factory=list)


def validate_record(key, read_object):
    """Return an error message if the record at `key` is incomplete or has another pod's data.

    `read_object(key)` returns an object's bytes, or None if it does not exist.
    """
    prefix = key.rpartition("/")[0]
    uid = prefix.rpartition("/")[2]
    try:
        record = json.loads(read_object(key))
        if record["uid"] != uid or (record["pod"] and record["pod"]["metadata"]["uid"] != uid):
            return "another pod's record"
        for log in (log for log in record["logs"] if log["file"]):
            if not (data := read_object(f"{prefix}/{log['file']}")):
                return f"incomplete record: {log['file']} is missing"
            text = gzip.decompress(data)
            if not make_log(uid).startswith(text):
                return f"another pod's log: {text[:60]}"
            if text != make_log(uid) and not log["problem"]:
                return "truncated log without a `problem` field"
    except (ValueError, TypeError, KeyError, OSError, EOFError, zlib.error) as error:
        return f"incomplete record: {error!r}"
    return None


class ArchiveChecker:
    def __init__(self, lifecycles, snapshot):
        """`lifecycles` is `Checker.lifecycles`."""
        # (pod key, message) pairs.
        self.violations = []
        # The number of occurrences of each valid case, by description.
        self.valid_counts = Counter()
        self._snapshot, self._lost = snapshot, []
        for lifecycle in lifecycles.values():
            prefix = f"{lifecycle.pod.namespace}/pods/{lifecycle.pod.name}/{lifecycle.pod.uid}"
            for check in (
                self._check_write_order,
                self._check_remedy_order,
                self._check_content,
                self._check_deletion_record,
            ):
                if violation := check(lifecycle, prefix):
                    self.violations.append((lifecycle.pod.key, f"{violation} ({lifecycle})"))
        self._check_lost_count()

    def _check_write_order(self, lifecycle, prefix):
        """Retention may delete a pod only after its record is complete, with one exception.

        During a store outage, the threshold and headroom need not wait.
        """
        if not lifecycle.rule or lifecycle.rule in (*NODE_RULES, *REMEDY_AFTER_SECONDS):
            return None
        completed_at = self._get_completion_time(prefix)
        if completed_at <= lifecycle.sent_at:
            self.valid_counts["deleted after its record"] += 1
        elif lifecycle.may_skip_archive:
            self.valid_counts["lost to the threshold"] += 1
            self._lost.append(lifecycle)
        else:
            return f"deleted before its record was complete, at {completed_at:.2f}"
        return None

    def _check_remedy_order(self, lifecycle, prefix):
        if lifecycle.remedied_at == math.inf:
            return None
        interim_at = (
            math.inf if lifecycle.had_ended else self._get_write_time(f"{prefix}/{INTERIM_FILE}")
        )
        if min(interim_at, self._get_completion_time(prefix)) > lifecycle.remedied_at:
            return "remedy applied before its record"
        self.valid_counts["remedied after its record"] += 1
        return None

    def _check_content(self, lifecycle, prefix):
        files, key = self._snapshot.files, f"{prefix}/{RECORD_FILE}"
        for record_key in files.keys() & {key, f"{prefix}/{INTERIM_FILE}"}:
            if error := validate_record(record_key, files.get):
                return error
        if key not in files:
            return None
        logs, stored_at = json.loads(files[key])["logs"], self._get_write_time(key)
        if self._get_completion_time(prefix) > stored_at:
            return "record written before its log"
        if lifecycle.pod.unstarted_containers:
            logs = [
                log for log in logs if log["container"] not in lifecycle.pod.unstarted_containers
            ]
        if lifecycle.pod.unstarted_containers and not logs:
            self.valid_counts["without its log: never ran"] += 1
        elif logs and not any(log["problem"] or not log["file"] for log in logs):
            self.valid_counts["with its log"] += 1
        elif reason := self._explain_missing_log(lifecycle, stored_at):
            self.valid_counts[f"without its log: {reason}"] += 1
        else:
            spans = self._snapshot.failure_spans.get(lifecycle.pod.key)
            recovery_times = self._snapshot.recovery_times
            details = f"{logs}, failed requests {spans}, store recoveries {recovery_times}"
            return f"readable log is missing at {stored_at:.2f}: {details}"
        return None

    def _explain_missing_log(self, lifecycle, stored_at):
        """Return the valid reason why a record stored at `stored_at` lacks a log, or None."""
        if not lifecycle.pod.node:
            return "not scheduled"
        was_delete_deferred = (
            lifecycle.rule not in NODE_RULES and stored_at <= lifecycle.sent_at < math.inf
        )
        if lifecycle.gone_at <= stored_at + _HISTORY_DELAY_SECONDS and not was_delete_deferred:
            return "pod deleted"
        recent_durations = {
            key: [
                end - start
                for start, end in spans
                if start <= stored_at <= end + _MAX_STORE_SECONDS
            ]
            for key, spans in self._snapshot.failure_spans.items()
        }
        hung_count = sum(
            seconds >= _HUNG_SECONDS
            for durations in recent_durations.values()
            for seconds in durations
        )
        has_request_failed = (
            recent_durations.get(lifecycle.pod.key) or hung_count >= _MAX_HUNG_REQUESTS
        )
        # `maxWait` restarts when the store recovers.
        since = max(
            [lifecycle.ended_at, *(at for at in self._snapshot.recovery_times if at < stored_at)]
        )
        has_waited = since + MAX_WAIT_SECONDS <= stored_at + _HISTORY_DELAY_SECONDS
        return "request failed" if has_request_failed and has_waited else None

    def _check_deletion_record(self, lifecycle, prefix):
        """Verify that deleted.json attributes the deletion to the right actor."""
        if not (data := self._snapshot.files.get(f"{prefix}/{DELETION_FILE}")):
            return None
        actor = json.loads(data)["by"]
        # If the API server is killed, a deletion can be in etcd but missing from the audit log.
        may_claim = (
            lifecycle.pod.uid in self._snapshot.audited_uids
            or lifecycle.is_deleted_by_podgc
            or lifecycle.is_deletion_started_by_podgc
        )
        if actor == "podgc" and not may_claim:
            return "podgc claims a deletion that it did not make"
        if actor == "other" and lifecycle.is_deleted_by_podgc:
            return "podgc's deletion is attributed to another actor"
        if actor == "other" and lifecycle.gone_at == math.inf:
            return "recorded as deleted, but the pod still exists"
        self.valid_counts[f"deleted by {actor}"] += 1
        return None

    def _check_lost_count(self):
        """Verify that each podgc process counted every record that it lost."""
        for lifetime in self._snapshot.lifetimes:
            # A process that was stopped may not have observed its last deletions.
            observed_until = lifetime.sampled_at - MAX_STALENESS_SECONDS
            expected = [
                f
                for f in self._lost
                if lifetime.started_at <= f.sent_at <= f.gone_at < observed_until
            ]
            if lifetime.lost_count < len(expected):
                violation = f"{len(expected)} records were lost, and {lifetime.lost_count} counted"
                self.violations.append((expected[0].pod.key, violation))

    def _get_completion_time(self, prefix):
        """Return when the record and all its logs had been written, or infinity if never."""
        key = f"{prefix}/{RECORD_FILE}"
        if key not in self._snapshot.files:
            return math.inf
        try:
            logs = [log["file"] for log in json.loads(self._snapshot.files[key])["logs"]]
        except ValueError:
            return math.inf
        return max(map(self._get_write_time, [key, *(f"{prefix}/{log}" for log in logs if log)]))

    def _get_write_time(self, key):
        return self._snapshot.written_at.get(key, math.inf)
