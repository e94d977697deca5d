{{- include "podgc.validateUpgrade" . -}}
{{- include "podgc.validateArchive" . -}}
{{- include "podgc.validateRemedies" . -}}
{{- $settings := include "podgc.settings" . | fromJson -}}
{{- $archive := $settings.archive -}}
{{- $annotations := deepCopy (.Values.podAnnotations | default dict) -}}
{{- if $archive.address -}}
  {{- /* An emptyDir would otherwise keep the autoscaler from removing the node. */ -}}
  {{- $_ := merge $annotations (dict "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes" "tmp") -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "podgc.metadata" . | nindent 2 }}
spec:
  replicas: {{ int $settings.replicas }}
  # podgc checks its permissions just after its informer caches have synced, and may exit then.
  minReadySeconds: 10
  strategy:
    # A version that cannot start leaves the old replicas running.
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      {{- include "podgc.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "podgc.labels" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "podgc.name" . }}
      # The Service would otherwise add environment variables that start with PODGC_.
      enableServiceLinks: false
      securityContext:
        {{- include "podgc.podSecurityContext" . | nindent 8 }}
      containers:
        - name: podgc
          image: {{ include "podgc.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          # Environment variables, not flags, so that `kubectl exec ... podgc explain` has the same settings.
          env:
            - name: PODGC_POLICY
              value: /etc/podgc/policy.yaml
            {{- range $name, $value := include "podgc.decisionEnv" . | fromYaml }}
            - name: {{ $name }}
              value: {{ quote $value }}
            {{- end }}
            {{- with include "podgc.approvedPolicy" . }}
            - name: PODGC_APPROVED_POLICY
              value: {{ quote . }}
            {{- end }}
            - name: PODGC_QPS
              value: {{ toJson $settings.qps | quote }}
            - name: PODGC_LEADER_ELECT
              value: "true"
            - name: PODGC_LEASE_NAME
              value: {{ include "podgc.name" . }}
            - name: PODGC_LISTEN
              value: ":8080"
            - name: PODGC_LOG_FORMAT
              value: {{ .Values.logFormat }}
            {{- range .Values.extraEnv }}
            {{- if hasPrefix "PODGC_" (upper .name) }}
            {{- fail (printf "extraEnv names %s; podgc's own settings come only from the chart's values" .name) }}
            {{- end }}
            {{- list . | toYaml | nindent 12 }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: 8080
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: policy
              mountPath: /etc/podgc/policy.yaml
              subPath: policy.yaml
              readOnly: true
            {{- if $archive.address }}
            # Large container logs are buffered in temporary files.
            - name: tmp
              mountPath: /tmp
            {{- end }}
            {{- if $archive.claim }}
            - name: archive
              mountPath: {{ quote $archive.address }}
              readOnly: {{ $settings.dryRun }}
            {{- end }}
      volumes:
        - name: policy
          configMap:
            name: {{ include "podgc.policyName" . }}
        {{- if $archive.address }}
        - name: tmp
          emptyDir: {}
        {{- end }}
        {{- with $archive.claim }}
        - name: archive
          persistentVolumeClaim:
            claimName: {{ quote . }}
        {{- end }}
      affinity:
        {{- with .Values.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        # Preferred rather than required, so that a cluster of one or two nodes can still roll out.
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "podgc.selectorLabels" . | nindent 20 }}
        {{- end }}
      {{- range $key := list "nodeSelector" "tolerations" "priorityClassName" "imagePullSecrets" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
