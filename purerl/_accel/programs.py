"""`jax.jit` with the compiler options that suit each kind of device."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax

from purerl._accel.loading import run_apart
from purerl.jax_utils import current_device, staged
from purerl.system.fast_paths import enabled

# By default XLA leaves convolutions and loops out of CUDA graphs, so the host launches each.
_CUDA_GRAPHS = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,CONVOLUTION,WHILE"
    ),
    "xla_gpu_graph_min_graph_size": 1,
    # This pass turns a scan's slices into host-driven copies, which keep the loop out of a graph.
    "xla_disable_hlo_passes": "dynamic-slice-annotator",
}

# XLA's older emitters compile in half the time. Later releases of it do not have them.
_QUICK_EMITTERS = {"xla_cpu_use_fusion_emitters": False}


def compiler_options(backend: str, deterministic: bool = False) -> dict[str, Any]:
    """Return XLA's options for a program on that kind of device, less any that XLA refuses.

    They are quicker emitters on a CPU, and CUDA graphs and `deterministic` operations on a GPU.
    """
    if backend == "cpu":
        quick = enabled("quick_emitters") and _accepts(backend, *_QUICK_EMITTERS.items())
        return dict(_QUICK_EMITTERS) if quick else {}
    graphs = backend == "gpu" and enabled("cuda_graphs")
    options = _CUDA_GRAPHS if graphs and _accepts(backend, *_CUDA_GRAPHS.items()) else {}
    # The user has asked for this one, so a release of XLA that lacks it has to raise.
    return options | ({"xla_gpu_deterministic_ops": True} if deterministic else {})


@functools.cache
def _accepts(backend: str, *options: tuple[str, Any]) -> bool:
    """Return whether a test loop runs correctly with these XLA options. On a GPU, warn if not."""

    def count() -> jax.Array:
        return jax.lax.fori_loop(0, 3, lambda _, total: total + 1, 0)

    try:
        works = run_apart(jax.jit(count, compiler_options=dict(options)), current_device()) == 3
    except jax.errors.JaxRuntimeError:
        works = False
    if not works and backend == "gpu":
        text = "This XLA refuses purerl's options for CUDA graphs, so it keeps its own defaults."
        warnings.warn(text, stacklevel=1)
    return bool(works)


class Program:
    """`jax.jit(function, **options)`, with the `compiler_options` of the device in use.

    Inside another `jit`, the options of that one apply.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.usual = jax.jit(function, **options)
        self._with_options = functools.cache(
            lambda items: jax.jit(function, compiler_options=dict(items), **options)
        )

    def jitted(self, deterministic: bool = False) -> Any:
        """Return the function, jitted with the options for the device in use.

        With `deterministic`, results are bitwise reproducible on a GPU too, which is slower. Inside
        another `jit` it has no options.
        """
        if staged():
            return self.usual
        options = compiler_options(current_device().platform, deterministic)
        return self._with_options(tuple(options.items()))

    def __call__(self, *arguments: Any, deterministic: bool = False) -> Any:
        return self.jitted(deterministic)(*arguments)
