"""`purerl compare`: presents a comparison of runs as text, tables, data and a plot."""

import csv
import io
import math
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
from matplotlib import colormaps
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from rich.console import Console
from rich.table import Table
from rich.text import Text

from purerl.config import yaml_io
from purerl.errors import InputError, printable, return_decimals
from purerl.experiments.comparison import (
    CONFIDENCE,
    Comparison,
    Estimate,
    Improvement,
    Panel,
    Result,
    Scales,
    compare_folders,
    interquartile_mean,
)
from purerl.report.plots import Plot, check_plot_format, new_plot
from purerl.store.files import output

PathLike = str | os.PathLike[str]
Rows = list[list[str]]
_INTERVAL = f"{CONFIDENCE:.0%} interval"
_ATARI_5 = "estimated median of 57 games, % of human"
_NO_WRAP_WIDTH = 1_000_000
_MAX_PANELS = 8
_MAX_POINTS = 50
_IN_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "–": "--"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Tables(str):
    """The text that `compare` returns, with the same results as pandas data frames.

    Attributes:
        scores: Each task and group's interquartile mean: `value`, `low` and `high`.
        improvements: Each pair's probability of improvement, likewise, with its `verdict`.
        curves: The plot's interquartile means by `steps`, likewise.
        runs: Each run's `score` and `path`.
    """

    scores: Any
    improvements: Any
    curves: Any
    runs: Any


def compare(
    *folders: PathLike,
    score: Literal["final", "curve"] = "final",
    plot: PathLike | None = None,
    csv: PathLike | None = None,
    markdown: PathLike | None = None,
    by: str = "return_mean",
    latex: PathLike | None = None,
    labels: Mapping[Any, str] | None = None,
    normalize: Mapping[str, Sequence[float]] | PathLike | None = None,
) -> Tables:
    """Group runs by the settings that differ, and return tables that compare the groups' scores.

    Args:
        folders: Run folders, or folders that contain runs.
        score: `"final"` for a run's result, or `"curve"` for the mean of its learning curve.
        plot: A file for the plot. `csv`, `markdown` and `latex` are files for the tables.
        by: The logged metric that scores a run, with a `-` in front if less is better.
        labels: Names to show, in their order, each for a group or for the folder of its runs.
        normalize: For each task, the two scores that count as 0 and as 1, or a YAML or JSON file
            with those. These tasks are then also pooled.

    Returns:
        The tables as text, whose attributes `scores`, `improvements`, `curves` and `runs` are data
        frames.

    Examples:
        >>> print(purerl.compare("runs/lam", csv="lam.csv", markdown="lam.md"))  # doctest: +SKIP
    """
    if score not in ("final", "curve"):
        raise InputError(f"score should be 'final' or 'curve', not {score!r}.")
    if plot:
        check_plot_format(plot)
    names = {str(key): str(label) for key, label in (labels or {}).items()}
    result = compare_folders(list(map(Path, folders)), score, by, names, _scales(normalize, by))
    if plot:
        plot_comparison(result).save(plot)
    for path, render in ((csv, as_csv), (markdown, as_markdown), (latex, as_latex)):
        if path:
            with output(path) as draft:
                draft.write_text(render(result), encoding="utf-8")
    vars(tables := Tables(as_text(result))).update(as_frames(result))
    return tables


def _scales(given: Any, by: str) -> Scales:
    """Return `normalize` as two numbers for each task, of which the second is the better score."""
    if isinstance(given, str | os.PathLike):
        given = yaml_io.read(Path(given).expanduser())
    sign = -1 if by[:1] == "-" else 1
    kind = dict[str, tuple[pydantic.FiniteFloat, pydantic.FiniteFloat]]
    try:
        scales = pydantic.TypeAdapter(kind).validate_python(given or {})
    except pydantic.ValidationError as error:
        form = "two scores for each task, as in {CartPole-v1: [22, 500]}"
        raise InputError(f"normalize should have {form}.") from error
    for task in (task for task, (low, high) in scales.items() if sign * (high - low) <= 0):
        raise InputError(f"normalize: the second score of {task} should be the better one.")
    return scales


def as_frames(comparison: Comparison) -> dict[str, Any]:
    """Return the attributes of `Tables` by name."""
    import pandas  # which is slow to import

    scores, curves, runs = [], list[tuple[Any, ...]](), []
    for panel in comparison.panels:
        for name, tasks in panel.results.items():
            keys = panel.title, name, panel.unit
            scores.append((*keys, min(panel.seeds(name)), *map(float, panel.iqm[name])))
            curves += [(*keys, *row) for row in zip(*_curve_of(tasks), strict=True)]
            runs += (
                [(*keys, r.score, r.failed, r.path) for r in tasks[0]] if len(tasks) == 1 else []
            )
    pairs = [
        (each.title, each.new, each.old, each.seeds, *map(float, each.probability), each.verdict)
        for each in comparison.improvements
    ]
    tables = {
        "scores": (scores, "unit seeds value low high"),
        "improvements": (pairs, "against seeds value low high verdict"),
        "curves": (curves, "unit steps value low high"),
        "runs": (runs, "unit score failed path"),
    }
    return {
        name: pandas.DataFrame(rows, columns=["task", "group", *columns.split()])
        for name, (rows, columns) in tables.items()
    }


def as_text(comparison: Comparison) -> str:
    """Return a comparison as aligned text tables, followed by its notes."""

    def table(rows: Rows) -> str:
        grid = Table.grid(padding=(0, 2))
        for row in rows:
            grid.add_row(*(Text(printable(cell).replace("\n", "\\n")) for cell in row))
        file = io.StringIO()
        Console(file=file, width=_NO_WRAP_WIDTH, force_jupyter=False).print(grid)
        return "\n".join(line.rstrip() for line in file.getvalue().splitlines())

    notes = printable("\n".join(comparison.notes))
    return "\n\n".join([*map(table, _tables(comparison)), notes]).rstrip()


def as_markdown(comparison: Comparison) -> str:
    """Return a comparison as Markdown tables, with markup in the users' text escaped."""

    def escape(text: str) -> str:
        line = printable(" ".join(text.split()))
        return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)

    def table(rows: Rows) -> str:
        lines = [list(map(escape, row)) for row in rows]
        lines.insert(1, ["---"] * len(rows[0]))
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    notes = "\n".join(f"- {escape(note)}" for note in comparison.notes)
    return "\n\n".join([*map(table, _tables(comparison)), notes]).rstrip() + "\n"


def as_latex(comparison: Comparison) -> str:
    """Return a comparison as `tabular`s for the package booktabs, with its notes as comments."""

    def escape(text: str) -> str:
        return printable(" ".join(text.split())).translate(_IN_LATEX)

    def table(rows: Rows) -> str:
        # The braces keep a cell that starts with [ or * from being read as part of the line break.
        heading, *lines = (
            " & ".join(f"{{{escape(x)}}}" if x[:1] in "[*" and x else escape(x) for x in row)
            + r" \\"
            for row in rows
        )
        opening = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
        closing = r"\bottomrule", r"\end{tabular}"
        return "\n".join([opening, r"\toprule", heading, r"\midrule", *lines, *closing])

    notes = "\n".join(f"% {printable(' '.join(note.split()))}" for note in comparison.notes)
    return "\n\n".join([*map(table, _tables(comparison)), notes]).rstrip() + "\n"


def as_csv(comparison: Comparison) -> str:
    """Return a comparison as CSV, with a row for each IQM, Atari-5 estimate and improvement."""

    def text(cell: str) -> str:
        """Return `cell`, with `'` in front if a spreadsheet would run it as a formula."""
        return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    def numbers(estimate: Estimate) -> list[str]:
        return [f"{value:.6g}" if math.isfinite(value) else "" for value in estimate]

    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    writer.writerow(["task", "measure", "group", "against", "seeds", "value", "low", "high"])
    for panel in comparison.panels:
        for name, iqm in panel.iqm.items():
            labels = map(text, (panel.title, f"IQM of {panel.unit}", name, ""))
            writer.writerow([*labels, min(panel.seeds(name)), *numbers(iqm)])
    for name, (value, seeds) in comparison.atari_5.items():
        writer.writerow(["Atari-5", _ATARI_5, text(name), "", seeds, f"{value:.6g}", "", ""])
    for each in comparison.improvements:
        labels = map(text, (each.title, "probability of improvement", each.new, each.old))
        writer.writerow([*labels, each.seeds, *numbers(each.probability)])
    return file.getvalue()


def _tables(comparison: Comparison) -> list[Rows]:
    """Return a table of scores for each unit, and one of improvements. Each has a header row."""
    by_unit: dict[str, Rows] = {}
    for panel in comparison.panels:
        heading = ["Task", "Group", "Seeds", f"IQM of {panel.unit}", _INTERVAL]
        by_unit.setdefault(panel.unit, [heading]).extend(_score_rows(panel))
    for name, (value, seeds) in comparison.atari_5.items():
        rows = by_unit.setdefault(_ATARI_5, [["Task", "Group", "Seeds", _ATARI_5.capitalize()]])
        rows.append(["Atari-5", name, str(seeds), f"{value:.1f}"])
    improvements = [
        [each.title, each.new, each.old, *_estimate_cells(each.probability, 2), each.verdict]
        for each in comparison.improvements
    ]
    heading = ["Task", "Group", "Against", "P(improvement)", _INTERVAL, "Verdict"]
    return [*by_unit.values(), [heading, *improvements]] if improvements else [*by_unit.values()]


def _score_rows(panel: Panel) -> Rows:
    largest = max(abs(np.nan_to_num(iqm.value)) for iqm in panel.iqm.values())
    decimals = return_decimals(largest) + (largest < 1)  # groups may differ in the third digit
    rows = []
    for name, iqm in panel.iqm.items():
        seeds = "–".join(map(str, sorted({min(panel.seeds(name)), max(panel.seeds(name))})))
        rows.append([panel.title, name, seeds, *_estimate_cells(iqm, decimals)])
    return rows


def _estimate_cells(estimate: Estimate, decimals: int) -> list[str]:
    value, low, high = (f"{number:,.{decimals}f}" for number in estimate)
    value = "none" if math.isnan(estimate.value) else value
    return [value, f"{low} to {high}" if math.isfinite(estimate.low) else "none"]


def plot_comparison(comparison: Comparison) -> Plot:
    """Plot a row of curves, scores and probabilities of improvement for each of up to 8 tasks."""
    panels = comparison.panels[:_MAX_PANELS]
    names = list(dict.fromkeys(name for panel in panels for name in panel.results))
    many = colormaps["turbo"](np.linspace(0.05, 0.95, len(names)))
    colors = {name: f"C{i}" if len(names) <= 10 else many[i] for i, name in enumerate(names)}
    numbers = {name: str(number) for number, name in enumerate(names, 1)}
    height, columns = max(2.8, 0.22 * len(names)), 2 + bool(comparison.improvements)
    with new_plot(4 + 2.4 * columns, height * len(panels) + 0.22 * len(names) + 0.5) as figure:
        ratios = [2, 1.2, 1.2][:columns]
        grid = figure.subplots(len(panels), columns, squeeze=False, width_ratios=ratios)
        for panel, row in zip(panels, grid, strict=True):
            _draw_curves(row[0], panel, colors)
            _draw_scores(row[1], panel, colors, numbers)
            for axes in row[2:]:
                own = [each for each in comparison.improvements if each.title == panel.title]
                _draw_probabilities(axes, own, colors, numbers)
        handles = [Line2D([], [], color=colors[name], lw=3) for name in names]
        labels = [textwrap.shorten(f"{numbers[name]}: {name}", 130) for name in names]
        about = f"Interquartile means, with {CONFIDENCE:.0%} intervals. Dots are single runs."
        if len(comparison.panels) > len(panels):
            about += f" The tables have {len(comparison.panels) - len(panels)} more tasks."
        figure.legend(
            handles, labels, loc="outside lower center", fontsize=9, title=about, title_fontsize=9
        )
    return figure


def _draw_curves(axes: Any, panel: Panel, colors: Mapping[str, Any]) -> None:
    for name, tasks in panel.results.items():
        steps, value, low, high = _curve_of(tasks)
        axes.plot(steps, value, color=colors[name], marker="." if len(steps) < 3 else None)
        axes.fill_between(steps, low, high, color=colors[name], alpha=0.18, lw=0)
    unit = panel.unit.removesuffix(" over training")
    axes.set(title=panel.title, xlabel="steps", ylabel=unit, xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _curve_of(tasks: list[list[Result]]) -> tuple[np.ndarray, ...]:
    """Return up to 50 steps, and a group's estimates there. A run with no curve leaves none."""
    runs = [run for task in tasks for run in task]
    if not all(run.curve for run in runs):
        return (np.zeros(0),) * 4
    first = max(min(run.curve) for run in runs)
    steps = np.array(sorted({at for run in runs for at in run.curve if at >= first}))
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, _MAX_POINTS).round().astype(int))]
    scores = [np.stack([_curve_at(steps, run) for run in task], axis=-1) for task in tasks]
    return steps, *interquartile_mean(scores)


def _curve_at(steps: np.ndarray, run: Result) -> np.ndarray:
    """Interpolate a run's curve at `steps`. A run that stopped early keeps its last score."""
    return np.interp(steps, list(run.curve), list(run.curve.values()))


def _draw_scores(
    axes: Any, panel: Panel, colors: Mapping[str, Any], numbers: Mapping[str, str]
) -> None:
    for place, (name, tasks) in enumerate(panel.results.items()):
        _draw_estimate(axes, place, panel.iqm[name], colors[name])
        if len(tasks) == 1:  # across games, a few scores dwarf the rest
            scores = [run.score for run in tasks[0]]
            axes.plot(
                scores, [place + 0.33] * len(scores), ".", color=colors[name], ms=4, alpha=0.6
            )
    _label_rows(axes, [numbers[name] for name in panel.results], panel.unit)


def _draw_probabilities(
    axes: Any, pairs: Sequence[Improvement], colors: Mapping[str, Any], numbers: Mapping[str, str]
) -> None:
    if not pairs:
        axes.set_visible(False)
        return
    for place, pair in enumerate(pairs):
        _draw_estimate(axes, place, pair.probability, colors[pair.new])
    axes.axvline(0.5, color="0.45", lw=0.8, ls="--")
    axes.set_xlim(-0.03, 1.03)
    labels = [f"{numbers[pair.new]} > {numbers[pair.old]}" for pair in pairs]
    _label_rows(axes, labels, "probability of improvement")


def _draw_estimate(axes: Any, place: int, estimate: Estimate, color: Any) -> None:
    if np.isfinite(estimate.low):
        axes.barh(place, estimate.high - estimate.low, 0.4, estimate.low, color=color, alpha=0.45)
    axes.vlines(estimate.value, place - 0.2, place + 0.2, color=color, lw=2)


def _label_rows(axes: Any, labels: Sequence[str], unit: str) -> None:
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=unit, ylim=(len(labels) - 0.3, -0.7))
    axes.grid(axis="y", visible=False)
