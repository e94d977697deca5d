{{/*
The archive's `address` and PVC name (`claim`), as JSON. Each is "" if unset. Records are stored at
the root of the volume, so changing the mount path does not lose them.
*/}}
{{- define "podgc.archive" -}}
{{- $values := toJson .Values | fromJson -}}
{{- $claim := dig "archive" "existingClaim" "" $values -}}
{{- $address := dig "archive" "url" (empty $claim | ternary "" "/archive") $values | trimPrefix "file://" -}}
{{- dict "address" $address "claim" $claim | toJson -}}
{{- end }}

{{- define "podgc.validateArchive" -}}
{{- $archive := include "podgc.archive" . | fromJson -}}
{{- $isDirectory := hasPrefix "/" $archive.address -}}
{{- if and $isDirectory (not $archive.claim) -}}
  {{- fail "archive.url is a directory, which would be lost with the pod; name a PVC to mount there in archive.existingClaim" -}}
{{- else if and $archive.claim (not $isDirectory) -}}
  {{- fail "archive.url is a bucket, so archive.existingClaim would not be used; remove one of the two" -}}
{{- else if has (clean $archive.address) (list "/tmp" "/etc/podgc/policy.yaml") -}}
  {{- fail (printf "archive.url: the pod already mounts %s; choose another path, such as /archive" (clean $archive.address)) -}}
{{- else if and (hasKey (.Values.policy | default dict) "archive") (not $archive.address) -}}
  {{- fail "policy.archive needs storage for the records; set archive.url or archive.existingClaim" -}}
{{- end -}}
{{- end }}

{{/*
fsGroup lets podgc write to a new volume. With the default fsGroupChangePolicy, the kubelet would
also make every record readable by that group at each mount.
*/}}
{{- define "podgc.podSecurityContext" -}}
{{- $context := deepCopy .Values.podSecurityContext -}}
{{- if (include "podgc.archive" . | fromJson).claim -}}
  {{- range $key, $value := dict "fsGroup" $context.runAsGroup "fsGroupChangePolicy" "OnRootMismatch" -}}
    {{- if and $value (not (hasKey $context $key)) }}{{ $_ := set $context $key $value }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- toYaml $context -}}
{{- end }}
