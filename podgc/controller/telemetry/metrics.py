"""Prometheus counters and histograms. The gauges are in `gauges.py`."""

import time
from collections.abc import Container
from functools import partial

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram

from podgc.controller.attempt import AttemptResult, Observer
from podgc.kube.errors import ApiError
from podgc.model import Rule
from podgc.planning.decisions import Action, Decision
from podgc.policy.schema import Policy

# A namespace's series are removed when it has had no pods for this long.
SERIES_TTL_SECONDS = 3600
_LAG_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60, 300, 900, 3600)
_PLAN_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


class Metrics(Observer):
    def __init__(self, policy: Policy) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)
        counter = partial(Counter, registry=registry)
        histogram = partial(Histogram, registry=registry)
        labels = ["namespace", "rule"]
        self._deleted = counter("podgc_pods_deleted", "Pods deleted, each counted once.", labels)
        self._errors = counter("podgc_delete_errors", "Deletes that failed after retries.", labels)
        self._remedies = counter("podgc_remedies", "Remedies, by result.", ["cause", "result"])
        for remedy in policy.remedies or ():
            for result in ("done", "failed", "spared"):
                self._remedies.labels(remedy.cause, result)
        self._requests = counter(
            "podgc_api_requests",
            "Requests to the API server, by HTTP status, or `error` if the connection failed.",
            ["verb", "code"],
        )
        self._lag = histogram(
            "podgc_delete_lag_seconds",
            "Time from a pod becoming due to its deletion.",
            buckets=_LAG_BUCKETS,
        )
        self.plan_duration = histogram(
            "podgc_plan_duration_seconds", "Time taken by one planning pass.", buckets=_PLAN_BUCKETS
        )
        # For each namespace that has series: the monotonic time at which it last had a pod.
        self._last_seen_by_namespace: dict[str, float] = {}

    def count_request(self, verb: str, code: str) -> None:
        self._requests.labels(verb, code).inc()

    def on_deleted(self, decision: Decision, lag: float, confirmed: bool) -> None:
        self._count_remedy(decision, "done")
        if decision.action is not Action.RELEASE:
            self._count_pod(self._deleted, decision)
            self._lag.observe(lag)

    def on_failed(self, decision: Decision, error: ApiError) -> None:
        self._count_remedy(decision, "failed")
        self._count_pod(self._errors, decision)

    def on_skipped(self, decision: Decision, result: AttemptResult) -> None:
        self._count_remedy(decision, "spared")

    def expire_namespace_series(self, populated: Container[str], now: float) -> None:
        """Remove the series of namespaces that have long been absent from `populated`."""
        for namespace, last_seen in list(self._last_seen_by_namespace.items()):
            if namespace in populated:
                self._last_seen_by_namespace[namespace] = now
            elif now - last_seen >= SERIES_TTL_SECONDS:
                del self._last_seen_by_namespace[namespace]
                for rule in Rule:
                    self._deleted.remove(namespace, rule)
                    self._errors.remove(namespace, rule)

    def _count_remedy(self, decision: Decision, result: str) -> None:
        if decision.remedy_target:
            self._remedies.labels(decision.remedy_target.finding.cause.name, result).inc()

    def _count_pod(self, counter: Counter, decision: Decision) -> None:
        counter.labels(decision.pod.namespace, decision.rule).inc()
        self._last_seen_by_namespace[decision.pod.namespace] = time.monotonic()
