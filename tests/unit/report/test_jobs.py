"""Kubernetes may delete a Job, and with it the pods, before podgc's TTL expires."""

import json

import pytest

from podgc.demo.objects import make_node
from podgc.util.time import format_time
from tests.support.objects import add_owner
from tests.support.planning import (
    DAY,
    HOUR,
    NOW,
    NOW_TEXT,
    encode_list,
    make_pod,
    run_cli,
    run_json_report,
)

POLICY_DUE_TIME = format_time(NOW - HOUR + DAY)


def make_batch_object(kind, name, spec, **status):
    metadata = {"name": name, "namespace": "default", "uid": f"uid-{name}"}
    return {"apiVersion": "batch/v1", "kind": kind, "metadata": metadata, "spec": spec} | {
        "status": status
    }


def make_job(name="j", result="Complete", ago=HOUR, **spec):
    ended = [{"type": result, "status": "True", "lastTransitionTime": format_time(NOW - ago)}]
    return make_batch_object(
        "Job", name, spec, conditions=ended, startTime=format_time(NOW - ago - 60)
    )


def explain_pod(owner_job, *others):
    """Return the headline, reason and dueAt of `explain`. Assert that `report` agrees."""
    data = encode_list(make_node(), add_owner(owner_job, make_pod("p")), *others)
    flags = "default/p", "-f", "-", "--now", NOW_TEXT, "--ttl-succeeded=1d"
    entry = json.loads(run_cli("explain", *flags, "-ojson", stdin=data).stdout)
    assert run_json_report(data, "--ttl-succeeded=1d")["pods"] == [entry]
    text = run_cli("explain", *flags, stdin=data).stdout
    headline = next(line for line in text.splitlines() if line.startswith("default/p"))
    return headline, entry["reason"], entry["dueAt"]


def test_unreadable_job_makes_due_time_an_upper_bound():
    headline, reason, due_at = explain_pod(make_job())
    assert headline == f"default/p is kept until {due_at} at the latest"
    assert "may delete the pod earlier" in reason
    assert due_at == POLICY_DUE_TIME


@pytest.mark.parametrize(
    ("ttl", "due_at"),
    [(2 * HOUR, format_time(NOW + HOUR)), (2 * DAY, POLICY_DUE_TIME), (None, POLICY_DUE_TIME)],
)
def test_due_time_is_the_earlier_of_job_ttl_and_policy_ttl(ttl, due_at):
    known = make_job(ttlSecondsAfterFinished=ttl)
    headline, reason, found = explain_pod(known, known)
    assert (headline, found) == (f"default/p is kept until {due_at}", due_at)
    assert ("ttlSecondsAfterFinished" in reason) is (due_at != POLICY_DUE_TIME)


def test_ttl_of_unfinished_job_has_not_started():
    running = make_job(result="Suspended", ttlSecondsAfterFinished=30)
    assert "once the Job has finished" in explain_pod(running, running)[1]


@pytest.mark.parametrize(
    ("spec", "expected_text"),
    [
        ({"schedule": "0 * * * *"}, "after 2 more successful runs: 2027-01-02T16:00:00Z"),
        ({"schedule": "0 1,2 * * *", "timeZone": "Asia/Tokyo"}, "2027-01-02T17:00:00Z"),
        ({"schedule": "@hourly", "successfulJobsHistoryLimit": 1}, "deletes the pod immediately"),
        ({"schedule": "@every 5m"}, "after 2 more successful runs."),
        ({"schedule": "@weekly"}, None),
    ],
)
def test_reason_names_cron_job_history_limit_if_it_applies_first(spec, expected_text):
    cron_job = make_batch_object("CronJob", "nightly", spec)
    runs = [
        make_job(),
        make_job("newer", ago=600),
        make_job("older", ago=DAY),
        make_job("bad", "Failed", ago=300),
    ]
    reason = explain_pod(runs[0], cron_job, *(add_owner(cron_job, run) for run in runs))[1]
    assert expected_text in reason if expected_text else "CronJob" not in reason
