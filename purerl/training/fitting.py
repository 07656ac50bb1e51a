"""One stretch of training, from its first line of output to its result."""

import contextlib
import functools
import shlex
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from purerl.errors import RunError
from purerl.programs import current_device
from purerl.schedules import Schedule
from purerl.store.config import title
from purerl.store.folder import RunFolder
from purerl.training import seeds
from purerl.training.device import device_note
from purerl.training.driver import (
    FROM_CALLBACK,
    Callback,
    Chunk,
    Driver,
    Interrupted,
    Stepping,
    timed,
)
from purerl.training.live import LiveRun
from purerl.training.outputs import Outputs
from purerl.training.process import CompileClock, importing
from purerl.version import __version__

_NO_RESULT = dict.fromkeys(("return_mean", "return_std", "episodes"))


def fit(
    live: LiveRun,
    folder: RunFolder,
    interrupted: threading.Event,
    callbacks: Sequence[Callback],
    visible: bool,
) -> None:
    """Train in a folder that the caller has locked, until done or `interrupted`.

    If this raises, `live` is spent, and only the folder's checkpoints can be relied on.
    """
    run = stretch(live, folder, interrupted, callbacks, visible)
    with contextlib.suppress(StopIteration), contextlib.closing(run), CompileClock() as compiling:
        rounds = next(run)
        while True:
            try:
                step = functools.partial(live.team.step, live.state, rounds)
                (state, metrics), seconds = timed(step, compiling)
            except Exception as error:
                rounds = run.throw(error)
            else:
                rounds = run.send(Chunk(state, metrics, rounds, seconds))


def stretch(
    live: LiveRun,
    folder: RunFolder,
    interrupted: threading.Event,
    callbacks: Sequence[Callback],
    visible: bool,
) -> Stepping[None]:
    """All of `fit` but the rounds themselves."""
    _warn_if_frozen(live)
    with _disk_errors(folder), importing("orbax.checkpoint", "purerl.report.curves"):
        live.take_over(folder)
        with Outputs(live, folder, visible) as outputs, CompileClock() as compiling:
            outputs.display.say(_opening(live))
            if visible and live.config.device == "auto" and (note := device_note(current_device())):
                outputs.display.say(note)
            outputs.consult_doctor()
            driver = Driver(live, folder, outputs, compiling, interrupted, callbacks)

            def conclude(outcome: dict[str, Any]) -> None:
                driver.read_clocks()
                facts = {"device": current_device().device_kind, "version": __version__}
                folder.write_summary(_NO_RESULT | live.ledger.totals() | outcome | facts)
                outputs.draw_curve()

            try:
                outcome = {"stopped_by": (yield from driver.train())} | _result(live, driver)
                outputs.consult_doctor(finished=True, result=outcome)
            except Interrupted:
                outcome = {"stopped_by": "interrupt"}
            except Exception as error:
                with contextlib.suppress(OSError):  # the first error is the one to report
                    conclude({"stopped_by": "error", "error": _cause(error)})
                raise
            conclude(outcome)
    outputs.display.say(closing_words(folder))


def closing_words(folder: RunFolder) -> str:
    summary = folder.read_summary()
    if summary["stopped_by"] == "interrupt":
        return f"Interrupted at step {summary['steps']:,}, and saved. To go on: {_resume(folder)}"
    return (
        "Return {return_mean:,.1f} ± {return_std:,.1f} over {episodes} fresh episodes, with the "
        "parameters of step {checkpoint_steps:,}\n"
        "{steps:,} steps and {updates:,} updates in {seconds:,.1f} s "
        "({compile_seconds:,.1f} s compiling), {steps_per_second:,.0f} steps/s\n"
        "Learning curve: {curve}"
    ).format(curve=folder.path / folder.curve.name, **summary)


def _result(live: LiveRun, driver: Driver) -> dict[str, Any]:
    config = live.config
    state = live.chosen(config.eval.checkpoint)
    key = seeds.key_for(config.seed, seeds.FINAL_EVALUATION)
    result = driver.evaluate(state, key, config.eval.final_episodes)
    return {"checkpoint_steps": int(state.steps), **result.summary()}


def _cause(error: Exception) -> str:
    """The first line only: a traceback has local paths, and run folders get shared."""
    return str(error).partition("\n")[0] if isinstance(error, RunError) else type(error).__name__


def _opening(live: LiveRun) -> str:
    env, steps = live.trainer.env, live.ledger.steps
    count = live.config.devices
    device = f"{count} devices," if count > 1 else "device"
    return (
        f"{title(live.config.to_config())}: {device} {current_device().device_kind}, "
        f"{live.trainer.loop} loop, {env.num_envs} environments on {env.simulator}"
    ) + f", from step {steps:,}" * (steps > 0)


def _warn_if_frozen(live: LiveRun) -> None:
    agent, ledger = live.config.agent, live.ledger
    if (
        isinstance(agent.learning_rate, Schedule)
        and ledger.steps > 0
        and ledger.reason_to_stop(live.config) is None
        and agent.now(agent.learning_rate, live.train) == 0
    ):
        warnings.warn(
            f"The learning rate has reached 0 by step {ledger.steps:,}, so further steps teach "
            "nothing. Resume with agent.learning_rate set anew.",
            stacklevel=6,
        )


def _resume(folder: RunFolder) -> str:
    return f"purerl resume {shlex.quote(str(folder.path))}"


@contextlib.contextmanager
def _disk_errors(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if FROM_CALLBACK in getattr(error, "__notes__", ()):
            raise
        raise RunError(
            f"The run in {folder.path} cannot go on: {error}. No checkpoint was harmed. "
            f"Once that is mended: {_resume(folder)}"
        ) from error
