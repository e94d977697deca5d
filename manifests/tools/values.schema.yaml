# The chart's values.schema.json without the policy, whose schema render.py generates from podgc's types.
# Helm drops a blank key that has a default in values.yaml, so `required` is what refuses it.
# Any other blank key stays null, and fails its `type`.
$schema: http://json-schema.org/draft-07/schema#
type: object
additionalProperties: false
required: [image, logFormat, resources, podSecurityContext, serviceMonitor, prometheusRule,
           dashboard]
properties:
  # Helm passes these two to a chart that is a dependency of another.
  global: {type: object}
  enabled: {type: boolean}
  image:
    type: object
    additionalProperties: false
    required: [repository, pullPolicy]
    properties:
      repository: {type: string, pattern: '^[^\s@]*[^\s@:/]$', not: {pattern: ':[^/]*$'}}
      tag: {type: string, pattern: '^[A-Za-z0-9_.-]*$'}
      digest: {type: string, pattern: '^(sha256:[0-9a-f]{64})?$'}
      pullPolicy: {enum: [Always, IfNotPresent, Never]}
  imagePullSecrets: {type: array, items: {type: object, required: [name]}}
  dryRun: {type: boolean}
  scope:
    type: object
    additionalProperties: false
    properties:
      namespace: {type: string, pattern: '^(\*|[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)$'}
      selector: {type: string, pattern: '\S'}
      readNodes: {type: boolean}
      markFailed: {type: boolean}
  qps: {type: number, minimum: 0}
  useDefault: {type: array, items: {type: string, pattern: '^[A-Za-z]+(\.[A-Za-z]+)*$'}}
  # Numbers pass here, so that the template can reject them with a clearer message.
  approvedPolicy: {type: [string, number], pattern: '^([0-9a-fA-F]{8})?$'}
  policyReaders: {type: array, items: {type: string, pattern: '\S'}}
  logFormat: {enum: [json, text]}
  replicas: {type: integer, minimum: 0}
  archive:
    type: object
    additionalProperties: false
    properties:
      # A bucket, or an absolute path.
      url:
        type: string
        pattern: '^((s3|gs|az)://[\w.-]+|(file://)?/\.*[\w=+-][\w.=+-]*)(/\.*[\w=+-][\w.=+-]*)*/?$'
      existingClaim: {type: string, pattern: '^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$'}
  extraEnv:
    type: array
    items:
      type: object
      additionalProperties: false
      required: [name]
      oneOf: [{required: [value]}, {required: [valueFrom]}]
      properties:
        name: {type: string, pattern: '^[^=\s]+$'}
        value: {type: string}
        valueFrom: {type: object, minProperties: 1}
  resources: {type: object}
  podSecurityContext: {type: object}
  podLabels: &strings {type: object, additionalProperties: {type: string}}
  podAnnotations: *strings
  serviceAccount:
    type: object
    additionalProperties: false
    properties:
      annotations: *strings
  priorityClassName: {type: string}
  nodeSelector: *strings
  tolerations: {type: array, items: {type: object}}
  affinity: {type: object}
  serviceMonitor:
    type: object
    additionalProperties: false
    required: [enabled, interval]
    properties:
      enabled: {type: boolean}
      labels: *strings
      interval: {type: string, pattern: '^([0-9]+m)?([0-9]+s)?$', minLength: 2}
  prometheusRule:
    type: object
    additionalProperties: false
    required: [enabled, surgeDeletions, disabled]
    properties:
      enabled: {type: boolean}
      labels: *strings
      surgeDeletions: {type: integer, minimum: 1}
      disabled: {type: array, items: {type: string}}
      runbookUrl: {type: string, pattern: '^(https?://[^\s#]+)?$'}
  dashboard:
    type: object
    additionalProperties: false
    required: [enabled]
    properties:
      enabled: {type: boolean}
      labels: *strings
      annotations: *strings
