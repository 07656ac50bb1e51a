"""Algorithms, one file each. An agent never sees an environment."""

from purerl.agents.a2c import A2C
from purerl.agents.a3c import A3C
from purerl.agents.base import Agent
from purerl.agents.bc import BC
from purerl.agents.crossq import CrossQ
from purerl.agents.dqn import DQN
from purerl.agents.iql import IQL
from purerl.agents.iqn import IQN
from purerl.agents.ppo import PPO
from purerl.agents.pqn import PQN
from purerl.agents.qrdqn import QRDQN
from purerl.agents.rainbow import Rainbow
from purerl.agents.rebrac import ReBRAC
from purerl.agents.recurrent_ppo import RecurrentPPO
from purerl.agents.sac import SAC
from purerl.agents.simbav2 import SimbaV2
from purerl.agents.state import TrainState, track_observations
from purerl.agents.td3 import TD3
from purerl.agents.tqc import TQC

__all__ = [
    "A2C",
    "A3C",
    "BC",
    "DQN",
    "IQL",
    "IQN",
    "PPO",
    "PQN",
    "QRDQN",
    "SAC",
    "TD3",
    "TQC",
    "Agent",
    "CrossQ",
    "Rainbow",
    "ReBRAC",
    "RecurrentPPO",
    "SimbaV2",
    "TrainState",
    "track_observations",
]
