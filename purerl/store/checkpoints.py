"""Train states on disk, through Orbax. The latest and the best-evaluated are kept."""

import contextlib
import dataclasses
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from purerl.agents import Agent, TrainState
from purerl.errors import InputError
from purerl.optimizers import SGD
from purerl.settings import Unsaved
from purerl.store.config import Which
from purerl.store.folder import FORMAT, RunFolder, read_json
from purerl.types import PyTree, Spec


class Checkpoint(NamedTuple):
    """A saved train state. `score` is its mean return in a periodic evaluation, if it had one."""

    path: Path
    steps: int
    score: float | None
    spec: Spec


def save(folder: RunFolder, state: TrainState, score: float | None) -> None:
    """Write a checkpoint, which appears whole or not at all, and drop those no longer needed."""
    steps = int(state.steps)
    path = folder.checkpoints.absolute() / f"{steps:010d}"
    draft = path.with_suffix(".tmp")
    draft.mkdir(parents=True)
    with _orbax() as writer:
        writer.save(draft / "state", jax.device_get(_by_name(state)))
    facts = {"format": FORMAT, "steps": steps, "score": score}
    (draft / "meta.json").write_text(json.dumps(facts | {"spec": _spec_to_json(state.spec)}))
    draft.rename(path)
    keep = {find(folder, "best").steps, steps}
    for checkpoint in _all(folder):
        if checkpoint.steps not in keep:
            shutil.rmtree(checkpoint.path.rename(checkpoint.path.with_suffix(".tmp")))


def find(folder: RunFolder, which: Which) -> Checkpoint:
    """The latest checkpoint or the best. Of equals the later wins; with no scores, the latest."""
    checkpoints = _all(folder)
    if not checkpoints:
        raise InputError(f"{folder.path} has no checkpoint yet.")
    scored = [checkpoint for checkpoint in checkpoints if checkpoint.score is not None]
    if which == "best" and scored:
        return max(scored, key=lambda checkpoint: (checkpoint.score, checkpoint.steps))
    return checkpoints[-1]


def restore(checkpoint: Checkpoint, agent: Agent) -> TrainState:
    """The train state, on the default device."""
    # A user's own optimiser is not needed to act, so its absence costs only its state.
    own_optimizer = isinstance(agent.optimizer, Unsaved)
    agent = agent.replace(optimizer=SGD()) if own_optimizer else agent
    template = jax.eval_shape(lambda: agent.init(jax.random.key(0), checkpoint.spec))
    template = template.replace(opt_state=None) if own_optimizer else template
    try:
        with _orbax() as reader:
            saved = reader.restore(checkpoint.path.absolute() / "state")
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"The checkpoint {checkpoint.path} is damaged and cannot be read."
        ) from error
    leaves = []
    for name, wanted in _by_name(template).items():  # Orbax checks no shapes for NumPy arrays
        if name not in saved or np.shape(saved[name]) != wanted.shape:
            found = f"shape {np.shape(saved[name])}" if name in saved else "nothing"
            raise InputError(
                f"The checkpoint {checkpoint.path} does not fit this agent: for {name} it has "
                f"{found}, and the agent needs shape {wanted.shape}."
            )
        leaves.append(np.asarray(saved[name], wanted.dtype))
    return jax.device_put(jax.tree.unflatten(jax.tree.structure(template), leaves))


@contextlib.contextmanager
def _orbax() -> Iterator[ocp.Checkpointer]:
    """Orbax with one Zarr array for each leaf. Its default, OCDBT, silently loses the data when
    the folder's name has square brackets.
    """

    def wanted(record: logging.LogRecord) -> bool:
        return "Skipping merge of OCDBT" not in record.getMessage()

    logger = logging.getLogger("absl")
    logger.addFilter(wanted)
    try:
        yield ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False))
    finally:
        logger.removeFilter(wanted)


def _all(folder: RunFolder) -> list[Checkpoint]:
    found = []
    for path in sorted(folder.checkpoints.glob("[0-9]" * 10)):
        meta = read_json(path / "meta.json")
        found.append(Checkpoint(path, meta["steps"], meta["score"], _spec_from_json(meta["spec"])))
    return found


def _by_name(tree: PyTree) -> dict[str, PyTree]:
    """A flat mapping, so that the files do not depend on the Python classes that held them."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="-"): leaf for path, leaf in leaves}


def _spec_to_json(spec: Spec) -> dict[str, PyTree]:
    """JSON has no infinity, so an open bound is null."""
    bounds = {
        name: [value if np.isfinite(value) else None for value in getattr(spec, name)]
        for name in ("action_low", "action_high")
    }
    return dataclasses.asdict(spec) | bounds


def _spec_from_json(data: dict[str, PyTree]) -> Spec:
    for name, infinity in (("action_low", -np.inf), ("action_high", np.inf)):
        data[name] = [infinity if value is None else value for value in data[name]]
    fields: dict[str, PyTree] = {k: tuple(v) if isinstance(v, list) else v for k, v in data.items()}
    return Spec(**fields)
