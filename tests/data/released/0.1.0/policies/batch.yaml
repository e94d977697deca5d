# yaml-language-server: $schema=../../docs/policy.schema.json
# Batch and data clusters: keep failures for a week, and give slow pollers time to read a result.
ttl:
  succeeded: 24h
  failed: 7d
  disrupted: 6h
# Only `disrupted`: a whole workflow is one owner, and each run of a CronJob a new one.
maxPerOwner:
  disrupted: 5
exclude:
  namespaces: [kube-system]
overrides:
  - name: spark-drivers
    match:
      selector: spark-role=driver
    minAge: 30m
  - name: airflow-tasks
    match:
      selector: dag_id,task_id
    minAge: 30m
  - name: out-of-memory
    match:
      reasons: [OOMKilled]
    ttl:
      failed: 14d
