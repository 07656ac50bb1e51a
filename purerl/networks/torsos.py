"""Torsos: a batch of raw observations `[B, ...]` → features `[B, F]`."""

from collections.abc import Callable
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp

from purerl.errors import InputError
from purerl.networks.conv import Conv, in_parts
from purerl.types import Array, Spec

Activation = Literal["relu", "tanh", "elu", "gelu", "silu"]

# Uniform within ±1/√fan_in, as in Torch, in which the DQN papers' networks were built.
FAN_IN_UNIFORM = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
_SMALLEST_IMAGE = 36  # what Nature's three convolutions reduce to a single position


class MLP(nn.Module):
    """Dense layers on the flattened observation. uint8 input is scaled to [0, 1]."""

    widths: tuple[int, ...] = (64, 64)
    activation: Callable[[Array], Array] = nn.relu
    kernel_init: nn.initializers.Initializer = FAN_IN_UNIFORM

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        x = _as_float(obs).reshape(len(obs), -1)
        for width in self.widths:
            x = self.activation(nn.Dense(width, kernel_init=self.kernel_init)(x))
        return x


class NatureCNN(nn.Module):
    """The network of Mnih et al. (2015): three unpadded convolutions, then dense layers.

    Images are `[B, H, W]`, `[B, C, H, W]` or `[B, H, W, C]`, at least 36 pixels each way; of the
    two outer axes, the shorter holds the channels. uint8 input is scaled to [0, 1].
    """

    widths: tuple[int, ...] = (512,)
    activation: Callable[[Array], Array] = nn.relu
    kernel_init: nn.initializers.Initializer = FAN_IN_UNIFORM

    @nn.compact
    def __call__(self, obs: Array) -> Array:
        if not _fits_nature(obs.shape[1:]):
            raise InputError(
                f"The 'nature' torso needs images of at least {_SMALLEST_IMAGE}×{_SMALLEST_IMAGE}"
                f" pixels, but observations have shape {obs.shape[1:]}."
            )

        def convolve(module: nn.Module, x: Array) -> Array:
            x = _as_image(x)
            for features, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
                x = self.activation(Conv(features, size, stride, self.kernel_init)(x))
            return x

        return MLP(self.widths, self.activation, self.kernel_init)(in_parts(convolve, self, obs))


def build_torso(
    name: str,
    spec: Spec,
    widths: tuple[int, ...] | None,
    activation: Activation | None,
    kernel_init: nn.initializers.Initializer = FAN_IN_UNIFORM,
    usual: Activation = "relu",
) -> nn.Module:
    """The torso of that name. `"auto"` is Nature's for images that it fits, else an MLP.

    With no `activation`, Nature's has ReLU and an MLP the `usual` one.
    """
    nature = name == "nature" or (name == "auto" and spec.is_image and _fits_nature(spec.obs_shape))
    kind = NatureCNN if nature else MLP
    activation = activation or ("relu" if nature else usual)
    return kind(kind.widths if widths is None else widths, getattr(nn, activation), kernel_init)


def _fits_nature(shape: tuple[int, ...]) -> bool:
    return len(shape) in (2, 3) and sorted(shape)[-2] >= _SMALLEST_IMAGE


def _as_image(obs: Array) -> Array:
    """`[B, H, W, C]` floats. Of the two outer axes of an observation, the shorter is C."""
    x = obs[..., None] if obs.ndim == 3 else obs
    return _as_float(jnp.moveaxis(x, 1, -1) if x.shape[1] < x.shape[-1] else x)


def _as_float(obs: Array) -> Array:
    return obs.astype(jnp.float32) * (1 / 255) if obs.dtype == jnp.uint8 else obs
