"""What the pipelined loop itself costs, with a simulator and a learner that only wait.

    python benchmarks/overlap.py --json result.json

There are 128 environments. With no waits, the calling thread's time is the host's own. With waits,
a loop that overlaps the two parts well is almost as quick as the slower one alone.

The learner waits on the device's queue, once for each step. Without `learner_thread`, a CPU has
one queue for acting and learning, as a GPU has.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from common import write
from jax.experimental.buffer_callback import buffer_callback

import purerl
from purerl.distributions import Categorical
from purerl.envs import staging
from purerl.envs.host import HostEnv, HostState
from purerl.optimizers import RMSProp
from purerl.types import Array, Spec, TimeStep

ENVS, TURNS, RATIOS = 128, 5, (0.5, 1, 2)
STEP_SECONDS = 0.0064  # envpool's on 16 cores


class Waiting(HostEnv):
    """Each step is ready so many `seconds` after it was sent."""

    name = simulator = "waiting"

    def __init__(self, seconds: float, side: int) -> None:
        shape, self.num_envs, self._seconds = (4, side, side), ENVS, seconds
        self.spec = Spec.with_choices(4, obs_shape=shape, obs_dtype="uint8", frames=4)
        obs, ones = np.zeros((ENVS, *shape), np.uint8), np.ones(ENVS, np.float32)
        self._timestep = TimeStep(obs, ones, ones, ones < 0, {"raw_reward": ones})

    def _start(self, seeds: list[int]) -> tuple[HostState, TimeStep]:
        return HostState(self), self._timestep

    def send(self, state: HostState, action: Any) -> Callable[[], Any]:
        self._checked(np.asarray(action))
        ready = time.perf_counter() + self._seconds

        def wait() -> Any:
            if (left := ready - time.perf_counter()) > 0:
                time.sleep(left)
            return state, self._timestep

        return wait


class Blind(nn.Module):
    """As many arrays as Nature's network has, and next to no arithmetic."""

    policy: bool

    @nn.compact
    def __call__(self, obs: Array) -> Any:
        x = obs[:, -1, 0, :4].astype(jnp.float32)
        for _ in range(5):
            x = nn.Dense(4)(x)
        return (Categorical(x), x[:, 0]) if self.policy else x


class Sleeper:
    """The learner's wait, which adds up how long it really took."""

    seconds = total = 0.0

    def __call__(self, context: Any, result: Any, updates: Any, row: Any) -> None:
        start = time.perf_counter()
        time.sleep(self.seconds)
        np.asarray(result)[...] = np.asarray(updates)
        self.total += time.perf_counter() - start


def dqn(kind: type[purerl.DQN] = purerl.DQN) -> purerl.DQN:
    nature = {"optimizer": RMSProp(centered=True), "batch_size": 32}
    return kind(network=Blind(False), capacity=1024, warmup=0, **nature)


def waiting_agent(name: str, sleeper: Sleeper) -> purerl.Agent:
    """Its learning is a scan of waits, one for each step of a rollout, and no arithmetic."""

    class Slow({"dqn": purerl.DQN, "ppo": purerl.PPO}[name]):
        def learn(self, state: Any, replay: Any, rollout: Any, key: Array) -> Any:
            from purerl.control import update_scan  # an earlier release has none

            def wait(updates: Array, row: Array) -> tuple[Array, Array]:
                call = buffer_callback(sleeper, jax.ShapeDtypeStruct((), updates.dtype))
                return staging.stage(call, updates, row) + 1, row

            updates, _ = update_scan(wait, state.updates, jnp.arange(self.rollout_length))
            return state.replace(updates=updates), replay, {}

    return Slow(network=Blind(True), rollout_length=32) if name == "ppo" else dqn(Slow)


def running(agent: purerl.Agent, env: Waiting) -> Callable[[int], None]:
    """A function that takes so many more rounds."""
    trainer = purerl.Trainer(agent, env, lag=1)
    state = trainer.init(jax.random.key(0))

    def step(rounds: int) -> None:
        nonlocal state
        state, _ = jax.block_until_ready(trainer.step(state, rounds))

    step(3)
    return step


def host_milliseconds() -> dict[str, float]:
    """The calling thread's own time for a round of DQN, by the rounds in a call to `step`."""
    step = running(dqn(), Waiting(0, side=84))

    def turn(rounds: int) -> float:
        start = time.thread_time()
        for _ in range(100 // rounds):
            step(rounds)
        return (time.thread_time() - start) / 100 * 1e3

    return {str(n): round(statistics.median(turn(n) for _ in range(TURNS)), 3) for n in (100, 1)}


def shares(name: str) -> dict[str, float]:
    """The slower part's time over the loop's, by the learner's time over the simulator's."""
    steps, rounds = (32, 2) if name == "ppo" else (1, 50)
    sleeper = Sleeper()
    # Frames of 4 × 4 leave the CPU, which stands in for the device, nothing to copy.
    step = running(waiting_agent(name, sleeper), Waiting(STEP_SECONDS, side=4))

    def turn(ratio: float) -> float:
        sleeper.seconds, sleeper.total = ratio * STEP_SECONDS, 0
        start = time.perf_counter()
        step(rounds)
        return max(rounds * steps * STEP_SECONDS, sleeper.total) / (time.perf_counter() - start)

    return {str(r): round(statistics.median(turn(r) for _ in range(TURNS)), 3) for r in RATIOS}


def in_a_process(what: str, **variables: str) -> dict[str, float]:
    command = [sys.executable, __file__, "--measure", what]
    result = json.loads(subprocess.check_output(command, env=os.environ | variables))
    print(what, variables, result, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--earlier", help="a checkout of an earlier release, to time beside this")
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if what := options.measure:
        print(json.dumps(host_milliseconds() if what == "host" else shares(what)))
        return
    host = {
        "As it is": in_a_process("host"),
        "Without `packing`": in_a_process("host", PURERL_DISABLE="packing"),
    }
    if options.earlier:
        host["The earlier release"] = in_a_process("host", PYTHONPATH=options.earlier)
    loops = {
        "DQN": in_a_process("dqn"),
        "PPO, learning on a thread, as on a CPU": in_a_process("ppo"),
        "PPO, learning in slices, as on a GPU": in_a_process(
            "ppo", PURERL_DISABLE="learner_thread"
        ),
        "PPO, with neither": in_a_process("ppo", PURERL_DISABLE="learner_thread,slices"),
    }
    if options.json:
        write(options.json, "overlap.py", {"host_milliseconds": host, "shares": loops})


if __name__ == "__main__":
    main()
