"""Torsos: a batch of raw observations `[B, ...]` → features `[B, F]`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp

from purerl.errors import InputError
from purerl.networks.conv import Conv, MotionConv, SpectralConv, max_pool, pool_to, with_border
from purerl.networks.dense import dense, rectified
from purerl.networks.initializers import FAN_IN_UNIFORM
from purerl.normalizers import OBS_MOMENTS, Moments
from purerl.parts import Part, outer_channels
from purerl.types import Array

_LARGEST_SIDE = 256


class MLP(nn.Module):
    """Dense layers on the flattened observation. uint8 input is scaled to [0, 1].

    With `layer_norm`, each layer is normalised before its activation (Ba et al., 2016).
    With a `dtype` such as bfloat16, layers compute in it. Parameters and features stay float32.
    With `normalize_obs`, the input is standardised by moments that lie among the variables.
    """

    normalize_dense: ClassVar[bool] = False  # whatever `layer_norm` says

    widths: tuple[int, ...] = (64, 64)
    activation: Callable[[Array], Array] = nn.relu
    kernel_init: nn.initializers.Initializer = FAN_IN_UNIFORM
    layer_norm: bool = False
    dtype: Any = None
    normalize_obs: bool = dataclasses.field(default=False, kw_only=True)

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        x = self.flatten(obs)
        fields = {"dtype": self.dtype, "kernel_init": self.kernel_init}
        plain = type(self).activate is MLP.activate and not self.layer_norm
        for width in self.widths:
            if plain and self.activation is nn.relu:
                x = rectified(x, width, **fields)
            else:
                x = self.activate(dense(width, **fields)(x))
        return x if self.dtype is None else x.astype(jnp.float32)

    @nn.nowrap
    def standardize(self, obs: Array) -> Array:
        """Observations `[B, ...]`, as they are unless `normalize_obs` is set."""
        if not self.normalize_obs:
            return obs
        moments = self.variable(OBS_MOMENTS, "moments", Moments.create, obs.shape[1:]).value
        return jnp.where(moments.rows > 0, moments.normalize(obs), _as_float(obs))

    @nn.nowrap
    def flatten(self, obs: Array) -> Array:
        """Observations `[B, ...]` → what the first dense layer is given, `[B, D]`."""
        return _as_float(self.standardize(obs)).reshape(len(obs), -1)

    @nn.nowrap
    def activate(self, x: Array) -> Array:
        """The activation of a layer's outputs `[B, ...]`, after any normalisation."""
        return self.activation(nn.LayerNorm(dtype=self.dtype)(x) if self.layer_norm else x)

    @nn.nowrap
    def like(self, kind: type["MLP"], widths: tuple[int, ...], **fields: Any) -> "MLP":
        """A torso of another kind or size, with layers like this one's."""
        return kind(
            widths, self.activation, self.kernel_init, self.layer_norm, self.dtype, **fields
        )

    @nn.nowrap
    def dense(self, widths: tuple[int, ...]) -> "MLP":
        """Dense layers like this torso's own."""
        normalize = self.layer_norm or self.normalize_dense
        return MLP(widths, self.activation, self.kernel_init, normalize, self.dtype)


class CNN(MLP, kw_only=True):
    """Convolutions, which a subclass gives, and then dense layers.

    Images are `[B, H, W]`, `[B, C, H, W]` or `[B, H, W, C]`; of the two outer axes, the shorter
    holds the channels. A stack of such images, on a further axis, is one with more channels.
    Blocks of pixels are averaged until no side is above 256.

    Attributes:
        height_axis: The axis of one image's height, which its width follows, if it is another.
    """

    smallest_side: ClassVar[int] = 1
    height_axis: int | None = None

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        shape, axis = obs.shape[1:], self.height_axis
        axis = outer_channels(shape) if axis is None and len(shape) == 3 else axis
        part = Part((), shape, pixels=True, height_axis=axis)
        if part.side < (side := self.smallest_side):
            raise InputError(
                f"The torso {type(self).__name__} needs images of at least {side}×{side} pixels, "
                f"but observations have shape {obs.shape[1:]}."
            )
        image = _as_image(self.standardize(obs), part.image_axis, side)
        return self.dense(self.widths)(self.convolve(image))

    @nn.nowrap
    def convolve(self, x: Array) -> Array:
        """Of `[B, H, W, C]`. Pixels are still uint8, which `Conv` scales as it reads them."""
        raise NotImplementedError


class SmallCNN(CNN):
    """One 3×3 convolution of 16 features, as for MinAtar (Young and Tian, 2019)."""

    smallest_side: ClassVar[int] = 3
    widths: tuple[int, ...] = (128,)

    @nn.nowrap
    def convolve(self, x: Array) -> Array:
        """`[B, H, W, C]` → `[B, H − 2, W − 2, 16]`."""
        return self.activate(Conv(16, 3, 1, self.kernel_init, self.dtype)(x))


class CompactCNN(CNN):
    """For Atari on a CPU: 2 million multiply-adds for 4×84×84 frames, where Nature's has 9.

    Its dense layers are always normalised. `layer_norm` adds that to the convolutions.

    Attributes:
        motion: Whether the channels are a stack of frames, to be seen as `MotionConv` sees them.
    """

    smallest_side: ClassVar[int] = 32
    normalize_dense: ClassVar[bool] = True
    widths: tuple[int, ...] = (256,)
    motion: bool = True

    @nn.nowrap
    def convolve(self, x: Array) -> Array:
        """`[B, H, W, C]` → `[B, H', W', 32]`."""
        first = MotionConv if self.motion else Conv
        x = self.activate(first(16, 4, 4, self.kernel_init, self.dtype)(x))
        x = self.activate(Conv(32, 4, 2, self.kernel_init, self.dtype)(x))
        return self.activate(Conv(32, 3, 1, self.kernel_init, self.dtype)(x))


class NatureCNN(CNN):
    """The three unpadded convolutions of Mnih et al. (2015)."""

    smallest_side: ClassVar[int] = 36  # what they reduce to a single position
    widths: tuple[int, ...] = (512,)

    @nn.nowrap
    def convolve(self, x: Array) -> Array:
        """`[B, H, W, C]` → `[B, H', W', 64]`; 84 × 84 becomes 7 × 7."""
        for features, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            x = self.activate(Conv(features, size, stride, self.kernel_init, self.dtype)(x))
        return x


class ImpalaCNN(CNN):
    """The residual network of Espeholt et al. (2018, figure 3), with 15 convolutions."""

    channels: ClassVar[tuple[int, ...]] = (16, 32, 32)
    residual: ClassVar[type[Conv]] = Conv
    widths: tuple[int, ...] = (256,)

    @nn.nowrap
    def convolve(self, x: Array) -> Array:
        """`[B, H, W, C]` → `[B, H / 8, W / 8, 32]`."""

        def padded(kind: type[Conv], x: Array, features: int) -> Array:
            return kind(features, 3, 1, self.kernel_init, self.dtype)(with_border(x))

        for features in self.channels:
            x = max_pool(padded(Conv, x, features))
            for _ in range(2):
                inner = padded(self.residual, self.activate(x), features)
                x += padded(self.residual, self.activate(inner), features)
        return self.activate(x)


class SpectralImpalaCNN(ImpalaCNN):
    """That of Beyond the Rainbow (Clark et al., 2025): twice as many channels, spectral
    normalisation in the residual blocks, and maxima over a 6 × 6 grid at the end.
    """

    channels: ClassVar[tuple[int, ...]] = (32, 64, 64)
    residual: ClassVar[type[Conv]] = SpectralConv
    widths: tuple[int, ...] = (512,)

    @nn.nowrap
    def convolve(self, x: Array) -> Array:
        """`[B, H, W, C]` → `[B, 6, 6, 64]`, or less for an image under 48 × 48."""
        return pool_to(super().convolve(x), 6)


def _as_image(obs: Array, height_axis: int, smallest_side: int) -> Array:
    """`[B, H, W, C]`."""
    x = jnp.moveaxis(obs, (height_axis + 1, height_axis + 2), (1, 2))
    x = x.reshape(*x.shape[:3], -1)
    block = min(math.ceil(max(x.shape[1:3]) / _LARGEST_SIDE), min(x.shape[1:3]) // smallest_side)
    return nn.avg_pool(_as_float(x), (block, block), (block, block)) if block > 1 else x


def _as_float(obs: Array) -> Array:
    return obs.astype(jnp.float32) * (1 / 255) if obs.dtype == jnp.uint8 else obs
