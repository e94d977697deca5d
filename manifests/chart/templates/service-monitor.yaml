{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "podgc.monitoringMetadata" (dict "root" . "labels" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "podgc.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      # Keeps `namespace` the namespace of the collected pods, not podgc's own.
      honorLabels: true
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ include "podgc.job" . }}
{{- end }}
