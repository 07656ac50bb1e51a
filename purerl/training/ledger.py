"""The host's account of a run. It is saved in each checkpoint, so the logs go on without a seam."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from purerl.store.config import Config, Stop

COUNTERS = ("steps", "updates", "episodes")


@dataclasses.dataclass
class Ledger:
    """Plain data. What falls due, and whether the run is over, follow from it and the config.

    Attributes:
        latest: The metrics of the newest chunk.
        sums: The agent's metrics, summed over the updates since the last log row.
        window: The newest training returns.
        evaluation: The mean return of the periodic evaluation at step `evaluated_at`.
        eval_limit: The time limit under which the best state got its score.
        log_sizes: The bytes in each log when the checkpoint was written.
        findings: The ids of those that the doctor has reported.
    """

    latest: dict[str, Any] = dataclasses.field(default_factory=lambda: dict.fromkeys(COUNTERS, 0))
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    window: list[float] = dataclasses.field(default_factory=list)
    logged_at: int = 0
    logged_updates: int = 0
    evaluated_at: int = 0
    evaluation: float | None = None
    eval_limit: int | None = None
    seconds: float = 0.0
    training_seconds: float = 0.0
    compile_seconds: float = 0.0
    log_sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    findings: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        ledger = cls(**data)
        for numbers in (ledger.latest, ledger.sums):
            numbers |= {name: math.nan for name, value in numbers.items() if value is None}
        return ledger

    @property
    def steps(self) -> int:
        return self.latest["steps"]

    @property
    def steps_per_second(self) -> float:
        return self.steps / max(self.training_seconds, 1e-6)

    def add(self, metrics: dict[str, Any], returns: list[float], config: Config) -> None:
        """Enter a chunk's metrics, and the returns of the episodes that ended in it."""
        updates = metrics["updates"] - self.latest["updates"]
        for name in metrics.keys() - set(_momentary(config)):
            self.sums[name] = self.sums.get(name, 0) + metrics[name] * updates
        self.latest, self.window = metrics, (self.window + returns)[-config.stop.window :]

    def next_due(self, period: int | None) -> float:
        return (self.steps // period + 1) * period if period else math.inf

    def crossed(self, period: int | None, since: int) -> bool:
        return period is not None and period > 0 and self.steps // period > since // period

    def stops_met(self, stop: Stop) -> list[str]:
        """The names of those of `stop`'s conditions that hold at this step."""
        window = self.window[-stop.window :]
        reached = {
            "episodes": self.latest["episodes"],
            "return_mean": sum(window) / stop.window if len(window) == stop.window else None,
            "eval_return": self.evaluation if self.evaluated_at == self.steps else None,
        }
        pairs = {name: (value, getattr(stop, name)) for name, value in reached.items()}
        return [name for name, pair in pairs.items() if None not in pair and pair[0] >= pair[1]]

    def reason_to_stop(self, config: Config) -> str | None:
        reasons = self.stops_met(config.stop) + ["steps"] * (self.steps >= config.steps)
        return reasons[0] if reasons else None

    def row(self, config: Config) -> dict[str, Any]:
        """The next row of `metrics.jsonl`, without an evaluation."""
        updates = self.latest["updates"] - self.logged_updates
        row = {name: self.latest[name] for name in COUNTERS}
        row["seconds"] = round(self.seconds, 2)
        row["steps_per_second"] = round(self.steps_per_second, 1)
        row |= {name: self.latest.get(name, math.nan) for name in _momentary(config)}
        return row | {name: self.sums[name] / updates for name in sorted(self.sums) if updates}

    def mark_logged(self) -> None:
        self.sums, self.logged_at, self.logged_updates = {}, self.steps, self.latest["updates"]

    def totals(self) -> dict[str, Any]:
        """The counts and times of `summary.json`."""
        return {
            "steps": self.steps,
            "updates": self.latest["updates"],
            "train_episodes": self.latest["episodes"],
            "seconds": round(self.seconds, 2),
            "compile_seconds": round(self.compile_seconds, 2),
            "steps_per_second": round(self.steps_per_second, 1),
        }


def _momentary(config: Config) -> list[str]:
    """The metrics that are logged as they stand, not as means over updates."""
    return [*COUNTERS, *sorted(["return_mean", *config.agent.schedules()])]
