"""A dense layer's matrix product, as a CPU kernel that skips the zeros which a ReLU leaves.

The primitive multiplies `[G, M, K]` by `[G, K, N]`, and either may lie transposed. Its transposes
are the same primitive, so it has derivatives of every order. G takes up the axes of `vmap`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from purerl.kernels import lowering
from purerl.programs import current_device
from purerl.types import Array

Flags = tuple[bool, bool]

_LEAST_WORK = 2048  # multiply-adds; XLA folds a smaller product into the loops around it


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, of `[..., K]` and `[K, N]`."""
    suits = a.dtype == b.dtype == jnp.float32 and current_device().platform == "cpu"
    if not (suits and a.ndim > 1 and lowering.allowed()):
        return a @ b
    product = _matmul.bind(jax.lax.collapse(a, 0, -1)[None], b[None], transposed=(False, False))
    return product.reshape(*a.shape[:-1], b.shape[-1])


def _result(a: Any, b: Any, transposed: Flags) -> Any:
    shape = a.shape[0], a.shape[1 + transposed[0]], b.shape[2 - transposed[1]]
    return jax.core.ShapedArray(shape, jnp.float32)


def _with_xla(a: Array, b: Array, transposed: Flags) -> Array:
    summed = (2 - transposed[0],), (1 + transposed[1],)
    return jax.lax.dot_general(a, b, (summed, ((0,), (0,))))


def _with_kernels(a: Array, b: Array, transposed: Flags) -> Array:
    depth = a.shape[2 - transposed[0]]
    if depth == 1 or depth * _result(a, b, transposed).size < _LEAST_WORK:
        return _with_xla(a, b, transposed)
    from purerl.kernels import blocks  # no other device has a need of LLVM

    return blocks.multiply(a, b, transposed)


def _transpose(cotangent: Any, a: Any, b: Any, transposed: Flags) -> list[Any]:
    c, (turn_a, turn_b) = ad.instantiate_zeros(cotangent), transposed
    if ad.is_undefined_primal(a):
        pair, flags = ((b, c), (turn_b, True)) if turn_a else ((c, b), (False, not turn_b))
        return [_matmul.bind(*pair, transposed=flags), None]
    pair, flags = ((c, a), (True, turn_a)) if turn_b else ((a, c), (not turn_a, False))
    return [None, _matmul.bind(*pair, transposed=flags)]


def _batch(operands: Any, axes: Any, transposed: Flags) -> tuple[Array, int]:
    """With one B for all, the rows make one taller A. Otherwise there are more groups."""
    if axes[1] is None and not transposed[0]:
        a = jnp.moveaxis(operands[0], axes[0], 1)
        product = _matmul.bind(jax.lax.collapse(a, 1, 3), operands[1], transposed=transposed)
        return product.reshape(*a.shape[:3], product.shape[-1]), 1
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    a, b = (batching.bdim_at_front(x, axis, size) for x, axis in pairs)
    product = _matmul.bind(*(jax.lax.collapse(x, 0, 2) for x in (a, b)), transposed=transposed)
    return product.reshape(*a.shape[:2], *product.shape[1:]), 0


_matmul = lowering.primitive("matmul", _result, _with_kernels, _with_xla, ("transposed",))
ad.defjvp(
    _matmul,
    lambda change, a, b, transposed: _matmul.bind(change, b, transposed=transposed),
    lambda change, a, b, transposed: _matmul.bind(a, change, transposed=transposed),
)
ad.primitive_transposes[_matmul] = _transpose
batching.primitive_batchers[_matmul] = _batch
