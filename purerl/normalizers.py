"""Running means and variances, and the normalisation of a batch."""

from typing import NamedTuple, Self

import chex
import jax.numpy as jnp

from purerl.control import total
from purerl.types import Array, where_rows

__all__ = ["Moments", "standardize"]

OBS_MOMENTS = "obs_moments"  # their name among the parameters of an agent that keeps them there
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
