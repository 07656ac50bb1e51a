"""Primitives that are a kernel of purerl's on a CPU, and XLA's own operations anywhere else."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from purerl._accel.switches import enabled, load_kernel
from purerl.jax_utils import on_cpu
from purerl.types import Array

# Each primitive's form in XLA's own operations, for tools that know no others, such as ONNX's.
PLAIN_FORMS: dict[Primitive, Callable[..., Any]] = {}


def may_use(kernel: Any, *operands: Array) -> bool:
    """Return whether the named CPU kernel may be traced for these arrays.

    Work on a mesh of devices is left to XLA, which knows how the arrays are split.
    """
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in operands)
    suits = on_cpu() and all(mesh.empty for mesh in meshes) and enabled("cpu_kernels")
    return suits and load_kernel(kernel) is not None


def all_float32(*operands: Array) -> bool:
    """Return whether every one of the arrays is float32."""
    return all(jnp.result_type(x) == jnp.float32 for x in operands)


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
        # The kernels exist only in this process, so an exported program cannot have them.
        exporting = context.module_context.lowering_parameters.for_export
        for_cpu = tuple(context.platforms or context.module_context.platforms) == ("cpu",)
        form = with_kernels if for_cpu and not exporting else with_xla
        return mlir.lower_fun(form, multiple_results=several)(context, *operands, **given)

    PLAIN_FORMS[made] = with_xla
    made.def_abstract_eval(result)
    made.def_impl(run_alone)
    mlir.register_lowering(made, lower)
    return made
