"""Measure the score and the wall-clock time of a whole `purerl train` command, over several seeds.

    python -m benchmarks.scores.learning dqn-cartpole-per --seeds 0-9 --json result.json

Seeds run one after another, each with an empty compilation cache, so every time includes imports,
compilation and the final evaluation.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.common import seed_range, write

SCORES = ("return_mean", "return_std", "episodes", "steps", "checkpoint_steps")
TIMES = ("compile_seconds", "steps_per_second")


def run_once(arguments: list[str], seed: int, untimed: bool) -> dict[str, Any]:
    """Run `purerl train` for one seed, and return its scores and, unless `untimed`, its times."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        command = [sys.executable, "-m", "purerl", "train", *arguments, f"seed={seed}"]
        cache = {} if untimed else {"JAX_COMPILATION_CACHE_DIR": str(Path(scratch, "cache"))}
        start = time.perf_counter()
        subprocess.run(
            [*command, "--out", folder], env=os.environ | cache, check=True, stdout=subprocess.PIPE
        )
        seconds = time.perf_counter() - start
        summary = json.loads((folder / "summary.json").read_text())
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        scored = [row for row in rows if "eval_return_mean" in row]
    result = {"seed": seed} | {name: round(summary[name], 1) for name in SCORES}
    if not untimed:
        result |= {"command_seconds": round(seconds, 1)} | {name: summary[name] for name in TIMES}
        # A run's own clock starts after the imports, so the rest of the command counts as before.
        before = seconds - summary["seconds"]
        result["evaluated_after_seconds"] = [round(before + row["seconds"], 1) for row in scored]
    curve = [round(row["eval_return_mean"], 1) for row in scored]
    return result | {"device": summary["device"], "evaluations": curve}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("arguments", nargs="+", help="a config and its overrides")
    parser.add_argument("--seeds", default="0-4", help="FIRST-LAST; tune on 100 and above")
    parser.add_argument("--untimed", action="store_true", help="scores only, for a busy machine")
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()

    runs = []
    for seed in seed_range(options.seeds):
        runs.append(run := run_once(options.arguments, seed, options.untimed))
        took = "" if options.untimed else f" in {run['command_seconds']} s"
        line = "seed {seed}: {return_mean} ± {return_std}{took}; on the way {evaluations}"
        print(line.format(took=took, **run), flush=True)
    scores = [run["return_mean"] for run in runs]
    print(f"{' '.join(options.arguments)}: mean {statistics.mean(scores):.1f}, least {min(scores)}")
    if options.json:
        command = f"learning.py {' '.join(options.arguments)} --seeds {options.seeds}"
        write(options.json, command + " --untimed" * options.untimed, {"runs": runs})


if __name__ == "__main__":
    main()
