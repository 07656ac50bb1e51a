"""Pytrees as named arrays, so that files do not depend on the Python classes that held them."""

import contextlib
import dataclasses
import importlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purerl import masks
from purerl.errors import InputError
from purerl.store.files import Damaged
from purerl.store.migrations import migrate_height_axis
from purerl.system.streams import native_threads_muted
from purerl.types import Part, PyTree, Spec


def by_name(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_host(tree: PyTree) -> dict[str, np.ndarray]:
    """The leaves by name, with random keys as their bits."""
    leaves = by_name(tree).items()
    return jax.device_get({k: jax.random.key_data(v) if is_key(v) else v for k, v in leaves})


def fill(template: PyTree, saved: Mapping[str, Any], source: object) -> PyTree:
    """The tree of `template`, arrays or shapes, with the `saved` values on the default device."""
    leaves = []
    for name, leaf in by_name(template).items():
        wanted = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
        found = saved.get(name, np.zeros(wanted.shape) if 0 in wanted.shape else None)
        check_shape(name, None if found is None else np.shape(found), wanted.shape, source)
        value = jax.device_put(np.asarray(found, wanted.dtype))
        leaves.append(jax.random.wrap_key_data(value) if is_key(leaf) else value)
    return jax.tree.unflatten(jax.tree.structure(template), leaves)


def check_shape(name: str, found: Any, wanted: tuple[int, ...], source: object) -> None:
    if found != wanted:
        raise InputError(
            f"{source} does not fit this agent: for {name} it has "
            f"{'nothing' if found is None else f'shape {found}'}, and the agent needs shape "
            f"{wanted}."
        )


def write(path: Path, tree: PyTree) -> None:
    arrays = {name: x for name, x in to_host(tree).items() if np.size(x)}  # Orbax refuses the rest
    try:
        # After one write has failed, TensorStore's threads print that their event loop is gone.
        with native_threads_muted(), _orbax() as writer:
            writer.save(path.absolute(), arrays)
    except ValueError as error:  # how TensorStore reports the system's errors
        logging.getLogger("asyncio").addFilter(_not_of_orbax)
        raise OSError(str(error).partition(" [")[0].rpartition(": ")[2] or str(error)) from error
    for note in path.glob("commit_success.txt"):  # it names the folder, and runs are shared
        note.write_bytes(b"")


def _not_of_orbax(record: logging.LogRecord) -> bool:
    """The other writes of a save that has failed are reported whenever their tasks are freed."""
    return "orbax" not in record.getMessage()


def read(path: Path) -> dict[str, np.ndarray]:
    try:
        with _orbax() as reader:
            return reader.restore(path.absolute())
    except (OSError, ValueError, KeyError) as error:
        raise Damaged(f"{path} is damaged and cannot be read.") from error


@contextlib.contextmanager
def _orbax() -> Iterator[Any]:
    """Orbax with one Zarr array for each leaf. Its default, OCDBT, silently loses the data when
    the folder's name has square brackets.
    """
    ocp = importlib.import_module("orbax.checkpoint")  # slow, and a policy file has no need of it

    def wanted(record: logging.LogRecord) -> bool:
        """A thread's error is raised here too."""
        return not any(each in record.getMessage() for each in ("merge of OCDBT", "raised an exc"))

    logger = logging.getLogger("absl")
    logger.addFilter(wanted)
    try:
        host = jax.process_index()  # each reads or writes alone, and must not wait for the others
        alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
        yield ocp.Checkpointer(handler, multiprocessing_options=alone)
    finally:
        logger.removeFilter(wanted)


def spec_to_json(spec: Spec) -> dict[str, Any]:
    """JSON has no infinity, so an open bound is null. `goals` is the environment's to give."""
    if spec.unmasked:
        return spec_to_json(spec.unmasked) | {"masked": True}
    bounds = {
        name: [value if np.isfinite(value) else None for value in getattr(spec, name)]
        for name in ("action_low", "action_high")
    }
    # The guesses are written out, so that a later release may guess otherwise.
    parts = [part._replace(height_axis=part.image_axis) for part in spec.parts]
    axes = {"parts": parts, "height_axis": None if parts else spec.layout[0].image_axis}
    plain = {k: v for k, v in vars(spec).items() if k not in ("unmasked", "goals")}
    return plain | bounds | axes


def spec_from_json(data: Mapping[str, Any]) -> Spec:
    if data.get("masked"):
        return masks.with_mask(spec_from_json({k: v for k, v in data.items() if k != "masked"}))
    fields = {name: _tuples(value) for name, value in data.items()}
    for name, infinity in (("action_low", -np.inf), ("action_high", np.inf)):
        fields[name] = tuple(infinity if value is None else value for value in fields[name])
    fields["parts"] = tuple(Part(*part) for part in fields.get("parts", ()))
    spec = Spec(**fields)
    if not all(type(side) is int and side >= 0 for side in (*spec.obs_shape, *spec.action_shape)):
        raise ValueError("a shape should be a list of whole numbers")
    parts = tuple(part._replace(height_axis=_height_axis(part)) for part in spec.layout)
    if spec.parts:
        return dataclasses.replace(spec, parts=parts)
    return dataclasses.replace(spec, height_axis=parts[0].height_axis)


def _height_axis(part: Part) -> int | None:
    """That with which the part was stored, or None where today's guess is the same."""
    axis = migrate_height_axis(part) if part.height_axis is None else part.height_axis
    return None if axis == part._replace(height_axis=None).image_axis else axis


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
