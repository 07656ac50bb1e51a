"""Distributions over actions, as pytrees.

Each has `sample(key)` and `mode()`, and all but the squashed Gaussian have `log_prob(action)` and
`entropy()`. Those give one number for each row, in nats, summed over an action's components.
"""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from purerl.jax_utils import pick
from purerl.types import Array

__all__ = [
    "Categorical",
    "Gaussian",
    "MultiCategorical",
    "TanhGaussian",
    "epsilon_greedy",
    "epsilon_greedy_probabilities",
]

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Categorical(NamedTuple):
    """One choice for each row. `logits` is `[..., A]`, with −∞ for a choice that is ruled out,
    and actions are `[...]`.
    """

    logits: Array

    def sample(self, key: Array) -> Array:
        """A random choice `[...]`."""
        return jax.random.categorical(key, self.logits)

    def mode(self) -> Array:
        """The likeliest choice `[...]`."""
        return jnp.argmax(self.logits, axis=-1)

    def log_prob(self, action: Array) -> Array:
        """The log-probability `[...]` of choices `[...]`."""
        return pick(jax.nn.log_softmax(self.logits), action)

    def entropy(self) -> Array:
        """In nats, `[...]`."""
        log_p = jax.nn.log_softmax(self.logits)
        return -jnp.sum(jnp.exp(log_p) * jnp.where(log_p > -jnp.inf, log_p, 0), axis=-1)


class MultiCategorical(NamedTuple):
    """K independent choices for each row. `logits` is `[..., K, A]`, padded with −∞ where a
    choice has fewer than A values, and actions are `[..., K]`.
    """

    logits: Array

    def sample(self, key: Array) -> Array:
        """Random choices `[..., D]`."""
        return Categorical(self.logits).sample(key)

    def mode(self) -> Array:
        """The likeliest choices `[..., D]`."""
        return Categorical(self.logits).mode()

    def log_prob(self, action: Array) -> Array:
        """The joint log-probability `[...]` of choices `[..., D]`."""
        return Categorical(self.logits).log_prob(action).sum(axis=-1)

    def entropy(self) -> Array:
        """In nats, summed over the choices, `[...]`."""
        return Categorical(self.logits).entropy().sum(axis=-1)


class Gaussian(NamedTuple):
    """A diagonal Gaussian. `mean`, `log_std` and actions are all `[..., D]`.

    Samples are not clipped, and `log_prob` has to be given them as they were drawn.
    """

    mean: Array
    log_std: Array

    def sample(self, key: Array) -> Array:
        """A random action `[..., D]`."""
        chex.assert_equal_shape([self.mean, self.log_std])
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def mode(self) -> Array:
        """The mean `[..., D]`."""
        return self.mean

    def log_prob(self, action: Array) -> Array:
        """The log-density `[...]` of actions `[..., D]`, summed over components."""
        chex.assert_equal_shape([self.mean, self.log_std, action])
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return -jnp.sum(0.5 * z**2 + self.log_std + _HALF_LOG_2PI, axis=-1)

    def entropy(self) -> Array:
        """In nats, summed over components, `[...]`."""
        return jnp.sum(self.log_std + 0.5 + _HALF_LOG_2PI, axis=-1)


class TanhGaussian(NamedTuple):
    """The tanh of a diagonal Gaussian (Haarnoja et al., 2018). Arrays are all `[..., D]`.

    A sample comes with its log-probability, since an action that has rounded to ±1 has lost it.
    """

    mean: Array
    log_std: Array

    def sample(self, key: Array) -> Array:
        """A random action `[..., D]` between −1 and 1."""
        return self.sample_with_log_prob(key)[0]

    def mode(self) -> Array:
        """The median `[..., D]`, which stands for the policy without its noise."""
        return jnp.tanh(self.mean)

    def sample_with_log_prob(self, key: Array) -> tuple[Array, Array]:
        """Actions, and their log-probabilities `[...]`. Gradients flow through both."""
        gaussian = Gaussian(*self)
        u = gaussian.sample(key)
        log_slope = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))  # of tanh, and never −∞
        return jnp.tanh(u), gaussian.log_prob(u) - log_slope.sum(axis=-1)


Distribution = Categorical | MultiCategorical | Gaussian


def soft_bound(x: Array, low: float, high: float, at_zero: float) -> Array:
    """A smooth, rising map of `x` into (`low`, `high`), with value `at_zero` and slope 1 at 0.

    Its slope falls off as a power. A clip's would be exactly 0 beyond a bound, and tanh's soon
    rounds to that, so a parameter that had strayed there could never come back.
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
    """For each row of `q [..., A]`, a uniform action with probability ε, else the first best.

    `epsilon` is a scalar or `[...]`. With booleans `legal [..., A]`, either choice is among those.
    Returns int32 `[...]`.
    """
    _check(q, epsilon)
    explore, pick = jax.random.uniform(key, (2, *q.shape[:-1]))
    random = (pick * (q.shape[-1] if legal is None else legal.sum(axis=-1))).astype(jnp.int32)
    if legal is not None:
        random = jnp.argmax(legal.cumsum(axis=-1) > random[..., None], axis=-1).astype(jnp.int32)
        q = jnp.where(legal, q, -jnp.inf)
    return jnp.where(explore < epsilon, random, jnp.argmax(q, axis=-1).astype(jnp.int32))


def epsilon_greedy_probabilities(q: Array, epsilon: Array | float) -> Array:
    """The probability `[..., A]` with which `epsilon_greedy` takes each action."""
    _check(q, epsilon)
    epsilon = jnp.asarray(epsilon)[..., None]
    actions = q.shape[-1]
    return (1 - epsilon) * jax.nn.one_hot(jnp.argmax(q, axis=-1), actions) + epsilon / actions


def _check(q: Array, epsilon: Array | float) -> None:
    chex.assert_axis_dimension_gt(q, -1, 0)
    if jnp.ndim(epsilon):
        chex.assert_shape(epsilon, q.shape[:-1])
