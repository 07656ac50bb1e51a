"""An unpadded convolution and its two gradients, as CPU kernels that copy no patches.

Images `[B, H, W, C]`, a kernel `[S, S, C, F]` and outputs `[B, H', W', F]` are the three roles.
Each is a bilinear function of the other two, whose transposes are the functions for those two. So
one primitive, which is told the `wanted` role, has derivatives of every order.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching

from purerl._accel import primitives
from purerl._accel.loading import load_kernel
from purerl.types import Array

ROLES = ("images", "kernel", "outputs")


class Geometry(NamedTuple):
    """The sizes of an image and its convolution. `in_bytes` images are uint8 `[C, H, W]`."""

    height: int
    width: int
    channels: int
    size: int
    stride: int
    features: int
    in_bytes: bool

    def shape(self, role: str, batch: int) -> tuple[int, ...]:
        if role == "kernel":
            return self.size, self.size, self.channels, self.features
        if role == "images":
            return batch, self.height, self.width, self.channels
        sides = ((side - self.size) // self.stride + 1 for side in (self.height, self.width))
        return batch, *sides, self.features

    def offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat index of each patch's start, and each patch value's offset from it."""
        index: np.ndarray = np.arange(self.height * self.width * self.channels)
        if self.in_bytes:
            index = index.reshape(self.channels, self.height, self.width).transpose(1, 2, 0)
        index = index.reshape(self.height, self.width, self.channels)
        _, rows, columns, _ = self.shape("outputs", 1)
        starts = index[:: self.stride, :: self.stride, 0][:rows, :columns]
        return starts.reshape(-1), index[: self.size, : self.size].reshape(-1)


def convolve(x: Array, kernel: Array, stride: int) -> Array:
    """Convolve images `[B, H, W, C]` with a kernel `[S, S, C, F]`, without padding.

    On a CPU, XLA's own convolution is many times slower than purerl's kernels, and inside a
    compiled loop it is slower than a matmul too. uint8 images are converted to floats without
    scaling.
    """

    def on_cpu(x: Array, kernel: Array) -> Array:
        dtypes = x.dtype in (jnp.float32, jnp.uint8) and kernel.dtype == jnp.float32
        fits = len(x) > 0 and min(x.shape[1:3]) >= len(kernel) and kernel.shape[-1] % 8 == 0
        if dtypes and fits and primitives.may_use("convolution", x, kernel):
            return with_kernels(x, kernel, stride)
        return as_matmul(x.astype(kernel.dtype), kernel, stride)

    def elsewhere(x: Array, kernel: Array) -> Array:
        return as_convolution(x.astype(kernel.dtype), kernel, stride)

    return jax.lax.platform_dependent(x, kernel, cpu=on_cpu, default=elsewhere)


def with_kernels(x: Array, kernel: Array, stride: int) -> Array:
    """Convolve images `[B, H, W, C]` without padding, by the primitive for purerl's CPU kernels."""
    _, height, width, channels = x.shape
    size, features = len(kernel), kernel.shape[-1]
    geometry = Geometry(height, width, channels, size, stride, features, x.dtype == jnp.uint8)
    return _convolution.bind(x, kernel, wanted="outputs", geometry=geometry)


def as_convolution(x: Array, kernel: Array, stride: int) -> Array:
    """Convolve images `[B, H, W, C]` with XLA's own convolution, without padding.

    With under 8 channels, the stride is first folded into them, which is faster on a GPU.
    """
    if x.shape[-1] < 8:  # a GPU's kernels waste most of their width on so few channels
        x, kernel, stride = _fold_stride(x, kernel, stride)
    return _plain(x, kernel, stride)


def _plain(x: Array, kernel: Array, stride: int) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), "VALID", dimension_numbers=layout
    )


def as_matmul(x: Array, kernel: Array, stride: int) -> Array:
    """Convolve images `[B, H, W, C]` without padding, as one matmul.

    Horizontal shifts are gathered before the matmul and vertical shifts are summed after it. Doing
    both on one side moves more memory, and is slower.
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
    """Rewrite a strided convolution to stride 1, by folding each stride² block into channels.

    If the stride does not divide the kernel's size, the arguments are returned unchanged.
    """
    if stride == 1 or len(kernel) % stride:
        return x, kernel, stride

    def fold(image: Array) -> Array:
        batch, height, width = len(image), image.shape[1] // stride, image.shape[2] // stride
        blocks = image[:, : height * stride, : width * stride]
        blocks = blocks.reshape(batch, height, stride, width, -1)
        return blocks.swapaxes(2, 3).reshape(batch, height, width, -1)

    folded = fold(kernel[None])[0]
    return fold(x), folded.reshape(*folded.shape[:2], -1, kernel.shape[-1]), 1


def _given(wanted: str, operands: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip((role for role in ROLES if role != wanted), operands, strict=True))


def _result(*operands: Any, wanted: str, geometry: Geometry) -> Any:
    given = _given(wanted, operands)
    batch = given["outputs" if wanted == "images" else "images"].shape[0]
    return jax.core.ShapedArray(geometry.shape(wanted, batch), jnp.float32)


def _with_kernels(*operands: Array, wanted: str, geometry: Geometry) -> Array:
    if not (kernel := load_kernel("convolution")):  # another kernel has failed since the trace
        return _with_xla(*operands, wanted=wanted, geometry=geometry)
    return kernel.call(wanted, geometry, *operands)


def _with_xla(*operands: Array, wanted: str, geometry: Geometry) -> Array:
    given = {role: array.astype(jnp.float32) for role, array in _given(wanted, operands).items()}
    if wanted == "outputs":
        return as_matmul(given["images"], given["kernel"], geometry.stride)

    def outputs(unknown: Array) -> Array:
        both = given | {wanted: unknown}
        return as_matmul(both["images"], both["kernel"], geometry.stride)

    like = jax.ShapeDtypeStruct(geometry.shape(wanted, len(given["outputs"])), jnp.float32)
    return jax.linear_transpose(outputs, like)(given["outputs"])[0]


def _transpose(cotangent: Any, *operands: Any, wanted: str, **parameters: Any) -> list[Any]:
    known = _given(wanted, operands) | {wanted: ad.instantiate_zeros(cotangent)}

    def solve(role: str) -> Array:
        others = (known[other] for other in ROLES if other != role)
        return _convolution.bind(*others, wanted=role, **parameters)

    given = _given(wanted, operands).items()
    return [solve(role) if ad.is_undefined_primal(value) else None for role, value in given]


def _batch(operands: Any, axes: Any, *, wanted: str, **parameters: Any) -> tuple[Array, int]:
    """The convolution's `vmap` rule: return the batched result and its batch axis, 0.

    Images that share a kernel are merged into one call. Otherwise it loops over the batch.
    """
    bind = functools.partial(_convolution.bind, wanted=wanted, **parameters)
    mapped = {i: jnp.moveaxis(operands[i], ax, 0) for i, ax in enumerate(axes) if ax is not None}

    def one(rows: dict[int, Array]) -> Array:
        return bind(*(rows.get(i, operand) for i, operand in enumerate(operands)))

    if wanted == "kernel" or _given(wanted, axes)["kernel"] is not None:
        return jax.lax.map(one, mapped), 0
    (rows,) = mapped.values()
    result = one(dict.fromkeys(mapped, rows.reshape(-1, *rows.shape[2:])))
    return result.reshape(*rows.shape[:2], *result.shape[1:]), 0


_convolution = primitives.primitive(
    "convolution", _result, _with_kernels, _with_xla, ("wanted", "geometry")
)
ad.defjvp(
    _convolution,
    lambda change, a, b, **parameters: _convolution.bind(change, b, **parameters),
    lambda change, a, b, **parameters: _convolution.bind(a, change, **parameters),
)
ad.primitive_transposes[_convolution] = _transpose
batching.primitive_batchers[_convolution] = _batch
