"""The commands for single runs, from `train` to `report`, and `doctor` and `presets`."""

import contextlib
import functools
import json
import os
import select
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import purerl
from purerl import InputError, RunError
from purerl.cli import shared
from purerl.config import list_presets, read_preset
from purerl.errors import printable, return_text

_SECONDS_TO_LEAVE = 10

Coordinator = Annotated[
    str | None,
    typer.Option(metavar="NAME:PORT", help="For several hosts: the first one, or auto on Slurm."),
]
NumHosts = Annotated[int | None, typer.Option(min=1, help="How many hosts there are.")]
HostId = Annotated[int | None, typer.Option(min=0, help="This host's number, from 0.")]


def train(
    config: shared.ConfigName,
    overrides: shared.Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The run folder. By default, a new one under runs/.")
    ] = None,
    coordinator: Coordinator = None,
    num_hosts: NumHosts = None,
    host_id: HostId = None,
) -> None:
    """Train an agent."""
    keys = shared.config_keys(overrides)
    shared.import_without_gc("purerl.run")
    with _among_hosts(coordinator, num_hosts, host_id):
        purerl.train(config, out=out, **keys)


def resume(
    folder: shared.Folder,
    overrides: shared.Overrides = None,
    coordinator: Coordinator = None,
    num_hosts: NumHosts = None,
    host_id: HostId = None,
) -> None:
    """Continue a run from its latest checkpoint. steps=N sets a new total."""
    keys = shared.config_keys(overrides)
    shared.import_without_gc("purerl.run")
    with _among_hosts(coordinator, num_hosts, host_id):
        purerl.resume(folder, **keys)


@contextlib.contextmanager
def _among_hosts(coordinator: str | None, count: int | None, own: int | None) -> Iterator[None]:
    if coordinator is None:
        if (count, own) != (None, None):
            raise InputError("--num-hosts and --host-id need --coordinator.")
        yield
        return
    import jax

    purerl.connect_hosts(coordinator, count, own)
    try:
        yield
    except (InputError, RunError) as error:
        sys.stdout.flush()
        status = shared.report(error)
        # JAX aborts the hosts that outlive the first, and they may have an error to report. But
        # its shutdown would wait minutes for one that is in the middle of a step.
        (leaving := threading.Thread(target=jax.distributed.shutdown, daemon=True)).start()
        leaving.join(_SECONDS_TO_LEAVE)
        os._exit(status)


def evaluate(
    path: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder or a policy's file.")],
    episodes: Annotated[
        int | None, typer.Option(help="By default, as many as in the run's final evaluation.")
    ] = None,
    checkpoint: shared.Checkpoint = None,
    seed: shared.Seed = None,
    env: shared.OtherEnv = None,
    snapshot: shared.Snapshot = None,
    snapshot_every: shared.SnapshotEvery = None,
    device: shared.Device = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Play whole episodes with a trained agent, and print its score."""
    run = purerl.load(path, checkpoint=checkpoint, device=device)
    result = run.evaluate(
        episodes, seed=seed, env=env, snapshot=snapshot, snapshot_every=snapshot_every
    )
    result["checkpoint_steps"] = int(run.state.steps)
    words = f"Return {return_text(result['return_mean'], result['return_std'])}"
    words += " over {episodes} episodes, with the parameters of step {checkpoint_steps:,}"
    usual = ("return_mean", "return_std", "episodes", "checkpoint_steps")
    more = "".join(f"; {name} {value:.4g}" for name, value in result.items() if name not in usual)
    print(json.dumps(result) if as_json else words.format(**result) + printable(more))


def export(
    folder: shared.Folder,
    out: Annotated[
        Path | None, typer.Option(help="An .npz or .onnx file. By default, DIR/policy.npz.")
    ] = None,
    checkpoint: shared.Checkpoint = None,
    half: Annotated[bool, typer.Option("--half", help="Round parameters to float16.")] = False,
) -> None:
    """Write a run's policy as one small file: .npz for eval and play, or .onnx to deploy."""
    path = purerl.load(folder, checkpoint=checkpoint).export(
        out or folder / "policy.npz", half=half
    )
    print(f"Wrote {path} ({path.expanduser().stat().st_size / 1e3:,.0f} kB)")


def doctor(
    target: Annotated[
        str,
        typer.Argument(
            help="A script or notebook to run, a run folder, a log or its folder, an "
            "environment's id, or data=PATH."
        ),
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="Arguments for the script.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="The most time for a script; 330 by default.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    unprotected: Annotated[
        bool,
        typer.Option("--unprotected", help="Run a script even where your files cannot be guarded."),
    ] = False,
) -> None:
    """Diagnose why a script or run does not learn, or check an environment or data.

    Findings exit 1.
    """
    check: Any
    if target.startswith("data="):
        keys = shared.config_keys([target, *(arguments or ())])
        keys = {key.removeprefix("data_options."): value for key, value in keys.items()}
        check = functools.partial(purerl.check.data, str(keys.pop("data")), raises=False, **keys)
    elif target.endswith((".py", ".ipynb")):
        print(f"purerl: running {target} to watch it", file=sys.stderr)
        options: Any = {"seconds": seconds, "raises": False, "unprotected": unprotected}
        # A pipe that stays open and empty, as a job runner's may, is not waited for.
        with contextlib.suppress(OSError):  # an input that is no file
            if not sys.stdin.isatty() and select.select([sys.stdin], [], [], 0.2)[0]:
                options["stdin"] = os.read(sys.stdin.fileno(), 1 << 20)
        check = functools.partial(purerl.check.script, target, arguments or (), **options)
    elif arguments or seconds is not None:
        raise InputError("Arguments and --seconds are for a script: a .py or an .ipynb file.")
    elif (path := Path(target).expanduser()).exists() and not (path / "run.json").is_file():
        from purerl.doctor.logs import diagnose_log  # purerl.check would import JAX

        check = functools.partial(diagnose_log, path)
    else:
        kind: Any = purerl.check.env if shared.is_env_id(target) else purerl.check.run
        check = functools.partial(kind, target, raises=False)
    with contextlib.redirect_stdout(sys.stderr):  # an environment may print
        diagnosis = check()
    print(json.dumps(diagnosis.to_json()) if as_json else diagnosis)
    raise typer.Exit(0 if diagnosis else 3 if diagnosis.inconclusive else 1)


def presets(
    name: Annotated[str | None, typer.Argument(help="Print this preset's YAML.")] = None,
) -> None:
    """List the presets, or print one."""
    if name is not None:
        print(read_preset(name), end="")
        return
    for preset in list_presets():
        print(f"{preset:<22}{read_preset(preset).splitlines()[0].lstrip('# ')}")


def play(
    target: Annotated[
        str,
        typer.Argument(help="A run folder, a policy's file, or an environment to play at random."),
    ],
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An .mp4 or .gif, in place of the window.")
    ] = None,
    values: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot the agent's values along the way.")
    ] = None,
    episodes: int = 1,
    max_steps: Annotated[int | None, typer.Option(help="The limit on total steps.")] = None,
    checkpoint: shared.Checkpoint = None,
    seed: shared.Seed = None,
    env: shared.OtherEnv = None,
    snapshot: shared.Snapshot = None,
    snapshot_every: shared.SnapshotEvery = None,
    device: shared.Device = "auto",
) -> None:
    """Watch an agent in a window, or with no screen save a video, and print its returns."""
    options: dict[str, Any] = {"episodes": episodes, "max_steps": max_steps, "seed": seed}
    options |= {"env": env, "snapshot": snapshot, "snapshot_every": snapshot_every}
    path = Path(target).expanduser()
    if not shared.is_env_id(target):
        result = purerl.load(path, checkpoint=checkpoint, device=device).play(video, **options)
    elif values or checkpoint:
        problem = "is played at random, so there are no values or checkpoints."
        raise purerl.InputError(f"{target} {problem}")
    else:
        result = purerl.play_random(target, video, **options)
    if not (video or result.shown):
        name = "play" if path.is_dir() else shared.short_name(target)
        result.save(video := shared.default_path([path], f"{name}.mp4"))

    returns = ", ".join(map(return_text, result.returns))
    together = " altogether" if episodes > 1 else ""
    print(f"Return {returns} in {len(result.rewards) - 1:,} steps{together}")
    for written in filter(None, (video, *result.snapshots)):
        print(f"Wrote {written}")
    if values:
        result.plot_values().save(values)
        print(f"Wrote {values}")


def plot(
    folders: shared.Folders,
    out: Annotated[
        Path | None,
        typer.Option(
            help="A .png, .svg or .pdf. By default DIR/plot.png, or plot.png for several."
        ),
    ] = None,
    x: Annotated[Literal["steps", "episodes", "time"], typer.Option(help="The axis.")] = "steps",
    window: Annotated[int | None, typer.Option(help="Episodes in the moving average.")] = None,
    threshold: Annotated[
        list[float] | None, typer.Option(help="A return to mark, in place of the usual ones.")
    ] = None,
) -> None:
    """Plot the returns of one run or of several to an image file."""
    out = out or shared.default_path(folders, "plot.png")
    purerl.plot(*folders, x=x, window=window, thresholds=threshold).save(out)
    print(f"Wrote {out}")


def report(
    folders: shared.Folders,
    out: Annotated[
        Path | None, typer.Option(help="By default DIR/report.html, or report.html for several.")
    ] = None,
) -> None:
    """Write one self-contained HTML page about one run or several."""
    out = out or shared.default_path(folders, "report.html")
    purerl.write_report(*folders, out=out)
    print(f"Wrote {out}")
