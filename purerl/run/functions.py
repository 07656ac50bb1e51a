"""The commands `train` and `resume` as functions, and `load`."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from purerl.agents import Agent
from purerl.report.progress import Display
from purerl.run.keeper import Keeper, Plan
from purerl.run.run import Callbacks, Run, as_callbacks
from purerl.settings import SettingError
from purerl.store.config import Config, Which
from purerl.store.folder import RunFolder
from purerl.store.layers import names
from purerl.store.resolve import Source
from purerl.store.revise import reopen
from purerl.training.device import training_device
from purerl.training.driver import Callback
from purerl.training.fitting import closing_words
from purerl.training.ledger import Ledger


def train(
    config: Source,
    /,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    callbacks: Callbacks = (),
    **overrides: Any,
) -> Run:
    """Train an agent, as `purerl train` does. The arguments are those of `Run` and `Run.fit`.

    Raises:
        InputError: Before anything is written.
        RunError: If training cannot go on. The checkpoints so far stay usable.
    """
    return train_with(config, overrides, out, progress, as_callbacks(callbacks))


def resume(
    path: str | os.PathLike[str],
    /,
    *,
    progress: bool = True,
    callbacks: Callbacks = (),
    **overrides: Any,
) -> Run:
    """Carry a run on from its latest checkpoint, as `purerl resume` does.

    Args:
        overrides: Config keys that may change, such as `steps`, which is a total. `agent` and
            `env` also pass the Python objects that a config could not hold.
    """
    return resume_with(path, overrides, progress, as_callbacks(callbacks))


def load(
    path: str | os.PathLike[str],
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
    objects = {key: value for key, value in (("agent", agent), ("env", env)) if value is not None}
    return Run._of(Keeper.open(path, checkpoint, device, objects))


def train_with(
    source: Source,
    overrides: Mapping[str, Any],
    out: Any = None,
    progress: bool = True,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """`train` with the overrides in a mapping, where no key can be taken for an argument."""
    keeper = Keeper.create(source, overrides, out, progress)
    return _finish(keeper, lambda config, _: config, callbacks)


def resume_with(
    path: str | os.PathLike[str],
    overrides: Mapping[str, Any],
    progress: bool = True,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """`resume` with the overrides in a mapping."""
    folder = RunFolder.existing(path)
    saved = folder.read_config()
    config = reopen(saved, overrides)
    keeper = Keeper(config, folder, training_device(config), progress)
    if config.to_config() == reopen(saved, {}).to_config() and folder.finished:
        hint = "This run has finished. To train on, resume it with a larger steps=N."
        Display(None, progress).say(f"{closing_words(folder)}\n{hint}")
        return Run._of(keeper)

    def plan(config: Config, ledger: Ledger) -> Config:
        if config.steps == saved.get("steps"):
            return config
        if config.steps <= ledger.steps:
            raise SettingError("steps", f"is a total, and the run has {ledger.steps:,} already.")
        passed = dict.fromkeys(set(ledger.stops_met(config.stop)) - names(overrides, "stop"))
        return config.replace(stop=config.stop.replace(**passed))

    return _finish(keeper, plan, callbacks)


def _finish(keeper: Keeper, plan: Plan, callbacks: Sequence[Callback]) -> Run:
    with contextlib.closing(keeper):  # a script may train many, and each holds a replay
        keeper.fit(plan, callbacks)
    return Run._of(keeper)
