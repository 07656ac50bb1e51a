"""The network of the agents that learn from data alone."""

import flax.linen as nn
import jax.numpy as jnp

from purerl.distributions import Distribution
from purerl.networks.nnx import Container
from purerl.types import Array


class OfflineNetwork(Container):
    """A policy, with any critics of actions and any state value. They share no parameters.

    Its policy has the names of SAC's, so that `init_from` can take it over.
    """

    torso: nn.Module
    head: nn.Module
    critics: tuple[nn.Module, ...] = ()
    value: nn.Module | None = None

    def __call__(self, obs: Array, action: Array) -> None:
        """Run every part, so that each gets its parameters."""
        self.policy(obs)
        for critic in self.critics:
            critic(obs, action)
        if self.value is not None:
            self.value(obs)

    def policy(self, obs: Array) -> Distribution:
        """Return the distribution over flat actions for observations `[B, ...]`."""
        return self.head(self.torso(obs))

    def q(self, obs: Array, action: Array) -> Array:
        """Return each critic's values `[critics, B]` of observations and flat actions `[B, D]`."""
        return jnp.stack([critic(obs, action) for critic in self.critics])

    def v(self, obs: Array) -> Array:
        """Return the state values `[B]` of observations `[B, ...]`."""
        return self.value(obs)[:, 0]  # type: ignore[misc]
