"""PPO with a memory: a GRU (Cho et al., 2014) or an LSTM (Hochreiter and Schmidhuber, 1997)."""

from typing import Literal

import flax.linen as nn
import jax

from purerl.agents.ppo import PPO
from purerl.networks import RecurrentActorCritic
from purerl.networks.layers import orthogonal
from purerl.settings import Count, Static
from purerl.types import PyTree, Spec


class RecurrentPPO(PPO):
    """A recurrent cell between each torso and its head. Its memory is cleared when an episode
    starts. Gradients flow through a whole rollout, so a minibatch is a share of the environments.

    It learns as `PPO` does, and has every setting of that. A `network` of your own is called as
    `RecurrentActorCritic` is, with the memory that `init_memory` gives.

    Attributes:
        memory_size: The units of a cell.
    """

    cell: Literal["gru", "lstm"] = "gru"
    memory_size: Static[Count] = 64

    def init_memory(self, spec: Spec, num_envs: int) -> PyTree:
        """Each cell's `[B, memory_size]`, at the start of an episode."""
        unused = jax.random.key(0)  # the memory starts at zero
        return tuple(cell.initialize_carry(unused, (num_envs, 1)) for cell in self._cells(spec))

    def make_network(self, spec: Spec) -> nn.Module:
        """The `RecurrentActorCritic`, or your own `network`."""
        if self.network is not None:
            return self.network
        torsos, head = self.make_parts(spec)
        return RecurrentActorCritic(torsos, self._cells(spec), head)

    def _unused(self, spec: Spec) -> dict[str, str]:
        unused = super()._unused(spec)
        unused.pop("shared_torso", None)  # it also says how many cells have a memory
        return unused

    def _cells(self, spec: Spec) -> tuple[nn.RNNCellBase, ...]:
        kind = nn.GRUCell if self.cell == "gru" else nn.OptimizedLSTMCell
        return tuple(
            kind(self.memory_size, recurrent_kernel_init=orthogonal())
            for _ in range(self.torso_count(spec))
        )
