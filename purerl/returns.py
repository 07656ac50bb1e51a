"""Multi-step targets and advantages.

Every array is `[T, ...]`, and row t describes transition t:

- `rewards[t]` follows the action of row t.
- `discounts[t]` includes γ. It is 0 at a termination, and stays γ at a time limit.
- `next_values[t]` is the value of the observation that transition t leads to; where an episode
  ends, of its final observation.
- `last[t]` marks a transition that ends its episode, for whatever reason.

Sums stop at `last` and at the array's end, and bootstrap from that row's `next_values`.
"""

from typing import Any

import chex
import jax
import jax.numpy as jnp

from purerl.types import Array

__all__ = ["gae", "lambda_returns", "n_step_returns"]

_MAX_UNROLL = 10  # unrolling lets XLA fuse a short window, but a long one compiles slowly


def n_step_returns(
    rewards: Array, discounts: Array, next_values: Array, last: Array, n: int
) -> Array:
    """Return the n-step return of every row, `[T, ...]` (Sutton and Barto, 2018, section 7.1).

    A sum stops early at an episode's `last` row or the array's end, and bootstraps from
    `next_values` where it stops. `discounts` include γ, and `n` is static.

    Examples:
        >>> ones, last = np.ones(3), np.zeros(3, bool)
        >>> purerl.returns.n_step_returns(ones, 0.5 * ones, 4 * ones, last, n=2).tolist()
        [2.5, 2.5, 3.0]
    """
    rewards, discounts, next_values, stop = _prepare(last, rewards, discounts, next_values)
    chex.assert_scalar_positive(n)
    stop = stop.at[-1].set(True)

    def lengthen(_: int, returns: Array) -> Array:
        return rewards + discounts * jnp.where(stop, next_values, jnp.roll(returns, -1, axis=0))

    one_step = rewards + discounts * next_values
    return jax.lax.fori_loop(1, min(n, len(rewards)), lengthen, one_step)


def n_step_window(rewards: Array, discounts: Array, last: Array) -> tuple[Array, Array, Array]:
    """Sum the discounted rewards of a window `[n, ...]`, from row 0 to the first episode end.

    Returns:
        The discounted sum of rewards, the discount of the bootstrap value, and the number of
        transitions used; each `[...]`.
    """
    rewards, discounts, stop = _prepare(last, rewards, discounts)

    def lengthen(so_far: tuple[Array, ...], row: tuple[Array, ...]) -> tuple[Any, None]:
        (reward, discount, length, going), (next_reward, next_discount, ends) = so_far, row
        reward = jnp.where(going, reward + discount * next_reward, reward)
        discount = jnp.where(going, discount * next_discount, discount)
        return (reward, discount, length + going, going & ~ends), None

    first = rewards[0], discounts[0], jnp.ones(rewards[0].shape, jnp.int32), ~stop[0]
    rest = rewards[1:], discounts[1:], stop[1:]
    unroll = True if len(rewards) <= _MAX_UNROLL else 1
    return jax.lax.scan(lengthen, first, rest, unroll=unroll)[0][:3]


def gae(
    rewards: Array,
    discounts: Array,
    values: Array,
    next_values: Array,
    last: Array,
    lam: Array | float,
) -> Array:
    """Return generalised advantage estimates `[T, ...]` (Schulman et al., 2016, equation 16).

    `values[t]` is the value of the observation that row t acts on, and `lam` is the scalar λ.
    Adding `values` to the result gives the λ-returns. `discounts` include γ, and sums stop at an
    episode's `last` row.

    Examples:
        >>> ones, zeros, last = np.ones(3), np.zeros(3), np.array([False, True, False])
        >>> purerl.returns.gae(ones, 0.5 * ones, zeros, zeros, last, lam=1.0).tolist()
        [1.5, 1.0, 1.0]
    """
    rewards, discounts, values, next_values, stop = _prepare(
        last, rewards, discounts, values, next_values
    )
    chex.assert_rank(lam, 0)
    errors = rewards + discounts * next_values - values

    def accumulate(later: Array, row: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        error, discount, ends = row
        advantage = error + jnp.where(ends, 0, discount * lam * later)
        return advantage, advantage

    start = jnp.zeros_like(errors[0])
    return jax.lax.scan(accumulate, start, (errors, discounts, stop), reverse=True)[1]


def lambda_returns(
    rewards: Array, discounts: Array, next_values: Array, last: Array, lam: Array | float
) -> Array:
    """Return the λ-return of every row, `[T, ...]` (Sutton and Barto, 2018, equation 12.18).

    With the greatest action values as `next_values`, it is the target of Peng's Q(λ). `discounts`
    include γ, and a return bootstraps in full at an episode's `last` row.

    Examples:
        >>> ones, last = np.ones(2), np.zeros(2, bool)
        >>> purerl.returns.lambda_returns(ones, ones, 4 * ones, last, lam=0.5).tolist()
        [5.5, 5.0]
    """
    values = jnp.roll(jnp.asarray(next_values), 1, axis=0)  # an episode's first one cancels out
    return gae(rewards, discounts, values, next_values, last, lam) + values


def _prepare(last: Array, *numbers: Array) -> tuple[Array, ...]:
    """Check that all shapes match. Return `numbers` as one float dtype, then `last` as booleans."""
    arrays = [jnp.asarray(array) for array in numbers]
    stop = jnp.asarray(last, bool)
    chex.assert_equal_shape([*arrays, stop])
    chex.assert_axis_dimension_gt(stop, 0, 0)
    dtype = jnp.result_type(*arrays, float)
    return *(array.astype(dtype) for array in arrays), stop
