{{- define "podgc.rules.pods" -}}
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch{{ if not .Values.dryRun }}, delete{{ end }}]
{{- if not .Values.dryRun }}
{{- if .Values.scope.markFailed }}
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
{{- end }}
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end }}
{{- end -}}

{{- define "podgc.rules.nodes" -}}
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch, get]
{{- end -}}

{{- define "podgc.rules.lease" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "podgc.name" . }}]
  verbs: [get, update]
# RBAC cannot limit a create to one name.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
{{- end -}}

apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "podgc.metadata" . | nindent 2 }}
{{- include "podgc.grant" (dict "root" . "subject" "pods" "namespace" .Values.scope.namespace) }}
{{- if or (eq .Values.scope.namespace "*") .Values.scope.readNodes }}
{{- if not .Values.scope.markFailed }}
{{- fail "scope.markFailed can be false only for one scope.namespace, without scope.readNodes" }}
{{- end }}
{{- include "podgc.grant" (dict "root" . "subject" "nodes" "namespace" "*") }}
{{- end }}
{{- if not .Values.dryRun }}
{{- include "podgc.grant" (dict "root" . "subject" "lease" "namespace" .Release.Namespace) }}
{{- end }}
