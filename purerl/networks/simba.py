"""A torso in the manner of SimbaV2 (Lee et al., 2025): features and weights stay on a sphere."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

from purerl.errors import InputError
from purerl.kernels.matmul import matmul
from purerl.networks.torsos import MLP
from purerl.types import Array, PyTree

UNIT_KERNEL = "unit_kernel"
_SHIFT, _EXPANSION = 3.0, 4


class Simba(MLP):
    """An embedding, and then a residual block for each of `widths`, which are all equal.

    A block moves the features a learnt share of the way to its MLP's output, and back to unit
    length. The result has a root mean square of 1, which suits a linear head. It expects
    standardised observations.
    """

    widths: tuple[int, ...] = (128,)

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        x = self.flatten(obs)
        if not self.widths:
            return x
        if set(self.widths) != {width := self.widths[0]}:
            raise InputError(f"The torso simba needs equal widths, not {list(self.widths)}.")
        # The constant keeps the observation's length, which normalising would lose.
        x = unit(jnp.concatenate([x, jnp.full((len(x), 1), _SHIFT)], axis=-1))
        x = unit(_Scale(math.sqrt(2 / width))(_UnitDense(width, self.dtype)(x)))
        for _ in self.widths:
            hidden = _UnitDense(wide := _EXPANSION * width, self.dtype)(x)
            hidden = self.activation(_Scale(math.sqrt(2 / wide))(hidden))
            goal = unit(_UnitDense(width, self.dtype)(hidden))
            x = unit(x + _Scale(1 / (len(self.widths) + 1), 1 / math.sqrt(width))(goal - x))
        return math.sqrt(width) * x

    @nn.nowrap
    def dense(self, widths: tuple[int, ...]) -> MLP:
        """Blocks like this torso's own."""
        return self.like(Simba, widths)


class _UnitDense(nn.Module):
    features: int
    dtype: jnp.dtype | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[-1], self.features
        kernel = self.param(UNIT_KERNEL, lambda key: unit(jax.random.normal(key, shape), axis=0))
        dtype = self.dtype or jnp.float32
        return matmul(x.astype(dtype), kernel.astype(dtype)).astype(jnp.float32)


class _Scale(nn.Module):
    """A learnt factor for each feature. Its size as `stored` sets its pace under Adam."""

    start: float
    stored: float | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        stored = self.stored or self.start
        scale = self.param("scale", nn.initializers.constant(stored), x.shape[-1:])
        return x * (scale * (self.start / stored))


def unit(x: Array, axis: int = -1) -> Array:
    return x * jax.lax.rsqrt(jnp.sum(x**2, axis, keepdims=True) + 1e-16)


def project(params: PyTree) -> PyTree:
    """`params`, with the columns of each `Simba` kernel back at unit length, as after an update."""
    return jax.tree.map_with_path(
        lambda path, x: (
            unit(x, axis=0) if path and getattr(path[-1], "key", 0) == UNIT_KERNEL else x
        ),
        params,
    )
