"""Which override matches a pod, and what it changes."""

import pytest

from podgc.demo.objects import make_container_status
from podgc.util.time import format_time
from tests.support.planning import HOUR, NOW, ZERO_TTL_POLICY, get_deletions, get_entries, make_pod


def test_exclude_and_match_select_by_annotation():
    text = """
    exclude: {annotations: example.com/hold}
    overrides: [{match: {annotations: "tier in (a,b)"}, ttl: {succeeded: 0}}]
    """
    pods = (
        make_pod("held", node="gone", annotations={"example.com/hold": "see the ticket " * 99}),
        make_pod("matched", annotations={"tier": "a"}),
        make_pod("labelled", labels={"tier": "a"}),
    )
    assert get_deletions(text, *pods) == {"matched": "ttl"}


@pytest.mark.parametrize(
    ("kind", "matched"),
    [
        ("Job", {"plain", "volcano"}),
        ("job.BATCH", {"plain"}),
        ("Job.batch.volcano.sh", {"volcano"}),
    ],
)
def test_owner_kind_matches_with_or_without_api_group(kind, matched):
    text = f"overrides: [{{match: {{ownerKinds: [{kind}]}}, ttl: {{succeeded: 0}}}}]"
    pods = (
        make_pod("plain", owner="Job/a"),
        make_pod("volcano", owner="Job.batch.volcano.sh/b"),
        make_pod("bare"),
    )
    assert get_deletions(text, *pods).keys() == matched


def test_override_requires_all_its_keys_and_first_match_applies():
    text = """
    overrides:
      - match: {namespaces: ["ci-*"], selector: "app in (build),!canary", ownerKinds: [job],
                reasons: [oomkilled], exitCodes: [137]}
        ttl: {failed: 1m}
      - {match: {namespaces: [ci-2]}, ttl: {failed: never}}
    """

    def make_oom_killed_pod(name, code=137, why="OOMKilled", **changes):
        status = {"containerStatuses": [make_container_status("main", code, NOW - HOUR, why)]}
        fields = {"namespace": "ci-2", "labels": {"app": "build"}, "owner": "Job/j"} | changes
        return make_pod(name, "Failed", status=status, **fields)

    mismatches = [
        make_oom_killed_pod("namespace", namespace="prod-ci-1"),
        make_oom_killed_pod("label", labels={"app": "build", "canary": ""}),
        make_oom_killed_pod("kind", owner="Workflow/j"),
        make_oom_killed_pod("ownerless", owner=None),
        make_oom_killed_pod("reason", why="Error"),
        make_oom_killed_pod("code", code=1),
    ]
    assert get_deletions(text, make_oom_killed_pod("hit"), *mismatches) == {"hit": "ttl"}


def test_override_can_increase_min_age():
    text = ZERO_TTL_POLICY + "overrides: [{match: {selector: slow}, minAge: 2h}]"
    found = get_entries(text, make_pod("slow", labels={"slow": "1"}), make_pod("other"))
    assert (found["slow"].action, found["other"].action) == ("keep", "delete")
    assert "minAge=2h (override #1)" in found["slow"].reason
    assert found["slow"].due_at == format_time(NOW + HOUR)
