"""Time one batched `purerl sweep` of 16 seeds against 16 `purerl train` commands.

python -m benchmarks.speed.batch
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import RESULTS, write

SEEDS = 16
CONFIG = "ppo-cartpole", "env=purerl/CartPole-v1"


def timed(commands: list[list[str]]) -> dict[str, Any]:
    """Run `purerl` commands in sequence, and return their total time and their scores.

    They share a compilation cache that starts empty.
    """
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


if __name__ == "__main__":
    write(RESULTS / "speed/batch.json", "batch.py", batch())
