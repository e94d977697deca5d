"""The brake's decisions. tests/integration/test_brake_and_stop.py uses a real Lease."""

from collections import Counter

import pytest

from podgc.controller.brake import LeaseControls
from podgc.controller.deletion_queue import DeletionQueue
from podgc.installation.lease_annotations import (
    APPROVED,
    BRAKED,
    LAST_LIVE,
    STOPPED,
    parse_leader_status,
)
from podgc.model import Rule
from podgc.planning.index import ClusterIndex
from podgc.policy.scope import Scope
from tests.support.planning import load_policy

POLICY = "{brake: 5, ttl: {failed: 7m}}"
NEW, OLD = load_policy(POLICY).compute_approval_hash(Scope()), "0ld0ld00"


def make_controls(due, policy=POLICY, namespace=None, **options):
    """`due` is the number of due pods by rule, or None without a complete plan."""
    queue = DeletionQueue([])
    set_due(queue, due)
    return LeaseControls(
        ClusterIndex(load_policy(policy), Scope(namespace)), queue, **options
    ), queue


def set_due(queue, due):
    queue.count_due = lambda: None if due is None else Counter(due)


@pytest.mark.parametrize(
    ("annotations", "due", "state", "last_live"),
    [
        ({}, {Rule.TTL: 6}, "live", NEW),
        ({LAST_LIVE: NEW}, {Rule.TTL: 6}, "live", NEW),
        ({LAST_LIVE: NEW, BRAKED: OLD}, {Rule.TTL: 6}, "live", NEW),
        ({LAST_LIVE: OLD}, {Rule.TTL: 5, Rule.ORPHANED: 99}, "live", NEW),
        ({LAST_LIVE: OLD}, {Rule.TTL: 3, Rule.STUCK: 3}, "braked", OLD),
        ({LAST_LIVE: OLD, BRAKED: NEW}, {Rule.TTL: 1}, "braked", OLD),
        ({LAST_LIVE: OLD, BRAKED: NEW, APPROVED: OLD}, {Rule.TTL: 6}, "braked", OLD),
        ({LAST_LIVE: OLD, BRAKED: NEW, APPROVED: NEW}, {Rule.TTL: 6}, "live", NEW),
        ({LAST_LIVE: OLD, STOPPED: "now"}, {}, "stopped", OLD),
    ],
)
def test_brake_state_follows_annotations_and_due_count(annotations, due, state, last_live):
    controls, _ = make_controls(due)
    assert controls.brake_reason

    written = controls.update_annotations(annotations, "me")

    assert (parse_leader_status(written).state, written[LAST_LIVE]) == (state, last_live)
    assert bool(controls.brake_reason) == (state != "live")
    assert state != "live" or not written.keys() & {APPROVED, BRAKED}


def test_new_settings_wait_for_first_complete_plan_unless_preapproved():
    waiting, queue = make_controls(None, approved_hash=OLD)
    approved, _ = make_controls(None, approved_hash=NEW)
    assert [
        c.update_annotations({LAST_LIVE: OLD}, "me")[LAST_LIVE] for c in (waiting, approved)
    ] == [OLD, NEW]
    assert (waiting.brake_reason, approved.brake_reason) == ("brake-undecided", None)
    set_due(queue, {})
    assert waiting.brake_reason
    waiting.evaluate_brake()
    assert not waiting.brake_reason


def test_replica_that_lost_the_election_evaluates_brake_again_as_leader():
    controls, queue = make_controls({Rule.TTL: 5})
    never_written = controls.update_annotations({LAST_LIVE: OLD}, "me")
    assert never_written[LAST_LIVE] == NEW
    set_due(queue, {Rule.TTL: 6})
    assert (
        parse_leader_status(controls.update_annotations({LAST_LIVE: OLD}, "me")).state == "braked"
    )


def test_new_leader_reports_inherited_brake_before_its_first_plan():
    controls, _ = make_controls(None)
    written = controls.update_annotations({LAST_LIVE: OLD, BRAKED: NEW}, "me")
    assert parse_leader_status(written).state == "braked"


def make_archive_controls(keep, address="s3://b/a", namespace=None, approved=None):
    policy = f"{{brake: 5, archive: {{keep: {keep}}}}}"
    return make_controls({}, policy, namespace, approved_hash=approved, archive_address=address)[0]


def run_until_live(controls, annotations):
    written = controls.update_annotations(annotations, "previous")
    controls.set_expired_records(0)
    return controls.update_annotations(written, "previous")


@pytest.mark.parametrize(
    ("previous", "current", "is_braked"),
    [
        (("7d",), ("7d",), False),
        (("7d",), ("8d",), False),
        (("7d",), ("never",), False),
        (("7d",), ("7d", "s3://b/a", "team"), False),
        (("7d",), ("7m",), True),
        (("never",), ("7d",), True),
        (("7d",), ("8d", "s3://b/other"), True),
        (("7d", "s3://b/a", "team"), ("7d",), True),
    ],
)
def test_only_a_stricter_keep_waits_for_the_record_count(previous, current, is_braked):
    controls = make_archive_controls(*current)
    written = controls.update_annotations(
        run_until_live(make_archive_controls(*previous), {}), "me"
    )
    assert (controls.needs_record_count, controls.brake_reason) == (
        (True, "brake-undecided") if is_braked else (False, None)
    )

    controls.set_expired_records(6)

    status = parse_leader_status(controls.update_annotations(written, "me"))
    assert (status.state, status.expired_records) == (
        ("braked", 6) if is_braked else ("live", None)
    )


def test_archive_annotation_is_ignored_after_0_2_0_ran_other_settings():
    longer_hash = run_until_live(make_archive_controls("30d"), {})[LAST_LIVE]
    rolled_back = run_until_live(make_archive_controls("1d"), {}) | {LAST_LIVE: longer_hash}
    same, shorter = make_archive_controls("30d", "s3://b/other"), make_archive_controls("7d")

    for controls in (same, shorter):
        controls.update_annotations(rolled_back, "me")

    assert (same.brake_reason, shorter.brake_reason) == (None, "brake-undecided")


def test_approved_policy_covers_a_shorter_keep():
    approved = run_until_live(make_archive_controls("7m"), {})[LAST_LIVE]
    controls = make_archive_controls("7m", approved=approved)

    controls.update_annotations(run_until_live(make_archive_controls("7d"), {}), "me")

    assert not controls.brake_reason
