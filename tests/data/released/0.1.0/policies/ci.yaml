# yaml-language-server: $schema=../../docs/policy.schema.json
# CI clusters: builds ship their logs elsewhere, so green pods go soon and red ones stay a day or two.
minAge: 5m
ttl:
  succeeded: 24h
  failed: 7d
maxPerNamespace: 1000
exclude:
  selector: legal-hold
overrides:
  - name: ci
    match:
      namespaces: ["ci-*"]
    ttl:
      succeeded: 10m
      failed: 2d
      disrupted: 1h
