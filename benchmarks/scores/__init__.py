"""Benchmarks of the returns that agents reach."""
