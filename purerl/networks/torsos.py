"""Torsos, which map a batch of raw observations `[B, ...]` to features `[B, F]`."""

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
    dense_relu,
    pool_to,
)
from purerl.networks.sets import SetAttention
from purerl.normalizers import as_floats
from purerl.optimizers import UNIT_KERNEL, unit
from purerl.types import NO_IMAGE, Array, Part, Spec, outer_channels, part_slices

_LARGEST_SIDE = 256


class MLP(nn.Module):
    """Dense layers on the flattened observation. uint8 input is scaled to [0, 1].

    With `layer_norm`, each layer is normalised before its activation (Ba et al., 2016).
    With a `dtype` such as bfloat16, layers compute in it. Parameters and features stay float32.

    Examples:
        >>> torso = purerl.networks.MLP(widths=(64, 32), layer_norm=True)
        >>> jax.eval_shape(torso.init_with_output, jax.random.key(0), np.ones((5, 4)))[0].shape
        (5, 32)
    """

    normalize_dense: ClassVar[bool] = False  # whether `dense` adds LayerNorm without `layer_norm`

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
                x = dense_relu(x, width, **fields)
            else:
                x = self.activate(dense(width, **fields)(x))
        return x if self.dtype is None else x.astype(jnp.float32)

    @nn.nowrap
    def flatten(self, obs: Array) -> Array:
        """Flatten observations `[B, ...]` to `[B, D]`, scaling uint8 values to [0, 1]."""
        return as_floats(obs).reshape(len(obs), -1)

    @nn.nowrap
    def activate(self, x: Array) -> Array:
        """Apply LayerNorm, if it is on, and then the activation to a layer's outputs `[B, ...]`."""
        return self.activation(nn.LayerNorm(dtype=self.dtype)(x) if self.layer_norm else x)

    @nn.nowrap
    def like(self, kind: type["MLP"], widths: tuple[int, ...], **fields: Any) -> "MLP":
        """Build a torso of class `kind` with these `widths` and this torso's other settings."""
        return kind(
            widths, self.activation, self.kernel_init, self.layer_norm, self.dtype, **fields
        )

    @nn.nowrap
    def dense(self, widths: tuple[int, ...]) -> "MLP":
        """Build a plain `MLP` with these `widths` and the settings of this torso's dense layers."""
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
    """The base of convolutional torsos: a subclass's `convolve`, followed by dense layers.

    Images are `[B, H, W]`, `[B, C, H, W]` or `[B, H, W, C]`; the shorter of the two outer axes
    holds the channels. A further axis of stacked frames is merged into the channels. Images with a
    side above 256 are first shrunk by average pooling.

    Attributes:
        height_axis: The axis of one image's height, with the width on the next; None to guess.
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
        """Convolve images `[B, H, W, C]`. They may be uint8, which `Conv` scales to [0, 1]."""
        raise NotImplementedError


class SmallCNN(CNN):
    """One 3×3 convolution of 16 features, as for MinAtar (Young and Tian, 2019).

    Examples:
        >>> torso, boards = purerl.networks.SmallCNN(), np.ones((5, 10, 10, 4))
        >>> jax.eval_shape(torso.init_with_output, jax.random.key(0), boards)[0].shape
        (5, 128)
    """

    smallest_side: ClassVar[int] = 3
    widths: tuple[int, ...] = (128,)

    @nn.nowrap
    def convolve(self, x: Array) -> Array:
        """Apply one activated 3×3 convolution, from `[B, H, W, C]` to `[B, H − 2, W − 2, 16]`."""
        return self.activate(Conv(16, 3, 1, self.kernel_init, self.dtype)(x))


class CompactCNN(CNN):
    """A small CNN for Atari on a CPU: 2 million multiply-adds on 4×84×84, to `NatureCNN`'s 9.

    Its dense layers always have LayerNorm. `layer_norm` adds it to the convolutions.

    Attributes:
        motion: Whether the channels are stacked frames, whose differences `MotionConv` amplifies.

    Examples:
        >>> torso, frames = purerl.networks.CompactCNN(), np.ones((5, 4, 84, 84), np.uint8)
        >>> jax.eval_shape(torso.init_with_output, jax.random.key(0), frames)[0].shape
        (5, 256)
    """

    smallest_side: ClassVar[int] = 32
    normalize_dense: ClassVar[bool] = True
    widths: tuple[int, ...] = (256,)
    motion: bool = True

    @nn.nowrap
    def convolve(self, x: Array) -> Array:
        """Apply three convolutions with activations, from `[B, H, W, C]` to `[B, H', W', 32]`.

        With `motion`, the first one amplifies the differences between stacked frames.
        """
        first = MotionConv if self.motion else Conv
        x = self.activate(first(16, 4, 4, self.kernel_init, self.dtype)(x))
        x = self.activate(Conv(32, 4, 2, self.kernel_init, self.dtype)(x))
        return self.activate(Conv(32, 3, 1, self.kernel_init, self.dtype)(x))


class NatureCNN(CNN):
    """The three unpadded convolutions of Mnih et al. (2015).

    Examples:
        >>> torso, frames = purerl.networks.NatureCNN(), np.ones((5, 4, 84, 84), np.uint8)
        >>> jax.eval_shape(torso.init_with_output, jax.random.key(0), frames)[0].shape
        (5, 512)
    """

    smallest_side: ClassVar[int] = 36  # the convolutions reduce this to 1 × 1
    widths: tuple[int, ...] = (512,)

    @nn.nowrap
    def convolve(self, x: Array) -> Array:
        """Apply Nature DQN's three activated convolutions: `[B, H, W, C]` to `[B, H', W', 64]`."""
        for features, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            x = self.activate(Conv(features, size, stride, self.kernel_init, self.dtype)(x))
        return x


class ImpalaCNN(CNN):
    """The residual network of Espeholt et al. (2018, figure 3), with 15 convolutions.

    Examples:
        >>> torso, images = purerl.networks.ImpalaCNN(), np.ones((5, 64, 64, 3), np.uint8)
        >>> jax.eval_shape(torso.init_with_output, jax.random.key(0), images)[0].shape
        (5, 256)
    """

    channels: ClassVar[tuple[int, ...]] = (16, 32, 32)
    residual: ClassVar[type[Conv]] = Conv
    widths: tuple[int, ...] = (256,)

    @nn.nowrap
    def convolve(self, x: Array) -> Array:
        """Apply IMPALA's stages, from `[B, H, W, C]` to `[B, H / 8, W / 8, channels[-1]]`.

        Each is a convolution, a max pool and two residual blocks. An activation follows the last.
        """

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
    """The IMPALA network of Beyond the Rainbow (Clark et al., 2025).

    It has twice the channels, spectral normalisation in the residual blocks, and max pooling to a 6
    × 6 grid at the end.

    Examples:
        >>> torso, frames = purerl.networks.SpectralImpalaCNN(), np.ones((5, 4, 84, 84), np.uint8)
        >>> jax.eval_shape(torso.init_with_output, jax.random.key(0), frames)[0].shape
        (5, 512)
    """

    channels: ClassVar[tuple[int, ...]] = (32, 64, 64)
    residual: ClassVar[type[Conv]] = SpectralConv
    widths: tuple[int, ...] = (512,)

    @nn.nowrap
    def convolve(self, x: Array) -> Array:
        """Apply IMPALA's stages to `[B, H, W, C]`, and max-pool to at most `[B, 6, 6, 64]`."""
        return pool_to(super().convolve(x), 6)


def _as_image(obs: Array, height_axis: int, smallest_side: int) -> Array:
    """Rearrange observations to `[B, H, W, C]`, and average-pool any with a side above 256.

    Stacked frames join the channels. Pooling never takes a side below `smallest_side`.
    """
    x = jnp.moveaxis(obs, (height_axis + 1, height_axis + 2), (1, 2))
    x = x.reshape(*x.shape[:3], -1)
    block = min(math.ceil(max(x.shape[1:3]) / _LARGEST_SIDE), min(x.shape[1:3]) // smallest_side)
    return nn.avg_pool(as_floats(x), (block, block), (block, block)) if block > 1 else x


_SHIFT, _EXPANSION = 3.0, 4


class Simba(MLP):
    """Simba's residual MLP with unit-length features and weights (Lee et al., 2025).

    An embedding is followed by one block for each of `widths`, which must be equal. A block moves
    the features a learnt fraction of the way to its MLP's output, and renormalises them. The result
    has a root mean square of 1, which suits a linear head. It expects standardised observations.

    Examples:
        >>> torso = purerl.networks.Simba(widths=(64, 64))  # two blocks
        >>> jax.eval_shape(torso.init_with_output, jax.random.key(0), np.ones((5, 4)))[0].shape
        (5, 64)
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
        """Build a `Simba` with these `widths` and this torso's other settings."""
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
    """A learnt per-feature scale that starts at `start`.

    The parameter itself starts at `stored`, which sets how fast Adam changes the scale.
    """

    start: float
    stored: float | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        stored = self.stored or self.start
        scale = self.param("scale", nn.initializers.constant(stored), x.shape[-1:])
        return x * (scale * (self.start / stored))


CATEGORIES = 15


class CellMLP(MLP):
    """An `MLP` that reads each whole number from 0 to 14 as a category, as for a grid's cell codes.

    So a key's code is no nearer to a door's than to a wall's. Any other value stays a number, in an
    input of its own.

    Attributes:
        parts: The parts of a packed observation. Pixels and one-hot parts are left as they are.

    Examples:
        >>> torso, grids = purerl.networks.CellMLP(widths=()), np.ones((5, 3, 3))
        >>> jax.eval_shape(torso.init_with_output, jax.random.key(0), grids)[0].shape
        (5, 144)
    """

    parts: tuple[Part, ...] = ()

    @nn.nowrap
    def flatten(self, obs: Array) -> Array:
        """Encode observations `[B, ...]` as `[B, D]`, with 16 columns for each cell."""
        x, columns, start = obs.reshape(len(obs), -1).astype(jnp.float32), [], 0
        for part in self.parts or (Part((), x.shape[1:]),):
            values, start = x[:, start : start + part.size], start + part.size
            if not (part.pixels or part.choices):
                code, category = values[..., None], jnp.arange(CATEGORIES + 1)
                known = (code == jnp.round(code)) & (code >= 0) & (code < CATEGORIES)
                values = jnp.where(category == CATEGORIES, code * ~known, code == category)
            columns.append(values.reshape(len(obs), -1))
        return jnp.concatenate(columns, axis=-1)


def exact_gelu(x: Array) -> Array:
    """GELU with the error function, as in PyTorch. Flax's `gelu` approximates that with tanh."""
    return nn.gelu(x, approximate=False)


Activation = Literal["relu", "leaky_relu", "tanh", "elu", "gelu", "exact_gelu", "silu"]
FLAT_TORSOS = ("mlp", "simba", "cells")
TorsoName = Literal[
    "auto", "mlp", "small", "compact", "nature", "impala", "btr", "simba", "cells", "attention"
]


class Mixed(MLP):
    """A torso for an observation packed from `parts`, some of which are images or sets.

    Each image gets its own convolutions, and each set its attention, which also reads the plain
    parts. Dense layers then take those features and the plain parts.
    With `image_features`, the convolutions end in a dense layer that wide, and all use ReLU.
    """

    parts: tuple[Part, ...] = ()
    images: TorsoName = "auto"
    image_features: int | None = None
    frames: int = 1

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        features, obs = [], obs.reshape(len(obs), -1)
        each = [(part, obs[:, at]) for part, at in part_slices(self.parts)]
        plain = [x for part, x in each if not (part.is_set or part.is_image)]
        for part, x in each:
            if part.is_set:
                pool = SetAttention(kernel_init=self.kernel_init, dtype=self.dtype)
                x = pool(x.reshape(len(obs), *part.shape), jnp.hstack(plain) if plain else None)
            elif part.is_image:
                kind, width = _torso_class(self.images, part), self.image_features
                fields = _image_options(kind, part, self.frames)
                own = {"widths": (width,), "activation": nn.relu} if width else {"widths": ()}
                shared = {"kernel_init": self.kernel_init, "layer_norm": self.layer_norm}
                fields |= {"activation": self.activation, "dtype": self.dtype, **shared, **own}
                torso = kind(**fields)
                x = torso(x.reshape(len(obs), *part.shape))
            features.append(x)
        return self.like(MLP, self.widths)(jnp.concatenate(features, axis=-1))


class Attention(Mixed):
    """The `Mixed` torso of an observation that has sets."""


_KINDS = {
    "mlp": MLP,
    "small": SmallCNN,
    "compact": CompactCNN,
    "nature": NatureCNN,
    "impala": ImpalaCNN,
    "btr": SpectralImpalaCNN,
    "simba": Simba,
    "cells": CellMLP,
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
    image_features: int | None = None,
) -> nn.Module:
    """Build the named torso for the observations of `spec`.

    `"auto"` picks `NatureCNN` for images that are large enough, `SmallCNN` for smaller ones, and
    otherwise an MLP. With no `activation`, an MLP uses the `usual` one, and other torsos ReLU. A
    packed observation with images gets a `Mixed` torso, unless the name is of a flat one. So does
    any image with `image_features`. Sets get `Attention` likewise.
    """
    fields: dict[str, Any] = {} if widths is None else {"widths": widths}
    kind: type[MLP]
    if name == "attention" and not spec.has_sets:
        raise InputError(
            "agent.torso: attention needs a set, but the observation has no Sequence. For a table "
            "with a row for each thing, add wrappers=purerl.envs:RowsAsSet."
        )
    if name == "cells":
        kind, fields = CellMLP, {"parts": spec.parts} | fields
    elif name not in FLAT_TORSOS and spec.has_sets:
        kind, convolutions = Attention, "auto" if name == "attention" else name
        fields |= {"parts": spec.parts, "images": convolutions, "image_features": image_features}
    elif name not in FLAT_TORSOS and (spec.parts or image_features) and spec.has_images:
        kind = Mixed
        images = {"images": name, "image_features": image_features, "frames": spec.frames}
        fields = {"widths": (256,), "parts": spec.layout, **images} | fields
    else:
        part = Part((), spec.obs_shape) if spec.parts else spec.layout[0]
        kind = _torso_class(name, part)
        fields |= _image_options(kind, part, spec.frames)
    activation = activation or (usual if kind in (MLP, CellMLP) else "relu")
    function = exact_gelu if activation == "exact_gelu" else getattr(nn, activation)
    return kind(
        activation=function, kernel_init=kernel_init, layer_norm=layer_norm, dtype=dtype, **fields
    )


def split_torso(torso: nn.Module, layers: int | None = None) -> tuple[nn.Module, MLP]:
    """Split a torso into two modules: its front, and its last dense `layers` (by default all).

    A user's own module stays whole, and is returned with one new layer of 256. So is Simba if
    `layers` is given, since a head would rebuild its blocks as plain layers.
    """
    if not isinstance(torso, MLP):
        return torso, MLP((256,))
    if layers and isinstance(torso, Simba):
        return torso, MLP((256,), dtype=torso.dtype)
    kept = torso.widths[:-layers] if layers else ()
    return torso.clone(widths=kept), torso.dense(torso.widths[len(kept) :])


def _torso_class(name: TorsoName, part: Part) -> type[MLP]:
    if name != "auto":
        return _KINDS[name]
    return NatureCNN if part.side >= NatureCNN.smallest_side else SmallCNN if part.is_image else MLP


def _image_options(kind: type[MLP], part: Part, frames: int) -> dict[str, Any]:
    """Return a torso's image arguments: a CNN's `height_axis`, and `CompactCNN`'s `motion`."""
    fields: dict[str, Any] = {"motion": frames > 1} if kind is CompactCNN else {}
    if issubclass(kind, CNN) and part.image_axis != NO_IMAGE:
        fields["height_axis"] = part.image_axis
    return fields
