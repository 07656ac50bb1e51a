"""Run the GPU benchmarks, the most important first, within a time budget.

    python benchmarks/gpu.py [ROW...] [--minutes 30] [--out DIR] [--rehearse]

Each benchmark (a row) runs in its own process under a time limit, and writes `DIR/ROW.json` as it
goes. A second call continues where the first stopped. To measure a row again, delete its file and
its folder in `DIR/runs`. `DIR/results.tar.gz` collects the JSON, the policies and the profiles.
"""

import argparse
import itertools
import json
import os
import signal
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# This file is run by its path, so it cannot import the `benchmarks` package. Its rows can.
ROOT = Path(__file__).absolute().parent.parent
ROWS_MODULE = "benchmarks.speed.gpu_rows"
# Each row's time limit in minutes, so that a row that hangs leaves time for the rest.
ROWS = {
    "agreement": 4,
    "dqn-throughput": 6,
    "ppo-throughput": 6,
    "priorities": 2,
    "in-jax": 4,
    "pong": 5,
    "breakout": 10,
    "atari-5": 25,
    "nature": 25,
}
SECONDS_TO_SAVE = 30  # between the request to stop and the kill; a replay buffer can be 7 GB
_FIND_GPU = """
import sys, purerl.config.devices
try:
    purerl.config.devices.choose_device("gpu")
except purerl.InputError as error:
    sys.exit(f"{error}\\nTo try every row on a CPU, add --rehearse.")
"""
_started: list[subprocess.Popen[bytes]] = []
_ASKED_TO_STOP = -signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGTERM


def read(path: Path) -> dict[str, Any]:
    """Return the contents of a JSON file, or an empty dict if there is no such file."""
    return json.loads(path.read_text()) if path.exists() else {}


def run_row(name: str, out: Path, seconds: float, rehearse: bool) -> dict[str, Any]:
    """Run one row in a subprocess for at most `seconds`, and return the row's results."""
    command = [sys.executable, "-m", ROWS_MODULE, name, out, *["--rehearse"] * rehearse]
    variables = {"JAX_COMPILATION_CACHE_DIR": str(out / "cache")}
    if rehearse:  # without the learner thread, a CPU follows the GPU's code path
        variables |= {"JAX_PLATFORMS": "cpu", "PURERL_DISABLE": "learner_thread"}
    log, path = out / f"{name}.log", out / f"{name}.json"
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=os.environ | variables, stdout=output, stderr=subprocess.STDOUT
        )
    _started.append(process)
    try:
        late = process.wait(seconds) in _ASKED_TO_STOP
    except subprocess.TimeoutExpired:
        late = True
        stop(process)
    result = read(path) or {"rehearsal": rehearse}
    if result.get("status") != "done":
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        failure = f"It ended with status {process.returncode}: {last_line}"
        result["status"] = "unfinished" if late else "failed"
        result["note"] = "It was stopped. A second call goes on." if late else failure
        path.write_text(json.dumps(result, indent=1) + "\n")
    return result


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ask a process to terminate, and kill it if it is still alive after `SECONDS_TO_SAVE`."""
    process.terminate()  # a run saves a checkpoint first
    try:
        process.wait(SECONDS_TO_SAVE)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def archive(out: Path) -> None:
    """Pack the results, logs, policies and profiles in `out` into `results.tar.gz`."""
    with tarfile.open(out / "results.tar.gz", "w:gz") as tar:
        for pattern in ("*.json", "*.log", "*.npz", "profiles"):
            for path in sorted(out.glob(pattern)):
                tar.add(path, path.name)


def measure(
    rows: Iterable[str], out: Path, minutes: float, rehearse: bool, at_once: int = 1
) -> list[str]:
    """Run those of `rows` that are not done yet, and return the names of the rows that failed."""
    deadline = time.monotonic() + 60 * minutes
    before = {name: read(out / f"{name}.json").get("status") for name in rows}

    def failed(name: str) -> bool:
        start = time.monotonic()
        left = deadline - start - SECONDS_TO_SAVE
        if before[name] == "done" or left <= 0:
            print(f"{name}: {'done before' if before[name] == 'done' else 'no time left'}")
            return False
        result = run_row(name, out, min(left, 60 * ROWS[name]), rehearse)
        took = f"{name}: {result['status']} after {time.monotonic() - start:.0f} s."
        print(took, result.get("note", ""), flush=True)
        return result["status"] == "failed"

    # What failed before may well fail again, so it comes last.
    names = sorted(before, key=lambda name: before[name] == "failed")
    threads = ThreadPoolExecutor(at_once)
    try:
        return list(itertools.compress(names, threads.map(failed, names)))
    finally:  # after Ctrl-C or SIGTERM too, no row outlives the command
        threads.shutdown(wait=False, cancel_futures=True)
        for process in _started:
            stop(process)
        threads.shutdown()
        archive(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", help=f"by default all: {', '.join(ROWS)}")
    parser.add_argument("--minutes", type=float, default=30, help="for the whole call")
    parser.add_argument("--out", type=Path, help="by default runs/gpu")
    parser.add_argument("--rehearse", action="store_true", help="a tiny dry run, on a CPU")
    options = parser.parse_args()
    if not options.minutes >= 1:
        parser.error("--minutes should be at least 1")
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row {min(unknown)}. The rows are: {', '.join(ROWS)}")
    usual = ROOT / ("runs/gpu-rehearsal" if options.rehearse else "runs/gpu")
    out = (options.out or usual).absolute()
    kinds = {read(out / f"{name}.json").get("rehearsal", options.rehearse) for name in ROWS}
    if kinds != {options.rehearse}:
        parser.error(f"{out} has {'real' if options.rehearse else 'rehearsed'} results")
    start = time.monotonic()
    if not options.rehearse and subprocess.call([sys.executable, "-c", _FIND_GPU], cwd=ROOT):
        sys.exit(2)
    out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    at_once = (os.cpu_count() or 1) if options.rehearse else 1  # a dry run is not timed
    minutes = options.minutes - (time.monotonic() - start) / 60
    failed = measure(options.rows or ROWS, out, minutes, options.rehearse, at_once)
    print(f"The results are in {out}")
    sys.exit(f"These failed, and have their logs there: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
