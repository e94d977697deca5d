"""TTLs and caps skip a finished pod of an untrusted owner kind, which may recreate the pod."""

import re
from pathlib import Path

import pytest

from podgc.demo.objects import make_node
from podgc.pods.integrations import TRUSTED_OWNER_KINDS
from podgc.policy.scope import Scope
from tests.support.objects import make_namespace
from tests.support.planning import (
    DAY,
    NOW_TEXT,
    build_report,
    encode_list,
    get_deletions,
    get_entries,
    load_policy,
    make_pod,
    run_cli,
)

UNTRUSTED_OWNER = "Sandbox.agents.example.com/task"
TTL_POLICY = "ttl: {succeeded: 10m, failed: 10m}\n"


@pytest.mark.parametrize("policy", [TTL_POLICY, "maxPerOwner: 1", "maxPerNamespace: 1"])
@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
def test_ttl_and_caps_skip_pods_with_untrusted_owner(policy, phase):
    pods = [
        make_pod(f"p{index}", phase, owner=UNTRUSTED_OWNER, age=30 * DAY + index)
        for index in range(3)
    ]
    assert get_deletions(policy, *pods) == {}
    assert "p2" in get_deletions(f"{policy}\ntrustedOwnerKinds: [Sandbox]", *pods)
    entry = get_entries(policy, *pods)["p2"]
    assert (entry.due_at, entry.stuck) == (None, None)
    assert "Sandbox.agents.example.com is not in trustedOwnerKinds" in entry.reason


def test_pod_with_untrusted_owner_does_not_count_toward_namespace_cap():
    pods = (
        make_pod("untrusted", owner=UNTRUSTED_OWNER, age=100),
        make_pod("newer", age=200),
        make_pod("older", age=300),
    )
    assert get_deletions("maxPerNamespace: 1", *pods) == {"older": "namespace-cap"}


def test_pod_with_untrusted_owner_and_running_sibling_is_not_stuck():
    pods = (
        make_pod("done", owner=UNTRUSTED_OWNER, age=30 * DAY),
        make_pod("running", "Running", owner=UNTRUSTED_OWNER),
    )
    assert get_entries(TTL_POLICY, *pods)["done"].stuck is None


@pytest.mark.parametrize(
    ("policy", "phase", "fields", "expected_rule"),
    [
        (TTL_POLICY, "Failed", {"reason": "Evicted"}, "ttl"),
        (TTL_POLICY, "Failed", {"spec": {"restartPolicy": "Always"}}, "ttl"),
        (TTL_POLICY, "Succeeded", {"node": "absent"}, "orphaned"),
        ("threshold: 1", "Succeeded", {}, "terminated"),
    ],
)
def test_untrusted_owner_does_not_block_disrupted_orphaned_or_threshold_deletion(
    policy, phase, fields, expected_rule
):
    pods = (
        make_pod("p", phase, owner=UNTRUSTED_OWNER, age=DAY, **fields),
        make_pod("newest", age=100),
    )
    assert get_deletions(policy, *pods) == {"p": expected_rule}


@pytest.mark.parametrize(
    ("policy", "annotations", "is_trusted"),
    [
        ("trustedOwnerKinds: ['*']", {}, True),
        ("trustedOwnerKinds: [' sandbox.AGENTS.example.com ']", {}, True),
        ("trustedOwnerKinds: [Sandbox.other.example.com]", {}, False),
        ("overrides: [{match: {ownerKinds: [Sandbox]}}]", {}, True),
        ("overrides: [{match: {ownerKinds: [Sandbox], namespaces: [other]}}]", {}, False),
        ("overrides: [{match: {namespaces: [default]}, waitForOwner: false}]", {}, True),
        ("overrides: [{match: {namespaces: [default]}, ttl: {succeeded: 5m}}]", {}, False),
        ("", {"podgc/ttl": "1m"}, True),
        ("", {"podgc/ttl-succeeded": "1m"}, True),
        ("", {"podgc/ttl-failed": "1m"}, False),
        ("maxTtl: 1m", {"podgc/ttl": "never"}, False),
        ("maxTtl: 1m", {"podgc/ttl": "soon"}, False),
        ("maxPerNamespace: 1", {"podgc/ttl": "never"}, False),
        ("overrides: [{match: {selector: '!a'}, annotations: false}]", {"podgc/ttl": "1m"}, False),
    ],
)
def test_policy_and_pod_annotations_determine_owner_trust(policy, annotations, is_trusted):
    pods = (
        make_pod("p", owner=UNTRUSTED_OWNER, age=DAY, annotations=annotations),
        make_pod("newest", age=100),
    )
    assert get_deletions(TTL_POLICY + policy, *pods) == ({"p": "ttl"} if is_trusted else {})


def test_namespace_ttl_does_not_make_owner_trusted():
    assert (
        get_deletions(
            "{}",
            make_namespace("default", {"podgc/ttl": "1m"}),
            make_pod("p", owner=UNTRUSTED_OWNER),
        )
        == {}
    )


@pytest.mark.parametrize(
    ("kind", "is_trusted"),
    [
        ("TaskRun.tekton.dev", True),
        ("SparkApplication.sparkoperator.k8s.io", True),
        ("TFJob.kubeflow.org", True),
        ("RayCluster.ray.io", True),
        ("flyteworkflow.flyte.lyft.com", True),
        ("GameServer.agones.dev", True),
        ("EphemeralRunner.actions.github.com", True),
        ("Job.batch.volcano.sh", False),
        ("MPIJob.kubeflow.org", False),
        ("Runner.actions.summerwind.dev", False),
        ("TaskRun.example.com", False),
    ],
)
def test_default_owner_trust_depends_on_kind_and_api_group(kind, is_trusted):
    assert bool(get_deletions(TTL_POLICY, make_pod("p", owner=f"{kind}/a"))) is is_trusted


def test_docs_cite_a_source_for_each_built_in_trusted_kind():
    page = (Path(__file__).parents[3] / "docs/integrations.md").read_text()
    table = page.partition("## Trusted owner kinds")[2].partition("These kinds are not")[0]
    rows = [line.split("|") for line in table.splitlines() if re.search(r" `[0-9a-f]{7,}`", line)]
    assert {kind for row in rows for kind in re.findall(r"`(.+?)`", row[1])} == TRUSTED_OWNER_KINDS


def test_pod_with_multikueue_origin_label_is_kept():
    assert (
        get_deletions(
            TTL_POLICY, make_pod("p", labels={"kueue.x-k8s.io/multikueue-origin": "manager"})
        )
        == {}
    )


def test_report_counts_untrusted_pods_by_kind_and_suggests_valid_policy():
    pods = (
        make_pod("a", owner=UNTRUSTED_OWNER),
        make_pod("b", owner=UNTRUSTED_OWNER),
        make_pod("c", owner="Run.example.com/c"),
    )
    result = build_report(TTL_POLICY + "trustedOwnerKinds: [Other]", *pods)
    counts = {"Sandbox.agents.example.com": 2, "Run.example.com": 1}
    assert result.build_summary()["keepUntrustedByKind"] == counts
    (note,) = (note.text for note in result.notes if "trustedOwnerKinds" in note.text)
    assert "2 of Sandbox.agents.example.com, 1 of Run.example.com" in note
    suggested_policy = note[note.index("trustedOwnerKinds") :]
    assert load_policy(suggested_policy).trusted_owner_kinds == ("Other", *counts)
    assert get_deletions(TTL_POLICY + suggested_policy, *pods).keys() == {"a", "b", "c"}


def test_suggested_policy_omits_wildcard_kind_from_owner_reference():
    notes = build_report(
        TTL_POLICY, make_pod("p", owner="*/a"), make_pod("q", owner=UNTRUSTED_OWNER)
    ).notes
    assert any(
        note.text.endswith('trustedOwnerKinds: ["Sandbox.agents.example.com"]') for note in notes
    )


def test_explain_lists_skipped_rules_and_suggests_trusted_owner_kinds():
    data = encode_list(make_node(), make_pod("p", owner=UNTRUSTED_OWNER))
    flags = "-f", "-", "--now", NOW_TEXT, "--ttl-succeeded=1m"
    text = " ".join(run_cli("explain", "default/p", *flags, stdin=data).stdout.split())
    assert "ttl skipped: the owner's kind is not trusted" in text
    assert 'trustedOwnerKinds: ["Sandbox.agents.example.com"]' in text


def test_empty_trusted_owner_kinds_does_not_change_approval_hash():
    policies = "{}", "trustedOwnerKinds: []", "trustedOwnerKinds: [A]"
    default, empty, other = (
        load_policy(policy).compute_approval_hash(Scope()) for policy in policies
    )
    assert default == empty != other


def test_owner_kind_override_with_ttl_never_does_not_enable_caps():
    policy = "maxPerNamespace: 1\n"
    policy += "overrides: [{match: {ownerKinds: [Sandbox]}, ttl: {succeeded: %s}}]"
    pods = (
        make_pod("older", owner=UNTRUSTED_OWNER),
        make_pod("newer", owner=UNTRUSTED_OWNER, age=100),
    )
    assert get_deletions(policy % "never", *pods) == {}
    assert get_deletions(policy % "9d", *pods) == {"older": "namespace-cap"}
