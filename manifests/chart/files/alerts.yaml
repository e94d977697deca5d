# A Prometheus rule file for a scrape job named podgc. The chart substitutes its own job name.
# Without honor_labels, as on OpenShift, a pod's namespace is in exported_namespace.
groups:
  - name: podgc
    # The recording rule counts one minute at a time.
    interval: 1m
    rules:
      # increase() misses the initial value of a new series, which may be an entire surge.
      # docs/monitoring.md explains this expression.
      - record: job:podgc_pods_deleted:increase1m
        expr: |
          sum by (job) (
            last_over_time(podgc_pods_deleted_total{job="podgc"}[1m])
              - last_over_time(podgc_pods_deleted_total{job="podgc"}[10m] offset 1m) >= 0
            or last_over_time(podgc_pods_deleted_total{job="podgc"}[1m]) and on (instance) (
              last_over_time(process_start_time_seconds{job="podgc"}[10m] offset 1m)
              or last_over_time(process_start_time_seconds{job="podgc"}[1m]) > time() - 60 - 600
            )
          )
          or 0 * count by (job) (podgc_build_info{job="podgc"})

      - alert: PodgcDeletionSurge
        expr: |
          sum_over_time(job:podgc_pods_deleted:increase1m{job="podgc"}[10m]) > 1000
          unless avg_over_time(job:podgc_pods_deleted:increase1m{job="podgc"}[10m])
            <= 5 * avg_over_time(job:podgc_pods_deleted:increase1m{job="podgc"}[1d] offset 10m)
        labels:
          severity: critical
        annotations:
          summary: podgc deleted {{ $value }} pods in ten minutes, far more than usual.
          runbook: docs/runbook.md#podgcdeletionsurge

      # Above 95%, which is the level that podgc maintains as headroom for protected pods.
      - alert: PodgcNearClusterThreshold
        expr: |
          sum by (job) (
            max by (job, namespace, exported_namespace, outcome) (podgc_finished_pods{job="podgc"})
          )
            / max by (job) (podgc_cluster_threshold{job="podgc"} > 0)
          > 0.97
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Finished pods are at {{ $value | humanizePercentage }} of clusterThreshold.
            Past it, Kubernetes deletes them whatever the policy says.
          runbook: docs/runbook.md#podgcnearclusterthreshold

      - alert: PodgcDown
        expr: absent(podgc_build_info{job="podgc"})
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: No podgc replica can be scraped.
          runbook: docs/runbook.md#podgcdown

      - alert: PodgcNoLeader
        expr: |
          max by (job) (podgc_leader{job="podgc"}) == 0
          and min by (job) (podgc_dry_run{job="podgc"}) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: No podgc replica holds the Lease, so none deletes pods.
          runbook: docs/runbook.md#podgcnoleader

      - alert: PodgcPolicyMismatch
        expr: count by (job) (count by (job, policy) (podgc_build_info{job="podgc"})) > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: podgc's replicas run {{ $value }} different policies, and any of them may lead.
          runbook: docs/runbook.md#podgcpolicymismatch

      - alert: PodgcCacheNotSynced
        expr: min by (job, resource) (podgc_cache_synced{job="podgc"}) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A podgc replica cannot list or watch {{ $labels.resource }}.
          runbook: docs/runbook.md#podgccachenotsynced

      - alert: PodgcDeletesFailing
        expr: |
          sum by (job, namespace, exported_namespace) (
            increase(podgc_delete_errors_total{job="podgc"}[20m])
          ) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            podgc keeps failing to delete pods in
            {{ or $labels.exported_namespace $labels.namespace }}.
          runbook: docs/runbook.md#podgcdeletesfailing

      - alert: PodgcBacklog
        expr: |
          sum by (job) (max by (job, rule) (podgc_pods_due{job="podgc"})) > 500
          and max by (job) (podgc_leader{job="podgc"}) == 1
          unless max by (job) (podgc_braked{job="podgc"} + podgc_stopped{job="podgc"}) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: podgc is not keeping up; {{ $value }} pods are due.
          runbook: docs/runbook.md#podgcbacklog

      - alert: PodgcBraked
        expr: max by (job) (podgc_braked{job="podgc"}) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: podgc's new settings would delete many pods, and wait for approval.
          runbook: docs/runbook.md#podgcbraked

      # Only the leader exports podgc_stopped, so the 5m window covers a change of leader.
      - alert: PodgcStopped
        expr: max by (job) (max_over_time(podgc_stopped{job="podgc"}[5m])) == 1
        for: 4h
        labels:
          severity: warning
        annotations:
          summary: podgc's emergency stop has been on for over four hours.
          runbook: docs/runbook.md#podgcstopped

      # Only stuck GPUs alert: most stuck pods reserve little, and workload alerts cover them.
      - alert: PodgcStuckGpus
        expr: |
          sum by (job, namespace, exported_namespace) (
            max by (job, namespace, exported_namespace, cause) (
              podgc_stuck_reserved{job="podgc", resource="gpu"}
            )
          ) > 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: >-
            Stuck pods in {{ or $labels.exported_namespace $labels.namespace }} have held GPUs for
            an hour, and now hold {{ $value }}.
          runbook: docs/runbook.md#podgcstuckgpus

      # Failed attempts fire only while pods are pending. A lost record fires for an hour, even
      # after the store has recovered.
      - alert: PodgcArchiveFailing
        expr: |
          sum by (job) (increase(podgc_archive_records_total{job="podgc", result="failed"}[10m])) > 0
            and max by (job) (podgc_archive_pending{job="podgc"}) > 0
          or sum by (job) (increase(podgc_archive_records_total{job="podgc", result="lost"}[1h])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: podgc keeps failing to archive pods, or has lost records in the last hour.
          runbook: docs/runbook.md#podgcarchivefailing
