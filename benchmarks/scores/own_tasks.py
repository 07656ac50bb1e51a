"""Learning with masks, with hindsight and on the JAX suites, and what masks and `info` cost.

    python benchmarks/own_tasks.py learn [WORD ...] [--seeds 0-2]
    python benchmarks/own_tasks.py cost

`learn` trains the rows whose names have every word. Both add to `results/own-tasks.json`, unless
the seeds are those for tuning, from 100 on.
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
from common import RESULTS, Rows, load, read, write

import purerl
from purerl.agents.uniform import Uniform
from purerl.config.resolve import resolve
from purerl.envs.cartpole import CartPole
from purerl.loops.evaluation import scores

RESULT = RESULTS / "own-tasks.json"
TURNS, TURN_SECONDS = 21, 0.15


class Strict(gymnasium.Wrapper):
    """Raises on an action that the last `info["action_mask"]` ruled out."""

    def reset(self, **arguments: Any) -> Any:
        return self._noting(self.env.reset(**arguments))

    def step(self, action: Any) -> Any:
        if not self._legal[action]:
            raise ValueError(f"{action} is illegal")
        return self._noting(self.env.step(action))

    def _noting(self, result: Any) -> Any:
        self._legal = result[-1]["action_mask"]
        return result


class Informative(CartPole):
    """With an `info`, and a mask that allows everything, so that the work stays the same."""

    def action_masks(self, state: Any) -> jax.Array:
        return jnp.abs(self.observe(state)[:2]) < 1e9

    def advance(self, state: Any, action: jax.Array, key: jax.Array) -> Any:
        return *super().advance(state, action, key), {"push": action}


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
# The environment, and the key of its info.
COSTS: dict[str, tuple[Any, str]] = {
    "In JAX, CartPole": (Informative(), "push"),
    "envpool, Game2048-v1": ("Game2048-v1", "elapsed_step"),
    "Gymnasium, Taxi-v4": ("Taxi-v4", "prob"),
}


def learn(source: str, keys: dict[str, Any], seeds: range) -> dict[str, Any]:
    """The final parameters' scores, and those of random legal actions, over 100 episodes."""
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


def cost(env: Any, key: str, agent: purerl.Agent) -> float:
    """Steps a second with a mask and a summed key, over those without. Turns are paired."""
    sides = []
    for more in ({}, {"action_mask": True, "info": {key: "sum"}}):
        trainer = purerl.Trainer(agent, purerl.envs.make(env, 16, **more))
        sides.append([trainer, trainer.step(trainer.init(jax.random.key(0)), 2)[0]])

    def seconds(side: list[Any], rounds: int) -> float:
        start = time.perf_counter()
        side[1], _ = jax.block_until_ready(side[0].step(side[1], rounds))
        return time.perf_counter() - start

    seconds(sides[1], 4)
    rounds = max(round(4 * TURN_SECONDS / seconds(sides[0], 4)), 1)
    ratios = [seconds(sides[0], rounds) / seconds(sides[1], rounds) for _ in range(TURNS)]
    return round(statistics.median(ratios), 2)


def learning_table() -> Rows:
    yield "What", "Environment", "Steps", "Random play", "Seeds", "Returns", "Success rates"
    for name, row in load("own-tasks")["learning"].items():
        cells = (
            ", ".join(f"{run[key]:g}" for run in row["runs"] if key in run)
            for key in ("return_mean", "success_rate")
        )
        seeds = f"{row['runs'][0]['seed']}–{row['runs'][-1]['seed']}"
        yield name, f"`{row['env']}`", f"{row['steps']:,}", f"{row['random']:g}", seeds, *cells


def cost_table() -> Rows:
    yield "Environment", "PPO", "DQN"
    for name, row in load("own-tasks")["cost"].items():
        yield name, *(f"{ratio:.0%}" for ratio in row.values())


TABLES = {"own tasks": learning_table, "own costs": cost_table}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["learn", "cost"])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seeds", default="0-2", help="FIRST-LAST")
    options = parser.parse_args()
    first, _, last = options.seeds.partition("-")
    seeds = range(int(first), int(last or first) + 1)
    section, rows = ("learning", ROWS) if options.what == "learn" else ("cost", COSTS)
    for name in (name for name in rows if all(word in name for word in options.words)):
        if options.what == "learn":
            result = learn(*ROWS[name], seeds)
        else:
            agents = {"ppo": purerl.PPO(), "dqn": purerl.DQN(warmup=0, capacity=10_000)}
            result = {
                kind: cost(*COSTS[name], agent.without_task_defaults())
                for kind, agent in agents.items()
            }
        print(name, result, flush=True)
        if seeds[0] < 100:
            kept = {k: v for k, v in read(RESULT).items() if k in ("learning", "cost")}
            found = kept.get(section, {}) | {name: result}
            write(
                RESULT, "own_tasks.py", kept | {section: {k: found[k] for k in rows if k in found}}
            )


if __name__ == "__main__":
    main()
