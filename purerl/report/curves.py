"""Plots of runs' logs."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from purerl.config.plain import env_name, title
from purerl.errors import InputError, printable, suggest
from purerl.report.figures import Plot, new_plot
from purerl.report.history import Table
from purerl.store.folder import RunFolder

# An axis's label, and its column in the episodes and in the metrics.
_AXES = {
    "steps": ("steps", "steps", "steps"),
    "episodes": ("episodes", "episode", "episodes"),
    "time": ("seconds", "seconds", "seconds"),
}
_THRESHOLDS = {"Swingup": (400, 500, 600), "CartPole-v0": (195,), "CartPole-v1": (195, 475)}
_NOT_VITAL = {"steps", "updates", "episodes", "seconds", "return_mean"}
_WINDOW = 100
_MOST_POINTS = 5_000


def moving_average(values: np.ndarray, window: int) -> np.ndarray:
    """For each entry of `values [N]`, the mean of up to `window` entries that end with it."""
    sums = np.concatenate([[0], np.cumsum(values)])
    ends = np.arange(1, len(sums))
    starts = np.maximum(ends - window, 0)
    return (sums[ends] - sums[starts]) / (ends - starts)


def thresholds_of(env: str) -> tuple[float, ...]:
    """The returns that count as milestones in an environment, or as solving it."""
    for part, thresholds in _THRESHOLDS.items():
        if part in env:
            return thresholds
    spec = gymnasium.registry.get(env.replace("LunarLander-v2", "LunarLander-v3"))
    return () if spec is None or spec.reward_threshold is None else (spec.reward_threshold,)


def learning_curves(
    folders: Sequence[RunFolder],
    x: str = "steps",
    window: int | None = None,
    thresholds: Sequence[float] | float | None = None,
) -> Plot:
    """Training episodes with their moving average over `window`, and the periodic evaluations."""
    if x not in _AXES:
        raise InputError(f"Unknown axis '{x}'.{suggest(x, _AXES)}")
    if window is not None and window < 1:
        raise InputError(f"window should be at least 1, not {window}.")
    label, episode_column, metric_column = _AXES[x]
    configs = [folder.read_config() for folder in folders]
    logs = [folder.read_episodes() for folder in folders]
    envs = list(dict.fromkeys(map(env_name, configs)))
    window = window or _window(envs, logs)
    if thresholds is None:
        thresholds = thresholds_of(envs[0]) if len(envs) == 1 else ()

    alone, evaluated = len(folders) == 1, False
    with new_plot(7.5, 4.2 + 0.2 * len(folders) * (not alone)) as plot:
        axes = plot.subplots()
        for number, (folder, log) in enumerate(zip(folders, logs, strict=True)):
            color, (at, returns) = f"C{number}", (log[episode_column], log["return"])
            shown = slice(None, None, max(math.ceil(len(at) / _MOST_POINTS), 1))
            axes.plot(at[shown], returns[shown], **_dots(color, 0.3 if alone else 0.12))
            axes.plot(at[shown], moving_average(returns, window)[shown], color=color, zorder=3)
            rows = [row for row in folder.read_metrics() if "eval_return_mean" in row]
            evaluated |= bool(rows)
            points = [[row[name] for row in rows] for name in (metric_column, "eval_return_mean")]
            axes.plot(*points, **_marks("C1" if alone else color))
        for threshold in np.ravel(thresholds).tolist():
            axes.axhline(threshold, color="0.45", lw=0.8, ls="--")
            place: Any = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points"}
            axes.annotate(f"{threshold:g}", (1, threshold), (3, -3), color="0.35", size=8, **place)

        keys = [
            (_dots("C0" if alone else "0.3", 0.5), "training episode"),
            ({"color": "C0" if alone else "0.3"}, f"mean of the last {window}"),
            (_marks("C1" if alone else "0.3"), "evaluation"),
        ]
        _legend(plot, keys if evaluated else keys[:-1], folders)
        seed = f", seed {configs[0].get('seed')}"
        heading = title(configs[0]) + seed if alone else ", ".join(envs)
        axes.set_title(textwrap.fill(printable(heading), 75))  # matplotlib's own wrap reads $…$
        axes.set(xlabel=label, ylabel="return", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return plot


def metric_curves(folders: Sequence[RunFolder]) -> Plot:
    """A small plot against steps for each loss, schedule and other metric."""
    tables = [Table.of_rows(folder.read_metrics()) for folder in folders]
    names = sorted({name for table in tables for name in table} - _NOT_VITAL)
    names = [name for name in names if not name.startswith("eval_")]
    rows = max(math.ceil(len(names) / 3), 1)
    with new_plot(9, 2 * rows) as plot:
        for place, name in enumerate(names, 1):
            axes = plot.add_subplot(rows, 3, place, title=printable(name))
            for number, table in enumerate(tables):
                if name in table:
                    known = np.isfinite(table[name])
                    axes.plot(table["steps"][known], table[name][known], f"C{number}", lw=1)
            axes.set_xlim(0, None)
            axes.tick_params(labelsize=8)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        plot.supxlabel("steps", size=10)
    return plot


def _window(envs: list[str], logs: Sequence[Mapping[str, np.ndarray]]) -> int:
    """A hundred episodes, by which CartPole's threshold is defined; fewer in a run with few."""
    if any("CartPole" in env for env in envs):
        return _WINDOW
    return int(np.clip(max(len(log["return"]) for log in logs) // 10, 5, _WINDOW))


def _dots(color: str, alpha: float) -> dict[str, Any]:
    return {"color": color, "ls": "", "marker": ".", "ms": 4, "mew": 0, "alpha": alpha}


def _marks(color: str) -> dict[str, Any]:
    return {"color": color, "ls": ":", "lw": 1, "marker": "o", "ms": 4, "zorder": 4}


def _legend(plot: Plot, keys: list[tuple[Any, str]], folders: Sequence[RunFolder]) -> None:
    """What the marks mean and, in a second column, which run has which colour."""
    columns = len(keys)
    if len(folders) > 1:
        runs = [
            ({"color": f"C{n}", "lw": 3}, printable(folder.path))
            for n, folder in enumerate(folders)
        ]
        rows, blank = max(len(runs), len(keys)), [({"alpha": 0}, "")]
        keys = runs + blank * (rows - len(runs)) + keys + blank * (rows - len(keys))
        columns = 2
    handles, labels = [Line2D([], [], **style) for style, _ in keys], [text for _, text in keys]
    plot.legend(handles, labels, loc="outside lower center", ncols=columns, fontsize=9)
