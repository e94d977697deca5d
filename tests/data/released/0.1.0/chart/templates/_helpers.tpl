{{- define "podgc.name" -}}
{{- contains "podgc" .Release.Name | ternary .Release.Name (print .Release.Name "-podgc") -}}
{{- end }}

{{- define "podgc.selectorLabels" -}}
app.kubernetes.io/name: podgc
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "podgc.labels" -}}
{{ include "podgc.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Ends inside `labels`, so that a template can add its own. */}}
{{- define "podgc.metadata" -}}
name: {{ include "podgc.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "podgc.labels" . | nindent 2 }}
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

{{/* Gives `rules` to podgc's ServiceAccount in `namespace`, or everywhere if that is "*". */}}
{{- define "podgc.grant" -}}
{{- $kind := eq .namespace "*" | ternary "ClusterRole" "Role" -}}
{{- $name := print (include "podgc.name" .root) "-" .subject -}}
{{- if ne .root.Release.Namespace "podgc" -}}
{{- $name = print $name "-" .root.Release.Namespace -}}
{{- end }}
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
  - kind: ServiceAccount
    name: {{ include "podgc.name" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end }}
