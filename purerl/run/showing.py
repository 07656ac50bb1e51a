"""The commands `play` on an environment and `report`, as functions. Each has to play episodes."""

from typing import Any

from purerl.agents.uniform import Uniform
from purerl.config.schema import Config
from purerl.errors import InputError, RunError
from purerl.report.playback import Playback
from purerl.run.policy import PathLike, Policy
from purerl.run.run import load
from purerl.store.folder import RunFolder

_REPORTED_STEPS = 1_000  # keeps a report to a few megabytes


def play_random(env: Any, /, video: PathLike | None = None, **arguments: Any) -> Playback:
    """Record episodes of uniformly random actions. The arguments are those of `Run.play`."""
    config = Config(algorithm="uniform", agent=Uniform(), env=env)
    return Policy(config, None).play(video, **arguments)


def write_report(*folders: PathLike, out: PathLike) -> None:
    """Write one self-contained HTML page, with each run's curves, findings and an episode."""
    from purerl.report import page, plots  # matplotlib is slow to import

    runs = plots.existing_folders(folders)
    page.write(out, [page.ReportedRun(run, _episode_for_report(run)) for run in runs])


def _episode_for_report(folder: RunFolder) -> Playback | str:
    """Return an episode of a run's agent, with video if possible, or why none can be played."""
    try:
        run = load(folder.path)
        try:
            return run.play(max_steps=_REPORTED_STEPS, window=False)
        except (InputError, RunError):
            return run.play(max_steps=_REPORTED_STEPS, render=False)
    except (InputError, RunError) as error:
        return str(error)
