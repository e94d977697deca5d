# As alerts.test.yaml, for the alerts on what waits for a person: the brake, a stop and stuck GPUs.
rule_files: [../../manifests/chart/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a brake that holds a backlog until it is approved
    interval: 1m
    input_series:
      - {series: 'podgc_braked{job="podgc",instance="a"}', values: 0x9 1x49 0x10}
      - {series: 'podgc_stopped{job="podgc",instance="a"}', values: 0x70}
      - &not_braked {series: 'podgc_braked{job="podgc",instance="b"}', values: 0x300}
      - {series: 'podgc_stopped{job="podgc",instance="b"}', values: 0x70}
      - &leader {series: 'podgc_leader{job="podgc",instance="a"}', values: 1x300}
      - &due {series: 'podgc_pods_due{job="podgc",instance="a",rule="ttl"}', values: 9000x300}
    alert_rule_test:
      - {alertname: PodgcBraked, eval_time: 14m}
      - alertname: PodgcBraked
        eval_time: 15m
        exp_alerts:
          - exp_labels: &warning {job: podgc, severity: warning}
            exp_annotations:
              summary: podgc's new settings would delete many pods, and wait for approval.
              runbook: docs/runbook.md#podgcbraked
      - {alertname: PodgcBacklog, eval_time: 59m}
      - {alertname: PodgcBraked, eval_time: 60m}

  - name: a stop that is left on through a change of leader
    interval: 1m
    input_series:
      - {series: 'podgc_stopped{job="podgc",instance="a"}', values: 0x9 1x89 stale}
      - {series: 'podgc_stopped{job="podgc",instance="b"}', values: 0x101 1x157 0x40}
      - {series: 'podgc_braked{job="podgc",instance="a"}', values: 0x99 stale}
      - *not_braked
      - *leader
      - *due
    alert_rule_test:
      - {alertname: PodgcBacklog, eval_time: 249m}
      - {alertname: PodgcStopped, eval_time: 249m}
      - alertname: PodgcStopped
        eval_time: 250m
        exp_alerts:
          - exp_labels: *warning
            exp_annotations:
              summary: podgc's emergency stop has been on for over four hours.
              runbook: docs/runbook.md#podgcstopped
      - {alertname: PodgcStopped, eval_time: 265m}

  - name: GPUs stay stuck in two namespaces, briefly in a third, and only CPU in a fourth
    interval: 1m
    input_series:
      - series: podgc_stuck_reserved{job="podgc",instance="a",namespace="ml",cause="init",resource="gpu"}
        values: _x10 2x69 0x20
      - series: podgc_stuck_reserved{job="podgc",instance="b",namespace="ml",cause="init",resource="gpu"}
        values: _x10 2x69 0x20
      - series: podgc_stuck_reserved{job="podgc",instance="a",namespace="ml",cause="dead",resource="gpu"}
        values: _x30 4x49 0x20
      - series: podgc_stuck_reserved{job="podgc",instance="a",namespace="podgc",exported_namespace="lab",cause="dead",resource="gpu"}
        values: _x10 1x69 stale
      - series: podgc_stuck_reserved{job="podgc",instance="a",namespace="ci",cause="init",resource="gpu"}
        values: 8x50 0x50
      - series: podgc_stuck_reserved{job="podgc",instance="a",namespace="web",cause="init",resource="cpu"}
        values: 8x100
    alert_rule_test:
      - {alertname: PodgcStuckGpus, eval_time: 69m}
      - alertname: PodgcStuckGpus
        eval_time: 70m
        exp_alerts:
          - exp_labels: {job: podgc, namespace: ml, severity: warning}
            exp_annotations:
              summary: Stuck pods in ml have held GPUs for an hour, and now hold 6.
              runbook: docs/runbook.md#podgcstuckgpus
          - exp_labels: {job: podgc, namespace: podgc, exported_namespace: lab, severity: warning}
            exp_annotations:
              summary: Stuck pods in lab have held GPUs for an hour, and now hold 1.
              runbook: docs/runbook.md#podgcstuckgpus
      - {alertname: PodgcStuckGpus, eval_time: 80m}
