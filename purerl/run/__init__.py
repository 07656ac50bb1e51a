"""Whole runs: `train`, `resume`, `load`, and the `Run` that they return."""

from purerl.run.functions import load, resume, train
from purerl.run.run import Run

__all__ = ["Run", "load", "resume", "train"]
