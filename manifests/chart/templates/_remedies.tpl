{{/* Non-empty if a remedy removes the job-tracking finalizer, and so must read the pod's Job. */}}
{{- define "podgc.releasesJobTracking" -}}
{{- range (.Values.policy | default dict).remedies -}}
  {{- range .finalizers }}{{ if eq (trim .) "batch.kubernetes.io/job-tracking" }}yes{{ end }}{{ end -}}
{{- end -}}
{{- end }}

{{/* Fails if a remedy needs RBAC that the values do not grant. A dry run is checked too. */}}
{{- define "podgc.validateRemedies" -}}
{{- $settings := include "podgc.settings" . | fromJson -}}
{{- range $index, $remedy := (.Values.policy | default dict).remedies -}}
  {{- $missing := list -}}
  {{- if and (has .cause (list "sidecar" "finalizer" "node-unreachable")) (not $settings.markFailed) -}}
    {{- $missing = append $missing "scope.markFailed=true, to patch pods/status" -}}
  {{- end -}}
  {{- if and (eq .cause "node-unreachable") (ne $settings.namespace "*") (not $settings.readNodes) -}}
    {{- $missing = append $missing "scope.readNodes=true, to see that the node is down" -}}
  {{- end -}}
  {{- with $missing -}}
    {{- fail (printf "policy.remedies[%d], for the cause %s, needs %s; set that, or remove the remedy" $index $remedy.cause (join ", and " .)) -}}
  {{- end -}}
{{- end -}}
{{- end }}
