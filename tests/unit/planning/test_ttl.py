"""Which TTL applies to a pod, and the time from which it counts."""

import pytest

from podgc.util.time import format_time
from tests.support.planning import (
    DAY,
    HOUR,
    NOW,
    ZERO_TTL_POLICY,
    build_report,
    get_deletions,
    get_entries,
    make_pod,
    set_status_write_time,
)

TRAINING_JOB = "PyTorchJob.kubeflow.org/render"


def test_rank_and_ttl_use_finish_time_not_creation_time():
    training = make_pod("training", age=120)
    training["metadata"]["creationTimestamp"] = format_time(NOW - 3 * DAY)
    short = make_pod("short", age=HOUR)
    assert get_deletions("threshold: 1", training, short) == {"short": "terminated"}
    assert get_deletions("ttl: {succeeded: 1d}", training, short) == {}


def test_min_age_counts_from_status_write_and_ttl_from_finish_time():
    late = set_status_write_time(make_pod("p", age=2 * HOUR), NOW - 59)
    entry = get_entries("ttl: {succeeded: 1h}", late)["p"]
    assert (entry.action, entry.due_at) == ("keep", format_time(NOW + 1))
    assert entry.finished_at == format_time(NOW - 2 * HOUR)
    assert get_deletions("ttl: {succeeded: 1h}", late, now=NOW + 1) == {"p": "ttl"}


@pytest.mark.parametrize("owner", [None, TRAINING_JOB])
def test_phase_write_time_replaces_a_future_finish_time(owner):
    fast = set_status_write_time(make_pod("fast", age=-DAY, owner=owner), NOW - HOUR)
    entry = get_entries("ttl: {succeeded: 1h}", fast)["fast"]
    assert (entry.rule, entry.finished_at) == ("ttl", format_time(NOW - HOUR))
    assert get_deletions("threshold: 1", fast, make_pod("newer", age=100)) == {"fast": "terminated"}
    assert get_entries("ttl: {succeeded: 2h}", fast)["fast"].due_at == format_time(NOW + HOUR)
    assert get_entries("ttl: {succeeded: 2d}", fast)["fast"].due_at == format_time(NOW + 3 * DAY)


def test_other_status_write_does_not_replace_a_future_finish_time():
    assert (
        get_deletions(
            ZERO_TTL_POLICY,
            set_status_write_time(make_pod("p", age=-DAY), NOW - HOUR, field="conditions"),
        )
        == {}
    )


@pytest.mark.parametrize(
    ("annotation", "override", "top", "limit"),
    [
        ("1m", "{disrupted: 2m, failed: 3m}", "{disrupted: 4m}", "podgc/ttl=1m (annotation)"),
        (None, "{disrupted: 2m, failed: 3m}", "{disrupted: 4m}", "ttl.disrupted=2m (override o)"),
        (None, "{failed: 3m}", "{disrupted: 4m}", "ttl.failed=3m (override o)"),
        (None, "{succeeded: 3m}", "{disrupted: 4m, failed: 5m}", "ttl.disrupted=4m (top level)"),
        (None, "{}", "{failed: 5m}", "ttl.failed=5m (top level)"),
        (None, "{failed: never}", "{disrupted: 4m}", "ttl.failed=never (override o)"),
        ("never", "{}", "{failed: 5m}", "podgc/ttl=never (annotation)"),
    ],
)
def test_most_specific_ttl_applies_and_reason_names_it(annotation, override, top, limit):
    text = f"ttl: {top}\noverrides: [{{name: o, match: {{namespaces: ['*']}}, ttl: {override}}}]"
    annotations = {"podgc/ttl": annotation} if annotation else {}
    entry = get_entries(text, make_pod("p", "Failed", reason="Evicted", annotations=annotations))[
        "p"
    ]
    assert limit in entry.reason
    assert entry.action == ("keep" if "never" in limit else "delete")


def test_requeue_time_is_next_expiry_or_end_of_wait():
    assert (
        build_report("ttl: {succeeded: 2h}", make_pod("a"), make_pod("b", age=10)).plan.requeue_at
        == NOW + HOUR
    )
    assert (
        build_report("threshold: 1", make_pod("a", age=20), make_pod("b", age=10)).plan.requeue_at
        == NOW + 40
    )
