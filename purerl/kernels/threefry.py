"""The Threefry-2x32 hash of 20 rounds (Salmon et al., 2011), from which JAX's random bits come."""

import jax
import jax.numpy as jnp
from llvmlite import ir

from purerl.kernels import handlers
from purerl.kernels.loops import INT32, Builder, Int
from purerl.types import Array

NAME = "purerl_threefry"
_VECTOR = ir.VectorType(INT32, 16)
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def hashed(*words: Array) -> list[Array]:
    """The two words of each result, from the two of its key and the two of its counter."""
    handlers.register_variadic(NAME, _write)
    shape = jnp.broadcast_shapes(*map(jnp.shape, words))
    operands = (x if x.size == 1 else jnp.broadcast_to(x, shape) for x in words)
    return list(jax.ffi.ffi_call(NAME, [jax.ShapeDtypeStruct(shape, jnp.uint32)] * 2)(*operands))


def _write(code: Builder, frame: handlers.Frame) -> None:
    (first, size), (second, _) = frame.result(0), frame.result(1)
    operands = []
    with code.if_then(size > 0):
        for array, count in map(frame.operand, range(4)):  # one of a single word stays in place
            repeated = code.variable(code.spread(code.load(array, typ=INT32), _VECTOR.count))
            start = code.either(count > 1, array, code.bitcast(repeated, array.type))
            operands.append((start, code.either(count > 1, 1, 0)))
        wide = size // _VECTOR.count * _VECTOR.count
        for low, high, kind in ((0, wide, _VECTOR), (wide, size, INT32)):
            with code.steps(low, high, getattr(kind, "count", 1)) as index:
                words = [_load(code, array, index * step, kind) for array, step in operands]
                for word, array in zip(_rounds(code, *words), (first, second), strict=True):
                    code.store(word, code.at(array, index, INT32), align=4)


def _load(code: Builder, array: ir.Value, index: Int, kind: ir.Type) -> ir.Value:
    return code.load(code.at(array, index, INT32), typ=kind, align=4)


def _rounds(code: Builder, *words: ir.Value) -> tuple[ir.Value, ir.Value]:
    *key, x, y = words
    key.append(code.xor(code.xor(*key), x.type(_PARITY)))
    x, y = code.add(x, key[0]), code.add(y, key[1])
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = code.add(x, y)
            y = code.xor(x, code.or_(code.shl(y, y.type(bits)), code.lshr(y, y.type(32 - bits))))
        x = code.add(x, key[group % 3])
        y = code.add(code.add(y, key[(group + 1) % 3]), y.type(group))
    return x, y
