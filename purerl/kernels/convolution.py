"""An unpadded convolution and its two gradients, as CPU kernels that copy no patches.

Images `[B, H, W, C]`, a kernel `[S, S, C, F]` and outputs `[B, H', W', F]` play three roles. Any
one is linear in each of the other two, and its transposes are the other two. So one primitive,
which is told the role that is wanted, has derivatives of every order.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from purerl.kernels import lowering
from purerl.kernels.geometry import ROLES, Geometry
from purerl.types import Array

Plain = Callable[[Array, Array, int], Array]


def suits(x: Array, kernel: Array) -> bool:
    """Whether `convolve` takes these."""
    dtypes = x.dtype in (jnp.float32, jnp.uint8) and kernel.dtype == jnp.float32
    fits = len(x) > 0 and min(x.shape[1:3]) >= len(kernel) and kernel.shape[-1] % 8 == 0
    return dtypes and fits and lowering.allowed(x, kernel)


def convolve(x: Array, kernel: Array, stride: int, plain: Plain) -> Array:
    """`plain(x, kernel, stride)`, which an exported program gets in place of the kernels.

    uint8 images count as the numbers that they hold.
    """
    _, height, width, channels = x.shape
    size, features = len(kernel), kernel.shape[-1]
    geometry = Geometry(height, width, channels, size, stride, features, x.dtype == jnp.uint8)
    return _convolution.bind(x, kernel, wanted="outputs", geometry=geometry, plain=plain)


def _given(wanted: str, operands: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip((role for role in ROLES if role != wanted), operands, strict=True))


def _result(*operands: Any, wanted: str, geometry: Geometry, plain: Plain) -> Any:
    given = _given(wanted, operands)
    batch = given["outputs" if wanted == "images" else "images"].shape[0]
    return jax.core.ShapedArray(geometry.shape(wanted, batch), jnp.float32)


def _with_kernels(*operands: Array, wanted: str, geometry: Geometry, plain: Plain) -> Array:
    from purerl.kernels import products  # no other device has a need of LLVM

    return products.call(wanted, geometry, *operands)


def _with_xla(*operands: Array, wanted: str, geometry: Geometry, plain: Plain) -> Array:
    given = {role: array.astype(jnp.float32) for role, array in _given(wanted, operands).items()}
    if wanted == "outputs":
        return plain(given["images"], given["kernel"], geometry.stride)

    def outputs(unknown: Array) -> Array:
        both = given | {wanted: unknown}
        return plain(both["images"], both["kernel"], geometry.stride)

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


_convolution = lowering.primitive(
    "convolution", _result, _with_kernels, _with_xla, ("wanted", "geometry", "plain")
)
ad.defjvp(
    _convolution,
    lambda change, a, b, **parameters: _convolution.bind(change, b, **parameters),
    lambda change, a, b, **parameters: _convolution.bind(a, change, **parameters),
)
ad.primitive_transposes[_convolution] = _transpose
batching.primitive_batchers[_convolution] = _batch
