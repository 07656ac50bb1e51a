"""Train states, replay buffers and specs as named arrays and JSON.

Arrays are named by their path in the pytree, so files do not depend on Python classes. Orbax writes
them, except for a replay buffer, for which it would need twice the buffer's size in memory.
"""

import contextlib
import dataclasses
import functools
import importlib
import logging
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purerl import masks
from purerl.agents import Agent, TrainState
from purerl.errors import InputError, Unsaved
from purerl.normalizers import Moments, RewardRange
from purerl.optimizers import SGD
from purerl.store.files import DamagedError
from purerl.store.migrations import migrate_arrays, migrate_height_axis, migrate_obs_moments
from purerl.system.streams import native_threads_muted
from purerl.types import Array, Part, Player, PyTree, Spec

BLOCK_BYTES = 32 << 20
_OF_A_DATASET = "replay-data-"


def by_name(tree: PyTree) -> dict[str, Any]:
    """Return the leaves of a pytree, keyed by their paths joined with "-"."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host(tree: PyTree) -> dict[str, np.ndarray]:
    """Return the leaves of a pytree as NumPy arrays by name, with PRNG keys as their raw bits."""
    leaves = by_name(tree).items()
    return jax.device_get({k: jax.random.key_data(v) if is_key(v) else v for k, v in leaves})


def fill(template: PyTree, saved: Mapping[str, Any], source: object) -> PyTree:
    """Return a pytree like `template` whose leaves are the `saved` arrays of the same names.

    The leaves of `template` may be arrays or only shapes. The result is on the default device. A
    missing array or a wrong shape raises an `InputError` that names `source`.
    """
    leaves = []
    for name, leaf in by_name(template).items():
        wanted = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
        found = saved.get(name, np.zeros(wanted.shape) if 0 in wanted.shape else None)
        check_shape(name, None if found is None else np.shape(found), wanted.shape, source)
        value = jax.device_put(np.asarray(found, wanted.dtype))
        leaves.append(jax.random.wrap_key_data(value) if is_key(leaf) else value)
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def check_shape(name: str, found: Any, wanted: tuple[int, ...], source: object) -> None:
    """Raise if the shape `found` for a stored array differs from the one that the agent needs."""
    if found != wanted:
        raise InputError(
            f"{source} does not fit this agent: for {name} it has "
            f"{'nothing' if found is None else f'shape {found}'}, and the agent needs shape "
            f"{wanted}."
        )


def write_tree(path: Path, tree: PyTree) -> None:
    """Write a pytree's non-empty leaves to the folder `path` with Orbax, or raise `OSError`."""
    arrays = {name: x for name, x in to_host(tree).items() if np.size(x)}  # Orbax refuses size 0
    try:
        # After one write has failed, TensorStore's threads print that their event loop is gone.
        with native_threads_muted(), _checkpointer() as writer:
            writer.save(path.absolute(), arrays)
    except ValueError as error:  # how TensorStore reports the system's errors
        logging.getLogger("asyncio").addFilter(_is_not_from_orbax)
        raise OSError(str(error).partition(" [")[0].rpartition(": ")[2] or str(error)) from error
    for note in path.glob("commit_success.txt"):  # it holds a private path, and runs are shared
        note.write_bytes(b"")


def _is_not_from_orbax(record: logging.LogRecord) -> bool:
    """Return False for a log record that mentions Orbax, as its tasks do after a failed save."""
    return "orbax" not in record.getMessage()


def read_tree(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays that `write_tree` stored in the folder `path`, by name."""
    try:
        with _checkpointer() as reader:
            return reader.restore(path.absolute())
    except (OSError, ValueError, KeyError) as error:
        raise DamagedError(f"{path} is damaged and cannot be read.") from error


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    """Yield an Orbax checkpointer that stores one Zarr array for each leaf.

    Orbax's default layout, OCDBT, silently loses the data if the folder's name has square brackets.
    """
    ocp = importlib.import_module("orbax.checkpoint")  # slow, and a policy file does not need it

    def wanted(record: logging.LogRecord) -> bool:
        """Return False for a notice about OCDBT, and for threads' errors, which are raised too."""
        return not any(each in record.getMessage() for each in ("merge of OCDBT", "raised an exc"))

    logger = logging.getLogger("absl")
    logger.addFilter(wanted)
    try:
        host = jax.process_index()  # each host works alone, and must not wait for the others
        alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
        yield ocp.Checkpointer(handler, multiprocessing_options=alone)
    finally:
        logger.removeFilter(wanted)


def spec_to_json(spec: Spec) -> dict[str, Any]:
    """Return a `Spec` as JSON data, with null for an infinite bound and without `goals`."""
    if spec.unmasked:
        return spec_to_json(spec.unmasked) | {"masked": True}
    bounds = {
        name: [value if np.isfinite(value) else None for value in getattr(spec, name)]
        for name in ("action_low", "action_high")
    }
    # Inferred image axes are stored, so that a later release can infer them differently.
    parts = [part._replace(height_axis=part.image_axis) for part in spec.parts]
    axes = {"parts": parts, "height_axis": None if parts else spec.layout[0].image_axis}
    plain = {k: v for k, v in vars(spec).items() if k not in ("unmasked", "goals", "source")}
    return plain | bounds | axes


def spec_from_json(data: Mapping[str, Any]) -> Spec:
    """Return the `Spec` that `spec_to_json` stored."""
    if data.get("masked"):
        return masks.with_mask(spec_from_json({k: v for k, v in data.items() if k != "masked"}))
    fields = {name: _lists_to_tuples(value) for name, value in data.items()}
    for name, infinity in (("action_low", -np.inf), ("action_high", np.inf)):
        fields[name] = tuple(infinity if value is None else value for value in fields[name])
    for name, kind in (("parts", Part), ("action_parts", Part), ("players", Player)):
        fields[name] = tuple(kind(*each) for each in fields.get(name, ()))
    spec = Spec(**fields)
    if not all(type(side) is int and side >= 0 for side in (*spec.obs_shape, *spec.action_shape)):
        raise ValueError("a shape should be a list of whole numbers")
    parts = tuple(part._replace(height_axis=_height_axis(part)) for part in spec.layout)
    if spec.parts:
        return dataclasses.replace(spec, parts=parts)
    return dataclasses.replace(spec, height_axis=parts[0].height_axis)


def _height_axis(part: Part) -> int | None:
    """Return the image height axis that `part` was stored with, or None if it is the default."""
    axis = migrate_height_axis(part) if part.height_axis is None else part.height_axis
    return None if axis == part._replace(height_axis=None).image_axis else axis


def _lists_to_tuples(value: Any) -> Any:
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value


def restore_train_state(
    arrays: Mapping[str, Any], agent: Agent, spec: Spec, source: object, exported: bool = False
) -> TrainState:
    """Build the train state of `agent` from stored arrays. Raise, naming `source`, on a misfit.

    Its `opt_state` is None if the arrays are an `exported` policy, or if the optimiser was a Python
    object that the config could not store. An exported policy's target networks become copies of
    its parameters.
    """
    # A user's own optimiser is not needed to act, so its absence costs only its state.
    trainers: list[Any] = [agent, *(agent.param_groups or {}).values()]
    own_optimizer = any(isinstance(each.optimizer, Unsaved) for each in trainers)
    agent = agent.replace(optimizer=SGD(), param_groups=None) if own_optimizer else agent
    shapes = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
    arrays = migrate_arrays(arrays, by_name(shapes))
    if own_optimizer:
        shapes = shapes.replace(opt_state=None)
    if not exported:
        return fill(shapes, arrays, source)
    state = fill(strip_for_acting(shapes), arrays, source)
    copies = {name: getattr(shapes, name) for name in shapes.held_copies}
    return state.replace(**copies).with_params(state.params)


def adopt_parameters(state: TrainState, arrays: Mapping[str, Any], source: object) -> TrainState:
    """Return `state` with the parameters and normalisers in another run's `arrays`.

    The counters and the optimiser state of `state` stay as they are. It raises if either side has a
    parameter that the other lacks, or if a shape differs.
    """
    fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    normalizers = {
        name: value for name, value in fields.items() if isinstance(value, Moments | RewardRange)
    }
    wanted = {"params": state.params, **normalizers}
    arrays = migrate_obs_moments(arrays, by_name(wanted))
    # A parameter or a normaliser that only the other run has must not be dropped silently.
    theirs = {name for name in arrays if re.fullmatch(r"params-.*|\w*moments-mean", name)}
    if unused := theirs - by_name(wanted).keys():
        raise InputError(f"{source} does not fit this agent, which has no {min(unused)}.")
    found = fill(wanted, arrays, source)
    return state.with_params(found.pop("params")).replace(**found)


def adopt_state(fresh: TrainState, given: TrainState) -> TrainState:
    """Return `given` in the form of the agent's `fresh` state, or raise if the two differ.

    What an exported policy leaves out stays fresh, and the count of episodes starts again.
    """
    ours, theirs = to_host(fresh), to_host(given)
    if unused := theirs.keys() - ours.keys():
        raise InputError(f"The train state does not fit this agent, which has no {min(unused)}.")
    optional = ours.keys() - by_name(strip_for_acting(fresh)).keys()
    arrays = {name: ours[name] for name in optional} | theirs | {"episodes": ours["episodes"]}
    return fill(fresh, arrays, "The train state")


def strip_for_acting(state: TrainState) -> TrainState:
    """Return `state` without its optimiser state, visit counts and target networks."""
    return state.replace(**dict.fromkeys(("opt_state", "visits", *state.held_copies)))


def write_replay(folder: Path, tree: PyTree) -> None:
    """Write each array of a replay buffer to a sparse `.npy` file, one block at a time.

    A dataset beside the buffer is left out, since a resume reads it from its own file.
    """
    folder.mkdir(parents=True)
    for name, leaf in by_name({"replay": tree}).items():
        if name.startswith(_OF_A_DATASET):
            continue
        with (folder / f"{name}.npy").open("wb") as file:
            header = {"descr": leaf.dtype.str, "fortran_order": False, "shape": leaf.shape}
            np.lib.format.write_array_header_1_0(file, header)
            for block in _blocks(leaf):
                data = block.reshape(-1).view(np.uint8)
                if data.any():
                    file.write(data.data)
                else:  # rows that the buffer has not filled yet take no disk space
                    file.seek(len(data), os.SEEK_CUR)
            file.truncate()


def read_replay(folder: Path, empty: PyTree) -> PyTree:
    """Return the replay buffer in `folder`, shaped like `empty`, whose large arrays are donated."""
    leaves = []
    for name, leaf in by_name({"replay": empty}).items():
        lacking = name == "replay-goal_rewards" and not (folder / f"{name}.npy").exists()
        if lacking or name.startswith(_OF_A_DATASET):  # format 1 had no goal rewards
            leaves.append(leaf)
            continue
        with (folder / f"{name}.npy").open("rb") as file:
            np.lib.format.read_magic(file)
            check_shape(name, np.lib.format.read_array_header_1_0(file)[0], leaf.shape, folder)
            if leaf.nbytes <= BLOCK_BYTES:
                leaf = jax.numpy.array(np.fromfile(file, leaf.dtype).reshape(leaf.shape))
            else:
                for start, rows in _block_spans(leaf):
                    block = np.fromfile(file, leaf.dtype, rows * math.prod(leaf.shape[1:]))
                    block = block.reshape(rows, *leaf.shape[1:])
                    leaf = _put_rows(leaf, block, start).block_until_ready()
        leaves.append(leaf)
    return jax.tree.unflatten(jax.tree.structure(empty), leaves)


def _block_spans(leaf: Array) -> list[tuple[int, int]]:
    """Return the first row and the row count of each block of about `BLOCK_BYTES` in `leaf`."""
    rows = max(BLOCK_BYTES * len(leaf) // leaf.nbytes, 1)
    return [(start, min(rows, len(leaf) - start)) for start in range(0, len(leaf), rows)]


def _blocks(leaf: Array) -> Iterator[np.ndarray]:
    """Yield the rows of `leaf` as NumPy arrays of about `BLOCK_BYTES` each."""
    if leaf.nbytes <= BLOCK_BYTES:
        yield np.array(leaf)  # a copy: a view would keep the buffer from being donated
    else:
        yield from (np.asarray(_take_rows(leaf, start, rows)) for start, rows in _block_spans(leaf))


@functools.partial(jax.jit, static_argnames="rows")
def _take_rows(leaf: Array, start: int, rows: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(leaf, start, rows)


@functools.partial(jax.jit, donate_argnames="leaf")
def _put_rows(leaf: Array, block: np.ndarray, start: int) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(leaf, block, start, 0)
