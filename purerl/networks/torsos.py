"""Torsos: a batch of raw observations `[B, ...]` → features `[B, F]`."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from purerl._accel import matmul
from purerl.errors import InputError
from purerl.networks.layers import (
    FAN_IN_UNIFORM,
    BatchRenorm,
    Conv,
    MotionConv,
    SpectralConv,
    dense,
    pool_to,
    rectified,
)
from purerl.normalizers import as_floats
from purerl.optimizers import UNIT_KERNEL, unit
from purerl.types import NO_IMAGE, Array, Part, Spec, outer_channels

_LARGEST_SIDE = 256


class MLP(nn.Module):
    """Dense layers on the flattened observation. uint8 input is scaled to [0, 1].

    With `layer_norm`, each layer is normalised before its activation (Ba et al., 2016).
    With a `dtype` such as bfloat16, layers compute in it. Parameters and features stay float32.
    """

    normalize_dense: ClassVar[bool] = False  # whatever `layer_norm` says

    widths: tuple[int, ...] = (64, 64)
    activation: Callable[[Array], Array] = nn.relu
    kernel_init: nn.initializers.Initializer = FAN_IN_UNIFORM
    layer_norm: bool = False
    dtype: Any = None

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
    def flatten(self, obs: Array) -> Array:
        """Observations `[B, ...]` → what the first dense layer is given, `[B, D]`."""
        return as_floats(obs).reshape(len(obs), -1)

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


class RenormMLP(MLP):
    """An `MLP` with a `BatchRenorm` on its input and after each activation."""

    warmup: int = 100_000

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        x = BatchRenorm(self.warmup)(self.flatten(obs))
        for width in self.widths:
            x = self.activate(dense(width, self.kernel_init, dtype=self.dtype)(x))
            x = BatchRenorm(self.warmup)(x.astype(jnp.float32))
        return x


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
        image = _as_image(obs, part.image_axis, side)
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
            x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
            return kind(features, 3, 1, self.kernel_init, self.dtype)(x)

        for features in self.channels:
            x = nn.max_pool(padded(Conv, x, features), (3, 3), (2, 2), "SAME")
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
    return nn.avg_pool(as_floats(x), (block, block), (block, block)) if block > 1 else x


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


Activation = Literal["relu", "tanh", "elu", "gelu", "silu"]
TorsoName = Literal["auto", "mlp", "small", "compact", "nature", "impala", "btr", "simba"]


class Mixed(MLP):
    """For an observation packed from `parts`: convolutions on each image, and then dense layers on
    those features and the other parts together.
    """

    parts: tuple[Part, ...] = ()
    images: TorsoName = "auto"

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        features, start = [], 0
        for part in self.parts:
            x, start = obs[:, start : start + part.size], start + part.size
            if part.is_image:
                kind = _kind(self.images, part)
                x = self.like(kind, (), **_fields(kind, part, 1))(x.reshape(len(obs), *part.shape))
            features.append(x)
        return self.like(MLP, self.widths)(jnp.concatenate(features, axis=-1))


_KINDS = {
    "mlp": MLP,
    "small": SmallCNN,
    "compact": CompactCNN,
    "nature": NatureCNN,
    "impala": ImpalaCNN,
    "btr": SpectralImpalaCNN,
    "simba": Simba,
}


def build_torso(
    name: TorsoName,
    spec: Spec,
    widths: tuple[int, ...] | None,
    activation: Activation | None,
    kernel_init: nn.initializers.Initializer = FAN_IN_UNIFORM,
    usual: Activation = "relu",
    layer_norm: bool = False,
    dtype: Any = None,
) -> nn.Module:
    """The torso of that name. `"auto"` is the larger of Nature's and the small one that fits an
    image, and otherwise an MLP. With no `activation`, an MLP has the `usual` one and others ReLU.
    """
    fields: dict[str, Any] = {} if widths is None else {"widths": widths}
    if name not in ("mlp", "simba") and spec.parts and spec.has_images:
        kind: type[MLP] = Mixed
        fields = {"widths": (256,), "parts": spec.parts, "images": name} | fields
    else:
        part = Part((), spec.obs_shape) if spec.parts else spec.layout[0]
        kind = _kind(name, part)
        fields |= _fields(kind, part, spec.frames)
    function = getattr(nn, activation or (usual if kind is MLP else "relu"))
    return kind(
        activation=function, kernel_init=kernel_init, layer_norm=layer_norm, dtype=dtype, **fields
    )


def split_torso(torso: nn.Module, layers: int | None = None) -> tuple[nn.Module, MLP]:
    """A torso without its last dense `layers` (by default all), and those, for a head to take
    over. A module of the user's own stays whole, and the head gets one layer of 256. So does Simba,
    where the head would make plain `layers` of its blocks.
    """
    if not isinstance(torso, MLP):
        return torso, MLP((256,))
    if layers and isinstance(torso, Simba):
        return torso, MLP((256,), dtype=torso.dtype)
    kept = torso.widths[:-layers] if layers else ()
    return torso.clone(widths=kept), torso.dense(torso.widths[len(kept) :])


def _kind(name: TorsoName, part: Part) -> type[MLP]:
    if name != "auto":
        return _KINDS[name]
    return NatureCNN if part.side >= NatureCNN.smallest_side else SmallCNN if part.is_image else MLP


def _fields(kind: type[MLP], part: Part, frames: int) -> dict[str, Any]:
    """What a kind of torso has to know of its images."""
    fields: dict[str, Any] = {"motion": frames > 1} if kind is CompactCNN else {}
    if issubclass(kind, CNN) and part.image_axis != NO_IMAGE:
        fields["height_axis"] = part.image_axis
    return fields
