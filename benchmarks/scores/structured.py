"""Score mixed actions, sets, memory, several agents and a curriculum, each beside its control.

    python -m benchmarks.scores.structured PART... --seeds 0-2

`mixed` needs gym-hybrid, and `spread` needs `--jaxmarl`, a clone of FLAIROx/JaxMARL, and
`--python`, an interpreter with its script's requirements. Runs are kept in `--folder`, and results
in `benchmarks/results/scores/structured.json`.
"""

import argparse
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import purerl
from benchmarks.common import ROOT
from benchmarks.scores import parts
from benchmarks.scores.parts import Cases, named
from benchmarks.scores.structured_tasks import Auction, Ferry, perfect

_TASKS = "benchmarks.scores.structured_tasks"
SPREAD_STEPS = 1_000_000  # of the game, and so three times as many of its agents
GAME_STEPS = {"tictactoe": 1_200_000, "connect_four": 4_000_000}
_MOVING = {"num_envs": 32, "agent": {"activation": "relu", "entropy_weight": 0.01}}
_MAPPO = {"widths": [128, 128], "activation": "relu", "epochs": 4, "gamma": 0.95}
DOORKEY = {
    "algorithm": "ppo",
    "env": "MiniGrid-DoorKey-16x16-v0",
    "steps": 500_000,
    "agent": {
        "torso": "cells",
        "activation": "relu",
        "shared_torso": True,
        "learning_rate": purerl.schedules.Linear(1e-3, 0, over=1, unit="run"),
        "rollout_length": 32,
        "epochs": 4,
        "gamma": 0.995,
        "entropy_weight": 0.001,
        "normalize_advantages": False,
    },
}
LEVELS = [{"size": size, "max_episode_steps": 10 * size**2} for size in (5, 6, 8, 16)]


def _run(options: Any, case: tuple[Any, ...], config: Any, **keys: Any) -> purerl.Run:
    """Train the run of a case, which ends in its seed. It is scored by its last parameters."""
    folder = options.folder / "-".join(map(str, case))
    return parts.trained(config, folder, seed=case[-1], **keys, **{"eval.every": 0})


def _score(run: purerl.Run, metric: str = "return_mean") -> dict[str, float]:
    summary = run.summary
    return {"score": summary[metric], "steps": summary["steps"], "seconds": summary["seconds"]}


def mixed(options: Any) -> Cases:
    """Give the share of successes on a task that needs both parts of its action, and on Moving."""
    tasks = {
        ("Ferry", "ppo"): {"env": Ferry(), "steps": 100_000},
        ("Ferry", "sac"): {"env": Ferry(), "steps": 20_000},
        ("Moving-v0", "ppo"): {"env": f"{_TASKS}:Moving-v0", "steps": 1_000_000} | _MOVING,
    }

    def score(*case: Any) -> dict[str, float]:
        return _score(_run(options, case, case[1], **tasks[case[:2]]), "success_rate")

    return named(score, [(*task, seed) for task in tasks for seed in options.seeds])


def sets(options: Any) -> Cases:
    """Score both torsos on sets of 1 to 20 things and of 40, and attention on the highway."""

    def auction(_: str, torso: str, seed: int) -> dict[str, float]:
        keys = {"env": Auction(), "steps": 100_000, "agent": {"torso": torso}}
        run = _run(options, ("Auction", torso, seed), "ppo", **keys, eval={"final_episodes": 1_000})
        larger = run.evaluate(env_parameters={"fewest": 40, "most": 40})
        return _score(run) | {"unseen": larger["return_mean"]}

    def highway(*case: Any) -> dict[str, float]:
        keys = {"env": "HighwayFast-v0", "wrappers": "purerl.envs:RowsAsSet", "steps": 600_000}
        return _score(_run(options, case, "ppo", **keys, agent={"gamma": 0.9}))

    def constant(*_: Any) -> dict[str, float]:
        """Return the best score of always taking one action."""

        def play(action: int) -> float:
            (state, step), returns = env.reset(jax.random.key(0)), np.zeros(100)
            over = np.zeros(100, bool)
            while not over.all():
                state, step = env.step(state, np.full(100, action))
                returns, over = returns + step.reward * ~over, over | step.last
            return float(returns.mean())

        with purerl.envs.make("HighwayFast-v0", 100) as env:
            return {"score": max(map(play, range(env.spec.choices[0])))}

    yield from named(auction, itertools.product(["Auction"], ("attention", "mlp"), options.seeds))
    yield from named(highway, itertools.product(["highway"], ["attention"], options.seeds))
    yield from named(constant, [("highway", "constant", 0)])


def memory(options: Any) -> Cases:
    """Score DQN and SAC with and without a cell, on tasks that need one."""
    blind = {"gymnasium.wrappers:TransformObservation": {"func": f"{_TASKS}:without_velocity"}}
    tasks = {
        "dqn": {"env": "purerl/Recall-v0", "steps": 20_000},
        "sac": {"env": "Pendulum-v1", "wrappers": [blind], "steps": 20_000},
    }

    def score(algorithm: str, cell: str, seed: int) -> dict[str, float]:
        keys = tasks[algorithm] | {"agent": {} if cell == "none" else {"cell": cell}}
        return _score(_run(options, (algorithm, cell, seed), algorithm, **keys))

    return named(score, itertools.product(tasks, ("gru", "none"), options.seeds))


def spread(options: Any) -> Cases:
    """Time MAPPO and JaxMARL's script, compiling included, and score their last 5% of training."""

    def score(library: str, seed: int) -> dict[str, float]:
        if library == "jaxmarl":
            script = ROOT / "benchmarks/libraries/with_jaxmarl.py"
            line = list(map(str, (options.python, script, options.jaxmarl, SPREAD_STEPS, seed)))
            printed = subprocess.run(line, check=True, capture_output=True, text=True).stdout
            return json.loads(printed.splitlines()[-1])
        keys = {"env": "jaxmarl/MPE_simple_spread_v3", "critic_only": "state", "agent": _MAPPO}
        start = time.perf_counter()
        run = _run(options, ("spread", seed), "ppo", **keys, steps=3 * SPREAD_STEPS)
        seconds, returns = time.perf_counter() - start, run.history.episodes["return"]
        last = float(returns[-len(returns) // 20 :].mean())
        return _score(run) | {"seconds": round(seconds, 1), "training_return": round(last, 2)}

    return named(score, [(side, seed) for seed in options.seeds for side in ("purerl", "jaxmarl")])


def games(options: Any) -> Cases:
    """After self-play, count the games lost to perfect tic-tac-toe, and won at Connect Four."""

    def score(game: str, seed: int) -> dict[str, float]:
        keys = {"env": f"pettingzoo/classic/{game}-v3", "steps": GAME_STEPS[game]}
        run = _run(options, (game, seed), "ppo", **keys, agent={"self_play": True})
        result = run.evaluate(1_000, opponent=perfect if game == "tictactoe" else "random")
        return _score(run) | {"won": result["success_rate"], "lost": result["info_lost"]}

    return named(score, itertools.product(GAME_STEPS, options.seeds))


def curriculum(options: Any) -> Cases:
    """Score PPO on the largest DoorKey, after a curriculum over its sizes and after that alone."""

    def score(kind: str, seed: int) -> dict[str, float]:
        keys = {"curriculum": {"levels": LEVELS, "at_least": 0.8}} if kind == "levels" else {}
        run = _run(options, ("doorkey", kind, seed), DOORKEY, **keys)
        return _score(run) | {"score": run.evaluate(env_parameters=LEVELS[-1])["return_mean"]}

    return named(score, itertools.product(("levels", "alone"), options.seeds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jaxmarl", type=Path, default=Path("JaxMARL"))
    parser.add_argument("--python", type=Path, default=sys.executable)
    parts.main("structured", parser, mixed, sets, memory, spread, games, curriculum)
