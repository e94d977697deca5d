# yaml-language-server: $schema=../../docs/policy.schema.json
# Spot nodes
#
# Deletes the pods that node shutdowns and evictions leave behind, and sets no other TTL. A pod stuck
# in Terminating on a NotReady node is force-deleted, unless it has a PVC or belongs to a StatefulSet.

ttl: {disrupted: 1h}
maxPerOwner: {disrupted: 3}
exclude: {namespaces: ["openshift-*"]}
remedies:
  - {cause: node-unreachable, after: 30m}
