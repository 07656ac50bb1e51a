"""The two kinds of `.npz` file: exported policies and Atari snapshots."""

import contextlib
import importlib.metadata
import json
import os
import shlex
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from purerl.agents import TrainState
from purerl.config.schema import Config
from purerl.envs.atari.ale import Snapshot
from purerl.errors import InputError
from purerl.store import trees
from purerl.store.files import (
    FORMAT,
    DamagedError,
    check_format_version,
    output,
    parse_errors_as_damaged,
    refuse_links,
)
from purerl.types import PyTree, TimeStep

_HEADER = "header"
_OTHER_FORMATS = (
    *(".pt", ".pth", ".safetensors", ".tflite", ".pb", ".h5", ".hdf5", ".keras", ".pkl"),
    *(".pickle", ".msgpack", ".ckpt", ".npy", ".mlmodel", ".engine", ".json", ".yaml", ".csv"),
)
_SNAPSHOT_ARRAYS = ("obs", "screen", "emulator")


def write_archive(
    path: str | os.PathLike[str], kind: str, metadata: Mapping[str, Any], arrays: Mapping[str, Any]
) -> None:
    """Write named arrays to one `.npz` file, with `kind` and `metadata` in a JSON header."""
    header = np.frombuffer(
        json.dumps({"format": FORMAT, "kind": kind, **metadata}).encode(), np.uint8
    )
    with output(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **{_HEADER: header, **arrays})


def read_archive(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the metadata and arrays of a `write_archive` file. Raise if not of this `kind`."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    if path.suffix.lower() == ".zip" and is_sb3_model(path):
        advice = f"purerl import {shlex.quote(str(path))} env=ID --out RUN"
        raise InputError(f"{path} is a model of Stable-Baselines3. Make a run of it: {advice}")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        metadata = check_format_version(json.loads(bytes(arrays.pop(_HEADER))), path)
        found = metadata["kind"]
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy raise many kinds of error
        raise DamagedError(f"{path} is not a purerl {kind}, or is damaged.") from error
    if found != kind:
        raise InputError(f"{path} is a {found}, not a {kind}.")
    return metadata, arrays


def is_sb3_model(path: Path) -> bool:
    """Return whether a file is a zip archive with the two entries that Stable-Baselines3 saves."""
    with contextlib.suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        return {"data", "policy.pth"} <= set(archive.namelist())
    return False


def export_policy(
    path: str | os.PathLike[str], config: Config, state: TrainState, half: bool = False
) -> None:
    """Write a policy file: the config, and `state` without optimiser state or target networks.

    With `half`, the parameters are stored as float16. It raises if one is too large for that, or if
    the suffix names another format, such as `.pt`.
    """
    if (suffix := Path(path).suffix.lower()) in _OTHER_FORMATS:
        raise InputError(
            f"{path}: purerl exports a NumPy archive or ONNX, and cannot write the format that "
            f"{suffix} stands for. Name it {Path(path).with_suffix('.npz')} or "
            f"{Path(path).with_suffix('.onnx')}."
        )
    arrays = trees.to_host(trees.strip_for_acting(state))
    for name, array in arrays.items() if half else ():
        if name.startswith("params-") and "moments-" not in name and array.dtype == np.float32:
            if np.abs(array).max(initial=0) > np.finfo(np.float16).max:
                raise InputError(f"{name} has values too large for half precision.")
            arrays[name] = array.astype(np.float16)
    metadata = {"config": config.to_config(), "spec": trees.spec_to_json(state.spec)}
    write_archive(path, "policy", metadata, arrays)


def load_snapshot(path: str | os.PathLike[str]) -> Snapshot:
    """Load an Atari snapshot from a file.

    Examples:
        >>> snapshot = purerl.load_snapshot("snapshot.npz")  # doctest: +SKIP
        >>> q_values = run.values(snapshot.obs[None])  # doctest: +SKIP
    """
    metadata, arrays = read_archive(Path(path).expanduser(), "snapshot")
    with parse_errors_as_damaged(path):
        named = {name: arrays[name] for name in _SNAPSHOT_ARRAYS}
        return Snapshot(game=str(metadata["game"]), score=float(metadata["score"]), **named)


class MilestoneSnapshots:
    """An evaluation callback that saves an Atari snapshot at each multiple of `every` points.

    Of the games that ale-py plays in parallel, the first to reach a multiple is saved.

    Attributes:
        paths: The files saved so far, named for the training step and the score.
    """

    def __init__(self, folder: Path, state: TrainState, every: float | None) -> None:
        self._folder, self._steps, self._every = folder, int(state.steps), every
        self._passed: float | None = None
        self.paths: list[Path] = []

    def __call__(self, env_state: PyTree, timestep: TimeStep, memory: PyTree) -> None:
        if self._every is None:
            return
        for game, last in zip(env_state.simulator.games, timestep.last, strict=True):
            milestone = game.score // self._every * self._every
            if self._passed is None:  # a game that starts from a snapshot has a score already
                self._passed = milestone
            if milestone > self._passed and not last:
                self._passed = milestone
                self._save(game.snapshot(), milestone)

    def _save(self, snapshot: Snapshot, milestone: float) -> None:
        if self._folder.is_absolute():  # so it is in a run folder
            refuse_links(self._folder.parent, self._folder.name)
        name = f"{self._steps:010d}-score-{milestone:.12g}"
        path, number = self._folder / f"{name}.npz", 1
        while path.exists():
            path = self._folder / f"{name}-{(number := number + 1)}.npz"
        metadata: dict[str, Any] = {"game": snapshot.game, "score": snapshot.score}
        metadata["ale_py"] = importlib.metadata.version("ale-py")
        write_archive(
            path, "snapshot", metadata, {k: getattr(snapshot, k) for k in _SNAPSHOT_ARRAYS}
        )
        self.paths.append(path)
