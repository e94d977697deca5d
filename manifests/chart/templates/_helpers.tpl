{{- define "podgc.name" -}}
{{- contains "podgc" .Release.Name | ternary .Release.Name (print .Release.Name "-podgc") -}}
{{- end }}

{{/* The values whose defaults are applied here, as JSON. podgc.validateUpgrade must see if they are omitted. */}}
{{- define "podgc.settings" -}}
{{- $values := toJson .Values | fromJson -}}
{{- dict
  "dryRun" (dig "dryRun" false $values)
  "namespace" (dig "scope" "namespace" "*" $values)
  "selector" (dig "scope" "selector" "*" $values)
  "readNodes" (dig "scope" "readNodes" false $values)
  "markFailed" (dig "scope" "markFailed" true $values)
  "qps" (dig "qps" 100 $values)
  "replicas" (dig "replicas" 2 $values)
  "archive" (include "podgc.archive" . | fromJson)
  | toJson
-}}
{{- end }}

{{/* The environment variables that affect deletions, as YAML. `policyReaders` can read them: no secrets. */}}
{{- define "podgc.decisionEnv" -}}
{{- with include "podgc.settings" . | fromJson -}}
PODGC_DRY_RUN: {{ quote .dryRun }}
{{- if ne .namespace "*" }}
PODGC_NAMESPACE: {{ quote .namespace }}
{{- end }}
{{- if ne .selector "*" }}
PODGC_SELECTOR: {{ quote .selector }}
{{- end }}
{{- with .archive.address }}
PODGC_ARCHIVE: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "podgc.policy" -}}
{{ .Values.policy | default dict | toYaml }}
{{- end }}

{{/*
The name has the policy's hash, because a restarted container reads its ConfigMap again. It must
differ from the Lease's name, or kustomize would rewrite the Lease Role's resourceNames.
*/}}
{{- define "podgc.policyName" -}}
{{ include "podgc.name" . }}-policy-{{ include "podgc.policy" . | sha256sum | trunc 16 }}
{{- end }}

{{/* Rejects a hash that YAML parsed as a number: 123456e2 and 12345600 would be indistinguishable. */}}
{{- define "podgc.approvedPolicy" -}}
{{- $hash := .Values.approvedPolicy -}}
{{- if kindIs "string" $hash -}}
  {{- $hash -}}
{{- else if not (kindIs "invalid" $hash) -}}
  {{- fail "approvedPolicy was read as a number; put the hash in quotes, or use --set-string" -}}
{{- end -}}
{{- end }}

{{- define "podgc.selectorLabels" -}}
app.kubernetes.io/name: podgc
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "podgc.labels" -}}
{{ include "podgc.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "podgc.metadata" -}}
name: {{ include "podgc.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "podgc.labels" . | nindent 2 }}
{{- end }}

{{/* podgc.metadata for an object that the Prometheus Operator selects. `labels` override the chart's. */}}
{{- define "podgc.monitoringMetadata" -}}
{{- $metadata := include "podgc.metadata" .root | fromYaml -}}
{{- mergeOverwrite $metadata (dict "labels" (.labels | default dict)) | toYaml -}}
{{- end }}

{{- define "podgc.image" -}}
{{- $image := .Values.image -}}
{{- if $image.digest -}}
{{ $image.repository }}@{{ $image.digest }}
{{- else -}}
{{ $image.repository }}:{{ $image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end }}

{{/* Prometheus' job label. The namespace keeps installs of the same name apart. */}}
{{- define "podgc.job" -}}
{{ .Release.Namespace }}/{{ include "podgc.name" . }}
{{- end }}

{{- define "podgc.roleName" -}}
{{ include "podgc.name" .root }}-{{ .subject }}
{{- if ne .root.Release.Namespace "podgc" }}-{{ .root.Release.Namespace }}{{ end -}}
{{- end }}

{{/*
A Role with the rules "podgc.rules.SUBJECT" in `namespace` (a ClusterRole if that is "*"), bound to
`groups` or, without those, to podgc's ServiceAccount.
*/}}
{{- define "podgc.roleWithBinding" -}}
{{- $kind := eq .namespace "*" | ternary "ClusterRole" "Role" -}}
{{- $name := include "podgc.roleName" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ .namespace | quote }}
  {{- end }}
  labels:
    {{- include "podgc.labels" .root | nindent 4 }}
rules:
  {{- include (print "podgc.rules." .subject) .root | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- if eq $kind "Role" }}
  namespace: {{ .namespace | quote }}
  {{- end }}
  labels:
    {{- include "podgc.labels" .root | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  {{- range .groups }}
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: {{ quote . }}
  {{- else }}
  - kind: ServiceAccount
    name: {{ include "podgc.name" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
  {{- end }}
{{- end }}
