# yaml-language-server: $schema=../../docs/policy.schema.json
# CI runners
#
# Builds ship their logs elsewhere, so succeeded pods are deleted soon and failed ones after two
# days. A build that cannot pull its image or be scheduled is deleted, which unblocks the CI queue.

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
