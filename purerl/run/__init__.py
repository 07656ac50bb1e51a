"""Whole runs with their folders. Users hold a `Run`, and `loop.train` drives its `Session`."""

from purerl.run.run import Run, load, resume, train

__all__ = ["Run", "load", "resume", "train"]
