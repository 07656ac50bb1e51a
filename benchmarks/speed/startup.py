"""Seconds from the shell to a command's exit, the share of them spent compiling, and its memory.

    python benchmarks/startup.py ppo-cartpole --earlier CHECKOUT --json result.json

A first run has an empty compilation cache. The figures of a repeated one are medians, and an
earlier release takes turns with this one. Loading a compiled program counts as compiling.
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

from common import write

from purerl.config import read_preset

REPEATS = 15
# The command, with a clock that also sees what is compiled before a run's own starts.
_CLOCKED = """
import resource

import purerl
from purerl.cli import main

def train(*arguments, **keys):
    from purerl.run import process, train

    with process.CompileClock() as clock:
        train(*arguments, **keys)
    print(clock.seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)

purerl.train = train
main()
"""


def timed(arguments: list[str], **variables: str) -> tuple[float, list[str]]:
    """The seconds of a command, and its last two words."""
    start, command = time.perf_counter(), [sys.executable, "-P", "-c", _CLOCKED, *arguments]
    done = subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
    return time.perf_counter() - start, done.stdout.decode().split()[-2:]


def compare(preset: str, sources: dict[str, Path]) -> dict[str, Any]:
    turns: dict[str, list[tuple[float, float, float]]] = {side: [] for side in sources}
    with tempfile.TemporaryDirectory() as scratch:
        (config := Path(scratch, "config.yaml")).write_text(read_preset(preset))  # for both sides
        for seed in range(REPEATS + 1):
            for side, source in sources.items():
                arguments = [
                    "train",
                    str(config),
                    f"seed={seed}",
                    "--out",
                    f"{scratch}/{side}-{seed}",
                ]
                places = {
                    "PYTHONPATH": str(source),
                    "JAX_COMPILATION_CACHE_DIR": f"{scratch}/{side}",
                }
                seconds, (compiling, megabytes) = timed(arguments, **places)
                turns[side].append((seconds, float(compiling) / seconds, float(megabytes)))
    return {
        side: {
            "first": round(first[0], 2),
            "repeated": round(statistics.median(seconds for seconds, _, _ in later), 2),
            "share": round(statistics.median(share for _, share, _ in later), 3),
            "peak_megabytes": round(max(megabytes for _, _, megabytes in (first, *later))),
        }
        for side, (first, *later) in turns.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("presets", nargs="+")
    parser.add_argument("--earlier", type=Path, help="a checkout of another release")
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()
    sources = {"now": Path(__file__).resolve().parents[1]}
    sources |= {"earlier": options.earlier.resolve()} if options.earlier else {}
    results = {
        "help": round(statistics.median(timed(["--help"])[0] for _ in range(REPEATS)), 2),
        "runs": {preset: compare(preset, sources) for preset in options.presets},
    }
    print(results)
    if options.json:
        earlier = " --earlier CHECKOUT" * bool(options.earlier)
        write(options.json, f"startup.py {' '.join(options.presets)}{earlier}", results)


if __name__ == "__main__":
    main()
