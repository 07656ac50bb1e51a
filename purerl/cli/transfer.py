"""The commands that bring models and settings in from other libraries, and send data out."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import purerl
from purerl.cli import shared
from purerl.errors import return_text


def import_file(
    file: Annotated[
        Path, typer.Argument(help="A model's .zip, or a YAML file of RL Zoo's hyperparams.")
    ],
    overrides: shared.Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder for a model, or the config's file.")
    ] = None,
    vecnormalize: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, the one beside the model.")
    ] = None,
) -> None:
    """Make a run of a Stable-Baselines3 model, or a config of an RL Zoo entry. Give env=ID."""
    keys = shared.config_keys(overrides)
    if "env" not in keys:
        raise purerl.InputError("env: is missing. Name the environment, as in env=CartPole-v1.")
    if file.suffix.lower() in (".yml", ".yaml"):
        out = out or shared.default_path([], f"{file.stem}-{shared.short_name(keys['env'])}.yaml")
        purerl.import_zoo(file, out=out, **keys)
        notes = (
            line[2:] for line in out.expanduser().read_text("utf-8").splitlines() if line[0] == "#"
        )
        print(*notes, f"Wrote {out}\nTo train it: purerl train {shlex.quote(str(out))}", sep="\n")
        return
    keys.setdefault("vecnormalize", vecnormalize)
    run = purerl.import_sb3(file, out=out, **keys)
    command = f"purerl resume {shlex.quote(str(run.path))} steps=N"
    print(f"Wrote {run.path}\nTo train on, with N above {run.summary['steps']:,}: {command}")


def record(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder or a policy's file.")],
    episodes: Annotated[int, typer.Option(help="How many to play.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the dataset.")],
    explore: Annotated[bool, typer.Option("--explore", help="Act as in training.")] = False,
    checkpoint: shared.Checkpoint = None,
    seed: shared.Seed = None,
    env: shared.OtherEnv = None,
    device: shared.Device = "auto",
) -> None:
    """Play episodes with a trained agent, and write them as a Minari dataset."""
    run = purerl.load(path, checkpoint=checkpoint, device=device)
    result = run.record(out, episodes, explore=explore, seed=seed, env=env)
    words = "{steps:,} steps in {episodes:,} episodes, with return ".format(**result)
    print(f"{words}{return_text(result['return_mean'], result['return_std'])}\nWrote {out}")
