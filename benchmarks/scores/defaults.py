"""Score each agent with its default settings, given only `env` and `steps`.

    python -m benchmarks.scores.defaults published [AGENT...] --seeds 0
    python -m benchmarks.scores.defaults apart [AGENT...] --seeds 0-2
    .venv-peers/bin/python -m benchmarks.scores.defaults sb3 [AGENT...] --seeds 0-2

`published` runs tasks that have a published score. `apart` runs held-out tasks, on which no default
was tuned, and `sb3` runs Stable-Baselines3 with its own defaults on the held-out tasks. Scores are
added to `benchmarks/results/scores/defaults`.
"""

import argparse
import importlib
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax

import purerl
from benchmarks.common import RESULTS, add_result, seed_range
from purerl.agents.exploration import Uniform


class Pair(NamedTuple):
    """An agent and a task to train for `steps`, and the score `published` after `its_steps`."""

    agent: str
    env: str
    steps: int
    published: float | None = None
    its_steps: int | None = None
    source: str = "RL Zoo"

    @property
    def name(self) -> str:
        return f"{self.agent}-{self.env}"


K, M = 1_000, 1_000_000
_OF_A2C = [
    ("CartPole-v1", 500 * K, 500),
    ("Acrobot-v1", 500 * K, -83),
    ("MountainCar-v0", M, -111),
    ("Pendulum-v1", M, -163),
    ("LunarLander-v2", 200 * K, 156),
    ("Hopper-v3", M, 733),
    ("HalfCheetah-v3", M, 3041),
]
_OF_PPO = [
    ("CartPole-v1", 100 * K, 500),
    ("Acrobot-v1", 500 * K, -74, M),
    ("MountainCar-v0", M, -110),
    ("Pendulum-v1", 100 * K, -172),
    ("MountainCarContinuous-v0", 20 * K, 88),
    ("LunarLander-v2", M, 242),
    ("Hopper-v3", M, 2410),
    ("HalfCheetah-v3", M, 5819),
]
PUBLISHED = [
    Pair("dqn", "CartPole-v1", 50 * K, 500),
    Pair("dqn", "Acrobot-v1", 100 * K, -77),
    Pair("dqn", "MountainCar-v0", 120 * K, -101),
    Pair("dqn", "LunarLander-v2", 100 * K, 154),
    Pair("rainbow", "CartPole-v1", 100 * K, 481, 500 * K, "CleanRL's C51"),
    Pair("rainbow", "Acrobot-v1", 100 * K, -88, 500 * K, "CleanRL's C51"),
    Pair("rainbow", "MountainCar-v0", 500 * K, -166, None, "CleanRL's C51"),
    Pair("rainbow", "LunarLander-v2", 100 * K, 154, None, "RL Zoo's DQN"),
    Pair("iqn", "CartPole-v1", 50 * K, 500, None, "RL Zoo's QR-DQN"),
    Pair("iqn", "Acrobot-v1", 100 * K, -69, None, "RL Zoo's QR-DQN"),
    Pair("iqn", "MountainCar-v0", 120 * K, -106, None, "RL Zoo's QR-DQN"),
    Pair("iqn", "LunarLander-v2", 100 * K, 70, None, "RL Zoo's QR-DQN"),
    Pair("pqn", "CartPole-v1", 500 * K, 495, None, "CleanRL"),
    Pair("pqn", "Acrobot-v1", 500 * K, -96, None, "CleanRL"),
    Pair("pqn", "MountainCar-v0", 500 * K, -110, M, "RL Zoo's PPO"),
    Pair("pqn", "LunarLander-v2", 500 * K, 242, M, "RL Zoo's PPO"),
    *(Pair("ppo", *row) for row in _OF_PPO),
    *(Pair("a2c", *row) for row in _OF_A2C),
    *(Pair("a3c", *_OF_A2C[i], None, "RL Zoo's A2C") for i in (0, 4, 5)),
    Pair("recurrentppo", "CartPole-v1", 100 * K, 500, None, "RL Zoo's PPO"),
    Pair("recurrentppo", "LunarLander-v2", 500 * K, 242, M, "RL Zoo's PPO"),
    Pair("recurrentppo", "HalfCheetah-v4", 500 * K, 1443, M, "CleanRL's PPO"),
    Pair("sac", "Pendulum-v1", 20 * K, -157),
    Pair("sac", "MountainCarContinuous-v0", 50 * K, 95),
    Pair("sac", "LunarLanderContinuous-v2", 100 * K, 260, 500 * K),
    Pair("sac", "HalfCheetah-v4", 100 * K, 6156, None, "SimbaV2's results"),
    Pair("td3", "Pendulum-v1", 20 * K, -152),
    Pair("td3", "MountainCarContinuous-v0", 50 * K, 93, 300 * K),
    Pair("td3", "LunarLanderContinuous-v2", 300 * K, 207),
    Pair("td3", "Pusher-v4", 100 * K, -31, M, "CleanRL"),
    Pair("tqc", "Pendulum-v1", 20 * K, -151),
    Pair("tqc", "MountainCarContinuous-v0", 50 * K, 64),
    Pair("tqc", "LunarLanderContinuous-v2", 100 * K, 278, 500 * K),
    Pair("tqc", "HalfCheetah-v4", 100 * K, 6156, None, "SAC in SimbaV2's results"),
    Pair("simbav2", "Pendulum-v1", 20 * K, -157, None, "RL Zoo's SAC"),
    Pair("simbav2", "HalfCheetah-v4", 100 * K, 7328, None, "SimbaV2's results"),
    Pair("crossq", "Pendulum-v1", 20 * K, -146, 300 * K, "SLM Lab"),
    Pair("crossq", "LunarLanderContinuous-v3", 100 * K, 269, 300 * K, "SLM Lab"),
    Pair("crossq", "Pusher-v5", 100 * K, -37, 4 * M, "SLM Lab"),
]
APART = [
    Pair("dqn", "FrozenLake-v1", 50 * K),
    Pair("dqn", "Taxi-v3", 100 * K),
    Pair("a2c", "Catch-v0", 50 * K),
    Pair("a2c", "InvertedPendulum-v4", 50 * K),
    Pair("ppo", "InvertedDoublePendulum-v4", 100 * K),
    Pair("ppo", "Walker2d-v4", 100 * K),
    Pair("sac", "Reacher-v4", 10 * K),
    Pair("td3", "InvertedPendulum-v4", 10 * K),
]


def score(pair: Pair, seed: int, part: str) -> float:
    """Train one seed of an agent on its task, and return the evaluation return."""
    if part == "sb3":
        peer = importlib.import_module("benchmarks.libraries.with_sb3")
        return peer.score(pair.agent.upper(), pair.env, pair.steps, seed)
    keys = {"env": pair.env, "steps": pair.steps, "seed": seed, "progress": False}
    if part == "apart":  # the final parameters, as Stable-Baselines3 has no others
        keys["eval"] = {"every": 0, "checkpoint": "latest"}
    with tempfile.TemporaryDirectory() as scratch:
        return purerl.train(pair.agent, out=Path(scratch, "run"), **keys).summary["return_mean"]


def random_play(name: str) -> float:
    """Return a random policy's mean return over 100 episodes of the named environment."""
    with purerl.envs.make(name, 20) as env:
        agent, key = Uniform(), jax.random.key(0)
        return float(
            purerl.evaluate(agent, agent.state_for(env.spec), env, key, 100).returns.mean()
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=("published", "apart", "sb3"))
    parser.add_argument("agents", nargs="*", metavar="AGENT", help="or AGENT-ENV; by default all")
    parser.add_argument("--seeds", type=seed_range, default="0", help="FIRST-LAST")
    parser.add_argument("--results", type=Path, default=RESULTS / "scores/defaults")
    options = parser.parse_args()
    for pair in PUBLISHED if options.part == "published" else APART:
        if options.agents and not {pair.agent, pair.name} & set(options.agents):
            continue
        path, command = options.results / f"{pair.name}.json", f"defaults.py {options.part}"
        if options.part != "sb3":
            add_result(path, command, "random", "0", round(random_play(pair.env), 2))
        for seed in options.seeds:
            found = round(score(pair, seed, options.part), 2)
            add_result(path, command, "sb3" if options.part == "sb3" else "seeds", str(seed), found)
            print(f"{pair.name}, seed {seed}: {found}; published {pair.published}", flush=True)


if __name__ == "__main__":
    main()
