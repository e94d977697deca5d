"""Reads pods, nodes and related objects from saved files (`-f`)."""
