threshold: 5000
minAge: 2m
nodeQuarantine: 1m
clusterThreshold: 10000
ttl: {succeeded: 1h, failed: 7d, disrupted: never}
maxPerOwner: {succeeded: 3, failed: 4, disrupted: 5}
maxPerNamespace: 200
exclude: {namespaces: [kube-*], selector: hold, annotations: note=keep}
overrides:
  - name: ci
    match:
      namespaces: [ci-*]
      selector: app in (a,b)
      annotations: tier=low
      ownerKinds: [Job]
      reasons: [Error]
      exitCodes: [1]
    ttl: {failed: 1d}
    minAge: 5s
    waitForOwner: false
    annotations: false
maxTtl: 30d
namespaceAnnotations: false
brake: 10
archive: {outcomes: [failed], logBytes: 1Mi, maxWait: 5m, annotations: [team], keep: 90d}
sidecars: [proxy]
remedies:
  - {name: pull, cause: cannot-start, after: 2h, match: {namespaces: [ci-*]}}
  - {cause: finalizer, after: 1d, finalizers: [example.com/hold]}
