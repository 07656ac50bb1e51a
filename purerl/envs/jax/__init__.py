"""Environments written in JAX: the `Task` interface, purerl's tasks and third-party suites."""
