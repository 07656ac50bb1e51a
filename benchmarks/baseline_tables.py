"""The tables and the chart of `docs/baselines.md`, for `tables.py`."""

import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from common import RESULTS, Rows, read
from defaults import APART, PUBLISHED, Pair
from published import ROWS

from purerl.experiments.estimates import interquartile_mean
from purerl.report.figures import new_plot

SEEDS = "0", "1", "2"
MEASURES = {"training": "Training", "evaluation": "Evaluation"}


def figure(score: float) -> str:
    return f"{score:,.{0 if abs(score) >= 100 else 1 if abs(score) >= 10 else 2}f}"


def figures(scores: Iterable[float]) -> str:
    return "; ".join(map(figure, scores))


def runs_of(name: str) -> list[dict[str, Any]]:
    runs = read(RESULTS / "reproduce" / f"{name}.json").get("seeds", {})
    return [runs[seed] for seed in SEEDS if seed in runs]


def result_of(pair: Pair) -> dict[str, Any]:
    return read(RESULTS / "defaults" / f"{pair.name}.json")


def reproduced() -> Rows:
    yield "Row", "Steps", "Source", "Measure", "Published", "Each seed", "Mean", "Reached"
    for name, row in ROWS.items():
        published = figure(row.score) + (f" ± {row.spread:g}" if row.spread else "")
        cells = row.title, f"{row.steps:,}", row.source, MEASURES[row.measure], published
        if not (scores := [run[row.measure] for run in runs_of(name)]):
            yield *cells, "not measured", "", ""
            continue
        mean = statistics.mean(scores)
        reached = (
            "yes" if mean >= row.score - (row.spread or 0) else "[no](#where-a-score-falls-short)"
        )
        reached = reached if len(scores) == len(SEEDS) else "too few seeds"
        yield *cells, figures(scores), f"**{figure(mean)}**", reached


def published() -> Rows:
    yield "Agent", "Task", "Steps", "Random play", "Published", "By", "Seeds", "Score", "Of the way"
    for pair in PUBLISHED:
        by = pair.source + (f", {pair.its_steps:,} steps" if pair.its_steps else "")
        cells = f"`{pair.agent}`", pair.env, f"{pair.steps:,}"
        if not (scores := (result := result_of(pair)).get("seeds")):
            yield *cells, "", f"{pair.published:,}", by, 0, "not measured", ""
            continue
        random, score = result["random"]["0"], statistics.mean(scores.values())
        share = (score - random) / (pair.published - random)
        way = f"{share:.0%}" if share >= 0.8 else f"**{share:.0%}, a miss**"
        yield *cells, figure(random), f"{pair.published:,}", by, len(scores), figure(score), way


def apart() -> Rows:
    """The last row pools all tasks, each scaled so that random play is 0 and the best run is 1."""
    yield "Agent", "Task", "Steps", "Random play", "purerl", "Stable-Baselines3", "Ahead"
    scaled: tuple[list[np.ndarray], ...] = [], []
    for pair in APART:
        result = result_of(pair)
        ours, theirs = (np.array(list(result[side].values())) for side in ("seeds", "sb3"))
        random, best = result["random"]["0"], max(*ours, *theirs)
        for pooled, scores in zip(scaled, (ours, theirs), strict=True):
            pooled.append((scores - random) / (best - random))
        ahead = "purerl" if min(ours) > max(theirs) else "neither"
        ahead = "**Stable-Baselines3**" if min(theirs) > max(ours) else ahead
        cells = f"`{pair.agent}`", pair.env, f"{pair.steps:,}", figure(random)
        yield *cells, figures(ours), figures(theirs), ahead
    means = (f"**{interquartile_mean(each).value:.2f}**" for each in scaled)
    yield "All", "Interquartile mean", "", "0", *means, ""


def to_5000() -> Rows:
    yield "`purerl train …`", "Seeds", "Seconds", "Steps", "Score"
    results = {path.stem: read(path)["runs"] for path in (RESULTS / "to-5000").glob("*.json")}
    for name in sorted(results, key=lambda name: results[name][0]["command_seconds"]):
        columns = ("command_seconds", "steps", "return_mean")
        runs = results[name]
        yield f"`{name}`", len(runs), *(figures(run[each] for run in runs) for each in columns)


def draw_curves(path: Path) -> None:
    measured = {name: runs for name in ROWS if (runs := runs_of(name))}
    rows = -(-len(measured) // 3)
    with new_plot(9.6, 0.4 + 2.1 * rows) as plot:
        for number, (name, runs) in enumerate(measured.items(), 1):
            row, axes = ROWS[name], plot.add_subplot(rows, 3, number)
            for run in runs:
                steps, returns = np.transpose(run["curve"])
                axes.plot(steps / 1000, returns, lw=1)
            spread = row.spread or 0
            axes.axhspan(row.score - spread, row.score + spread, color="0.85", lw=0, zorder=0)
            axes.axhline(row.score, color="0.2", lw=1, ls="--", zorder=1)
            axes.set(title=name, xlim=(0, None))
        plot.supxlabel("thousands of steps; a line for each seed, and the published score", size=10)
        plot.supylabel("training return", size=10)
    plot.save(path)


TABLES: dict[str, Callable[[], Rows]] = {
    "reproduced": reproduced,
    "defaults published": published,
    "defaults apart": apart,
    "to 5000": to_5000,
}
