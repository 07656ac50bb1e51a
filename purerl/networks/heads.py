"""Complete networks, each a torso with the output layers that an agent needs."""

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
    Hybrid,
    MultiCategorical,
    TanhGaussian,
    TanhHybrid,
    soft_bound,
)
from purerl.errors import InputError
from purerl.networks.layers import FAN_IN_UNIFORM, dense, orthogonal
from purerl.networks.nnx import Container
from purerl.networks.recurrent import unroll
from purerl.networks.torsos import MLP
from purerl.types import Array, PyTree, Spec

LOG_STD_BOUNDS = (-5.0, 2.0)


class QNetwork(Container):
    """A network that maps observations `[B, ...]` to action values `[B, actions]`.

    With `dueling` they are a state value plus mean-centred advantages (Wang et al., 2016,
    equation 9). Both streams are linear in the torso's features.

    Examples:
        >>> network = purerl.networks.QNetwork(purerl.networks.MLP(), actions=2, dueling=True)
        >>> jax.eval_shape(network.init_with_output, jax.random.key(0), np.ones((5, 4)))[0].shape
        (5, 2)
    """

    torso: nn.Module
    actions: int
    dueling: bool = False
    kernel_init: nn.initializers.Initializer = FAN_IN_UNIFORM

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        features = self.torso(obs)
        q = dense(self.actions, self.kernel_init, name="actions")(features)
        if not self.dueling:
            return q
        value = dense(1, self.kernel_init, name="value")(features)
        return dueling_sum(q, value)


class CategoricalQNetwork(Container):
    """C51's network, from observations `[B, ...]` to logits `[B, actions, atoms]` of returns.

    It has no noisy layers (Bellemare et al., 2017). It ignores `key` and `draws`, which it takes
    only to match `DistributionalQNetwork`. QR-DQN reads the same outputs as quantiles.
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
    """Return `value [B, 1, ...]` plus the mean-centred `advantages [B, A, ...]`."""
    return value + advantages - advantages.mean(axis=1, keepdims=True)


def state_values(features: Array) -> Array:
    """Add a linear value head to the calling module, and map `features [B, F]` to values `[B]`."""
    return dense(1, kernel_init=orthogonal(), name="value")(features)[:, 0]


class PolicyHead(nn.Module):
    """A layer that maps features `[B, F]` to a distribution over flat actions `[B]` or `[B, D]`.

    A Gaussian's std is a free `"parameter"` or a function of the `"state"`. It starts at
    `initial_std`, and its log is softly clipped to `LOG_STD_BOUNDS`. Its mean is clipped to
    ± `mean_limit` if that is given, and with `squash_mean` passes through tanh where it has bounds.

    Examples:
        >>> head = purerl.networks.PolicyHead(purerl.Spec.with_choices(3, obs_shape=(4,)))
        >>> policy, _ = jax.eval_shape(head.init_with_output, jax.random.key(0), np.ones((5, 8)))
        >>> policy.logits.shape
        (5, 3)
    """

    spec: Spec
    std: Literal["parameter", "state"] = "parameter"
    initial_std: float = 1.0
    squash_mean: bool = False
    mean_limit: float | None = None

    @nn.compact
    def __call__(self, features: Array) -> Distribution:
        def layer(size: int, name: str) -> Array:
            # Small weights, so that the initial policy hardly depends on the state.
            return dense(size, kernel_init=orthogonal(0.01), name=name)(features)

        choices, logits = np.array(self.spec.choices), None
        if len(choices):
            logits = layer(len(choices) * int(choices.max()), "logits")
            if not self.spec.action_shape:
                return Categorical(logits)
            exists = np.arange(choices.max()) < choices[:, None]
            logits = jnp.where(exists, logits.reshape(-1, *exists.shape), -jnp.inf)
            if self.spec.discrete:
                return MultiCategorical(logits)
        size = math.prod(self.spec.action_shape) - len(choices)
        mean = layer(size, "mean")
        if self.mean_limit is not None:
            mean = jnp.clip(mean, -self.mean_limit, self.mean_limit)
        if self.squash_mean:
            mean = jnp.where(self.spec.bounded.reshape(-1)[-size:], jnp.tanh(mean), mean)
        if self.std == "state":
            spread = layer(size, "spread")
        else:
            spread = self.param("spread", nn.initializers.zeros, (size,))
        log_std = soft_bound(spread, *LOG_STD_BOUNDS, at_zero=math.log(self.initial_std))
        log_std = jnp.broadcast_to(log_std, mean.shape)
        return Gaussian(mean, log_std) if logits is None else Hybrid(logits, mean, log_std)


def spread_for(log_std: np.ndarray | float, initial_std: float = 1.0) -> np.ndarray:
    """Return the values of `PolicyHead`'s parameter `spread` that give these logs of the std."""
    spreads = np.linspace(-30, 30, 60_001, dtype=np.float32)
    logs = soft_bound(jnp.asarray(spreads), *LOG_STD_BOUNDS, at_zero=math.log(initial_std))
    return np.asarray(np.interp(log_std, np.asarray(logs), spreads), np.float32)


class ActorCritic(Container):
    """A network that maps observations `[B, ...]` to an action distribution and values `[B]`.

    Without a `value_torso`, both heads share `torso`.

    Examples:
        >>> head = purerl.networks.PolicyHead(purerl.Spec.with_choices(3, obs_shape=(4,)))
        >>> init = purerl.networks.ActorCritic(purerl.networks.MLP(), head).init_with_output
        >>> (policy, value), _ = jax.eval_shape(init, jax.random.key(0), np.ones((5, 4)))
        >>> policy.logits.shape, value.shape
        ((5, 3), (5,))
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
    """A critic that maps observations and continuous actions, each `[B, ...]`, to values `[B]`.

    The actions are concatenated with the `torso`'s features, and both go through `layers`. With
    `quantiles`, the output is that many quantiles of the return, `[B, quantiles]`.

    Examples:
        >>> critic = purerl.networks.ActionCritic(purerl.networks.MLP(()), purerl.networks.MLP())
        >>> obs, action = np.ones((5, 4)), np.ones((5, 2))
        >>> jax.eval_shape(critic.init_with_output, jax.random.key(0), obs, action)[0].shape
        (5,)
    """

    torso: nn.Module
    layers: nn.Module
    quantiles: int | None = None

    @nn.compact
    def __call__(self, obs: Array, action: Array) -> Array:
        action = action.reshape(len(obs), math.prod(action.shape[1:]))  # which may be 0
        both = jnp.concatenate([self.torso(obs), action], axis=-1)
        values = dense(self.quantiles or 1, name="value")(self.layers(both))
        return values if self.quantiles else values[:, 0]


class SoftActorCritic(Container):
    """SAC's network: a squashed Gaussian policy and critics, with no shared parameters.

    Calling it returns each critic's value `[critics, B]` of the deterministic action.

    Examples:
        >>> from purerl.networks import MLP, ActionCritic, PolicyHead, SoftActorCritic
        >>> head = PolicyHead(purerl.envs.make("Pendulum-v1").spec, std="state")
        >>> network = SoftActorCritic(MLP(), head, [ActionCritic(MLP(()), MLP()) for _ in range(2)])
        >>> jax.eval_shape(network.init_with_output, jax.random.key(0), np.ones((5, 3)))[0].shape
        (2, 5)
    """

    torso: nn.Module
    head: nn.Module
    critics: tuple[nn.Module, ...]

    def __call__(self, obs: Array) -> Array:
        return self.q(obs, self.policy(obs).mode())

    def policy(self, obs: Array) -> TanhGaussian:
        """Return the distribution over flat actions `[B, D]` for observations `[B, ...]`."""
        return TanhGaussian(*self.head(self.torso(obs)))

    def q(self, obs: Array, action: Array) -> Array:
        """Return each critic's values `[critics, B]` of the observations and actions.

        A critic is passed flat actions `[B, D]`, and may return `[B]` or `[B, 1]`.
        """
        values = [critic(obs, action.reshape(len(obs), -1)) for critic in self.critics]
        if wrong := [value.shape for value in values if value.shape[1:] not in ((), (1,))]:
            raise InputError(f"A critic should give one value for each row, not shape {wrong[0]}.")
        return jnp.stack([value.reshape(len(obs)) for value in values])


class QuantileActorCritic(SoftActorCritic):
    """A `SoftActorCritic` whose critics each give quantiles `[B, M]` of the return.

    Examples:
        >>> from purerl.networks import MLP, ActionCritic, PolicyHead, QuantileActorCritic
        >>> head = PolicyHead(purerl.envs.make("Pendulum-v1").spec, std="state")
        >>> network = QuantileActorCritic(MLP(), head, [ActionCritic(MLP(()), MLP(), quantiles=25)])
        >>> jax.eval_shape(network.init_with_output, jax.random.key(0), np.ones((5, 3)))[0].shape
        (1, 5, 25)
    """

    def q(self, obs: Array, action: Array) -> Array:
        """Return each critic's quantiles `[critics, B, M]`. Critics are passed flat actions."""
        return jnp.stack([critic(obs, action.reshape(len(obs), -1)) for critic in self.critics])


class HybridActorCritic(SoftActorCritic):
    """SAC's network for actions with discrete parts. Each critic gives `[B, J]` values.

    Those are for the J combinations of the discrete components, given the continuous ones.
    """

    def __call__(self, obs: Array) -> Array:
        return self.q(obs, self.policy(obs).mean)

    def policy(self, obs: Array) -> TanhHybrid:  # type: ignore[override]
        """Return the distribution over flat actions `[B, K + D]` for observations `[B, ...]`."""
        logits, *gaussian = self.head(self.torso(obs))
        logits = logits.reshape(len(obs), -1, logits.shape[-1])
        return TanhHybrid(logits, *(gaussian or [jnp.zeros((len(obs), 0))] * 2))

    def q(self, obs: Array, action: Array) -> Array:
        """Return each critic's values `[critics, B, J]`, given continuous components `[B, D]`."""
        return jnp.stack([critic(obs, action) for critic in self.critics])


class DeterministicActorCritic(SoftActorCritic):
    """TD3's network: a deterministic policy `tanh(head(torso(obs)))`, and separate critics.

    Examples:
        >>> from flax.linen import Dense
        >>> from purerl.networks import MLP, ActionCritic, DeterministicActorCritic
        >>> network = DeterministicActorCritic(MLP(), Dense(2), [ActionCritic(MLP(()), MLP())])
        >>> jax.eval_shape(network.init_with_output, jax.random.key(0), np.ones((5, 3)))[0].shape
        (1, 5)
    """

    def __call__(self, obs: Array) -> Array:
        return self.q(obs, self.policy(obs))

    def policy(self, obs: Array) -> Array:  # type: ignore[override]
        """Return flat actions `[B, D]` in [−1, 1] for observations `[B, ...]`."""
        return jnp.tanh(self.head(self.torso(obs)))


class Chain(Container):
    """A torso that applies `torso` and then `layers`, from observations to features `[B, F]`."""

    torso: nn.Module
    layers: nn.Module

    def __call__(self, obs: Array) -> Array:
        return self.layers(self.torso(obs))


class NoisyDense(nn.Module):
    """A NoisyNet dense layer, `[B, I]` to `[B, F]`, with factorised noise of a learnt scale.

    The scale starts at `sigma / √I`. `noise` is standard normal: `[1, I + F]` for one draw of the
    weights, `[B, I + F]` for a draw for each row, or None for the mean weights. With a `dtype`, the
    matmuls are computed in it.

    Examples:
        >>> layer, x, noise = purerl.networks.NoisyDense(2), np.ones((5, 4)), np.ones((1, 4 + 2))
        >>> jax.eval_shape(layer.init_with_output, jax.random.key(0), x, noise)[0].shape
        (5, 2)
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
    """Rainbow's network, from observations `[B, ...]` to logits `[B, actions, atoms]` of returns.

    After the torso come noisy layers with the widths of `stream`. With `dueling` there is one such
    stream for the state value and one for the advantages (Hessel et al., 2018). With a `key`, the
    noise is drawn `draws` times, which is 1 or B.

    Examples:
        >>> from purerl.networks import MLP, DistributionalQNetwork
        >>> network = DistributionalQNetwork(MLP(), stream=MLP((32,)), actions=2, atoms=51)
        >>> jax.eval_shape(network.init_with_output, jax.random.key(0), np.ones((5, 4)))[0].shape
        (5, 2, 51)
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
    """Add one MLP to the calling module for each output size in `ends`, and apply each to `x`.

    `x` is `[B, ..., F]`, and each output `[B, ..., end]`. The hidden layers copy the settings of
    `like`. All layers are noisy unless `sigma` is None. `key` draws their noise `draws` times, 1 or
    B, and without it they use the mean weights.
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
    """IQN's network, which gives quantiles `[B, actions, N]` of each action's return.

    It takes observations `[B, ...]` and quantile levels `[B, N]` or `[1, N]` in (0, 1). An
    embedding of each level multiplies the torso's features, and layers with the widths of `stream`
    follow. With a `sigma` they are noisy, and a `key` draws their noise `draws` times: 1 or B.

    Examples:
        >>> from purerl.networks import MLP, QuantileNetwork
        >>> network = QuantileNetwork(MLP(), stream=MLP((32,)), actions=2)
        >>> obs, levels = np.ones((5, 4)), np.array([[0.1, 0.5, 0.9]])
        >>> jax.eval_shape(network.init_with_output, jax.random.key(0), obs, levels)[0].shape
        (5, 2, 3)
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
    """An actor-critic network with a recurrent cell after each of its `torsos`.

    The policy reads the first of `cells`, and the value the last. Observations `[T * B, ...]` are
    in time order, and `memory` has each cell's recurrent state `[B, ...]`. That state is reset
    after any row that is not `valid [T * B]`, since such a row ends an episode. Returns the
    distribution, values `[T * B]`, and the recurrent state after the last step.

    Examples:
        >>> from flax.linen import GRUCell
        >>> from purerl.networks import MLP, PolicyHead, RecurrentActorCritic
        >>> head = PolicyHead(purerl.Spec.with_choices(3, obs_shape=(4,)))
        >>> init = RecurrentActorCritic([MLP()], [GRUCell(8)], head).init_with_output
        >>> obs, memory = np.ones((5 * 2, 4)), [np.zeros((2, 8))]  # 5 steps of 2 environments
        >>> (_, value, memory), _ = jax.eval_shape(init, jax.random.key(0), obs, memory)
        >>> value.shape, memory[0].shape
        ((10,), (2, 8))
    """

    torsos: tuple[nn.Module, ...]
    cells: tuple[nn.RNNCellBase, ...]
    policy: nn.Module

    @nn.compact
    def __call__(
        self, obs: Array, memory: tuple[PyTree, ...], valid: Array | None = None
    ) -> tuple[Distribution, Array, tuple[PyTree, ...]]:
        each = zip(self.torsos, self.cells, memory, strict=True)
        unrolled = [unroll(cell, carry, torso(obs), valid) for torso, cell, carry in each]
        outputs, memories = zip(*unrolled, strict=True)
        return self.policy(outputs[0]), state_values(outputs[-1]), memories

    def features(self, obs: Array) -> Array:
        """Return the output `[B, F]` of the policy's torso, which is its recurrent cell's input."""
        return self.torsos[0](obs)
