"""Batch renormalisation (Ioffe, 2017), as CrossQ's networks have it."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from purerl.networks.dense import dense
from purerl.networks.torsos import MLP
from purerl.types import Array

_MOMENTUM, _EPSILON = 0.99, 1e-3
_MOST_SCALE, _MOST_SHIFT = 3.0, 5.0


class BatchRenorm(nn.Module):
    """`[B, F]`, standardised and then scaled and shifted.

    Evaluation uses running moments. Training uses the batch's, and after `warmup` updates corrects
    its result toward evaluation's by bounded amounts, through which no gradient flows.
    """

    has_modes: ClassVar[bool] = True
    warmup: int = 100_000

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        updates = self.variable("batch_stats", "updates", jnp.zeros, (), jnp.int32)
        running_std = jnp.sqrt(var.value + _EPSILON)
        if not train:
            return (x - mean.value) * (scale / running_std) + bias

        centered = x - (batch_mean := x.mean(axis=0))
        std = jnp.sqrt((batch_var := jnp.mean(centered**2, axis=0)) + _EPSILON)
        ratio = jnp.clip(std / running_std, 1 / _MOST_SCALE, _MOST_SCALE)
        shift = jnp.clip((batch_mean - mean.value) / running_std, -_MOST_SHIFT, _MOST_SHIFT)
        warm = updates.value >= self.warmup
        ratio, shift = jax.lax.stop_gradient((jnp.where(warm, ratio, 1), jnp.where(warm, shift, 0)))
        mean.value += (1 - _MOMENTUM) * (batch_mean - mean.value)
        var.value += (1 - _MOMENTUM) * (batch_var - var.value)
        updates.value += 1
        return centered * (scale * ratio / std) + (scale * shift + bias)


class RenormMLP(MLP):
    """An `MLP` with a `BatchRenorm` on its input and after each activation."""

    has_modes: ClassVar[bool] = True
    warmup: int = 100_000

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        x = BatchRenorm(self.warmup)(self.flatten(obs))
        for width in self.widths:
            x = self.activate(dense(width, self.kernel_init, dtype=self.dtype)(x))
            x = BatchRenorm(self.warmup)(x.astype(jnp.float32))
        return x
