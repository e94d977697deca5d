# Lets kustomize put the policy's generated name into podgc-settings, in overlays too.
nameReference:
  - kind: ConfigMap
    version: v1
    fieldSpecs:
      - kind: ConfigMap
        path: metadata/annotations/podgc\/policy
