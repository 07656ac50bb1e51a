"""The commands `train` and `resume` as functions, and `load`."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

import jax

from purerl.agents import Agent
from purerl.config.layers import nest
from purerl.config.lengths import lengthened
from purerl.config.plain import flatten
from purerl.config.resolve import Source
from purerl.config.revise import reopen
from purerl.config.schema import Config, Which
from purerl.config.strangers import refuse_strangers_code
from purerl.report.progress import Display
from purerl.run import loop
from purerl.run.callbacks import Callbacks, as_callbacks
from purerl.run.device import training_device
from purerl.run.hooks import closing_words
from purerl.run.policy import PathLike
from purerl.run.progress import Progress
from purerl.run.run import Run
from purerl.settings import SettingError
from purerl.store.folder import RunFolder
from purerl.store.saved import open_saved


def train(
    config: Source,
    /,
    *,
    out: PathLike | None = None,
    progress: bool = True,
    callbacks: Callbacks = (),
    **overrides: Any,
) -> Run:
    """Train an agent, as `purerl train` does. The arguments are those of `Run` and `Run.fit`.

    Raises:
        InputError: Before anything is written.
        RunError: If training cannot go on. The checkpoints so far stay usable.

    Examples:
        >>> run = purerl.train("ppo", env="purerl/CartPole-v1", steps=1, progress=False)
        >>> purerl.load(run.path).act(np.zeros((3, 4))).shape
        (3,)
    """
    if overrides.get("env", "") is None:
        raise SettingError("env", "should name an environment, not None.")
    functions, run = as_callbacks(callbacks), Run(config, out=out, progress=progress, **overrides)
    with contextlib.closing(run), run._training() as (session, interrupted):
        loop.train([session], interrupted, functions, progress)
        if not interrupted.is_set():
            session.envs.warn_of_drift()
    return run


def resume(
    path: PathLike, /, *, progress: bool = True, callbacks: Callbacks = (), **overrides: Any
) -> Run:
    """Carry a run on from its latest checkpoint, as `purerl resume` does.

    Args:
        overrides: Config keys that may change, such as `steps`, which is a total. `agent` and
            `env` also pass the Python objects that a config could not hold.
    """
    functions, folder = as_callbacks(callbacks), RunFolder.existing(path)
    config = reopen(saved := folder.config_to_train(), overrides)
    run = Run._existing(config, folder, training_device(config), progress)
    if flatten(config.to_config()).items() >= flatten(saved).items() and folder.finished:
        hint = "This run has finished. To train on, resume it with a larger steps=N."
        Display(None, progress).say(f"{closing_words(folder)}\n{hint}")
        return run

    def extend(config: Config, so_far: Progress) -> Config:
        """A new total drops the reasons to stop that hold already, unless they are given again."""
        if config.steps == saved.get("steps"):
            return config
        if config.steps <= so_far.steps:
            raise SettingError("steps", f"is a total, and the run has {so_far.steps:,} already.")
        passed = set(so_far.stops_met(config.stop)) - set(nest(overrides).get("stop") or ())
        planned = config.planned_steps or saved["steps"]
        stop = config.stop.replace(**dict.fromkeys(passed))
        config = config.replace(planned_steps=planned, stop=stop)
        given = [k for k, v in config.agent.to_config().items() if v != saved["agent"].get(k)]
        return lengthened(config, config.steps, so_far.steps, so_far.latest["episodes"], given)

    with contextlib.closing(run), run._training(extend) as (session, interrupted):
        loop.train([session], interrupted, functions, progress)
        if not interrupted.is_set():
            session.envs.warn_of_drift()
    return run


def load(
    path: PathLike,
    *,
    checkpoint: Which | None = None,
    device: str = "auto",
    agent: Agent | None = None,
    env: Any = None,
) -> Run:
    """Open a run folder or an exported policy, with the settings that it was trained with.

    Args:
        checkpoint: `"best"` or `"latest"`; by default the one behind the run's result.
        agent: The agent again, if it held Python objects, which no config can.
        env: The environment again, if it was a Python object.
    """
    saved = open_saved(path, checkpoint)
    objects = {key: value for key, value in (("agent", agent), ("env", env)) if value is not None}
    if agent is None:
        refuse_strangers_code(path, saved.config.get("algorithm"))
    config = reopen(saved.config, objects)
    if saved.edits:
        warnings.warn(
            f"The config of {path} has been edited: {saved.edits}. The policy is loaded with the "
            "settings that it was trained with.",
            stacklevel=2,
        )
    run = Run._existing(config, saved.folder or Path(path), device)
    run._on_disk = saved.config  # so that `fit` takes up what has been revised since
    with jax.default_device(run._device):
        run._state, run._which = saved.train_state(run.agent), checkpoint
    return run
