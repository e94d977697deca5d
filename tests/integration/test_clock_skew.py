"""Clock skew. The proxy shifts the Date header, and pod timestamps use the shifted clock."""

import json
import time

import pytest

from podgc.demo.objects import make_pod
from tests.support import proxy as faults
from tests.support.fault_harness import CONTROL_PODS, POLICY

HOUR_SECONDS = 3600


@pytest.fixture
def server_now(harness):
    """This machine runs an hour ahead of the API server."""
    harness.inject(faults.shift_date(-HOUR_SECONDS))
    return time.time() - HOUR_SECONDS


def test_fast_local_clock_does_not_expire_ttl_early(harness, server_now):
    harness.seed_objects(make_pod("young", now=server_now, age=60), make_pod("old", now=server_now))

    harness.start_controller()

    harness.wait_for_warning("clock")
    assert harness.podgc.get_metric("podgc_clock_skew_seconds") == pytest.approx(
        HOUR_SECONDS, abs=10
    )
    harness.cluster.wait_for_pods(CONTROL_PODS | {"young"})
    due_at = time.monotonic() + 3
    harness.seed_objects(
        make_pod("soon", now=time.time() - HOUR_SECONDS, age=0, annotations={"podgc/ttl": "4s"})
    )
    harness.assert_remaining_pods("young")
    assert harness.proxy.get_requests(name="soon")[0].received_at >= due_at


def test_fast_local_clock_does_not_shorten_min_age(harness, server_now):
    zero_ttl = {"podgc/ttl": "0"}
    harness.seed_objects(
        make_pod("young", now=server_now, age=60, annotations=zero_ttl),
        make_pod("young-orphan", now=server_now, age=60, node="gone"),
        make_pod("old", now=server_now, annotations=zero_ttl),
    )

    harness.start_controller("--min-age=10m")

    harness.assert_remaining_pods("young", "young-orphan")


def test_report_and_sweep_use_api_server_clock(harness, server_now):
    harness.seed_objects(make_pod("young", now=server_now, age=60), make_pod("old", now=server_now))

    report = harness.cluster.run_podgc(
        "report", "-ojson", *POLICY, kubeconfig=harness.proxy.write_kubeconfig()
    )
    result = harness.run_sweep()

    listed = json.loads(report.stdout)["pods"]
    assert [entry["name"] for entry in listed if entry["action"] == "delete"] == ["old"]
    assert result.returncode == 0, result.stderr
    assert harness.cluster.list_pod_names() == CONTROL_PODS | {"young"}


def test_future_date_header_does_not_expire_ttl_early(harness):
    harness.inject(faults.shift_date(24 * HOUR_SECONDS))
    harness.seed_objects(make_pod("young", age=60), make_pod("old"))

    harness.start_controller()

    harness.assert_remaining_pods("young")
