# yaml-language-server: $schema=../../docs/policy.schema.json
# From kube-janitor
#
# Replace the annotation `janitor/ttl` by `podgc/ttl`. It counts from the finish and not from the
# creation, and applies only to finished pods. A rule for pods becomes an override.

ttl: {succeeded: 24h, failed: 24h}  # a rule for all pods
exclude: {namespaces: [kube-system, "openshift-*"]}  # --exclude-namespaces
overrides:
  - name: pull-requests
    match: {namespaces: ["pr-*"]}
    ttl: {succeeded: 4h, failed: 4h}
