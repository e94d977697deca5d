"""Benchmarks of podgc and comparable tools on a real control plane. Run with `make bench`."""
