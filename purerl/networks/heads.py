"""Whole networks: a torso with the outputs that an agent needs."""

import flax.linen as nn

from purerl.networks.torsos import FAN_IN_UNIFORM
from purerl.types import Array


class QNetwork(nn.Module):
    """Observations `[B, ...]` → action values `[B, actions]`.

    With `dueling` they are a state value plus mean-centred advantages (Wang et al., 2016,
    equation 9). Both streams are linear in the torso's features.
    """

    torso: nn.Module
    actions: int
    dueling: bool = False

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        features = self.torso(obs)
        q = nn.Dense(self.actions, kernel_init=FAN_IN_UNIFORM, name="actions")(features)
        if not self.dueling:
            return q
        value = nn.Dense(1, kernel_init=FAN_IN_UNIFORM, name="value")(features)
        return value + q - q.mean(axis=-1, keepdims=True)
