"""Whole networks: a torso with the outputs that an agent needs."""

import math
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from purerl.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    MultiCategorical,
    TanhGaussian,
    soft_bound,
)
from purerl.errors import InputError
from purerl.networks.dense import dense
from purerl.networks.initializers import orthogonal
from purerl.networks.nnx import Container
from purerl.types import Array, Spec

LOG_STD_BOUNDS = (-5.0, 2.0)


class QNetwork(Container):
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
        q = dense(self.actions, name="actions")(features)
        if not self.dueling:
            return q
        value = dense(1, name="value")(features)
        return dueling_sum(q, value)


class CategoricalQNetwork(Container):
    """Observations `[B, ...]` → logits `[B, actions, atoms]` of each action's return (Bellemare et
    al., 2017). It is called as `DistributionalQNetwork` is, and has no noise to draw.
    """

    torso: nn.Module
    actions: int
    atoms: int
    dueling: bool = False

    @nn.compact
    def __call__(self, obs: Array, key: Array | None = None, draws: int = 1) -> Array:
        features = self.torso(obs)

        def logits(rows: int, name: str) -> Array:
            layer = dense(rows * self.atoms, name=name)
            return layer(features).reshape(len(obs), rows, self.atoms)

        advantages = logits(self.actions, "actions")
        return dueling_sum(advantages, logits(1, "value")) if self.dueling else advantages


def dueling_sum(advantages: Array, value: Array) -> Array:
    """Of `[B, A, ...]` and `[B, 1, ...]`."""
    return value + advantages - advantages.mean(axis=1, keepdims=True)


def state_values(features: Array) -> Array:
    """A layer of the calling module: `[B, F]` → `[B]`."""
    return dense(1, kernel_init=orthogonal(), name="value")(features)[:, 0]


class PolicyHead(nn.Module):
    """Features `[B, F]` → a distribution over the spec's actions, flattened to `[B]` or `[B, D]`.

    A Gaussian's log std is a free `"parameter"` or a function of the `"state"`. It starts at
    `initial_std`, and is held softly within `LOG_STD_BOUNDS`.
    """

    spec: Spec
    std: Literal["parameter", "state"] = "parameter"
    initial_std: float = 1.0

    @nn.compact
    def __call__(self, features: Array) -> Distribution:
        def layer(size: int, name: str) -> Array:
            # Small, so that a new policy is the same wide one in every state.
            return dense(size, kernel_init=orthogonal(0.01), name=name)(features)

        size = math.prod(self.spec.action_shape)
        if self.spec.discrete:
            choices = np.array(self.spec.choices)
            logits = layer(size * int(choices.max()), "logits")
            if not self.spec.action_shape:
                return Categorical(logits)
            exists = np.arange(choices.max()) < choices[:, None]
            return MultiCategorical(jnp.where(exists, logits.reshape(-1, *exists.shape), -jnp.inf))
        mean = layer(size, "mean")
        if self.std == "state":
            spread = layer(size, "spread")
        else:
            spread = self.param("spread", nn.initializers.zeros, (size,))
        log_std = soft_bound(spread, *LOG_STD_BOUNDS, at_zero=math.log(self.initial_std))
        return Gaussian(mean, jnp.broadcast_to(log_std, mean.shape))


class ActorCritic(Container):
    """Observations `[B, ...]` → the policy's distribution and state values `[B]`.

    Without a `value_torso`, both heads share `torso`.
    """

    torso: nn.Module
    policy: nn.Module
    value_torso: nn.Module | None = None

    @nn.compact
    def __call__(self, obs: Array) -> tuple[Distribution, Array]:
        features = self.torso(obs)
        value_features = features if self.value_torso is None else self.value_torso(obs)
        return self.policy(features), state_values(value_features)


class ActionCritic(Container):
    """Observations `[B, ...]` and continuous actions `[B, ...]` → their values `[B]`.

    The actions join the `torso`'s features, and both go through `layers`. With `quantiles`, each
    value is that many quantiles of the return, `[B, quantiles]`.
    """

    torso: nn.Module
    layers: nn.Module
    quantiles: int | None = None

    @nn.compact
    def __call__(self, obs: Array, action: Array) -> Array:
        both = jnp.concatenate([self.torso(obs), action.reshape(len(obs), -1)], axis=-1)
        values = dense(self.quantiles or 1, name="value")(self.layers(both))
        return values if self.quantiles else values[:, 0]


class SoftActorCritic(Container):
    """A squashed Gaussian policy, and critics that share nothing with it or with each other."""

    torso: nn.Module
    head: nn.Module
    critics: tuple[nn.Module, ...]

    def __call__(self, obs: Array) -> Array:
        return self.q(obs, self.policy(obs).mode())

    def policy(self, obs: Array) -> TanhGaussian:
        """Observations `[B, ...]` → the distribution over flat actions `[B, D]`."""
        return TanhGaussian(*self.head(self.torso(obs)))

    def q(self, obs: Array, action: Array) -> Array:
        """Each critic's values `[critics, B]`. It gets flat actions, and may return `[B, 1]`."""
        values = [critic(obs, action.reshape(len(obs), -1)) for critic in self.critics]
        if wrong := [value.shape for value in values if value.shape[1:] not in ((), (1,))]:
            raise InputError(f"A critic should give one value for each row, not shape {wrong[0]}.")
        return jnp.stack([value.reshape(len(obs)) for value in values])


class QuantileActorCritic(SoftActorCritic):
    """A `SoftActorCritic` whose critics each give quantiles `[B, M]` of the return."""

    def q(self, obs: Array, action: Array) -> Array:
        """Each critic's quantiles, `[critics, B, M]`. It gets flat actions."""
        return jnp.stack([critic(obs, action.reshape(len(obs), -1)) for critic in self.critics])


class DeterministicActorCritic(SoftActorCritic):
    """A policy that is the tanh of its `head`, and critics as in `SoftActorCritic`."""

    def __call__(self, obs: Array) -> Array:
        return self.q(obs, self.policy(obs))

    def policy(self, obs: Array) -> Array:  # type: ignore[override]
        """Observations `[B, ...]` → flat actions `[B, D]` in [−1, 1]."""
        return jnp.tanh(self.head(self.torso(obs)))


class Chain(Container):
    """Observations `[B, ...]` → features `[B, F]`, through `torso` and then `layers`."""

    torso: nn.Module
    layers: nn.Module

    def __call__(self, obs: Array) -> Array:
        return self.layers(self.torso(obs))
