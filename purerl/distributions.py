"""Distributions over actions, as pytrees.

Each has `sample(key)` and `mode()`, and all but the squashed ones have `log_prob(action)` and
`entropy()`. Those give one number for each row, in nats, summed over an action's components.
"""

import math
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from purerl.jax_utils import pick
from purerl.types import Array

__all__ = [
    "Categorical",
    "Gaussian",
    "Hybrid",
    "MultiCategorical",
    "TanhGaussian",
    "TanhHybrid",
    "epsilon_greedy",
    "epsilon_greedy_probabilities",
]

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Categorical(NamedTuple):
    """A categorical distribution: one discrete action `[...]` for each row of `logits [..., A]`.

    A logit of −∞ masks its action.

    Examples:
        >>> policy = purerl.distributions.Categorical(np.array([0.0, 0.0, -np.inf]))
        >>> round(float(policy.entropy()), 3)  # log 2
        0.693
    """

    logits: Array

    def sample(self, key: Array) -> Array:
        """Sample an action `[...]` for each row."""
        return jax.random.categorical(key, self.logits)

    def mode(self) -> Array:
        """Return the most probable action `[...]` of each row."""
        return jnp.argmax(self.logits, axis=-1)

    def log_prob(self, action: Array) -> Array:
        """Return the log-probability `[...]` of the actions `[...]`."""
        return pick(jax.nn.log_softmax(self.logits), action)

    def entropy(self) -> Array:
        """Return the entropy `[...]` of each row, in nats."""
        log_p = jax.nn.log_softmax(self.logits)
        return -jnp.sum(jnp.exp(log_p) * jnp.where(log_p > -jnp.inf, log_p, 0), axis=-1)


class MultiCategorical(NamedTuple):
    """K independent categorical distributions for each row, over actions `[..., K]`.

    `logits` is `[..., K, A]`, padded with −∞ where a component has fewer than A values.

    Examples:
        >>> logits = np.array([[0.0, 1.0], [2.0, 0.0]])
        >>> purerl.distributions.MultiCategorical(logits).mode().tolist()
        [1, 0]
    """

    logits: Array

    def sample(self, key: Array) -> Array:
        """Sample an action `[..., K]` for each row."""
        return Categorical(self.logits).sample(key)

    def mode(self) -> Array:
        """Return the most probable action `[..., K]` of each row."""
        return Categorical(self.logits).mode()

    def log_prob(self, action: Array) -> Array:
        """Return the joint log-probability `[...]` of the actions `[..., K]`."""
        return Categorical(self.logits).log_prob(action).sum(axis=-1)

    def entropy(self) -> Array:
        """Return the entropy `[...]` in nats, summed over the K components."""
        return Categorical(self.logits).entropy().sum(axis=-1)


class Gaussian(NamedTuple):
    """A diagonal Gaussian. `mean`, `log_std` and actions are all `[..., D]`.

    Samples are not clipped, and `log_prob` has to be given them as they were drawn.

    Examples:
        >>> policy = purerl.distributions.Gaussian(mean=np.zeros(1), log_std=np.zeros(1))
        >>> round(float(policy.log_prob(np.zeros(1))), 3)  # −log(2π) / 2
        -0.919
    """

    mean: Array
    log_std: Array

    def sample(self, key: Array) -> Array:
        """Sample an action `[..., D]` for each row."""
        chex.assert_equal_shape([self.mean, self.log_std])
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def mode(self) -> Array:
        """Return the mean `[..., D]`."""
        return self.mean

    def log_prob(self, action: Array) -> Array:
        """Return the log-density `[...]` of the actions `[..., D]`, summed over components."""
        chex.assert_equal_shape([self.mean, self.log_std, action])
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return -jnp.sum(0.5 * z**2 + self.log_std + _HALF_LOG_2PI, axis=-1)

    def entropy(self) -> Array:
        """Return the entropy `[...]` in nats, summed over components."""
        return jnp.sum(self.log_std + 0.5 + _HALF_LOG_2PI, axis=-1)


class TanhGaussian(NamedTuple):
    """The tanh of a diagonal Gaussian (Haarnoja et al., 2018). Arrays are all `[..., D]`.

    There is no `log_prob(action)`, because tanh cannot be inverted once an action has rounded to
    ±1. Use `sample_with_log_prob`.

    Examples:
        >>> policy = purerl.distributions.TanhGaussian(np.array([0.0, 20.0]), log_std=np.zeros(2))
        >>> policy.mode().tolist()
        [0.0, 1.0]
    """

    mean: Array
    log_std: Array

    def sample(self, key: Array) -> Array:
        """Sample an action `[..., D]` between −1 and 1 for each row."""
        return self.sample_with_log_prob(key)[0]

    def mode(self) -> Array:
        """Return `tanh(mean)`, `[..., D]`: the median, which serves as the deterministic action."""
        return jnp.tanh(self.mean)

    def sample_with_log_prob(self, key: Array) -> tuple[Array, Array]:
        """Sample actions `[..., D]` with their log-probabilities `[...]`, both differentiable."""
        gaussian = Gaussian(*self)
        u = gaussian.sample(key)
        log_slope = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))  # log tanh′(u), never −∞
        return jnp.tanh(u), gaussian.log_prob(u) - log_slope.sum(axis=-1)


class Hybrid(NamedTuple):
    """K categorical distributions and an independent Gaussian, over float actions `[..., K + D]`.

    `logits` are a `MultiCategorical`'s, and the rest a `Gaussian`'s.

    Examples:
        >>> logits, mean = np.array([[0.0, 1.0]]), np.array([0.5])
        >>> purerl.distributions.Hybrid(logits, mean, log_std=np.zeros(1)).mode().tolist()
        [1.0, 0.5]
    """

    logits: Array
    mean: Array
    log_std: Array

    def sample(self, key: Array) -> Array:
        """Sample an action `[..., K + D]` for each row."""
        return _sample_both(self.logits, Gaussian(*self[1:]), key)

    def mode(self) -> Array:
        """Return the most probable action `[..., K + D]` of each row."""
        return _joined(Categorical(self.logits).mode(), self.mean)

    def log_prob(self, action: Array) -> Array:
        """Return the joint log-probability `[...]` of the actions `[..., K + D]`."""
        chosen, amounts = jnp.split(action, [self.logits.shape[-2]], axis=-1)
        of_choices = MultiCategorical(self.logits).log_prob(chosen.astype(jnp.int32))
        return of_choices + Gaussian(*self[1:]).log_prob(amounts)

    def entropy(self) -> Array:
        """Return the entropy `[...]` in nats, summed over all components."""
        return MultiCategorical(self.logits).entropy() + Gaussian(*self[1:]).entropy()


class TanhHybrid(NamedTuple):
    """A `Hybrid` whose Gaussian is squashed by tanh, for SAC. D may be 0.

    Examples:
        >>> logits, mean = np.array([[0.0, 1.0]]), np.array([20.0])
        >>> purerl.distributions.TanhHybrid(logits, mean, log_std=np.zeros(1)).mode().tolist()
        [1.0, 1.0]
    """

    logits: Array
    mean: Array
    log_std: Array

    def sample(self, key: Array) -> Array:
        """Sample an action `[..., K + D]` for each row."""
        return _sample_both(self.logits, TanhGaussian(*self[1:]), key)

    def mode(self) -> Array:
        """Return the most probable choices and `tanh(mean)`, `[..., K + D]`."""
        return _joined(Categorical(self.logits).mode(), jnp.tanh(self.mean))


def _sample_both(logits: Array, gaussian: Gaussian | TanhGaussian, key: Array) -> Array:
    first, second = jax.random.split(key)
    return _joined(Categorical(logits).sample(first), gaussian.sample(second))


def _joined(chosen: Array, amounts: Array) -> Array:
    return jnp.concatenate([chosen.astype(amounts.dtype), amounts], axis=-1)


Distribution = Categorical | MultiCategorical | Gaussian | Hybrid


def kl_divergence(p: Any, q: Any) -> Array:
    """Return KL(p ‖ q) `[N]` in nats, for two of `Distribution` that have the same masks."""
    terms = []
    if hasattr(p, "logits"):
        log_p, log_q = (
            jnp.where(p.logits > -jnp.inf, jax.nn.log_softmax(x.logits), 0) for x in (p, q)
        )
        terms.append(jax.nn.softmax(p.logits) * (log_p - log_q))
    if hasattr(p, "mean"):
        squares = (jnp.exp(2 * p.log_std) + (p.mean - q.mean) ** 2) * jnp.exp(-2 * q.log_std)
        terms.append(q.log_std - p.log_std + (squares - 1) / 2)
    return jnp.hstack([each.reshape(len(each), -1) for each in terms]).sum(axis=-1)


def soft_bound(x: Array, low: float, high: float, at_zero: float) -> Array:
    """Squash `x` smoothly into (`low`, `high`), with the value `at_zero` and slope 1 at 0.

    The slope decays polynomially. A clip has a slope of exactly 0 beyond a bound, and tanh's soon
    rounds to 0, so a parameter that strayed there could never come back.
    """
    middle, radius = (high + low) / 2, (high - low) / 2
    start = (at_zero - middle) / radius
    room = 1 - start**2
    return middle + radius * _squash(start / math.sqrt(room) + x / (radius * room**1.5))


@jax.custom_jvp
def _squash(u: Array) -> Array:
    return u * jax.lax.rsqrt(1 + u**2)


# The product rule would give this as a difference, which cancels to 0 for a large u.
_squash.defjvps(lambda tangent, _, u: tangent * jax.lax.rsqrt(1 + u**2) ** 3)


def epsilon_greedy(
    key: Array, q: Array, epsilon: Array | float, legal: Array | None = None
) -> Array:
    """Choose a uniformly random action with probability ε, and else the argmax of `q [..., A]`.

    `epsilon` is a scalar or `[...]`. With booleans `legal [..., A]`, only legal actions are chosen.
    Returns int32 `[...]`.

    Examples:
        >>> q, legal = np.array([[1.0, 2.0, 3.0]]), np.array([[True, True, False]])
        >>> purerl.distributions.epsilon_greedy(jax.random.key(0), q, 0.0, legal).tolist()
        [1]
    """
    _check(q, epsilon)
    explore, pick = jax.random.uniform(key, (2, *q.shape[:-1]))
    random = (pick * (q.shape[-1] if legal is None else legal.sum(axis=-1))).astype(jnp.int32)
    if legal is not None:
        random = jnp.argmax(legal.cumsum(axis=-1) > random[..., None], axis=-1).astype(jnp.int32)
        q = jnp.where(legal, q, -jnp.inf)
    return jnp.where(explore < epsilon, random, jnp.argmax(q, axis=-1).astype(jnp.int32))


def epsilon_greedy_probabilities(q: Array, epsilon: Array | float) -> Array:
    """Return the probability `[..., A]` with which `epsilon_greedy` takes each action.

    Examples:
        >>> purerl.distributions.epsilon_greedy_probabilities(np.array([1.0, 2.0]), 0.5).tolist()
        [0.25, 0.75]
    """
    _check(q, epsilon)
    epsilon = jnp.asarray(epsilon)[..., None]
    actions = q.shape[-1]
    return (1 - epsilon) * jax.nn.one_hot(jnp.argmax(q, axis=-1), actions) + epsilon / actions


def _check(q: Array, epsilon: Array | float) -> None:
    chex.assert_axis_dimension_gt(q, -1, 0)
    if jnp.ndim(epsilon):
        chex.assert_shape(epsilon, q.shape[:-1])
