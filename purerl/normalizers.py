"""Running means and variances, and the normalisation of a batch."""

from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp

from purerl.jax_utils import total
from purerl.types import Array, where_rows

__all__ = ["Moments", "standardize"]

OBS_MOMENTS = "obs_moments"  # the key of the observations' `Moments` in a network's variables
LARGEST_RETURN = 10.0  # after scaling by `RewardRange.unit`
LIMIT = 10.0  # the clip, in standard deviations, so that an outlier cannot dominate a network


class Moments(NamedTuple):
    """A running mean and variance, each `[...]`, and the number of `rows` seen so far.

    Examples:
        >>> moments = purerl.normalizers.Moments.create().update(np.array([0.0, 4.0]))
        >>> float(moments.mean), float(moments.var), moments.normalize(np.array([6.0])).tolist()
        (2.0, 4.0, [2.0])
    """

    mean: Array
    var: Array
    rows: Array

    @classmethod
    def create(cls, shape: tuple[int, ...] = ()) -> Self:
        """Return initial moments of this shape: mean 0, variance 1 and no rows seen."""
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(zeros, zeros + 1, jnp.zeros((), jnp.float32))

    @classmethod
    def of(cls, rows: Array, valid: Array | None = None, axis: str | None = None) -> Self:
        """Return the mean, variance and count of the valid `rows [N, ...]` on `axis`'s devices."""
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
        """Return the running mean, variance and count with the valid `rows [N, ...]` added.

        The rows are pooled over the devices of `axis` (Chan, Golub and LeVeque, 1979).
        """
        chex.assert_shape(rows, (None, *self.mean.shape))
        return self.merge(self.of(rows, valid, axis))

    def merge(self, new: "Moments") -> Self:
        """Return the moments of these rows and of the `new` ones together."""
        count, shift = self.rows + new.rows, new.mean - self.mean
        share = new.rows / jnp.maximum(count, 1)
        var = (1 - share) * self.var + share * new.var + share * (1 - share) * shift**2
        return type(self)(self.mean + share * shift, var, count)

    @property
    def std(self) -> Array:
        """The standard deviation, in the shape of a row, kept above 0."""
        return jnp.sqrt(self.var + 1e-8)

    def normalize(self, x: Array) -> Array:
        """Return `(x − mean) / std` for rows `x [N, ...]`, clipped to ±10."""
        return jnp.clip((x - self.mean) / self.std, -LIMIT, LIMIT)


class RewardRange(NamedTuple):
    """Running statistics of reward magnitudes, from which Rainbow chooses its support.

    Each array but `rows` is `[2]`: one entry for negative rewards, and one for positive ones.

    Attributes:
        peak: The largest magnitude of a single reward.
        mean: The mean magnitude per step, over about the last 10,000 `rows`.
        peak_mean: The largest value of `mean` after the first 1,000 rows.
    """

    peak: Array
    mean: Array
    peak_mean: Array
    rows: Array

    @classmethod
    def create(cls) -> Self:
        """Return a record of reward magnitudes that has seen no reward: all zeros."""
        zeros = jnp.zeros(2, jnp.float32)
        return cls(zeros, zeros, zeros, jnp.zeros((), jnp.float32))

    def update(
        self, reward: Array, valid: Array | None, axis: str | None, steps: Array | float = 1
    ) -> Self:
        """Add `reward [N]` to the peak and mean magnitudes of negative and of positive rewards.

        Only `valid` rows count, over all devices of `axis`. Each reward is a sum over `steps`
        steps, and the moving mean is per step. The largest such mean is tracked too.
        """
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
        """Estimate the lowest and the highest discounted return, as scalars.

        With the horizon H = 1 / (1 − γ), each magnitude is `peak + 1.5 * peak_mean * H`, capped at
        `peak * H`. The cap alone would be far too wide where large rewards are rare.
        """
        horizon = 1 / jnp.maximum(1 - gamma, 1e-3)
        low, high = jnp.minimum(self.peak * horizon, self.peak + 1.5 * self.peak_mean * horizon)
        return -low, jnp.where(low + high > 0, high, 1)

    def unit(self, gamma: Array | float) -> Array:
        """Return the scalar divisor of rewards that keeps returns within ±`LARGEST_RETURN`."""
        low, high = self.returns(gamma)
        return jnp.maximum(-low, high) / LARGEST_RETURN


def normalize_observations(moments: Moments, obs: Array) -> Array:
    """Standardise observations `[B, ...]` by their running moments, and clip them to ±10.

    Until the moments have seen a row, the observations are only converted to floats.
    """
    return jnp.where(moments.rows > 0, moments.normalize(obs), as_floats(obs))


def as_floats(obs: Array) -> Array:
    """Scale uint8 observations to float32 in [0, 1], and leave any others as they are."""
    return obs.astype(jnp.float32) * (1 / 255) if obs.dtype == jnp.uint8 else obs


def standardize(x: Array, valid: Array | None = None, axis: str | None = None) -> Array:
    """Shift and scale `x [N]` to mean 0 and sample standard deviation 1 over its valid rows.

    A single row is left as it is, and equal rows become 0.

    Examples:
        >>> purerl.normalizers.standardize(np.array([10.0, 20.0, 30.0])).round(3).tolist()
        [-1.0, 0.0, 1.0]
    """
    chex.assert_rank(x, 1)
    mean, var, count = Moments.of(x, valid, axis)
    std = jnp.sqrt(var * count / jnp.maximum(count - 1, 1) + 1e-30)
    # Rows that differ only by rounding error become 0, so that the error is not amplified.
    spread = jnp.where(std > 1e-6 * jnp.abs(mean), (x - mean) / (std + 1e-8), 0)
    return jnp.where(count > 1, spread, x)
