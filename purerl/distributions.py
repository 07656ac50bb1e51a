"""Distributions over actions."""

import chex
import jax
import jax.numpy as jnp

from purerl.types import Array

__all__ = ["epsilon_greedy", "epsilon_greedy_probabilities"]


def epsilon_greedy(key: Array, q: Array, epsilon: Array | float) -> Array:
    """For each row of `q [..., A]`, a uniform action with probability ε, else the first best.

    `epsilon` is a scalar or `[...]`. Returns int32 `[...]`.
    """
    _check(q, epsilon)
    explore, pick = jax.random.uniform(key, (2, *q.shape[:-1]))
    random = (pick * q.shape[-1]).astype(jnp.int32)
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
