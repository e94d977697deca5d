"""`podgc/keep`, `exclude`, and the protections that apply only to retention."""

import pytest

from podgc.demo.objects import make_node
from tests.support.generated import ROOT
from tests.support.planning import DAY, ZERO_TTL_POLICY, get_deletions, get_entries, make_pod

KEEP = {"podgc/keep": "true"}
ARGO = {"argocd.argoproj.io/tracking-id": "app:/Pod:default/p"}
FLUX = {"kustomize.toolkit.fluxcd.io/name": "apps"}
INSTANCE = {"app.kubernetes.io/instance": "app"}


@pytest.mark.parametrize(
    "example", sorted(ROOT.glob("examples/policies/*.yaml")), ids=lambda p: p.stem
)
def test_example_policies_exclude_openshift_namespaces(example):
    old = {"phase": "Failed", "reason": "Evicted", "age": 30 * DAY}
    pods = make_pod("installer", namespace="openshift-etcd", **old), make_pod("other", **old)
    assert get_deletions(example.read_text(), *pods) == {"other": "ttl"}


def test_keep_label_protects_pod():
    pods = (
        make_pod("label", labels=KEEP, annotations={"podgc/keep": "false"}),
        make_pod("orphan", "Running", node="gone", labels={"podgc/keep": ""}),
        make_pod("off", labels={"podgc/keep": "false"}),
    )
    assert get_deletions(ZERO_TTL_POLICY, *pods) == {"off": "ttl"}


@pytest.mark.parametrize(
    "fields",
    [
        {"annotations": {"podgc/keep": "true"}},
        {"annotations": {"podgc/keep": ""}},
        {"annotations": {"podgc/keep": "no", "podgc/ttl": "0"}},
        {"namespace": "audit-eu"},
        {"labels": {"legal-hold": "x"}},
    ],
)
def test_protected_pods_are_exempt_from_every_rule(fields):
    text = ZERO_TTL_POLICY + "exclude: {namespaces: ['Audit-*'], selector: legal-hold}"
    pods = [
        make_pod("finished", **fields),
        make_pod("orphan", "Running", node="gone", **fields),
        make_pod("no-node", "Pending", node=None, grace=0, finalizers=["a/b"], **fields),
        make_pod("on-tainted-node", "Running", node="off", grace=30, **fields),
        make_pod("unprotected", annotations={"podgc/keep": "false"}),
    ]
    assert get_deletions(text, make_node("off", ready=False, out_of_service=True), *pods) == {
        "unprotected": "ttl"
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"annotations": {"kubernetes.io/config.mirror": "abc"}},
        {"annotations": {"podgc/ttl": "30"}},
        {"annotations": {"podgc/ttl": ""}},
        {"annotations": ARGO},
        {"labels": FLUX},
        {
            "labels": INSTANCE,
            "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "{}"},
        },
    ],
)
def test_retention_protections_do_not_apply_to_node_rules(fields):
    pods = make_pod("finished", **fields), make_pod("orphan", node="gone", **fields)
    assert get_deletions(ZERO_TTL_POLICY, *pods) == {"orphan": "orphaned"}
    assert "protected" in get_entries(ZERO_TTL_POLICY, *pods)["finished"].reason
