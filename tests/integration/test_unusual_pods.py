"""The controller with very large pods, unknown fields, and future timestamps."""

import time

from podgc.demo.objects import make_container, make_pod
from tests.support import proxy as faults


def make_large_pod(name, *phase, **options):
    container = make_container("main", env=[{"name": "BULK", "value": "x" * 1_500_000}])
    return make_pod(name, *phase, spec={"containers": [container]}, **options)


def test_pods_of_1_5_mb_are_listed_watched_and_deleted(harness):
    harness.seed_objects(make_large_pod("listed"), make_large_pod("huge-and-running", "Running"))
    harness.start_controller()

    harness.seed_objects(
        make_large_pod("watched"), make_large_pod("orphan", "Running", node="gone")
    )

    harness.assert_remaining_pods("huge-and-running")
    harness.wait_for_metric("podgc_pods_deleted_total", 4)
    assert harness.get_warnings("failed") == []


def test_unknown_json_fields_are_ignored_and_unknown_phase_is_unfinished(harness):
    # The API server drops fields that it does not know, so the proxy injects them.
    harness.inject(faults.force_json())
    for section in (b'"metadata":{', b'"status":{'):
        harness.inject(faults.rewrite(section, section + b'"novel":{"a":[1,null]},'))
    harness.inject(faults.rewrite(b'"status":{"novel":{"a":[1,null]},}', b'"status":{}'))
    harness.seed_objects(make_pod("listed"), make_pod("bogus", status={"phase": "Bogus"}))
    harness.start_controller()

    harness.seed_objects(
        make_pod("watched"),
        make_pod("lower-case", status={"phase": "succeeded"}),
        make_pod("none", None),
    )

    harness.assert_remaining_pods("bogus", "lower-case", "none")
    assert harness.get_warnings("failed") == []


def test_future_finish_time_postpones_deletion(harness):
    harness.start_controller()
    zero_ttl = {"podgc/ttl": "0"}
    finishes_at = time.monotonic() + 4

    harness.seed_objects(
        make_pod("in-a-moment", age=-5, annotations=zero_ttl),
        make_pod("next-year", age=-365 * 86400, annotations=zero_ttl),
        make_pod("year-9999", now=253402300799, age=0, annotations=zero_ttl),
    )

    harness.assert_remaining_pods("next-year", "year-9999")
    assert harness.proxy.get_requests(name="in-a-moment")[0].received_at >= finishes_at
