"""Recurrent PPO, with a GRU (Cho et al., 2014) or an LSTM (Hochreiter and Schmidhuber, 1997)."""

from purerl.agents.ppo import PPO
from purerl.networks.recurrent import Cell


class RecurrentPPO(PPO):
    """PPO whose `cell` is a GRU by default. It has every setting of `PPO`.

    Examples:
        >>> agent = purerl.RecurrentPPO(memory_size=8)
        >>> spec = purerl.Spec.with_choices(2, obs_shape=(4,))
        >>> [state.shape for state in agent.init_memory(spec, num_envs=5)]  # policy and value
        [(5, 8), (5, 8)]
    """

    cell: Cell = "gru"
