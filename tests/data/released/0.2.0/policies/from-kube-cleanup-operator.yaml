# yaml-language-server: $schema=../../docs/policy.schema.json
# From kube-cleanup-operator
#
# podgc deletes no Jobs: give those `ttlSecondsAfterFinished`. Pods without an owner, which that
# tool calls orphaned, get the same TTLs as the rest.

ttl:
  succeeded: 15m  # --delete-successful-after
  failed: 24h     # --delete-failed-after
  disrupted: 15m  # --delete-evicted-pods-after
exclude: {namespaces: ["openshift-*"]}
# --delete-pending-pods-after
remedies:
  - {cause: unschedulable, after: 2h}
  - {cause: cannot-start, after: 2h}
