{{/*
Helm resets a value that an upgrade omits to its default, and the defaults are the least restrictive
settings. A "limit" is a value without which podgc could delete more pods, delete them sooner, or
archive less. An upgrade must set each limit of the install again, to any value, or list it in
`useDefault`.
*/}}

{{- define "podgc.durationSeconds" -}}
{{- $units := dict "w" 604800 "d" 86400 "h" 3600 "m" 60 "s" 1 "ms" 0.001 -}}
{{- $seconds := eq (toString .) "never" | ternary 1e18 0.0 -}}
{{- range regexFindAll "[0-9.]+ *(ms|[wdhms])" (toString .) -1 -}}
{{- $seconds = mulf (regexFind "[0-9.]+" .) (get $units (regexFind "[a-z]+" .)) | addf $seconds -}}
{{- end -}}
{{- $seconds -}}
{{- end }}

{{/* The limits in a policy, as JSON. A key counts as a limit unless it is known to be safe to omit. */}}
{{- define "podgc.policyLimits" -}}
{{- $flat := dict -}}
{{- range $key, $value := omit . "maxPerOwner" "maxPerNamespace" -}}
  {{- if kindIs "map" $value -}}
    {{- range $inner, $leaf := $value }}{{ $_ := set $flat (print $key "." $inner) $leaf }}{{ end -}}
  {{- else -}}
    {{- $_ := set $flat $key $value -}}
  {{- end -}}
{{- end -}}
{{- $clusterThreshold := dig "clusterThreshold" 12500 $flat | int64 -}}
{{- $limits := dict -}}
{{- if . }}{{ $_ := set $limits "policy" "set" }}{{ end -}}
{{- range $key, $value := $flat -}}
  {{- $isLimit := true -}}
  {{- if has $key (list "archive.outcomes" "archive.keep") -}}
    {{- /* The defaults archive every pod and never remove a record. */ -}}
    {{- $isLimit = false -}}
  {{- else if has $key (list "remedies" "sidecars") -}}
    {{- /* Omitting these keys can only reduce the pods that remedies act on. */ -}}
    {{- $isLimit = false -}}
  {{- else if kindIs "slice" $value -}}
    {{- $isLimit = not (empty $value) -}}
    {{- $value = printf "a list of %d" (len $value) -}}
  {{- else if eq $key "threshold" -}}
    {{- /* podgc.validateUpgrade decides whether a lower threshold is needed for headroom. */ -}}
    {{- $enablesHeadroom := and (lt (int64 $value) 12500) (le (int64 $value) $clusterThreshold) -}}
    {{- $isLimit = or (le (int64 $value) 0) (gt (int64 $value) 12500) $enablesHeadroom -}}
  {{- else if eq $key "clusterThreshold" -}}
    {{- $isLimit = ne (int64 $value) 12500 -}}
  {{- else if eq $key "brake" -}}
    {{- $isLimit = and (gt (int64 $value) 0) (lt (int64 $value) 100) -}}
  {{- else if eq $key "namespaceAnnotations" -}}
    {{- /* A Namespace can ask for a shorter TTL. */ -}}
    {{- $isLimit = not $value -}}
  {{- else if eq $key "maxTtl" -}}
    {{- /* Without maxTtl, `podgc/ttl: never` exposes a GitOps-tracked pod to the caps. */ -}}
    {{- $isLimit = ne (toString $value) "never" -}}
  {{- else if eq $key "minAge" -}}
    {{- $isLimit = gt (include "podgc.durationSeconds" $value | float64) 60.0 -}}
  {{- else if eq $key "nodeQuarantine" -}}
    {{- $isLimit = gt (include "podgc.durationSeconds" $value | float64) 40.0 -}}
  {{- else if eq $key "archive.maxWait" -}}
    {{- $isLimit = gt (include "podgc.durationSeconds" $value | float64) 3600.0 -}}
  {{- else if has $key (list "ttl.succeeded" "ttl.failed") -}}
    {{- /* Caps delete pods with a TTL of `never` last. */ -}}
    {{- $isLimit = eq (toString $value) "never" -}}
  {{- end -}}
  {{- if $isLimit }}{{ $_ := set $limits (print "policy." $key) $value }}{{ end -}}
{{- end -}}
{{- toJson $limits -}}
{{- end }}

{{/* The limits in `settings` (the output of podgc.settings) and in `policy`, as JSON. */}}
{{- define "podgc.limits" -}}
{{- $limits := include "podgc.policyLimits" .policy | fromJson -}}
{{- with .settings -}}
  {{- $qps := float64 .qps -}}
  {{- if .dryRun }}{{ $_ := set $limits "dryRun" true }}{{ end -}}
  {{- if ne .namespace "*" }}{{ $_ := set $limits "scope.namespace" .namespace }}{{ end -}}
  {{- if ne .selector "*" }}{{ $_ := set $limits "scope.selector" .selector }}{{ end -}}
  {{- if not .markFailed }}{{ $_ := set $limits "scope.markFailed" false }}{{ end -}}
  {{- if and (gt $qps 0.0) (lt $qps 100.0) }}{{ $_ := set $limits "qps" $qps }}{{ end -}}
  {{- if eq (int .replicas) 0 }}{{ $_ := set $limits "replicas" 0 }}{{ end -}}
  {{- if .archive.claim -}}
    {{- $_ := set $limits "archive.existingClaim" .archive.claim -}}
  {{- else if .archive.address -}}
    {{- $_ := set $limits "archive.url" .archive.address -}}
  {{- end -}}
{{- end -}}
{{- toJson $limits -}}
{{- end }}

{{/* The limits read from the live Deployment: covers manual edits, and releases without `podgc/limits`. */}}
{{- define "podgc.deployedLimits" -}}
{{- $deployment := lookup "apps/v1" "Deployment" .Release.Namespace (include "podgc.name" .) -}}
{{- if $deployment -}}
  {{- $pod := $deployment.spec.template.spec -}}
  {{- $env := dict -}}
  {{- range $pod.containers -}}
    {{- if eq .name "podgc" }}{{ range .env }}{{ $_ := set $env .name .value }}{{ end }}{{ end -}}
  {{- end -}}
  {{- $settings := dict
    "dryRun" (has ($env.PODGC_DRY_RUN | default "" | lower) (list "true" "t" "yes" "y" "on" "1"))
    "namespace" ($env.PODGC_NAMESPACE | default "*")
    "selector" ($env.PODGC_SELECTOR | default "*")
    "qps" ($env.PODGC_QPS | default 0)
    "replicas" $deployment.spec.replicas
    "markFailed" true
    "archive" (dict "address" $env.PODGC_ARCHIVE)
  -}}
  {{- if ne $settings.namespace "*" -}}
    {{- $name := include "podgc.roleName" (dict "root" . "subject" "pods") -}}
    {{- $rules := (lookup "rbac.authorization.k8s.io/v1" "Role" $settings.namespace $name).rules | toJson -}}
    {{- if and (contains `"delete"` $rules) (not (contains `"pods/status"` $rules)) -}}
      {{- $_ := set $settings "markFailed" false -}}
    {{- end -}}
  {{- end -}}
  {{- $policy := dict -}}
  {{- range $pod.volumes -}}
    {{- if and (eq .name "policy") .configMap -}}
      {{- $configMap := lookup "v1" "ConfigMap" $.Release.Namespace .configMap.name -}}
      {{- $policy = dig "data" "policy.yaml" "{}" $configMap | fromYaml -}}
    {{- else if and (eq .name "archive") .persistentVolumeClaim -}}
      {{- $_ := set $settings.archive "claim" .persistentVolumeClaim.claimName -}}
    {{- end -}}
  {{- end -}}
  {{- include "podgc.limits" (dict "settings" $settings "policy" $policy) -}}
{{- else -}}
  {}
{{- end -}}
{{- end }}

{{/* "given" if `values` has the dotted `key`, "emptied" if a parent of `key` is {}, else "". */}}
{{- define "podgc.keyPresence" -}}
{{- $path := splitList "." .key -}}
{{- if hasKey .values (first $path) -}}
  {{- $value := get .values (first $path) -}}
  {{- if not (rest $path) -}}
    given
  {{- else if not $value -}}
    emptied
  {{- else if kindIs "map" $value -}}
    {{- include "podgc.keyPresence" (dict "values" $value "key" (rest $path | join ".")) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "podgc.validateUpgrade" -}}
{{- $values := toJson .Values | fromJson -}}
{{- $useDefault := $values.useDefault | default list -}}
{{- range $useDefault -}}
  {{- /* A stale useDefault entry would hide a later omission of that key. */ -}}
  {{- if eq (include "podgc.keyPresence" (dict "values" $values "key" .)) "given" -}}
    {{- fail (printf "useDefault names %s, which also has a value; remove one of the two" .) -}}
  {{- end -}}
{{- end -}}
{{- if .Release.IsUpgrade -}}
  {{- $account := lookup "v1" "ServiceAccount" .Release.Namespace (include "podgc.name" .) -}}
  {{- $limits := dig "metadata" "annotations" "podgc/limits" "{}" $account | fromJson -}}
  {{- range $key, $value := include "podgc.deployedLimits" . | fromJson -}}
    {{- $_ := set $limits $key $value -}}
  {{- end -}}

  {{- /* Without its own TTL, a disrupted pod has that of its phase. */ -}}
  {{- $disrupted := get $limits "policy.ttl.disrupted" | toString -}}
  {{- $isLimit := eq $disrupted "never" -}}
  {{- range dig "policy" "ttl" dict $values -}}
    {{- if lt (include "podgc.durationSeconds" . | float64) (include "podgc.durationSeconds" $disrupted | float64) -}}
      {{- $isLimit = true -}}
    {{- end -}}
  {{- end -}}
  {{- if not $isLimit }}{{ $_ := unset $limits "policy.ttl.disrupted" }}{{ end -}}

  {{- /* podgc maintains headroom for protected pods only while 0 < threshold <= clusterThreshold. */ -}}
  {{- $threshold := get $limits "policy.threshold" | int64 -}}
  {{- if and (gt $threshold 0) (lt $threshold 12500) -}}
    {{- $settings := include "podgc.settings" . | fromJson -}}
    {{- $isClusterWide := and (eq $settings.namespace "*") (eq $settings.selector "*") -}}
    {{- $clusterThreshold := dig "policy" "clusterThreshold" 12500 $values | int64 -}}
    {{- if not (and $isClusterWide (gt $clusterThreshold 0) (lt $clusterThreshold 12500)) -}}
      {{- $_ := unset $limits "policy.threshold" -}}
    {{- end -}}
  {{- end -}}

  {{- /* Moving the archive between a PVC and a bucket still archives every pod. */ -}}
  {{- if (include "podgc.archive" . | fromJson).address -}}
    {{- $limits = omit $limits "archive.url" "archive.existingClaim" -}}
  {{- end -}}

  {{- $omitted := list -}}
  {{- range $key, $value := $limits -}}
    {{- $presence := include "podgc.keyPresence" (dict "values" $values "key" $key) -}}
    {{- /* Helm can reduce a blank key to `scope: {}`, so "emptied" counts only in the policy. */ -}}
    {{- $isAcknowledged := or (eq $presence "given") (and $presence (hasPrefix "policy." $key)) -}}
    {{- range $useDefault -}}
      {{- $isAcknowledged = or $isAcknowledged (hasPrefix (print . ".") (print $key ".")) -}}
    {{- end -}}
    {{- if not $isAcknowledged -}}
      {{- $text := kindIs "string" $value | ternary $value (toJson $value) -}}
      {{- $omitted = append $omitted (printf "  %s (now %s)" $key $text) -}}
    {{- end -}}
  {{- end -}}
  {{- if $omitted -}}
    {{- fail (join "\n" (concat
      (list "this upgrade leaves out values that limit what podgc deletes:")
      $omitted
      (list
        "To keep them, pass your whole values file, or add --reset-then-reuse-values."
        "To change one, give its new value. To drop one, name it: --set 'useDefault={KEY,KEY}'."
      )
    )) -}}
  {{- end -}}
{{- end -}}
{{- end }}
