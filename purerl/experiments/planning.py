"""From overrides to run folders, and from those to jobs."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from purerl.envs.registry import in_jax
from purerl.errors import InputError
from purerl.experiments import grid, slots
from purerl.experiments.jobs import Job
from purerl.store.config import Config, flatten
from purerl.store.folder import RunFolder
from purerl.store.resolve import Source, resolve

LARGEST_BATCH = 64

Runs = dict[RunFolder, Config]

_CHOSEN_LATER = ("loop", "lag")  # a run's saved config has what it used


def configs(source: Source, points: Mapping[str, Mapping[str, Any]], out: Path) -> Runs:
    """The run of each point, in the folder of `out` that its name gives. Nothing is written."""
    runs, resolved = {}, {}
    for name, overrides in points.items():
        rest = {key: value for key, value in overrides.items() if key != "seed"}
        if (key := repr(rest)) not in resolved:  # it makes an environment, which is slow
            resolved[key] = resolve(source, rest)
        config, folder = resolved[key], RunFolder(out / name)
        runs[folder] = config.replace(seed=overrides.get("seed", config.seed))
        if folder.config.exists():
            _refuse_other(folder, runs[folder])
    return runs


def create(runs: Runs) -> None:
    for folder, config in runs.items():
        if not folder.config.exists():
            folder.create(config)


def default_gpus(runs: Runs, local: bool) -> int:
    """One for each of a run's devices: if it asks for them, or leaves it to a machine with some."""
    asked = {config.device for config in runs.values()}
    wanted = "gpu" in asked or (local and "auto" in asked and slots.jax_has_gpus())
    return max(config.devices for config in runs.values()) if wanted else 0


def jobs(runs: Runs, logs: Path, capacity: int = 1, batch: int | None = None) -> list[Job]:
    """Runs that one program can step are batched: by default, so as to fill `capacity` jobs."""
    groups: dict[Any, list[RunFolder]] = {}
    for folder, config in runs.items():
        groups.setdefault(_batch_key(config) or folder, []).append(folder)
    largest = batch or min(math.ceil(len(runs) / max(capacity, 1)), LARGEST_BATCH)
    made = []
    for folders in groups.values():
        count = math.ceil(len(folders) / largest)
        for part in (folders[i::count] for i in range(count)):
            log = (logs / f"{part[0].root.name}.log").absolute()
            made.append(Job(tuple(str(f.root) for f in part), str(log), str(Path.cwd())))
    return made


def _batch_key(config: Config) -> Any:
    """The same for runs that differ only in their seeds and their agents' leaves."""
    alone = config.devices > 1 or config.loop == "pipelined" or config.render
    if alone or not (isinstance(config.env, str) and in_jax(config.env)):
        return None
    rest = {key: value for key, value in config.items() if key not in ("seed", "agent")}
    return repr(rest), jax.tree.structure(config.agent)


def _refuse_other(folder: RunFolder, config: Config) -> None:
    saved, planned = flatten(folder.read_config()), flatten(config.to_config())
    for key, value in planned.items():
        left_open = key in _CHOSEN_LATER and value in ("auto", None)
        if saved.get(key, value) != value and not left_open:
            was, now = (grid.label({key: each}) for each in (saved[key], value))
            raise InputError(f"{folder.path} holds a run with {was}, not {now}. Use another --out.")
