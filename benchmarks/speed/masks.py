"""Measure how much an action mask and a logged key of `info` slow training down.

python -m benchmarks.speed.masks
"""

import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp

import purerl
from benchmarks.common import RESULTS, write
from purerl.envs.jax.tasks import CartPole

TURNS, TURN_SECONDS = 21, 0.15


class Informative(CartPole):
    """CartPole with an `info` and a mask that allows every action, so the task is unchanged."""

    def action_masks(self, state: Any) -> jax.Array:
        return jnp.abs(self.observe(state)[:2]) < 1e9

    def advance(self, state: Any, action: jax.Array, key: jax.Array) -> Any:
        return *super().advance(state, action, key), {"push": action}


# Each environment, and the key of its `info` that is summed.
COSTS: dict[str, tuple[Any, str]] = {
    "In JAX, CartPole": (Informative(), "push"),
    "envpool, Game2048-v1": ("Game2048-v1", "elapsed_step"),
    "Gymnasium, Taxi-v4": ("Taxi-v4", "prob"),
}


def cost(env: Any, key: str, agent: purerl.Agent) -> float:
    """Return the throughput with a mask and a summed `info` key, as a share of that without."""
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


def main() -> None:
    agents = {"ppo": purerl.PPO(), "dqn": purerl.DQN(warmup=0, capacity=10_000)}
    results = {}
    for name, (env, key) in COSTS.items():
        results[name] = {
            kind: cost(env, key, agent.without_task_defaults()) for kind, agent in agents.items()
        }
        print(name, results[name], flush=True)
    write(RESULTS / "speed/masks.json", "masks.py", {"cost": results})


if __name__ == "__main__":
    main()
