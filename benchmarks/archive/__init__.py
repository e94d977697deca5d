"""Benchmarks of the archive in a directory and in S3. Run with `make bench BENCH=archive`."""
