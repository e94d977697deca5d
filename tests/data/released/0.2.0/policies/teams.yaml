# yaml-language-server: $schema=../../docs/policy.schema.json
# Many teams
#
# Each team sets its own TTLs on its Namespace, as with `podgc/ttl-failed: 14d`, up to 30 days, and
# cannot push out another's pods. In sandboxes, no annotation counts, not even `podgc/keep`.

ttl: {succeeded: 24h, failed: 7d, disrupted: 1h}
maxTtl: 30d
maxPerNamespace: 500
exclude: {namespaces: [kube-system, "openshift-*"]}
overrides:
  - name: sandboxes
    match: {namespaces: ["sandbox-*"]}
    ttl: {succeeded: 1h, failed: 24h}
    annotations: false
