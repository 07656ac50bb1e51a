"""Benchmarks of training time, throughput and start-up time."""
