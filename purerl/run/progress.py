"""Track a run's progress and length, measure compile time, and pace periodic work."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax

from purerl.config.resolve import with_total_steps
from purerl.config.schema import Config, Eval, Stop
from purerl.envs.info import SUCCESS_RATE
from purerl.errors import InputError
from purerl.loops import Trainer
from purerl.run.metrics import settled, stops_met
from purerl.settings import Count, Settings
from purerl.store.folder import LogPosition

COUNTERS = ("steps", "updates", "episodes")


@dataclasses.dataclass
class Progress:
    """A run's counters and recent metrics, saved in each checkpoint so that its logs can resume.

    Attributes:
        latest: The metrics of the newest chunk.
        steps_elsewhere: The steps that the train state had taken before it became this run.
        data_checksum: The CRC-32 of the dataset that it is trained on, or 0 with none.
        sums: The agent's metrics, summed over the updates since the last log row.
        window: The newest training returns.
        evaluation: The mean return of the periodic evaluation at step `evaluated_at`.
        eval_limit: The time limit under which the best state was scored.
        best_by: The metric by which the best state was scored.
        figures: The newest log row's metrics that are reliable enough to stop or rank by.
        log_sizes: The bytes in each log when the checkpoint was written.
        findings: The ids of the findings that the doctor has reported.
        level: The curriculum's level, from 0. It began after `level_episodes` episodes.
        env_parameters: The values that a callback or the curriculum has set; `agent_settings` too.
        next_parameters: Those that were set as the run ended. They wait until it goes on.
        callback_state: The callbacks' `Controls.state`, as text, which keeps a NaN or an infinity.
    """

    latest: dict[str, Any] = dataclasses.field(default_factory=lambda: dict.fromkeys(COUNTERS, 0))
    steps_elsewhere: int = 0
    data_checksum: int = 0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    window: list[float] = dataclasses.field(default_factory=list)
    logged_at: int = 0
    logged_updates: int = 0
    evaluated_at: int = 0
    evaluation: float | None = None
    eval_limit: int | None = None
    best_by: str = Eval.best_by
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    seconds: float = 0.0
    training_seconds: float = 0.0
    compile_seconds: float = 0.0
    log_sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    findings: list[str] = dataclasses.field(default_factory=list)
    level: int = 0
    level_episodes: int = 0
    env_parameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    agent_settings: dict[str, float] = dataclasses.field(default_factory=dict)
    next_parameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    callback_state: str = "{}"

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        progress = cls(**data)
        for numbers in (progress.latest, progress.sums):
            numbers |= {name: math.nan for name, value in numbers.items() if value is None}
        return progress

    @property
    def steps(self) -> int:
        return self.latest["steps"]

    @property
    def mark(self) -> LogPosition:
        return LogPosition(self.steps, self.logged_at, self.latest["episodes"], self.log_sizes)

    @property
    def steps_per_second(self) -> float:
        return (self.steps - self.steps_elsewhere) / max(self.training_seconds, 1e-6)

    def add(self, metrics: dict, returns: list[float], seconds: float, config: Config) -> None:
        """Add a chunk's duration and ended episodes' returns, and make its `metrics` the latest.

        The agent's metrics are also summed, weighted by updates, for the next log row.
        """
        self.training_seconds += seconds
        updates = metrics["updates"] - self.latest["updates"]
        for name in metrics.keys() - set(_unaveraged(config, metrics)):
            self.sums[name] = self.sums.get(name, 0) + metrics[name] * updates
        kept = min(config.stop.window, metrics["episodes"] - self.level_episodes)
        self.latest, self.window = metrics, (self.window + returns)[-kept:] if kept > 0 else []

    def rounds_until_due(self, config: Config, trainer: Trainer) -> int:
        """Return how many rounds can run before a log, evaluation, save or stop may be due.

        With `stop.return_mean` that is always 1. It never exceeds `trainer.max_rounds`.
        """
        if config.stop.return_mean is not None:
            return 1  # any round may be the last
        periods = filter(None, (config.log_every, config.eval.every, config.checkpoint.every))
        until = min([config.steps, *((self.steps // period + 1) * period for period in periods)])
        episodes = (config.stop.episodes or math.inf) - self.latest["episodes"]
        by_steps = (until - self.steps) / trainer.steps_per_round
        return math.ceil(
            min(by_steps, episodes / trainer.max_episodes_per_round, trainer.max_rounds)
        )

    def crossed(self, period: int | None, since: int) -> bool:
        """Return whether the step count has reached a new multiple of `period` after `since`."""
        return period is not None and period > 0 and self.steps // period > since // period

    def stops_met(self, stop: Stop) -> list[str]:
        """Return the names of the conditions in `stop` that hold at this step."""
        window = self.window[-stop.window :]
        reached = {
            "episodes": self.latest["episodes"],
            "return_mean": sum(window) / stop.window if len(window) == stop.window else None,
            "eval_return": self.evaluation if self.evaluated_at == self.steps else None,
        }
        pairs = {name: (value, getattr(stop, name)) for name, value in reached.items()}
        met = [name for name, pair in pairs.items() if None not in pair and pair[0] >= pair[1]]
        return met + (stops_met(self.figures, stop) if self.logged_at == self.steps else [])

    def reason_to_stop(self, config: Config) -> str | None:
        """Return why the run is to end now, or None. Scores count only on the last level."""
        is_last = self.level + 1 >= len(config.curriculum.levels)
        met = (name for name in self.stops_met(config.stop) if is_last or name == "episodes")
        return next(met, "steps" if self.steps >= config.steps else None)

    def start_next_level(self, running: int) -> None:
        """Count a new level, and forget the last one's scores and its `running` episodes."""
        self.level, self.level_episodes = self.level + 1, self.latest["episodes"] + running
        self.figures, self.window, self.evaluation = {}, [], None

    def row(self, config: Config) -> dict[str, Any]:
        """Return the next log row: counters, times, episode means, schedules and mean losses."""
        updates = self.latest["updates"] - self.logged_updates
        row = {name: self.latest[name] for name in COUNTERS}
        row["seconds"] = round(self.seconds, 2)
        row["steps_per_second"] = round(self.steps_per_second, 1)
        row |= {name: self.latest.get(name, math.nan) for name in _unaveraged(config, self.latest)}
        row |= self.agent_settings
        return row | {name: self.sums[name] / updates for name in sorted(self.sums) if updates}

    def mark_logged(self, row: Mapping[str, Any]) -> None:
        self.figures = settled(row, self.level_episodes)
        self.sums, self.logged_at, self.logged_updates = {}, self.steps, self.latest["updates"]
        if (evaluation := row.get("eval_return_mean")) is not None:
            self.evaluated_at, self.evaluation = self.steps, evaluation

    def summary(self) -> dict[str, Any]:
        """Return the counts and times for `summary.json`, with the result's fields set to None."""
        return dict.fromkeys(("return_mean", "return_std", "episodes")) | {
            "steps": self.steps,
            "updates": self.latest["updates"],
            "train_episodes": self.latest["episodes"],
            "seconds": round(self.seconds, 2),
            "compile_seconds": round(self.compile_seconds, 2),
            "steps_per_second": round(self.steps_per_second, 1),
        }


class Length(Settings, kw_only=False):
    """Validates the arguments of `Run.fit` that say how much longer to train."""

    steps: Count | None
    episodes: Count | None
    max_episode_steps: Count | None

    def added_to(self, planned: Config, config: Config, progress: Progress) -> Config:
        """Return `config`, extended by this length from `progress`, or else to `planned`'s.

        A given length drops the stop conditions already met. With none, an unfinished run keeps its
        own length, and one that has finished `planned` too raises. Any new time limit is applied.
        """
        limit = self.max_episode_steps or config.max_episode_steps
        config = config.replace(max_episode_steps=limit)
        so_far = progress.steps, progress.latest["episodes"]
        if not (self.steps or self.episodes):
            if progress.reason_to_stop(config):
                config = config.replace(stop=planned.stop)
                config = with_total_steps(config, planned.steps, *so_far)
            if progress.reason_to_stop(config):
                raise InputError("This run has finished. To train on, give steps= or episodes=.")
            return config
        stops = dict.fromkeys(progress.stops_met(config.stop))
        stops["episodes"] = self.episodes and progress.latest["episodes"] + self.episodes
        config = config.replace(stop=config.stop.replace(**stops))
        return with_total_steps(config, self.steps and progress.steps + self.steps, *so_far)


def _unaveraged(config: Config, metrics: Mapping[str, Any]) -> list[str]:
    """Return the names of the metrics that are logged as they are, not averaged over updates."""
    of_info = (name for name in metrics if name == SUCCESS_RATE or name.startswith("info_"))
    of_episodes = {"return_mean", *of_info}
    return [*COUNTERS, *sorted({*of_episodes, *config.agent.schedules()})]


class CompileClock:
    """Adds up the time that JAX spends tracing, lowering and compiling while it is entered."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []

    def __enter__(self) -> Self:
        jax.monitoring.register_event_time_span_listener(self._record)
        return self

    def __exit__(self, *exception: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._record)

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self._spans)

    def now(self) -> float:
        """Return the time in seconds, on a clock that stands still while JAX compiles."""
        return time.perf_counter() - self.seconds

    def _record(self, event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            while self._spans and self._spans[-1][0] >= start_time:  # traces nest
                self._spans.pop()
            self._spans.append((start_time, end_time))


class Pacer:
    """Schedules periodic work to take at most `share` of the time, at least `least` seconds apart.

    `cost` is a first guess at the work's duration in seconds.
    """

    def __init__(self, least: float, share: float, cost: float = 0) -> None:
        self._least, self._share = least, share
        self._plan(cost)

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._plan(time.monotonic() - start)

    def _plan(self, cost: float) -> None:
        self._next = time.monotonic() + max(self._least, cost / self._share)
