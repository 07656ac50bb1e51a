"""Kill runs at random moments, resume them, and compare each with an uninterrupted run.

    python -m benchmarks.reliability.survival --kills 20 --json result.json

The kills rotate through the agents. Every second kill waits until a checkpoint is being written.
"""

import argparse
import itertools
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import purerl
from benchmarks.common import write

AGENTS = {
    "dqn": ["steps=20000", "agent.prioritized=true", "agent.widths=[64,64]"],
    "ppo": ["steps=100000"],
    "a2c": ["steps=100000"],
    "a3c": ["steps=100000"],
}
PURERL = [sys.executable, "-m", "purerl"]


def start(algorithm: str, env: str, folder: Path) -> subprocess.Popen[bytes]:
    """Start `purerl train`, and return its process once the run folder exists."""
    settings = [f"env={env}", "checkpoint.seconds=0.3", *AGENTS[algorithm], "--out", folder]
    process = subprocess.Popen([*PURERL, "train", algorithm, *settings], stdout=subprocess.DEVNULL)
    while process.poll() is None and not (folder / "config.yaml").exists():
        time.sleep(0.005)
    return process


def fingerprint(folder: Path) -> dict[str, list[bytes]]:
    """Return a run's final state, logged steps and episodes as bytes, for exact comparison."""
    run = purerl.load(folder, checkpoint="latest")
    episodes = [run.history.episodes[name] for name in ("episode", "steps", "return")]
    parts = {"state": run.state, "rows": run.history["steps"], "episodes": episodes}
    return {k: [np.asarray(x).tobytes() for x in jax.tree.leaves(v)] for k, v in parts.items()}


def kill_once(
    algorithm: str, env: str, folder: Path, delay: float, in_save: bool
) -> dict[str, Any]:
    """Start a run, kill it after `delay` seconds, and return what it left in its folder.

    With `in_save`, the kill also waits until a checkpoint is being written.
    """
    process, draft = start(algorithm, env, folder), folder / "checkpoints" / "draft.tmp"
    time.sleep(delay)
    while in_save and process.poll() is None and not draft.exists():
        time.sleep(0.001)
    time.sleep(random.uniform(0, 0.1) * in_save)
    process.kill()
    return {
        "algorithm": algorithm,
        "killed": process.wait() == -9 and not (folder / "summary.json").exists(),
        "during_a_save": draft.exists(),
        "checkpoints": sorted(path.name for path in folder.glob("checkpoints/0*")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--env", default="purerl/CartPole-v1")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    random.seed(0)
    trials: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as scratch:
        folders = (Path(scratch, str(number)) for number in itertools.count())
        unbroken, seconds = {}, {}
        for algorithm in AGENTS:
            start(algorithm, options.env, folder := next(folders)).wait()
            unbroken[algorithm], summary = fingerprint(folder), purerl.load(folder).summary
            seconds[algorithm] = summary["seconds"] - summary["compile_seconds"] / 2
        while (count := len(trials)) < options.kills:
            algorithm, folder = list(AGENTS)[count % len(AGENTS)], next(folders)
            delay = random.uniform(0, seconds[algorithm])
            in_save = (count + count // len(AGENTS)) % 2 == 1
            trial = kill_once(algorithm, options.env, folder, delay, in_save)
            if not trial.pop("killed"):  # it had finished already
                continue
            resumed = subprocess.run([*PURERL, "resume", folder], stdout=subprocess.DEVNULL)
            trial["finished"] = resumed.returncode == 0
            found = fingerprint(folder)
            trial |= {f"same_{k}": found[k] == v for k, v in unbroken[algorithm].items()}
            print(trial, flush=True)
            trials.append(trial)
    if options.json:
        command = f"survival.py --kills {options.kills} --env {options.env}"
        write(options.json, command, {"trials": trials})


if __name__ == "__main__":
    main()
