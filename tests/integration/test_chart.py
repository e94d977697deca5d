"""What the chart renders, and which values it rejects. These tests need Helm but no cluster."""

import json
import re

import pytest
import yaml

from manifests.tools.render import CHART, GENERATED, MANIFESTS
from podgc import __version__
from podgc.cli.options import ADDRESS
from podgc.errors import InputError
from podgc.policy.loader import parse_policy
from podgc.policy.schema import Policy
from tests.support.chart import (
    HELM_VERSIONS,
    PROJECT_ROOT,
    get_container,
    get_container_env,
    get_granted_permissions,
    get_mounted_policy,
    get_object_by_kind,
    get_pod_template,
    get_render_error,
    get_settings_config_map,
    render_chart,
    run_helm,
    run_helm_template,
)

for_each_helm_version = pytest.mark.parametrize("version", HELM_VERSIONS)
MONITORING_VALUES = {
    key: {"enabled": True} for key in ("serviceMonitor", "prometheusRule", "dashboard")
}
FULL_POLICY = """
threshold: 20000000
minAge: 0
ttl: {succeeded: 1.5h, failed: never}
maxPerOwner: {disrupted: 5}
maxPerNamespace: 1000000
exclude: {namespaces: ["*-audit", "no", "123"], selector: "!canary"}
overrides:
  - name: ci
    match: {selector: "app in (build,test)", ownerKinds: [Job], exitCodes: [137]}
    ttl: {succeeded: 10m}
maxTtl: never
namespaceAnnotations: false
brake: 2000000
sidecars: ["*-agent"]
remedies: [{cause: finalizer, after: 1d, finalizers: [a.b/c], match: {namespaces: [ci]}}]
"""


def to_values_yaml(policy):
    return "policy:\n" + "".join(f"  {line}\n" for line in policy.splitlines())


def get_alerts(objects):
    (group,) = get_object_by_kind("PrometheusRule", objects)["spec"]["groups"]
    return {rule["alert"]: rule for rule in group["rules"] if "alert" in rule}


@pytest.mark.parametrize("name", GENERATED)
def test_generated_files_are_up_to_date(name):
    assert (MANIFESTS / name).read_text() == GENERATED[name](), "run `make manifests`"


def test_image_tag_is_package_version():
    assert get_container(render_chart())["image"] == f"podgc:{__version__}"


@for_each_helm_version
def test_chart_passes_helm_lint(version):
    result = run_helm("lint", "--strict", CHART, values=MONITORING_VALUES, version=version)
    assert result.returncode == 0, result.stdout


def test_chart_and_manifests_default_to_default_policy_and_all_pods():
    objects = render_chart()
    for text in (get_mounted_policy(objects), (MANIFESTS / "policy.yaml").read_text()):
        assert parse_policy(text.encode(), "test") == Policy()
    assert not get_container_env(objects).keys() & {"PODGC_NAMESPACE", "PODGC_SELECTOR"}


@for_each_helm_version
def test_policy_is_mounted_unchanged(version):
    rendered = get_mounted_policy(render_chart(to_values_yaml(FULL_POLICY), version=version))
    expected = parse_policy(FULL_POLICY.encode(), "test")
    assert parse_policy(rendered.encode(), "test").digest == expected.digest


@for_each_helm_version
@pytest.mark.parametrize(
    ("policy", "expected_text"),
    [
        ("treshold: 5", "treshold"),
        ("threshold:", "threshold"),
        ("ttl: {succeeded: 60}", "succeeded"),
        ("ttl: {failed: 3M}", "failed"),
        ("maxPerOwner: 0", "maxPerOwner"),
        ("exclude:", "exclude"),
        ("exclude: {selector: }", "selector"),
        ("exclude: {selector: ''}", "selector"),
        ("overrides: [{match: {}, ttl: {failed: 1s}}]", "match"),
        ("overrides: [{match: {selector: , ownerKinds: [Job]}}]", "selector"),
    ],
)
def test_helm_rejects_policy_that_podgc_rejects(policy, expected_text, version):
    with pytest.raises(InputError):
        parse_policy(policy.encode(), "test")
    assert expected_text in get_render_error(to_values_yaml(policy), version=version)


@for_each_helm_version
@pytest.mark.parametrize(
    ("values", "expected_text"),
    [
        ("scope: {namespace: ''}", "namespace"),
        ("scope: {namespace: }", "namespace"),
        ("scope: {namespace: 'a,b'}", "namespace"),
        ("scope: {selector: ' '}", "selector"),
        ("scope: {selector: }", "selector"),
        ("scope:", "scope"),
        ("scope: {markFailed: false}", "markFailed"),
        ("namespace: ci", "namespace"),
        ("dryrun: true", "dryrun"),
        ("dryRun:", "dryRun"),
        ("policy:", "policy"),
        ("qps:", "qps"),
        ("{dryRun: true, useDefault: [dryRun]}", "useDefault names dryRun"),
        ("image: {repository: 'registry.example.com/podgc:1'}", "repository"),
        ("prometheusRule: {enabled: true, disabled: [PodgcDow]}", "PodgcDow"),
    ],
)
def test_helm_rejects_blank_and_misspelled_values(values, expected_text, version):
    assert expected_text in get_render_error(values, version=version)


def test_commented_defaults_in_values_yaml_match_real_defaults():
    text = (CHART / "values.yaml").read_text()
    uncommented = re.sub(r"^# (?=\w+:|  )", "", text, flags=re.M)
    assert yaml.safe_load(uncommented).keys() >= {"policy", "dryRun", "scope", "qps", "replicas"}
    assert render_chart(uncommented) == render_chart()


def test_settings_become_container_environment_variables():
    values = {"scope": {"namespace": "123", "selector": "!canary"}, "qps": 2000000, "dryRun": True}
    expected = {
        "PODGC_NAMESPACE": "123",
        "PODGC_SELECTOR": "!canary",
        "PODGC_QPS": "2000000",
        "PODGC_DRY_RUN": "true",
    }
    objects = render_chart(values)
    assert expected.items() <= get_container_env(objects).items()
    del expected["PODGC_QPS"]
    assert get_settings_config_map(objects)["data"] == expected


@for_each_helm_version
def test_numeric_looking_approval_hash_is_preserved_or_rejected(version):
    for literal in ("'01234567'", "'123456e2'", "1234e567"):
        env = get_container_env(render_chart(f"approvedPolicy: {literal}", version=version))
        assert env["PODGC_APPROVED_POLICY"] == literal.strip("'")
    for literal in ("12345678", "123456e2", "00000000"):
        assert "put the hash in quotes" in get_render_error(
            f"approvedPolicy: {literal}", version=version
        )
    assert "approvedPolicy" in get_render_error("approvedPolicy: abc", version=version)


def test_container_listens_on_all_addresses_at_probed_port():
    objects = render_chart()
    (port,) = get_container(objects)["ports"]
    assert ADDRESS(get_container_env(objects)["PODGC_LISTEN"]) == ("", port["containerPort"])


@for_each_helm_version
def test_run_as_user_and_group_can_be_unset(version):
    objects = render_chart(
        "podSecurityContext: {runAsUser: null, runAsGroup: null}", version=version
    )
    context = get_pod_template(objects)["spec"]["securityContext"]
    assert context.keys() == {"runAsNonRoot", "seccompProfile"}


def test_scheduling_and_image_values_reach_pod_template():
    digest = "sha256:" + "0" * 64
    placement = {
        "tolerations": [{"key": "system", "operator": "Exists"}],
        "priorityClassName": "high",
        "imagePullSecrets": [{"name": "registry"}],
        "affinity": {"nodeAffinity": {}},
    }
    image = {"repository": "registry.example.com:5000/podgc", "tag": "1", "digest": digest}
    objects = render_chart(placement | {"image": image, "podLabels": {"team": "a"}})
    assert placement.items() <= get_pod_template(objects)["spec"].items()
    assert get_pod_template(objects)["metadata"]["labels"]["team"] == "a"
    assert get_container(objects)["image"] == f"registry.example.com:5000/podgc@{digest}"


@for_each_helm_version
@pytest.mark.parametrize("kind", ["ServiceMonitor", "PrometheusRule"])
def test_monitoring_labels_override_chart_labels(kind, version):
    labels = {"app.kubernetes.io/instance": "x", "app.kubernetes.io/version": "", "team": "1"}
    values = {kind[0].lower() + kind[1:]: {"enabled": True, "labels": labels}}
    # Inspect the text, because parsing the YAML would hide a duplicate key.
    documents = run_helm_template(values, version=version).stdout.split("\n---\n")
    (text,) = (document for document in documents if f"\nkind: {kind}\n" in document)
    assert text.partition("\nspec:")[0].count("app.kubernetes.io/instance") == 1
    assert yaml.safe_load(text)["metadata"]["labels"] == labels | {
        "app.kubernetes.io/name": "podgc"
    }


@for_each_helm_version
def test_null_labels_and_annotations_add_nothing(version):
    blank_values = {key: {"enabled": True, "labels": None} for key in MONITORING_VALUES}
    blank_values["dashboard"]["annotations"] = None
    objects = render_chart(
        blank_values | {"podLabels": None, "podAnnotations": None}, version=version
    )
    chart_labels = get_object_by_kind("Deployment", objects)["metadata"]["labels"]
    assert get_pod_template(objects)["metadata"] == {"labels": chart_labels}
    assert [manifest["metadata"]["labels"] for manifest in objects] == [chart_labels] * len(objects)


def test_all_selectors_match_the_replicas():
    objects = render_chart(MONITORING_VALUES)
    spec = get_pod_template(objects)["spec"]
    (anti_affinity,) = spec["affinity"]["podAntiAffinity"][
        "preferredDuringSchedulingIgnoredDuringExecution"
    ]
    selector = get_object_by_kind("Deployment", objects)["spec"]["selector"]
    assert get_object_by_kind("PodDisruptionBudget", objects)["spec"]["selector"] == selector
    assert anti_affinity["podAffinityTerm"]["labelSelector"] == selector
    service, monitor = (
        get_object_by_kind("Service", objects),
        get_object_by_kind("ServiceMonitor", objects)["spec"],
    )
    assert service["spec"]["selector"] == selector["matchLabels"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]


def test_installs_in_two_namespaces_share_no_object():
    def get_object_keys(namespace):
        values = {"scope": {"namespace": "ci", "readNodes": True}}
        return {
            (manifest["kind"], manifest["metadata"].get("namespace"), manifest["metadata"]["name"])
            for manifest in render_chart(values, namespace=namespace)
        }

    assert get_object_keys("podgc").isdisjoint(get_object_keys("team-a"))


def test_namespaced_install_reads_nodes_only_with_read_nodes():
    default_permissions = get_granted_permissions(render_chart({"scope": {"namespace": "ci"}}))
    node_permissions = get_granted_permissions(
        render_chart({"scope": {"namespace": "ci", "readNodes": True}})
    )
    assert node_permissions - default_permissions == {
        ("nodes", verb) for verb in ("list", "watch", "get")
    }


@for_each_helm_version
def test_alerts_use_job_label_and_configured_values(version):
    rule = {
        "enabled": True,
        "surgeDeletions": 3000000,
        "disabled": ["PodgcBacklog"],
        "runbookUrl": "https://example.com/runbook",
    }
    values = MONITORING_VALUES | {"prometheusRule": rule}
    objects = render_chart(values, release="gc", namespace="ops", version=version)
    (relabeling,) = get_object_by_kind("ServiceMonitor", objects)["spec"]["endpoints"][0][
        "relabelings"
    ]
    alerts = get_alerts(objects)
    assert get_alerts(render_chart(MONITORING_VALUES)).keys() - alerts.keys() == {"PodgcBacklog"}
    assert "> 3000000\n" in alerts["PodgcDeletionSurge"]["expr"]
    for name, alert in alerts.items():
        assert f'job="{relabeling["replacement"]}"' in alert["expr"]
        assert 'job="podgc"' not in alert["expr"]
        assert alert["annotations"]["runbook_url"] == f"https://example.com/runbook#{name.lower()}"


def test_every_alert_links_to_its_runbook_entry():
    headings = (PROJECT_ROOT / "docs/runbook.md").read_text().splitlines()
    alerts = get_alerts(render_chart(MONITORING_VALUES))
    assert {line[3:] for line in headings if line.startswith("## Podgc")} == alerts.keys()
    for name, alert in alerts.items():
        assert alert["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"


def test_dashboard_config_map_contains_dashboard():
    (config_map,) = (
        manifest
        for manifest in render_chart(MONITORING_VALUES)
        if "grafana_dashboard" in manifest["metadata"]["labels"]
    )
    shipped = json.loads((CHART / "files/dashboard.json").read_text())
    assert json.loads(config_map["data"]["podgc.json"]) == shipped


def test_install_guide_documents_every_value():
    guide = (PROJECT_ROOT / "docs/install.md").read_text()
    values = json.loads((CHART / "values.schema.json").read_text())["properties"]
    assert [key for key in values.keys() - {"global", "enabled"} if f"`{key}" not in guide] == []
