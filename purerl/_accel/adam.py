"""A gradient's norm and Adam's step, each as one CPU kernel for all of a network's arrays.

XLA would compile and call six loops for every array. Under `vmap` each operand has `lead` extra
leading axes. Derivatives are taken through the plain JAX forms.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.interpreters import ad, batching

from purerl._accel import primitives
from purerl._accel.loading import load_kernel
from purerl.types import Array, PyTree

_MOST_ENTRIES = 1_000_000  # XLA spreads larger arrays over its threads


def global_norm(tree: PyTree) -> Array:
    """Return the Euclidean norm of all of a tree's arrays together, as a scalar."""
    leaves = jax.tree.leaves(tree)
    return jnp.sqrt(_squares.bind(*leaves, lead=0)[0]) if _suits(leaves) else optax.tree.norm(tree)


def adam_step(
    params: PyTree,
    opt_state: PyTree,
    grads: PyTree,
    scalars: tuple[Any, Any, Any, Any, Any],
    is_due: Callable[[str | None], Array],
    moving: Array,
) -> tuple[PyTree, PyTree] | None:
    """Return the parameters and optimiser state after one Adam step, computed by a CPU kernel.

    The step equals `optax.adam`'s. The result is None if the kernel cannot be used on these arrays.

    Args:
        scalars: A factor for the gradients, the learning rate, β₁, β₂ and ε.
        is_due: Returns whether the `optax.partition` group with a given label is updated this step.
        moving: Whether any parameter is updated in this step.
    """
    # The kernel checks no size, and a user may bring the state of another network or optimiser.
    adams = list(filter(_is_adam, jax.tree.leaves(opt_state, _is_adam)))
    kinds = [params], [grads], [x.mu for x in adams], [x.nu for x in adams]
    shapes = [
        {path: jnp.shape(x) for tree in trees for path, x in jax.tree.leaves_with_path(tree)}
        for trees in kinds
    ]
    if any(x != shapes[0] for x in shapes) or not all(_suits(jax.tree.leaves(x)) for x in kinds):
        return None
    paths, structure = jax.tree.flatten_with_path(params)
    weights, gradients = dict(paths), dict(jax.tree.leaves_with_path(grads))

    def advance(path: tuple[Any, ...], node: Any) -> Any:
        if not _is_adam(node):  # the update counter of a delayed parameter group
            return node + moving
        due = moving & is_due(getattr(path[1], "key", None) if path[1:] else None)
        count, own = optax.safe_increment(node.count), dict(jax.tree.leaves_with_path(node.mu))
        debias = (1 / (1 - decay**count) for decay in scalars[2:4])
        new, *moments = _step(
            (due, *scalars, *debias),
            [weights[name] for name in own],
            *map(jax.tree.leaves, (node.mu, node.nu)),
            [gradients[name] for name in own],
        )
        weights.update(zip(own, new, strict=True))
        mean, variance = (jax.tree.unflatten(jax.tree.structure(node.mu), x) for x in moments)
        return optax.ScaleByAdamState(jnp.where(due, count, node.count), mean, variance)

    opt_state = jax.tree.map_with_path(advance, opt_state, is_leaf=_is_adam)
    return jax.tree.unflatten(structure, weights.values()), opt_state


def _suits(leaves: Sequence[Array]) -> bool:
    fits = 0 < sum(map(jnp.size, leaves)) <= _MOST_ENTRIES and primitives.all_float32(*leaves)
    return fits and primitives.may_use("adam", *leaves)


def _is_adam(node: Any) -> bool:
    return isinstance(node, optax.ScaleByAdamState)


def _step(scalars: Sequence[Any], *lists: Sequence[Array]) -> list[list[Array]]:
    """Take one Adam step, and return three lists: the new parameters, means and variances.

    `lists` holds the old ones in that order, and then the gradients.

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
    if not (kernel := load_kernel("adam")):
        return _plain_squares(*arrays, lead=lead)
    return [kernel.sum_of_squares(arrays, arrays[0].shape[:lead])]


def _adam_kernel(*operands: Array, lead: int) -> Sequence[Array]:
    kernel = load_kernel("adam")
    return kernel.adam(*operands) if kernel else _plain_adam(*operands, lead=lead)


def _primitive(name: str, results: Callable[..., Any], kernel: Any, plain: Any) -> Any:
    made = primitives.primitive(name, results, kernel, plain, ("lead",), several=True)

    def jvp(primals: Any, tangents: Any, lead: int) -> Any:
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(plain, lead=lead), tuple(primals), tangents)

    def batch(operands: Any, axes: Any, lead: int) -> Any:
        found = made.bind(*primitives.batch_axes_first(operands, axes), lead=lead + 1)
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
