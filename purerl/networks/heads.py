"""Whole networks: a torso with the outputs that an agent needs."""

import itertools
import math
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from purerl._accel import matmul
from purerl.distributions import (
    Categorical,
    Distribution,
    Gaussian,
    MultiCategorical,
    TanhGaussian,
    soft_bound,
)
from purerl.errors import InputError
from purerl.jax_utils import typed_like
from purerl.networks.layers import FAN_IN_UNIFORM, dense, orthogonal
from purerl.networks.nnx import Container
from purerl.networks.torsos import MLP
from purerl.types import Array, PyTree, Spec, where_rows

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


class NoisyDense(nn.Module):
    """A dense layer `[B, I] → [B, F]` whose weights have factorised noise of a learnt size.

    That size starts at `sigma / √I`. `noise` is standard normal: `[1, I + F]` for one draw of the
    weights, `[B, I + F]` for a draw for each row, or None for their means. With a
    `dtype`, the products are computed in it.
    """

    features: int
    sigma: float = 0.5
    dtype: Any = None
    kernel_init: nn.initializers.Initializer = FAN_IN_UNIFORM

    @nn.compact
    def __call__(self, x: Array, noise: Array | None = None) -> Array:
        inputs = x.shape[-1]
        start = nn.initializers.constant(self.sigma / math.sqrt(inputs))
        kernel = self.param("kernel_sigma", start, (inputs, self.features))
        bias = self.param("bias_sigma", start, (self.features,))
        y = dense(self.features, self.kernel_init, dtype=self.dtype, name="mean")(x)
        if noise is None:
            return y
        before, after = jnp.split(jnp.sign(noise) * jnp.sqrt(jnp.abs(noise)), [inputs], axis=-1)
        return y + (matmul((x * before).astype(y.dtype), kernel.astype(y.dtype)) + bias) * after


class DistributionalQNetwork(Container):
    """Observations `[B, ...]` → logits `[B, actions, atoms]` of each action's return.

    After the torso come noisy layers like those of `stream`; with `dueling`, once for the state's
    value and once for the advantages (Hessel et al., 2018). With a `key`, the noise is drawn
    `draws` times, which is 1 or B.
    """

    torso: nn.Module
    stream: MLP
    actions: int
    atoms: int
    dueling: bool = True
    sigma: float = 0.5

    @nn.compact
    def __call__(self, obs: Array, key: Array | None = None, draws: int = 1) -> Array:
        ends = (self.actions * self.atoms, self.atoms)[: 1 + self.dueling]
        outputs = streams(self.stream, self.torso(obs), ends, self.sigma, key, draws)
        outputs = [x.reshape(len(obs), -1, self.atoms) for x in outputs]
        return dueling_sum(*outputs) if self.dueling else outputs[0]


def streams(
    like: MLP, x: Array, ends: tuple[int, ...], sigma: float | None, key: Array | None, draws: int
) -> list[Array]:
    """Layers of the calling module: `x [B, ..., F]` → an array `[B, ..., end]` for each of `ends`.

    Each has hidden layers `like` these of its own. They are noisy unless `sigma` is None.
    """
    each = [(x.shape[-1], *like.widths, end) for end in ends]
    sizes = [sum(pair) for widths in each for pair in itertools.pairwise(widths)]
    noises = itertools.repeat(None)
    if key is not None and sigma is not None:
        # One draw for all layers compiles and runs far faster than one each.
        noise = jax.random.normal(key, (draws, *[1] * (x.ndim - 2), sum(sizes)))
        noises = iter(jnp.split(noise, np.cumsum(sizes[:-1]), axis=-1))  # type: ignore

    def layer(x: Array, width: int, name: str | None = None, **fields: Any) -> Array:
        if sigma is None:
            return dense(width, name=name, **fields)(x)
        return NoisyDense(width, sigma, **fields)(x, next(noises))

    outputs = []
    for end, name in zip(ends, ("actions", "value"), strict=False):
        hidden = x
        for width in like.widths:
            hidden = layer(hidden, width, dtype=like.dtype, kernel_init=like.kernel_init)
            hidden = like.activate(hidden)
        outputs.append(layer(hidden, end, name=name))
    return outputs


_COSINES = 64


class QuantileNetwork(Container):
    """Observations `[B, ...]` and levels `[B, N]` or `[1, N]` in (0, 1) → those quantiles
    `[B, actions, N]` of each action's return.

    An embedding of each level multiplies the torso's features, and layers like those of `stream`
    follow. With a `sigma` they are noisy, and a `key` draws their noise `draws` times: 1 or B.
    """

    torso: nn.Module
    stream: MLP
    actions: int
    dueling: bool = False
    sigma: float | None = None

    @nn.compact
    def __call__(
        self, obs: Array, levels: Array, key: Array | None = None, draws: int = 1
    ) -> Array:
        features = self.torso(obs)
        cosines = jnp.cos(levels[..., None] * (np.pi * np.arange(_COSINES, dtype=np.float32)))
        embedding = nn.relu(dense(features.shape[-1], name="embedding")(cosines))
        ends = (self.actions, 1)[: 1 + self.dueling]
        q, *value = streams(
            self.stream, features[:, None] * embedding, ends, self.sigma, key, draws
        )
        if value:
            q = value[0] + q - q.mean(axis=-1, keepdims=True)
        return jax.lax.transpose(q, (0, 2, 1))


class RecurrentActorCritic(Container):
    """Each of `torsos` feeds one of `cells`. The policy reads the first and the value the last.

    Observations `[T * B, ...]` are in order of time, and `memory` has each cell's `[B, ...]`.
    It is cleared after any row that is not `valid [T * B]`, since such a row ends an episode.
    Returns the distribution, values `[T * B]`, and the memory after the last step.
    """

    torsos: tuple[nn.Module, ...]
    cells: tuple[nn.RNNCellBase, ...]
    policy: nn.Module

    @nn.compact
    def __call__(
        self, obs: Array, memory: tuple[PyTree, ...], valid: Array | None = None
    ) -> tuple[Distribution, Array, tuple[PyTree, ...]]:
        envs = len(jax.tree.leaves(memory)[0])
        keep = (jnp.ones(len(obs), bool) if valid is None else valid).reshape(-1, envs)
        unroll = nn.scan(_step, variable_broadcast="params", split_rngs={"params": False})
        memories, outputs = [], []
        for torso, cell, carry in zip(self.torsos, self.cells, memory, strict=True):
            carry, output = unroll(cell, carry, (torso(obs).reshape(*keep.shape, -1), keep))
            memories.append(carry)
            outputs.append(output.reshape(len(obs), -1))
        return self.policy(outputs[0]), state_values(outputs[-1]), tuple(memories)

    def features(self, obs: Array) -> Array:
        """What the policy's cell is given, `[B, F]`."""
        return self.torsos[0](obs)


def _step(cell: nn.RNNCellBase, carry: PyTree, row: Any) -> tuple[PyTree, Array]:
    features, keep = row
    later, output = cell(carry, features)
    carry = typed_like(later, carry)
    return where_rows(keep, carry, jax.tree.map(jnp.zeros_like, carry)), output
