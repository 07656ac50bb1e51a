"""Primitives that are a kernel of purerl's on a CPU, and XLA's own operations anywhere else."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from purerl import fast_paths
from purerl.programs import current_device
from purerl.types import Array

_portable = contextvars.ContextVar("portable", default=False)


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """What is traced within the block has only operations that an ONNX converter knows."""
    token = _portable.set(True)
    try:
        yield
    finally:
        _portable.reset(token)


def is_portable() -> bool:
    return _portable.get()


def allowed(*operands: Array) -> bool:
    """Whether a kernel may be traced. Work on a mesh is left to XLA, which knows how it lies."""
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in operands)
    on_mesh = not all(mesh.empty for mesh in meshes)
    return fast_paths.enabled("cpu_kernels") and not on_mesh and not is_portable()


def takes(*operands: Array) -> bool:
    """Whether a kernel may be traced for these arrays, here and now."""
    single = all(jnp.result_type(x) == jnp.float32 for x in operands)
    return single and current_device().platform == "cpu" and allowed(*operands)


def in_front(operands: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """For a batching rule: each operand with the axis of `vmap` as its first."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return [batching.bdim_at_front(x, axis, size) for x, axis in pairs]


def primitive(
    name: str,
    result: Callable[..., Any],
    with_kernels: Callable[..., Any],
    with_xla: Callable[..., Any],
    parameters: Sequence[str],
    several: bool = False,
) -> Primitive:
    """One whose `result` has that shape and type. Each function takes operands and `parameters`,
    and returns a list if there are `several` results.
    """
    made = Primitive(name)
    made.multiple_results = several
    compiled = jax.jit(made.bind, static_argnames=parameters)

    def run_alone(*operands: Any, **given: Any) -> Any:
        with jax.disable_jit(False):  # a kernel only exists compiled
            return compiled(*operands, **given)

    def lower(context: Any, *operands: Any, **given: Any) -> Any:
        # The kernels exist only in this process.
        exporting = context.module_context.lowering_parameters.for_export
        on_cpu = tuple(context.platforms or context.module_context.platforms) == ("cpu",)
        form = with_kernels if on_cpu and not exporting else with_xla
        return mlir.lower_fun(form, multiple_results=several)(context, *operands, **given)

    made.def_abstract_eval(result)
    made.def_impl(run_alone)
    mlir.register_lowering(made, lower)
    return made
