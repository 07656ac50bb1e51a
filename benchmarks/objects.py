"""Whether an agent's bare object, in a `Trainer` loop, learns as its name does in a whole run.

python benchmarks/objects.py [AGENT...] [--seeds 0-2] [--steps N]
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any

import jax
from common import keep, seed_range

import purerl
from purerl.agents.registry import algorithms
from purerl.agents.uniform import Uniform

RESULTS = Path(__file__).parent / "results" / "objects.json"
EPISODES = 50
# Far fewer steps than the defaults, so the object's schedules are longer than the name's.
WORKS = {
    **dict.fromkeys(("a2c", "a3c"), ("CartPole-v1", 200_000)),
    **dict.fromkeys(("pqn", "recurrentppo"), ("CartPole-v1", 100_000)),
    **dict.fromkeys(("dqn", "iqn", "rainbow"), ("CartPole-v1", 50_000)),
    "ppo": ("Pendulum-v1", 100_000),
    **dict.fromkeys(("sac", "td3", "tqc", "crossq"), ("Pendulum-v1", 15_000)),
}


def score(agent: purerl.Agent, state: Any, env: str, seed: int) -> float:
    with purerl.envs.make(env, 10) as test:
        key = jax.random.key(1_000 + seed)
        return float(purerl.evaluate(agent, state, test, key, EPISODES).returns.mean())


def measure(name: str, seeds: range, steps: int | None) -> dict[str, Any]:
    env, steps, by_name, bare = WORKS[name][0], steps or WORKS[name][1], [], []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            keys = {"env": env, "steps": steps, "seed": seed, "eval": {"final_episodes": 1}}
            run = purerl.train(name, **keys, out=folder, progress=False, doctor=False)
        by_name.append(score(run.agent, run.state, env, seed))
        agent = algorithms()[name]()
        with purerl.envs.make(env, run.config["num_envs"]) as made:
            trainer = purerl.Trainer(agent, made)
            rounds = math.ceil(steps / trainer.steps_per_round)
            state, _ = trainer.step(trainer.init(jax.random.key(seed)), rounds)
        bare.append(score(agent, state.train, env, seed))
    random = score(Uniform(), Uniform().state_for(state.train.spec), env, 0)
    share = (statistics.mean(bare) - random) / (statistics.mean(by_name) - random)
    return {
        "agent": name,
        "env": env,
        "steps": steps,
        "name": by_name,
        "object": bare,
        "share": round(share, 3),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=list(WORKS))
    parser.add_argument("--seeds", type=seed_range, default="0-2", help="From 100, none is kept.")
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    for agent_name in options.agents:
        print(agent_name, row := measure(agent_name, options.seeds, options.steps), flush=True)
        if options.seeds[0] < 100:
            keep(
                RESULTS,
                "python benchmarks/objects.py",
                "rows",
                f"{agent_name} {row['steps']:09}",
                row,
            )
