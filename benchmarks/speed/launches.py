"""Count the host's kernel launches and waits on a GPU, by compiling the Atari presets for an H100.

    pip install ".[cuda]"
    python -m benchmarks.speed.launches [PRESET...] --json result.json

It needs no GPU. Nothing is executed, so it gives counts and memory, but no times.

The counts come from the list of thunks (runtime operations) that XLA dumps. A command buffer is one
CUDA graph, whatever it holds. Outside a graph, each iteration of a loop launches its body again,
and the host waits for the device at each branch and at each test of a loop of unknown length.
"""

import argparse
import collections
import os
import re
import tempfile
import types
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks.common import read, write
from purerl import TimeStep, Trainer
from purerl._accel import programs
from purerl.config import list_presets, yaml_io
from purerl.config.resolve import resolve
from purerl.envs.base import Env
from purerl.envs.ids import atari_game
from purerl.loops import collecting, overlap
from purerl.loops.devices import Devices
from purerl.loops.packing import unpack
from purerl.loops.pipelined import Pipelined
from purerl.system import fast_paths

# An H100 SXM, from NVIDIA's data sheet, as XLA's `GpuTargetConfigProto`.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
dnn_version_info { major: 9 minor: 19 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  driver_version: "13.0.0"  runtime_version: "13.0.0"  dnn_version: "9.19.0"
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
# A stand-in with the attributes that purerl reads from the current device.
_GPU = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 85 * 10**9})
Counts = collections.Counter[str]


class Thunk(NamedTuple):
    """One runtime operation. `parts` has a loop's `condition` and `body`, or each branch."""

    number: int
    kind: str
    parts: dict[str, list["Thunk"]]


def parse(listing: str) -> list[Thunk]:
    """Parse XLA's indented listing of thunks into a tree."""
    top: dict[str, list[Thunk]] = {}
    stack, label = [(-1, top)], ""
    for line in listing.splitlines():
        if found := re.fullmatch(r"\s*(\w+):\s*", line):
            label = found[1]
        elif found := re.match(r"( *)(\d+): k(\w+)", line):
            depth, thunk = len(found[1]), Thunk(int(found[2]), found[3], {})
            while stack[-1][0] >= depth:
                stack.pop()
            parts = stack[-1][1]
            parts.setdefault(label or next(reversed(parts), ""), []).append(thunk)
            stack.append((depth, thunk.parts))
            label = ""
    return top[""]


def known_trip_counts(metadata: str, program: str) -> dict[int, int]:
    """Return the iteration count of each loop that has a static one, by thunk number."""
    turns = dict(re.findall(r'%(\S+) = .* while\(.*"known_trip_count":\{"n":"(\d+)"', program))
    names = re.findall(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)', metadata)
    return {int(number): int(turns[name]) for name, number in names if name in turns}


def count(thunks: list[Thunk], turns: dict[int, int]) -> Counts:
    """Count the `launches` and `waits` in `thunks`. A loop of unknown length counts once."""
    total = Counts()
    for thunk in thunks:
        parts = {name: count(part, turns) for name, part in thunk.parts.items()}
        if thunk.kind == "While" and thunk.number in turns:
            total += times(turns[thunk.number], parts["body"])
        elif thunk.kind == "While":
            total += parts["body"] + times(2, parts["condition"] + Counts(waits=1))
        elif thunk.kind == "Conditional":
            total += max(parts.values(), key=Counts.total) + Counts(waits=1)
        elif thunk.kind == "CommandBuffer" or not parts:
            total["launches"] += 1
        else:
            total += sum(parts.values(), Counts())
    return total


def times(factor: int, counts: Counts) -> Counts:
    """Return `counts` with every count multiplied by `factor`."""
    return Counts({name: factor * value for name, value in counts.items()})


class Compiler:
    """Compiles programs for an H100, each distinct program once."""

    def __init__(self) -> None:
        machine = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
        self.device, self._known = machine.devices[0], {}

    def __call__(self, program: programs.Program, *arguments: Any) -> tuple[Any, Counts]:
        """Return the program's output shapes and its counts, with its memory as `bytes`."""
        there = jax.sharding.make_single_device_sharding(self.device)

        def placed(x: Any) -> Any:
            if not isinstance(x, jax.ShapeDtypeStruct):
                return x
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there, weak_type=x.weak_type)

        lowered = program.usual.lower(*jax.tree.map(placed, arguments))
        options = programs.compiler_options("gpu") | {"xla_gpu_autotune_level": 0}
        if (key := (lowered.as_text(), *options)) not in self._known:
            with tempfile.TemporaryDirectory() as dump:
                compiled = lowered.compile(options | {"xla_dump_to": dump})
                # The last by name is the listing after the passes that make graphs, if any ran.
                listing, metadata = (
                    max(Path(dump).glob(f"*.thunk_{name}*.txt")).read_text()
                    for name in ("sequence", "metadata")
                )
            counts = count(parse(listing), known_trip_counts(metadata, compiled.as_text()))
            memory = compiled.memory_analysis()
            held = memory.argument_size_in_bytes + memory.output_size_in_bytes
            counts["bytes"] = held + memory.temp_size_in_bytes - memory.alias_size_in_bytes
            counts["arrays"] = len(jax.tree.leaves((lowered.args_info, lowered.out_info)))
            self._known[key] = counts
        return lowered.out_info, self._known[key]


def learning_calls(
    build: Compiler, length: int, agent: Any, learning: overlap.Learning, *rest: Any
) -> list[Counts]:
    """Return the counts of each call that learning from a rollout of `length` steps makes."""
    (collected, rollout), calls = rest, []
    if length > 1 and jax.eval_shape(unpack, agent)[0]._refreshes:
        rollout, counts = build(overlap.refresh, agent, learning.train, collected, rollout)
        calls.append(counts)
    arguments = agent, learning._replace(replay=None), learning.replay, collected, rollout
    if length == 1 or overlap.before_scan.usual.eval_shape(*arguments) is None:
        return [*calls, build(overlap.learn, *arguments)[1]]
    scan, before = build(overlap.before_scan, *arguments)
    _, each = build(overlap.scan_slice, scan.replace(progress=None), scan.progress)
    _, after = build(overlap.after_scan, *arguments, scan.progress)
    return [*calls, before, *[each] * scan.slices, after]


def measure(preset: str, build: Compiler) -> dict[str, Any]:
    """Return the launches, waits and memory of one round of a preset's training."""
    config = resolve(preset, {})
    agent, length = config.agent, config.agent.rollout_length
    with config.make_env() as env:
        spec, shapes = env.spec, ShapesOnly(env)
    # From here on, whatever asks for the device in use is told of the H100.
    with mock.patch.object(jax, "local_devices", return_value=[_GPU]):
        trainer = Trainer(agent, shapes, lag=config.lag)
        state = jax.eval_shape(trainer.init, jax.random.key(0))
        own, learning, collected = jax.eval_shape(lambda *x: packed(*x, shapes), agent, state)
        acting = own, learning.train, collected
        (buffer, _), _ = build(collecting.begin, *acting, 0, 1)
        step, _ = collecting.rows_for(spec, shapes.timestep).blank(shapes.num_envs)
        step = jax.ShapeDtypeStruct(step.shape, step.dtype)
        later = [build(collecting.act_step, *acting, buffer, step)[1] for _ in range(length - 1)]
        ((_, rollout), _), turn = build(collecting.finish_and_begin, *acting, [step], buffer)
        learner = build, length * trainer.lag or 1, own, learning, collected, rollout
        calls = learning_calls(*learner)
        with mock.patch.dict(os.environ, {fast_paths.VARIABLE: "cuda_graphs"}):
            plain = sum(learning_calls(*learner), Counts())
    learnt, acted = sum(calls, Counts()), sum(later, turn)
    steps = trainer.steps_per_round
    if hasattr(agent, "epochs"):
        updates = agent.epochs * -(-steps // agent.batch_size)
    else:
        updates = round(agent.updates_per_step * steps)
    return {
        "steps": steps,
        "updates": updates,
        "learning": {name: learnt[name] for name in ("launches", "waits")},
        "learning_without_graphs": {name: plain[name] for name in ("launches", "waits")},
        "acting": {name: acted[name] for name in ("launches", "waits")},
        "calls": len(calls) + length,
        "arrays": learnt["arrays"] + acted["arrays"],
        "megabytes": round(max(each["bytes"] for each in (*calls, *later, turn)) / 1e6),
    }


class ShapesOnly(Env):
    """An environment with the same shapes as `env`, which returns zeros and simulates nothing."""

    def __init__(self, env: Env) -> None:
        self.name, self.spec, self.num_envs = env.name, env.spec, env.num_envs
        zeros = np.zeros(env.num_envs, np.float32)
        obs = np.zeros((env.num_envs, *env.spec.obs_shape), env.spec.obs_dtype)
        self.timestep = TimeStep(obs, zeros, zeros, zeros > 0, {"raw_reward": zeros})

    def reset(self, key: Any) -> tuple[None, TimeStep]:
        return None, self.timestep

    def step(self, state: Any, action: Any) -> tuple[None, TimeStep]:
        return None, self.timestep


def packed(agent: Any, state: Any, env: Env) -> Any:
    """Return the agent, learner state and collector state as the pipelined loop packs them."""
    loop = Pipelined(env, 1, Devices(), deterministic=False)
    own, train, collected, _ = loop.carried(agent, state)
    return own, overlap.Learning(train, loop.no_totals(agent, state), state.replay), collected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("presets", nargs="*", help="by default, all of Atari's")
    parser.add_argument("--json", type=Path, help="where to write; other presets stay in the file")
    options = parser.parse_args()
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # they would ask a driver for its version
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # a cache hit dumps no listing
    files = list_presets().items()
    atari = [name for name, path in files if atari_game(yaml_io.read(path)["env"])]
    build, results = Compiler(), read(options.json).get("presets", {})
    for preset in options.presets or atari:
        results[preset] = measure(preset, build)
        print(preset, results[preset], flush=True)
        if options.json:
            write(options.json, "launches.py", {"presets": results})


if __name__ == "__main__":
    main()
