"""Algorithms, one file each. An agent never sees an environment."""

from purerl.agents.base import Agent, TrainState
from purerl.agents.dqn import DQN

__all__ = ["DQN", "Agent", "TrainState"]
