"""The implicit quantile network (Dabney et al., 2018)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from purerl.networks.dense import dense
from purerl.networks.nnx import Container
from purerl.networks.noisy import streams
from purerl.networks.torsos import MLP
from purerl.types import Array

_COSINES = 64


class QuantileNetwork(Container):
    """Observations `[B, ...]` and levels `[B, N]` or `[1, N]` in (0, 1) → those quantiles
    `[B, actions, N]` of each action's return.

    An embedding of each level multiplies the torso's features, and layers like those of `stream`
    follow. With a `sigma` they are noisy, and a `key` draws their noise `draws` times: 1 or B.
    """

    torso: nn.Module
    stream: MLP
    actions: int
    dueling: bool = False
    sigma: float | None = None

    @nn.compact
    def __call__(
        self, obs: Array, levels: Array, key: Array | None = None, draws: int = 1
    ) -> Array:
        features = self.torso(obs)
        cosines = jnp.cos(levels[..., None] * (np.pi * np.arange(_COSINES, dtype=np.float32)))
        embedding = nn.relu(dense(features.shape[-1], name="embedding")(cosines))
        ends = (self.actions, 1)[: 1 + self.dueling]
        q, *value = streams(
            self.stream, features[:, None] * embedding, ends, self.sigma, key, draws
        )
        if value:
            q = value[0] + q - q.mean(axis=-1, keepdims=True)
        return jax.lax.transpose(q, (0, 2, 1))
