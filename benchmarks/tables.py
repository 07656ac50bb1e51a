"""Write the tables and charts of the manual's `PAGES` from `benchmarks/results`.

    python benchmarks/tables.py

A table replaces what stands between `<!-- NAME -->` and `<!-- end -->`.
"""

import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import atari_tables
import baseline_tables
import gpu_tables
import own_tasks
from common import RESULTS, Rows, load

from purerl.config import list_presets
from purerl.report.figures import new_plot

DOCS = Path(__file__).parent.parent / "docs"
PAGES = DOCS / "performance.md", DOCS / "baselines.md"
PEERS = {
    "sb3": "Stable-Baselines3",
    "sbx": "SBX",
    "rejax": "Rejax",
    "sb3-gymnasium": "Stable-Baselines3 on Gymnasium's simulator",
}


def mean(runs: list[dict[str, Any]], key: str, digits: int = 1) -> str:
    return f"{statistics.mean(run[key] for run in runs):,.{digits}f}" if key in runs[0] else ""


def comparisons(apart: bool) -> Iterator[tuple[dict[str, Any], str]]:
    """Each work with each peer: those on purerl's simulator, or those `apart` from it."""
    for result in sorted(load("peers")["works"].values(), key=lambda each: each["work"]["title"]):
        yield from ((result, side) for side in result["ratios"] if ("-" in side) == apart)


def peers(apart: bool = False) -> Rows:
    yield "Work", "Peer", "purerl, s", "Peer, s", "Ratio", "Scores", "Seeds"
    for result, side in comparisons(apart):
        both = result["runs"]["purerl"], result["runs"][side]
        scores = ", ".join(filter(None, (mean(runs, "return_mean", 0) for runs in both)))
        seconds, ratio = [mean(runs, "seconds") for runs in both], result["ratios"][side]
        yield (
            result["work"]["title"],
            PEERS[side],
            *seconds,
            f"**{ratio:.2f}**",
            scores,
            len(both[0]),
        )


def kernels() -> Rows:
    yield "Kernel", "purerl, µs", "Best peer", "Peer, µs", "Ratio"
    for name, result in load("kernels")["kernels"].items():
        times = dict(result["microseconds"])
        ours, peer = times.pop("purerl"), min(times, key=times.__getitem__)
        yield name, f"{ours:,.1f}", peer, f"{times[peer]:,.1f}", f"{result['ratio']:.2f}"


def throughput() -> Rows:
    yield (
        *("Preset", "Environments", "Simulator", "Learner", "Loop", "Share"),
        *("Learner's GFLOPS", "Peak", "Compiling, s"),
    )
    for preset, rows in load("throughput")["presets"].items():
        for row in rows:
            rates = [f"{row[part]:,}" for part in ("simulator", "learner", "loop")]
            rest = [row[key] for key in ("learner_gflops", "peak_gflops", "compile_seconds")]
            yield f"`{preset}`", row["num_envs"], *rates, f"{row['share_of_slower']:.0%}", *rest


def startup() -> Rows:
    result = load("startup")
    yield (
        *("`purerl …`", "Release", "First time, s", "Repeated, s"),
        *("Of that, compiling", "Peak memory, MB", "Ratio"),
    )
    yield "`--help`", "This", "", result["help"], "", "", ""
    for preset, sides in result["runs"].items():
        ratio = f"**{sides['earlier']['repeated'] / sides['now']['repeated']:.2f}**"
        for side, name, last in (("now", "This", ratio), ("earlier", "The earlier", "")):
            own = sides[side]
            times = own["first"], own["repeated"], f"{own['share']:.0%}"
            yield f"`train {preset}`", name, *times, own["peak_megabytes"], last


def learnt() -> dict[str, list[dict[str, Any]]]:
    """The runs of each preset, and of each algorithm with its defaults, that has been scored."""
    names = [*list_presets(), *sorted(path.stem for path in RESULTS.glob("defaults-*.json"))]
    results = [load(name) for name in names if (RESULTS / f"{name}.json").exists()]
    return {re.search(r"\.py (.*?) --", each["command"])[1]: each["runs"] for each in results}


def scores() -> Rows:
    yield "`purerl train …`", "Seeds", "Episodes each", "Mean score", "Worst seed", "Seconds"
    for name, runs in learnt().items():
        times = sorted(run["command_seconds"] for run in runs if "command_seconds" in run)
        seconds = f"{times[0]:.0f}–{times[-1]:.0f}" if times else "not measured"
        seeds, worst = f"{runs[0]['seed']}–{runs[-1]['seed']}", min(r["return_mean"] for r in runs)
        score = mean(runs, "return_mean")
        yield f"`{name}`", seeds, runs[0]["episodes"], score, f"{worst:,.1f}", seconds


def batch() -> Rows:
    result = load("batch")
    yield "How", "Seconds", "Share", "Mean score"
    for side, name in (("commands", "16 `purerl train` commands"), ("sweep", "One `purerl sweep`")):
        seconds, score = result[side]["seconds"], statistics.mean(result[side]["scores"])
        yield name, seconds, f"{seconds / result['commands']['seconds']:.0%}", f"{score:.1f}"


def intervals() -> Rows:
    rows = load("intervals")["rows"]
    yield "Scores", *(f"{seeds} seeds" for seeds in sorted({row["seeds"] for row in rows}))
    for name in dict.fromkeys(row["scores"] for row in rows):
        cells = (f"{r['covered']:.0%}, {r['alarms']:.0%}" for r in rows if r["scores"] == name)
        yield name.capitalize(), *cells


def objects() -> Rows:
    yield "Agent", "Task", "Steps", "By name", "As an object", "Share"
    for row in load("objects")["rows"].values():
        scores = ("; ".join(f"{x:,.0f}" for x in row[side]) for side in ("name", "object"))
        yield f"`{row['agent']}`", row["env"], f"{row['steps']:,}", *scores, f"{row['share']:.0%}"


TABLES: dict[str, Callable[[], Rows]] = {
    "peers": peers,
    "objects": objects,
    "peers apart": lambda: peers(apart=True),
    "kernels": kernels,
    "throughput": throughput,
    "startup": startup,
    "scores": scores,
    "batch": batch,
    "intervals": intervals,
    **atari_tables.TABLES,
    **baseline_tables.TABLES,
    **gpu_tables.TABLES,
    **own_tasks.TABLES,
}


def with_tables(page: str) -> str:
    def table(match: re.Match[str]) -> str:
        head, *rows = (list(map(str, row)) for row in TABLES[match[1]]())
        lines = ["| " + " | ".join(row) + " |" for row in (head, ["---"] * len(head), *rows)]
        return "\n".join([f"<!-- {match[1]} -->", *lines, "<!-- end -->"])

    return re.sub(r"<!-- ([\w ]+) -->.*?<!-- end -->", table, page, flags=re.DOTALL)


def draw_ratios(path: Path) -> None:
    bars = sorted((r["ratios"][side], r["work"]["title"], side) for r, side in comparisons(False))
    with new_plot(8, 0.9 + 0.3 * len(bars)) as plot:
        axes = plot.subplots()
        for number, side in enumerate(list(PEERS)[:3]):
            rows, ratios = zip(
                *((i, b[0]) for i, b in enumerate(bars) if b[2] == side), strict=True
            )
            drawn = axes.barh(rows, ratios, color=f"C{number}", label=PEERS[side])
            clear = {"facecolor": "white", "edgecolor": "none", "pad": 1}  # of the line at 1
            axes.bar_label(drawn, fmt="{:.2f}×", padding=3, fontsize=9, bbox=clear)
        axes.axvline(1, color="0.2", lw=1, ls="--", zorder=0)
        axes.set_yticks(range(len(bars)), [title for _, title, _ in bars], fontsize=9)
        axes.set_xlabel("the peer's time over purerl's, on two CPU cores")
        axes.margins(x=0.1, y=0.02)
        axes.grid(False)
        axes.legend(loc="lower right")
    plot.save(path)


def draw_curves(path: Path) -> None:
    timed = {name: runs for name, runs in learnt().items() if "evaluated_after_seconds" in runs[0]}
    columns = min(len(timed), 3)
    rows = -(-len(timed) // columns)
    with new_plot(3.1 * columns, 0.4 + 2.1 * rows) as plot:
        for number, (name, runs) in enumerate(timed.items(), 1):
            axes = plot.add_subplot(rows, columns, number)
            for run in runs:
                axes.plot(run["evaluated_after_seconds"], run["evaluations"], ".-", lw=1)
            axes.set(title=name, xlim=(0, None))
        plot.supxlabel("seconds since the command began; a line for each seed", size=10)
        plot.supylabel("evaluation return", size=10)
    plot.save(path)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
    baseline_tables.draw_curves(DOCS / "images" / "reproduced.png")
    draw_ratios(DOCS / "images" / "peers.png")
    draw_curves(DOCS / "images" / "time-to-score.png")
    atari_tables.draw_curves(DOCS / "images" / "atari.png")
