# yaml-language-server: $schema=../../docs/policy.schema.json
# ML, with an archive
#
# Frees GPUs from pods that will do no more work. The logs are in the archive, so pods need not
# stay: `run` and `sweep` refuse this policy without `--archive`.

ttl: {succeeded: 10m, failed: 1h}
exclude: {namespaces: [kube-system, "openshift-*"]}
archive: {keep: 90d}
sidecars: [fluent-bit]
remedies:
  - {cause: sidecar, after: 10m}
  - {cause: cannot-start, after: 2h}
  - {cause: init, after: 2h}
  - {cause: crash-loop, after: 6h}
