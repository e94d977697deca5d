"""The outcome and finish time of disrupted pods and of pods saved from a real kubelet."""

import pytest

from podgc.util.time import parse_time
from tests.support.planning import HOUR, get_deletions, get_entries, load_real_objects, make_pod

REAL_OBJECTS = load_real_objects()


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
@pytest.mark.parametrize(
    "status",
    [
        {"reason": "Terminated"},
        {"reason": "NodeShutdown"},
        {"reason": "Shutdown"},
        {"message": "Pod was terminated in response to imminent node shutdown."},
        {
            "conditions": [
                {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
            ]
        },
    ],
)
def test_shutdown_and_eviction_are_disrupted_in_either_phase(phase, status):
    assert get_entries("{}", make_pod("p", phase, status=status))["p"].outcome == "disrupted"


def test_false_disruption_target_condition_is_ignored():
    status = {"conditions": [{"type": "DisruptionTarget", "status": "False"}]}
    assert get_entries("{}", make_pod("p", status=status))["p"].outcome == "succeeded"


@pytest.mark.parametrize("name", ["job-sidecar-137-rszwd", "job-sidecar-143-vpkxb"])
def test_native_sidecar_exit_code_is_not_a_failure(name):
    overrides = """
    minAge: 0
    overrides:
      - {match: {exitCodes: [137, 143]}, ttl: {succeeded: 0}}
      - {match: {reasons: [Error]}, ttl: {succeeded: 0}}
    """
    entry = get_entries(overrides, REAL_OBJECTS[name])[name]
    assert (entry.outcome, entry.action) == ("succeeded", "keep")


def test_container_status_unknown_uses_the_eviction_time():
    evicted_at = parse_time("2027-01-02T14:46:24Z")
    assert (
        get_deletions("ttl: {failed: 1h}", REAL_OBJECTS["evicted"], now=evicted_at + HOUR - 1) == {}
    )
    assert get_deletions("ttl: {failed: 1h}", REAL_OBJECTS["evicted"], now=evicted_at + HOUR) == {
        "evicted": "ttl"
    }
