"""Reads and writes Minari's datasets, through Minari."""

import math
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np

from purerl.data.steps import Steps, refuse_too_large
from purerl.envs import spaces
from purerl.errors import InputError, import_extra
from purerl.types import Spec, Transitions

_COPIES = 5  # of the observations, that are in memory at once


def data_folder(path: Path) -> Path | None:
    """Return the folder that has a Minari dataset's `metadata.json`, or None if this is none."""
    folders = path / "data", path, *[path.parent] * (path.name == "main_data.hdf5")
    return next((each for each in folders if (each / "metadata.json").is_file()), None)


def read(folder: Path) -> Steps:
    """Read a dataset, with a final row for each episode's last observation."""
    minari = import_extra("minari", "data", "A Minari dataset")
    try:
        about = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        if not about.keys() >= {"observation_space", "action_space"}:
            raise ValueError("it has no spaces, and Minari would run its environment to find them")
        dataset = minari.MinariDataset(folder)
        both = dataset.observation_space, dataset.action_space
        spec = spaces.spec_from_spaces(str(folder), *both)
        row = math.prod(spec.obs_shape) * np.dtype(spec.obs_dtype).itemsize
        refuse_too_large(folder, _COPIES * dataset.total_steps * row)
        episodes = [_rows(episode, number) for number, episode in enumerate(dataset)]
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AssertionError, ImportError) as error:
        raise InputError(f"Minari cannot read {folder}: {error}") from error
    if not episodes:
        raise InputError(f"{folder} has no episodes.")
    rows = jax.tree.map(lambda *parts: np.concatenate(parts), *episodes)
    return Steps(folder, np.arange(len(rows["final"])), spaces=both, **rows)


def _rows(episode: Any, number: int) -> dict[str, Any]:
    def padded(values: Any) -> np.ndarray:
        return np.concatenate([values, np.zeros_like(values[:1])])

    def single(values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32) if values.dtype == np.float64 else values

    count = len(episode.rewards) + 1
    return {
        "obs": jax.tree.map(single, episode.observations),
        "action": padded(episode.actions),
        "reward": padded(episode.rewards),
        "terminated": padded(episode.terminations).astype(bool),
        "truncated": padded(episode.truncations).astype(bool),
        "episode": np.full(count, number),
        "step": np.arange(count),
        "final": np.arange(count) == count - 1,
    }


def write(path: Path, spec: Spec, episodes: Iterable[Transitions], env: Any = None) -> None:
    """Write `episodes`, each `[T, ...]` with actions in the environment's units, as a new dataset.

    The folder appears only once it is whole. `env` is the Gymnasium id of the task, if it has one.
    """
    minari = import_extra("minari", "data", "Recording a dataset")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} exists already. Choose another folder.")
    name = re.sub(r"[^-\w]+", "-", path.absolute().name)
    about = {"dataset_id": name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"}
    both = spaces.observation_space(spec), spaces.action_space(spec)
    known = gymnasium.registry.get(env)
    known = (
        known if known and isinstance(known.entry_point, str) else None
    )  # or JSON cannot hold it
    draft = path.absolute().with_name(f".{path.absolute().name}.tmp")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        draft.mkdir(parents=True)
        kind = minari.dataset.minari_storage.MinariStorage
        # JPEG, which is Minari's default for images, would change the pixels.
        storage = kind.new(draft / "data", *both, known, jpeg_encoding=False)
        storage.update_metadata(about | {"minari_version": minari.__version__})
        buffer = minari.data_collector.EpisodeBuffer
        storage.update_episodes(buffer(**_fields(spec, each)) for each in episodes)
        draft.replace(path)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _fields(spec: Spec, episode: Transitions) -> dict[str, Any]:
    terminated = episode.last & (episode.discount == 0)
    action = np.asarray(episode.action, spaces.action_space(spec).dtype)
    return {
        "observations": spaces.unpack(spec, np.concatenate([episode.obs, episode.next_obs[-1:]])),
        "actions": action,
        "rewards": episode.reward,
        "terminations": terminated,
        "truncations": episode.last & ~terminated,
    }
