"""Score `purerl train auto` beside RL Zoo's best agent for each task, and beside the defaults.

    python -m benchmarks.scores.auto [TASK...] --seeds 0-1

Each run is a whole command with an empty compilation cache, on one core, and as many go at once as
there are cores. Its result is added to `benchmarks/results/scores/auto/TASK.json` as it ends. A run
that is there already is skipped, so the same command goes on where it was stopped. The minutes are
for a core with a peak of about 240 GFLOPS, and `--scale` multiplies them for a slower one.
"""

import argparse
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common import RESULTS, ROOT, add_result, read, seed_range
from benchmarks.scores.defaults import random_play
from purerl.system.hardware import usable_cores


class Task(NamedTuple):
    """An environment and its minutes, with RL Zoo's `best` score or the `defaults` to beat.

    Attributes:
        tuned: Whether any run on it informed `auto`'s rules.
    """

    env: str
    minutes: float
    best: float | None = None
    tuned: bool = False
    defaults: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.env.rpartition(":")[2].replace("/", "-")


ZOO = [
    Task("Acrobot-v1", 1, -69, tuned=True),
    Task("MountainCar-v0", 1, -101, tuned=True),
    Task("MountainCarContinuous-v0", 1, 96.7, tuned=True),
    Task("benchmarks.scores.auto_tasks:CartPoleNoVel-v1", 2, 500, tuned=True),
    Task("LunarLander-v2", 2, 242, tuned=True),
    Task("LunarLanderContinuous-v2", 2, 278, tuned=True),
    Task("MiniGrid-DoorKey-5x5-v0", 2, 0.964, tuned=True),
    Task("MiniGrid-Unlock-v0", 2, 0.963),
    Task("MiniGrid-KeyCorridorS3R1-v0", 2, 0.949),
    Task("BipedalWalker-v3", 5, 330),
    Task("Swimmer-v3", 5, 366, tuned=True),
    Task("Hopper-v3", 5, 3754, tuned=True),
    Task("Walker2d-v3", 5, 4933),
    Task("HalfCheetah-v3", 5, 12090, tuned=True),
    Task("Ant-v3", 5, 5813),
    Task("Humanoid-v3", 5, 7239, tuned=True),
    Task("FetchPush-v4", 5, -8.8),
]
_DISCRETE, _CONTINUOUS = ("ppo", "dqn"), ("ppo", "sac")
APART = [
    Task("Taxi-v3", 1, defaults=_DISCRETE),
    Task("MiniGrid-LavaCrossingS9N1-v0", 1, defaults=_DISCRETE),
    Task("gymnax/Asterix-MinAtar", 1, tuned=True, defaults=_DISCRETE),
    Task("gymnax/SpaceInvaders-MinAtar", 1, defaults=_DISCRETE),
    Task("Reacher-v4", 1, defaults=_CONTINUOUS),
    Task("WalkerWalk-v1", 2, defaults=_CONTINUOUS),
    Task("pybullet_envs_gymnasium:HopperBulletEnv-v0", 2, tuned=True, defaults=_CONTINUOUS),
    Task("pybullet_envs_gymnasium:ReacherBulletEnv-v0", 1, defaults=_CONTINUOUS),
]


def train(task: Task, algorithm: str, seed: int, core: int) -> dict[str, Any]:
    """Run one command on one core, and return its score, its time, its reasons and its curve."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        keys = f"env={task.env}", f"minutes={task.minutes}", f"seed={seed}"
        line = ["taskset", "-c", str(core), sys.executable, "-m", "purerl", "train", algorithm]
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(Path(scratch, "cache"))}
        start = time.monotonic()
        ended = subprocess.run(
            [*line, *keys, "--out", folder], cwd=ROOT, env=variables, capture_output=True, text=True
        )
        seconds = time.monotonic() - start
        if ended.returncode:
            raise RuntimeError(f"{algorithm} on {task.env} failed:\n{ended.stderr}")
        summary = read(folder / "summary.json")
        rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        before = seconds - summary["seconds"]  # of starting and measuring
        return {
            "score": round(summary["return_mean"], 3),
            "episodes": summary["episodes"],
            "minutes": task.minutes,
            "seconds": round(seconds, 1),
            "steps": summary["steps"],
            "reasons": (folder / "reasons.txt").read_text(encoding="utf-8").splitlines(),
            "curve": [
                [round(before + row["seconds"]), round(row["eval_return_mean"], 3)]
                for row in rows
                if "eval_return_mean" in row
            ],
        }


def results_of(task: Task) -> dict[str, Any]:
    """Return a task's stored results: `random`, and each algorithm's runs by seed."""
    return read(RESULTS / f"scores/auto/{task.name}.json")


def main() -> None:
    tasks = {task.name: task for task in ZOO + APART}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(tasks)}")
    parser.add_argument("--seeds", type=seed_range, default="0-1", help="FIRST-LAST")
    parser.add_argument("--results", type=Path, default=RESULTS / "scores/auto")
    parser.add_argument("--scale", type=float, default=1, help="a factor on every task's minutes")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(tasks):
        parser.error(f"there is no task {min(unknown)}")
    chosen = [tasks[name] for name in options.tasks or tasks]
    chosen = [task._replace(minutes=task.minutes * options.scale) for task in chosen]
    cores, writing = queue.SimpleQueue[int](), threading.Lock()

    def has(task: Task, section: str, seed: int) -> bool:
        return str(seed) in read(options.results / f"{task.name}.json").get(section, {})

    def add(task: Task, section: str, seed: int, result: Any) -> None:
        with writing:
            add_result(options.results / f"{task.name}.json", "auto.py", section, str(seed), result)

    def run(task: Task, algorithm: str, seed: int) -> None:
        core = cores.get()
        try:
            add(task, algorithm, seed, result := train(task, algorithm, seed, core))
        finally:
            cores.put(core)
        print(f"{algorithm} on {task.name}, seed {seed}: {result['score']}", flush=True)

    for task in (task for task in chosen if not has(task, "random", 0)):
        add(task, "random", 0, round(random_play(task.env), 3))
    for core in usable_cores():
        cores.put(core)
    runs = [
        (task, algorithm, seed)
        for seed in options.seeds
        for task in chosen
        for algorithm in ("auto", *task.defaults)
        if not has(task, algorithm, seed)
    ]
    with ThreadPoolExecutor(cores.qsize()) as pool:
        for each in [pool.submit(run, *each) for each in runs]:
            each.result()


if __name__ == "__main__":
    main()
