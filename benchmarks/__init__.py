"""Benchmarks. `make bench` runs `peers`, which starts the others."""
