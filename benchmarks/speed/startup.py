"""Measure a whole `purerl train` command: its time, the share spent compiling, and its memory.

    python -m benchmarks.speed.startup ppo-cartpole --json result.json

The first run has an empty compilation cache. Results for repeated runs are medians. Loading a
program from the cache counts as compiling.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import write

REPEATS = 15
# The `purerl` command, wrapped to print its compilation time and its peak memory.
_CLOCKED = """
import resource

import purerl
from purerl.cli import main

def train(*arguments, **keys):
    from purerl.run import progress, train

    with progress.CompileClock() as clock:
        train(*arguments, **keys)
    print(clock.seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)

purerl.train = train
main()
"""


def timed(arguments: list[str], **variables: str) -> tuple[float, list[str]]:
    """Run a `purerl` command, and return its seconds and the last two words that it printed."""
    start, command = time.perf_counter(), [sys.executable, "-c", _CLOCKED, *arguments]
    done = subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
    return time.perf_counter() - start, done.stdout.decode().split()[-2:]


def measure(preset: str) -> dict[str, Any]:
    """Time `purerl train PRESET` once with an empty compilation cache, and then `REPEATS` times."""
    runs = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(REPEATS + 1):
            arguments = ["train", preset, f"seed={seed}", "--out", f"{scratch}/{seed}"]
            cache = f"{scratch}/cache"
            seconds, (compiling, megabytes) = timed(arguments, JAX_COMPILATION_CACHE_DIR=cache)
            runs.append((seconds, float(compiling) / seconds, float(megabytes)))
    times, shares, peaks = zip(*runs, strict=True)
    return {
        "first": round(times[0], 2),
        "repeated": round(statistics.median(times[1:]), 2),
        "share": round(statistics.median(shares[1:]), 3),
        "peak_megabytes": round(max(peaks)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()
    results = {
        "help": round(statistics.median(timed(["--help"])[0] for _ in range(REPEATS)), 2),
        "runs": {preset: measure(preset) for preset in options.presets},
    }
    print(results)
    if options.json:
        write(options.json, f"startup.py {' '.join(options.presets)}", results)


if __name__ == "__main__":
    main()
