"""The host's training loop: for one run, for a batch of runs, and for several hosts."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax

from purerl.config.devices import choose_device
from purerl.config.schema import Config
from purerl.loops import LoopState
from purerl.loops.batch import BatchTrainer
from purerl.run.hooks import open_hooks
from purerl.run.progress import CompileClock, Pacer
from purerl.run.session import Callback, Session
from purerl.run.signals import Interrupted, Signals, deferred_signals
from purerl.store.folder import RunFolder
from purerl.types import Metrics

Stepper = Callable[[list[Session], int], list[tuple[LoopState, Metrics]]]

_LEAST_SECONDS_BETWEEN_SAVES = 60.0
_SHARE_FOR_SAVING = 0.01
_DISK_BYTES_PER_SECOND = 500e6  # a guess, until the first checkpoint has been timed


def step_one(sessions: list[Session], rounds: int) -> list[tuple[LoopState, Metrics]]:
    """Train the one session for `rounds` rounds on every host. Return `[(state, metrics)]`.

    Training environments that have been closed are restarted first.
    """
    (session,) = sessions
    session.reopen()
    with session.hosts.stepping(rounds):
        return [session.trainer.step(session.state, rounds)]


def train(
    sessions: list[Session],
    interrupted: Signals,
    callbacks: Sequence[Callback] = (),
    visible: bool = False,
    step: Stepper = step_one,
) -> None:
    """Train until each session is done or `interrupted` is set. The caller locks their folders.

    A session that fails does not stop the others. The first error is raised at the end. It
    evaluates, logs and saves along the way. Hosts other than the first only follow its steps.
    """
    first = sessions[0]
    first.hosts.meet()  # all have read the folder
    if not first.hosts.leads:
        with interrupted.saving():  # it may be at any time, and it ends when the first host does
            first.state = first.hosts.follow(first.state, first.folder)
        return
    saving = _saving_pacer(sessions)
    with (
        first.hosts.leading(),
        CompileClock() as clock,
        contextlib.ExitStack() as end,
    ):
        for session in sessions:
            with session.guard():
                session.begin(interrupted, callbacks, clock)
                session.hooks = open_hooks(session, end, visible, alone=len(sessions) == 1)
                session.do_what_is_due()

        while active := [session for session in sessions if not session.done]:
            rounds, start = min(session.next_rounds() for session in active), clock.now()
            try:
                results = jax.block_until_ready(step(active, rounds))
            except BaseException as error:
                _break_off(active, error)
                if isinstance(error, Exception | Interrupted):
                    break
                raise
            seconds = max(clock.now() - start, 1e-6)
            for session, (state, metrics) in zip(active, results, strict=True):
                with session.guard():
                    session.record(state, metrics, rounds, seconds)
                    session.do_what_is_due()
            if saving.due:  # a batch saves together, so that it can resume together
                with saving.timing():
                    for session in (
                        s for s in active if not s.done and s.progress.steps > s.saved_at
                    ):
                        with session.guard():
                            session.save()

        if errors := [session.error for session in sessions if session.error]:
            raise errors[0]


def _break_off(sessions: list[Session], error: BaseException) -> None:
    """End the sessions after a failed or interrupted chunk, saving the state from before it."""
    for session in (session for session in sessions if not session.done):
        session.rescue(salvage=True)
        session.broken_off = True
        if isinstance(error, Exception):
            session.fail(error)
        else:
            session.interrupt()


def _saving_pacer(sessions: list[Session]) -> Pacer:
    saving = sessions[0].config.checkpoint
    if saving.seconds:
        return Pacer(saving.seconds, math.inf)
    size = sum(session.trainer.replay_bytes for session in sessions) if saving.replay else 0
    return Pacer(_LEAST_SECONDS_BETWEEN_SAVES, _SHARE_FOR_SAVING, size / _DISK_BYTES_PER_SECOND)


def train_batch(folders: Sequence[RunFolder]) -> dict[RunFolder, Exception]:
    """Train these folders' runs, in one `vmap` batch per saved step. Return errors by folder."""
    failures: dict[RunFolder, Exception] = {}
    sessions: list[Session] = []
    with deferred_signals() as interrupted, contextlib.ExitStack() as stack:
        for folder in folders:
            try:
                stack.enter_context(folder.locked())
                config = Config.from_config(folder.config_to_train())
                stack.enter_context(jax.default_device(choose_device(config.device)))
                session = Session(config, folder, envs=sessions[0].envs if sessions else None)
                stack.push(session.envs)
                folder.logs_until(session.progress.mark)
                sessions.append(session)
            except Exception as error:
                failures[folder] = error

        # A kill can leave their checkpoints at different steps.
        sessions.sort(key=lambda session: session.progress.steps)
        for batch in [list(b) for _, b in itertools.groupby(sessions, lambda s: s.progress.steps)]:
            try:
                if not interrupted.is_set():
                    train(batch, interrupted, step=_stepper(batch))
            except Exception as error:
                failures |= {s.folder: s.error or error for s in batch if not s.folder.finished}
    return failures


def _stepper(sessions: list[Session]) -> Stepper:
    trainer = BatchTrainer([s.trainer for s in sessions], [s.state for s in sessions])
    for run, session in enumerate(sessions):
        session.batched_replay = functools.partial(trainer.replay, run)

    def step(active: list[Session], rounds: int) -> list[tuple[LoopState, Metrics]]:
        metrics = jax.device_get(trainer.step(rounds))  # finished runs are still computed
        runs = map(sessions.index, active)
        return [(trainer.state(run), {k: v[run] for k, v in metrics.items()}) for run in runs]

    return step
