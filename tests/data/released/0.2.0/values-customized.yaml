policy: {ttl: {failed: 7d}, archive: {keep: 90d}, remedies: [{cause: sidecar, after: 30m}]}
dryRun: false
scope: {namespace: ci, selector: "!canary", readNodes: true, markFailed: true}
qps: 20
replicas: 3
archive: {url: "s3://records/prod"}
approvedPolicy: "0123abcd"
policyReaders: [developers]
serviceAccount: {annotations: {example.com/role: archive}}
extraEnv: [{name: AWS_REGION, value: eu-west-1}]
serviceMonitor: {enabled: true}
prometheusRule: {enabled: true, disabled: [PodgcStopped], runbookUrl: "https://example.com/runbook"}
dashboard: {enabled: true}
