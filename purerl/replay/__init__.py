"""Replay buffers that live on the device, as immutable pytrees."""

from purerl.replay.priorities import Priorities, importance_weights
from purerl.replay.ring import Replay

__all__ = ["Priorities", "Replay", "importance_weights"]
