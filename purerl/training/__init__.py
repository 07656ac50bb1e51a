"""Drives a `Trainer` for a whole run: logs, evaluations, checkpoints and the result."""
