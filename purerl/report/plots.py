"""The learning curve."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from purerl.loops.episodes import RECENT
from purerl.store.folder import RunFolder

_MOST_POINTS = 5_000


def moving_average(values: np.ndarray, window: int) -> np.ndarray:
    """For each entry of `values [N]`, the mean of up to `window` entries that end with it."""
    sums = np.concatenate([[0], np.cumsum(values)])
    ends = np.arange(1, len(sums))
    starts = np.maximum(ends - window, 0)
    return (sums[ends] - sums[starts]) / (ends - starts)


def learning_curve(folder: RunFolder, title: str) -> Figure:
    """Training episodes with their moving average, and the periodic evaluations."""
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    episodes = folder.read_episodes()
    steps, returns = episodes["steps"], episodes["return"]
    if len(steps):
        shown = slice(None, None, -(-len(steps) // _MOST_POINTS))
        axes.plot(
            steps[shown], returns[shown], ".", ms=3, alpha=0.25, mew=0, label="training episode"
        )
        mean = moving_average(returns, RECENT)
        axes.plot(steps[shown], mean[shown], color="C0", label=f"mean of the last {RECENT}")
    rows = [row for row in folder.read_metrics() if "eval_return_mean" in row]
    if rows:
        points = [(row["steps"], row["eval_return_mean"]) for row in rows]
        axes.plot(*zip(*points, strict=True), "o-", color="C1", ms=4, lw=1, label="evaluation")
    if axes.lines:
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
    axes.set(xlabel="steps", ylabel="return", xlim=(0, None))
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return figure
