apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "podgc.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  # podgc checks its permissions just after its caches are whole.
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
        {{- merge (include "podgc.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/policy: {{ toYaml .Values.policy | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "podgc.name" . }}
      # The Service would otherwise add variables that start with PODGC_.
      enableServiceLinks: false
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: podgc
          image: {{ include "podgc.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          # Variables, not flags, so that `kubectl exec ... podgc explain` has the same settings.
          env:
            - name: PODGC_POLICY
              value: /etc/podgc/policy.yaml
            {{- if ne .Values.scope.namespace "*" }}
            - name: PODGC_NAMESPACE
              value: {{ .Values.scope.namespace | quote }}
            {{- end }}
            {{- if ne .Values.scope.selector "*" }}
            - name: PODGC_SELECTOR
              value: {{ .Values.scope.selector | quote }}
            {{- end }}
            - name: PODGC_DRY_RUN
              value: {{ .Values.dryRun | quote }}
            - name: PODGC_QPS
              value: {{ toJson .Values.qps | quote }}
            - name: PODGC_LEADER_ELECT
              value: "true"
            - name: PODGC_LEASE_NAME
              value: {{ include "podgc.name" . }}
            - name: PODGC_LISTEN
              value: ":8080"
            - name: PODGC_LOG_FORMAT
              value: {{ .Values.logFormat }}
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
            # A subPath is never updated, so the file stays the one that the controller read.
            - name: policy
              mountPath: /etc/podgc/policy.yaml
              subPath: policy.yaml
              readOnly: true
      volumes:
        - name: policy
          configMap:
            name: {{ include "podgc.name" . }}-policy
      affinity:
        {{- with .Values.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        # Preferred, so that a cluster of one or two nodes can still roll out.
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
