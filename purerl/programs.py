"""Compiled programs, with the compiler options that suit each kind of device."""

import contextlib
import contextvars
import ctypes
import functools
import os
import platform
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from purerl import fast_paths

# By default XLA leaves convolutions and loops out of CUDA graphs, so the host launches each.
_CUDA_GRAPHS = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,CONVOLUTION,WHILE"
    ),
    "xla_gpu_graph_min_graph_size": 1,
    # It turns a scan's slices into copies that the host has to aim, so the loop is in no graph.
    "xla_disable_hlo_passes": "dynamic-slice-annotator",
}

_deterministic = contextvars.ContextVar("deterministic", default=False)
with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def current_device() -> Any:
    """The device on which new arrays and programs are placed."""
    device = jax.default_device.value
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device


def transformed() -> bool:
    """Whether this runs under any of JAX's transformations."""
    return get_opaque_trace_state() != _UNTRANSFORMED


def staged() -> bool:
    """Whether operations are being gathered into a program, as under `jit`, and not run."""
    return transformed() and isinstance(jnp.add(0, 0), jax.core.Tracer)


@contextlib.contextmanager
def repeatable(wanted: bool = True) -> Iterator[None]:
    """If `wanted`, each `Program` in the block gives the same bits on a GPU every time."""
    token = _deterministic.set(wanted or _deterministic.get())
    try:
        yield
    finally:
        _deterministic.reset(token)


def compiler_options(backend: str, effort: int = 1) -> dict[str, Any]:
    if backend == "cpu":
        return {"xla_backend_optimization_level": effort} | _quick_emitters()
    options = dict(_CUDA_GRAPHS) if backend == "gpu" and fast_paths.enabled("cuda_graphs") else {}
    return options | ({"xla_gpu_deterministic_ops": True} if _deterministic.get() else {})


@functools.cache
def _quick_emitters() -> dict[str, Any]:
    """XLA's older emitters compile in half the time. Later releases of it may not have them."""
    options: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
    try:
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options


@functools.cache
def keep_freed_memory() -> None:
    """XLA allocates a program's working memory anew for each call. glibc would hand blocks of an
    image batch's size back to the system, and faulting them in again takes a sixth of the time.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, megabytes in ((trim_threshold, 256), (top_pad, 64), (mmap_threshold, 64)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)


class Program:
    """`jax.jit(function, **options)`, with the `compiler_options` of the device in use.

    On a CPU, `effort` 1 compiles a fifth sooner than XLA's usual, and runs as fast. 0 is for what
    is small and runs once. Within another program, that one's options hold.
    """

    def __init__(self, function: Callable[..., Any], effort: int = 1, **options: Any) -> None:
        self.usual, self._effort = jax.jit(function, **options), effort
        self._with_options = functools.cache(
            lambda items: jax.jit(function, compiler_options=dict(items), **options)
        )

    def jitted(self) -> Any:
        """The function to call here and now. A loop can look it up once."""
        if staged():
            return self.usual
        options = compiler_options(current_device().platform, self._effort)
        return self._with_options(tuple(options.items()))

    def __call__(self, *arguments: Any) -> Any:
        return self.jitted()(*arguments)
