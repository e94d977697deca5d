"""Converts Kubernetes API objects to the records in podgc.model."""
