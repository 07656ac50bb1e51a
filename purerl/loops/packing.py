"""Pytrees as a few arrays. A call to a program costs the host time for each array in or out."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purerl.programs import Program
from purerl.types import Array, PyTree

_LARGEST_JOINED = 8192  # elements; copying a larger array would cost more than passing it


class _Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


@dataclasses.dataclass(frozen=True, eq=False)
class _Layout:
    """Equal layouts are one object, so that `jit` compares them at no cost.

    Attributes:
        leaves: For each of the tree's, None if it is kept apart.
    """

    structure: Any
    leaves: tuple[_Leaf | None, ...]


_layout = functools.lru_cache(256)(_Layout)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A pytree whose small leaves lie end to end, in one array for each dtype."""

    joined: tuple[Array, ...]
    apart: tuple[Any, ...]
    layout: _Layout = dataclasses.field(metadata={"static": True})

    @property
    def joins(self) -> bool:
        return bool(self.joined)


def pack(*trees: PyTree, join: bool = True) -> list[Packed]:
    """Each tree packed, in or out of a program. Large leaves are never copied."""
    layouts, small, apart = [], [], []
    for tree in trees:
        leaves, structure = jax.tree.flatten(tree)
        kinds = tuple(_Leaf(x.shape, x.dtype) if join and _is_small(x) else None for x in leaves)
        layouts.append(_layout(structure, kinds))
        small.append([x for x, kind in zip(leaves, kinds, strict=True) if kind])
        apart.append(tuple(x for x, kind in zip(leaves, kinds, strict=True) if not kind))
    joined = _join(small) if any(small) else [()] * len(trees)
    return list(map(Packed, joined, apart, layouts))


def unpack(*packed: Packed) -> list[PyTree]:
    """Undo `pack`."""
    joined, layouts = [each.joined for each in packed], tuple(each.layout for each in packed)
    small = _split(joined, layouts) if any(joined) else [()] * len(packed)
    trees = []
    for each, layout, own in zip(packed, layouts, map(iter, small), strict=True):
        apart = iter(each.apart)
        leaves = [next(own if kind else apart) for kind in layout.leaves]
        trees.append(jax.tree.unflatten(layout.structure, leaves))
    return trees


def _is_small(leaf: Any) -> bool:
    """Keys and weakly typed numbers stay apart, since a slice of an array would be neither."""
    if not isinstance(leaf, jax.Array | np.ndarray) or not isinstance(leaf.dtype, np.dtype):
        return False
    return leaf.size <= _LARGEST_JOINED and not getattr(leaf, "weak_type", False)


def _by_dtype(leaves: list[Any]) -> list[list[int]]:
    dtypes = dict.fromkeys(leaf.dtype for leaf in leaves)
    return [[i for i, leaf in enumerate(leaves) if leaf.dtype == dtype] for dtype in dtypes]


@functools.partial(Program, effort=0)
def _join(trees: list[list[Array]]) -> list[tuple[Array, ...]]:
    return [
        tuple(
            jnp.concatenate([leaves[i].reshape(-1) for i in group]) for group in _by_dtype(leaves)
        )
        for leaves in trees
    ]


@functools.partial(Program, effort=0, static_argnums=1)
def _split(trees: list[tuple[Array, ...]], layouts: tuple[_Layout, ...]) -> list[list[Array]]:
    results = []
    for joined, layout in zip(trees, layouts, strict=True):
        kinds, leaves = [kind for kind in layout.leaves if kind], {}
        for array, group in zip(joined, _by_dtype(kinds), strict=True):
            start = 0
            for i in group:
                stop = start + math.prod(kinds[i].shape)
                leaves[i], start = (
                    jax.lax.slice(array, [start], [stop]).reshape(kinds[i].shape),
                    stop,
                )
        results.append([leaves[i] for i in range(len(kinds))])
    return results


class Rows:
    """A tree of `[B, ...]` arrays from the host as one array of bytes `[B, N]`, for one upload."""

    def __init__(self, like: PyTree) -> None:
        leaves, self._structure = jax.tree.flatten(like)
        self._row = np.dtype([(str(i), x.dtype, x.shape[1:]) for i, x in enumerate(leaves)])

    def to_bytes(self, tree: PyTree) -> np.ndarray:
        leaves = jax.tree.leaves(tree)
        rows = np.empty(len(leaves[0]), self._row)
        for name, leaf in zip(self._row.names or (), leaves, strict=True):
            rows[name] = leaf
        return rows.view(np.uint8).reshape(len(rows), -1)

    def from_bytes(self, rows: Array) -> PyTree:
        """Within a program."""
        leaves = []
        for field, start, *_ in (self._row.fields or {}).values():
            leaf = rows[:, start : start + field.itemsize].view(field.base)
            leaves.append(leaf.reshape(len(rows), *field.shape))
        return jax.tree.unflatten(self._structure, leaves)
