"""JAX's own random bits, from one kernel.

On a CPU, JAX writes each draw and each split of a key as a loop, which takes long to compile and
some seventy calls to run.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir

from purerl import fast_paths

_wanted = contextvars.ContextVar("random_bits", default=False)


@contextlib.contextmanager
def by_kernel(wanted: bool = True) -> Iterator[None]:
    """For programs on one device that are compiled within the block. No other is affected."""
    _wrap_jax_rule()
    token = _wanted.set(wanted)
    try:
        yield
    finally:
        _wanted.reset(token)


@functools.cache
def _wrap_jax_rule() -> None:
    try:  # JAX has no public way to the rule that it has now
        from jax._src.interpreters.mlir import _platform_specific_lowerings

        usual = _platform_specific_lowerings["cpu"][threefry2x32_p].rule
    except (ImportError, KeyError, AttributeError):
        return

    def lower(context: Any, *words: Any) -> Any:
        exporting = context.module_context.lowering_parameters.for_export
        if exporting or not (_wanted.get() and fast_paths.enabled("cpu_kernels")):
            return usual(context, *words)
        from purerl.kernels import threefry  # no other device has a need of LLVM

        return mlir.lower_fun(threefry.hashed, multiple_results=True)(context, *words)

    mlir.register_lowering(threefry2x32_p, lower, platform="cpu")
