apiVersion: v2
name: podgc
description: A pod garbage collector for Kubernetes that explains every decision
type: application
version: 0.1.0
appVersion: 0.1.0
# The suffix admits providers' versions, such as 1.33.4-gke.100.
kubeVersion: ">=1.29.0-0"
