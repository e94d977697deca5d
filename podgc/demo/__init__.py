"""A temporary control plane and sample data for `podgc demo`. Tests and benchmarks extend them."""
