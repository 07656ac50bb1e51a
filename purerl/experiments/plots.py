"""A comparison as a picture: for each task, the curves, the scores and the chances."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from purerl.experiments import estimates
from purerl.experiments.comparison import Comparison, Improvement, Panel, Result
from purerl.experiments.estimates import LEVEL, Estimate
from purerl.report.figures import Plot, new_plot

_MOST_PANELS = 8
_MOST_POINTS = 50


def plot(comparison: Comparison) -> Plot:
    panels = comparison.panels[:_MOST_PANELS]
    names = list(dict.fromkeys(name for panel in panels for name in panel.results))
    many = colormaps["turbo"](np.linspace(0.05, 0.95, len(names)))
    colors = {name: f"C{i}" if len(names) <= 10 else many[i] for i, name in enumerate(names)}
    numbers = {name: str(number) for number, name in enumerate(names, 1)}
    height, columns = max(2.8, 0.22 * len(names)), 2 + bool(comparison.improvements)
    with new_plot(4 + 2.4 * columns, height * len(panels) + 0.22 * len(names) + 0.5) as figure:
        ratios = [2, 1.2, 1.2][:columns]
        grid = figure.subplots(len(panels), columns, squeeze=False, width_ratios=ratios)
        for panel, row in zip(panels, grid, strict=True):
            _curves(row[0], panel, colors)
            _scores(row[1], panel, colors, numbers)
            for axes in row[2:]:
                own = [each for each in comparison.improvements if each.title == panel.title]
                _chances(axes, own, colors, numbers)
        handles = [Line2D([], [], color=colors[name], lw=3) for name in names]
        labels = [textwrap.shorten(f"{numbers[name]}: {name}", 130) for name in names]
        about = f"Interquartile means, with {LEVEL:.0%} intervals. Dots are single runs."
        if len(comparison.panels) > len(panels):
            about += f" The tables have {len(comparison.panels) - len(panels)} more tasks."
        figure.legend(
            handles, labels, loc="outside lower center", fontsize=9, title=about, title_fontsize=9
        )
    return figure


def _curves(axes: Any, panel: Panel, colors: Mapping[str, Any]) -> None:
    for name, tasks in panel.results.items():
        runs = [run for task in tasks for run in task]
        if not all(run.curve for run in runs):
            continue
        first = max(min(run.curve) for run in runs)
        steps = np.array(sorted({at for run in runs for at in run.curve if at >= first}))
        steps = steps[np.unique(np.linspace(0, len(steps) - 1, _MOST_POINTS).round().astype(int))]
        scores = [np.stack([_at(steps, run) for run in task], axis=-1) for task in tasks]
        value, low, high = estimates.interquartile_mean(scores)
        axes.plot(steps, value, color=colors[name], marker="." if len(steps) < 3 else None)
        axes.fill_between(steps, low, high, color=colors[name], alpha=0.18, lw=0)
    unit = panel.unit.removesuffix(" over training")
    axes.set(title=panel.title, xlabel="steps", ylabel=unit, xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _at(steps: np.ndarray, run: Result) -> np.ndarray:
    """A run that stopped early keeps its last score."""
    return np.interp(steps, list(run.curve), list(run.curve.values()))


def _scores(axes: Any, panel: Panel, colors: Mapping[str, Any], numbers: Mapping[str, str]) -> None:
    for place, (name, tasks) in enumerate(panel.results.items()):
        _bar(axes, place, panel.iqm[name], colors[name])
        if len(tasks) == 1:  # across games, a few scores dwarf the rest
            scores = [run.score for run in tasks[0]]
            axes.plot(
                scores, [place + 0.33] * len(scores), ".", color=colors[name], ms=4, alpha=0.6
            )
    _rows(axes, [numbers[name] for name in panel.results], panel.unit)


def _chances(
    axes: Any, pairs: Sequence[Improvement], colors: Mapping[str, Any], numbers: Mapping[str, str]
) -> None:
    if not pairs:
        axes.set_visible(False)
        return
    for place, pair in enumerate(pairs):
        _bar(axes, place, pair.chance, colors[pair.new])
    axes.axvline(0.5, color="0.45", lw=0.8, ls="--")
    axes.set_xlim(-0.03, 1.03)
    labels = [f"{numbers[pair.new]} > {numbers[pair.old]}" for pair in pairs]
    _rows(axes, labels, "probability of improvement")


def _bar(axes: Any, place: int, estimate: Estimate, color: Any) -> None:
    if np.isfinite(estimate.low):
        axes.barh(place, estimate.high - estimate.low, 0.4, estimate.low, color=color, alpha=0.45)
    axes.vlines(estimate.value, place - 0.2, place + 0.2, color=color, lw=2)


def _rows(axes: Any, labels: Sequence[str], unit: str) -> None:
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=unit, ylim=(len(labels) - 0.3, -0.7))
    axes.grid(axis="y", visible=False)
