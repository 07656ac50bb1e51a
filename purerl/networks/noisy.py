"""Noisy layers (Fortunato et al., 2018), and the network of return distributions built on them."""

import itertools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from purerl.kernels.matmul import matmul
from purerl.networks.dense import dense
from purerl.networks.heads import dueling_sum
from purerl.networks.initializers import FAN_IN_UNIFORM
from purerl.networks.nnx import Container
from purerl.networks.torsos import MLP
from purerl.types import Array


class NoisyDense(nn.Module):
    """A dense layer `[B, I] → [B, F]` whose weights have factorised noise of a learnt size.

    That size starts at `sigma / √I`. `noise` is standard normal: `[1, I + F]` for one draw of the
    weights, `[B, I + F]` for a draw for each row, or None for their means. With a
    `dtype`, the products are computed in it.
    """

    features: int
    sigma: float = 0.5
    dtype: Any = None
    kernel_init: nn.initializers.Initializer = FAN_IN_UNIFORM

    @nn.compact
    def __call__(self, x: Array, noise: Array | None = None) -> Array:
        inputs = x.shape[-1]
        start = nn.initializers.constant(self.sigma / math.sqrt(inputs))
        kernel = self.param("kernel_sigma", start, (inputs, self.features))
        bias = self.param("bias_sigma", start, (self.features,))
        y = dense(self.features, self.kernel_init, dtype=self.dtype, name="mean")(x)
        if noise is None:
            return y
        before, after = jnp.split(jnp.sign(noise) * jnp.sqrt(jnp.abs(noise)), [inputs], axis=-1)
        return y + (matmul((x * before).astype(y.dtype), kernel.astype(y.dtype)) + bias) * after


class DistributionalQNetwork(Container):
    """Observations `[B, ...]` → logits `[B, actions, atoms]` of each action's return.

    After the torso come noisy layers like those of `stream`; with `dueling`, once for the state's
    value and once for the advantages (Hessel et al., 2018). With a `key`, the noise is drawn
    `draws` times, which is 1 or B.
    """

    torso: nn.Module
    stream: MLP
    actions: int
    atoms: int
    dueling: bool = True
    sigma: float = 0.5

    @nn.compact
    def __call__(self, obs: Array, key: Array | None = None, draws: int = 1) -> Array:
        ends = (self.actions * self.atoms, self.atoms)[: 1 + self.dueling]
        outputs = streams(self.stream, self.torso(obs), ends, self.sigma, key, draws)
        outputs = [x.reshape(len(obs), -1, self.atoms) for x in outputs]
        return dueling_sum(*outputs) if self.dueling else outputs[0]


def streams(
    like: MLP, x: Array, ends: tuple[int, ...], sigma: float | None, key: Array | None, draws: int
) -> list[Array]:
    """Layers of the calling module: `x [B, ..., F]` → an array `[B, ..., end]` for each of `ends`.

    Each has hidden layers `like` these of its own. They are noisy unless `sigma` is None.
    """
    each = [(x.shape[-1], *like.widths, end) for end in ends]
    sizes = [sum(pair) for widths in each for pair in itertools.pairwise(widths)]
    noises = itertools.repeat(None)
    if key is not None and sigma is not None:
        # One draw for all layers compiles and runs far faster than one each.
        noise = jax.random.normal(key, (draws, *[1] * (x.ndim - 2), sum(sizes)))
        noises = iter(jnp.split(noise, np.cumsum(sizes[:-1]), axis=-1))  # type: ignore

    def layer(x: Array, width: int, name: str | None = None, **fields: Any) -> Array:
        if sigma is None:
            return dense(width, name=name, **fields)(x)
        return NoisyDense(width, sigma, **fields)(x, next(noises))

    outputs = []
    for end, name in zip(ends, ("actions", "value"), strict=False):
        hidden = x
        for width in like.widths:
            hidden = layer(hidden, width, dtype=like.dtype, kernel_init=like.kernel_init)
            hidden = like.activate(hidden)
        outputs.append(layer(hidden, end, name=name))
    return outputs
