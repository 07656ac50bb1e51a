"""Record a run of `dqn-breakout-dopamine` as Dopamine records its own: by iteration.

    purerl train dqn-breakout-dopamine --out runs/dopamine
    python -m benchmarks.scores.dopamine runs/dopamine

An iteration's score is the mean of the training games that end within its 250,000 steps.
"""

import sys
from pathlib import Path

import pandas as pd

from benchmarks.common import RESULTS, read, write

ITERATION = 250_000
# The first ten iterations of the five seeds of "DQN" in baselines/atari/data/breakout.json, in
# github.com/google/dopamine (Castro et al., 2018).
PUBLISHED = (
    (1.57, 2.96, 4.51, 5.88, 10.56, 13.37, 15.92, 18.98, 22.84, 28.51),
    (1.65, 3.06, 3.98, 7.51, 10.09, 13.6, 15.35, 16.52, 18.75, 21.04),
    (1.65, 2.83, 3.5, 6.85, 8.26, 10.84, 12.88, 14.12, 16.43, 19.26),
    (1.64, 3.27, 3.33, 6.0, 6.68, 8.91, 11.41, 15.59, 16.96, 19.27),
    (1.7, 3.18, 4.38, 7.19, 11.13, 13.68, 15.25, 16.43, 18.2, 19.33),
)


def main(*folders: str) -> None:
    runs = []
    for folder in map(Path, folders):
        summary, games = read(folder / "summary.json"), pd.read_csv(folder / "episodes.csv")
        means = games.groupby((games["steps"] - 1) // ITERATION)["return"].mean()
        scores = means[: summary["steps"] // ITERATION].round(2).tolist()
        runs.append({"device": summary["device"], "steps": summary["steps"], "scores": scores})
    write(RESULTS / "scores/dopamine.json", "dopamine.py", {"runs": runs})


if __name__ == "__main__":
    main(*sys.argv[1:])
