"""From overrides to run folders, and from those to jobs."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purerl.config import strangers
from purerl.config.plain import flatten
from purerl.config.resolve import Source, resolve
from purerl.config.revise import reopen
from purerl.config.schema import Config
from purerl.envs.registry import in_jax
from purerl.errors import InputError
from purerl.experiments import grid, slots
from purerl.experiments.jobs import Job
from purerl.store import provenance
from purerl.store.folder import RunFolder
from purerl.store.saved import saved_config

LARGEST_BATCH = 64

Runs = dict[RunFolder, Config]

_REPLAY_BYTES_IN_A_BATCH = 2e9
_BYTES_BESIDE_A_FRAME = 25


def configs(source: Source, points: Mapping[str, Mapping[str, Any]], out: Path) -> Runs:
    """The run of each point, in the folder of `out` that has it already, or else the one that its
    name gives. Nothing is written.
    """
    made = [RunFolder(path.parent) for path in sorted(out.glob("*/config.yaml"))]
    by_settings = {_identity(_saved(folder)): folder for folder in made}
    runs, resolved, code = {}, {}, {}
    for name, overrides in points.items():
        rest = {key: value for key, value in overrides.items() if key != "seed"}
        if (key := repr(rest)) not in resolved:  # it makes an environment, which is slow
            resolved[key] = resolve(source, rest, saved_config)
            code[key] = provenance.of(resolved[key])
        config = resolved[key].replace(seed=overrides.get("seed", resolved[key].seed))
        planned = flatten(config.to_config())
        folder = by_settings.get(_identity(planned))
        if folder is None or _difference(_saved(folder), planned):
            folder = RunFolder(out / name)
            refuse_stale(folder, code[key])
            if folder.config.exists() and (other := _difference(_saved(folder), planned)):
                raise InputError(f"{folder.path} holds a run with {other}. Use another --out.")
        refuse_stale(folder, code[key])
        runs[folder] = config
    return runs


def refuse_stale(folder: RunFolder, now: Mapping[str, Any]) -> None:
    """Raise if what a folder has saved was trained with other code than the record `now` names."""
    if not (folder.config.exists() and folder.was_saved):
        return
    for record in folder.read_provenance() or [{}]:
        other = provenance.difference(record, now) if "purerl" in record else "an earlier purerl"
        if other:
            raise InputError(
                f"{folder.path} was trained with {other}, so its result may not be that of the "
                "code as it is now. Use another --out, or remove that run."
            )


def create(runs: Runs) -> None:
    for folder, config in runs.items():
        if not folder.config.exists():
            folder.create(config)


def default_gpus(runs: Runs, local: bool) -> int:
    """One for each of a run's devices: if it asks for them, or leaves it to a machine with some."""
    asked = {config.device for config in runs.values()}
    wanted = "gpu" in asked or (local and "auto" in asked and slots.jax_has_gpus())
    return max(config.devices for config in runs.values()) if wanted else 0


def replay_bytes(runs: Runs) -> int:
    """About the size of the largest replay."""
    steps = max(getattr(config.agent, "capacity", 0) for config in runs.values())
    frames = [0]
    for config in {
        repr((c.env, c.env_options, c.wrappers)): c for c in runs.values() if steps
    }.values():
        with config.make_env(num_envs=1) as env:
            frames.append(math.prod(env.spec.frame_shape) * np.dtype(env.spec.obs_dtype).itemsize)
    return steps * (max(frames) + _BYTES_BESIDE_A_FRAME)


def jobs(runs: Runs, logs: Path, capacity: int = 1, most: int | None = None) -> list[Job]:
    """Runs that one program can step are batched, `most` at a time, to fill `capacity` jobs."""
    groups: dict[Any, Runs] = {}
    for folder, config in runs.items():
        groups.setdefault(_batch_key(config) or folder, {})[folder] = config
    share, made = math.ceil(len(runs) / max(capacity, 1)), []
    for group in groups.values():
        folders, largest = list(group), min(share, most or LARGEST_BATCH)
        if len(folders) > 1 and not most:
            largest = min(largest, int(_REPLAY_BYTES_IN_A_BATCH // (replay_bytes(group) + 1)) or 1)
        count = math.ceil(len(folders) / largest)
        for part in (folders[i::count] for i in range(count)):
            log = (logs / f"{part[0].root.name}.log").absolute()
            named = strangers.modules(*strangers.code_in(dict(group[part[0]].items())))
            paths = tuple(str(folder.root) for folder in part)
            made.append(Job(paths, str(log), str(Path.cwd()), tuple(named.values())))
    return made


def _batch_key(config: Config) -> Any:
    """The same for runs that differ only in their seeds and their agents' leaves."""
    alone = config.devices > 1 or config.loop == "pipelined" or config.render
    if alone or not (isinstance(config.env, str) and in_jax(config.env)):
        return None
    rest = {key: value for key, value in config.items() if key not in ("seed", "agent")}
    return repr(rest), jax.tree.structure(config.agent)


def _saved(folder: RunFolder) -> dict[str, Any]:
    """Its settings, with the defaults of any that a later release has added."""
    saved = folder.read_config()
    try:
        saved = folder.config_to_train()
        return flatten(reopen(saved, {}).to_config())
    except InputError:  # another sweep's, with an agent that is not at hand
        return flatten(saved)


def _identity(settings: Mapping[str, Any]) -> str:
    return repr([item for item in settings.items() if item[0] not in ("loop", "lag")])


def _difference(saved: Mapping[str, Any], planned: Mapping[str, Any]) -> str | None:
    for key in {**planned, **saved}:
        # A run records the loop and the lag that it came to use.
        left_open = key in ("loop", "lag") and planned.get(key) in ("auto", None)
        if saved.get(key, ...) != planned.get(key, ...) and not left_open:
            was, now = (
                grid.label({key: s[key]}) if key in s else f"no {key}" for s in (saved, planned)
            )
            return f"{was}, where this one has {now}"
    return None
