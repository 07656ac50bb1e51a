"""The host's side of a run: chunks of rounds, and what falls due between them."""

import collections
import math
import threading
import time
from typing import Any

import jax

from purerl.envs import Env
from purerl.loops import Trainer, evaluate
from purerl.report.progress import Display
from purerl.store import checkpoints
from purerl.store.config import Config
from purerl.store.folder import RunFolder
from purerl.training import seeds
from purerl.training.process import CompileClock

_CHUNK_SECONDS = 1.0  # how long progress and Ctrl-C may have to wait
_COUNTERS = ("steps", "updates", "episodes")


class Driver:
    """Trains until the config says to stop. Where chunks end changes neither the parameters nor
    the steps at which logs, evaluations and the stop fall.
    """

    def __init__(
        self,
        config: Config,
        trainer: Trainer,
        eval_env: Env,
        folder: RunFolder,
        display: Display,
        compiling: CompileClock,
    ) -> None:
        self._config, self._trainer, self._eval_env = config, trainer, eval_env
        self._folder, self._display, self._compiling = folder, display, compiling
        self._started = time.perf_counter()
        self._training_seconds = 0.0
        self._rounds_per_chunk = 1
        self._latest: dict[str, Any] = dict.fromkeys(_COUNTERS, 0)
        self._moving = {*_COUNTERS, "return_mean", *config.agent.schedules()}
        self._sums: dict[str, float] = collections.defaultdict(float)  # since the last log row
        self._logged_updates = 0
        self._window: collections.deque[float] = collections.deque(maxlen=config.stop.window)
        self._stopped_by: str | None = None

    def train(self, interrupted: threading.Event) -> str:
        """Run to the end, leave a checkpoint there, and return the reason for stopping."""
        config = self._config
        self._state = self._trainer.init(seeds.key_for(config.seed, seeds.TRAINING))
        while not self._stopped_by:
            log_due, eval_due = self._due(config.log_every), self._due(config.eval.every)
            self._advance(min(log_due, eval_due, config.steps))
            steps = self._latest["steps"]
            if steps >= config.steps:
                self._stop("steps")
            if interrupted.is_set():
                self._stop("interrupt")
            evaluation = {}
            if steps >= eval_due or self._stopped_by:
                evaluation = self._evaluate_and_save()
            if steps >= log_due or evaluation or self._stopped_by:
                self._log(evaluation)
        return self._stopped_by

    def totals(self) -> dict[str, Any]:
        """The run's counts and times so far."""
        return {
            "steps": self._latest["steps"],
            "updates": self._latest["updates"],
            "train_episodes": self._latest["episodes"],
            "seconds": round(self._seconds, 2),
            "compile_seconds": round(self._compiling.seconds, 2),
            "steps_per_second": round(self._rate, 1),
        }

    @property
    def _seconds(self) -> float:
        return time.perf_counter() - self._started

    @property
    def _rate(self) -> float:
        return self._latest["steps"] / max(self._training_seconds, 1e-6)

    def _stop(self, reason: str) -> None:
        self._stopped_by = self._stopped_by or reason

    def _due(self, period: int | None) -> float:
        return (self._latest["steps"] // period + 1) * period if period else math.inf

    def _advance(self, until: float) -> None:
        """Run one chunk, which ends no later than the round that reaches step `until`."""
        trainer, stop, before = self._trainer, self._config.stop, self._latest
        rounds = math.ceil((until - before["steps"]) / trainer.steps_per_round)
        rounds = min(rounds, self._rounds_per_chunk, trainer.max_rounds)
        if stop.episodes is not None or stop.return_mean is not None:
            rounds = 1  # any round may be the last

        start = time.perf_counter() - self._compiling.seconds
        self._state, metrics = trainer.step(self._state, rounds)
        self._latest = {name: value.item() for name, value in jax.device_get(metrics).items()}
        seconds = max(time.perf_counter() - self._compiling.seconds - start, 1e-6)
        self._training_seconds += seconds
        fitting = int(rounds * _CHUNK_SECONDS / seconds)
        self._rounds_per_chunk = max(1, min(fitting, 2 * self._rounds_per_chunk))

        trainer.check(self._state)
        for name in self._latest.keys() - self._moving:
            self._sums[name] += self._latest[name] * (self._latest["updates"] - before["updates"])
        if self._latest["episodes"] > before["episodes"]:
            self._record_episodes(before["episodes"])
        self._display.update(self._latest["steps"], self._rate, self._latest["return_mean"])

    def _record_episodes(self, since: int) -> None:
        stop, episodes = self._config.stop, self._trainer.episodes(self._state, since)
        self._folder.append_episodes(since + 1, episodes, self._seconds)
        self._window.extend(episodes.returns.tolist())
        if stop.episodes is not None and self._latest["episodes"] >= stop.episodes:
            self._stop("episodes")
        full = len(self._window) == stop.window
        if (
            stop.return_mean is not None
            and full
            and sum(self._window) / stop.window >= stop.return_mean
        ):
            self._stop("return_mean")

    def _evaluate_and_save(self) -> dict[str, float]:
        config, train, steps = self._config, self._state.train, self._latest["steps"]
        if not config.eval.every or self._stopped_by == "interrupt":
            checkpoints.save(self._folder, train, score=None)
            return {}
        key = seeds.key_for(config.seed, seeds.PERIODIC_EVALUATION, steps)
        mean = None
        try:
            result = evaluate(config.agent, train, self._eval_env, key, config.eval.episodes)
            mean, std = float(result.returns.mean()), float(result.returns.std())
        finally:  # a failed or interrupted evaluation must not cost the parameters
            checkpoints.save(self._folder, train, score=mean)
        self._display.say(f"{steps:,} steps: evaluation {mean:,.1f} ± {std:,.1f}")
        if config.stop.eval_return is not None and mean >= config.stop.eval_return:
            self._stop("eval_return")
        return {"eval_return_mean": mean, "eval_return_std": std}

    def _log(self, evaluation: dict[str, float]) -> None:
        updates = self._latest["updates"] - self._logged_updates
        row = {name: self._latest[name] for name in _COUNTERS}
        row |= {"seconds": round(self._seconds, 2), "steps_per_second": round(self._rate, 1)}
        row |= {name: self._latest[name] for name in sorted(self._moving)}
        row |= {name: self._sums[name] / updates for name in sorted(self._sums) if updates}
        self._folder.append_metrics(row | evaluation)
        self._sums.clear()
        self._logged_updates = self._latest["updates"]
