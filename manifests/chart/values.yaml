image:
  # No image is published. Build and push one, and name it here (docs/install.md).
  repository: podgc
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:..., which takes precedence over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The next six keys show their defaults in comments, so that the chart can tell a value that you
# set from one that an upgrade omitted (docs/install.md).

# The content of a policy file. By default podgc applies only the four rules of PodGC.
# policy: {}

# Log and export what would be deleted. The ServiceAccount then gets no write permissions.
# dryRun: false

# "*" means all. An empty value is rejected, because it usually comes from an unset shell variable.
# scope:
#   # With one namespace, podgc gets a Role there and nothing cluster-wide.
#   namespace: "*"
#   # A label selector, as for kubectl -l.
#   selector: "*"
#   # Lets an install for one namespace read nodes, which `orphaned` and `out-of-service` need.
#   # An install for all namespaces always reads nodes.
#   readNodes: false
#   # Grants patch on pods/status, which the node rules and three remedies need. Set it to false
#   # to install with the built-in admin role, which cannot grant that.
#   markFailed: true

# Rate limit, in write requests per second. 0 is unlimited.
# qps: 100

# replicas: 2

# Where finished pods and their logs are stored before deletion. Disabled unless a key is set.
# archive: {}
#   # s3://bucket/prefix, gs://... or az://... With a claim, the path at which it is mounted.
#   # url: s3://bucket/prefix
#   # A PersistentVolumeClaim in podgc's namespace. Every replica mounts it, so it must be
#   # ReadWriteMany unless they share a node.
#   # existingClaim: podgc-archive

# Keys that an upgrade intentionally omits, such as policy.exclude.selector.
useDefault: []

# A hash from `podgc status`, in quotes. Settings with this hash do not engage the brake.
approvedPolicy: ""

# Groups that may read the policy, the scope and the Lease, which podgc's commands use by default.
policyReaders: []

logFormat: json

serviceAccount:
  # For a bucket's workload identity, such as eks.amazonaws.com/role-arn.
  annotations: {}
# Environment variables with `value` or `valueFrom`, such as a bucket's keys. No name may start with PODGC_.
extraEnv: []

# For up to 50,000 pods, with spare memory for log reads from unresponsive kubelets. There is no CPU limit:
# podgc runs one event loop, and throttling it would delay the renewal of its Lease.
resources:
  requests:
    cpu: 80m
    memory: 112Mi
  limits:
    memory: 336Mi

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

# serviceMonitor and prometheusRule need the Prometheus Operator. Set `labels` to match its selectors.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 30s

prometheusRule:
  enabled: false
  labels: {}
  # PodgcDeletionSurge needs more deletions than this in ten minutes.
  surgeDeletions: 1000
  # Names of alerts to disable.
  disabled: []
  # Where your copy of docs/runbook.md is served. Gives each alert a runbook_url.
  runbookUrl: ""

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}
