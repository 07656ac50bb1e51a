"""`purerl sweep`: gives each run of a grid a folder, groups the runs into jobs, and runs them."""

import math
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purerl.config import trust
from purerl.config.resolve import Source, reopen, resolve
from purerl.config.schema import Config
from purerl.config.yaml_io import flatten
from purerl.envs.registry import in_jax
from purerl.errors import InputError, RunError, return_text
from purerl.experiments import grid
from purerl.experiments.jobs import Cluster, Job, Machine, jax_has_gpus
from purerl.store import provenance
from purerl.store.checkpoints import saved_config
from purerl.store.folder import RunFolder
from purerl.system.streams import outliving_the_terminal

Runs = dict[RunFolder, Config]
_MAX_BATCH = 64
_MAX_REPLAY_BYTES_PER_BATCH = 2e9
_EXTRA_BYTES_PER_TRANSITION = 25


def sweep(
    config: Any,
    runs: Mapping[str, Mapping[str, Any]],
    /,
    *,
    out: str | os.PathLike[str],
    scheduler: str | None = None,
    cpus: int | None = None,
    gpus: float | None = None,
    runs_per_batch: int | None = None,
) -> None:
    """Train each of `runs` that has not finished, in subprocesses, as `purerl sweep` does.

    Args:
        config: A preset, a YAML file, an algorithm's name or a mapping, without Python objects.
        runs: Each run's overrides, by the name of its folder within `out`. See `parse_grid`.
        scheduler: The address of a Dask scheduler to send the runs to.
        cpus: Cores to set aside for each process.
        gpus: GPUs for each process; 0.5 lets two share one.
        runs_per_batch: The largest number of in-JAX runs to train in one compiled program.

    Raises:
        RunError: Once the others have finished, with a list of the runs that failed.

    Examples:
        >>> runs = purerl.parse_grid("env=purerl/CartPole-v1", "seed=0..9", "agent.lam=0.8,0.95")
        >>> purerl.sweep("ppo-cartpole", runs, out="runs/lam")  # doctest: +SKIP
    """
    root = Path(out).expanduser()
    with outliving_the_terminal():
        planned = plan_runs(config, runs, root)
        left = {folder: each for folder, each in planned.items() if not folder.finished}
        if done := len(planned) - len(left):
            print(f"{done:,} of the {len(planned):,} runs in {root} have finished already")
        if left:
            executor = (
                Cluster(scheduler, cpus, _gpus_per_run(left, gpus, local=False))
                if scheduler
                else local_machine(left, len(left), cpus, gpus)
            )
            with executor:
                try:
                    finish_runs(left, executor, root / "logs", runs_per_batch)
                except KeyboardInterrupt:
                    fate = "finish on their workers" if scheduler else "are being saved"
                    advice = "Repeat the command to continue."
                    print(f"Interrupted. Runs under way {fate}. {advice}", flush=True)
                    raise
        print(f"To compare them: purerl compare {shlex.quote(str(root))}")


def finish_runs(
    runs: Runs, executor: Machine | Cluster, logs: Path, batch: int | None = None
) -> None:
    """Create and train `runs` on `executor`, printing each result. Then raise if any failed.

    `logs` is the folder for the jobs' output, and `batch` the most runs in one job.
    """
    create_folders(runs)
    jobs = plan_jobs(runs, logs, executor.capacity, batch)
    batches = f" in {_plural(len(jobs), 'job')}" if len(jobs) < len(runs) else ""
    print(f"{_plural(len(runs), 'run')}{batches}, {executor}", flush=True)
    if begun := sum(folder.was_saved for folder in runs):
        print(f"Of those, {begun:,} will resume from a checkpoint", flush=True)
    folders = {str(folder.root): folder for folder in runs}
    failed, done = [], 0
    for job, failures in executor.run(jobs):
        for path in job.folders:
            folder, done = folders[path], done + 1
            if folder.finished:
                outcome = _outcome(folder.read_summary())
            else:
                outcome = "failed"
                cause = failures.get(
                    path, "It has no result here. Do the workers share this folder?"
                )
                failed.append(f"  {folder.path}: {cause} See {logs / Path(job.log).name}")
            print(f"[{done:,}/{len(runs):,}] {folder.path.name}: {outcome}", flush=True)
    if failed:
        heading = (
            f"{len(failed):,} of {len(runs):,} runs failed. The same command tries them again."
        )
        raise RunError("\n".join([heading, *sorted(failed)]))


def _outcome(summary: Mapping[str, Any]) -> str:
    if summary["return_mean"] is not None:
        return f"return {return_text(summary['return_mean'])}"
    loss = summary.get("held_out_loss")
    return "finished" if loss is None else f"held-out loss {loss:.4g}"


def _plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def plan_runs(source: Source, points: Mapping[str, Mapping[str, Any]], out: Path) -> Runs:
    """Return the folder and the config of each point of a grid. Nothing is written.

    A point gets the folder in `out` that already has its settings, or else the one with its name.
    It raises if that folder holds a run with other settings, or one trained with other code.
    """
    made = [RunFolder(path.parent) for path in sorted(out.glob("*/config.yaml"))]
    by_settings = {_identity(_saved_settings(folder)): folder for folder in made}
    runs, resolved, code = {}, {}, {}
    for name, overrides in points.items():
        rest = {key: value for key, value in overrides.items() if key != "seed"}
        if (key := repr(rest)) not in resolved:  # it makes an environment, which is slow
            resolved[key] = resolve(source, rest, saved_config)
            code[key] = provenance.make_record(resolved[key])
        config = resolved[key].replace(seed=overrides.get("seed", resolved[key].seed))
        planned = flatten(config.to_config())
        folder = by_settings.get(_identity(planned))
        if folder is None or _describe_difference(_saved_settings(folder), planned):
            folder = RunFolder(out / name)
            _refuse_other_code(folder, code[key])
            if folder.config.exists() and (
                other := _describe_difference(_saved_settings(folder), planned)
            ):
                raise InputError(f"{folder.path} holds a run with {other}. Use another --out.")
        _refuse_other_code(folder, code[key])
        runs[folder] = config
    return runs


def _refuse_other_code(folder: RunFolder, current: Mapping[str, Any]) -> None:
    """Raise if the run in `folder` was trained with other code than the `current` provenance."""
    if not (folder.config.exists() and folder.was_saved):
        return
    for record in folder.read_provenance() or [{}]:
        other = (
            provenance.first_difference(record, current)
            if "purerl" in record
            else "an earlier purerl"
        )
        if other:
            raise InputError(
                f"{folder.path} was trained with {other}, so its result may not be that of the "
                "code as it is now. Use another --out, or remove that run."
            )


def create_folders(runs: Runs) -> None:
    """Create the folder of each run that does not have one yet."""
    for folder, config in runs.items():
        if not folder.config.exists():
            folder.create(config)


def local_machine(runs: Runs, count: int, cpus: int | None, gpus: float | None) -> Machine:
    """Return an executor for up to `count` local jobs, with room for runs as large as `runs`."""
    return Machine(count, cpus, _gpus_per_run(runs, gpus, local=True), _replay_bytes(runs))


def _gpus_per_run(runs: Runs, given: float | None, local: bool) -> float:
    """Return the GPUs for each run: `given`, or the most `devices` if any run wants a GPU, or 0.

    `device="auto"` wants one only if the runs are `local` and this machine has one.
    """
    if given is not None:
        return given
    asked = {config.device for config in runs.values()}
    wanted = "gpu" in asked or (local and "auto" in asked and jax_has_gpus())
    return max(config.devices for config in runs.values()) if wanted else 0


def _replay_bytes(runs: Runs) -> int:
    """Estimate the size in bytes of the largest replay buffer among `runs`."""
    steps = max(getattr(config.agent, "capacity", 0) for config in runs.values())
    frames = [0]
    for config in {
        repr((c.env, c.env_options, c.wrappers)): c for c in runs.values() if steps
    }.values():
        with config.make_env(num_envs=1) as env:
            frames.append(math.prod(env.spec.frame_shape) * np.dtype(env.spec.obs_dtype).itemsize)
    return steps * (max(frames) + _EXTRA_BYTES_PER_TRANSITION)


def plan_jobs(runs: Runs, logs: Path, capacity: int = 1, max_batch: int | None = None) -> list[Job]:
    """Group runs into jobs, batching the runs that one compiled program can train together.

    A batch has at most `max_batch` runs, by default 64 or what fits 2 GB of replay buffers. It is
    smaller if that is needed to fill `capacity` jobs. Each job gets a log file in `logs`.
    """
    groups: dict[Any, Runs] = {}
    for folder, config in runs.items():
        groups.setdefault(_batch_key(config) or folder, {})[folder] = config
    share, made = math.ceil(len(runs) / max(capacity, 1)), []
    for group in groups.values():
        folders, largest = list(group), min(share, max_batch or _MAX_BATCH)
        if len(folders) > 1 and not max_batch:
            largest = min(
                largest, int(_MAX_REPLAY_BYTES_PER_BATCH // (_replay_bytes(group) + 1)) or 1
            )
        count = math.ceil(len(folders) / largest)
        for part in (folders[i::count] for i in range(count)):
            log = (logs / f"{part[0].root.name}.log").absolute()
            named = trust.modules_of(*trust.code_names(dict(group[part[0]].items())))
            paths = tuple(str(folder.root) for folder in part)
            made.append(Job(paths, str(log), str(Path.cwd()), tuple(named.values())))
    return made


def _batch_key(config: Config) -> Any:
    """Return a key shared by runs that can be batched, or None if this run must train alone.

    Runs can be batched if they differ only in their seed and in their agents' pytree leaves. That
    needs an in-JAX environment id, one device, no pipelined loop, and no rendering, data or
    curriculum.
    """
    alone = config.devices > 1 or config.loop == "pipelined" or config.render or config.data
    if (
        alone
        or config.curriculum.levels
        or not (isinstance(config.env, str) and in_jax(config.env))
    ):
        return None
    rest = {key: value for key, value in config.items() if key not in ("seed", "agent")}
    return repr(rest), jax.tree.structure(config.agent)


def _saved_settings(folder: RunFolder) -> dict[str, Any]:
    """Return a run's settings by dotted key, with defaults for any that a later release added."""
    saved = folder.read_config()
    try:
        saved = folder.config_to_train()
        return flatten(reopen(saved, {}).to_config())
    except InputError:  # another sweep's run, whose agent cannot be imported
        return flatten(saved)


def _identity(settings: Mapping[str, Any]) -> str:
    """Return a string that identifies a run's settings, ignoring `loop` and `lag`."""
    return repr([item for item in settings.items() if item[0] not in ("loop", "lag")])


def _describe_difference(saved: Mapping[str, Any], planned: Mapping[str, Any]) -> str | None:
    """Describe the first setting that differs, or None. An open `loop` or `lag` matches any."""
    for key in {**planned, **saved}:
        # A run stores the loop and the lag that "auto" resolved to.
        left_open = key in ("loop", "lag") and planned.get(key) in ("auto", None)
        if saved.get(key, ...) != planned.get(key, ...) and not left_open:
            was, current = (
                grid.label({key: s[key]}) if key in s else f"no {key}" for s in (saved, planned)
            )
            return f"{was}, where this one has {current}"
    return None
