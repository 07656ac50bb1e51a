"""Plots of runs' learning curves and metrics, and of values and observations along an episode."""

import contextlib
import io
import itertools
import math
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from purerl.config.yaml_io import env_name, title
from purerl.errors import InputError, printable, suggest
from purerl.store.files import output
from purerl.store.folder import RunFolder, Table

if TYPE_CHECKING:  # plotting a run folder must not import JAX
    from purerl.types import Spec

_STYLE: Any = {
    "text.parse_math": False,  # titles and labels are users' text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": 11,
    "grid.alpha": 0.2,
    "legend.frameon": False,
}
_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
# For each x axis: its label, its column in episodes.csv, and its column in metrics.jsonl.
_AXES = {
    "steps": ("steps", "steps", "steps"),
    "episodes": ("episodes", "episode", "episodes"),
    "time": ("seconds", "seconds", "seconds"),
}
_THRESHOLDS = {"Swingup": (400, 500, 600), "CartPole-v0": (195,), "CartPole-v1": (195, 475)}
_NOT_PLOTTED = {"steps", "updates", "episodes", "seconds", "return_mean"}
_WINDOW = 100
_MAX_POINTS = 5_000
_MAX_LINES = 12
_MAX_IMAGE_ROWS = 4


class Plot(Figure):
    """A matplotlib figure that a notebook shows without pyplot."""

    def png(self) -> bytes:
        """Return the figure as the bytes of a PNG file."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the figure to `path`, in the image format that its suffix names."""
        check_plot_format(path)
        with output(path) as draft:
            self.savefig(draft)

    _repr_png_ = png


def check_plot_format(path: str | os.PathLike[str]) -> None:
    """Raise unless the suffix of `path` is an image format that a plot can be saved in."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise InputError(f"{path} should end in one of {', '.join(_FORMATS)}.")


@contextlib.contextmanager
def new_plot(width: float, height: float) -> Iterator[Plot]:
    """Yield a figure of `width` by `height` inches. purerl's style applies within the block."""
    with matplotlib.rc_context(_STYLE):
        yield Plot(figsize=(width, height), dpi=110, layout="constrained")


def plot(
    *folders: str | os.PathLike[str],
    x: str = "steps",
    window: int | None = None,
    thresholds: Sequence[float] | float | None = None,
) -> Plot:
    """Plot the learning curves of run folders, and return a matplotlib figure with `save(path)`.

    Only the logs are read, so the agents' classes need not be importable.

    Args:
        x: `"steps"`, `"episodes"` or `"time"`.
        window: Episodes in the moving average; by default up to 100.
        thresholds: Returns to mark; by default the environment's own.

    Examples:
        >>> curves = purerl.plot("runs/lander", "runs/lander-2", x="time")  # doctest: +SKIP
        >>> curves.save("curves.png")  # doctest: +SKIP
    """
    return learning_curves(existing_folders(folders), x, window, thresholds)


def existing_folders(folders: Sequence[str | os.PathLike[str]]) -> list[RunFolder]:
    """Return the run folder at each path, or raise if there is no path or one is not a run."""
    if not folders:
        raise InputError("Name at least one run folder.")
    return [RunFolder.existing(folder) for folder in folders]


def moving_average(values: np.ndarray, window: int) -> np.ndarray:
    """Return, for each of `values [N]`, the mean of the up to `window` values that end there."""
    sums = np.concatenate([[0], np.cumsum(values)])
    ends = np.arange(1, len(sums))
    starts = np.maximum(ends - window, 0)
    return (sums[ends] - sums[starts]) / (ends - starts)


def thresholds_of(env: str) -> tuple[float, ...]:
    """Return purerl's milestone returns for `env`, or else Gymnasium's reward threshold, or ()."""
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
    """Plot runs' training returns, their moving average over `window`, and their evaluations.

    `x` is steps, episodes or time. `thresholds` are returns to mark, by default the task's own.
    """
    if x not in _AXES:
        raise InputError(f"Unknown axis '{x}'.{suggest(x, _AXES)}")
    if window is not None and window < 1:
        raise InputError(f"window should be at least 1, not {window}.")
    label, episode_column, metric_column = _AXES[x]
    configs = [folder.read_config() for folder in folders]
    if all(config.get("env") is None for config in configs):
        return _loss_curves(folders, configs, label, metric_column)
    logs = [folder.read_episodes() for folder in folders]
    envs = list(dict.fromkeys(map(env_name, configs)))
    window = window or _default_window(envs, logs)
    if thresholds is None:
        thresholds = thresholds_of(envs[0]) if len(envs) == 1 else ()

    alone, evaluated = len(folders) == 1, False
    with new_plot(7.5, 4.2 + 0.2 * len(folders) * (not alone)) as plot:
        axes = plot.subplots()
        for number, (folder, log) in enumerate(zip(folders, logs, strict=True)):
            color, (at, returns) = f"C{number}", (log[episode_column], log["return"])
            shown = slice(None, None, max(math.ceil(len(at) / _MAX_POINTS), 1))
            axes.plot(at[shown], returns[shown], **_episode_style(color, 0.3 if alone else 0.12))
            axes.plot(at[shown], moving_average(returns, window)[shown], color=color, zorder=3)
            metrics = folder.read_metrics()
            rows = [row for row in metrics if "eval_return_mean" in row]
            evaluated |= bool(rows)
            points = [[row[name] for row in rows] for name in (metric_column, "eval_return_mean")]
            axes.plot(*points, **_evaluation_style("C1" if alone else color))
            if alone and (configs[0].get("curriculum") or {}).get("levels"):
                _mark_levels(axes, metrics, metric_column)
        for threshold in np.ravel(thresholds).tolist():
            axes.axhline(threshold, color="0.45", lw=0.8, ls="--")
            place: Any = {"xycoords": axes.get_yaxis_transform(), "textcoords": "offset points"}
            axes.annotate(f"{threshold:g}", (1, threshold), (3, -3), color="0.35", size=8, **place)

        keys = [
            (_episode_style("C0" if alone else "0.3", 0.5), "training episode"),
            ({"color": "C0" if alone else "0.3"}, f"mean of the last {window}"),
            (_evaluation_style("C1" if alone else "0.3"), "evaluation"),
        ]
        played = any(len(log["return"]) for log in logs) or not evaluated
        _add_legend(plot, keys[:2] * played + keys[2:] * evaluated, folders)
        seed = f", seed {configs[0].get('seed')}"
        heading = title(configs[0]) + seed if alone else ", ".join(envs)
        axes.set_title(textwrap.fill(printable(heading), 75))  # matplotlib's own wrap reads $…$
        axes.set(xlabel=label, ylabel="return", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return plot


def _mark_levels(axes: Axes, rows: Sequence[Mapping[str, Any]], column: str) -> None:
    """Draw a labelled vertical line wherever the curriculum moved on to its next level."""
    place: Any = {"xycoords": axes.get_xaxis_transform(), "textcoords": "offset points"}
    for last, first in itertools.pairwise(row for row in rows if "level" in row):
        if first["level"] != last["level"]:
            axes.axvline(last[column], color="0.45", lw=0.8)
            text = f"level {first['level']:g}"
            axes.annotate(text, (last[column], 0), (2, 4), rotation=90, size=8, **place)


def _loss_curves(
    folders: Sequence[RunFolder], configs: Sequence[Any], label: str, column: str
) -> Plot:
    """Plot the losses in training and on held-out episodes, for runs that have no simulator."""
    styles: Any = {"loss": {"lw": 1, "alpha": 0.5}, "held_out_loss": {"lw": 2}}
    with new_plot(7.5, 4.2 + 0.2 * len(folders) * (len(folders) > 1)) as plot:
        axes = plot.subplots()
        for number, folder in enumerate(folders):
            table = Table.of_rows(folder.read_metrics())
            for name in styles.keys() & table.keys():
                axes.plot(table[column], table[name], color=f"C{number}", **styles[name])
        color = {"color": "C0" if len(folders) == 1 else "0.3"}
        keys = zip(styles.values(), ("training", "held-out episodes"), strict=True)
        _add_legend(plot, [(style | color, text) for style, text in keys], folders)
        names = [title(configs[0])] if len(folders) == 1 else dict.fromkeys(map(env_name, configs))
        axes.set_title(textwrap.fill(", ".join(names), 75))
        axes.set(xlabel=label, ylabel="loss", xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return plot


def metric_curves(folders: Sequence[RunFolder]) -> Plot:
    """Plot each logged loss, schedule and other training metric against steps, in a grid."""
    tables = [Table.of_rows(folder.read_metrics()) for folder in folders]
    names = sorted({name for table in tables for name in table} - _NOT_PLOTTED)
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


def _default_window(envs: list[str], logs: Sequence[Mapping[str, np.ndarray]]) -> int:
    """Return the moving average's window: a tenth of the longest log's episodes, from 5 to 100.

    CartPole always gets 100, over which its threshold is defined.
    """
    if any("CartPole" in env for env in envs):
        return _WINDOW
    return int(np.clip(max(len(log["return"]) for log in logs) // 10, 5, _WINDOW))


def _episode_style(color: str, alpha: float) -> dict[str, Any]:
    return {"color": color, "ls": "", "marker": ".", "ms": 4, "mew": 0, "alpha": alpha}


def _evaluation_style(color: str) -> dict[str, Any]:
    return {"color": color, "ls": ":", "lw": 1, "marker": "o", "ms": 4, "zorder": 4}


def _add_legend(plot: Plot, keys: list[tuple[Any, str]], folders: Sequence[RunFolder]) -> None:
    """Add a legend for the line styles in `keys` and, with several runs, for each run's colour."""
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


def plot_values(
    values: np.ndarray, rewards: np.ndarray, starts: Sequence[int], names: Sequence[str]
) -> Plot:
    """Plot `values [T, A]` or `[T]` above each episode's running sum of `rewards [T]`."""
    with new_plot(7.5, 4.2) as plot:
        upper, lower = plot.subplots(2, sharex=True, height_ratios=[3, 1])
        lines = upper.plot(values, lw=1)
        for line in lines[10:]:  # the colours repeat
            line.set_linestyle("--")
        if names:
            plot.legend(lines, names, loc="outside right upper", fontsize=8)
        upper.set_ylabel("action value" if names else "state value")
        for start in starts[1:]:
            upper.axvline(start, color="0.45", lw=0.8, ls=":")
        scores = np.concatenate([np.cumsum(part) for part in np.split(rewards, starts[1:])])
        lower.plot(scores, color="0.3", lw=1, drawstyle="steps-post")
        lower.set(xlabel="step", ylabel="score", xlim=(0, max(len(values) - 1, 1)))
        plot.align_ylabels()
    return plot


def plot_observations(obs: Mapping[int, np.ndarray], spec: "Spec") -> Plot:
    """Plot observations by step: images at a few steps, and anything else as curves over time."""
    if not spec.has_images:
        return _plot_vectors(obs)
    return _plot_images({step: _first_image(each, spec) for step, each in obs.items()}, spec)


def _first_image(obs: np.ndarray, spec: "Spec") -> np.ndarray:
    """Return an observation's first image as uint8 `[frames, H, W, colours]`.

    Floats are scaled from the range 0 to 1, or from their own range if that is wider.
    """
    number, part = next((i, part) for i, part in enumerate(spec.layout) if part.is_image)
    start = sum(earlier.size for earlier in spec.layout[:number])
    image = obs.reshape(-1)[start : start + part.size].reshape(part.shape)
    axis = part.image_axis
    colours = 3 if part.shape[axis + 2 :] == (3,) or (axis, part.shape[1]) == (2, 3) else 1
    image = np.moveaxis(image, (axis, axis + 1), (0, 1))
    image = np.moveaxis(image.reshape(*image.shape[:2], -1, colours), 2, 0)[:_MAX_LINES]
    if image.dtype == np.uint8:
        return image
    return np.interp(image, [min(image.min(), 0), max(image.max(), 1)], [0, 255]).astype(np.uint8)


def _plot_images(obs: Mapping[int, np.ndarray], spec: "Spec") -> Plot:
    steps = list(obs)[::-1][:: math.ceil(len(obs) / _MAX_IMAGE_ROWS)][::-1]
    rows = [obs[step] for step in steps]
    with new_plot(1.7 * len(rows[0]) + 0.4, 1.7 * len(rows) + 0.3) as plot:
        grid = plot.subplots(len(rows), len(rows[0]), squeeze=False)
        for step, pictures, line in zip(steps, rows, grid, strict=True):
            for picture, axes in zip(pictures, line, strict=True):
                axes.imshow(picture, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
                axes.set(xticks=[], yticks=[])
            line[0].set_ylabel(f"step {step:,}")
        if spec.frames > 1:
            grid[0, 0].set_title("oldest frame", size=9)
            grid[0, -1].set_title("newest frame", size=9)
    return plot


def _plot_vectors(obs: Mapping[int, np.ndarray]) -> Plot:
    columns = np.reshape(list(obs.values()), (len(obs), -1)).T.astype(float)
    if len(columns) > _MAX_LINES:
        with new_plot(7.5, 4.2) as plot:
            axes = plot.subplots()
            scaled = columns / np.maximum(np.abs(columns).max(axis=1, keepdims=True), 1e-12)
            picture = axes.imshow(
                scaled, aspect="auto", cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest"
            )
            plot.colorbar(picture, label="fraction of its largest magnitude")
            axes.set(xlabel="step", ylabel="component of the observation")
            axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
            axes.grid(False)
        return plot
    with new_plot(7.5, 0.6 + 0.75 * len(columns)) as plot:
        stack = plot.subplots(len(columns), sharex=True, squeeze=False)[:, 0]
        for number, (column, axes) in enumerate(zip(columns, stack, strict=True)):
            axes.plot(list(obs), column, lw=1)
            axes.set_ylabel(f"obs[{number}]", size=9)
            axes.tick_params(labelsize=8)
        stack[-1].set(xlabel="step", xlim=(0, max(*obs, 1)))
        plot.align_ylabels()
    return plot
