"""CPU kernels for a sum of squares and for Adam's step, each over all of a pytree's arrays.

Under `vmap` each array holds several groups. The first result or operand gives their number.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from purerl._accel.cpu import ffi
from purerl._accel.cpu.builder import FLOAT, Builder, Int, sum_of_lanes
from purerl.types import Array

SQUARES, ADAM = "purerl_sum_of_squares", "purerl_adam"
_VECTOR = ir.VectorType(FLOAT, 32)
_ADAM_SCALARS = 8


def self_test() -> tuple[Any, Any]:
    """Return the kernels' results and NumPy's, for a sum of squares and Adam's first step."""
    grad, zeros = np.linspace(1, 2, 40, dtype=np.float32), np.zeros(40, np.float32)
    scalars = np.array([1, 1, 0.5, 0.9, 0.99, 0, 10, 100], np.float32)  # weights move by 0.5

    def both(grad: Array, zeros: Array) -> Array:
        stepped = adam(jnp.asarray(scalars), zeros + 1, zeros, zeros, grad)[0]
        return stepped + sum_of_squares([grad], ())

    return jax.jit(both)(grad, zeros), 0.5 + np.square(grad).sum()


def sum_of_squares(leaves: Sequence[Array], lead: tuple[int, ...]) -> Array:
    """Sum the squares of all the arrays by a CPU kernel, keeping leading axes of shape `lead`."""
    ffi.register_variadic(SQUARES, _write_squares)
    return jax.ffi.ffi_call(SQUARES, jax.ShapeDtypeStruct(lead, jnp.float32))(*leaves)


def adam(scalars: Array, *arrays: Array) -> Sequence[Array]:
    """Take Adam's step in place, and return the new parameters, means and variances.

    `arrays` holds all the parameters, then the means, the variances and the gradients. `scalars` is
    the table of `_accel.adam._step`, whose first entry may switch the step off.
    """
    ffi.register_variadic(ADAM, _write_adam)
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays[: len(arrays) // 4 * 3]]
    in_place = {1 + i: i for i in range(len(results))}
    return jax.ffi.ffi_call(ADAM, results, input_output_aliases=in_place)(scalars, *arrays)


def _each_entry(code: Builder, size: Int, write: Callable[[Int, ir.Type], None]) -> None:
    """Emit `write(index, type)` over `size` floats: in vectors of 32, and then the rest singly."""
    wide = size // _VECTOR.count * _VECTOR.count
    for start, stop, step, kind in ((0, wide, _VECTOR.count, _VECTOR), (wide, size, 1, FLOAT)):
        with code.steps(start, stop, step) as index:
            write(index, kind)


def _write_squares(code: Builder, frame: ffi.Frame) -> None:
    result, groups = frame.result(0)
    with code.steps(0, groups) as group:
        sums = {kind: code.variable(kind(None)) for kind in (_VECTOR, FLOAT)}
        with code.steps(0, frame.operands) as leaf:
            array, size = frame.operand(leaf)
            start = code.at(array, size // groups * group)

            def add(index: Int, kind: ir.Type) -> None:
                value = code.load(code.at(start, index), typ=kind, align=4)
                code.store(code.fadd(code.load(sums[kind]), code.fmul(value, value)), sums[kind])

            _each_entry(code, size // groups, add)
        total = code.fadd(sum_of_lanes(code, code.load(sums[_VECTOR])), code.load(sums[FLOAT]))
        code.store(total, code.at(result, group))


def _write_adam(code: Builder, frame: ffi.Frame) -> None:
    table, size = frame.operand(0)
    groups, leaves = size // _ADAM_SCALARS, frame.operands // 4
    with code.steps(0, groups) as group:
        addresses = (code.at(table, group * _ADAM_SCALARS + i) for i in range(_ADAM_SCALARS))
        due, *scalars = (code.load(address, typ=FLOAT) for address in addresses)
        spread = [code.spread(value, _VECTOR.count) for value in scalars]
        with code.if_then(code.fcmp_ordered(">", due, FLOAT(0))), code.steps(0, leaves) as leaf:
            buffers = [frame.result(leaves * i + leaf) for i in range(3)]
            buffers.append(frame.operand(leaves * 3 + leaf + 1))
            share = buffers[0][1] // groups
            starts = [code.at(array, share * group) for array, _ in buffers]

            def step(index: Int, kind: ir.Type) -> None:
                addresses = [code.at(start, index) for start in starts]
                old = [code.load(address, typ=kind, align=4) for address in addresses]
                new = _adam(code, *old, *(scalars if kind == FLOAT else spread))
                for value, address in zip(new, addresses, strict=False):
                    code.store(value, address, align=4)

            _each_entry(code, share, step)


def _adam(code: Builder, *values: ir.Value) -> tuple[ir.Value, ...]:
    param, mean, variance, grad, scale, rate, b1, b2, eps, debias1, debias2 = values
    one = ir.Constant(grad.type, 1.0)

    def moving(old: ir.Value, new: ir.Value, decay: ir.Value) -> ir.Value:
        return code.fadd(code.fmul(code.fsub(one, decay), new), code.fmul(decay, old))

    grad = code.fmul(scale, grad)
    mean, variance = moving(mean, grad, b1), moving(variance, code.fmul(grad, grad), b2)
    name = "llvm.sqrt." + ("f32" if grad.type == FLOAT else f"v{_VECTOR.count}f32")
    spread = code.fadd(code.call_named(name, grad.type, code.fmul(variance, debias2)), eps)
    change = code.fmul(rate, code.fdiv(code.fmul(mean, debias1), spread))
    return code.fsub(param, change), mean, variance
