"""The tables about the GPU's path, for `tables.py`."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import RESULTS, Rows, load, read

Result = dict[str, Any]


def _agreement(result: Result) -> str:
    return ", ".join(f"{name.upper()} {gap:.2%}" for name, gap in result["differences"].items())


def _throughput(result: Result) -> str:
    share, choices = result["loop"] / result["simulator"], ", ".join(result["chosen"])
    rate = f"{result['loop']:,} steps/s, {share:.0%} of the simulator alone"
    return f"{rate}, with {choices or 'the defaults'}"


def _beside(own: str, peer: str, result: Result) -> str:
    return f"{own}; " + (
        f"{result['ratio']}× {peer}" if "ratio" in result else f"no {peer} at hand"
    )


def _score(result: Result) -> str:
    run = result["summary"]
    score = f"{run['return_mean']:.1f} ± {run['return_std']:.1f} over {run['episodes']} games"
    return f"{score}, after {run['steps']:,} steps and {run['seconds']:,.0f} s (one seed)"


# For each row of `gpu.py`: the work, its target, and how its result is put.
_ROWS: dict[str, tuple[str, str, Callable[[Result], str]]] = {
    "agreement": ("The difference from the CPU's learning", "under 2%", _agreement),
    "dqn-throughput": ("Nature's DQN on Breakout", "14,000 steps/s", _throughput),
    "ppo-throughput": ("PPO on Breakout", "70% of the simulator alone", _throughput),
    "priorities": (
        "Prioritised sample and update, a million rows",
        "10× Flashbax",
        lambda result: _beside(f"{result['microseconds']['purerl']:.0f} µs", "Flashbax", result),
    ),
    "in-jax": (
        "In-JAX PPO on CartPole, 1,024 seeds",
        "2× Rejax",
        lambda result: _beside(f"{result['steps_per_second']:,} steps/s", "Rejax", result),
    ),
    "pong": ("`pong-gpu`, with compilation", "+18 in 2 min", _score),
    "breakout": ("`breakout-gpu`, with compilation", "401 in 15 min", _score),
    "nature": ("`dqn-breakout-nature` after 10 million steps", "300", _score),
}


def gpu(folder: Path = RESULTS / "gpu") -> Rows:
    """A rehearsal's results count as none."""
    yield "Work", "Target on an H100 with 16 cores", "Result", "On"
    for name, (work, target, words) in _ROWS.items():
        result = read(folder / f"{name}.json")
        status = None if result.get("rehearsal", True) else result["status"]
        if status == "done":
            yield work, target, words(result), "{device}, {cores} cores".format(**result["machine"])
        else:
            yield work, target, "**failed**" if status == "failed" else "not measured", ""


def launches() -> Rows:
    yield (
        *("Preset", "Updates in a round", "Their launches", "Waits", "Launches for each update"),
        *("The same without `cuda_graphs`", "Launches to act", "GB"),
    )
    for preset, row in sorted(load("launches")["presets"].items()):
        updates, learning = row["updates"], row["learning"]
        each = (row[key]["launches"] / updates for key in ("learning", "learning_without_graphs"))
        yield (
            *(f"`{preset}`", updates, learning["launches"], learning["waits"]),
            *(f"{count:.2f}" if count < 10 else f"{count:.0f}" for count in each),
            *(row["acting"]["launches"], f"{row['megabytes'] / 1000:.1f}"),
        )


def host_time() -> Rows:
    yield (
        "The host's ms for a round of DQN",
        "84 × 84 frames",
        "4 × 4",
        "84 × 84, one round in a call",
    )
    for name, times in load("overlap")["host_milliseconds"].items():
        yield name, *(f"{times[case]:.2f}" for case in ("atari", "small", "single"))


def overlap() -> Rows:
    yield "The learner's time over the simulator's", "½", "1", "2"
    for name, shares in load("overlap")["shares"].items():
        yield name, *(f"{share:.0%}" for share in shares.values())


def lag() -> Rows:
    yield "Preset", "Steps", "`lag`", "Seeds", "Final evaluation", "Mean of the training curve"
    for row in load("lag")["rows"]:
        columns = ([run[key] for run in row["runs"]] for key in ("final", "curve"))
        cells = (
            f"{statistics.mean(each):.0f} ± {statistics.stdev(each) / len(each) ** 0.5:.0f}"
            for each in columns
        )
        yield f"`{row['preset']}`", f"{row['steps']:,}", row["lag"], len(row["runs"]), *cells


TABLES: dict[str, Callable[[], Rows]] = {
    "gpu": gpu,
    "launches": launches,
    "host time": host_time,
    "overlap": overlap,
    "lag": lag,
}
