"""Reads the settings and the state of an installed podgc from the cluster."""
