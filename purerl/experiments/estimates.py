"""Estimates from few runs (Agarwal et al., 2021), with intervals that hold for few runs too.

Scores come as one array `[runs]` for each task. That paper's percentile bootstrap is too narrow
below about 20 runs, so the intervals are those of the rank and trimmed-mean tests.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

LEVEL = 0.95
FEWEST_SEEDS = 5  # on each task, for any interval

# Few skewed scores give no normal estimate. These tails, in place of 0.025, make up for that.
_TAIL, _TAIL_OF_RANKS = 0.01, 0.02
_CHANCES = np.linspace(0, 1, 1_001)

Scores = Sequence[np.ndarray]


class Estimate(NamedTuple):
    """With its interval, which is NaN if any task has fewer than `FEWEST_SEEDS` runs."""

    value: Any
    low: Any
    high: Any


def interquartile_mean(scores: Scores) -> Estimate:
    """The mean of the middle half of all runs. Arrays `[..., runs]` give estimates `[...]`.

    The interval is Tukey and McLaughlin's (1963), from the winsorised variance within each task.
    """
    pooled = np.sort(np.concatenate(scores, axis=-1), axis=-1)
    count = pooled.shape[-1]
    middle = pooled[..., count // 4 : count - count // 4]
    value, kept = middle.mean(axis=-1), middle.shape[-1]
    if _too_few(scores):
        return Estimate(value, value * np.nan, value * np.nan)
    winsorised = (np.clip(task, middle[..., :1], middle[..., -1:]) for task in scores)
    squares = sum(task.var(axis=-1, ddof=1) * task.shape[-1] for task in winsorised)
    error = np.sqrt(squares * (count - 1) / (count * kept * (kept - 1)))
    half = error * scipy.stats.t.isf(_TAIL, kept - len(scores))
    return Estimate(value, value - half, value + half)


def probability_of_improvement(new: Scores, old: Scores) -> Estimate:
    """The chance that a run of `new` beats one of `old` on a random task. A tie counts half.

    The interval is Newcombe's (2006, method 5), with a continuity correction. It leaves out 0.5
    where the Mann–Whitney test finds a difference. Away from 0.5 the variance depends on the
    scores' distribution, so it moves toward the largest that any could give.
    """
    chances, variances, steps = [], [], []
    for x, y in zip(new, old, strict=True):
        n, m, p = x.shape[-1], y.shape[-1], _CHANCES
        ranks = scipy.stats.rankdata(np.concatenate([x, y], -1), axis=-1)
        chances.append((ranks[..., :n].sum(-1) - n * (n + 1) / 2) / (n * m))
        dependence = ((n + m) / 2 - 1) * ((1 - p) / (2 - p) + p / (1 + p))
        usual, most = (1 + dependence) / (n * m), 1 / min(n, m)
        variances.append(p * (1 - p) * (usual + np.abs(2 * p - 1) * (most - usual)))
        steps.append(1 / (n * m))
    value = np.mean(chances, axis=0)
    if _too_few([*new, *old]):
        return Estimate(value, value * np.nan, value * np.nan)
    error = np.sqrt(np.sum(variances, axis=0)) / len(new)
    reach = scipy.stats.norm.isf(_TAIL_OF_RANKS) * error + max(steps) / (2 * len(new))
    within = np.abs(np.expand_dims(value, -1) - _CHANCES) <= np.maximum(reach, _CHANCES[1] / 2)
    low, high = np.where(within, _CHANCES, 1).min(-1), np.where(within, _CHANCES, 0).max(-1)
    return Estimate(value, low, high)


def _too_few(scores: Scores) -> bool:
    return min(task.shape[-1] for task in scores) < FEWEST_SEEDS
