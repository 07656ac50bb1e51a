"""Compare PPO's and PQN's scores with and without a lag of one round, which is a GPU's default.

    python -m benchmarks.scores.lag [WORKLOAD...] --json result.json

A short workload has a quarter to a third of its preset's steps, so that slower learning shows. With
`--json`, workloads that were not run stay in the file.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import purerl
from benchmarks.common import read, write

# The preset, its steps and the number of seeds.
WORKLOADS = {
    "ppo-short": ("ppo-lunarlander", 400_000, 8),
    "pqn-short": ("pqn-lunarlander", 400_000, 8),
    "pqn": ("pqn-lunarlander", 1_200_000, 5),
}
_SETTINGS = {"loop": "pipelined", "eval.every": 0, "stop.eval_return": None, "doctor": False}


def run_once(preset: str, steps: int, lag: int, seed: int) -> dict[str, float]:
    """Train one seed, and return its final evaluation and the mean of its training curve."""
    with tempfile.TemporaryDirectory() as out:
        keys = _SETTINGS | {"steps": steps, "log_every": steps // 20, "lag": lag, "seed": seed}
        run = purerl.train(preset, out=out, progress=False, **keys)
        curve = statistics.mean(map(float, run.history["return_mean"]))
        return {"final": round(run.summary["return_mean"], 1), "curve": round(curve, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("works", nargs="*", help=f"by default all: {', '.join(WORKLOADS)}")
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()
    if unknown := set(options.works) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")
    rows = {(r["preset"], r["steps"], r["lag"]): r for r in read(options.json).get("rows", [])}
    for preset, steps, seeds in (WORKLOADS[name] for name in options.works or WORKLOADS):
        for lag in (0, 1):
            runs = [run_once(preset, steps, lag, seed) for seed in range(seeds)]
            rows[preset, steps, lag] = {"preset": preset, "steps": steps, "lag": lag, "runs": runs}
            print(rows[preset, steps, lag], flush=True)
            if options.json:
                write(options.json, "lag.py", {"rows": list(rows.values())})


if __name__ == "__main__":
    main()
