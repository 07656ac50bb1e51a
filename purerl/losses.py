"""Temporal-difference errors and losses.

Shapes must match exactly: `[B, 1]` in place of `[B]` is an error, never a broadcast. No gradient
flows into a target or a weight. `valid` masks rows out, and means divide by the valid count.
"""

import chex
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from purerl.control import masked_mean
from purerl.types import Array

__all__ = ["double_q_learning_error", "huber_loss", "q_learning_error", "squared_loss"]


def q_learning_error(
    q: Array, action: Array, reward: Array, discount: Array, next_q: Array
) -> Array:
    """`reward + discount * max(next_q) − q[action]`, shaped `[...]` (Watkins, 1989).

    Args:
        q: `[..., A]`, the values of the observation acted on.
        action: `[...]`, integers.
        reward: `[...]`, one reward or a discounted sum of n.
        discount: `[...]`, including γ (or γⁿ); 0 at a termination.
        next_q: `[..., A]`, the target network's values of the next observation.
    """
    return double_q_learning_error(q, action, reward, discount, next_q, next_q)


def double_q_learning_error(
    q: Array, action: Array, reward: Array, discount: Array, next_q: Array, next_q_online: Array
) -> Array:
    """As `q_learning_error`, but `next_q_online` picks the next action (van Hasselt, 2016)."""
    chex.assert_equal_shape([q, next_q, next_q_online])
    chex.assert_shape([action, reward, discount], q.shape[:-1])
    chex.assert_type(action, int)
    target = reward + discount * _pick(next_q, jnp.argmax(next_q_online, axis=-1))
    return stop_gradient(target) - _pick(q, action)


def squared_loss(error: Array, weight: Array | None = None, valid: Array | None = None) -> Array:
    """The scalar mean of `weight * error² / 2`. All arrays have one shape."""
    return _weighted_mean(0.5 * jnp.square(error), weight, valid)


def huber_loss(
    error: Array,
    weight: Array | None = None,
    valid: Array | None = None,
    delta: Array | float = 1.0,
) -> Array:
    """As `squared_loss` within ±`delta`, and linear beyond.

    Its gradient is the error clipped to ±`delta`, which is Nature DQN's error clipping.
    """
    chex.assert_rank(delta, 0)
    return _weighted_mean(optax.huber_loss(error, delta=delta), weight, valid)


def _weighted_mean(losses: Array, weight: Array | None, valid: Array | None) -> Array:
    chex.assert_shape([array for array in (weight, valid) if array is not None], losses.shape)
    return masked_mean(losses if weight is None else stop_gradient(weight) * losses, valid)


def _pick(values: Array, index: Array) -> Array:
    # A masked sum, not a gather: its gradient needs no scatter.
    return jnp.sum(jnp.where(index[..., None] == jnp.arange(values.shape[-1]), values, 0), axis=-1)
