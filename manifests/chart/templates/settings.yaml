# The CLI reads the install's settings from here. If you patch the Deployment's PODGC_DRY_RUN,
# PODGC_NAMESPACE, PODGC_SELECTOR or PODGC_ARCHIVE, set the same value here.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "podgc.name" . }}-settings
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podgc.labels" . | nindent 4 }}
  annotations:
    podgc/policy: {{ include "podgc.policyName" . }}
data:
  {{- include "podgc.decisionEnv" . | nindent 2 }}
