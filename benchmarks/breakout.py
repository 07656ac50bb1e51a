"""Nature DQN on Breakout once it is learning: steps a second beside Stable-Baselines3, and memory.

    python benchmarks/breakout.py --peer-python .venv-peers/bin/python --json result.json

The peer's environment needs `pip install stable-baselines3 envpool==1.2.5`. Both sides get the
same envpool simulator, number of environments, network, optimiser, batch and updates per step.
They take turns, each in a process of its own. The peer's replay holds whole stacks, so it is kept
small; purerl's has the full million steps.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from common import machine, write

NUM_ENVS = 128
WARM_ROUNDS = 3


def ours(rounds: int) -> float:
    import jax

    import purerl
    from purerl.store.resolve import resolve

    config = resolve("dqn-breakout-nature", {"num_envs": NUM_ENVS, "agent.warmup": 0})
    trainer = purerl.Trainer(config.agent, config.make_env())
    state, _ = jax.block_until_ready(trainer.step(trainer.init(jax.random.key(0)), WARM_ROUNDS))
    start = time.perf_counter()
    jax.block_until_ready(trainer.step(state, rounds))
    return time.perf_counter() - start


def peer(rounds: int) -> float:
    import envpool
    import numpy as np
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

    class Pool(DummyVecEnv):
        def __init__(self) -> None:
            self.pool = envpool.make_gymnasium("Breakout-v5", num_envs=NUM_ENVS, reward_clip=True)
            VecEnv.__init__(self, NUM_ENVS, self.pool.observation_space, self.pool.action_space)

        def get_attr(self, name: str, indices: Any = None) -> list[None]:
            return [None] * NUM_ENVS

        def reset(self) -> np.ndarray:
            return self.pool.reset()[0]

        def step_wait(self) -> tuple[Any, ...]:
            obs, reward, terminated, truncated, _ = self.pool.step(self.actions)
            return obs, reward, terminated | truncated, [{} for _ in range(NUM_ENVS)]

    optimizer = {"alpha": 0.95, "eps": 0.01 / 32, "centered": True}
    model = DQN(
        "CnnPolicy",
        Pool(),
        learning_rate=2.5e-4,
        buffer_size=20_000,
        learning_starts=0,
        batch_size=32,
        train_freq=1,
        gradient_steps=NUM_ENVS // 4,
        target_update_interval=10_000,
        policy_kwargs={"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": optimizer},
    )
    model.learn(WARM_ROUNDS * NUM_ENVS)
    start = time.perf_counter()
    model.learn(rounds * NUM_ENVS, reset_num_timesteps=False)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--peer-python", help="a Python that has Stable-Baselines3")
    parser.add_argument("--rounds", type=int, default=12, help=f"timed rounds of {NUM_ENVS} steps")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--side", choices=["ours", "peer"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        seconds = (ours if options.side == "ours" else peer)(options.rounds)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        rate = options.rounds * NUM_ENVS / seconds
        facts = {"steps_per_second": round(rate, 1), "peak_gb": round(peak, 2)}
        print(json.dumps(facts | {"versions": machine()["versions"]}))
        return

    pythons = {"ours": sys.executable} | (
        {"peer": options.peer_python} if options.peer_python else {}
    )
    results: dict[str, Any] = {side: [] for side in pythons}
    for _ in range(options.repeats):
        for side, python in pythons.items():
            command = [python, __file__, "--side", side, "--rounds", str(options.rounds)]
            results[side].append(json.loads(subprocess.check_output(command).splitlines()[-1]))
            print(side, results[side][-1], flush=True)
    rates = [statistics.mean(run["steps_per_second"] for run in results[side]) for side in pythons]
    if options.peer_python:
        results["ratio"] = round(rates[0] / rates[1], 2)
        print(f"{results['ratio']} times Stable-Baselines3")
    if options.json:
        write(options.json, f"breakout.py --rounds {options.rounds}", results)


if __name__ == "__main__":
    main()
