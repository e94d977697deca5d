apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - podgc.yaml
configurations:
  - name-references.yaml
# The ConfigMap's name gets a hash of the file, so each pod reads only its own policy.
configMapGenerator:
  - name: podgc-policy
    namespace: podgc
    files: [policy.yaml]
    options:
      immutable: true
      labels:
        app.kubernetes.io/name: podgc
        app.kubernetes.io/instance: podgc
# No image is published. Build and push one, and name it here (docs/install.md).
images:
  - name: podgc
    newName: podgc
