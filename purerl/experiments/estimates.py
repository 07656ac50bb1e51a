"""Estimates from few runs, with stratified bootstrap intervals (Agarwal et al., 2021).

Scores come as one array `[runs]` for each task. Resampling draws each task's runs anew.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

LEVEL = 0.95
RESAMPLES = 10_000

Scores = Sequence[np.ndarray]


class Estimate(NamedTuple):
    """With its interval, which is NaN if any task has a single run."""

    value: Any
    low: Any
    high: Any


def interquartile_mean(scores: Scores, resamples: int = RESAMPLES) -> Estimate:
    """The mean of the middle half of all runs. Arrays `[..., runs]` give estimates `[...]`."""

    def statistic(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
        return scipy.stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)

    return _estimate(statistic, scores, resamples)


def probability_of_improvement(new: Scores, old: Scores, resamples: int = RESAMPLES) -> Estimate:
    """The chance that a run of `new` beats one of `old` on a random task. A tie counts half."""

    def statistic(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
        chances = []
        for x, y in zip(tasks[: len(new)], tasks[len(new) :], strict=True):
            n, m = x.shape[-1], y.shape[-1]
            ranks = scipy.stats.rankdata(np.concatenate([x, y], -1), axis=-1)
            chances.append((ranks[..., :n].sum(-1) - n * (n + 1) / 2) / (n * m))
        return np.mean(chances, axis=0)

    return _estimate(statistic, [*new, *old], resamples)


def _estimate(statistic: Callable[..., np.ndarray], scores: Scores, resamples: int) -> Estimate:
    value = statistic(*scores)
    if min(task.shape[-1] for task in scores) < 2:
        return Estimate(value, value * np.nan, value * np.nan)
    interval = scipy.stats.bootstrap(
        tuple(scores),
        statistic,
        n_resamples=resamples,
        batch=500,
        axis=-1,
        confidence_level=LEVEL,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(value, interval.low, interval.high)
