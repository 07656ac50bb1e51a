"""An unpadded convolution, written in the form that each kind of device runs fastest."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp

from purerl.types import Array


class Conv(nn.Module):
    """`flax.linen.Conv` with a square kernel and VALID padding: `[B, H, W, C] → [B, H', W', F]`.

    Inside a compiled loop on a CPU, XLA's own convolution is many times slower than the same sum
    as matrix products, so that is what a CPU gets. The parameters are those of `linen.Conv`.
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
            cpu=lambda x, kernel: as_matrix_products(x, kernel, self.stride),
            default=lambda x, kernel: as_convolution(x, kernel, self.stride),
        )


def as_convolution(x: Array, kernel: Array, stride: int) -> Array:
    if x.shape[-1] < 8:  # a GPU's kernels waste most of their width on so few channels
        x, kernel, stride = _fold_stride(x, kernel, stride)
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), "VALID", dimension_numbers=layout
    )


def as_matrix_products(x: Array, kernel: Array, stride: int) -> Array:
    x, kernel, stride = _fold_stride(x, kernel, stride)
    size = len(kernel)
    height, width = x.shape[1] - size + 1, x.shape[2] - size + 1
    total = jnp.zeros(())
    for i, j in itertools.product(range(size), repeat=2):
        shifted = x[:, i : i + height : stride, j : j + width : stride]
        total += shifted.reshape(-1, x.shape[-1]) @ kernel[i, j]
    return total.reshape(*shifted.shape[:-1], -1)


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
