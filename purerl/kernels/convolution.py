"""An unpadded convolution and its two gradients, as CPU kernels that copy no patches.

Images `[B, H, W, C]`, a kernel `[S, S, C, F]` and outputs `[B, H', W', F]` play three roles. Any
one is linear in each of the other two, and its transposes are the other two. So one primitive,
which is told the role that is wanted, has derivatives of every order.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from llvmlite import ir

from purerl import fast_paths
from purerl.kernels import handlers
from purerl.kernels.loops import BYTE, FLOAT, INT, Builder, Product
from purerl.types import Array

ROLES = ("images", "kernel", "outputs")

Plain = Callable[[Array, Array, int], Array]


class Geometry(NamedTuple):
    """Of one image and its convolution. Images `in_bytes` are uint8, and lie as `[C, H, W]`."""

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
        """Where each patch starts in an image, and where each of its values lies from there."""
        index = np.arange(self.height * self.width * self.channels)
        if self.in_bytes:
            index = index.reshape(self.channels, self.height, self.width).transpose(1, 2, 0)
        index = index.reshape(self.height, self.width, self.channels)
        _, rows, columns, _ = self.shape("outputs", 1)
        starts = index[:: self.stride, :: self.stride, 0][:rows, :columns]
        return starts.reshape(-1), index[: self.size, : self.size].reshape(-1)


def suits(x: Array, kernel: Array) -> bool:
    """Whether `convolve` takes these. Work on a mesh is left to XLA, which knows how it lies."""
    dtypes = x.dtype in (jnp.float32, jnp.uint8) and kernel.dtype == jnp.float32
    fits = len(x) > 0 and min(x.shape[1:3]) >= len(kernel) and kernel.shape[-1] % 8 == 0
    return (
        fast_paths.enabled("cpu_kernels")
        and dtypes
        and fits
        and jax.sharding.get_abstract_mesh().empty
    )


def convolve(x: Array, kernel: Array, stride: int, plain: Plain) -> Array:
    """`plain(x, kernel, stride)`, which an exported program gets in place of the kernels.

    uint8 images count as the numbers that they hold.
    """
    geometry = Geometry(*x.shape[1:], len(kernel), stride, kernel.shape[-1], x.dtype == jnp.uint8)  # type: ignore[call-arg, arg-type]
    return _convolution.bind(x, kernel, wanted="outputs", geometry=geometry, plain=plain)


def _given(wanted: str, operands: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip((role for role in ROLES if role != wanted), operands, strict=True))


def _result(*operands: Any, wanted: str, geometry: Geometry, plain: Plain) -> Any:
    given = _given(wanted, operands)
    batch = given.get("images", given.get("outputs")).shape[0]
    return jax.core.ShapedArray(geometry.shape(wanted, batch), jnp.float32)


def _product(wanted: str, geometry: Geometry) -> Product:
    """What one image adds to the result."""
    patches, values = geometry.offsets()
    features = geometry.features
    output_rows = features * np.arange(len(patches))
    if wanted == "images":  # outputs @ kernel.T, added to the patches
        tile = handlers.tile_for(geometry.size * geometry.channels)
        blocks = np.arange(0, len(values), tile.columns)
        a = output_rows, np.arange(features)
        return Product(tile, *a, tile.columns, blocks * features, patches, values[blocks], True)
    tile = handlers.tile_for(features)
    blocks = np.arange(0, features, tile.columns)
    if wanted == "kernel":  # patches.T @ outputs
        kernel_rows = features * np.arange(len(values))
        return Product(tile, values, patches, features, blocks, kernel_rows, blocks, True)
    b = tile.columns, blocks * len(values)  # patches @ kernel
    return Product(tile, patches, values, *b, output_rows, blocks, False)


def _write_part(
    wanted: str,
    geometry: Geometry,
    code: Builder,
    buffers: list[ir.Value],
    part: ir.Value,
    start: ir.Value,
    stop: ir.Value,
) -> None:
    """The code for the images from `start` to `stop`. Each part sums a kernel of its own."""
    a, b, result, scratch = buffers
    sizes = {role: math.prod(geometry.shape(role, 1)) for role in ROLES}

    def row(array: ir.Value, index: ir.Value, role: str, kind: ir.Type = FLOAT) -> ir.Value:
        return code.at(array, code.mul(index, INT(sizes[role])), kind)

    if wanted == "kernel":
        c = row(result, part, "kernel")
        code.fill_with_zeros(c, sizes["kernel"])
    with code.loop(start, stop) as image:
        if wanted == "kernel":
            b = row(b, image, "outputs")
        else:
            c = row(result, image, wanted)
        if wanted == "images":
            a = row(a, image, "outputs")
            code.fill_with_zeros(c, sizes["images"])
        elif geometry.in_bytes:
            pixels, a = row(a, image, "images", BYTE), row(scratch, part, "images")
            code.bytes_to_floats(pixels, a, sizes["images"])
        else:
            a = row(a, image, "images")
        code.multiply(_product(wanted, geometry), a, b, c)


def _with_kernels(*operands: Array, wanted: str, geometry: Geometry, plain: Plain) -> Array:
    name = "_".join(map(str, ["purerl_convolution", wanted, *geometry]))
    handlers.register(name, 2, 2, functools.partial(_write_part, wanted, geometry))
    a, b = operands[::-1] if wanted == "images" else operands
    if wanted != "kernel":  # each block of the kernel's columns in one piece, for the cache
        matrix = b.reshape(-1, geometry.features)
        matrix = matrix.T if wanted == "images" else matrix
        b = matrix.reshape(len(matrix), -1, _product(wanted, geometry).tile.columns).swapaxes(0, 1)
    if geometry.in_bytes:  # for a stack of frames, this only undoes the torso's move
        a = jnp.moveaxis(a, -1, 1)
    parts = min(len(a), max(8, len(a) // 16))
    shape = geometry.shape(wanted, len(a))
    results = (
        jax.ShapeDtypeStruct((parts, *shape) if wanted == "kernel" else shape, jnp.float32),
        jax.ShapeDtypeStruct((parts, a[0].size if geometry.in_bytes else 1), jnp.float32),
    )
    result, _ = jax.ffi.ffi_call(name, results)(a, b)
    return functools.reduce(jnp.add, result) if wanted == "kernel" else result


def _with_xla(*operands: Array, wanted: str, geometry: Geometry, plain: Plain) -> Array:
    given = {role: array.astype(jnp.float32) for role, array in _given(wanted, operands).items()}
    if wanted == "outputs":
        return plain(given["images"], given["kernel"], geometry.stride)

    def outputs(unknown: Array) -> Array:
        both = given | {wanted: unknown}
        return plain(both["images"], both["kernel"], geometry.stride)

    like = jax.ShapeDtypeStruct(geometry.shape(wanted, len(given["outputs"])), jnp.float32)
    return jax.linear_transpose(outputs, like)(given["outputs"])[0]


def _lower(context: Any, *operands: Any, **parameters: Any) -> Any:
    # The kernels exist only in this process.
    exporting = context.module_context.lowering_parameters.for_export
    on_cpu = tuple(context.platforms or context.module_context.platforms) == ("cpu",)
    form = _with_kernels if on_cpu and not exporting else _with_xla
    return mlir.lower_fun(form, multiple_results=False)(context, *operands, **parameters)


def _transpose(cotangent: Any, *operands: Any, wanted: str, **parameters: Any) -> list[Any]:
    known = _given(wanted, operands) | {wanted: ad.instantiate_zeros(cotangent)}

    def solve(role: str) -> Array:
        others = (known[other] for other in ROLES if other != role)
        return _convolution.bind(*others, wanted=role, **parameters)

    given = _given(wanted, operands).items()
    return [solve(role) if ad.is_undefined_primal(value) else None for role, value in given]


def _batch(operands: Any, axes: Any, *, wanted: str, **parameters: Any) -> tuple[Array, int]:
    """With one kernel for all, the images make one larger batch. Several kernels take turns."""
    bind = functools.partial(_convolution.bind, wanted=wanted, **parameters)
    mapped = {i: jnp.moveaxis(operands[i], ax, 0) for i, ax in enumerate(axes) if ax is not None}

    def one(rows: dict[int, Array]) -> Array:
        return bind(*(rows.get(i, operand) for i, operand in enumerate(operands)))

    if wanted == "kernel" or _given(wanted, axes)["kernel"] is not None:
        return jax.lax.map(one, mapped), 0
    (rows,) = mapped.values()
    result = one(dict.fromkeys(mapped, rows.reshape(-1, *rows.shape[2:])))
    return result.reshape(*rows.shape[:2], *result.shape[1:]), 0


def _run_alone(*operands: Array, **parameters: Any) -> Array:
    with jax.disable_jit(False):  # a kernel only exists compiled
        return _compiled(*operands, **parameters)


_convolution = Primitive("convolution")
_compiled = jax.jit(_convolution.bind, static_argnames=("wanted", "geometry", "plain"))
_convolution.def_abstract_eval(_result)
_convolution.def_impl(_run_alone)
mlir.register_lowering(_convolution, _lower)
ad.defjvp(
    _convolution,
    lambda change, a, b, **parameters: _convolution.bind(change, b, **parameters),
    lambda change, a, b, **parameters: _convolution.bind(a, change, **parameters),
)
ad.primitive_transposes[_convolution] = _transpose
batching.primitive_batchers[_convolution] = _batch
