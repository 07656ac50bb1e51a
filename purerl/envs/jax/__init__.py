"""Environments written in JAX: the `Task` protocol, purerl's own tasks and other suites'."""
