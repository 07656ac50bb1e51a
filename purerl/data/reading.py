"""Reads a dataset of any format, and works out the spaces of one that comes without them."""

import functools
import zipfile
import zlib
from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np

from purerl.data import minari_folders
from purerl.data.options import ROLES, DataOptions
from purerl.data.steps import FLAGS, Steps, find_roles, refuse_too_large
from purerl.envs import spaces
from purerl.errors import InputError
from purerl.types import Spec

TABLES, PARQUET = (".csv", ".tsv", ".txt"), (".parquet", ".pq")
_COPIES = 5  # of an archive's arrays, that are in memory at once
_MOST_CHOICES = 100  # whole numbers that span more are taken for a continuous action


def read_steps(source: str | Path, options: DataOptions) -> Steps:
    """Return the rows of a Minari dataset, an `.npz` with D4RL's keys, or a table.

    The latest result is kept until `forget`, since planning a run and starting it both need it.
    """
    if not (path := Path(source).expanduser()).exists():
        raise InputError(f"data: there is no file or folder {path}.")
    folder = minari_folders.data_folder(path)
    stat = (folder / "metadata.json" if folder else path).stat()
    return _read(folder or path, options, (stat.st_size, stat.st_mtime_ns))


@functools.lru_cache(maxsize=1)
def _read(path: Path, options: DataOptions, version: tuple[int, int]) -> Steps:
    if minari_folders.data_folder(path):
        _refuse_unused(path, options, *ROLES, "action_low", "action_high")
        return minari_folders.read(path)
    if (suffix := path.suffix.lower()) == ".npz":
        return _read_archive(path, options)
    if path.is_file() and suffix in (*TABLES, *PARQUET):
        from purerl.data import columns  # pandas is slow to import

        return (columns.read_csv if suffix in TABLES else columns.read_parquet)(path, options)
    raise InputError(
        f"{path} is no dataset. That is a folder of Minari's, an .npz, a .csv or a .parquet file."
    )


forget = _read.cache_clear


def _refuse_unused(path: Path, options: DataOptions, *names: str) -> None:
    for name in (name for name in names if getattr(options, name) is not None):
        raise InputError(f"data_options.{name} has no effect, since {path} states that itself.")


def _read_archive(path: Path, options: DataOptions) -> Steps:
    """Read arrays by D4RL's keys. Those like `observations/KEY` are the parts of a `Dict`."""
    try:
        with zipfile.ZipFile(path) as archive:
            refuse_too_large(path, _COPIES * sum(each.file_size for each in archive.infolist()))
        with np.load(path, allow_pickle=False) as arrays:
            if {"obs", "acts", "indices", "terminal"} <= set(arrays.files):
                _refuse_unused(path, options, *ROLES)
                return _of_imitation(path, arrays)
            roles = find_roles(arrays.files, options, path)
            found = {role: _joined({n: arrays[n] for n in names}) for role, names in roles.items()}
    except InputError:
        raise
    except (OSError, ValueError, IndexError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is no archive of arrays of numbers: {error}") from error
    count = len(found["action"])
    for role, values in found.items():
        for array in jax.tree.leaves(values):
            if np.shape(array)[:1] != (count,) or not count:
                raise InputError(
                    f"In {path}, {roles[role][0]} has shape {array.shape}, where one row for each "
                    f"of the {count:,} actions is needed."
                )
            if role != "episode" and array.dtype.kind not in "biuf":
                raise InputError(f"In {path}, {roles[role][0]} should be numbers.")
        if role not in ("obs", "next_obs", "action"):
            if values.size != count:
                raise InputError(f"In {path}, {roles[role][0]} should have one number in a row.")
            found[role] = (np.nan_to_num(values) != 0 if role in FLAGS else values).reshape(-1)
    return Steps(path, np.arange(count), final=np.zeros(count, bool), **found)


def _of_imitation(path: Path, arrays: Any) -> Steps:
    """Read the archive of the library `imitation`, whose `obs` has each episode's final one too."""
    obs, action = arrays["obs"], arrays["acts"]
    ends = np.append(arrays["indices"], len(action))
    final = np.insert(np.zeros(len(action), bool), ends, True)
    if len(obs) != len(final):
        raise ValueError("obs should have one more row than acts in each episode")
    reward = np.insert(arrays["rews"], ends, 0) if "rews" in arrays else None
    done = np.zeros_like(final)
    done[np.roll(final, -1)] = arrays["terminal"]  # which it sets at a time limit too
    rows = np.arange(len(obs)), obs, np.insert(action, ends, action[ends - 1], axis=0), reward
    return Steps(path, *rows, done=done, episode=np.cumsum(final) - final, final=final)


def _joined(arrays: dict[str, np.ndarray]) -> Any:
    if all("/" in name for name in arrays):
        return {name.partition("/")[2]: array for name, array in arrays.items()}
    return (
        np.column_stack(list(arrays.values())) if len(arrays) > 1 else next(iter(arrays.values()))
    )


def spec_of(steps: Steps, options: DataOptions) -> Spec:
    """Return the spaces that a dataset states, or else those that its values suggest."""
    if steps.spaces:
        observation, action = steps.spaces
    else:
        first = jax.tree.map(lambda rows: np.atleast_1d(rows[0]), steps.obs)
        observation, action = spaces.space_of(first), _action_space(steps, options)
    spec = spaces.spec_from_spaces(str(steps.path), observation, action)
    return spaces.classify_uint8(spec, "auto", [steps.obs])


def _action_space(steps: Steps, options: DataOptions) -> Any:
    """Return choices for a few whole numbers, and else a box just around the logged actions."""
    values = steps.action.reshape(len(steps.action), -1).astype(float)
    values = values[np.isfinite(values).all(axis=1)]  # the checks report the others
    low, high = (values.min(axis=0), values.max(axis=0)) if len(values) else np.zeros((2, 1))
    given = options.action_low, options.action_high
    if given == (None, None) and not (values % 1).any() and (high - low).max() < _MOST_CHOICES:
        first = np.minimum(low, 0).astype(int)
        if len(first) == 1:
            return gymnasium.spaces.Discrete(int(high[0] - first[0]) + 1, start=first[0])
        return gymnasium.spaces.MultiDiscrete(high - first + 1, start=first)
    unit = 10 ** (np.floor(np.log10(np.maximum(high - low, 1e-3) * 1.1)) - 1)  # two digits
    # The margin is for float32, whose 0.4 lies just above 0.4.
    bounds = [np.floor(low / unit + 1e-4) * unit, np.ceil(high / unit - 1e-4) * unit]
    bounds[1] = np.maximum(bounds[1], bounds[0] + unit)
    for place, (name, own) in enumerate(zip(("low", "high"), given, strict=True)):
        if own and len(own) not in (1, len(low)):
            raise InputError(f"data_options.action_{name} should have 1 or {len(low)} numbers.")
        bounds[place] = np.broadcast_to(own or bounds[place], low.shape)
    if (bounds[0] >= bounds[1]).any():
        raise InputError("data_options.action_low should be below action_high.")
    return gymnasium.spaces.Box(*(each.astype(np.float32) for each in bounds))
