# yaml-language-server: $schema=../../docs/policy.schema.json
# CI runners
#
# Builds ship their logs elsewhere, so green pods go soon and red ones stay a day or two. A build
# that cannot pull its image, or that no node will take, is ended and frees its place in the queue.

minAge: 5m
ttl: {succeeded: 24h, failed: 7d}
maxPerNamespace: 1000
exclude:
  namespaces: ["openshift-*"]
  selector: legal-hold
overrides:
  - name: ci
    match: {namespaces: ["ci-*"]}
    ttl: {succeeded: 10m, failed: 2d, disrupted: 1h}
remedies:
  - {cause: cannot-start, after: 2h, match: {namespaces: ["ci-*"]}}
  - {cause: unschedulable, after: 6h, match: {namespaces: ["ci-*"]}}
