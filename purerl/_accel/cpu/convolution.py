"""CPU kernels for a convolution and its two gradients, as matmuls that read patches in place."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from purerl._accel.convolution import ROLES, Geometry
from purerl._accel.cpu import ffi
from purerl._accel.cpu.builder import BYTE, FLOAT, INT, Builder, MatmulLayout
from purerl.types import Array


def _matmul_layout(wanted: str, geometry: Geometry) -> MatmulLayout:
    """Return the layout of the matmul that computes one image's share of the `wanted` array."""
    patches, values = geometry.offsets()
    features = geometry.features
    output_rows = features * np.arange(len(patches))
    if wanted == "images":  # outputs @ kernel.T, added to the patches
        tile = ffi.tile_for(geometry.size * geometry.channels)
        blocks = np.arange(0, len(values), tile.columns)
        a = output_rows, np.arange(features)
        return MatmulLayout(
            tile, *a, tile.columns, blocks * features, patches, values[blocks], True
        )
    tile = ffi.tile_for(features)
    blocks = np.arange(0, features, tile.columns)
    if wanted == "kernel":  # patches.T @ outputs
        kernel_rows = features * np.arange(len(values))
        return MatmulLayout(tile, values, patches, features, blocks, kernel_rows, blocks, True)
    b = tile.columns, blocks * len(values)  # patches @ kernel
    return MatmulLayout(tile, patches, values, *b, output_rows, blocks, False)


def _write_part(
    wanted: str,
    geometry: Geometry,
    code: Builder,
    buffers: list[ir.Value],
    part: ir.Value,
    start: ir.Value,
    stop: ir.Value,
) -> None:
    """Emit one thread's share of a convolution's `wanted` array, for images `start` to `stop`.

    `buffers` are the two operands, the result and scratch memory for converting uint8 images. For
    the kernel's gradient, each `part` sums its images into a slice of its own.
    """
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
        code.multiply(_matmul_layout(wanted, geometry), a, b, c)


def call(wanted: str, geometry: Geometry, *operands: Array) -> Array:
    """Run a CPU kernel for a convolution's `"outputs"`, or its `"images"` or `"kernel"` gradient.

    `wanted` says which. `operands` are the other two, in the order images, kernel, outputs. The CPU
    kernel is compiled on first use.
    """
    name = "_".join(map(str, ["purerl_convolution", wanted, *geometry]))
    ffi.register(name, 2, 2, functools.partial(_write_part, wanted, geometry))
    a, b = operands[::-1] if wanted == "images" else operands
    if wanted != "kernel":  # make each block of the kernel's columns contiguous
        matrix = b.reshape(-1, geometry.features)
        matrix = matrix.T if wanted == "images" else matrix
        b = matrix.reshape(len(matrix), -1, _matmul_layout(wanted, geometry).tile.columns).swapaxes(
            0, 1
        )
    if geometry.in_bytes:  # for a frame stack, this undoes the torso's own moveaxis
        a = jnp.moveaxis(a, -1, 1)
    parts = min(len(a), max(8, len(a) // 16))
    shape = geometry.shape(wanted, len(a))
    results = (
        jax.ShapeDtypeStruct((parts, *shape) if wanted == "kernel" else shape, jnp.float32),
        jax.ShapeDtypeStruct((parts, a[0].size if geometry.in_bytes else 1), jnp.float32),
    )
    result, _ = jax.ffi.ffi_call(name, results)(a, b)
    return functools.reduce(jnp.add, result) if wanted == "kernel" else result


def self_test() -> tuple[Any, Any]:
    """Return the kernel's result and NumPy's, for a small strided convolution of bytes."""
    random = np.random.default_rng(0)
    images = random.integers(4, size=(3, 4, 4, 2), dtype=np.uint8)
    kernel = random.standard_normal((2, 2, 2, 8), np.float32)
    found = jax.jit(functools.partial(call, "outputs", Geometry(4, 4, 2, 2, 2, 8, True)))
    patches = images.reshape(3, 2, 2, 2, 2, 2)
    return found(images, kernel), np.einsum("byixjc,ijcf->byxf", patches, kernel)
