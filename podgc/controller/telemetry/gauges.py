"""The metrics that are computed at each scrape. Standby replicas export them too."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import astuple
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from podgc import __version__
from podgc.archive.archiver import RESULTS, Archiver
from podgc.controller.attempt import BlockReason
from podgc.controller.brake import BrakeState
from podgc.controller.manager import Controller
from podgc.controller.telemetry.metrics import SERIES_TTL_SECONDS, Metrics
from podgc.kube.clock import ServerClock
from podgc.model import Rule
from podgc.planning.stuck import find_stuck_pods

type _LabelValues = tuple[str, ...]
# In the order of the fields of `Requests`.
_RESOURCES = ("cpu", "memory", "gpu")


class SparseSeries:
    """Exports a series from its first non-zero value until an hour after its last."""

    def __init__(self) -> None:
        self._seen_at: dict[_LabelValues, float] = {}

    def update(self, values: Mapping[Any, float]) -> dict[_LabelValues, float]:
        """Record the non-zero `values`, and return the value of each series to export."""
        now = time.monotonic()
        seen_at = self._seen_at | dict.fromkeys(values, now)
        self._seen_at = {
            labels: at for labels, at in seen_at.items() if now - at < SERIES_TTL_SECONDS
        }
        return {labels: values.get(labels, 0) for labels in self._seen_at}


class Gauges:
    def __init__(self, metrics: Metrics, controller: Controller, clock: ServerClock) -> None:
        self._metrics, self._controller, self._clock = metrics, controller, clock
        self._cluster_index = controller.cache.cluster_index
        self._stuck_counts: Counter[_LabelValues] = Counter()
        self._reserved_amounts: dict[_LabelValues, float] = {}
        self._finished_series, self._stuck_series = SparseSeries(), SparseSeries()
        self._reserved_series = SparseSeries()

    def count_stuck_pods(self, _requested_at: float) -> float:
        """Update the counts. Return the seconds until a pod may become stuck without an event."""
        cluster_index, now = self._cluster_index, self._clock.now()
        stuck = find_stuck_pods(
            cluster_index, now, self._controller.reconciler.get_node_rule_uids()
        )
        self._stuck_counts, self._reserved_amounts = Counter(), defaultdict(float)
        for uid, finding in stuck.findings.items():
            pod = cluster_index.pods[uid]
            self._stuck_counts[pod.namespace, finding.cause.name] += 1
            if not (pod.diagnostics or pod.termination):
                self._controller.cache.needs_diagnostics.set()
            amounts = astuple(cluster_index.get_reserved_resources(pod))
            for resource, amount in zip(_RESOURCES, amounts, strict=True):
                if amount:
                    self._reserved_amounts[pod.namespace, finding.cause.name, resource] += amount
        self._metrics.expire_namespace_series(cluster_index.namespace_pod_counts, time.monotonic())
        return stuck.requeue_at - now

    def collect(self) -> Iterator[Metric]:
        controller, policy = self._controller, self._cluster_index.resolved_policy.policy
        cache, gate, queue = controller.cache, controller.gate, controller.queue
        due = queue.count_due() or Counter()
        yield _build_gauge(
            "podgc_pods_due",
            "Pods that are due for deletion now.",
            ["rule"],
            {(rule,): due[rule] for rule in Rule},
        )
        blocked = queue.count_blocked(gate.check_pause(), gate.brake_reason)
        yield _build_gauge(
            "podgc_pods_blocked",
            "Due pods that this replica is not deleting, by the first reason that blocks them.",
            ["reason"],
            {(r,): blocked[r] for r in BlockReason if r is not BlockReason.NOT_SELECTED},
        )
        yield _build_gauge(
            "podgc_finished_pods",
            "Succeeded and Failed pods in scope, including protected ones.",
            ["namespace", "outcome"],
            self._finished_series.update(self._cluster_index.finished_counts),
        )
        yield _build_gauge(
            "podgc_stuck_pods",
            "Pods that will not finish or be deleted without intervention.",
            ["namespace", "cause"],
            self._stuck_series.update(self._stuck_counts),
        )
        yield _build_gauge(
            "podgc_stuck_reserved",
            "Resource requests of stuck pods: CPU cores, bytes of memory and GPUs.",
            ["namespace", "cause", "resource"],
            self._reserved_series.update(self._reserved_amounts),
        )
        yield _build_gauge(
            "podgc_cache_synced",
            "1 while the informer has synced and its watch is open.",
            ["resource"],
            {(resource,): cache.has_synced(resource) for resource in cache.informers},
        )
        yield _build_gauge(
            "podgc_build_info",
            "The version, and the policy's hash.",
            ["version", "policy"],
            {(__version__, policy.digest): 1},
        )
        if controller.archiver:
            yield from _collect_archive_metrics(controller.archiver)
        # A standby does not track the Lease's annotations, so its brake and stop can be stale.
        is_leader = controller.is_leader()
        controls = controller.controls if is_leader else None
        is_braked = controls is not None and controls.brake_state is BrakeState.ON
        skew = self._clock.get_skew()
        for name, help_text, value in (
            ("leader", "1 on the replica that deletes.", is_leader and not gate.is_dry_run),
            ("braked", "1 while deletions wait for approval.", is_braked),
            ("stopped", "1 after `podgc stop`.", controls is not None and controls.is_stopped),
            ("dry_run", "1 in a dry run.", gate.is_dry_run),
            ("cluster_threshold", "The policy's clusterThreshold.", policy.cluster_threshold),
            ("clock_skew_seconds", "How far this clock is ahead of the API server's.", skew),
        ):
            yield GaugeMetricFamily(f"podgc_{name}", help_text, value=float(value))


def _collect_archive_metrics(archiver: Archiver) -> Iterator[Metric]:
    yield GaugeMetricFamily(
        "podgc_archive_pending", "Pods that are not archived yet.", value=archiver.count_pending()
    )
    records = CounterMetricFamily(
        "podgc_archive_records", "Pods archived or lost, and failed attempts.", labels=["result"]
    )
    for result in RESULTS:
        records.add_metric([result], archiver.results[result])
    yield records


def _build_gauge(
    name: str, help_text: str, labels: list[str], samples: dict[_LabelValues, float]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(name, help_text, labels=labels)
    for label_values, value in samples.items():
        family.add_metric(label_values, value)
    return family
