"""Runs a real Prometheus with the scrape configuration and rules that the chart renders."""

import json
import re
import time

import urllib3

from podgc.demo import binaries
from podgc.demo.processes import find_free_port, kill_process, spawn_process, wait_until
from tests.support.chart import NAMESPACE, get_object_by_kind, render_chart

CHART_JOB = "podgc/podgc"
# Two more jobs scrape the same replicas: one without honor_labels, and one that drops the
# podgc_*_pods series, which may be absent in practice.
RELABELED_JOB, SPARSE_JOB = "relabeled", "sparse"
STEP_SECONDS = 2


class Prometheus:
    """Scrapes `replicas` like the chart's ServiceMonitor, and runs panel queries like Grafana."""

    def __init__(self, cluster, replicas, dashboard):
        self.panels = {panel["title"]: panel for panel in dashboard["panels"]}
        self.queried_titles = set()
        objects = render_chart(
            {"serviceMonitor": {"enabled": True}, "prometheusRule": {"enabled": True}}
        )
        (endpoint,) = get_object_by_kind("ServiceMonitor", objects)["spec"]["endpoints"]
        targets = {
            "targets": [replica.address for replica in replicas],
            "labels": {"namespace": NAMESPACE},
        }
        scrape = {
            "job_name": "operator",
            "scrape_interval": "1s",
            "honor_labels": endpoint["honorLabels"],
            "static_configs": [targets],
            "relabel_configs": [
                {"target_label": step["targetLabel"], "replacement": step["replacement"]}
                for step in endpoint["relabelings"]
            ],
        }
        relabeled = {"job_name": RELABELED_JOB, "honor_labels": False, "relabel_configs": []}
        drop = {"action": "drop", "source_labels": ["__name__"], "regex": "podgc_\\w+_pods"}
        sparse = {"job_name": SPARSE_JOB, "relabel_configs": [], "metric_relabel_configs": [drop]}
        scrapes = [scrape, scrape | relabeled, scrape | sparse]
        rules, config = cluster.directory / "rules.json", cluster.directory / "prometheus.json"
        rules.write_text(json.dumps(get_object_by_kind("PrometheusRule", objects)["spec"]))
        config.write_text(json.dumps({"scrape_configs": scrapes, "rule_files": [str(rules)]}))
        self.address = f"127.0.0.1:{find_free_port()}"
        command = [
            binaries.install("prometheus==2.34.0") / "prometheus",
            f"--config.file={config}",
            f"--storage.tsdb.path={cluster.directory / 'tsdb'}",
            f"--web.listen-address={self.address}",
        ]
        self.start_time = int(time.time())
        cluster.cleanup.callback(
            kill_process, spawn_process(command, cluster.directory / "prometheus.log")
        )
        wait_until(self._is_ready)

    def _get(self, path, **fields):
        url = f"http://{self.address}{path}"
        return urllib3.request("GET", url, fields=fields, retries=False, timeout=30)

    def _is_ready(self):
        try:
            return self._get("/-/ready").status == 200
        except urllib3.exceptions.HTTPError:
            return False

    def get_api_data(self, path, **fields):
        response = self._get(f"/api/v1/{path}", **fields)
        assert response.status == 200, response.data
        return response.json()["data"]

    def expand_variables(self, query, namespace=".*", job=CHART_JOB):
        values = {
            "job": job,
            "namespace": namespace,
            "__interval": f"{STEP_SECONDS}s",
            "__interval_ms": STEP_SECONDS * 1000,
            "__rate_interval": "5m",
            "__range": "1h",
        }
        return re.sub(r"\$([a-z_]+)", lambda name: str(values[name[1]]), query)

    def list_variable_values(self, variable, job=CHART_JOB):
        if query := re.fullmatch(r"query_result\((.+)\)", variable["query"]):
            expression = self.expand_variables(query[1], job=job)
            results = self.get_api_data("query", query=expression)["result"]
            lines = (
                ",".join(f'{k}="{v}"' for k, v in series["metric"].items()) for series in results
            )
            return {re.search(variable["regex"].strip("/"), line)[1] for line in lines}
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        return set(
            self.get_api_data(f"label/{label}/values", **{"match[]": self.expand_variables(series)})
        )

    def query_panel(self, title, namespace=".*", job=CHART_JOB):
        """Return a panel's value per legend: the range total if it sums, else the current value."""
        self.queried_titles.add(title)
        panel, values_by_legend = self.panels[title], {}
        for target in panel["targets"]:
            query = self.expand_variables(target["expr"], namespace, job)
            if panel["options"].get("legend", {}).get("calcs") == ["sum"]:
                time_range = {"start": self.start_time, "end": time.time(), "step": STEP_SECONDS}
                results = self.get_api_data("query_range", query=query, **time_range)["result"]
            else:
                results = self.get_api_data("query", query=query)["result"]
            for series in results:
                legend = re.sub(r"{{(\w+)}}", r"{\1}", target["legendFormat"])
                points = series.get("values") or [series["value"]]
                values_by_legend[legend.format(**series["metric"])] = sum(
                    float(value) for _, value in points
                )
        return values_by_legend

    def assert_panel(self, title, expected, namespace=".*"):
        """Wait until the panel's nonzero values equal `expected`, with and without honor_labels."""

        def query_nonzero_values():
            return {
                job: {
                    legend: value
                    for legend, value in self.query_panel(title, namespace, job).items()
                    if value
                }
                for job in expected_by_job
            }

        expected_by_job = {CHART_JOB: expected, RELABELED_JOB: expected}
        try:
            wait_until(lambda: query_nonzero_values() == expected_by_job, poll_interval=0.25)
        except TimeoutError:
            assert query_nonzero_values() == expected_by_job, title
