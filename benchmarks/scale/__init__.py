"""Benchmarks beyond one GPU, with the simulated engine. docs/scale.md has the method of each."""
