"""Options and helpers that the commands share. Heavy imports are deferred, so `--help` is fast."""

import gc
import importlib
import itertools
import re
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from purerl import InputError, RunError, __version__
from purerl.config import parse_overrides
from purerl.system import cache, fast_paths

app = typer.Typer(
    help="Deep reinforcement learning as pure, jitted JAX functions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigName = Annotated[str, typer.Argument(help="A preset, a YAML file, an algorithm or auto.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in steps=1e6 seed=1.")
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Folders = Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")]
Checkpoint = Annotated[
    Literal["best", "latest"] | None,
    typer.Option(help="By default, the one that gave the run's result."),
]
Device = Annotated[Literal["auto", "cpu", "gpu"], typer.Option(help="Where the agent runs.")]
Seed = Annotated[int | None, typer.Option(help="By default, the run's seed.")]
OtherEnv = Annotated[str | None, typer.Option(metavar="ID", help="Play another environment.")]
Snapshot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Start from this Atari snapshot.")
]
SnapshotEvery = Annotated[
    float | None,
    typer.Option(metavar="SCORE", help="Save an Atari game at each multiple of this score."),
]


def report(error: InputError | RunError) -> int:
    """Print an error to standard error, and return its exit status: 2 for bad input, else 1."""
    print(f"purerl: {error}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, InputError) else 1


def config_keys(overrides: list[str] | None) -> dict[str, Any]:
    """Parse `key=value` arguments, and refuse the names of the functions' own arguments."""
    keys = parse_overrides(overrides or [])
    for name in keys.keys() & {"out", "progress", "callbacks"}:
        raise InputError(f"{name}: unknown key.{' Did you mean --out?' if name == 'out' else ''}")
    return keys


def import_without_gc(module: str) -> None:
    """Import a module with garbage collection off, and then freeze all objects, to save time.

    If JAX has been imported already, the process may hold user objects that need freeing, so this
    does nothing.
    """
    if "jax" not in sys.modules and fast_paths.enabled("gc_freeze"):
        gc.disable()
        importlib.import_module(module)
        gc.freeze()
        gc.enable()


def is_env_id(target: str) -> bool:
    """Return whether `target` is like `Name-v0`, `gymnax/…` or `module:Name`, and no path."""
    return (
        bool(
            re.search(
                r"-v\d+$|^(brax|craftax|gymnax|jaxmarl|jumanji|pettingzoo|playground)/|^[\w.]{2,}:\w",
                target,
            )
        )
        and not Path(target).expanduser().exists()
    )


def short_name(target: str) -> str:
    """Return the stem of `target`, with a hyphen for each run of non-word characters."""
    return re.sub(r"\W+", "-", Path(target).stem)


def default_path(paths: list[Path], name: str) -> Path:
    """Return `name` in the only path given, if that is a folder other than the current one.

    Otherwise return it in the current folder, numbered if need be so that it is unused.
    """
    own = len(paths) == 1 and paths[0].is_dir() and paths[0].resolve() != Path.cwd()
    if own:
        return paths[0] / name
    numbered = (Path(name).with_stem(f"{Path(name).stem}-{n}") for n in itertools.count(2))
    return next(path for path in itertools.chain([Path(name)], numbered) if not path.exists())


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    cache.enable_for_command()
