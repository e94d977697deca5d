"""The controller's logs, metrics, Kubernetes Events and health probes."""
