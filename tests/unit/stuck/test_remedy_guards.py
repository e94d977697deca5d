"""The guards of remedies, and container restart rules."""

import pytest

from podgc.demo.objects import make_container, make_container_status
from podgc.util.time import format_time
from tests.support.guarded_pods import (
    POLICY,
    make_down_node,
    make_guard_cases,
    make_restart_rule,
    set_backoff,
    set_restart_policy,
)
from tests.support.planning import DAY, HOUR, NOW, convert_object, get_entries, make_pod
from tests.support.stuck_pods import (
    StuckPodFactory,
    make_backoff_status,
    make_job_options,
    make_waiting_status,
)

STUCK, CASES = StuckPodFactory(NOW), make_guard_cases(NOW)


def get_entry(item):
    return get_entries(POLICY, item, make_down_node(NOW)).get(item["metadata"]["name"])


@pytest.mark.parametrize(("item", "cause", "skip_reason"), CASES.values(), ids=CASES)
def test_remedy_deletes_only_unguarded_pods(item, cause, skip_reason):
    entry = get_entry(item)
    assert (entry.stuck, entry.action) == (cause, "keep" if skip_reason else "delete")
    if skip_reason:
        assert (entry.due_at, skip_reason in entry.reason) == (None, True)


def test_recent_failures_of_another_container_delay_cannot_start_remedy():
    statuses = [
        make_backoff_status("trainer", 300, NOW - 10),
        make_waiting_status("exporter", "ImagePullBackOff"),
    ]
    item = set_backoff(STUCK.make_pod("p", "Pending", DAY, statuses, restart="OnFailure"), "20s")
    entry = get_entry(item)
    assert (entry.stuck, entry.action) == ("cannot-start", "keep")
    assert entry.due_at == format_time(NOW - 10 + 2 * HOUR)


def test_init_container_duration_does_not_count_against_failure_streak():
    item = STUCK.make_crash_loop(3 * DAY, 40)
    item["spec"]["initContainers"] = [make_container("download")]
    assert get_entry(item).action == "keep"
    item["status"]["initContainerStatuses"] = [make_container_status("download", 0, NOW - 3 * HOUR)]
    assert get_entry(item).action == "delete"


@pytest.mark.parametrize(("backoff", "expected"), [(0, "keep"), (160, "keep"), (302, "delete")])
def test_backoff_of_terminated_container_is_gap_between_its_runs(backoff, expected):
    status = make_backoff_status("main", 300, NOW - 15 - backoff)
    status["state"] = make_backoff_status("main", 300, NOW - 10)["lastState"]
    item = STUCK.make_pod("p", "Running", DAY, [status], restart="OnFailure")
    assert get_entry(item).action == expected


@pytest.mark.parametrize(
    ("pod_policy", "own_policy", "rules", "exit_code", "is_restarted"),
    [
        ("Never", "Never", [make_restart_rule(0)], 0, True),
        ("Never", "Never", [make_restart_rule(42)], 42, True),
        ("Never", "Never", [make_restart_rule(42)], 1, False),
        ("Never", "Never", [make_restart_rule(42, operator="NotIn")], 0, True),
        ("Never", "Never", [make_restart_rule(42, operator="NotIn")], 42, False),
        ("Never", "Never", [make_restart_rule(1), make_restart_rule(2)], 2, True),
        ("Never", "Never", [make_restart_rule(1, operator="Other")], 1, False),
        ("Never", "Never", [make_restart_rule(0, action="RestartAllContainers")], 0, True),
        ("Never", "OnFailure", [make_restart_rule(42)], 1, True),
        ("Never", "Always", [], 0, True),
        ("OnFailure", "Never", [], 1, False),
        ("Always", "OnFailure", [], 0, False),
    ],
)
def test_restart_follows_rules_then_container_policy(
    pod_policy, own_policy, rules, exit_code, is_restarted
):
    item = STUCK.make_sidecar(DAY, "istio-proxy", code=exit_code, restart=pod_policy)
    entry = get_entry(set_restart_policy(item, own_policy, *rules))
    assert entry.stuck == ("dead" if is_restarted else "sidecar")


def test_job_pod_restarted_on_exit_code_0_is_kept():
    item = STUCK.make_sidecar(DAY, "istio-proxy", **make_job_options())
    assert get_entry(set_restart_policy(item, "Never", make_restart_rule(0))).action == "keep"


def test_pending_restart_of_all_containers_prevents_sidecar_remedy():
    item = STUCK.make_sidecar(DAY, "istio-proxy", "shipper", **make_job_options())
    item["status"]["containerStatuses"][2] = make_container_status("shipper", 88, NOW - DAY)
    set_restart_policy(item, "Never", make_restart_rule(88, action="RestartAllContainers"), index=2)
    entry = get_entry(item)
    assert (entry.stuck, entry.action) == ("dead", "keep")


def test_loop_caused_by_restart_rule_is_crash_loop():
    item = STUCK.make_crash_loop(DAY, 300, restart="Never")
    assert get_entry(set_restart_policy(item, "Never", make_restart_rule(1))).stuck == "crash-loop"


@pytest.mark.parametrize(
    ("pod_policy", "own_policies", "expected"),
    [
        ("Always", ["Never"], "succeeded"),
        ("Always", ["OnFailure", "Never"], "succeeded"),
        ("Always", ["Never", None], "disrupted"),
        ("Never", ["Always"], "disrupted"),
        ("Never", [None, "Always"], "succeeded"),
    ],
)
def test_outcome_follows_container_restart_policies(pod_policy, own_policies, expected):
    containers = [make_container(f"c{i}", restartPolicy=own) for i, own in enumerate(own_policies)]
    item = make_pod("p", spec={"restartPolicy": pod_policy, "containers": containers})
    assert convert_object(item).termination.outcome == expected
