"""Score agents with action masks, with hindsight replay and on the JAX suites.

    python -m benchmarks.scores.own_tasks [WORD...] [--seeds 0-2]

Scores are added to `benchmarks/results/scores/own-tasks.json`, unless the seeds are the ones that
are reserved for tuning (100 and above).
"""

import argparse
import tempfile
from typing import Any

import gymnasium
import jax

import purerl
from benchmarks.common import RESULTS, read, seed_range, write
from purerl.agents.exploration import Uniform
from purerl.config.resolve import resolve
from purerl.loops.evaluation import scores

RESULT = RESULTS / "scores/own-tasks.json"


class Strict(gymnasium.Wrapper):
    """A wrapper that raises on an action that the last `info["action_mask"]` ruled out."""

    def reset(self, **arguments: Any) -> Any:
        return self._noting(self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        if not self._legal[action]:
            raise ValueError(f"{action} is illegal")
        return self._noting(self.env.step(action))

    def _noting(self, result: Any) -> Any:
        self._legal = result[-1]["action_mask"]
        return result


TAXI = {"env": "Taxi-v4", "wrappers": [Strict], "action_mask": True}
SUITE = {"num_envs": 64, "agent.rollout_length": 32, "agent.epochs": 4, "agent.batch_size": 256}
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "Masked PPO on Taxi": ("ppo", TAXI | {"steps": 400_000}),
    "Masked DQN on Taxi": ("dqn", TAXI | {"steps": 200_000}),
    "SAC with hindsight on FetchReach": ("sac-fetchreach", {}),
    "DQN with hindsight on 20 bits": ("dqn-bitflip", {}),
    "DQN alone on 20 bits": ("dqn-bitflip", {"agent.hindsight": False}),
    "PPO on Brax": ("ppo", SUITE | {"env": "brax/inverted_pendulum", "steps": 150_000}),
    "PPO on Playground": ("ppo", SUITE | {"env": "playground/CartpoleBalance", "steps": 300_000}),
    "PPO on Jumanji": (
        "ppo",
        SUITE | {"env": "jumanji/Knapsack-v1", "steps": 300_000, "action_mask": True},
    ),
    "PPO on Craftax": (
        "ppo",
        SUITE | {"env": "craftax/Craftax-Classic-Symbolic-v1", "steps": 150_000},
    ),
}


def learn(source: str, keys: dict[str, Any], seeds: range) -> dict[str, Any]:
    """Train each seed, and return the final policies' scores and a random legal policy's."""
    keys = keys | {"eval": {"every": 0, "num_envs": 50, "best_by": "eval_return_mean"}}
    config, runs = resolve(source, keys), []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as out:
            run = purerl.train(source, out=f"{out}/run", seed=seed, progress=False, **keys)
            wanted = "return_mean", "success_rate"
            runs.append(
                {"seed": seed} | {k: round(v, 2) for k, v in run.summary.items() if k in wanted}
            )
            run.close()
    with config.make_eval_env() as env:
        chance = scores(Uniform(), Uniform().state_for(env.spec), env, jax.random.key(0), 100)
    facts = {"env": config.env, "steps": config.steps, "random": round(chance["return_mean"], 2)}
    return facts | {"runs": runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*", help="train only the rows whose names have all these")
    parser.add_argument("--seeds", type=seed_range, default="0-2", help="FIRST-LAST")
    options = parser.parse_args()
    for name in (name for name in ROWS if all(word in name for word in options.words)):
        result = learn(*ROWS[name], options.seeds)
        print(name, result, flush=True)
        if options.seeds[0] < 100:
            found = read(RESULT).get("learning", {}) | {name: result}
            write(RESULT, "own_tasks.py", {"learning": {k: found[k] for k in ROWS if k in found}})


if __name__ == "__main__":
    main()
