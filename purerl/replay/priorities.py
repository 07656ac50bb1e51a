"""Proportional prioritised sampling (Schaul et al., 2016, Algorithm 1) with a 16-ary sum tree.

Each node is recomputed from its children and never adjusted by a difference, so rounding cannot
build up, and a row of priority 0 is never drawn.
"""

from typing import Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from purerl.jax_utils import pick
from purerl.types import Array

FANOUT = 16
ALPHA_TOLERANCE = 0.01


class Priorities(struct.PyTreeNode):
    """A sum tree of priorities for a fixed number of rows. Sampling and updates cost O(log rows).

    Attributes:
        raw: `[rows]`, the priorities before any exponent. 0 marks a row not to be drawn.
        sums: The tree's levels, each `[nodes, FANOUT]`, from `raw ** alpha` up to the root.
        alpha: The exponent with which `sums` was built, and so the one that sampling uses.
        largest: The largest priority so far, and at least 1.

    Examples:
        >>> priorities = purerl.replay.Priorities.create(np.array([0.0, 5.0, 0.0]))
        >>> [array.tolist() for array in priorities.sample(jax.random.key(0), size=2)]
        [[1, 1], [1.0, 1.0]]
    """

    raw: Array
    sums: tuple[Array, ...]
    alpha: Array
    largest: Array

    @classmethod
    def create(cls, priorities: Array, alpha: Array | float = 1.0) -> Self:
        """Build the tree from raw `priorities [rows]`, which are zeros for an empty buffer."""
        raw = jnp.asarray(priorities, jnp.float32)
        chex.assert_rank([raw, alpha], [1, 0])
        alpha = jnp.asarray(alpha, jnp.float32)
        return cls(raw, _build(raw, alpha), alpha, jnp.maximum(raw.max(), 1.0))

    def update(self, index: Array, priority: Array) -> Self:
        """Give rows `index [N]` the raw `priority [N]`. An index past the last row is ignored.

        It also updates the sums and `largest`.
        """
        chex.assert_rank(index, 1)
        chex.assert_equal_shape([index, priority])
        inside = index < len(self.raw)
        raw = self.raw.at[index].set(priority.astype(jnp.float32), mode="drop")
        node = jnp.where(inside, index, 0)
        # Read back, so that every level agrees on which of two writes to one row won.
        mass = _mass(raw[node], self.alpha)
        sums = []
        for level in self.sums:
            node, child = jnp.divmod(node, FANOUT)
            sums.append(level.at[node, child].set(mass))
            mass = sums[-1][node].sum(axis=-1)
        largest = jnp.maximum(self.largest, jnp.max(jnp.where(inside, priority, 0)))
        return self.replace(raw=raw, sums=tuple(sums), largest=largest.astype(jnp.float32))

    def with_alpha(self, alpha: Array | float) -> Self:
        """Return the tree rebuilt for the exponent `alpha`, unless that has moved under 0.01."""
        alpha = jnp.asarray(alpha, jnp.float32)
        moved = jnp.abs(alpha - self.alpha) >= ALPHA_TOLERANCE - 1e-6
        sums = jax.lax.cond(moved, lambda _: _build(self.raw, alpha), lambda sums: sums, self.sums)
        return self.replace(sums=sums, alpha=jnp.where(moved, alpha, self.alpha))

    def evenness(self) -> Array:
        """Return the scalar effective sample size (Kish, 1965) over the number of drawable rows.

        It is 1 if all priorities are equal, and near 0 if a few rows dominate sampling.
        """
        mass = self.sums[0] / jnp.maximum(self.sums[-1].sum(), 1e-30)
        return 1 / jnp.maximum(jnp.sum(mass**2) * jnp.sum(mass > 0), 1)

    def sample(self, key: Array, size: int) -> tuple[Array, Array]:
        """Draw `size` rows independently, in proportion to `raw ** alpha`.

        Returns:
            The rows `[size]` and the probability of each, which is 0 if no row can be drawn.
        """
        # A fresh draw for each level: one float32 cannot tell 17 million rows apart.
        draws = jax.random.uniform(key, (len(self.sums), size, 1))
        children = np.arange(FANOUT, dtype=np.int32)
        earlier = (children[:, None] < children).astype(np.float32)
        node = jnp.zeros(size, jnp.int32)
        for level, draw in zip(reversed(self.sums), draws, strict=True):
            masses = level[node]
            starts = jnp.matmul(masses, earlier, precision="highest")  # faster than cumsum
            reached = (starts <= draw * (starts[:, -1:] + masses[:, -1:])) & (masses > 0)
            child = jnp.max(jnp.where(reached, children, 0), axis=-1)
            node = node * FANOUT + child
        # Reuse `masses`: reading the leaves again would make XLA copy the tree on an update.
        everything = self.sums[-1].sum()
        return node, pick(masses, child) / jnp.where(everything > 0, everything, 1)


def importance_weights(probability: Array, beta: Array | float) -> Array:
    """Return the weights `probability ** −beta`, `[N]`, scaled so that the largest is 1.

    A row of probability 0 gets weight 0 and has no effect on the others.

    Examples:
        >>> purerl.replay.importance_weights(np.array([0.25, 0.5, 0.0]), beta=1.0).tolist()
        [1.0, 0.5, 0.0]
    """
    chex.assert_rank([probability, beta], [1, 0])
    drawn = probability > 0
    safe = jnp.where(drawn, probability, jnp.finfo(jnp.float32).max)
    return jnp.where(drawn, jnp.exp(beta * (jnp.log(safe.min()) - jnp.log(safe))), 0)


def _mass(raw: Array, alpha: Array) -> Array:
    return jnp.where(raw > 0, jnp.where(raw > 0, raw, 1) ** alpha, 0)  # 0 ** 0 would be 1


def _build(raw: Array, alpha: Array) -> tuple[Array, ...]:
    mass, sums = _mass(raw, alpha), []
    while True:
        sums.append(jnp.pad(mass, (0, -len(mass) % FANOUT)).reshape(-1, FANOUT))
        mass = sums[-1].sum(axis=-1)
        if len(mass) == 1:
            return tuple(sums)
