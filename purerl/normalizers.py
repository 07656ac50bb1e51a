"""Running means and variances, and the normalisation of a batch."""

from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp

from purerl.jax_utils import total
from purerl.types import Array, where_rows

__all__ = ["Moments", "standardize"]

OBS_MOMENTS = "obs_moments"  # the key of the observations' `Moments` in a network's variables
LIMIT = 10.0  # standard deviations; a rare outlier must not swamp a network


class Moments(NamedTuple):
    """The mean and variance, each `[...]`, of the `rows` seen so far."""

    mean: Array
    var: Array
    rows: Array

    @classmethod
    def create(cls, shape: tuple[int, ...] = ()) -> Self:
        """Moments that change nothing until they have seen a row."""
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(zeros, zeros + 1, jnp.zeros((), jnp.float32))

    @classmethod
    def of(cls, rows: Array, valid: Array | None = None, axis: str | None = None) -> Self:
        """The moments of `rows [N, ...]` where `valid [N]`, over all the devices of `axis`."""
        valid = jnp.ones(len(rows), bool) if valid is None else valid
        chex.assert_shape(valid, rows.shape[:1])
        count = total(jnp.sum(valid, dtype=jnp.float32), axis)

        def mean(values: Array) -> Array:
            return total(
                where_rows(valid, values, jnp.zeros_like(values)).sum(0), axis
            ) / jnp.maximum(count, 1)

        center = mean(rows.astype(jnp.float32))
        return cls(center, mean(jnp.square(rows - center)), count)

    def update(self, rows: Array, valid: Array | None = None, axis: str | None = None) -> Self:
        """Take in more rows `[N, ...]` (Chan, Golub and LeVeque, 1979)."""
        chex.assert_shape(rows, (None, *self.mean.shape))
        new = self.of(rows, valid, axis)
        count, shift = self.rows + new.rows, new.mean - self.mean
        share = new.rows / jnp.maximum(count, 1)
        var = (1 - share) * self.var + share * new.var + share * (1 - share) * shift**2
        return type(self)(self.mean + share * shift, var, count)

    @property
    def std(self) -> Array:
        """The standard deviation, in the shape of a row, kept above 0."""
        return jnp.sqrt(self.var + 1e-8)

    def normalize(self, x: Array) -> Array:
        """Rows `[N, ...]` less the mean, in standard deviations, clipped to ±10."""
        return jnp.clip((x - self.mean) / self.std, -LIMIT, LIMIT)


class RewardRange(NamedTuple):
    """The sizes of the rewards so far. Each array is `[2]`: for the negative and positive ones.

    Attributes:
        peak: The largest of a single reward.
        mean: Their mean for each step, over about the last 10,000 `rows`.
        peak_mean: The largest that this mean has been, since it was of 1,000 rows.
    """

    peak: Array
    mean: Array
    peak_mean: Array
    rows: Array

    @classmethod
    def create(cls) -> Self:
        """A range that has seen no reward."""
        zeros = jnp.zeros(2, jnp.float32)
        return cls(zeros, zeros, zeros, jnp.zeros((), jnp.float32))

    def update(
        self, reward: Array, valid: Array | None, axis: str | None, steps: Array | float = 1
    ) -> Self:
        """Take in rewards `[N]` where `valid [N]`. Each is the sum of so many `steps`."""
        sizes = jnp.maximum(reward[:, None] * jnp.array([-1, 1], jnp.float32), 0)
        new = Moments.of(sizes, valid, axis)
        peak = (sizes if valid is None else jnp.where(valid[:, None], sizes, 0)).max(axis=0)
        peak = peak if axis is None else jax.lax.pmax(peak, axis)
        rows = self.rows + new.rows
        share = jnp.minimum(new.rows / jnp.clip(rows, 1, 10_000), 1)
        mean = self.mean + share * (new.mean / steps - self.mean)
        peak_mean = jnp.where(self.rows < 1_000, mean, jnp.maximum(self.peak_mean, mean))
        return type(self)(jnp.maximum(self.peak, peak), mean, peak_mean, rows)

    def returns(self, gamma: Array | float) -> tuple[Array, Array]:
        """The least and the greatest discounted return to provide for, as scalars.

        Each is one peak and half as much again as the mean reward for ever, but no more than the
        peak for ever. The latter alone would be far too wide where large rewards are rare.
        """
        horizon = 1 / jnp.maximum(1 - gamma, 1e-3)
        low, high = jnp.minimum(self.peak * horizon, self.peak + 1.5 * self.peak_mean * horizon)
        return -low, jnp.where(low + high > 0, high, 1)


def normalize_observations(moments: Moments, obs: Array) -> Array:
    """Standardise observations `[B, ...]` by their running moments. This is `normalize_obs`.

    Until the moments have seen a row, the observations are only converted to floats.
    """
    return jnp.where(moments.rows > 0, moments.normalize(obs), as_floats(obs))


def as_floats(obs: Array) -> Array:
    """Scale uint8 observations to float32 in [0, 1], and leave any others as they are."""
    return obs.astype(jnp.float32) * (1 / 255) if obs.dtype == jnp.uint8 else obs


def standardize(x: Array, valid: Array | None = None, axis: str | None = None) -> Array:
    """`x [N]` at mean 0 and sample standard deviation 1 over its valid rows.

    A single row is left as it is, and equal rows become 0.
    """
    chex.assert_rank(x, 1)
    mean, var, count = Moments.of(x, valid, axis)
    std = jnp.sqrt(var * count / jnp.maximum(count - 1, 1) + 1e-30)
    # What rounding leaves of equal rows is no signal to blow up.
    spread = jnp.where(std > 1e-6 * jnp.abs(mean), (x - mean) / (std + 1e-8), 0)
    return jnp.where(count > 1, spread, x)
