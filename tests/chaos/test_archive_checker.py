"""Boundary cases of the archive checker that the mutation tests do not reach."""

import gzip
import json
import math
from dataclasses import replace

import pytest

from tests.chaos.archive_checker import ArchiveChecker, ArchiveSnapshot, ProcessLifetime
from tests.chaos.builders import CAPS, FINISHED_POD, NO_TTL_POD, make_creations, make_newer_pods
from tests.chaos.checker import Checker, PodLifecycle, RunLog
from tests.chaos.history import POD, Change
from tests.chaos.kubelet import make_log

EXISTING = PodLifecycle(FINISHED_POD, ended_at=100)
REMOVED = replace(EXISTING, gone_at=104)
EXPIRED = replace(EXISTING, gone_at=111, is_deleted_by_podgc=True, rule="ttl", sent_at=110)
OVER_THRESHOLD = replace(EXPIRED, rule="terminated", may_skip_archive=True)
REMEDIED = replace(EXPIRED, rule="dead", remedied_at=110)
LOG_FILE = "main.log.gz"
FAILURE_SPANS = {"ns/a": [(100, 106)]}


def make_record(at=105, uid="a", file=LOG_FILE, problem=None):
    logs = [{"container": "main", "file": file, "problem": problem}]
    return {"record.json": (json.dumps({"uid": uid, "pod": None, "logs": logs}).encode(), at)}


def make_interim(at):
    return {"interim.json": make_record(at)["record.json"]} | make_log_file()


def make_log_file(at=104, text=None):
    return {LOG_FILE: (gzip.compress(text or make_log("a")), at)}


def make_record_without_log(at):
    return make_record(at, file=None, problem="no answer")


def make_hung_requests(count):
    return {"failure_spans": {f"ns/other-{number}": [(100, 106)] for number in range(count)}}


def make_deleted_record(actor):
    return (
        make_record()
        | make_log_file()
        | {"deleted.json": (json.dumps({"by": actor}).encode(), 112)}
    )


@pytest.mark.parametrize(
    ("lifecycle", "objects", "snapshot_fields", "expected_error"),
    [
        (EXPIRED, make_record(110) | make_log_file(), {}, None),
        (EXPIRED, make_record(110.1) | make_log_file(), {}, "deleted before its record"),
        (EXPIRED, make_record() | make_log_file(110.1), {}, "deleted before its record"),
        (EXPIRED, {}, {}, "deleted before its record"),
        (replace(EXPIRED, rule="orphaned"), {}, {}, None),
        (replace(OVER_THRESHOLD, may_skip_archive=False), {}, {}, "deleted before its record"),
        (OVER_THRESHOLD, {}, {"lifetimes": [ProcessLifetime(90, math.inf, 1)]}, None),
        (
            OVER_THRESHOLD,
            {},
            {"lifetimes": [ProcessLifetime(90, math.inf, 0)]},
            "1 records were lost, and 0",
        ),
        # Killed before it observed the deletion. Counts are checked per process.
        (
            OVER_THRESHOLD,
            {},
            {"lifetimes": [ProcessLifetime(90, 112, 0), ProcessLifetime(112, math.inf, 0)]},
            None,
        ),
        (
            OVER_THRESHOLD,
            {},
            {"lifetimes": [ProcessLifetime(90, 130, 0), ProcessLifetime(130, 140, 1)]},
            "1 records were",
        ),
        (EXISTING, make_record(), {}, "incomplete record"),
        (
            EXISTING,
            make_record() | {LOG_FILE: (gzip.compress(make_log("a"))[:-4], 104)},
            {},
            "incomplete record",
        ),
        (EXISTING, {"interim.json": (b'{"uid": "a", ', 105)}, {}, "incomplete record"),
        (EXISTING, make_record() | make_log_file(106), {}, "record written before its log"),
        (EXISTING, make_record(uid="b") | make_log_file(), {}, "another pod's record"),
        (EXISTING, make_record() | make_log_file(text=make_log("b")), {}, "another pod's log"),
        (EXISTING, make_record() | make_log_file(text=make_log("a")[:30]), {}, "truncated log"),
        (EXISTING, make_record_without_log(105), {"failure_spans": FAILURE_SPANS}, None),
        (EXISTING, make_record_without_log(105), make_hung_requests(24), None),
        (EXISTING, make_record_without_log(105), make_hung_requests(23), "readable log is missing"),
        (EXISTING, make_record_without_log(103), make_hung_requests(24), "readable log is missing"),
        (EXISTING, make_record_without_log(105), {}, "readable log is missing"),
        (
            EXISTING,
            make_record_without_log(103),
            {"failure_spans": FAILURE_SPANS},
            "readable log is missing",
        ),
        (
            EXISTING,
            make_record_without_log(120),
            {"failure_spans": FAILURE_SPANS},
            "readable log is missing",
        ),
        (
            EXISTING,
            make_record_without_log(110),
            {"failure_spans": FAILURE_SPANS, "recovery_times": [105, 111]},
            None,
        ),
        (
            EXISTING,
            make_record_without_log(110),
            {"failure_spans": FAILURE_SPANS, "recovery_times": [108]},
            "readable log is missing",
        ),
        (
            replace(EXISTING, pod=replace(FINISHED_POD, unstarted_containers=("main",))),
            make_record_without_log(101),
            {},
            None,
        ),
        (
            replace(EXISTING, pod=replace(FINISHED_POD, unstarted_containers=("init",))),
            make_record_without_log(101),
            {},
            "readable log is missing",
        ),
        (REMEDIED, make_interim(110), {}, None),
        (REMEDIED, make_interim(110.1), {}, "remedy applied before its record"),
        (REMEDIED, make_record(115) | make_log_file(), {}, "remedy applied before its record"),
        (
            replace(REMEDIED, had_ended=True),
            make_interim(105),
            {},
            "remedy applied before its record",
        ),
        (replace(REMEDIED, had_ended=True), make_record() | make_log_file(), {}, None),
        (REMOVED, make_record_without_log(105), {}, None),
        (REMOVED, make_record_without_log(102), {}, "readable log is missing"),
        (EXPIRED, make_record_without_log(110), {}, "readable log is missing"),
        (EXPIRED, make_deleted_record("podgc"), {}, None),
        (EXPIRED, make_deleted_record("unknown"), {}, None),
        (EXPIRED, make_deleted_record("other"), {}, "podgc's deletion is attributed"),
        (REMOVED, make_deleted_record("other"), {}, None),
        (REMOVED, make_deleted_record("podgc"), {}, "podgc claims"),
        # A finalizer blocked the removal after podgc's delete.
        (REMOVED, make_deleted_record("podgc"), {"audited_uids": {"a"}}, None),
        (EXISTING, make_deleted_record("other"), {}, "recorded as deleted"),
    ],
)
def test_archive_content_must_match_pod_lifecycle(
    lifecycle, objects, snapshot_fields, expected_error
):
    files = {f"ns/pods/a/a/{name}": data for name, (data, _) in objects.items()}
    times = {f"ns/pods/a/a/{name}": at for name, (_, at) in objects.items()}

    violations = ArchiveChecker(
        {"a": lifecycle}, ArchiveSnapshot(files, times, **snapshot_fields)
    ).violations

    assert (
        any(text.startswith(expected_error) for _, text in violations)
        if expected_error
        else violations == []
    )


@pytest.mark.parametrize(
    ("newer_names", "outage", "may_skip_archive"),
    [
        ("bcd", (190, 210), True),
        ("bcd", (180, 198), False),
        ("bcd", (201, 210), False),
        ("bc", (190, 210), False),
    ],
)
def test_only_threshold_deletion_during_outage_may_skip_archive(
    newer_names, outage, may_skip_archive
):
    pods = [
        NO_TTL_POD,
        *make_newer_pods(NO_TTL_POD, newer_names, namespace="other"),
        *make_newer_pods(NO_TTL_POD, "e"),
    ]
    changes = [*make_creations(*pods), Change(99, 200, POD, "ns/a", None)]

    lifecycle = Checker(changes, RunLog(outages=[outage]), CAPS).lifecycles["a"]

    assert (lifecycle.is_deleted_by_podgc, lifecycle.may_skip_archive) == (True, may_skip_archive)
