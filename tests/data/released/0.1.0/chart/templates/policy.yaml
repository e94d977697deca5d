apiVersion: v1
kind: ConfigMap
metadata:
  {{- /* Not the Lease's name: kustomize would take the Role's resourceNames to mean this. */}}
  name: {{ include "podgc.name" . }}-policy
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podgc.labels" . | nindent 4 }}
data:
  policy.yaml: |
    {{- toYaml .Values.policy | nindent 4 }}
