"""The layout of Stable-Baselines3's recurrent policy: the LSTM comes first, and then the MLP."""

from typing import Any

import flax.linen as nn
import jax

import purerl
from purerl.networks import MLP, PolicyHead, RecurrentActorCritic


class Cell(nn.Module):
    @nn.compact
    def __call__(self, memory: Any, obs: jax.Array) -> tuple[Any, jax.Array]:
        start = nn.initializers.variance_scaling(1 / 3, "fan_out", "uniform")  # PyTorch's
        cell = nn.OptimizedLSTMCell(64, kernel_init=start, recurrent_kernel_init=start)
        memory, output = cell(memory, obs)
        return memory, MLP((64,))(output)


def network(spec: purerl.Spec) -> RecurrentActorCritic:
    return RecurrentActorCritic((MLP(()), MLP(())), (Cell(), Cell()), PolicyHead(spec))
