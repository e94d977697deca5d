"""Pods with a grace period of 0 that the API server did not remove."""

import pytest

from tests.support.planning import get_deletions, get_entries, make_pod


@pytest.mark.parametrize(
    ("text", "expected_rule"),
    [
        ("ttl: {succeeded: 30m}", "ttl"),
        ("maxPerOwner: 1", "owner-cap"),
        ("maxPerNamespace: 1", "namespace-cap"),
        ("threshold: 1", "terminated"),
    ],
)
def test_matching_rule_completes_an_interrupted_delete(text, expected_rule):
    newer = make_pod("newer", owner="Job/a", age=100)
    assert get_deletions(text, newer, make_pod("p", owner="Job/a", grace=0)) == {"p": expected_rule}
    for fields in ({"finalizers": ["example.com/hold"]}, {"labels": {"podgc/keep": "true"}}):
        assert get_deletions(text, newer, make_pod("p", owner="Job/a", grace=0, **fields)) == {}


def test_unmatched_interrupted_delete_does_not_count_toward_a_cap():
    assert (
        get_deletions("threshold: 1", make_pod("interrupted", age=100, grace=0), make_pod("older"))
        == {}
    )


def test_unmatched_interrupted_delete_is_stuck_and_advice_has_force_delete():
    entry = get_entries("{}", make_pod("interrupted", grace=0))["interrupted"]
    assert entry.stuck == "kubelet"
    assert "--force --grace-period=0" in entry.remedy
