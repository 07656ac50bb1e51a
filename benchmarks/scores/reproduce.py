"""Train with a source's own settings, and compare the score with the published one.

    python -m benchmarks.scores.reproduce [ROW...] --seeds 0-2 --runs runs/reproduce

Each seed's score and curve are added to `benchmarks/results/scores/reproduce/ROW.json`. A run that
is found under `--runs` is resumed, so a long row can be interrupted.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import purerl
from benchmarks.common import RESULTS, add_result, seed_range
from benchmarks.scores.published import ROWS, Row

EPISODES, POINTS = 100, 50


def train(row: Row, seed: int, folder: Path) -> purerl.Run:
    """Train one seed of a row in `folder`, or resume the run that is already there."""
    objects = {"agent": row.agent.without_task_defaults(), "env": row.env, **row.config}
    if folder.exists():
        return purerl.resume(folder, progress=False, **objects)
    keys = {"steps": row.steps, "num_envs": row.num_envs, "seed": seed, "doctor": False}
    scoring = {"every": 0, "checkpoint": "latest", "final_episodes": EPISODES, "num_envs": 20}
    return purerl.train(objects | keys, eval=scoring, out=folder, progress=False)


def scores(run: purerl.Run, row: Row) -> dict[str, Any]:
    """Return a run's final training and evaluation returns, and its learning curve."""
    returns, steps = (np.asarray(run.history.episodes[name]) for name in ("return", "steps"))
    part = np.minimum(POINTS * steps // row.steps, POINTS - 1)
    curve = [
        [int((i + 1) * row.steps / POINTS), round(float(returns[part == i].mean()), 2)]
        for i in np.unique(part)
    ]
    return {
        "training": round(float(returns[-EPISODES:].mean()), 2),
        "evaluation": round(run.summary["return_mean"], 2),
        "curve": curve,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--seeds", type=seed_range, default="0-2", help="FIRST-LAST")
    parser.add_argument("--runs", type=Path, default="runs/reproduce", help="for the run folders")
    parser.add_argument("--results", type=Path, default=RESULTS / "scores/reproduce")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    for name in options.rows or ROWS:
        row, path = ROWS[name], options.results / f"{name}.json"
        for seed in options.seeds:
            found = scores(train(row, seed, options.runs / f"{name}-{seed}"), row)
            add_result(path, f"reproduce.py {name}", "seeds", str(seed), found)
            score = found[row.measure]
            print(f"{row.title}, seed {seed}: {score}; published {row.score}", flush=True)


if __name__ == "__main__":
    main()
