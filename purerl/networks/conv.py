"""An unpadded convolution, written in the form that each kind of device runs fastest."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from purerl.kernels import convolution
from purerl.kernels.lowering import is_portable
from purerl.types import Array


class Conv(nn.Module):
    """`flax.linen.Conv` with a square kernel and VALID padding: `[B, H, W, C] → [B, H', W', F]`.

    The parameters are those of `linen.Conv`. uint8 input is scaled to [0, 1]. With a `dtype`,
    the sums and the result have that type, and the parameters stay float32.
    """

    features: int
    size: int
    stride: int = 1
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    dtype: Any = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        kernel = self.effective_kernel(kernel)
        if x.dtype == jnp.uint8:  # bytes are exact in any float, so the kernel takes the scale
            kernel /= 255
        if self.dtype is not None:
            kernel, bias = kernel.astype(self.dtype), bias.astype(self.dtype)
        return bias + convolve(x, kernel, self.stride)

    @nn.nowrap
    def effective_kernel(self, kernel: Array) -> Array:
        """The kernel `[size, size, C, features]` that is applied, given the stored one."""
        return kernel


class MotionConv(Conv):
    """A `Conv` on a stack of frames, oldest first. It sees the newest as it is, and each older one
    as `gain` times its difference from that, so what moves stands out from the first update on.
    """

    gain: float = 12.0

    @nn.nowrap
    def effective_kernel(self, kernel: Array) -> Array:
        # Differences are linear, so taking them in the kernel saves a pass over the frames.
        older = self.gain * kernel[:, :, :-1]
        return jnp.concatenate([older, kernel[:, :, -1:] - older.sum(2, keepdims=True)], axis=2)


class SpectralConv(Conv):
    """A `Conv` whose kernel, as a matrix, has a largest singular value of 1 (Miyato et al., 2018).

    Each call finds that value from a high power of the Gram matrix, so there is no state.
    """

    @nn.nowrap
    def effective_kernel(self, kernel: Array) -> Array:
        matrix = kernel.reshape(-1, self.features)
        fixed = jax.lax.stop_gradient(matrix)
        power = fixed.T @ fixed
        for _ in range(3):  # the 64th power
            power /= jnp.sqrt(jnp.sum(power**2))
            power = jnp.linalg.matrix_power(power, 4)
        direction = power.sum(axis=1)
        return kernel * jnp.sqrt(jnp.sum(direction**2) / jnp.sum((matrix @ direction) ** 2))


def with_border(x: Array) -> Array:
    """`[B, H, W, C]` → `[B, H + 2, W + 2, C]`, with zeros around."""
    if not is_portable():
        return jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    for axis in (1, 2):  # jax2onnx 0.17 cannot pad a batch of any size
        edge = jnp.zeros_like(jax.lax.slice_in_dim(x, 0, 1, axis=axis))
        x = jnp.concatenate([edge, x, edge], axis)
    return x


def max_pool(x: Array) -> Array:
    """Over 3 × 3 windows at a stride of 2, padded as `SAME` is."""
    if not is_portable():
        return nn.max_pool(x, (3, 3), (2, 2), "SAME")
    for axis in (1, 2):  # ONNX pools no batch of two axes. A repeated edge changes no maximum.
        size = x.shape[axis]
        starts = np.arange(0, size, 2) - size % 2
        rows = (np.clip(starts + shift, 0, size - 1) for shift in range(3))
        x = functools.reduce(jnp.maximum, (jnp.take(x, each, axis, mode="clip") for each in rows))
    return x


def pool_to(x: Array, side: int) -> Array:
    """`[B, H, W, C]`, with each longer side cut into `side` windows, of which the maxima stay."""
    for axis in (1, 2):
        if (size := x.shape[axis]) > side:
            starts, stops = (
                np.arange(side) * size // side,
                -(-np.arange(1, side + 1) * size // side),
            )
            rows = (np.minimum(starts + i, stops - 1) for i in range(max(stops - starts)))
            taken = (jnp.take(x, each, axis, mode="clip") for each in rows)
            x = functools.reduce(jnp.maximum, taken)
    return x


def convolve(x: Array, kernel: Array, stride: int) -> Array:
    """On a CPU, XLA's own convolution is many times slower than purerl's kernels, and within a
    compiled loop than a matrix product too.
    """

    def on_cpu(x: Array, kernel: Array) -> Array:
        if convolution.suits(x, kernel):
            return convolution.convolve(x, kernel, stride, plain=as_matrix_product)
        return as_matrix_product(x.astype(kernel.dtype), kernel, stride)

    def elsewhere(x: Array, kernel: Array) -> Array:
        return as_convolution(x.astype(kernel.dtype), kernel, stride)

    if is_portable():
        return _plain(x.astype(kernel.dtype), kernel, stride)
    return jax.lax.platform_dependent(x, kernel, cpu=on_cpu, default=elsewhere)


def as_convolution(x: Array, kernel: Array, stride: int) -> Array:
    if x.shape[-1] < 8:  # a GPU's kernels waste most of their width on so few channels
        x, kernel, stride = _fold_stride(x, kernel, stride)
    return _plain(x, kernel, stride)


def _plain(x: Array, kernel: Array, stride: int) -> Array:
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
