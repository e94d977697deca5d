"""Checks the dashboard against Grafana's types, and its queries against a real Prometheus."""

import enum
import json
import re
import types
import typing
from collections import Counter

import pytest
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models import timeseries
from grafana_foundation_sdk.models.dashboard import Dashboard

from manifests.tools.render import CHART
from podgc import __version__
from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from podgc.model import Rule
from podgc.policy.loader import parse_policy
from tests.support.chart import (
    ALL_RULES_POLICY,
    NAMESPACE,
    PROJECT_ROOT,
    PVC_ARCHIVE_VALUES,
    RETAINED_POD_NAMES,
    make_pod_per_rule,
)
from tests.support.prometheus import CHART_JOB, RELABELED_JOB, SPARSE_JOB, Prometheus
from tests.support.stuck_pods import StuckPodFactory


@pytest.fixture
def dashboard():
    return json.loads((CHART / "files/dashboard.json").read_text())


def find_dropped_keys(original, round_tripped, path=""):
    if isinstance(original, list):
        original, round_tripped = dict(enumerate(original)), dict(enumerate(round_tripped))
    if not isinstance(original, dict):
        return
    for key, value in original.items():
        if key in round_tripped:
            yield from find_dropped_keys(value, round_tripped[key], f"{path}.{key}")
        elif value is not None:
            yield f"{path}.{key}"


def matches_type(value, hint):
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(matches_type(value, arg) for arg in args)
    if origin is typing.Literal:
        return value in args
    if origin is list:
        return isinstance(value, list) and all(matches_type(item, args[0]) for item in value)
    if isinstance(hint, enum.EnumType):
        return value in list(hint)
    return isinstance(value, int | float if hint is float else origin or hint)


def find_type_errors(model):
    if isinstance(model, list):
        for item in model:
            yield from find_type_errors(item)
    elif hasattr(model, "to_json"):
        for name, hint in typing.get_type_hints(type(model)).items():
            value = getattr(model, name)
            if not matches_type(value, hint):
                yield f"{type(model).__name__}.{name}"
            yield from find_type_errors(value)


def find_schema_violations(dashboard):
    """Return unknown keys and mistyped values. Grafana's SDK reports neither on its own."""
    register_default_plugins()
    model = Dashboard.from_json(dashboard)
    assert any(isinstance(panel.options, timeseries.Options) for panel in model.panels)
    round_tripped = json.loads(JSONEncoder().encode(model))
    return [*find_dropped_keys(dashboard, round_tripped), *find_type_errors(model)]


def test_dashboard_matches_grafana_types(dashboard):
    assert find_schema_violations(dashboard) == []


def test_schema_check_detects_misspelled_key_and_value(dashboard):
    panel = dashboard["panels"][6]
    panel["fieldConfig"]["defaults"]["custom"]["drawStyle"] = "bar"
    panel["targets"][0]["legend"] = "x"
    assert find_schema_violations(dashboard) == [
        ".panels.6.targets.0.legend",
        "GraphFieldConfig.draw_style",
    ]


REJECT_DELETE_POLICY = """
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: refuse}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}]
  validations: [{expression: "oldObject.metadata.name != 'undeletable'", reason: Forbidden}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: refuse}
spec: {policyName: refuse, validationActions: [Deny]}
"""


def test_every_panel_matches_activity_of_two_replicas(install, cluster, kubelet, dashboard):
    install.apply_chart(policy=ALL_RULES_POLICY, archive=PVC_ARCHIVE_VALUES)
    cluster.run_kubectl("apply", "-f", "-", stdin=REJECT_DELETE_POLICY)
    cluster.cleanup.callback(cluster.run_kubectl, "delete", "-f", "-", stdin=REJECT_DELETE_POLICY)
    requests = {"cpu": "500m", "memory": "1Ki", "nvidia.com/gpu": "2"}
    stuck_pod = StuckPodFactory().make_cannot_start(
        3600, name="cannot-start", namespace="ci", requests=requests
    )
    cluster.seed_objects(*make_pod_per_rule(), stuck_pod)
    first = install.start_controller().wait_until_ready()
    # Prometheus starts late, so that every counter's first sample is already above zero.
    cluster.wait_for_pods(RETAINED_POD_NAMES | {"cannot-start"})
    second = install.start_controller().wait_until_ready()
    prometheus = Prometheus(cluster, [first, second], dashboard)
    assert_panel = prometheus.assert_panel

    digest = parse_policy(json.dumps(ALL_RULES_POLICY).encode(), "test").digest
    assert_panel("Ready replicas", {"": 2})
    wait_until(lambda: prometheus.query_panel("Ready replicas", job=SPARSE_JOB) == {"": 2})
    assert_panel("Mode", {"": 1})
    assert_panel("Version and policy", {f"{__version__} {digest}": 2})
    assert_panel("Leader", {first.address: 1})
    assert_panel("Finished pods", {"": 3})
    assert_panel("Finished pods", {"": 2}, namespace="ci")
    assert_panel("Share of clusterThreshold", {"": 0.3})
    assert_panel("Finished pods by namespace", {"ci": 2, "default": 1})
    assert_panel("Finished pods by outcome", {"succeeded": 2, "failed": 1})
    assert_panel("Stuck pods", {"ci cannot-start": 1})
    assert_panel("Stuck pods", {}, namespace="default")
    for title, amount in {"Stuck CPU": 0.5, "Stuck memory": 1024, "Stuck GPUs": 2}.items():
        assert_panel(title, {"ci cannot-start": amount})
        assert_panel(title, {}, namespace="default")
    assert_panel("Remedies", {"unschedulable done": 1})
    assert_panel("Deletions by rule", dict.fromkeys(Rule, 1))
    assert_panel(
        "Deletions by rule", {"ttl": 1, "owner-cap": 1, "namespace-cap": 1}, namespace="ci"
    )
    # Two pods that node rules deleted were on nodes that can no longer serve their logs.
    assert_panel("Archive records", {"stored": 9, "incomplete": 2})
    assert 0 <= prometheus.query_panel("Clock skew")[""] < 10
    memory = prometheus.query_panel("Memory")
    for replica in (first, second):
        resident = replica.get_metric("process_resident_memory_bytes")
        assert memory[replica.address] == pytest.approx(resident, rel=0.2)
    _, job, namespace = dashboard["templating"]["list"]
    assert prometheus.list_variable_values(job) == {CHART_JOB, RELABELED_JOB, SPARSE_JOB}
    for name in (CHART_JOB, RELABELED_JOB):
        assert prometheus.list_variable_values(namespace, name) == {"ci", "default"}
        assert prometheus.query_panel("Finished pods", "no-such-namespace", name) == {"": 0}
        assert prometheus.query_panel("Finished pods", NAMESPACE, name) == {"": 0}
    for title in ("Finished pods", "Share of clusterThreshold"):
        assert prometheus.query_panel(title, job=SPARSE_JOB) == {"": 0}

    (group,) = prometheus.get_api_data("rules")["groups"]
    (threshold_alert,) = (
        rule for rule in group["rules"] if rule["name"] == "PodgcNearClusterThreshold"
    )
    for name in (CHART_JOB, RELABELED_JOB):
        share = threshold_alert["query"].replace(CHART_JOB, name).removesuffix("> 0.97")
        assert [
            series["value"][1] for series in prometheus.get_api_data("query", query=share)["result"]
        ] == ["0.3"]

    assert first.stop() == 0
    assert_panel("Leader", {second.address: 1})
    assert_panel("Ready replicas", {"": 1})
    expired = [make_pod(name, namespace="ci", age=86401) for name in ("a", "b", "undeletable")]
    cluster.seed_objects(*expired)
    cluster.wait_for_pods(RETAINED_POD_NAMES | {"cannot-start", "undeletable"})
    assert_panel("Deletions by rule", dict.fromkeys(Rule, 1) | {"ttl": 3})
    assert_panel("Deletions by namespace", {"ci": 5, "default": 5})
    assert_panel("Backlog", {"ttl": 1})
    for title in ("Delete lag", "Planning time"):
        quantiles = prometheus.query_panel(title)
        assert 0 < quantiles["p50"] <= quantiles["p99"] < 120

    # The archive may request the log of `out-of-service` before the node rule deletes that pod.
    # Its node has no address, so the API server responds with 500.
    reads = cluster.get_audit_events(None, verbs=["get"], resource="pods")
    codes = [read.get("responseStatus", {}).get("code") for read in reads]
    log_errors = Counter("get 500" for code in codes if code == 500)

    def is_rejection_count_shown():
        rejection_count = cluster.get_pod_writes(None).count(("delete", "undeletable"))
        expected_errors = {"delete 403": rejection_count, **log_errors}
        return prometheus.query_panel("API errors") == expected_errors and all(
            prometheus.query_panel("Failed deletes", job=name) == {"ci ttl": rejection_count}
            for name in (CHART_JOB, RELABELED_JOB)
        )

    wait_until(is_rejection_count_shown, poll_interval=0.5)
    kubelet.logs["silent"] = kubelet.block_until_stopped
    cluster.seed_objects(make_pod("silent"))
    assert_panel("Archive backlog", {"pending": 1})
    assert prometheus.queried_titles == prometheus.panels.keys()

    guide = (PROJECT_ROOT / "docs/monitoring.md").read_text()
    exported = set(re.findall(r"# TYPE (podgc_\w+)", second.get("/metrics").data.decode()))
    assert set(re.findall(r"^\| `(podgc_\w+)`", guide, re.M)) == exported

    # Every series selector in the alert rules matches a series that podgc exports.
    for rule in group["rules"]:
        for series in re.findall(r"(?<![:\w])\w+{job=[^}]*}", rule["query"]):
            assert prometheus.get_api_data("query", query=series)["result"], series
