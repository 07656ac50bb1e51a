"""The commands that work on many runs: `sweep`, `tune` and `compare`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

import purerl
from purerl.cli import shared
from purerl.config import parse_overrides

Cpus = Annotated[int | None, typer.Option(min=1, help="Cores to set aside for each process.")]
Gpus = Annotated[
    float | None,
    typer.Option(min=0, max=1024, help="GPUs for each process; 0.5 lets two share one."),
]

By = Annotated[
    str,
    typer.Option(metavar="METRIC", help="Any logged metric; --by=-info_cost if less is better."),
]


def sweep(
    config: shared.ConfigName,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=A,B,...]...", help="As in seed=0..9 agent.n_step=1,3."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The sweep's folder. By default runs/CONFIG-sweep.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to send the runs to.")
    ] = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    runs_per_batch: Annotated[
        int | None, typer.Option(min=1, help="The most in-JAX runs to batch in one program.")
    ] = None,
) -> None:
    """Train every combination of values. Run it again to finish the remaining runs."""
    runs, out = purerl.parse_grid(*overrides or []), _folder(out, config, "sweep")
    _stay_off_gpus()
    purerl.sweep(
        config,
        runs,
        out=out,
        scheduler=scheduler,
        cpus=cpus,
        gpus=gpus,
        runs_per_batch=runs_per_batch,
    )


def tune(
    config: shared.ConfigName,
    overrides: shared.Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The search's folder. By default runs/CONFIG-tune.")
    ] = None,
    trials: Annotated[
        int, typer.Option(min=1, max=10_000, help="The total number of trials.")
    ] = 30,
    seeds: Annotated[int, typer.Option(min=1, max=1_000, help="Runs in each trial.")] = 3,
    confirm: Annotated[
        int, typer.Option(min=0, max=1_000, help="Fresh seeds on which to check the winner.")
    ] = 10,
    storage: Annotated[
        str | None, typer.Option(metavar="URL", help="An Optuna storage; by default DIR/study.db.")
    ] = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    by: By = "return_mean",
) -> None:
    """Search the ranges in a config's `search` section, and write the best as a preset."""
    keys = parse_overrides(overrides or [])
    _stay_off_gpus()
    purerl.tune(
        config,
        keys,
        out=_folder(out, config, "tune"),
        trials=trials,
        seeds=seeds,
        confirm=confirm,
        storage=storage,
        by=by,
        cpus=cpus,
        gpus=gpus,
    )


def compare(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Folders of runs or of sweeps.")
    ],
    score: Annotated[
        Literal["final", "curve"],
        typer.Option(help="A run's result, or the mean of its curve: how soon it learnt."),
    ] = "final",
    out: Annotated[
        Path | None, typer.Option(help="The plot. By default DIR/compare.png, or compare.png.")
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the tables as CSV.")
    ] = None,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write Markdown tables.")
    ] = None,
    latex: Annotated[Path | None, typer.Option(metavar="FILE", help="Write LaTeX tables.")] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="GROUP=TEXT", help="A name for a group, or for the runs in a folder."),
    ] = None,
    normalize: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Pool tasks by their scores for 0 and 1, from YAML."),
    ] = None,
    by: By = "return_mean",
) -> None:
    """Group runs by the settings that differ, test which groups score better, and plot them."""
    out = out or shared.default_path(folders, "compare.png")
    pairs = [each.rpartition("=")[::2] for each in label or ()]
    if not all(map(all, pairs)):
        raise purerl.InputError("--label should be GROUP=TEXT, as in --label runs/ppo=PPO.")
    files = {"plot": out, "csv": csv, "markdown": markdown, "latex": latex}
    how = {"score": score, "by": by, "labels": dict(pairs), "normalize": normalize}
    print(purerl.compare(*folders, **files, **how), end="\n\n")  # type: ignore[arg-type]
    for written in filter(None, files.values()):
        print(f"Wrote {written}")


def job(folders: list[str], core: list[int] | None = None) -> None:
    """Train the given runs, as one worker process of a sweep or a search."""
    from purerl.experiments.jobs import serve

    serve(folders, core or [])


def _folder(out: Path | None, config: str, kind: str) -> Path:
    """Return `out`, or else `runs/CONFIG-KIND`, which a repeated command finds again."""
    return out.expanduser() if out else Path("runs", f"{shared.short_name(config)}-{kind}")


def _stay_off_gpus() -> None:
    """Keep this process's JAX on the CPU, unless already imported, to leave the GPUs to runs."""
    if "jax" not in sys.modules:
        import jax

        jax.config.update("jax_platforms", "cpu")
