"""Seconds until `purerl --help` has printed, and until a run has logged its first steps.

    python benchmarks/startup.py ppo-cartpole dqn-cartpole --json result.json

A run's first start has an empty compilation cache. The figure for a repeated one is a median.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import write

COMMAND = [sys.executable, "-m", "purerl"]
REPEATS = 3


def until_help() -> float:
    start = time.perf_counter()
    subprocess.run([*COMMAND, "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def until_first_row(preset: str, folder: Path, cache: Path) -> float:
    start, log = time.perf_counter(), folder / "metrics.jsonl"
    variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    command = [*COMMAND, "train", preset, "--out", str(folder)]
    with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as process:
        while not (log.exists() and log.stat().st_size):
            if process.poll() is not None:
                raise SystemExit(f"{preset} ended with status {process.returncode} and no log.")
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()
    results = {"help": round(statistics.median(until_help() for _ in range(REPEATS)), 2)}
    runs = {}
    for preset in options.presets:
        with tempfile.TemporaryDirectory() as scratch:
            first, *later = (
                until_first_row(preset, Path(scratch, str(number)), Path(scratch, "cache"))
                for number in range(REPEATS + 1)
            )
        runs[preset] = {"first": round(first, 1), "repeated": round(statistics.median(later), 1)}
    print(results, runs)
    if options.json:
        write(options.json, f"startup.py {' '.join(options.presets)}", results | {"runs": runs})


if __name__ == "__main__":
    main()
