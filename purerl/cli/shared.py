"""What the commands share. Each imports what it needs when it runs, so `--help` is instant."""

import gc
import importlib
import itertools
import re
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from purerl import InputError, RunError, __version__
from purerl.system import cache

app = typer.Typer(
    help="Deep reinforcement learning as pure, jitted JAX functions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigName = Annotated[str, typer.Argument(help="A preset, a YAML file or an algorithm's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in steps=1e6 seed=1.")
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]
Folders = Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders.")]
Checkpoint = Annotated[
    Literal["best", "latest"] | None,
    typer.Option(help="By default, the one behind the run's result."),
]
Device = Annotated[Literal["auto", "cpu", "gpu"], typer.Option(help="Where the agent runs.")]
Seed = Annotated[int | None, typer.Option(help="By default, the run's.")]
OtherEnv = Annotated[str | None, typer.Option(metavar="ID", help="Play another environment.")]
Snapshot = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Start from this Atari snapshot.")
]
SnapshotEvery = Annotated[
    float | None,
    typer.Option(metavar="SCORE", help="Save an Atari game at each multiple of this score."),
]


def report(error: InputError | RunError) -> int:
    """Print it, and return the exit status."""
    print(f"purerl: {error}", file=sys.stderr, flush=True)
    return 2 if isinstance(error, InputError) else 1


def import_without_gc(module: str) -> None:
    """Import a module and hide all objects so far from the garbage collector, which saves time.

    They last as long as the command. A process that has imported JAX already may hold objects of
    the user's that need freeing, so there nothing is hidden.
    """
    if "jax" not in sys.modules:
        gc.disable()
        importlib.import_module(module)
        gc.freeze()
        gc.enable()


def is_env_id(target: str) -> bool:
    """Whether an argument names an environment, not a path."""
    return (
        bool(re.search(r"-v\d+$|^gymnax/|^[\w.]{2,}:\w", target))
        and not Path(target).expanduser().exists()
    )


def short_name(target: str) -> str:
    """A config, file or environment as part of a file's name."""
    return re.sub(r"\W+", "-", Path(target).stem)


def default_path(paths: list[Path], name: str) -> Path:
    """A run's or a sweep's own folder is purerl's to write in. The current one is not."""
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
