"""Runs that train as one `vmap`, each with the logs, evaluations and checkpoints of a lone one."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from purerl.loops import LoopState
from purerl.loops.together import Together
from purerl.programs import repeatable
from purerl.store.config import Config
from purerl.store.folder import RunFolder
from purerl.training.device import choose_device
from purerl.training.driver import Chunk, Stepping, saving_pacer, timed
from purerl.training.fitting import stretch
from purerl.training.live import LiveRun
from purerl.training.process import CompileClock, deferred_signals
from purerl.types import PyTree


class _Member(LiveRun):
    """Once it has stepped, its replay lies in the batch, and is copied out only when needed."""

    batched = True
    replay: Callable[[], PyTree] | None = None

    def whole_state(self) -> LoopState:
        return self.state.replace(replay=self.replay()) if self.replay else self.state


def fit_together(folders: Sequence[RunFolder]) -> dict[RunFolder, Exception]:
    """Finish the runs in these folders, and return the error of each one that failed."""
    failures: dict[RunFolder, Exception] = {}
    members: dict[RunFolder, _Member] = {}
    with deferred_signals() as interrupted, contextlib.ExitStack() as stack:
        for folder in folders:
            try:
                stack.enter_context(folder.locked())
                config = Config.from_config(folder.read_config())
                stack.enter_context(jax.default_device(choose_device(config.device)))
                stack.enter_context(repeatable(config.deterministic))
                member = _Member(config, like=next(iter(members.values()), None))
                stack.callback(member.close)
                member.restore(folder)
                members[folder] = member
            except Exception as error:
                failures[folder] = error

        def steps(folder: RunFolder) -> int:
            return members[folder].ledger.steps

        # A kill can leave their checkpoints at different steps.
        for _, group in itertools.groupby(sorted(members, key=steps), steps):
            if not interrupted.is_set():
                failures |= _fit({folder: members[folder] for folder in group}, interrupted)
    return failures


def _fit(
    members: dict[RunFolder, _Member], interrupted: threading.Event
) -> dict[RunFolder, Exception]:
    lives = members.values()
    together = Together([live.trainer for live in lives], [live.state for live in lives])
    failures: dict[RunFolder, Exception] = {}
    wanted: dict[RunFolder, int] = {}
    runs: dict[RunFolder, Stepping[None]] = {
        folder: stretch(live, folder, interrupted, (), False) for folder, live in members.items()
    }

    def go_on(folder: RunFolder, chunk: Any) -> None:
        wanted.pop(folder, None)
        try:
            wanted[folder] = runs[folder].send(chunk)
        except StopIteration:
            pass
        except Exception as error:
            failures[folder] = error

    for folder in members:
        go_on(folder, None)
    saving = saving_pacer(next(iter(lives)), len(lives))
    with CompileClock() as compiling:
        while wanted:  # one that has ended is still computed, and no longer looked at
            step = functools.partial(together.step, min(wanted.values()))
            metrics, seconds = timed(step, compiling)
            columns, due = jax.device_get(metrics), saving.due
            with saving.timing() if due else contextlib.nullcontext():
                for run, (folder, live) in enumerate(members.items()):
                    if folder in wanted:
                        live.replay = functools.partial(together.replay, run)
                        own = {name: column[run] for name, column in columns.items()}
                        go_on(folder, Chunk(together.state(run), own, step.args[0], seconds, due))
    return failures
