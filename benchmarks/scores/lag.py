"""Whether PPO and PQN learn as well from rollouts that are one round old, as on a GPU.

    python benchmarks/lag.py [WORK...] --json result.json

A short work has a quarter to a third of its preset's steps, so that slower learning shows. With
`--json`, works that were not run stay in the file.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from common import read, write

import purerl

# The preset, its steps and the number of seeds.
WORKS = {
    "ppo-short": ("ppo-lunarlander", 400_000, 8),
    "pqn-short": ("pqn-lunarlander", 400_000, 8),
    "pqn": ("pqn-lunarlander", 1_200_000, 5),
}
_SETTINGS = {"loop": "pipelined", "eval.every": 0, "stop.eval_return": None, "doctor": False}


def run_once(preset: str, steps: int, lag: int, seed: int) -> dict[str, float]:
    """The final evaluation, and the mean over the run of the training curve."""
    with tempfile.TemporaryDirectory() as out:
        keys = _SETTINGS | {"steps": steps, "log_every": steps // 20, "lag": lag, "seed": seed}
        run = purerl.train(preset, out=out, progress=False, **keys)
        curve = statistics.mean(map(float, run.history["return_mean"]))
        return {"final": round(run.summary["return_mean"], 1), "curve": round(curve, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("works", nargs="*", help=f"by default all: {', '.join(WORKS)}")
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKS):
        parser.error(f"there is no work {', '.join(sorted(unknown))}")
    rows = {(r["preset"], r["steps"], r["lag"]): r for r in read(options.json).get("rows", [])}
    for preset, steps, seeds in (WORKS[name] for name in options.works or WORKS):
        for lag in (0, 1):
            runs = [run_once(preset, steps, lag, seed) for seed in range(seeds)]
            rows[preset, steps, lag] = {"preset": preset, "steps": steps, "lag": lag, "runs": runs}
            print(rows[preset, steps, lag], flush=True)
            if options.json:
                write(options.json, "lag.py", {"rows": list(rows.values())})


if __name__ == "__main__":
    main()
