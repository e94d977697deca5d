"""The Grafana dashboard. Replicas export the same gauges, so queries take max before sum."""

from manifests.tools.panels import (
    DATASOURCE,
    make_bar_panel,
    make_stacked_panel,
    make_stat_panel,
    make_time_series_panel,
)

JOB = 'job="$job"'
GRID_WIDTH = 24


def filter_by_namespace(query, namespaces="$namespace"):
    """Return `query(labels)` limited to `namespaces`, with the pod's namespace in `namespace`.

    Without honor_labels, as on OpenShift, Prometheus renames that label to `exported_namespace`.
    """
    honored = query(f'{JOB}, exported_namespace="", namespace=~"{namespaces}"')
    renamed = query(f'{JOB}, exported_namespace!="", exported_namespace=~"{namespaces}"')
    return (
        f'({honored}) or label_replace({renamed}, "namespace", "$1", "exported_namespace", "(.+)")'
    )


def build_increase_query(counter):
    """Like increase(), but includes the initial value of a new series (docs/monitoring.md)."""
    started = f"process_start_time_seconds{{{JOB}}}"
    return f"""
  last_over_time({counter}[$__interval])
    - last_over_time({counter}[10m] offset $__interval) >= 0
  or last_over_time({counter}[$__interval]) and on (instance) (
    last_over_time({started}[10m] offset $__interval)
    or last_over_time({started}[$__interval]) > time() - $__interval_ms / 1000 - 600
  )
"""


def build_namespaced_increase_query(counter):
    return filter_by_namespace(lambda labels: build_increase_query(f"{counter}{{{labels}}}"))


def build_pod_count_query(gauge, by, namespaces="$namespace"):
    series = filter_by_namespace(lambda labels: f"{gauge}{{{labels}}}", namespaces)
    return f"max by (namespace, {by}) ({series})"


def build_finished_pods_query(namespaces="$namespace"):
    return build_pod_count_query("podgc_finished_pods", "outcome", namespaces)


def build_quantile_queries(histogram):
    buckets = f"sum by (le) (rate({histogram}_bucket{{{JOB}}}[$__rate_interval]))"
    return {f"p{rank}": f"histogram_quantile({rank / 100}, {buckets})" for rank in (50, 99)}


def make_overview_panels():
    modes = {
        "0": {"text": "No leader", "color": "red"},
        "1": {"text": "Live", "color": "green"},
        "2": {"text": "Dry run", "color": "blue"},
        "3": {"text": "Braked", "color": "orange"},
        "4": {"text": "Stopped", "color": "red"},
    }
    return [
        make_stat_panel(
            "Mode",
            "Live while a replica holds the Lease. Braked waits for `podgc approve`, and Stopped "
            "for `podgc resume`. A dry run takes no Lease and deletes nothing.",
            f"4 * max(podgc_stopped{{{JOB}}}) > 0 or 3 * max(podgc_braked{{{JOB}}}) > 0 "
            f"or max(podgc_leader{{{JOB}}}) > 0 or 2 * min(podgc_dry_run{{{JOB}}})",
            mappings=[{"type": "value", "options": modes}],
        ),
        make_stat_panel(
            "Ready replicas",
            "Replicas whose informer caches are synced.",
            f"sum(min by (instance) (podgc_cache_synced{{{JOB}}})) or vector(0)",
            colors={0: "red", 1: "green"},
        ),
        make_stat_panel(
            "Version and policy",
            "`summary.policy.hash` of `podgc report -o json`. Two entries mean a rollout.",
            f"count by (version, policy) (podgc_build_info{{{JOB}}})",
            legend="{{version}} {{policy}}",
        ),
        make_stat_panel(
            "Finished pods",
            "Succeeded and Failed pods in the chosen namespaces.",
            f"sum({build_finished_pods_query()}) or 0 * count(podgc_build_info{{{JOB}}})",
        ),
        make_stat_panel(
            "Share of clusterThreshold",
            "All namespaces. Above 100%, PodGC deletes finished pods regardless of the policy.",
            f"(sum({build_finished_pods_query('.*')}) or vector(0)) "
            f"/ max(podgc_cluster_threshold{{{JOB}}} > 0)",
            colors={0: "green", 0.97: "orange", 1: "red"},
            unit="percentunit",
            noValue="Off",
        ),
        make_stat_panel(
            "Clock skew",
            "How far a replica's clock is ahead of the API server's. podgc uses the earlier one.",
            f"max(podgc_clock_skew_seconds{{{JOB}}})",
            colors={0: "green", 30: "orange"},
            unit="s",
            decimals=0,
        ),
    ]


def make_deletion_panels():
    deleted = build_namespaced_increase_query("podgc_pods_deleted_total")
    return [
        make_bar_panel(
            "Deletions by rule", "The legend has totals for the time range.", deleted, "rule"
        ),
        make_bar_panel(
            "Deletions by namespace", "The same deletions, by namespace.", deleted, "namespace"
        ),
        make_stacked_panel(
            "Backlog",
            "Pods due for deletion, in all namespaces. In a dry run, what podgc would delete.",
            {"{{rule}}": f"max by (rule) (podgc_pods_due{{{JOB}}})"},
        ),
        make_time_series_panel(
            "Delete lag",
            "From when a pod became due until it was deleted, in all namespaces.",
            build_quantile_queries("podgc_delete_lag_seconds"),
            unit="s",
        ),
    ]


def make_finished_pod_panels():
    return [
        make_stacked_panel(
            "Finished pods by namespace",
            "The ten namespaces with the most finished pods at each time.",
            {"{{namespace}}": f"topk(10, sum by (namespace) ({build_finished_pods_query()}) > 0)"},
        ),
        make_stacked_panel(
            "Finished pods by outcome",
            "Disrupted means that the cluster ended the pod, as in an eviction.",
            {"{{outcome}}": f"sum by (outcome) ({build_finished_pods_query()})"},
        ),
    ]


def make_reserved_panel(title, resource, **settings):
    series = filter_by_namespace(
        lambda labels: f'podgc_stuck_reserved{{{labels}, resource="{resource}"}}'
    )
    return make_stacked_panel(
        title,
        "The resource requests of stuck pods. A pod without a node reserves nothing.",
        {"{{namespace}} {{cause}}": f"max by (namespace, cause) ({series}) > 0"},
        **settings,
    )


def make_stuck_panels():
    return [
        make_stacked_panel(
            "Stuck pods",
            "Pods that need intervention. `podgc report --only stuck` gives the cause and fix.",
            {
                "{{namespace}} {{cause}}": build_pod_count_query("podgc_stuck_pods", "cause")
                + " > 0"
            },
        ),
        make_reserved_panel("Stuck GPUs", "gpu"),
        make_reserved_panel("Stuck CPU", "cpu"),
        make_reserved_panel("Stuck memory", "memory", unit="bytes"),
        make_bar_panel(
            "Remedies",
            "In all namespaces. `spared` means that the check before the write kept the pod.",
            build_increase_query(f"podgc_remedies_total{{{JOB}}}"),
            "cause",
            "result",
        ),
        make_bar_panel(
            "Failed deletes",
            "Each retry of a failed delete is counted again.",
            build_namespaced_increase_query("podgc_delete_errors_total"),
            "namespace",
            "rule",
        ),
    ]


def make_archive_panels():
    return [
        make_bar_panel(
            "Archive records",
            "In all namespaces. `incomplete`: a log is missing. `lost`: deleted during a store "
            "outage. `failed`: attempts, which are retried. Empty without an archive.",
            build_increase_query(f"podgc_archive_records_total{{{JOB}}}"),
            "result",
        ),
        make_time_series_panel(
            "Archive backlog",
            "Pods that have yet to be archived, in all namespaces. Retention waits for them.",
            {"pending": f"max(podgc_archive_pending{{{JOB}}})"},
        ),
    ]


def make_controller_panels():
    return [
        make_bar_panel(
            "API errors",
            "`error` means that there was no response. 404, 409 and 410 are routine, and excluded.",
            build_increase_query(f'podgc_api_requests_total{{{JOB}, code!~"2..|404|409|410"}}'),
            "verb",
            "code",
        ),
        make_stacked_panel(
            "Leader",
            "The replica that holds the Lease.",
            {"{{instance}}": f"max by (instance) (podgc_leader{{{JOB}}})"},
            lineInterpolation="stepAfter",
        ),
        make_time_series_panel(
            "Planning time",
            "Duration of one planning pass.",
            build_quantile_queries("podgc_plan_duration_seconds"),
            unit="s",
        ),
        make_time_series_panel(
            "Memory",
            "Resident memory of each replica.",
            {"{{instance}}": f"max by (instance) (process_resident_memory_bytes{{{JOB}}})"},
            unit="bytes",
        ),
    ]


def assign_grid_positions(panels, top, width, height):
    column_count = GRID_WIDTH // width
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        position = {"x": column * width, "y": top + row * height, "w": width, "h": height}
        yield panel | {"gridPos": position}


def make_query_variable(name, label, query, **settings):
    on_time_range_change, alphabetical = 2, 1
    return {
        "type": "query",
        "name": name,
        "label": label,
        "datasource": DATASOURCE,
        "query": query,
        "refresh": on_time_range_change,
        "sort": alphabetical,
        **settings,
    }


def build_dashboard():
    graphs = [
        *make_deletion_panels(),
        *make_finished_pod_panels(),
        *make_stuck_panels(),
        *make_archive_panels(),
        *make_controller_panels(),
    ]
    panels = [
        *assign_grid_positions(make_overview_panels(), top=0, width=4, height=4),
        *assign_grid_positions(graphs, top=4, width=12, height=8),
    ]
    by_namespace = "podgc_finished_pods|podgc_stuck_pods|podgc_pods_deleted_total"
    namespace_series = filter_by_namespace(
        lambda labels: f'last_over_time({{__name__=~"{by_namespace}", {labels}}}[$__range])', ".*"
    )
    variables = [
        {"type": "datasource", "name": "datasource", "label": "Data source", "query": "prometheus"},
        make_query_variable("job", "Install", "label_values(podgc_build_info, job)"),
        make_query_variable(
            "namespace",
            "Namespace",
            f"query_result(count by (namespace) ({namespace_series}))",
            regex='/namespace="([^"]+)"/',
            multi=True,
            includeAll=True,
            allValue=".*",
            current={"text": "All", "value": "$__all"},
        ),
    ]
    return {
        "uid": "podgc-overview",
        "title": "podgc",
        "tags": ["kubernetes", "podgc"],
        "schemaVersion": 39,
        "time": {"from": "now-6h", "to": "now"},
        "refresh": "1m",
        "graphTooltip": 1,
        "templating": {"list": variables},
        "panels": [panel | {"id": number} for number, panel in enumerate(panels, 1)],
    }
