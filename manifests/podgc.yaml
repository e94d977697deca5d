# Rendered from chart/ by `make manifests`. Do not edit.
---
# Source: podgc/templates/disruption-budget.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: podgc
  namespace: "podgc"
  labels:
    app.kubernetes.io/name: podgc
    app.kubernetes.io/instance: "podgc"
    app.kubernetes.io/version: "0.2.0"
spec:
  maxUnavailable: 1
  # A replica that cannot start must not block a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: podgc
      app.kubernetes.io/instance: "podgc"
---
# Source: podgc/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: podgc
  namespace: "podgc"
  labels:
    app.kubernetes.io/name: podgc
    app.kubernetes.io/instance: "podgc"
    app.kubernetes.io/version: "0.2.0"
---
# Source: podgc/templates/settings.yaml
# The CLI reads the install's settings from here. If you patch the Deployment's PODGC_DRY_RUN,
# PODGC_NAMESPACE, PODGC_SELECTOR or PODGC_ARCHIVE, set the same value here.
apiVersion: v1
kind: ConfigMap
metadata:
  name: podgc-settings
  namespace: "podgc"
  labels:
    app.kubernetes.io/name: podgc
    app.kubernetes.io/instance: "podgc"
    app.kubernetes.io/version: "0.2.0"
  annotations:
    podgc/policy: podgc-policy
data:
  PODGC_DRY_RUN: "false"
---
# Source: podgc/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podgc-pods
  labels:
    app.kubernetes.io/name: podgc
    app.kubernetes.io/instance: "podgc"
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
# Source: podgc/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podgc-nodes
  labels:
    app.kubernetes.io/name: podgc
    app.kubernetes.io/instance: "podgc"
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, get]
---
# Source: podgc/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podgc-pods
  labels:
    app.kubernetes.io/name: podgc
    app.kubernetes.io/instance: "podgc"
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podgc-pods
subjects:
  - kind: ServiceAccount
    name: podgc
    namespace: "podgc"
---
# Source: podgc/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podgc-nodes
  labels:
    app.kubernetes.io/name: podgc
    app.kubernetes.io/instance: "podgc"
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podgc-nodes
subjects:
  - kind: ServiceAccount
    name: podgc
    namespace: "podgc"
---
# Source: podgc/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podgc-lease
  namespace: "podgc"
  labels:
    app.kubernetes.io/name: podgc
    app.kubernetes.io/instance: "podgc"
    app.kubernetes.io/version: "0.2.0"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [podgc]
    verbs: [get, update]
  # RBAC cannot limit a create to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
# Source: podgc/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podgc-lease
  namespace: "podgc"
  labels:
    app.kubernetes.io/name: podgc
    app.kubernetes.io/instance: "podgc"
    app.kubernetes.io/version: "0.2.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: podgc-lease
subjects:
  - kind: ServiceAccount
    name: podgc
    namespace: "podgc"
---
# Source: podgc/templates/service.yaml
apiVersion: v1
kind: Service
metadata:
  name: podgc
  namespace: "podgc"
  labels:
    app.kubernetes.io/name: podgc
    app.kubernetes.io/instance: "podgc"
    app.kubernetes.io/version: "0.2.0"
spec:
  # Only for discovery: each replica is scraped at its own address.
  clusterIP: None
  selector:
    app.kubernetes.io/name: podgc
    app.kubernetes.io/instance: "podgc"
  ports:
    - name: metrics
      port: 8080
      targetPort: metrics
---
# Source: podgc/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: podgc
  namespace: "podgc"
  labels:
    app.kubernetes.io/name: podgc
    app.kubernetes.io/instance: "podgc"
    app.kubernetes.io/version: "0.2.0"
spec:
  replicas: 2
  # podgc checks its permissions just after its informer caches have synced, and may exit then.
  minReadySeconds: 10
  strategy:
    # A version that cannot start leaves the old replicas running.
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: podgc
      app.kubernetes.io/instance: "podgc"
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: podgc
        app.kubernetes.io/name: podgc
        app.kubernetes.io/version: 0.2.0
    spec:
      serviceAccountName: podgc
      # The Service would otherwise add environment variables that start with PODGC_.
      enableServiceLinks: false
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: podgc
          image: "podgc:0.2.0"
          imagePullPolicy: IfNotPresent
          args: [run]
          # Environment variables, not flags, so that `kubectl exec ... podgc explain` has the same settings.
          env:
            - name: PODGC_POLICY
              value: /etc/podgc/policy.yaml
            - name: PODGC_DRY_RUN
              value: "false"
            - name: PODGC_QPS
              value: "100"
            - name: PODGC_LEADER_ELECT
              value: "true"
            - name: PODGC_LEASE_NAME
              value: podgc
            - name: PODGC_LISTEN
              value: ":8080"
            - name: PODGC_LOG_FORMAT
              value: json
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
            limits:
              memory: 336Mi
            requests:
              cpu: 80m
              memory: 112Mi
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
      volumes:
        - name: policy
          configMap:
            name: podgc-policy
      affinity:
        # Preferred rather than required, so that a cluster of one or two nodes can still roll out.
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: podgc
                    app.kubernetes.io/instance: "podgc"
      nodeSelector:
        kubernetes.io/os: linux
