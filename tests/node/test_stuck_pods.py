"""`make test-node`: stuck pod detection and remedies on pods that a real kubelet runs."""

import json
import time

import pytest

from podgc.demo.processes import wait_until
from podgc.util.time import format_time, parse_time
from tests.node.remedies import get_container_status, run_remedies
from tests.node.stuck_workloads import LISTED_FINALIZER, StuckWorkloads

pytestmark = pytest.mark.system

MINUTE, HOUR = 60, 3600
# By case: (cause, seconds until the pod counts as stuck). All other pods are healthy.
STUCK_CASES = {
    "init": ("init", 0),
    "native": ("init", 0),
    "init-recovered": ("init", 0),
    "meshed": ("sidecar", 5 * MINUTE),
    "listed-finalizer": ("finalizer", 5 * MINUTE),
    "unlisted-finalizer": ("finalizer", 5 * MINUTE),
    "busy": ("kubelet", 5 * MINUTE),
    "pull": ("cannot-start", 15 * MINUTE),
    "pull-server": ("cannot-start", 15 * MINUTE),
    "config": ("cannot-start", 15 * MINUTE),
    "dead": ("dead", 15 * MINUTE),
    "volume": ("cannot-start", HOUR),
    "too-big": ("unschedulable", HOUR),
    "crashing": ("crash-loop", HOUR),
    "unknown-sidecar": ("sidecar", HOUR),
    "init-hung": ("init", 6 * HOUR),
    "rebooted": ("init", 6 * HOUR),
}
HEURISTIC_CASES = {"init-recovered", "unknown-sidecar", "init-hung", "rebooted"}
# These pods are unscheduled or finished, so they reserve no resources.
CASES_WITHOUT_RESERVATION = {"too-big", "listed-finalizer", "unlisted-finalizer", "busy"}
REMEDIED_CASES = {
    "init",
    "native",
    "meshed",
    "listed-finalizer",
    "pull",
    "config",
    "volume",
    "too-big",
    "crashing",
}
REMEDIES = [
    *(
        {"cause": c, "after": "1m"}
        for c in ("cannot-start", "unschedulable", "init", "crash-loop", "sidecar")
    ),
    {"cause": "finalizer", "after": "1m", "finalizers": [LISTED_FINALIZER]},
]


@pytest.fixture(scope="module")
def workloads(shared_node):
    shared_node.create_namespace("stuck")
    with StuckWorkloads(shared_node, "stuck").create() as created:
        yield created
    shared_node.request("DELETE", "/api/v1/namespaces/stuck")


def get_stuck_rows(workloads, clock_offset):
    """Return the stuck rows by pod name, from a report during which no container changed state."""

    def get_container_states(pods):
        statuses = [
            get_container_status(p, name)
            for p in pods.values()
            for name in ("main", "setup", "side")
        ]
        return [(status["restartCount"], list(status["state"])) for status in statuses]

    def try_report():
        before, now = workloads.wait_until_stable(), format_time(time.time() + clock_offset)
        result = workloads.node.run_podgc(
            "report", "-n", workloads.namespace, "-o", "json", "--now", now
        )
        is_unchanged = get_container_states(before) == get_container_states(workloads.list_pods())
        return is_unchanged and json.loads(result.stdout)

    return {row["name"]: row for row in wait_until(try_report, 120)["pods"] if row["stuck"]}


@pytest.mark.parametrize("clock_offset", [6 * MINUTE, 16 * MINUTE, HOUR + MINUTE, 7 * HOUR])
def test_report_lists_exactly_the_pods_stuck_past_their_timeout(workloads, clock_offset):
    rows = get_stuck_rows(workloads, clock_offset)

    expected = {
        name: cause for name, (cause, timeout) in STUCK_CASES.items() if timeout < clock_offset
    }
    assert {name: row["stuck"] for name, row in rows.items()} == expected
    assert {
        name for name, row in rows.items() if "a guess" in row["remedy"]
    } == HEURISTIC_CASES & set(expected)
    assert {name: (row["gpus"], row["cpu"], row["memoryBytes"]) for name, row in rows.items()} == {
        name: (0, 0, 0) if name in CASES_WITHOUT_RESERVATION else (1, 0.01, 8 * 2**20)
        for name in expected
    }


def test_remedies_delete_exactly_the_matching_pods(workloads):
    def assert_remedied(expected, now, remedies):
        before = workloads.list_pods()
        with run_remedies(workloads.node, workloads.namespace, now, remedies) as get_log_lines:
            after = workloads.wait_for(lambda pods: not pods.keys() & expected)
            lines = get_log_lines("pod deleted") + get_log_lines("pod released")
        assert {x["pod"]: x["stuck"] for x in lines} == {
            name: STUCK_CASES[name][0] for name in expected
        }
        assert get_identities(after) == {
            c: i for c, i in get_identities(before).items() if c not in expected
        }

    # Read from the report, because a pod's conditions can change 1 s after its container exits.
    died_at = parse_time(get_stuck_rows(workloads, HOUR)["dead"]["stuckSince"])
    assert_remedied(REMEDIED_CASES, time.time() + 7 * HOUR, REMEDIES)
    # With the clock hours ahead, the Deployment's pod would look dead after each of its exits.
    assert_remedied({"dead"}, died_at + 15 * MINUTE, [{"cause": "dead", "after": "1m"}])


def get_identities(pods):
    """Return (UID, deletionTimestamp) by case, which changes if a pod is deleted or replaced."""
    metadata = {case: pod["metadata"] for case, pod in pods.items()}
    return {case: (m["uid"], m.get("deletionTimestamp")) for case, m in metadata.items()}
