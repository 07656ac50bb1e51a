"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from purerl import __version__
from purerl.errors import InputError, suggest

app = typer.Typer(
    help="Deep reinforcement learning as pure, jitted JAX functions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A preset, a YAML file or an algorithm's name.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="As in seed=1 agent.gamma=0.98."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder. By default, a new one under runs/.")
    ] = None,
) -> None:
    """Train an agent."""
    from purerl.store.yaml_io import parse_overrides

    parsed = parse_overrides(overrides or [])
    _use_compilation_cache()
    from purerl.run import train_with

    train_with(config, parsed, out)


@app.command("eval")
def evaluate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    episodes: Annotated[
        int | None, typer.Option(help="By default, as many as in the run's final evaluation.")
    ] = None,
    checkpoint: Annotated[
        Literal["best", "latest"] | None,
        typer.Option(help="By default, the one behind the run's result."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="By default, the run's.")] = None,
    env: Annotated[str | None, typer.Option(help="Play another environment.")] = None,
    device: Literal["auto", "cpu", "gpu"] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Play whole episodes with a trained agent, and print its score."""
    _use_compilation_cache()
    from purerl.run import load

    run = load(folder, checkpoint=checkpoint, device=device)
    result = run.evaluate(episodes, seed=seed, env=env) | {"checkpoint_steps": int(run.state.steps)}
    words = (
        "Return {return_mean:,.1f} ± {return_std:,.1f} over {episodes} episodes, with the "
        "parameters of step {checkpoint_steps:,}"
    )
    print(json.dumps(result) if as_json else words.format(**result))


@app.command()
def presets(
    name: Annotated[str | None, typer.Argument(help="Print this preset's YAML.")] = None,
) -> None:
    """List the presets, or print one."""
    from purerl.store.presets import describe, presets

    files = presets()
    if name is None:
        for preset, path in files.items():
            print(f"{preset:<22}{describe(path)}")
    elif name in files:
        print(files[name].read_text(encoding="utf-8"), end="")
    else:
        raise InputError(f"There is no preset '{name}'.{suggest(name, files)}")


def _use_compilation_cache() -> None:
    """Keep compiled programs between commands. JAX's own variables, where set, win."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(home / "purerl" / "jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
