{{- $settings := .Values.prometheusRule }}
{{- if $settings.enabled }}
{{- $text := .Files.Get "files/alerts.yaml" }}
{{- $text = replace `job="podgc"` (printf "job=%q" (include "podgc.job" .)) $text }}
{{- $text = replace "[10m]) > 1000" (printf "[10m]) > %d" (int $settings.surgeDeletions)) $text }}
{{- with $settings.runbookUrl }}
{{- $text = replace "runbook: docs/runbook.md" (print "runbook_url: " .) $text }}
{{- end }}
{{- range $settings.disabled }}
{{- if not (contains (printf "alert: %s\n" .) $text) }}
{{- fail (printf "prometheusRule.disabled: there is no alert named %s" .) }}
{{- end }}
{{- end }}
{{- $group := first (fromYaml $text).groups }}
{{- $enabledRules := list }}
{{- range $group.rules }}
{{- if not (has .alert $settings.disabled) }}
{{- $enabledRules = append $enabledRules . }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "podgc.monitoringMetadata" (dict "root" . "labels" $settings.labels) | nindent 2 }}
spec:
  groups:
    {{- set $group "rules" $enabledRules | list | toYaml | nindent 4 }}
{{- end }}
