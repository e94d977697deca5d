"""Alert rules and metric names. `make test-alerts` runs the tests that need promtool."""

import json
import subprocess

import pytest
import yaml

from manifests.tools.dashboard import build_increase_query, make_overview_panels
from manifests.tools.render import CHART
from podgc.demo.objects import make_pod
from podgc.demo.processes import wait_until
from tests.support.chart import (
    ALL_RULES_POLICY,
    PROJECT_ROOT,
    PVC_ARCHIVE_VALUES,
    get_object_by_kind,
    make_pod_per_rule,
    render_chart,
)

RULE_TEST_FILES = sorted(PROJECT_ROOT.glob("tests/data/*.test.yaml"))
RULES = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"][0]["rules"]


def run_promtool(*args, stdin=""):
    command = [PROJECT_ROOT / "build/install/promtool", *args]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.system
def test_metrics_pass_promtool_lint(install, cluster):
    stuck = make_pod("held", "Running", grace=30, finalizers=["example.com/hold"])
    cluster.seed_objects(*make_pod_per_rule(), stuck)
    controller = (
        install.apply_chart(policy=ALL_RULES_POLICY, archive=PVC_ARCHIVE_VALUES)
        .start_controller()
        .wait_until_ready()
    )
    wait_until(lambda: controller.get_metric("podgc_pods_deleted_total", rule="orphaned"))
    run_promtool("check", "metrics", stdin=controller.get("/metrics").data.decode())


@pytest.mark.system
def test_chart_rules_are_valid(tmp_path):
    rule = get_object_by_kind("PrometheusRule", render_chart({"prometheusRule": {"enabled": True}}))
    (tmp_path / "rules.json").write_text(json.dumps(rule["spec"]))
    run_promtool("check", "rules", tmp_path / "rules.json")


@pytest.mark.system
def test_alerts_pass_promtool_unit_tests():
    run_promtool("test", "rules", *RULE_TEST_FILES)


@pytest.mark.parametrize("alert", [rule["alert"] for rule in RULES if "alert" in rule])
def test_each_alert_is_tested_one_minute_before_it_fires(alert):
    def has_boundary_check(case):
        is_firing_by_minute = {
            int(check["eval_time"].removesuffix("m")): "exp_alerts" in check
            for check in case.get("alert_rule_test", ())
            if check["alertname"] == alert
        }
        return any(
            firing and is_firing_by_minute.get(minute - 1) is False
            for minute, firing in is_firing_by_minute.items()
        )

    assert any(
        has_boundary_check(case)
        for file in RULE_TEST_FILES
        for case in yaml.safe_load(file.read_text())["tests"]
    )


def test_dashboard_query_matches_recording_rule():
    query = build_increase_query('podgc_pods_deleted_total{job="$job"}').replace("$job", "podgc")
    query = query.replace("$__interval_ms / 1000", "60").replace("$__interval", "1m")
    assert RULES[0]["expr"].startswith(f"sum by (job) ({query})")


@pytest.mark.system
def test_mode_panel_maps_gauges_to_each_mode(tmp_path):
    (panel,) = (panel for panel in make_overview_panels() if panel["title"] == "Mode")
    (mapping,) = panel["fieldConfig"]["defaults"]["mappings"]
    value_by_mode = {option["text"]: int(number) for number, option in mapping["options"].items()}
    gauges_by_mode = {
        "No leader": [],
        "Live": ["leader"],
        "Dry run": ["dry_run"],
        "Braked": ["leader", "braked"],
        "Stopped": ["leader", "braked", "stopped"],
    }
    cases = [
        {
            "interval": "1m",
            "input_series": [
                {"series": f'podgc_{name}{{job="$job"}}', "values": str(int(name in active_gauges))}
                for name in ("leader", "dry_run", "braked", "stopped")
            ],
            "promql_expr_test": [
                {
                    "expr": panel["targets"][0]["expr"],
                    "exp_samples": [{"value": value_by_mode[mode]}],
                }
            ],
        }
        for mode, active_gauges in gauges_by_mode.items()
    ]
    (tmp_path / "modes.json").write_text(json.dumps({"tests": cases}))
    run_promtool("test", "rules", tmp_path / "modes.json")
