"""A gradient's norm and Adam's step, each as one CPU kernel for all of a network's arrays.

XLA would compile and call six loops for every array. Under `vmap` each operand has `lead` further
axes in front. Derivatives are those of the plain forms.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

from purerl.kernels import lowering
from purerl.types import Array

_MOST_ENTRIES = 1_000_000  # XLA shares more among its threads


def suits(leaves: Sequence[Array]) -> bool:
    """Whether these arrays would go through a kernel."""
    return 0 < sum(map(jnp.size, leaves)) <= _MOST_ENTRIES and lowering.takes(*leaves)


def norm(leaves: Sequence[Array]) -> Array:
    """The Euclidean norm of all the arrays together."""
    return jnp.sqrt(_squares.bind(*leaves, lead=0)[0])


def adam_step(scalars: Sequence[Any], *lists: Sequence[Array]) -> list[list[Array]]:
    """The new parameters, means and variances, from `lists` of those and of the gradients.

    Args:
        scalars: Whether to take the step at all, a factor for the gradients, the learning rate,
            β₁, β₂, ε, and the two factors that correct the moments' bias.
    """
    table, count = jnp.stack([jnp.asarray(x, jnp.float32) for x in scalars]), len(lists[0])
    new = _adam.bind(table, *(leaf for leaves in lists for leaf in leaves), lead=0)
    return [new[i * count : (i + 1) * count] for i in range(3)]


def _plain_squares(*leaves: Array, lead: int) -> list[Any]:
    return [sum(jnp.square(x).sum(range(lead, x.ndim)) for x in leaves)]


def _plain_adam(table: Array, *arrays: Array, lead: int) -> list[Array]:
    def step(table: Array, *old: Array) -> list[Array]:
        (due, scale, rate, b1, b2, eps, debias1, debias2), (param, mean, variance, grad) = (
            table,
            old,
        )
        mean = (1 - b1) * (scale * grad) + b1 * mean
        variance = (1 - b2) * (scale * grad) ** 2 + b2 * variance
        param -= rate * (mean * debias1 / (jnp.sqrt(variance * debias2) + eps))
        return [
            jnp.where(due > 0, *pair) for pair in zip((param, mean, variance), old[:3], strict=True)
        ]

    count, each = len(arrays) // 4, step
    for _ in range(lead):
        each = jax.vmap(each)
    new = [each(table, *arrays[i::count]) for i in range(count)]
    return [results[i] for i in range(3) for results in new]


def _squares_kernel(*arrays: Array, lead: int) -> list[Array]:
    from purerl.kernels import leaves  # no other device has a need of LLVM

    return [leaves.sum_of_squares(arrays, arrays[0].shape[:lead])]


def _adam_kernel(*operands: Array, lead: int) -> Sequence[Array]:
    from purerl.kernels import leaves

    return leaves.adam(*operands)


def _primitive(name: str, results: Callable[..., Any], kernel: Any, plain: Any) -> Any:
    made = lowering.primitive(name, results, kernel, plain, ("lead",), several=True)

    def jvp(primals: Any, tangents: Any, lead: int) -> Any:
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(plain, lead=lead), tuple(primals), tangents)

    def batch(operands: Any, axes: Any, lead: int) -> Any:
        found = made.bind(*lowering.in_front(operands, axes), lead=lead + 1)
        return found, [0] * len(found)

    ad.primitive_jvps[made], batching.primitive_batchers[made] = jvp, batch
    return made


def _like(*shapes: tuple[int, ...]) -> list[Any]:
    return [jax.core.ShapedArray(shape, jnp.float32) for shape in shapes]


_squares = _primitive(
    "sum_of_squares", lambda x, *_, lead: _like(x.shape[:lead]), _squares_kernel, _plain_squares
)
_adam = _primitive(
    "adam",
    lambda _, *arrays, lead: _like(*(x.shape for x in arrays[: len(arrays) // 4 * 3])),
    _adam_kernel,
    _plain_adam,
)
