"""Selects the cluster from a kubeconfig or the pod's ServiceAccount, and authenticates to it."""
