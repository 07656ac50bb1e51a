"""An unpadded convolution, written in the form that each kind of device runs fastest."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from purerl.control import current_device
from purerl.types import Array

_CACHED_IMAGES = 32


class Conv(nn.Module):
    """`flax.linen.Conv` with a square kernel and VALID padding: `[B, H, W, C] → [B, H', W', F]`.

    Inside a compiled loop on a CPU, XLA's own convolution is many times slower than the same sum
    as a matrix product, so that is what a CPU gets. The parameters are those of `linen.Conv`.
    """

    features: int
    size: int
    stride: int = 1
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return bias + jax.lax.platform_dependent(
            x,
            kernel,
            cpu=lambda x, kernel: as_matrix_product(x, kernel, self.stride),
            default=lambda x, kernel: as_convolution(x, kernel, self.stride),
        )


def in_parts(layers: Callable[[nn.Module, Array], Array], module: nn.Module, x: Array) -> Array:
    """`layers(module, x)`, which treats each row of `x [B, ...]` alone. A CPU takes a few rows at
    a time, so that they stay in its cache from one layer to the next.
    """
    several = len(x) > _CACHED_IMAGES and len(x) % _CACHED_IMAGES == 0
    if not several or module.is_initializing() or current_device().platform != "cpu":
        return layers(module, x)
    scan = nn.scan(
        lambda module, _, part: (None, layers(module, part)),
        variable_broadcast="params",
        split_rngs={"params": False},
    )
    rows = scan(module, None, x.reshape(-1, _CACHED_IMAGES, *x.shape[1:]))[1]
    return rows.reshape(len(x), *rows.shape[2:])


def as_convolution(x: Array, kernel: Array, stride: int) -> Array:
    if x.shape[-1] < 8:  # a GPU's kernels waste most of their width on so few channels
        x, kernel, stride = _fold_stride(x, kernel, stride)
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), "VALID", dimension_numbers=layout
    )


def as_matrix_product(x: Array, kernel: Array, stride: int) -> Array:
    """Shifts across are gathered before the product and shifts down are summed after it. Doing
    both on either side moves more memory, and is slower.
    """
    x, kernel, stride = _fold_stride(x, kernel, stride)
    size, features = len(kernel), kernel.shape[-1]
    height, width = x.shape[1] - size + 1, x.shape[2] - size + 1
    strips = jnp.concatenate([x[:, :, j : j + width : stride] for j in range(size)], axis=-1)
    matrix = kernel.transpose(1, 2, 0, 3).reshape(strips.shape[-1], size * features)
    rows = (strips.reshape(-1, len(matrix)) @ matrix).reshape(*strips.shape[:3], size * features)
    parts = (
        rows[:, i : i + height : stride, :, i * features : (i + 1) * features] for i in range(size)
    )
    return functools.reduce(jnp.add, parts)


def _fold_stride(x: Array, kernel: Array, stride: int) -> tuple[Array, Array, int]:
    """The same convolution at stride 1, with each stride × stride block folded into channels."""
    if stride == 1 or len(kernel) % stride:
        return x, kernel, stride

    def fold(image: Array) -> Array:
        batch, height, width = len(image), image.shape[1] // stride, image.shape[2] // stride
        blocks = image[:, : height * stride, : width * stride]
        blocks = blocks.reshape(batch, height, stride, width, -1)
        return blocks.swapaxes(2, 3).reshape(batch, height, width, -1)

    folded = fold(kernel[None])[0]
    return fold(x), folded.reshape(*folded.shape[:2], -1, kernel.shape[-1]), 1
