# For `promtool test rules`. Samples are one minute apart; `a` and `b` are the two replicas.
rule_files: [../../manifests/chart/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a surge that a new series already holds at its first scrape
    interval: 1m
    input_series:
      - &started {series: 'process_start_time_seconds{job="podgc",instance="a"}', values: -9000x200}
      - &scraped {series: 'podgc_build_info{job="podgc",instance="a"}', values: 1x200}
      - series: &deleted podgc_pods_deleted_total{job="podgc",instance="a",namespace="ci",rule="ttl"}
        values: _x30 5000x30
    alert_rule_test:
      - {alertname: PodgcDeletionSurge, eval_time: 29m}
      - alertname: PodgcDeletionSurge
        eval_time: 30m
        exp_alerts:
          - exp_labels: &critical {job: podgc, severity: critical}
            exp_annotations:
              summary: podgc deleted 5000 pods in ten minutes, far more than usual.
              runbook: &surge docs/runbook.md#podgcdeletionsurge
      - {alertname: PodgcDeletionSurge, eval_time: 41m}

  - name: a surge by a replica that has only just started
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="podgc",instance="a"}', values: _x30 1770x30}
      - {series: *deleted, values: _x30 1001x30}
    alert_rule_test:
      - {alertname: PodgcDeletionSurge, eval_time: 29m}
      - alertname: PodgcDeletionSurge
        eval_time: 30m
        exp_alerts:
          - exp_labels: *critical
            exp_annotations:
              summary: podgc deleted 1001 pods in ten minutes, far more than usual.
              runbook: *surge

  - name: an old total is no surge, when scraping begins or after a short or a long gap
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="podgc",instance="a"}
        values: -9000x9 stale _x3 -9000x9 stale _x20 -9000x9
      - {series: *deleted, values: 90000x9 stale _x3 90007x9 stale _x20 90007x9}
    alert_rule_test:
      - {alertname: PodgcDeletionSurge, eval_time: 1m}
      - {alertname: PodgcDeletionSurge, eval_time: 15m}
      - {alertname: PodgcDeletionSurge, eval_time: 46m}
    promql_expr_test:
      - expr: &total sum_over_time(job:podgc_pods_deleted:increase1m[1h])
        eval_time: 50m
        exp_samples: [{labels: '{job="podgc"}', value: 7}]

  - name: each deletion counts once across a restart and a change of leader
    interval: 1m
    input_series:
      - *started
      - {series: 'process_start_time_seconds{job="podgc",instance="b"}', values: -9000x60}
      - {series: *deleted, values: _x5 100 300 stale 20 50 stale}
      - series: podgc_pods_deleted_total{job="podgc",instance="b",namespace="ci",rule="ttl"}
        values: _x11 4 9x20
    promql_expr_test:
      - {expr: *total, eval_time: 30m, exp_samples: [{labels: '{job="podgc"}', value: 359}]}

  - name: a busy cluster needs five times its usual rate
    interval: 1m
    input_series:
      - *started
      - {series: *deleted, values: 0+200x120 28000+4000x10}
    alert_rule_test:
      - {alertname: PodgcDeletionSurge, eval_time: 120m}
      - {alertname: PodgcDeletionSurge, eval_time: 122m}
      - alertname: PodgcDeletionSurge
        eval_time: 123m
        exp_alerts:
          - exp_labels: *critical
            exp_annotations:
              summary: podgc deleted 13600 pods in ten minutes, far more than usual.
              runbook: *surge

  - name: finished pods pass the 95% that podgc holds, counted once for two replicas
    interval: 1m
    input_series:
      - {series: 'podgc_cluster_threshold{job="podgc",instance="a"}', values: 1000x60}
      - {series: 'podgc_cluster_threshold{job="podgc",instance="b"}', values: 1000x60}
      - series: &finished podgc_finished_pods{job="podgc",instance="a",namespace="ci",outcome="failed"}
        values: 850x19 880x40
      - series: podgc_finished_pods{job="podgc",instance="b",namespace="ci",outcome="failed"}
        values: 850x19 880x40
      - series: podgc_finished_pods{job="podgc",instance="a",namespace="web",outcome="failed"}
        values: 100x60
    alert_rule_test:
      - {alertname: PodgcNearClusterThreshold, eval_time: 34m}
      - alertname: PodgcNearClusterThreshold
        eval_time: 35m
        exp_alerts:
          - exp_labels: &warning {job: podgc, severity: warning}
            exp_annotations:
              summary: >-
                Finished pods are at 98% of clusterThreshold.
                Past it, Kubernetes deletes them whatever the policy says.
              runbook: docs/runbook.md#podgcnearclusterthreshold

  - name: a dry run with no clusterThreshold is quiet, though it has a backlog and no leader
    interval: 1m
    input_series:
      - *scraped
      - {series: 'podgc_cluster_threshold{job="podgc",instance="a"}', values: 0x60}
      - {series: *finished, values: 9000x60}
      - {series: 'podgc_dry_run{job="podgc",instance="a"}', values: 1x60}
      - {series: 'podgc_leader{job="podgc",instance="a"}', values: 0x60}
      - {series: 'podgc_pods_due{job="podgc",instance="a",rule="ttl"}', values: 9000x60}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 60m, exp_samples: []}

  - name: one replica goes, then the other
    interval: 1m
    input_series:
      - {series: 'podgc_build_info{job="podgc",instance="a"}', values: 1 stale}
      - {series: 'podgc_build_info{job="podgc",instance="b"}', values: 1x19 stale}
    alert_rule_test:
      - {alertname: PodgcDown, eval_time: 34m}
      - alertname: PodgcDown
        eval_time: 35m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: No podgc replica can be scraped.
              runbook: docs/runbook.md#podgcdown

  - name: the leader steps down and nobody follows
    interval: 1m
    input_series:
      - {series: 'podgc_dry_run{job="podgc",instance="a"}', values: 0x60}
      - {series: 'podgc_leader{job="podgc",instance="a"}', values: 1x19 0x40}
      - {series: 'podgc_leader{job="podgc",instance="b"}', values: 0x60}
    alert_rule_test:
      - {alertname: PodgcNoLeader, eval_time: 34m}
      - alertname: PodgcNoLeader
        eval_time: 35m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: No podgc replica holds the Lease, so none deletes pods.
              runbook: docs/runbook.md#podgcnoleader

  - name: one replica loses a watch
    interval: 1m
    input_series:
      - {series: 'podgc_cache_synced{job="podgc",instance="a",resource="pods"}', values: 0 1x18 0x40}
      - {series: 'podgc_cache_synced{job="podgc",instance="a",resource="nodes"}', values: 1x60}
      - {series: 'podgc_cache_synced{job="podgc",instance="b",resource="pods"}', values: 1x60}
    alert_rule_test:
      - {alertname: PodgcCacheNotSynced, eval_time: 34m}
      - alertname: PodgcCacheNotSynced
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: podgc, resource: pods, severity: warning}
            exp_annotations:
              summary: A podgc replica cannot list or watch pods.
              runbook: docs/runbook.md#podgccachenotsynced

  - name: deletes keep failing in one namespace, and failed briefly in another
    interval: 1m
    input_series:
      - series: podgc_delete_errors_total{job="podgc",instance="a",namespace="ci",rule="ttl"}
        values: 1x4 2x9 3x9 4x9 5x9
      - series: podgc_delete_errors_total{job="podgc",instance="a",namespace="web",rule="ttl"}
        values: 1 50 90x60
    alert_rule_test:
      - {alertname: PodgcDeletesFailing, eval_time: 34m}
      - alertname: PodgcDeletesFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: podgc, namespace: ci, severity: warning}
            exp_annotations:
              summary: podgc keeps failing to delete pods in ci.
              runbook: docs/runbook.md#podgcdeletesfailing

  - name: a backlog that lasts, counted once for two replicas
    interval: 1m
    input_series:
      - {series: 'podgc_leader{job="podgc",instance="a"}', values: 1x60}
      - {series: 'podgc_leader{job="podgc",instance="b"}', values: 0x60}
      - {series: 'podgc_braked{job="podgc",instance="a"}', values: 0x60}
      - {series: 'podgc_stopped{job="podgc",instance="a"}', values: 0x60}
      - {series: 'podgc_pods_due{job="podgc",instance="a",rule="ttl"}', values: 500x9 501x50}
      - {series: 'podgc_pods_due{job="podgc",instance="b",rule="ttl"}', values: 500x9 501x50}
    alert_rule_test:
      - {alertname: PodgcBacklog, eval_time: 39m}
      - alertname: PodgcBacklog
        eval_time: 40m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: podgc is not keeping up; 501 pods are due.
              runbook: docs/runbook.md#podgcbacklog

  - name: a rollout that ends, then one that leaves two policies running
    interval: 1m
    input_series:
      - {series: 'podgc_build_info{job="podgc",instance="a",policy="1"}', values: 1x14 stale}
      - {series: 'podgc_build_info{job="podgc",instance="b",policy="2",version="1"}', values: 1x60}
      - {series: 'podgc_build_info{job="podgc",instance="c",policy="2",version="2"}', values: 1x60}
      - {series: 'podgc_build_info{job="podgc",instance="d",policy="3"}', values: _x20 1x20 stale}
      - {series: 'podgc_build_info{job="other",instance="e",policy="4"}', values: 1x60}
    alert_rule_test:
      - {alertname: PodgcPolicyMismatch, eval_time: 15m}
      - {alertname: PodgcPolicyMismatch, eval_time: 34m}
      - alertname: PodgcPolicyMismatch
        eval_time: 35m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: podgc's replicas run 2 different policies, and any of them may lead.
              runbook: docs/runbook.md#podgcpolicymismatch
      - {alertname: PodgcPolicyMismatch, eval_time: 41m}

  - name: finished pods add up where Prometheus renames namespace, and as series come and go
    interval: 1m
    input_series:
      - {series: 'podgc_cluster_threshold{job="podgc",instance="a"}', values: 1000x90}
      - series: podgc_finished_pods{job="podgc",instance="a",namespace="podgc",exported_namespace="ci",outcome="failed"}
        values: _x18 500x30 stale
      - series: podgc_finished_pods{job="podgc",instance="b",namespace="podgc",exported_namespace="ci",outcome="failed"}
        values: _x18 500x30 stale
      - series: podgc_finished_pods{job="podgc",instance="a",namespace="podgc",exported_namespace="web",outcome="failed"}
        values: _x20 480x28 stale
    alert_rule_test:
      - {alertname: PodgcNearClusterThreshold, eval_time: 17m}
      - {alertname: PodgcNearClusterThreshold, eval_time: 34m}
      - alertname: PodgcNearClusterThreshold
        eval_time: 35m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: >-
                Finished pods are at 98% of clusterThreshold.
                Past it, Kubernetes deletes them whatever the policy says.
              runbook: docs/runbook.md#podgcnearclusterthreshold
      - {alertname: PodgcNearClusterThreshold, eval_time: 49m}

  - name: failing deletes name the pods' namespace where Prometheus renames it
    interval: 1m
    input_series:
      - series: podgc_delete_errors_total{job="podgc",instance="a",namespace="podgc",exported_namespace="ci",rule="ttl"}
        values: 1x4 2x9 3x9 4x9 5x9
      - series: podgc_delete_errors_total{job="podgc",instance="a",namespace="podgc",exported_namespace="web",rule="ttl"}
        values: 1 50 90x60
    alert_rule_test:
      - {alertname: PodgcDeletesFailing, eval_time: 34m}
      - alertname: PodgcDeletesFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: podgc, namespace: podgc, exported_namespace: ci, severity: warning}
            exp_annotations:
              summary: podgc keeps failing to delete pods in ci.
              runbook: docs/runbook.md#podgcdeletesfailing

  - name: a surge adds up across renamed namespaces
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="podgc",instance="a",namespace="podgc"}', values: -9000x60}
      - series: podgc_pods_deleted_total{job="podgc",instance="a",namespace="podgc",exported_namespace="ci",rule="ttl"}
        values: _x5 600x30
      - series: podgc_pods_deleted_total{job="podgc",instance="a",namespace="podgc",exported_namespace="web",rule="ttl"}
        values: _x5 500x30
    promql_expr_test:
      - {expr: *total, eval_time: 30m, exp_samples: [{labels: '{job="podgc"}', value: 1100}]}

  - name: the store goes down, deletes wait, and it comes back
    interval: 1m
    input_series:
      - series: &failed podgc_archive_records_total{job="podgc",instance="a",result="failed"}
        values: 0x19 1+1x39 40x30
      - {series: &pending 'podgc_archive_pending{job="podgc",instance="a"}', values: 0x19 900x39 0x30}
      - {series: 'podgc_archive_pending{job="podgc",instance="b"}', values: 0x90}
      - {series: 'podgc_leader{job="podgc",instance="a"}', values: 1x90}
      - {series: 'podgc_pods_due{job="podgc",instance="a",rule="ttl"}', values: 0x19 900x39 0x30}
    alert_rule_test:
      - {alertname: PodgcArchiveFailing, eval_time: 34m}
      - alertname: PodgcArchiveFailing
        eval_time: 35m
        exp_alerts: &archive_failing
          - exp_labels: *warning
            exp_annotations:
              summary: podgc keeps failing to archive pods, or has lost records in the last hour.
              runbook: docs/runbook.md#podgcarchivefailing
      # The cause is reported before its effect.
      - {alertname: PodgcBacklog, eval_time: 35m}
      - {alertname: PodgcArchiveFailing, eval_time: 60m}

  - name: a short outage that lost a record
    interval: 1m
    input_series:
      - {series: *failed, values: 0x19 30x70}
      - {series: *pending, values: 0x19 5 0x70}
      - {series: 'podgc_archive_records_total{job="podgc",instance="a",result="lost"}', values: 0x19 1x70}
    alert_rule_test:
      - {alertname: PodgcArchiveFailing, eval_time: 34m}
      - {alertname: PodgcArchiveFailing, eval_time: 35m, exp_alerts: *archive_failing}
      - {alertname: PodgcArchiveFailing, eval_time: 81m}

  - name: neither stray failures nor a long first run with missing logs is a failing archive
    interval: 1m
    input_series:
      - *scraped
      - {series: *failed, values: 0+1x30 30x60}
      - {series: *pending, values: 0x30 9000x60}
      - series: podgc_archive_records_total{job="podgc",instance="a",result="incomplete"}
        values: 0+50x90
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[90m])', eval_time: 90m, exp_samples: []}
