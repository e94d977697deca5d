apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "podgc.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # A replica that cannot start must not block a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "podgc.selectorLabels" . | nindent 6 }}
