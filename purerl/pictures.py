"""The commands `plot` and `report`, and `play` on an environment, as functions.

Each imports what it needs when it runs, so that a plot does not wait for JAX.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from purerl.errors import InputError, RunError
from purerl.store.folder import RunFolder

if TYPE_CHECKING:
    from purerl.report.figures import Plot
    from purerl.report.playback import Playback

PathLike = str | os.PathLike[str]

_REPORTED_STEPS = 1_000  # keeps a page to a few megabytes


def plot(
    *folders: PathLike,
    x: str = "steps",
    window: int | None = None,
    thresholds: Sequence[float] | float | None = None,
) -> "Plot":
    """The learning curves of run folders, as a matplotlib figure that has `save(path)`.

    It reads only their logs, so their agents' classes need not be at hand.

    Args:
        x: `"steps"`, `"episodes"` or `"time"`.
        window: Episodes in the moving average; by default up to 100.
        thresholds: Returns to mark; by default the environment's own.
    """
    from purerl.report.curves import learning_curves

    return learning_curves(_existing(folders), x, window, thresholds)


def write_report(*folders: PathLike, out: PathLike) -> None:
    """Write one self-contained HTML page, with each run's curves, findings and an episode."""
    from purerl.report import page

    page.write(out, [page.Subject(run, _episode(run)) for run in _existing(folders)])


def play_random(env: Any, /, video: PathLike | None = None, **arguments: Any) -> "Playback":
    """Record episodes of uniformly random actions. The arguments are those of `Run.play`."""
    from purerl.agents.uniform import Uniform
    from purerl.config.schema import Config
    from purerl.run.policy import Policy

    config = Config(algorithm="uniform", agent=Uniform(), env=env)
    return Policy(config, None).play(video, **arguments)


def _existing(folders: Sequence[PathLike]) -> list[RunFolder]:
    if not folders:
        raise InputError("Name at least one run folder.")
    return [RunFolder.existing(folder) for folder in folders]


def _episode(folder: RunFolder) -> "Playback | str":
    """An episode of the run's agent, drawn if it can be, or the reason why there is none."""
    from purerl.run import load

    try:
        run = load(folder.path)
        try:
            return run.play(max_steps=_REPORTED_STEPS, window=False)
        except (InputError, RunError):
            return run.play(max_steps=_REPORTED_STEPS, render=False)
    except (InputError, RunError) as error:
        return str(error)
