# yaml-language-server: $schema=../../docs/policy.schema.json
# From descheduler's RemoveFailedPods
#
# `reasons` and `exitCodes` keep their names. The TTL stands for `minPodLifetimeSeconds`, but counts
# from the finish.

ttl: {failed: 24h}
exclude: {namespaces: [kube-system, "openshift-*"]}
overrides:
  - name: excluded-owner-kinds
    match: {ownerKinds: [Job]}
    ttl: {failed: never}
  - name: rejected
    match: {reasons: [NodeAffinity, OutOfcpu]}
    ttl: {failed: 1h}
