"""Count-based exploration by hashing (Tang et al., 2017)."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from purerl.normalizers import Moments
from purerl.types import Array

_PLANES, _SLOTS, _RECENT_ROWS = 48, 2**16, 5_000


class VisitCounts(NamedTuple):
    """How often observations like each other have been seen.

    Two observations are alike if, once standardised, they lie on the same side of each of 48 fixed
    random hyperplanes. Standardising makes a component count for more if it seldom changes.

    Attributes:
        moments: The running moments `[D]` of the flattened observations.
        counts: The visits `[65536]` to each hash of those sides.
        usual: The mean novelty of about the last 5,000 rows.
    """

    moments: Moments
    counts: Array
    usual: Array

    @classmethod
    def create(cls, obs_shape: tuple[int, ...]) -> Self:
        """Return the counts before any visit, for observations of this shape."""
        counts = jnp.zeros(_SLOTS, jnp.float32)
        return cls(Moments.create((math.prod(obs_shape),)), counts, jnp.float32(0))

    def visit(self, obs: Array, valid: Array, axis: str | None = None) -> tuple[Self, Array]:
        """Count the `valid [N]` rows of `obs [N, ...]`, on all devices of `axis`.

        Returns the new counts, and each row's novelty `[N]`, 1 / √visits, less the `usual` one.
        A novelty that is always positive would pay an agent not to end its episode at a goal.
        """
        rows = obs.reshape(len(obs), -1).astype(jnp.float32)
        moments = self.moments.update(rows, valid, axis)
        slots = _hash(moments.normalize(rows))
        seen = (slots, valid) if axis is None else jax.lax.all_gather((slots, valid), axis)
        counts = self.counts.at[seen[0]].add(seen[1].astype(jnp.float32))
        novelty = jax.lax.rsqrt(jnp.maximum(counts[slots], 1))
        new = Moments.of(novelty, valid, axis)
        share = jnp.minimum(new.rows / jnp.clip(moments.rows, 1, _RECENT_ROWS), 1)
        usual = self.usual + share * (new.mean - self.usual)
        return type(self)(moments, counts, usual), jnp.where(valid, novelty - usual, 0)


def _hash(rows: Array) -> Array:
    """Return the slot `[N]` of each of the standardised `rows [N, D]`."""
    with jax.ensure_compile_time_eval():
        key, size = jax.random.key(0, impl="threefry2x32"), rows.shape[1]
        # Offsets keep the planes from all meeting at the mean, which would ignore the distance.
        normals, offsets = jnp.split(jax.random.normal(key, (size + 1, _PLANES)), [size])
        codes = jax.random.randint(jax.random.fold_in(key, 1), (_PLANES,), 1, _SLOTS)
    sides = rows @ normals > 2 * offsets
    return jnp.sum(sides * codes, axis=-1) % _SLOTS
