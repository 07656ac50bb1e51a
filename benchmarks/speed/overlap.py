"""Measure the pipelined loop's overhead, and how well it overlaps simulation with learning.

    python -m benchmarks.speed.overlap --json result.json

The simulator (128 environments) and the learner only sleep. With no sleep, the calling thread's
time is the loop's overhead. With sleep, a loop that overlaps the two well is almost as fast as the
slower one alone.

The learner sleeps on the device's queue, once for each step. Without `learner_thread`, a CPU has
one queue for acting and learning, as a GPU has.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from timeit import timeit
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import purerl
from benchmarks.common import write
from purerl._accel.cpu import builder, ffi
from purerl.distributions import Categorical
from purerl.envs.host import HostEnv, HostState
from purerl.optimizers import RMSProp
from purerl.types import Array, Spec, TimeStep

ENVS, STEPS, TURNS, RATIOS = 128, 128, 5, (0.5, 1, 2)
STEP_SECONDS = 0.0064  # the assumed time of an envpool step on 16 cores
# For each case: the frames' side in pixels, and the rounds in one call to `Trainer.step`.
CASES = {"atari": (84, 100), "small": (4, 100), "single": (84, 1)}


class WaitingEnv(HostEnv):
    """An environment whose steps return constant frames after a delay of `seconds`."""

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


class TinyNetwork(nn.Module):
    """A network with as many arrays as the Nature DQN network, but almost no arithmetic."""

    policy: bool

    @nn.compact
    def __call__(self, obs: Array) -> Any:
        x = obs[:, -1, 0, :4].astype(jnp.float32)
        for _ in range(5):
            x = nn.Dense(4)(x)
        return (Categorical(x), x[:, 0]) if self.policy else x


def device_wait(microseconds: Array) -> Array:
    """Block the device's queue for so many microseconds, and return that number.

    A GPU never blocks the calling thread. A CPU does if a program calls back to Python or has under
    1,000 operations, so this function sleeps in C and then compares 2,000 numbers.
    """

    def body(code: builder.Builder, buffers: list[Any], *_: Any) -> None:
        duration = code.load(buffers[0], typ=builder.INT32)
        code.call_named("usleep", builder.INT32, duration)
        code.store(duration, buffers[1])

    ffi.register("wait", 1, 1, body)
    waited = jax.ffi.ffi_call("wait", jax.ShapeDtypeStruct((1,), jnp.int32))(microseconds[None])
    return jnp.maximum(waited, jnp.arange(-2000, 0)).max()


def dqn(kind: type[purerl.DQN] = purerl.DQN) -> purerl.DQN:
    nature = {"optimizer": RMSProp(centered=True), "batch_size": 32}
    return kind(
        network=TinyNetwork(False), capacity=1024, warmup=0, **nature
    ).without_task_defaults()


def waiting_agent(name: str) -> purerl.Agent:
    """Return a DQN or PPO agent whose `learn` only sleeps, once for each step of a rollout."""

    class Slow({"dqn": purerl.DQN, "ppo": purerl.PPO}[name]):
        microseconds: int = 0

        def learn(self, state: Any, replay: Any, rollout: Any, key: Array) -> Any:
            def wait(duration: Array, row: Array) -> tuple[Array, Array]:
                return device_wait(duration), row

            duration = jnp.int32(self.microseconds)
            duration, _ = (state.update_scan or jax.lax.scan)(
                wait, duration, jnp.arange(self.rollout_length)
            )
            return state.replace(updates=state.updates + jnp.sign(duration)), replay, {}

    if name == "dqn":
        return dqn(Slow)
    return Slow(network=TinyNetwork(True), rollout_length=32).without_task_defaults()


def running(agent: purerl.Agent, env: WaitingEnv) -> Callable[[int], None]:
    """Start a trainer, and return a function that runs it for a given number of rounds."""
    trainer = purerl.Trainer(agent, env, lag=1)
    state = trainer.init(jax.random.key(0))

    def step(rounds: int) -> None:
        nonlocal state
        state, _ = jax.block_until_ready(trainer.step(state, rounds))

    step(3)
    step(3)  # only now does a call begin with a rollout pending
    return step


def serve_host_times() -> None:
    """Read names of `CASES` from stdin, and print the calling thread's ms per round for each."""
    steps = {side: running(dqn(), WaitingEnv(0, side)) for side in (84, 4)}
    print("ready", flush=True)
    for line in sys.stdin:
        side, rounds = CASES[line.strip()]
        start = time.thread_time()
        for _ in range(100 // rounds):
            steps[side](rounds)
        print((time.thread_time() - start) / 100 * 1e3, flush=True)


def host_milliseconds(ways: dict[str, dict[str, str]]) -> dict[str, dict[str, float]]:
    """Return the median host time per round, under each set of environment variables in `ways`.

    Each set has its own process. They are timed alternately, since a machine's speed drifts.
    """
    with contextlib.ExitStack() as stack:
        command = [sys.executable, "-m", __spec__.name, "--measure", "host"]
        servers: dict[str, Any] = {
            way: stack.enter_context(
                subprocess.Popen(
                    command,
                    env=os.environ | variables,
                    text=True,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                )
            )
            for way, variables in ways.items()
        }
        for server in servers.values():
            server.stdout.readline()
        times: dict[str, Any] = {way: {case: [] for case in CASES} for way in ways}
        for _, case, way in itertools.product(range(3 * TURNS), CASES, ways):
            print(case, file=servers[way].stdin, flush=True)
            times[way][case].append(float(servers[way].stdout.readline()))
    return {
        way: {case: round(statistics.median(turns), 3) for case, turns in cases.items()}
        for way, cases in times.items()
    }


def shares(name: str) -> dict[str, float]:
    """Return the slower part's time divided by the loop's, for each learner-to-simulator ratio.

    Simulator and learner are timed alone too, since every sleep overruns a little.
    """
    agent = waiting_agent(name)
    # Frames of 4 × 4 leave the CPU, which stands in for the device, nothing to copy.
    env, actions = WaitingEnv(STEP_SECONDS, side=4), np.zeros(ENVS, np.int32)
    waits = jax.jit(lambda each: jax.lax.fori_loop(0, STEPS, lambda _, x: device_wait(x), each))
    waits(0).block_until_ready()

    def share(ratio: float) -> float:
        microseconds = round(ratio * STEP_SECONDS * 1e6)
        step = running(agent.replace(microseconds=microseconds), env)

        def turn() -> float:
            simulator = timeit(lambda: env.send(HostState(env), actions)(), number=STEPS)
            learner = timeit(lambda: waits(microseconds).block_until_ready(), number=1)
            loop = timeit(lambda: step(STEPS // agent.rollout_length), number=1)
            return max(simulator, learner) / loop

        return round(statistics.median(turn() for _ in range(TURNS)), 3)

    return {str(ratio): share(ratio) for ratio in RATIOS}


def in_a_process(what: str, **variables: str) -> dict[str, float]:
    """Return the result of `shares(what)`, run in a subprocess with these variables set."""
    command = [sys.executable, "-m", __spec__.name, "--measure", what]
    result = json.loads(subprocess.check_output(command, env=os.environ | variables))
    print(what, variables, result, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=Path, help="where to write the results")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure == "host":
        return serve_host_times()
    if options.measure:
        return print(json.dumps(shares(options.measure)))
    ways = {"Default": {}, "Without `packing`": {"PURERL_DISABLE": "packing"}}
    print(host := host_milliseconds(ways), flush=True)
    overlaps = {
        "DQN": in_a_process("dqn"),
        "PPO, learning on a thread, as on a CPU": in_a_process("ppo"),
        "PPO, learning in slices, as on a GPU": in_a_process(
            "ppo", PURERL_DISABLE="learner_thread"
        ),
        "PPO, with neither": in_a_process("ppo", PURERL_DISABLE="learner_thread,slices"),
    }
    if options.json:
        write(options.json, "overlap.py", {"host_milliseconds": host, "shares": overlaps})


if __name__ == "__main__":
    main()
