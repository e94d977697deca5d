"""Helm and Kustomize installs on a real API server, with only the ServiceAccount's token."""

import json
import re

import pytest
import yaml

from manifests.tools.render import MANIFESTS
from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from podgc.installation.lease_annotations import LAST_LIVE, STOPPED
from podgc.model import JOB_TRACKING_FINALIZER, NODE_RULES, Rule
from tests.support.chart import (
    ALL_RULES_POLICY,
    LEASE_PATH,
    NAMESPACE,
    PVC_ARCHIVE_VALUES,
    RETAINED_POD_NAMES,
    get_container,
    get_granted_permissions,
    get_pod_template,
    get_settings_config_map,
    make_pod_per_rule,
)
from tests.support.control_plane import AdminError
from tests.support.installation import run_cli_on_cluster

for_each_install_method = pytest.mark.parametrize("method", ["apply_chart", "apply_kustomization"])
# The Kustomize manifests are the chart's default output, so they cover the case without an archive.
with_and_without_archive = pytest.mark.parametrize(
    ("method", "values"),
    [("apply_chart", {"archive": PVC_ARCHIVE_VALUES}), ("apply_kustomization", {})],
)
DEFAULT_MANIFESTS = [
    manifest for manifest in yaml.safe_load_all((MANIFESTS / "podgc.yaml").read_text()) if manifest
]
# Includes 404: a GET of a deleted node, or of the Lease before its creation, was authorized.
AUTHORIZED_STATUS_CODES = (200, 201, 404)


def list_pods_with_events(cluster):
    events = cluster.admin.request("GET", "/api/v1/events?fieldSelector=source%3Dpodgc")["items"]
    return {event["involvedObject"].get("name") for event in events}


@with_and_without_archive
def test_pod_template_is_admitted_under_restricted_pod_security(install, cluster, method, values):
    template = get_pod_template(getattr(install, method)(**values).objects)
    template["metadata"]["name"] = "replica"
    pods = f"/api/v1/namespaces/{NAMESPACE}/pods"
    cluster.admin.request("POST", pods, template)
    assert cluster.list_pod_names() == {"replica"}

    template["metadata"]["name"] = "unconfined"
    del template["spec"]["securityContext"]["seccompProfile"]
    with pytest.raises(AdminError, match="violates PodSecurity"):
        cluster.admin.request("POST", pods, template)


@with_and_without_archive
@pytest.mark.usefixtures("kubelet")
def test_every_rule_works_with_exactly_the_granted_permissions(install, cluster, method, values):
    getattr(install, method)(policy=ALL_RULES_POLICY, **values)
    cluster.seed_objects(*make_pod_per_rule())
    controller = install.start_controller().wait_until_ready()

    cluster.wait_for_pods(RETAINED_POD_NAMES)
    wait_until(lambda: controller.get_metric("podgc_pods_deleted_total") == len(Rule))
    for rule in Rule:
        assert controller.get_metric("podgc_pods_deleted_total", rule=rule) == 1
    wait_until(lambda: list_pods_with_events(cluster) == {*NODE_RULES, Rule.STUCK})
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert (
            controller.get(get_container(install.objects)[probe]["httpGet"]["path"]).status == 200
        )
    assert controller.stop() == 0
    assert install.get_requested_permissions(403) == set()
    assert install.get_requested_permissions(*AUTHORIZED_STATUS_CODES) == get_granted_permissions(
        install.objects
    )


@pytest.mark.parametrize(("resource", "verb"), sorted(get_granted_permissions(DEFAULT_MANIFESTS)))
def test_every_granted_permission_is_required(install, cluster, resource, verb):
    install.apply_kustomization(ALL_RULES_POLICY).revoke(resource, verb)
    cluster.seed_objects(*make_pod_per_rule())
    controller = install.start_controller()

    if resource == "events":
        cluster.wait_for_pods(RETAINED_POD_NAMES)
        wait_until(lambda: controller.get_logs("event not written"))
        assert controller.stop() == 0
        assert install.get_requested_permissions(403) == {(resource, verb)}
        assert list_pods_with_events(cluster) == set()
    else:
        assert controller.process.wait(60) == 1
        error_line = controller.log_file.read_text().splitlines()[-1]
        expected_pattern = rf'cannot {verb} (resource "|and watch )?{resource}(?!/)'
        assert re.search(expected_pattern, error_line, re.I), error_line


@pytest.mark.usefixtures("kubelet")
def test_archive_requires_every_added_permission_except_get_jobs(install, cluster):
    install.apply_chart(policy=ALL_RULES_POLICY, archive=PVC_ARCHIVE_VALUES).revoke("jobs", "get")
    cluster.seed_objects(make_pod("expired", owner="Job/build", age=2 * 86400))
    controller = install.start_controller()
    cluster.wait_for_pods(set())
    assert controller.get_metric("podgc_archive_records_total", result="stored") == 1
    assert controller.stop() == 0
    assert install.get_requested_permissions(403) == {("jobs", "get")}

    added = get_granted_permissions(install.objects) - get_granted_permissions(DEFAULT_MANIFESTS)
    assert ("pods/log", "get") in added
    for permission in added:
        install.revoke(*permission)
    controller = install.start_controller()
    assert controller.process.wait(60) == 1
    for resource, verb in added:
        assert re.search(rf"{verb}\W+{resource}(?!/)", controller.log_file.read_text())


def test_explain_in_pod_honors_namespace_annotations(install, cluster):
    install.apply_chart(policy=ALL_RULES_POLICY)
    cluster.seed_objects(make_pod("expired", namespace="keeper", age=2 * 86400))

    def explain_action(keep):
        annotated = {"metadata": {"annotations": {"podgc/keep": keep}}}
        cluster.admin.request("PATCH", "/api/v1/namespaces/keeper", annotated)
        explained = run_cli_on_cluster(
            cluster, "explain", "keeper/expired", "-ojson", **install.get_pod_run_options()
        )
        return json.loads(explained.stdout)["action"]

    assert (explain_action("true"), explain_action(None)) == ("keep", "delete")


def test_dry_run_has_no_write_permission_until_upgraded_to_live(install, cluster):
    install.apply_chart(policy=ALL_RULES_POLICY, dryRun=True)
    assert {verb for _, verb in get_granted_permissions(install.objects)} == {
        "list",
        "watch",
        "get",
    }
    cluster.seed_objects(*make_pod_per_rule())
    controller = install.start_controller().wait_until_ready()
    wait_until(lambda: controller.get_metric("podgc_pods_due") == len(Rule))
    assert controller.stop() == 0
    assert cluster.list_pod_names() == RETAINED_POD_NAMES | set(Rule)
    assert install.get_requested_permissions(403) == set()

    install.apply_chart(policy=ALL_RULES_POLICY, dryRun=False).start_controller()
    cluster.wait_for_pods(RETAINED_POD_NAMES)


def test_namespaced_install_needs_no_cluster_scoped_object(install, cluster):
    install.apply_chart(policy=ALL_RULES_POLICY, scope={"namespace": "ci", "selector": "!canary"})
    assert {manifest["metadata"].get("namespace") for manifest in install.objects} == {
        NAMESPACE,
        "ci",
    }
    expired_age = 2 * 86400
    cluster.seed_objects(
        make_pod("expired", namespace="ci", age=expired_age),
        make_pod("canary", namespace="ci", age=expired_age, labels={"canary": "yes"}),
        make_pod("on-an-unseen-node", "Running", namespace="ci", node="node-gone"),
        make_pod("elsewhere", age=expired_age),
    )
    explained = run_cli_on_cluster(
        cluster, "explain", "ci/expired", "-o", "json", **install.get_pod_run_options()
    )
    assert json.loads(explained.stdout)["rule"] == "ttl"

    controller = install.start_controller().wait_until_ready()
    cluster.wait_for_pods({"canary", "on-an-unseen-node", "elsewhere"})
    # An unwatched resource must not look like a broken watch to PodgcCacheNotSynced.
    assert not re.search(
        r"^podgc_cache_synced\S+ 0", controller.get("/metrics").data.decode(), re.M
    )


def test_namespace_admin_can_install_for_retention(install, cluster):
    # The built-in `admin` role aggregates these roles, but the sandbox runs no aggregation
    # controller.
    for part in ("admin", "edit", "view"):
        binding = ("rolebinding", f"guest-{part}", "-n", NAMESPACE)
        role = f"--clusterrole=system:aggregate-to-{part}"
        cluster.run_kubectl("create", *binding, role, "--user=guest")
        cluster.cleanup.callback(cluster.run_kubectl, "delete", *binding)
    install.apply_chart(
        "guest", policy=ALL_RULES_POLICY, scope={"namespace": NAMESPACE, "markFailed": False}
    )
    cluster.seed_objects(
        make_pod("expired", namespace=NAMESPACE, age=86401), make_pod("elsewhere", age=86401)
    )
    install.start_controller()
    cluster.wait_for_pods({"elsewhere"})


@for_each_install_method
def test_only_policy_change_rolls_pods_and_stop_survives_rollout(install, cluster, method):
    def apply_policy(policy):
        return get_pod_template(getattr(install, method)(policy=policy).objects)

    def get_lease_annotations():
        return cluster.admin.request("GET", LEASE_PATH)["metadata"]["annotations"]

    def set_stop_annotation(value):
        cluster.admin.request("PATCH", LEASE_PATH, {"metadata": {"annotations": {STOPPED: value}}})

    first = apply_policy(ALL_RULES_POLICY)
    leader = install.start_controller()
    assert apply_policy(ALL_RULES_POLICY) == first
    leader.wait_until_ready()
    wait_until(
        lambda: leader.get_metric("podgc_leader") == 1 and LAST_LIVE in get_lease_annotations()
    )
    set_stop_annotation("2030-01-01T00:00:00Z")
    assert leader.stop() == 0
    annotations_before = get_lease_annotations()
    assert apply_policy(ALL_RULES_POLICY | {"threshold": 4}) != first
    assert get_lease_annotations() == annotations_before

    cluster.seed_objects(make_pod("expired", age=2 * 86400))
    restarted = install.start_controller().wait_until_ready()
    wait_until(
        lambda: restarted.get_metric("podgc_stopped") == restarted.get_metric("podgc_pods_due") == 1
    )
    assert cluster.list_pod_names() == {"expired"}
    set_stop_annotation(None)
    cluster.wait_for_pods(set())


def test_finalizer_remedy_and_namespace_scope_require_their_added_permissions(install, cluster):
    remedy = {"cause": "finalizer", "after": "1m", "finalizers": [JOB_TRACKING_FINALIZER]}
    install.apply_chart(policy={"remedies": [remedy]}, scope={"namespace": "ci"})
    cluster.seed_objects(
        make_pod(
            "held", namespace="ci", grace=0, owner="Job/gone", finalizers=[JOB_TRACKING_FINALIZER]
        )
    )
    controller = install.start_controller()
    cluster.wait_for_pods(set())
    assert controller.stop() == 0

    added = get_granted_permissions(install.objects) - get_granted_permissions(DEFAULT_MANIFESTS)
    assert (
        added
        == {("jobs", "get"), ("namespaces", "get")}
        <= install.get_requested_permissions(*AUTHORIZED_STATUS_CODES)
    )
    for resource, message in {"jobs": "get jobs in ci", "namespaces": "upgrade of the"}.items():
        install.revoke(resource, "get")
        controller = install.start_controller()
        assert controller.process.wait(60) == 1
        assert message in controller.log_file.read_text()


def test_policy_readers_can_get_only_settings_policy_and_lease(install, cluster):
    def list_allowed_requests(group):
        spec = {"namespace": NAMESPACE}
        as_reader = ("--as=reader", f"--as-group={group}")
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview"}
        command = ("create", "--raw", "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews")
        response = cluster.run_kubectl(
            *command, "-f", "-", *as_reader, stdin=json.dumps(review | {"spec": spec})
        )
        return {
            (verb, resource, name)
            for rule in json.loads(response)["status"]["resourceRules"]
            for verb in rule["verbs"]
            for resource in rule["resources"]
            for name in rule.get("resourceNames", ["*"])
        }

    objects = install.apply_chart(policyReaders=["team-a", "oidc:team b"]).objects
    assert list_allowed_requests("oidc:team b") - list_allowed_requests("strangers") == {
        ("get", "configmaps", "podgc-settings"),
        (
            "get",
            "configmaps",
            get_settings_config_map(objects)["metadata"]["annotations"]["podgc/policy"],
        ),
        ("get", "leases", "podgc"),
    }
