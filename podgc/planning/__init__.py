"""Decides which pods to delete. It reads no clock and performs no I/O."""
