"""Whether PPO and PQN learn as well from rollouts that are one round old, as on a GPU.

    python benchmarks/lag.py --json result.json

The runs are a quarter to a third of their presets' length, so that slower learning would show.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from common import read, write

import purerl

PRESETS, STEPS, SEEDS = ("ppo-lunarlander", "pqn-lunarlander"), 400_000, 8
_SETTINGS = {"loop": "pipelined", "eval.every": 0, "stop.eval_return": None, "doctor": False}


def run_once(preset: str, lag: int, seed: int) -> dict[str, float]:
    """The final evaluation, and the mean over the run of the training curve."""
    with tempfile.TemporaryDirectory() as out:
        keys = _SETTINGS | {"steps": STEPS, "log_every": STEPS // 20, "lag": lag, "seed": seed}
        run = purerl.train(preset, out=out, progress=False, **keys)
        curve = statistics.mean(map(float, run.history["return_mean"]))
        return {"final": round(run.summary["return_mean"], 1), "curve": round(curve, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--lags", nargs="+", type=int, default=[0, 1], help="other rows stay")
    options = parser.parse_args()
    results = [row for row in read(options.json).get("rows", []) if row["lag"] not in options.lags]
    for preset in PRESETS:
        for lag in options.lags:
            runs = [run_once(preset, lag, seed) for seed in range(SEEDS)]
            results.append({"preset": preset, "lag": lag, "runs": runs})
            print(results[-1], flush=True)
    if options.json:
        results.sort(key=lambda row: (row["preset"], row["lag"]))
        write(options.json, "lag.py", {"steps": STEPS, "rows": results})


if __name__ == "__main__":
    main()
