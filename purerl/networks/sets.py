"""Attention over a set of things, which ignores their order and any padding."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from purerl.networks.layers import FAN_IN_UNIFORM, dense
from purerl.types import Array


class SetAttention(nn.Module):
    """Pools a padded set `[B, N, 1 + F]` to features `[B, 2 * width + 1]`, whatever N is.

    An MLP embeds each thing together with the `context [B, C]`. Learnt queries attend to those
    embeddings (Lee et al., 2019), and then queries made from that first result do. So the cost is
    linear in N, and a thing can still be chosen by how it relates to others. The last feature is
    the logarithm of the count, which a weighted mean would lose.
    """

    width: int = 32
    heads: int = 4
    kernel_init: nn.initializers.Initializer = FAN_IN_UNIFORM
    dtype: Any = None

    @nn.compact
    def __call__(self, rows: Array, context: Array | None = None) -> Array:
        def layer(x: Array, width: int = self.width) -> Array:
            return dense(width, self.kernel_init, dtype=self.dtype)(x).astype(jnp.float32)

        present = rows[..., :1] > 0.5
        hidden = layer(jnp.where(present, rows[..., 1:], 0))
        hidden = nn.relu(hidden if context is None else hidden + layer(context)[:, None])
        things = nn.relu(layer(hidden))
        by_head = things.reshape(*things.shape[:2], self.heads, -1)

        def attend(scores: Array) -> Array:
            weights = jax.nn.softmax(jnp.where(present, scores, -1e9), axis=1) * present
            return (weights[..., None] * by_head).sum(axis=1).reshape(len(rows), -1)

        first = attend(layer(things, self.heads))
        query = layer(first).reshape(len(rows), 1, self.heads, -1)
        second = attend((query * by_head).sum(axis=-1) / math.sqrt(query.shape[-1]))
        count = jnp.log(1 + present.sum(axis=1, dtype=jnp.float32))
        return jnp.concatenate([first, second, count / 3], axis=-1)
