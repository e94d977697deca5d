"""Stores and reads the records and logs of pods. docs/archive.md specifies the format."""
