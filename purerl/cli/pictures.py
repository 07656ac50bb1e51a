"""The commands that show things."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from purerl.cli import shared
from purerl.errors import InputError, RunError

if TYPE_CHECKING:
    from purerl.report.playback import Playback

_REPORTED_STEPS = 1_000  # keeps a page to a few megabytes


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
    max_steps: Annotated[int | None, typer.Option(help="Stop after so many in all.")] = None,
    checkpoint: shared.Checkpoint = None,
    seed: shared.Seed = None,
    env: shared.OtherEnv = None,
    snapshot: shared.Snapshot = None,
    snapshot_every: shared.SnapshotEvery = None,
    device: shared.Device = "auto",
) -> None:
    """Watch an agent: in a window where there is a screen, and otherwise as a video."""
    from purerl.report import figures, screens
    from purerl.run import load
    from purerl.training import playing

    if values:
        figures.check_format(values)
    options = playing.Options(
        episodes=episodes,
        max_steps=max_steps,
        seed=seed,
        env=env,
        snapshot=snapshot,
        snapshot_every=snapshot_every,
    )
    path = Path(target).expanduser()
    if not (video or screens.has_screen()):
        name = "play" if path.is_dir() else shared.short_name(target)
        video = shared.default_path([path], f"{name}.mp4")
    if not shared.is_env_id(target):
        run = load(path, checkpoint=checkpoint, device=device)
        result = run.play(video, **dict(options.items()))
    elif values or checkpoint:
        raise InputError(f"{target} is played at random, so there are no values or checkpoints.")
    else:
        config = playing.random_config(target)
        result = playing.show(config, None, options, Path("snapshots"), video, None)

    returns = ", ".join(f"{value:,.1f}" for value in result.returns)
    print(f"Return {returns} in {len(result.rewards) - 1:,} steps" + " altogether" * (episodes > 1))
    if values:
        result.plot_values().save(values)
    for written in filter(None, (video, values, *result.snapshots)):
        print(f"Wrote {written}")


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
    """Plot the returns of one run or of several."""
    from purerl.report.curves import learning_curves
    from purerl.store.folder import RunFolder

    runs = [RunFolder.existing(folder) for folder in folders]
    out = out or shared.default_path(folders, "plot.png")
    learning_curves(runs, x, window, threshold).save(out)
    print(f"Wrote {out}")


def report(
    folders: shared.Folders,
    out: Annotated[
        Path | None, typer.Option(help="By default DIR/report.html, or report.html for several.")
    ] = None,
) -> None:
    """Write one self-contained HTML page about one run or several."""
    from purerl.report import page
    from purerl.store.folder import RunFolder

    runs = [RunFolder.existing(folder) for folder in folders]
    out = out or shared.default_path(folders, "report.html")
    page.write(out, [page.Subject(run, _episode(run.path)) for run in runs])
    print(f"Wrote {out}")


def _episode(folder: Path) -> "Playback | str":
    """An episode of the run's agent, drawn if it can be, or the reason why there is none."""
    from purerl.run.keeper import Keeper
    from purerl.training import playing

    try:
        run = Keeper.open(folder, None, "auto", {})
        arguments = run.config, run.state, playing.Options(max_steps=_REPORTED_STEPS), folder
        try:
            return playing.play(*arguments)
        except (InputError, RunError):
            return playing.play(*arguments, draw=False)
    except (InputError, RunError) as error:
        return str(error)
