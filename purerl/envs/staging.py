"""A simulator's step, wrapped so that programs which contain it are quick to call.

JAX dispatches a program with a declared effect through Python, at about 2 ms a call here. This
primitive declares none to JAX, while XLA still sees the calls as side effects and neither
drops nor repeats them. The handle, which each step takes and returns, keeps them in order.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from purerl.types import Array, PyTree

FAILED = 255  # in every byte of the handle of a relayed step that has raised

_relayed = contextvars.ContextVar("relayed", default=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Relay:
    """A simulator's `step(handle, action)`. A program knows only the numbers of its `slots`."""

    step: Callable[[Array, Array], PyTree]
    slots: tuple[int, ...]
    simulator: Any

    def __call__(self, handle: Array, action: Array) -> PyTree:
        return self.step(handle, action)

    def __reduce__(self) -> Any:
        return tuple, (self.slots,)


def _lower(context: Any, *operands: Any, call: Any, results: Any, owner: Any) -> Any:
    context.module_context.add_keepalive(owner)  # and so its simulator
    return mlir.lower_fun(call)(context, *operands)


_step = Primitive("simulator_step")
_step.multiple_results = True
_step.def_abstract_eval(lambda *_, call, results, owner: results)
mlir.register_lowering(_step, _lower)


def stage(step: Callable[[Array, Array], PyTree], handle: Array, action: Array) -> PyTree:
    """`step(handle, action)`, within a program that is being traced."""
    jitted = jax.jit(step)  # traced once, for the shapes and for the lowering
    shapes, structure = jax.tree.flatten(jax.eval_shape(jitted, handle, action))
    results = tuple(jax.core.ShapedArray(shape.shape, shape.dtype) for shape in shapes)

    def call(*args: Array) -> list[Any]:
        return jax.tree.leaves(jitted(*args))

    found = _step.bind(handle, action, call=call, results=results, owner=step)
    return jax.tree.unflatten(structure, found)


@contextlib.contextmanager
def relaying() -> Iterator[None]:
    """Steps that are traced within the block go through `kernels.relay`, on a CPU.

    There one that raises does not end its program. It sets its handle to `FAILED`, and leaves the
    error as its environment's `failure`.
    """
    token = _relayed.set(True)
    try:
        yield
    finally:
        _relayed.reset(token)


def is_relayed() -> bool:
    return _relayed.get()
