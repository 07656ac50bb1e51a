"""Whole runs. `loop.train` drives a `Session`, and `Run` is what users hold."""

from purerl.run.run import Run, load, resume, train

__all__ = ["Run", "load", "resume", "train"]
