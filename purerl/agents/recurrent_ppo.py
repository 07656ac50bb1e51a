"""Recurrent PPO, with a GRU (Cho et al., 2014) or an LSTM (Hochreiter and Schmidhuber, 1997)."""

from typing import Literal

import flax.linen as nn
import jax

from purerl.agents.ppo import PPO
from purerl.networks import RecurrentActorCritic
from purerl.networks.layers import orthogonal
from purerl.settings import Count, Static
from purerl.types import PyTree, Spec


class RecurrentPPO(PPO):
    """PPO with a recurrent cell between each torso and its head.

    The recurrent state is reset when an episode starts. Gradients flow through a whole rollout, so
    a minibatch is a subset of the environments. It has every setting of `PPO`. A `network` of your
    own is called as `RecurrentActorCritic` is, with the state that `init_memory` gives.

    Attributes:
        memory_size: The number of hidden units in each cell.

    Examples:
        >>> agent = purerl.RecurrentPPO(memory_size=8)
        >>> spec = purerl.Spec.with_choices(2, obs_shape=(4,))
        >>> [state.shape for state in agent.init_memory(spec, num_envs=5)]  # policy and value
        [(5, 8), (5, 8)]
    """

    cell: Literal["gru", "lstm"] = "gru"
    memory_size: Static[Count] = 64

    def init_memory(self, spec: Spec, num_envs: int) -> PyTree:
        """Return each cell's all-zero recurrent state `[B, memory_size]`, to start an episode."""
        unused = jax.random.key(0)  # the recurrent state starts at zero
        return tuple(cell.initialize_carry(unused, (num_envs, 1)) for cell in self._cells(spec))

    def make_network(self, spec: Spec) -> nn.Module:
        """Build the `RecurrentActorCritic`, or return your own `network`."""
        if self.network is not None:
            return self.network
        torsos, head = self.make_parts(spec)
        return RecurrentActorCritic(torsos, self._cells(spec), head)

    def _unused(self, spec: Spec) -> dict[str, str]:
        unused = super()._unused(spec)
        unused.pop("shared_torso", None)  # it also sets the number of recurrent states
        return unused

    def _cells(self, spec: Spec) -> tuple[nn.RNNCellBase, ...]:
        kind = nn.GRUCell if self.cell == "gru" else nn.OptimizedLSTMCell
        return tuple(
            kind(self.memory_size, recurrent_kernel_init=orthogonal())
            for _ in range(self.torso_count(spec))
        )
