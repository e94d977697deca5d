"""Retention of pods that GitOps tools, CDI, OpenKruise and vcluster manage."""

import json

import pytest

from tests.support.objects import add_owner
from tests.support.planning import ZERO_TTL_POLICY, get_deletions, get_entries, make_pod

NO_WAIT_POLICY = ZERO_TTL_POLICY + "overrides: [{match: {namespaces: ['*']}, waitForOwner: false}]"
TRAINING_JOB = "PyTorchJob.kubeflow.org/render"
POD_GROUP = {"kueue.x-k8s.io/pod-group-name": "batch-7"}
ARGO = {"argocd.argoproj.io/tracking-id": "app:/Pod:default/p"}
INSTANCE = {"app.kubernetes.io/instance": "app"}


def make_vcluster_pod(name, phase="Failed", **annotations):
    metadata_fields = {
        f"vcluster.loft.sh/{key.replace('_', '-')}": v for key, v in annotations.items()
    }
    return make_pod(name, phase, owner="Service/vc", annotations=metadata_fields)


def test_broadcast_job_pod_is_protected_regardless_of_ttl():
    item = make_pod("p", owner="BroadcastJob.apps.kruise.io/warm", annotations={"podgc/ttl": "1m"})
    assert (
        "BroadcastJob/warm would create and run it again"
        in get_entries(NO_WAIT_POLICY, item)["p"].reason
    )


@pytest.mark.parametrize(
    ("metadata_fields", "tool"),
    [
        ({"labels": {"karmada.io/managed": "true"}}, "Karmada"),
        ({"annotations": {"configmanagement.gke.io/managed": "enabled"}}, "Config Sync"),
        (
            {
                "labels": {"kustomize.toolkit.fluxcd.io/name": "apps"},
                "annotations": {"helm.sh/hook": "test"},
            },
            "Flux",
        ),
        ({"labels": {"kustomize.toolkit.fluxcd.io/name": "apps", **POD_GROUP}}, "Flux"),
        ({"labels": {"addonmanager.kubernetes.io/mode": "Reconcile"}}, "kube-addon-manager"),
        ({"labels": {"objectset.rio.cattle.io/hash": "1f"}}, "Fleet"),
        ({"labels": {"generate.kyverno.io/policy-name": "seed"}}, "Kyverno"),
        ({"annotations": {"resources.gardener.cloud/origin": "a/b"}}, "Gardener"),
        ({"annotations": {"kapp.k14s.io/identity": "v1;a//Pod/p;v1"}}, "kapp"),
        ({"annotations": {"projectsveltos.io/hash": "1f"}}, "Sveltos"),
    ],
)
def test_pod_tracked_by_gitops_tool_is_protected(metadata_fields, tool):
    assert (
        f"{tool} tracks it"
        in get_entries(ZERO_TTL_POLICY, make_pod("p", **metadata_fields))["p"].reason
    )
    asked, inherited = (
        make_pod("asked", **metadata_fields),
        make_pod("inherited", **metadata_fields),
    )
    asked["metadata"]["annotations"]["podgc/ttl"] = "1m"
    inherited["metadata"]["labels"]["spark-role"] = "driver"
    owned = make_pod("owned", owner="Job/j", **metadata_fields)
    assert get_deletions(ZERO_TTL_POLICY, asked, inherited, owned).keys() == {
        "asked",
        "inherited",
        "owned",
    }


def test_non_controller_gitops_owner_protects_pod():
    work = {"apiVersion": "work.open-cluster-management.io/v1", "kind": "AppliedManifestWork"}
    work["metadata"] = {"name": "w", "uid": "1"}
    assert get_deletions(ZERO_TTL_POLICY, add_owner(work, make_pod("p"), controller=False)) == {}


def test_disabled_gitops_markers_do_not_protect():
    pods = (
        make_pod("a", labels={"karmada.io/managed": "false"}),
        make_pod("b", annotations={"configmanagement.gke.io/managed": "disabled"}),
    )
    assert get_deletions(ZERO_TTL_POLICY, *pods).keys() == {"a", "b"}


@pytest.mark.parametrize(
    "annotation",
    [
        {"cdi.kubevirt.io/storage.pod.retainAfterCompletion": "true"},
        {"cdi.kubevirt.io/storage.createdByController": "yes"},
    ],
)
def test_pod_retained_by_cdi_has_ttl_never_but_counts_toward_caps(annotation):
    importer = make_pod("importer", annotations=annotation)
    assert "ttl=never (CDI was asked" in get_entries(ZERO_TTL_POLICY, importer)["importer"].reason
    assert get_deletions("threshold: 1", importer, make_pod("new", age=100)) == {
        "importer": "terminated"
    }


def test_vcluster_pods_are_grouped_by_virtual_owner():
    database = {"owner_set_kind": "StatefulSet", "owner_set_name": "db"}
    pods = [
        make_vcluster_pod("db-0", namespace="shop", **database),
        make_vcluster_pod("db-1", object_namespace="shop", **database),
        make_vcluster_pod("db-2", "Running", namespace="shop", **database),
        make_vcluster_pod("other-namespace", namespace="blog", **database),
        make_vcluster_pod("other-set", namespace="shop", **database | {"owner_set_name": "cache"}),
        make_vcluster_pod("bare-0", namespace="shop"),
        make_vcluster_pod("bare-1", namespace="shop", owner_references="not JSON"),
    ]
    assert get_deletions("maxPerOwner: 1", *pods) == {"db-0": "owner-cap"}
    found = get_entries("{}", *pods)
    assert (found["db-1"].owner, found["bare-0"].owner) == ("StatefulSet/db", None)


def test_vcluster_pod_waits_for_virtual_siblings():
    references = json.dumps(make_pod("", owner=TRAINING_JOB)["metadata"]["ownerReferences"])
    owner_fields = {"namespace": "shop", "owner_references": references}
    assert (
        get_deletions(
            ZERO_TTL_POLICY,
            make_vcluster_pod("done", **owner_fields),
            make_vcluster_pod("busy", "Running", **owner_fields),
        )
        == {}
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"annotations": ARGO, "owner": "Job/j"},
        {"annotations": ARGO | {"argocd.argoproj.io/hook": "PreSync"}},
        {"annotations": {"helm.sh/hook": "test"}, "labels": {"helm.toolkit.fluxcd.io/name": "a"}},
        {"annotations": ARGO | {"podgc/ttl": "1m"}},
        {"labels": INSTANCE},
    ],
)
def test_pods_that_gitops_would_not_recreate_are_not_protected(fields):
    assert get_deletions(ZERO_TTL_POLICY, make_pod("p", **fields)) == {"p": "ttl"}
