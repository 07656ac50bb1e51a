"""What a batched sweep gains, and how often `purerl compare`'s intervals hold the truth.

python benchmarks/experiments.py batch
python benchmarks/experiments.py intervals
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
from common import write

from purerl.experiments import estimates

RESULTS = Path(__file__).parent / "results"
SEEDS, SIMULATIONS = 16, 2_000
CONFIG = "ppo-cartpole", "env=purerl/CartPole-v1"
SHAPES = {
    "normal": lambda random, size: random.normal(size=size),
    "skewed": lambda random, size: random.lognormal(size=size),
    "one run in five fails": lambda random, size: (
        random.normal(size=size) - 10 * (random.random(size) < 0.2)
    ),
}


def timed(commands: list[list[str]]) -> dict[str, Any]:
    """One after another, from an empty compilation cache that they share."""
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        start = time.perf_counter()
        for command in commands:
            line = [sys.executable, "-m", "purerl", *command]
            subprocess.run(line, cwd=folder, env=variables, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        summaries = [json.loads(path.read_text()) for path in Path(folder).rglob("summary.json")]
    return {"seconds": round(seconds, 1), "scores": sorted(s["return_mean"] for s in summaries)}


def batch() -> dict[str, Any]:
    return {
        "config": " ".join(CONFIG),
        "sweep": timed([["sweep", *CONFIG, f"seed=0..{SEEDS - 1}"]]),
        "commands": timed([["train", *CONFIG, f"seed={seed}"] for seed in range(SEEDS)]),
    }


def intervals() -> dict[str, Any]:
    random, rows = np.random.default_rng(0), []
    for name, draw in SHAPES.items():
        truth = scipy.stats.trim_mean(draw(random, 4_000_000), 0.25)
        for seeds in (5, 8, 10, 20):
            scores, others = draw(random, (2, SIMULATIONS, seeds))
            iqm = estimates.interquartile_mean([scores])
            chance = estimates.probability_of_improvement([scores], [others])
            covered = (iqm.low <= truth) & (truth <= iqm.high)
            alarms = (chance.low > 0.5) | (chance.high < 0.5)
            rows.append(
                {"scores": name, "seeds": seeds, "covered": covered.mean(), "alarms": alarms.mean()}
            )
    return {"simulations": SIMULATIONS, "rows": rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["batch", "intervals"])
    what = parser.parse_args().what
    command = f"python benchmarks/experiments.py {what}"
    write(RESULTS / f"{what}.json", command, {"batch": batch, "intervals": intervals}[what]())
