"""A replay as `.npy` files, moved a block at a time: Orbax would need twice its size in memory."""

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from purerl.store import trees
from purerl.types import Array, PyTree

BLOCK_BYTES = 32 << 20


def write(folder: Path, tree: PyTree) -> None:
    folder.mkdir(parents=True)
    for name, leaf in trees.by_name({"replay": tree}).items():
        with (folder / f"{name}.npy").open("wb") as file:
            header = {"descr": leaf.dtype.str, "fortran_order": False, "shape": leaf.shape}
            np.lib.format.write_array_header_1_0(file, header)
            for block in _blocks(leaf):
                data = block.reshape(-1).view(np.uint8)
                if data.any():
                    file.write(data.data)
                else:  # what a young replay has not reached takes no room on the disk
                    file.seek(len(data), os.SEEK_CUR)
            file.truncate()


def read(folder: Path, empty: PyTree) -> PyTree:
    """What `write` stored, in the memory of `empty`, which is spent."""
    leaves = []
    for name, leaf in trees.by_name({"replay": empty}).items():
        if name == "replay-goal_rewards" and not (folder / f"{name}.npy").exists():
            leaves.append(leaf)  # format 1 had none, and the next episodes fill it in
            continue
        with (folder / f"{name}.npy").open("rb") as file:
            np.lib.format.read_magic(file)
            trees.check_shape(
                name, np.lib.format.read_array_header_1_0(file)[0], leaf.shape, folder
            )
            if leaf.nbytes <= BLOCK_BYTES:
                leaf = jax.numpy.array(np.fromfile(file, leaf.dtype).reshape(leaf.shape))
            else:
                for start, rows in _spans(leaf):
                    block = np.fromfile(file, leaf.dtype, rows * math.prod(leaf.shape[1:]))
                    block = block.reshape(rows, *leaf.shape[1:])
                    leaf = _put(leaf, block, start).block_until_ready()
        leaves.append(leaf)
    return jax.tree.unflatten(jax.tree.structure(empty), leaves)


def _spans(leaf: Array) -> list[tuple[int, int]]:
    rows = max(BLOCK_BYTES * len(leaf) // leaf.nbytes, 1)
    return [(start, min(rows, len(leaf) - start)) for start in range(0, len(leaf), rows)]


def _blocks(leaf: Array) -> Iterator[np.ndarray]:
    if leaf.nbytes <= BLOCK_BYTES:
        yield np.array(leaf)  # a copy: a view would keep the buffer from being donated
    else:
        yield from (np.asarray(_take(leaf, start, rows)) for start, rows in _spans(leaf))


@functools.partial(jax.jit, static_argnames="rows")
def _take(leaf: Array, start: int, rows: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(leaf, start, rows)


@functools.partial(jax.jit, donate_argnames="leaf")
def _put(leaf: Array, block: np.ndarray, start: int) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(leaf, block, start, 0)
