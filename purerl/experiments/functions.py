"""The commands `sweep`, `tune` and `compare` as functions. Importing this does not import JAX."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from purerl.errors import InputError
from purerl.experiments import grid
from purerl.system.streams import outliving_the_terminal

PathLike = str | os.PathLike[str]


def parse_grid(*arguments: str) -> dict[str, dict[str, Any]]:
    """Every combination of `key=a,b` arguments: the overrides of each run, by its folder's name.

    Examples:
        >>> purerl.parse_grid("seed=0..1", "steps=1000")
        {'seed=0': {'steps': 1000, 'seed': 0}, 'seed=1': {'steps': 1000, 'seed': 1}}
    """
    return grid.points(grid.parse(arguments))


def sweep(
    config: Any,
    runs: Mapping[str, Mapping[str, Any]],
    /,
    *,
    out: PathLike,
    scheduler: str | None = None,
    cpus: int | None = None,
    gpus: float | None = None,
    runs_per_batch: int | None = None,
) -> None:
    """Train each of `runs` that has not finished, in other processes, as `purerl sweep` does.

    Args:
        config: A preset, a YAML file, an algorithm's name or a mapping, without Python objects.
        runs: Each run's overrides, by the name of its folder within `out`. See `parse_grid`.
        scheduler: The address of a Dask scheduler to send the runs to.
        cpus: Cores to set aside for each process.
        gpus: GPUs for each process; 0.5 lets two share one.
        runs_per_batch: The most in-JAX runs that one program steps.

    Raises:
        RunError: Once the others have finished, with a list of the runs that failed.
    """
    from purerl.experiments.sweep import sweep

    with outliving_the_terminal():
        sweep(config, runs, Path(out).expanduser(), scheduler, cpus, gpus, runs_per_batch)


def tune(
    config: Any,
    overrides: Mapping[str, Any] | None = None,
    /,
    *,
    out: PathLike,
    trials: int = 30,
    seeds: int = 3,
    confirm: int = 10,
    storage: str | None = None,
    cpus: int | None = None,
    gpus: float | None = None,
    by: str = "return_mean",
) -> Path:
    """Search the ranges in a config's `search` section, and return the best preset's file.

    Args:
        trials: How many the study is to have in all.
        seeds: For each trial.
        confirm: Fresh seeds on which the winner is compared with the start.
        storage: The URL of Optuna's, in place of `study.db` in `out`.
        by: The logged figure to raise, or after a `-`, to lower.
    """
    from purerl.experiments.tune import Search

    if min(trials, seeds, confirm + 1) < 1:
        raise InputError("trials and seeds should be at least 1, and confirm at least 0.")
    search = Search(config, overrides or {}, Path(out).expanduser(), seeds, by)
    with outliving_the_terminal(), search.machine(trials, cpus, gpus) as machine:
        best = search.best(trials, machine, storage)
        print(f"Wrote {(preset := search.write_preset(best))}", flush=True)
        if confirm:
            search.confirm(best, confirm, machine)
    return preset


def compare(
    *folders: PathLike,
    score: Literal["final", "curve"] = "final",
    plot: PathLike | None = None,
    csv: PathLike | None = None,
    markdown: PathLike | None = None,
    by: str = "return_mean",
) -> str:
    """Group runs by the settings that differ, and return tables of which differences are real.

    Args:
        folders: Of runs or of sweeps.
        score: A run's result, or the mean of its curve: how soon it learnt.
        plot: A file for the picture. `csv` and `markdown` are files for the tables.
        by: The logged figure that scores a run, with a `-` in front if less is better.
    """
    from purerl.experiments import comparison, plots, tables
    from purerl.report.figures import check_format
    from purerl.store.files import output

    if score not in ("final", "curve"):
        raise InputError(f"score should be 'final' or 'curve', not {score!r}.")
    if plot:
        check_format(plot)
    paths: Sequence[Path] = list(map(Path, folders))
    result = comparison.compare_folders(paths, score, by)
    if plot:
        plots.plot(result).save(plot)
    for path, render in ((csv, tables.as_csv), (markdown, tables.as_markdown)):
        if path:
            with output(path) as draft:
                draft.write_text(render(result), encoding="utf-8")
    return tables.as_text(result)
