"""Upgrades and rollbacks, with real Helm on a real API server."""

import json
import re

import pytest
import yaml

from manifests.tools.render import CHART, HELM_VERSION
from podgc.demo.objects import make_pod
from podgc.policy.schema import ArchivePolicy, Policy
from tests.support.chart import (
    DEPLOYMENT_PATH,
    HELM_VERSIONS,
    NAMESPACE,
    PVC_ARCHIVE_VALUES,
    get_config_maps,
    get_container_env,
    get_granted_permissions,
    get_mounted_policy,
    get_object_by_kind,
    get_pod_template,
    get_settings_config_map,
    render_chart,
)
from tests.support.control_plane import AdminError

RESTRICTIVE_VALUES = {
    "scope": {"namespace": "ci", "selector": "!canary", "markFailed": False},
    "qps": 0.5,
    "policy": {
        "ttl": {"succeeded": "1d"},
        "exclude": {"namespaces": ["audit"], "selector": "hold"},
    },
}
EXCLUDE_KEYS = {"policy.exclude.namespaces", "policy.exclude.selector"}
LIMIT_KEYS = {
    "scope.namespace",
    "scope.selector",
    "scope.markFailed",
    "qps",
    "policy",
    *EXCLUDE_KEYS,
}
NEW_TAG_FLAGS = ("--set", "image.tag=next")
CONFIG_MAPS_PATH = f"/api/v1/namespaces/{NAMESPACE}/configmaps"


@pytest.fixture
def release(install):
    return Release(install)


class Release:
    def __init__(self, install):
        self.install, self.version = install, HELM_VERSION

    def _upgrade(self, args, values, chart=CHART):
        args = ("upgrade", "--install", "podgc", chart, *args)
        return self.install.run_helm(*args, values=values, version=self.version)

    def upgrade(self, *args, values=None, chart=CHART):
        result = self._upgrade(args, values, chart)
        assert result.returncode == 0, result.stderr

    def get_omitted_keys(self, *args, values=None):
        """Run the upgrade as a server-side dry run; return the keys it is rejected for omitting."""
        result = self._upgrade((*args, "--dry-run=server"), values)
        keys = set(re.findall(r"^  (\S+) \(now ", result.stderr, re.M))
        assert bool(keys) == bool(result.returncode), result.stderr
        return keys

    def get_effective_settings(self, extra_permissions=frozenset()):
        objects = self.install.refresh_objects().objects
        return (
            get_container_env(objects),
            get_granted_permissions(objects) | extra_permissions,
            get_mounted_policy(objects),
        )


@pytest.mark.parametrize("version", HELM_VERSIONS)
def test_upgrade_from_released_chart_cannot_drop_a_limit(release, released_chart, cluster, version):
    release.version = version
    release.upgrade(values=RESTRICTIVE_VALUES, chart=released_chart)
    before = release.get_effective_settings(extra_permissions={("namespaces", "get")})
    assert release.get_omitted_keys(*NEW_TAG_FLAGS) == LIMIT_KEYS
    assert release.get_omitted_keys("--reset-values") == LIMIT_KEYS
    assert release.get_omitted_keys(values=RESTRICTIVE_VALUES) == set()
    assert release.get_omitted_keys("--reset-then-reuse-values", *NEW_TAG_FLAGS) == set()

    release.upgrade("--reuse-values", *NEW_TAG_FLAGS)
    assert release.get_effective_settings() == before
    expired_fields = {"namespace": "ci", "age": 2 * 86400}
    cluster.seed_objects(
        make_pod("expired", **expired_fields),
        make_pod("held", labels={"hold": "yes"}, **expired_fields),
    )
    release.install.start_controller()
    partial = {"scope": {"namespace": "ci"}, "policy": {"ttl": {"succeeded": "2d"}}}
    assert release.get_omitted_keys(values=partial) == LIMIT_KEYS - {"scope.namespace", "policy"}
    blank = "scope: {selector: }"
    assert release.get_omitted_keys("--reset-then-reuse-values", values=blank) == {"scope.selector"}
    release.upgrade("--reset-then-reuse-values", "--set", "image.tag=third")
    release.upgrade("--reuse-values", values=blank)
    assert release.get_effective_settings() == before
    cluster.wait_for_pods({"held"})


def test_dry_run_persists_until_explicitly_disabled(release, released_chart):
    release.upgrade(values={"dryRun": True}, chart=released_chart)
    before = release.get_effective_settings()
    after = release.get_effective_settings(
        extra_permissions={("namespaces", "list"), ("namespaces", "watch")}
    )
    result = release.install.run_helm("upgrade", "podgc", CHART, *NEW_TAG_FLAGS)
    assert "  dryRun (now true)\n" in result.stderr
    assert release.get_effective_settings() == before
    release.upgrade()
    assert release.get_effective_settings() == after

    release.upgrade("--set", "dryRun=false")
    assert ("pods", "delete") in release.get_effective_settings()[1]
    assert release.get_omitted_keys(*NEW_TAG_FLAGS) == set()

    assert release.install.run_helm("rollback", "podgc", "2").returncode == 0
    assert release.get_omitted_keys(*NEW_TAG_FLAGS) == {"dryRun"}


def test_limits_survive_deployment_deletion_and_include_manual_edits(release, cluster):
    release.upgrade(values=RESTRICTIVE_VALUES | {"dryRun": True})
    cluster.admin.request("PATCH", DEPLOYMENT_PATH, {"spec": {"replicas": 0}})
    assert release.get_omitted_keys(*NEW_TAG_FLAGS) == LIMIT_KEYS | {"dryRun", "replicas"}
    cluster.admin.request("DELETE", DEPLOYMENT_PATH)
    assert release.get_omitted_keys(*NEW_TAG_FLAGS) == LIMIT_KEYS | {"dryRun"}
    assert release.get_omitted_keys(values=RESTRICTIVE_VALUES | {"dryRun": True}) == set()


def test_explicit_value_removes_any_limit(release):
    release.upgrade(values=RESTRICTIVE_VALUES)
    unrestricted = {"scope": {"namespace": "*", "selector": "*", "markFailed": True}, "qps": 100}
    assert release.get_omitted_keys(values=unrestricted | {"policy": {}}) == set()
    assert (
        release.get_omitted_keys(values=RESTRICTIVE_VALUES | {"policy": {"exclude": {}}}) == set()
    )
    assert release.get_omitted_keys("--set", "useDefault={scope,qps,policy.exclude}") == {"policy"}

    edited = RESTRICTIVE_VALUES | {"policy": {"exclude": {"namespaces": []}}}
    assert release.get_omitted_keys(values=edited) == {"policy.exclude.selector"}
    release.upgrade("--set", "useDefault={policy.exclude.selector}", values=edited)
    assert yaml.safe_load(release.get_effective_settings()[2]) == edited["policy"]
    assert release.get_omitted_keys(values=edited) == set()


def test_disrupted_ttl_may_be_omitted_unless_a_shorter_ttl_would_apply(release):
    release.upgrade(values={"policy": {"ttl": {"failed": "1h", "disrupted": "1.5d"}}})
    assert release.get_omitted_keys("--set", "policy.ttl.failed=1d 11h") == {"policy.ttl.disrupted"}
    assert release.get_omitted_keys("--set", "policy.ttl.failed=36h") == set()


def test_threshold_may_be_omitted_unless_that_disables_headroom(release):
    low_cluster_threshold = {"policy": {"clusterThreshold": 1000}}
    for installed in ({"threshold": 1000}, {"threshold": 1000, "clusterThreshold": 1000}):
        release.upgrade(values={"policy": installed})
        assert release.get_omitted_keys(values=low_cluster_threshold) == {"policy.threshold"}
    assert (
        release.get_omitted_keys(
            values=low_cluster_threshold | {"useDefault": ["policy.threshold"]}
        )
        == set()
    )
    for cluster_threshold in (Policy().threshold, 0):
        assert (
            release.get_omitted_keys(values={"policy": {"clusterThreshold": cluster_threshold}})
            == set()
        )
    for scope in ({"namespace": "ci"}, {"selector": "a"}):
        assert release.get_omitted_keys(values=low_cluster_threshold | {"scope": scope}) == set()

    release.upgrade(values={"policy": {"threshold": 1001, "clusterThreshold": 1000}})
    assert release.get_omitted_keys(values=low_cluster_threshold) == set()


def test_brake_and_annotation_settings_are_limits_but_remedies_are_not(release):
    required = {"brake": 5, "namespaceAnnotations": False, "maxTtl": "7d"}
    remedy_settings = {"sidecars": ["agent"], "remedies": [{"cause": "sidecar", "after": "1h"}]}
    release.upgrade(values={"policy": required | remedy_settings, "approvedPolicy": "0123abcd"})
    assert release.get_omitted_keys("--set", "policy.minAge=1m") == {
        f"policy.{key}" for key in required
    }
    assert release.get_omitted_keys(values={"policy": required}) == set()


def test_archive_can_move_but_its_removal_must_be_explicit(release, cluster):
    bucket = {"archive": {"url": "s3://records"}}
    release.upgrade(values=bucket)
    assert release.get_omitted_keys(values={"archive": {}}) == {"archive.url"}
    release.upgrade(values={"archive": PVC_ARCHIVE_VALUES})
    assert release.get_omitted_keys(values=bucket) == set()
    cluster.run_kubectl("annotate", "sa", "podgc", "-n", NAMESPACE, "podgc/limits-")
    assert release.get_omitted_keys(*NEW_TAG_FLAGS) == {"archive.existingClaim"}
    assert release.get_omitted_keys("--set", "useDefault={archive}") == set()


def get_limit_keys(values):
    account = get_object_by_kind("ServiceAccount", render_chart(values))["metadata"]
    return json.loads(account["annotations"]["podgc/limits"]).keys()


def test_value_is_a_limit_only_if_its_default_deletes_more():
    default = Policy()
    safe_to_omit = {
        "threshold": default.threshold,
        "clusterThreshold": default.cluster_threshold,
        "minAge": str(default.min_age),
        "nodeQuarantine": str(default.node_quarantine),
        "ttl": {"succeeded": 0, "failed": "9w"},
        "maxPerOwner": {"failed": 1},
        "maxPerNamespace": 1,
        "exclude": {"namespaces": []},
        "overrides": [],
        "maxTtl": "never",
        "namespaceAnnotations": True,
        "brake": default.brake_limit,
        "sidecars": ["agent"],
        "remedies": [{"cause": "dead", "after": "1w"}],
    }
    values = {"policy": safe_to_omit, "qps": 0, "replicas": 1, "scope": {"readNodes": True}}
    assert get_limit_keys(values) == {"policy"}

    restrictive = {
        "threshold": default.threshold + 1,
        "clusterThreshold": default.cluster_threshold + 1,
        "minAge": f"{default.min_age}1ms",
        "nodeQuarantine": f"{default.node_quarantine}1ms",
        "overrides": [{"match": {"namespaces": ["ci"]}, "minAge": "1h"}],
        "maxTtl": "9w",
        "namespaceAnnotations": False,
        "brake": default.brake_limit - 1,
    }
    expected = {"policy", "qps", "replicas", *(f"policy.{key}" for key in restrictive)}
    assert get_limit_keys({"policy": restrictive, "qps": 99, "replicas": 0}) == expected
    disabled = {"threshold": 0, "ttl": {"failed": "never"}, "brake": 0}
    assert get_limit_keys({"policy": disabled}) == {
        "policy",
        "policy.threshold",
        "policy.ttl.failed",
    }

    max_wait, base_keys = ArchivePolicy().max_wait, {"policy", "archive.existingClaim"}
    safe_to_omit = {
        "outcomes": ["failed"],
        "keep": "1d",
        "maxWait": str(max_wait),
        "annotations": [],
    }
    assert (
        get_limit_keys({"archive": PVC_ARCHIVE_VALUES, "policy": {"archive": safe_to_omit}})
        == base_keys
    )
    restrictive = {"maxWait": f"{max_wait}1ms", "logBytes": "1Gi", "annotations": ["team"]}
    expected = base_keys | {f"policy.archive.{key}" for key in restrictive}
    assert (
        get_limit_keys({"archive": PVC_ARCHIVE_VALUES, "policy": {"archive": restrictive}})
        == expected
    )


class RevisionTracker:
    """Records each revision's policy ConfigMap, which a restarted container would read again."""

    def __init__(self, install):
        self.install, self.started = install, []

    def assert_rolled_out(self, expected, *, is_released=False):
        objects = self.install.refresh_objects().objects
        mounted_policy = get_mounted_policy(objects)
        assert yaml.safe_load(mounted_policy) == expected
        (volume,) = get_pod_template(objects)["spec"]["volumes"]
        self.started.append((volume["configMap"]["name"], mounted_policy))

        config_maps = get_config_maps(objects)
        for name, policy in self.started:
            assert name not in config_maps or config_maps[name]["data"]["policy.yaml"] == policy
        if is_released:
            assert "podgc-settings" not in config_maps
        else:
            annotated_name = get_settings_config_map(objects)["metadata"]["annotations"][
                "podgc/policy"
            ]
            assert annotated_name == volume["configMap"]["name"]

    def assert_policy_is_immutable(self):
        name, _ = self.started[-1]
        edit = {"data": {"policy.yaml": "{}"}}
        with pytest.raises(AdminError, match="immutable"):
            self.install.cluster.admin.request("PATCH", f"{CONFIG_MAPS_PATH}/{name}", edit)


def test_no_replica_can_read_the_policy_of_another_helm_revision(release, released_chart):
    replicas = RevisionTracker(release.install)
    for threshold, chart in ((1, released_chart), (2, CHART), (3, CHART)):
        release.upgrade(values={"policy": {"threshold": threshold}}, chart=chart)
        replicas.assert_rolled_out({"threshold": threshold}, is_released=threshold == 1)
    replicas.assert_policy_is_immutable()
    for revision in (2, 1):
        result = release.install.run_helm("rollback", "podgc", str(revision))
        assert result.returncode == 0, result.stderr
        replicas.assert_rolled_out({"threshold": revision}, is_released=revision == 1)


def test_no_replica_can_read_the_policy_of_another_kustomization(install):
    replicas = RevisionTracker(install)
    install.apply_kustomization()
    replicas.assert_rolled_out({})
    replicas.assert_policy_is_immutable()
    for threshold in (1, 2):
        install.apply_kustomization({"threshold": threshold})
        replicas.assert_rolled_out({"threshold": threshold})
    replicas.assert_policy_is_immutable()
