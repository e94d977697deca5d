# yaml-language-server: $schema=../../docs/policy.schema.json
# Batch and data
#
# Keeps failures for a week, and gives slow pollers time to read a result.

ttl: {succeeded: 24h, failed: 7d, disrupted: 6h}
# Only `disrupted`: a whole workflow is one owner, and each run of a CronJob a new one.
maxPerOwner: {disrupted: 5}
exclude:
  # OpenShift's operators create their finished pods again.
  namespaces: [kube-system, "openshift-*"]
overrides:
  - {name: spark-drivers, match: {selector: spark-role=driver}, minAge: 30m}
  - {name: airflow-tasks, match: {selector: "dag_id,task_id"}, minAge: 30m}
  - {name: out-of-memory, match: {reasons: [OOMKilled]}, ttl: {failed: 14d}}
