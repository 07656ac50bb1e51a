"""A simulator's step, wrapped so that programs which contain it are quick to call.

JAX dispatches a program with a declared effect through Python, at about 2 ms a call here. This
primitive declares none to JAX, while XLA still sees the calls as side effects and neither
drops nor repeats them. The handle, which each step takes and returns, keeps them in order.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from purerl.types import Array, PyTree

_step = Primitive("simulator_step")
_step.multiple_results = True
_step.def_abstract_eval(lambda *_, call, results: results)
mlir.register_lowering(_step, lambda ctx, *args, call, results: mlir.lower_fun(call)(ctx, *args))


def stage(step: Callable[[Array, Array], PyTree], handle: Array, action: Array) -> PyTree:
    """`step(handle, action)`, within a program that is being traced."""
    step = jax.jit(step)  # traced once, for the shapes and for the lowering
    shapes, structure = jax.tree.flatten(jax.eval_shape(step, handle, action))
    results = tuple(jax.core.ShapedArray(shape.shape, shape.dtype) for shape in shapes)

    def call(*args: Array) -> list[Any]:
        return jax.tree.leaves(step(*args))

    return jax.tree.unflatten(structure, _step.bind(handle, action, call=call, results=results))
