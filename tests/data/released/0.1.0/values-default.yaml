image:
  # No image is published. Build and push one, and name it here (docs/install.md).
  repository: podgc
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:..., which wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The content of a policy file. With none, podgc applies only Kubernetes' own four rules.
policy: {}

# Log and export what would be deleted. The ServiceAccount then gets no right to write.
dryRun: false

# "*" means all. An empty value is refused, because it is usually an unset variable.
scope:
  # With one namespace, podgc gets a Role there and nothing cluster-wide.
  namespace: "*"
  # A label selector, as for kubectl -l.
  selector: "*"
  # Lets an install for one namespace read nodes, which `orphaned` and `out-of-service` need.
  # An install for all namespaces always may.
  readNodes: false
  # Lets podgc mark a pod Failed, which the three node rules need. A namespace's admin cannot grant
  # that, and turns it off to install podgc for retention only.
  markFailed: true

# Write requests a second. 0 is no limit.
qps: 100
logFormat: json

replicas: 2
# For up to 50,000 pods, with room for `kubectl exec ... podgc explain`. There is no CPU limit:
# podgc runs one event loop, and throttling it would delay the renewal of its Lease.
resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 384Mi

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
# Replaces the default, which spreads the replicas across nodes.
affinity: {}

# This and prometheusRule need the Prometheus Operator. `labels` are those that yours selects by.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s

prometheusRule:
  enabled: false
  labels: {}
  # PodgcDeletionSurge needs more deletions than this in ten minutes.
  surgeDeletions: 1000
  # Names of alerts to leave out.
  disabled: []
  # Where your copy of docs/runbook.md is served. Gives each alert a runbook_url.
  runbookUrl: ""

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}
