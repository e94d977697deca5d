{{- define "podgc.rules.pods" -}}
{{- $settings := include "podgc.settings" . | fromJson -}}
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch{{ if not $settings.dryRun }}, delete{{ end }}]
{{- if ne (dig "policy" "namespaceAnnotations" true (toJson .Values | fromJson) | toString) "false" }}
- apiGroups: [""]
  resources: [namespaces]
  verbs: {{ eq $settings.namespace "*" | ternary "[list, watch]" "[get]" }}
{{- end }}
{{- if not $settings.dryRun }}
{{- if $settings.markFailed }}
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
{{- end }}
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- if $settings.archive.address }}
- apiGroups: [""]
  resources: [pods, pods/log]
  verbs: [get]
- apiGroups: [""]
  resources: [events]
  verbs: [list, watch]
{{- end }}
{{- end }}
{{- if or (and $settings.archive.address (not $settings.dryRun)) (include "podgc.releasesJobTracking" .) }}
# The finalizer remedy checks that a pod's Job no longer exists. The archive records the Job's TTL
# and its CronJob, to explain a deletion by either.
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get]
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

{{/* policyReaders get no access to the Deployment, because its `extraEnv` may hold a secret. */}}
{{- define "podgc.rules.readers" -}}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ include "podgc.name" . }}-settings, {{ include "podgc.policyName" . }}]
  verbs: [get]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "podgc.name" . }}]
  verbs: [get]
{{- end -}}

{{- $settings := include "podgc.settings" . | fromJson -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "podgc.metadata" . | nindent 2 }}
  {{- /* The next upgrade reads these limits: the Deployment lacks some, and may have been deleted. */}}
  {{- $limits := include "podgc.limits" (dict "settings" $settings "policy" (.Values.policy | default dict)) }}
  annotations:
    podgc/limits: {{ quote $limits }}
    {{- with (.Values.serviceAccount | default dict).annotations }}
    {{- if hasKey . "podgc/limits" }}
    {{- fail "serviceAccount.annotations names podgc/limits, which the chart writes itself" }}
    {{- end }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- include "podgc.roleWithBinding" (dict "root" . "subject" "pods" "namespace" $settings.namespace) }}
{{- if or (eq $settings.namespace "*") $settings.readNodes }}
{{- if not $settings.markFailed }}
{{- fail "scope.markFailed can be false only for one scope.namespace, without scope.readNodes" }}
{{- end }}
{{- include "podgc.roleWithBinding" (dict "root" . "subject" "nodes" "namespace" "*") }}
{{- end }}
{{- if not $settings.dryRun }}
{{- include "podgc.roleWithBinding" (dict "root" . "subject" "lease" "namespace" .Release.Namespace) }}
{{- end }}
{{- with .Values.policyReaders }}
{{- include "podgc.roleWithBinding" (dict "root" $ "subject" "readers" "namespace" $.Release.Namespace "groups" .) }}
{{- end }}
