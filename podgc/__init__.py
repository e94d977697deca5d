"""A pod garbage collector for Kubernetes."""

__version__ = "0.2.0"
