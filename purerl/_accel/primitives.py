"""Helpers for JAX primitives that run a purerl kernel on a CPU, and plain XLA elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from purerl._accel.loading import load_kernel
from purerl.jax_utils import on_cpu
from purerl.system.fast_paths import enabled
from purerl.types import Array

# Each primitive's equivalent in standard JAX operations, for tools such as the ONNX exporter.
PLAIN_FORMS: dict[Primitive, Callable[..., Any]] = {}


def may_use(kernel: Any, *operands: Array) -> bool:
    """Return whether the named kernel is switched on, has loaded, and would run on a CPU.

    Work on a mesh of devices is left to XLA, which knows how the arrays are split.
    """
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in operands)
    suits = on_cpu() and all(mesh.empty for mesh in meshes)
    suits = suits and enabled("cpu_kernels") and enabled(f"{kernel}_kernel")  # type: ignore[arg-type]
    return suits and load_kernel(kernel) is not None


def all_float32(*operands: Array) -> bool:
    """Return whether every one of the arrays is float32."""
    return all(jnp.result_type(x) == jnp.float32 for x in operands)


def batch_axes_first(operands: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
    """Move each operand's `vmap` axis to the front, broadcasting the operands that have none."""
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
    """Return a new primitive that lowers to `with_kernels` on a CPU, and to `with_xla` elsewhere.

    `result` gives the abstract result. All three take the operands and the static `parameters`, and
    return a list if `several` is true. An exported program always gets `with_xla`, which is also
    recorded in `PLAIN_FORMS`.
    """
    made = Primitive(name)
    made.multiple_results = several
    compiled = jax.jit(made.bind, static_argnames=parameters)

    def run_alone(*operands: Any, **given: Any) -> Any:
        with jax.disable_jit(False):  # a kernel can run only in a compiled program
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
