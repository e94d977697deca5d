# yaml-language-server: $schema=../../docs/policy.schema.json
# Spot nodes
#
# Clears what shutdowns and evictions leave behind, and sets no TTL on anything else. A pod that
# stays terminating on a node that is not Ready is forced, unless it may hold data.

ttl: {disrupted: 1h}
maxPerOwner: {disrupted: 3}
exclude: {namespaces: ["openshift-*"]}
remedies:
  - {cause: node-unreachable, after: 30m}
