"""The state of an install, as derived from its Lease."""

import json

import msgspec

from podgc import __version__
from podgc.controller.attempt import BlockReason
from podgc.installation.client import InstallName, LeaseSnapshot
from podgc.installation.lease_annotations import BRAKED, STATUS, STOPPED, InstallPhase
from podgc.installation.status import InstallState
from podgc.kube.leader_election import Lease
from podgc.util.time import format_time

NOW = 1_800_000_000


def make_state(annotations):
    spec = {"holderIdentity": "replica", "leaseDurationSeconds": 15, "renewTime": format_time(NOW)}
    lease = msgspec.convert({"metadata": {"annotations": annotations}, "spec": spec}, Lease)
    return InstallState(InstallName("podgc", "podgc"), LeaseSnapshot(lease, NOW))


def encode_status(**fields):
    status = {"leader": "replica", "version": __version__, "state": "live", "backlog": 0}
    return json.dumps(status | {"scope": "all namespaces", "hash": "0123abcd"} | fields)


def test_each_block_reason_with_nonzero_count_is_described():
    blocked = {"cache-stale": 1200, "stopped": 0, "future-reason": 1}
    known, unknown = make_state({STATUS: encode_status(blocked=blocked)}).describe_blocked_pods()
    assert known.startswith("Deletion of 1,200 due pods is blocked (cache-stale): no recent")
    assert unknown == "Deletion of 1 due pod is blocked (future-reason)."


def test_leader_without_plan_is_described_as_not_synced():
    (sentence,) = make_state({STATUS: encode_status(backlog=None)}).describe_blocked_pods()
    assert "caches are not synced" in sentence


def test_status_without_blocked_key_is_accepted():
    assert make_state({STATUS: encode_status()}).status.blocked == {}


def test_status_of_previous_leader_is_ignored():
    state = make_state({STATUS: encode_status(leader="previous", blocked={"braked": 1})})
    assert (state.status, list(state.describe_blocked_pods())) == (None, [])


def test_leader_without_status_is_still_braked_and_not_confirmed_stopped():
    state = make_state({BRAKED: "0123abcd", STOPPED: format_time(NOW)})
    assert (state.phase, state.awaits_approval) == (InstallPhase.LIVE, True)
    assert "has not written its status" in next(state.describe())


def test_every_block_reason_of_the_controller_has_a_description():
    # NOT_SELECTED occurs only in a sweep, which writes no status.
    reasons = set(BlockReason) - {BlockReason.NOT_SELECTED}
    state = make_state({STATUS: encode_status(blocked=dict.fromkeys(reasons, 1))})
    assert ["): " in text for text in state.describe_blocked_pods()] == [True] * len(reasons)
