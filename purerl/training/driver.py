"""The host's side of a run: chunks of rounds, and what falls due between them."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from purerl.agents import TrainState
from purerl.loops import Evaluation, LoopState, evaluate
from purerl.loops.vitals import vital_signs
from purerl.programs import repeatable
from purerl.store import trees
from purerl.store.checkpoints import Best, paths
from purerl.store.folder import RunFolder
from purerl.training import playing, seeds
from purerl.training.live import LiveRun
from purerl.training.outputs import Outputs
from purerl.training.process import CompileClock, Pacer
from purerl.types import Metrics, PyTree, TimeStep

T = TypeVar("T")

Callback = Callable[[Mapping[str, float]], Any]

FROM_CALLBACK = "A callback raised this. The run is saved, and can go on."

_CHUNK_SECONDS = 1.0  # how long progress and Ctrl-C may have to wait
_ROWS_BETWEEN_VITALS = 4
_LEAST_SECONDS_BETWEEN_SAVES = 60.0
_SHARE_FOR_SAVING = 0.01
_DISK_BYTES_PER_SECOND = 500e6  # a guess, until the first checkpoint has been timed


class Chunk(NamedTuple):
    """What some rounds have led to. `seconds` leaves out compiling. A batch, whose runs save
    together, says whether to `save` now.
    """

    state: LoopState
    metrics: Metrics
    rounds: int
    seconds: float
    save: bool | None = None


# Yields the most rounds that may be run next, and is sent their result, or thrown their error.
# Whoever drives it can so step several runs at once.
Stepping = Generator[int, Chunk, T]


def timed(step: Callable[[], T], compiling: CompileClock) -> tuple[T, float]:
    start = time.perf_counter() - compiling.seconds
    result = jax.block_until_ready(step())
    return result, max(time.perf_counter() - compiling.seconds - start, 1e-6)


def saving_pacer(live: LiveRun, runs: int = 1) -> Pacer:
    saving = live.config.checkpoint
    if saving.seconds:
        return Pacer(saving.seconds, math.inf)
    guess = runs * live.trainer.replay_bytes * saving.replay / _DISK_BYTES_PER_SECOND
    return Pacer(_LEAST_SECONDS_BETWEEN_SAVES, _SHARE_FOR_SAVING, guess)


class Interrupted(Exception):
    """Ctrl-C or SIGTERM has come. It is raised only where the state is whole."""


class Driver:
    """Trains until the config says to stop. Where chunks end, and where a run is interrupted,
    changes neither the parameters nor the steps at which logs, evaluations and the stop fall.
    """

    def __init__(
        self,
        live: LiveRun,
        folder: RunFolder,
        outputs: Outputs,
        compiling: CompileClock,
        interrupted: threading.Event,
        callbacks: Sequence[Callback],
    ) -> None:
        self._live, self._folder, self._outputs = live, folder, outputs
        self._config, self._ledger, self._trainer = live.config, live.ledger, live.trainer
        self._compiling, self._interrupted, self._callbacks = compiling, interrupted, callbacks
        self._started = time.perf_counter() - live.ledger.seconds
        self._compiled_before = live.ledger.compile_seconds
        self._rounds_per_chunk = 1
        self._saved_at = live.ledger.steps
        self._saving = saving_pacer(live)

    def train(self) -> Stepping[str]:
        """Run to the end, leave a checkpoint there, and return the reason for stopping."""
        config, ledger, first = self._config, self._ledger, self._ledger.steps
        told = None
        while True:
            try:
                reason = self._settle()
                if ledger.steps > first:
                    self._outputs.show_progress()
            except Exception:  # an interrupt, or a failed evaluation or callback
                self._save()
                raise
            due = self._saving.due if told is None else told
            if reason or due or ledger.crossed(config.checkpoint.every, self._saved_at):
                self._outputs.consult_doctor(finished=reason is not None)
                self._save()
            if reason:
                return reason
            told = yield from self._advance()

    def evaluate(self, state: TrainState, key: jax.Array, episodes: int) -> Evaluation:
        milestones = playing.milestones(
            state, self._config.eval.snapshot_every, self._folder.snapshots
        )

        def watch(env_state: PyTree, timestep: TimeStep, memory: PyTree) -> None:
            self._heed_signals()
            if milestones:
                milestones(env_state, timestep, memory)

        with repeatable(self._config.deterministic):
            return evaluate(self._config.agent, state, self._live.eval_env, key, episodes, watch)

    def read_clocks(self) -> None:
        self._ledger.seconds = time.perf_counter() - self._started
        self._ledger.compile_seconds = self._compiled_before + self._compiling.seconds

    def _heed_signals(self, *_: Any) -> None:
        if self._interrupted.is_set():
            raise Interrupted

    def _settle(self) -> str | None:
        """Evaluate and log where that is due, and return the reason to stop if there is one.

        The ledger changes only at the end, so what an interrupt cuts short is due again later.
        """
        config, ledger = self._config, self._ledger
        self._heed_signals()
        self._rescore_best()
        reason = ledger.reason_to_stop(config)
        if ledger.steps == ledger.logged_at:
            return reason
        scores, ending = {}, reason is not None
        if ending or ledger.crossed(config.eval.every, ledger.evaluated_at):
            scores = self._periodic_evaluation()
        if not (ending or scores or ledger.crossed(config.log_every, ledger.logged_at)):
            return None

        self.read_clocks()
        row = ledger.row(config) | self._vital_signs(ending)
        try:
            answers = [callback(row | scores) for callback in self._callbacks]
        except Exception as error:
            error.add_note(FROM_CALLBACK)
            raise
        if (called_off := any(map(_is_true, answers))) and not scores:
            scores = self._periodic_evaluation()
        self._folder.append_metrics(row | scores)
        ledger.mark_logged()
        if scores:
            ledger.evaluated_at, ledger.evaluation = ledger.steps, scores["eval_return_mean"]
            if self._live.best is None or ledger.evaluation >= self._live.best.score:
                self._live.best = Best(self._live.train, ledger.evaluation)
        self._outputs.log(row | scores)
        return ledger.reason_to_stop(config) or ("callback" if called_off else None)

    def _vital_signs(self, ending: bool) -> dict[str, float]:
        config, ledger, live = self._config, self._ledger, self._live
        period = config.log_every and config.log_every * _ROWS_BETWEEN_VITALS
        if not (config.doctor and (ending or ledger.crossed(period, ledger.logged_at))):
            return {}
        return vital_signs(config.agent, live.first_share(), live.held_out)

    def _periodic_evaluation(self) -> dict[str, float]:
        if not (self._config.eval.every or self._live.best):  # an earlier best needs its rival
            return {}
        train = self._live.train
        summary = self._score(train).summary()
        self._outputs.record_video(train, self._heed_signals)
        return {f"eval_{name}": summary[name] for name in ("return_mean", "return_std")}

    def _score(self, train: TrainState) -> Evaluation:
        key = seeds.key_for(self._config.seed, seeds.PERIODIC_EVALUATION, int(train.steps))
        return self.evaluate(train, key, self._config.eval.episodes)

    def _rescore_best(self) -> None:
        """Scores under different time limits cannot be compared."""
        best, limit = self._live.best, self._config.eval_limit
        if best and self._ledger.eval_limit != limit:
            self._live.best = best._replace(score=self._score(best.state).summary()["return_mean"])
        self._ledger.eval_limit = limit

    def _advance(self) -> Stepping[bool | None]:
        """Have one chunk run, enter it, and return its `save`."""
        live, ledger, trainer = self._live, self._ledger, self._trainer
        try:
            state, arrays, rounds, seconds, save = yield self._rounds()
            metrics = {name: value.item() for name, value in jax.device_get(arrays).items()}
            trainer.check(state)
        except Exception:
            self._rescue()
            raise
        fitting = int(rounds * min(_CHUNK_SECONDS, self._outputs.seconds_per_frame) / seconds)
        self._rounds_per_chunk = max(1, min(fitting, 2 * self._rounds_per_chunk))
        ledger.training_seconds += seconds
        self.read_clocks()

        returns = []
        if metrics["episodes"] > (before := ledger.latest["episodes"]):
            episodes = trainer.episodes(state, before)
            span: Any = [ledger.steps, metrics["steps"]], [ledger.seconds - seconds, ledger.seconds]
            self._folder.append_episodes(before + 1, episodes, np.interp(episodes.steps, *span))
            returns = episodes.returns.tolist()
        live.state = state
        ledger.add(metrics, returns, self._config)
        return save

    def _rounds(self) -> int:
        """The next chunk's length. It ends no later than the round in which anything falls due."""
        config, ledger, trainer = self._config, self._ledger, self._trainer
        if config.stop.return_mean is not None:
            return 1  # any round may be the last
        periods = config.log_every, config.eval.every, config.checkpoint.every
        until = min(config.steps, *map(ledger.next_due, periods))
        limits = [(until - ledger.steps) / trainer.steps_per_round]
        if config.stop.episodes is not None:
            left = config.stop.episodes - ledger.latest["episodes"]
            limits.append(left / trainer.max_episodes_per_round)
        return math.ceil(min(*limits, self._rounds_per_chunk, trainer.max_rounds))

    def _save(self, replay: bool = True) -> None:
        self._outputs.flush()
        self.read_clocks()
        trees.import_orbax()  # once only, so no part of the cost
        try:
            with self._saving.timing():
                self._live.save(self._folder, replay)
        except OSError:
            if replay and not paths(self._folder):  # there may still be room for the parameters
                self._live.save(self._folder, replay=False)
            raise
        self._saved_at = self._ledger.steps

    def _rescue(self) -> None:
        """Save the state before a failed chunk, unless a checkpoint has the replay it spent."""
        has_replay = self._config.checkpoint.replay and self._trainer.replay_bytes > 0
        if self._ledger.steps > self._saved_at and not (has_replay and paths(self._folder)):
            with contextlib.suppress(Exception):  # the chunk's error is the one to report
                self._save(replay=False)


def _is_true(answer: Any) -> bool:
    """Only a flag stops a run: `file.write` is a fair callback, and returns a number."""
    is_flag = isinstance(answer, np.generic | np.ndarray | jax.Array) and answer.dtype == bool
    return answer is True or (is_flag and answer.shape == () and bool(answer))
