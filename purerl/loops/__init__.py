"""Training and evaluation loops. A loop never knows the algorithm."""

from purerl.loops.evaluation import Evaluation, evaluate
from purerl.loops.state import LoopState
from purerl.loops.trainer import Trainer

__all__ = ["Evaluation", "LoopState", "Trainer", "evaluate"]
