"""One small agent of each kind, and an environment for it."""

import pytest

from purerl import (
    A2C,
    A3C,
    DQN,
    IQN,
    PPO,
    PQN,
    QRDQN,
    SAC,
    TD3,
    TQC,
    CrossQ,
    Rainbow,
    RecurrentPPO,
    SimbaV2,
    envs,
)
from purerl.envs.jax.tasks import TASKS

ENVS = [envs.make(TASKS["purerl/ProbeAction-v0"](continuous), 4) for continuous in (False, True)]
REPLAY = {"widths": [4], "warmup": 6, "capacity": 64, "batch_size": 4, "updates_per_step": 0.5}
NORMALIZED = {"widths": [4], "normalize_obs": True, "normalize_rewards": True}
EPOCHS = {"rollout_length": 4, "epochs": 1, "batch_size": 8}
AGENTS = [
    DQN(**REPLAY, prioritized=True),
    Rainbow(**REPLAY, atoms=3),
    SAC(**REPLAY, prioritized=True),
    IQN(**REPLAY, prioritized=True, noisy=True, munchausen=True, quantiles=2),
    TD3(**REPLAY, prioritized=True),
    TQC(**REPLAY, prioritized=True, quantiles=5),
    CrossQ(**REPLAY, prioritized=True, critic_widths=[4]),
    SimbaV2(**REPLAY, prioritized=True, critic_widths=[4], atoms=5, exploration_bonus=0.1),
    QRDQN(**REPLAY, prioritized=True, quantiles=2, action_gap=0.5),
    PQN(widths=[4], **EPOCHS),
    PPO(**NORMALIZED, **EPOCHS),
    RecurrentPPO(**NORMALIZED, **EPOCHS, memory_size=2),
    A2C(**NORMALIZED),
    A3C(**NORMALIZED, workers=2),
]
AGENTS = [agent.without_task_defaults() for agent in AGENTS]
each_agent = pytest.mark.parametrize("agent", AGENTS, ids=lambda agent: type(agent).__name__)


def env_for(agent):
    return ENVS[not isinstance(agent, DQN | Rainbow | IQN | QRDQN | PQN)]
