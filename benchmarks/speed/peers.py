"""The same work in purerl and in its peers: seconds, and the ratio between them.

    python -m venv .venv-peers && .venv-peers/bin/pip install -r benchmarks/peers.txt
    python benchmarks/peers.py [WORK...] --peer-python .venv-peers/bin/python --json result.json

Sides take turns, each in a process of its own with an empty compilation cache. The clock starts
after the imports. Every trained policy is then scored on the same fresh Gymnasium episodes.
With `--json`, works that were not run stay in the file.
"""

import argparse
import dataclasses
import importlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import machine, read, write
from sides.works import BULLET_SWINGUP, LARGE_WORKS, WORKS, Result, Work

OURS = "purerl"
EPISODES, EVALUATION_SEED = 20, 10_000
_ALL = WORKS | LARGE_WORKS
_PEERS = sorted({peer for work in _ALL.values() for peer in work.peers})


def train(side: str, work: Work, seed: int) -> Result:
    if side in (OURS, "rejax"):
        module = importlib.import_module("sides.ours" if side == OURS else "sides.in_jax")
        return module.run(work, seed)
    name, _, simulator = side.partition("-")
    library = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[name])
    return importlib.import_module("sides.baselines").run(library, work, seed, bool(simulator))


def score(act: Callable[[Any], Any], work: Work) -> float:
    """The mean return of one episode in each of `EPISODES` fresh environments."""
    if work.env == BULLET_SWINGUP:
        env = importlib.import_module("gymnasium").make_vec(work.env, EPISODES)
        obs, _ = env.reset(seed=EVALUATION_SEED)
    else:
        pools = importlib.import_module("envpool")
        env = pools.make_gymnasium(work.env, num_envs=EPISODES, seed=EVALUATION_SEED)
        obs, _ = env.reset()
    returns, going = np.zeros(EPISODES), np.ones(EPISODES, bool)
    while going.any():
        obs, reward, terminated, truncated, _ = env.step(np.asarray(act(obs.astype(np.float32))))
        returns += reward * going
        going &= ~(terminated | truncated)
    return float(returns.mean())


def one_side(side: str, work: Work, seed: int) -> dict[str, Any]:
    result = train(side, work, seed)
    facts: dict[str, Any] = {"seed": seed, "seconds": round(result.seconds, 2)}
    if not work.warm_steps:  # the others are a few rounds, which teach nothing
        facts["return_mean"] = round(score(result.act, work), 1)
    return facts | {"setting": result.setting, "machine": machine()}


def compare(name: str, sides: list[str], peer_python: str, seeds: int) -> dict[str, Any]:
    runs: dict[str, list[Any]] = {side: [] for side in sides}
    machines = {}
    cold = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    for seed in range(seeds):
        for side in sides:
            python = sys.executable if side == OURS else peer_python
            command = [python, __file__, name, "--side", side, "--seeds", str(seed)]
            lines = subprocess.check_output(command, env=cold, text=True).splitlines()
            run = json.loads(next(line for line in lines if line.startswith("{")))
            machines[side] = run.pop("machine")
            runs[side].append(run)
            print(name, side, run, flush=True)
    seconds = {side: statistics.mean(run["seconds"] for run in runs[side]) for side in sides}
    ratios = {side: round(seconds[side] / seconds[OURS], 2) for side in sides if side != OURS}
    print(name, ratios, flush=True)
    work = dataclasses.asdict(_ALL[name])
    return {"work": work, "runs": runs, "ratios": ratios, "machines": machines}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"of {', '.join(_ALL)}")
    parser.add_argument("--peer-python", help="a Python that has the peers; without, purerl alone")
    parser.add_argument("--without", nargs="+", default=[], choices=_PEERS, help="peers to skip")
    parser.add_argument("--seeds", type=int, default=1, help="how many times each side runs")
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.works) - set(_ALL):
        parser.error(f"there is no work {min(unknown)}")
    if options.side:
        print(json.dumps(one_side(options.side, _ALL[options.works[0]], options.seeds)), flush=True)
        return

    results = read(options.json).get("works", {})
    for name in options.works or WORKS:
        peers = [peer for peer in _ALL[name].peers if peer not in options.without]
        sides = [OURS, *peers] if options.peer_python else [OURS]
        results[name] = compare(name, sides, options.peer_python, options.seeds)
        if options.json:
            write(options.json, "peers.py", {"works": results})


if __name__ == "__main__":
    main()
