from collections import Counter

from podgc.controller.telemetry.metrics import Metrics
from tests.support.planning import build_report, load_policy, make_pod


def test_namespace_series_expire_an_hour_after_its_last_pod():
    metrics = Metrics(load_policy("{}"))
    decision = build_report("ttl: {succeeded: 0}", make_pod("p")).plan.deletions[0]
    metrics.on_deleted(decision, 0, True)

    def get_count_at(now, **pod_counts):
        metrics.expire_namespace_series(Counter(pod_counts), now)
        labels = {"namespace": "default", "rule": "ttl"}
        return metrics.registry.get_sample_value("podgc_pods_deleted_total", labels)

    assert get_count_at(10**9, default=1) == 1
    assert get_count_at(10**9 + 3599) == 1
    assert get_count_at(10**9 + 3600) is None
