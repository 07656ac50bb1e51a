"""Score learning from data: cloning, going on in a simulator, and the cost of a large dataset.

    python -m benchmarks.scores.offline PART... --seeds 0-2

`demonstrations` needs `--imitation`, a clone of HumanCompatibleAI/imitation. Runs are kept in
`--folder`. Each result is added to `benchmarks/results/scores/offline.json` as it ends, and one
that is there already is skipped.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import purerl
from benchmarks.common import RESULTS, add_result, read, seed_range
from benchmarks.scores.defaults import random_play

DEMONSTRATIONS = {"CartPole-v1": "cartpole_0", "Pendulum-v1": "pendulum_0"}
ONLINE = {"CartPole-v1": ("ppo",), "Pendulum-v1": ("ppo", "sac")}
SIZES = 1_000_000, 10_000_000

# Each result's name, with the function that measures it.
Cases = Iterator[tuple[str, Callable[[], Any]]]


def trained(algorithm: str, out: Path, **keys: Any) -> purerl.Run:
    """Return the run in `out`, and train it first if it is not there."""
    if (out / "summary.json").exists():
        return purerl.load(out)
    return purerl.train(algorithm, out=out, progress=False, **keys)


def demonstrations(options: Any) -> Cases:
    """Clone the `imitation` project's demonstrations with no simulator, and score that on one."""
    for env, name in DEMONSTRATIONS.items():
        file = options.imitation / f"tests/testdata/expert_models/{name}/rollouts/final.npz"

        def marks(env: str = env, file: Path = file) -> dict[str, float]:
            data = purerl.read_data(file, env)
            return {
                "random": random_play(env),
                "theirs": float(data.reward.sum() / data.last.sum()),
            }

        def cloned(seed: int, env: str = env, file: Path = file) -> float:
            run = trained("bc", options.folder / f"bc-{env}-{seed}", data=file, seed=seed)
            return run.evaluate(100, env=env)["return_mean"]

        yield f"{env}/marks", marks
        for seed in options.seeds:
            yield f"{env}/bc/{seed}", lambda seed=seed, cloned=cloned: cloned(seed)


def online(options: Any) -> Cases:
    """Go on from the clones of `demonstrations`, and keep each evaluation's mean return."""

    def curve(env: str, algorithm: str, seed: int) -> list[float]:
        keys = {"env": env, "init_from": options.folder / f"bc-{env}-{seed}", "seed": seed}
        keys |= {"steps": 30_000 if algorithm == "sac" else 200_000, "eval": {"episodes": 50}}
        run = trained(algorithm, options.folder / f"{algorithm}-{env}-{seed}", **keys)
        returns = run.history["eval_return_mean"]
        return returns[np.isfinite(returns)].round(1).tolist()

    for case in ((e, a, s) for e in ONLINE for a in ONLINE[e] for s in options.seeds):
        yield "/".join(map(str, case)), lambda case=case: curve(*case)


def size(options: Any) -> Cases:
    """Time a whole `iql` command of 1,000 updates on rows like HalfCheetah's, with its memory."""

    def cost(rows: int) -> dict[str, float]:
        random, ends = np.random.default_rng(0), np.arange(rows) % 1_000 == 999
        phases = np.arange(rows, dtype=np.float32)[:, None] % 1_000 * random.random(17, np.float32)
        arrays = {"observations": np.sin(phases / 10), "actions": np.cos(phases[:, :6])}
        with tempfile.TemporaryDirectory() as folder:
            arrays |= {"rewards": phases[:, 0], "terminals": ends & False, "timeouts": ends}
            np.savez(Path(folder, "log.npz"), **arrays)
            del arrays, phases
            line = [sys.executable, "-m", "purerl", "train", "iql", "data=log.npz", "steps=1000"]
            start = time.monotonic()
            process = subprocess.Popen(line, cwd=folder, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise RuntimeError(f"The run on {rows:,} rows failed.")
        return {"seconds": round(time.monotonic() - start, 1), "megabytes": usage.ru_maxrss >> 10}

    for rows in SIZES:
        yield str(rows), lambda rows=rows: cost(rows)


def main() -> None:
    parts = {part.__name__: part for part in (demonstrations, online, size)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", type=seed_range, default="0-2", help="FIRST-LAST")
    parser.add_argument("--imitation", type=Path, default=Path("imitation"))
    parser.add_argument("--folder", type=Path, default=Path("runs/offline"))
    parser.add_argument("--results", type=Path, default=RESULTS / "scores/offline.json")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in options.parts:
        for name, measure in parts[part](options):
            if name not in read(options.results).get(part, {}):
                add_result(options.results, "offline.py", part, name, result := measure())
                print(part, name, result, flush=True)


if __name__ == "__main__":
    main()
