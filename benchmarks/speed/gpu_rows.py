"""The GPU benchmarks. `benchmarks/gpu.py` starts this module once for each of the `ROWS`.

A row yields its results as it gets them, and each is written to disk at once.
"""

import dataclasses
import functools
import importlib
import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

import purerl
from benchmarks.common import read, write
from benchmarks.libraries.workloads import LARGE_WORKLOADS
from benchmarks.speed import kernels, peers, throughput
from purerl._accel import programs
from purerl.agents.off_policy import OffPolicyAgent
from purerl.config.devices import choose_device
from purerl.config.resolve import resolve
from purerl.config.schema import Config
from purerl.experiments import grid
from purerl.system import fast_paths

Results = Iterator[dict[str, Any]]
TOLERANCE = 0.02  # of the change in the parameters
_PRESETS = {
    "dqn": ("dqn-breakout-nature", {"agent.warmup": 0}),
    "ppo": ("ppo-breakout", {"num_envs": 128, "agent.rollout_length": 32, "lag": 1}),
}
_FEW = {
    "dqn": {
        **{"num_envs": 2, "agent.capacity": 200, "agent.warmup": 4},
        **{"agent.batch_size": 4, "agent.updates_per_step": 1},
    },
    "ppo": {"num_envs": 2, "agent.rollout_length": 4, "agent.epochs": 1, "agent.batch_size": 4},
}
_TINY = {
    **{"agent.torso": "mlp", "agent.widths": [4], "steps": 48, "max_episode_steps": 12},
    **{"eval.every": 24, "eval.episodes": 1, "eval.final_episodes": 1, "eval.num_envs": 1},
    "eval.max_episode_steps": 12,
}
# The alternatives to the defaults that the throughput rows try.
_FOR_BOTH = "two groups", "twice the environments", "two cores reserved", "bfloat16"
CHOICES = {
    "dqn": ("no static_counts", "no packing", *_FOR_BOTH),
    "ppo": ("no slices", "no lag", *_FOR_BOTH),
}
_DISABLED_AT_START = os.environ.get(fast_paths.VARIABLE, "")


def family(preset: str) -> str:
    """Return "dqn" for an off-policy preset and "ppo" for any other, as a key of `CHOICES`."""
    return "dqn" if isinstance(resolve(preset, {}).agent, OffPolicyAgent) else "ppo"


def disable_fast_paths(names: list[str]) -> None:
    """Turn the named fast paths off in this process, and turn the others back on."""
    traced = "static_counts", "cpu_kernels"  # read while tracing, so cached traces go stale
    before = list(map(fast_paths.enabled, traced))
    os.environ[fast_paths.VARIABLE] = " ".join([_DISABLED_AT_START, *names])
    if list(map(fast_paths.enabled, traced)) != before:
        jax.clear_caches()


def apply_choices(choices: list[str], preset: str, own: dict[str, Any]) -> dict[str, Any]:
    """Switch fast paths as `choices` say, and return `own` plus the overrides of `choices`."""
    disable_fast_paths(
        [name[3:] for name in choices if name.startswith("no ") and name != "no lag"]
    )
    more = {}
    if "twice the environments" in choices:
        config = resolve(preset, own)
        more["num_envs"] = 2 * config.num_envs
        if (length := config.agent.rollout_length) % 2 == 0:  # so that a round keeps its size
            more["agent.rollout_length"] = length // 2
    overrides = {
        "no lag": {"lag": 0},
        "two groups": {"env_groups": 2},
        "twice the environments": more,
        "two cores reserved": {"env_options.num_threads": max((os.cpu_count() or 1) - 2, 1)},
        "bfloat16": {"agent.compute_dtype": "bfloat16"},
    }
    return own | {key: value for each in choices for key, value in overrides.get(each, {}).items()}


@dataclasses.dataclass(frozen=True)
class Session:
    """The output folder of one call to `gpu.py`, and whether that call is a dry run."""

    out: Path
    rehearsal: bool

    def earlier(self, row: str) -> dict[str, Any]:
        """Return the results that `row` has written so far."""
        return read(self.out / f"{row}.json")

    def overrides(self, preset: str, own: dict[str, Any], choices: list[str]) -> dict[str, Any]:
        """Return the overrides `own`, shrunk for a dry run, with `choices` applied."""
        if self.rehearsal:
            own = own | _FEW[family(preset)] | _TINY
        return apply_choices(choices, preset, own)


def agreement(session: Session) -> Results:
    """Compare a few rounds of learning on the GPU with the same rounds on the CPU.

    The GPU has every fast path on and the CPU none. With plain SGD and full float32 matmuls, the
    parameters should differ only by rounding.
    """

    def change(config: Config) -> Any:
        with config.make_env() as env, jax.default_matmul_precision("highest"):
            trainer = purerl.Trainer(config.agent, env, lag=1)
            first = trainer.init(jax.random.key(0))
            trained, _ = trainer.step(first, 7)
        before, after = (ravel_pytree(state.train.params)[0] for state in (first, trained))
        return jax.device_get(after - before)

    differences = {}
    for name, (preset, own) in _PRESETS.items():
        own = own | _FEW[name] | {"agent.optimizer": {"type": "sgd"}, "agent.learning_rate": 0.01}
        config = resolve(preset, own | {"agent.widths": [16]} if session.rehearsal else own)
        disable_fast_paths([])
        fast = change(config)
        # The plain shuffle draws other minibatches, so both sides keep the sorted one.
        disable_fast_paths([name for name in get_args(fast_paths.Name) if name != "sorted_shuffle"])
        with jax.default_device(jax.devices("cpu")[0]):
            plain = change(config)
        differences[name] = float(jnp.linalg.norm(fast - plain) / jnp.linalg.norm(plain))
        yield {"differences": differences, "tolerance": TOLERANCE}
    if not all(difference < TOLERANCE for difference in differences.values()):
        sys.exit(f"The device's results differ from the CPU's by {differences}.")


def loop_rate(config: Config, profile: Path | None = None) -> int:
    """Return the training steps a second after compilation, and save a profile if asked to."""
    with config.make_env() as env:
        trainer = purerl.Trainer(config.agent, env, lag=config.lag)
        state, _ = jax.block_until_ready(trainer.step(trainer.init(jax.random.key(0)), 2))
        state, rounds = throughput.rounds_per_call(trainer, state)

        def step() -> Any:
            nonlocal state
            state, _ = trainer.step(state, rounds)
            return state.train

        if profile:
            with jax.profiler.trace(profile):
                jax.block_until_ready(step())
        steps = rounds * trainer.steps_per_round
        return round(statistics.median(throughput.rate(step, steps) for _ in range(3)))


def breakout_throughput(name: str, session: Session) -> Results:
    """Try each of the `CHOICES`, keep the ones that are faster, and measure the throughput."""
    preset, own = _PRESETS[name]
    earlier = session.earlier(f"{name}-throughput")
    chosen, trials = earlier.get("chosen", []), earlier.get("trials", {})

    def config(choices: list[str]) -> Config:
        return resolve(preset, session.overrides(preset, own, choices))

    best = loop_rate(config(chosen), session.out / "profiles" / name)
    yield {"preset": preset, "loop": best, "chosen": chosen, "trials": trials}
    for choice in [each for each in CHOICES[name] if each not in trials]:
        rate = loop_rate(config([*chosen, choice]))
        trials[choice] = {"without": best, "with": rate}
        if rate > best:
            chosen, best = [*chosen, choice], rate
        yield {"loop": best, "chosen": chosen, "trials": trials}
    yield throughput.measure(config(chosen))


def note_if_missing(peer: str) -> dict[str, str]:
    """Return a note that says so if the library `peer` cannot be imported, or else nothing."""
    try:
        importlib.import_module(peer)
    except (ImportError, AttributeError) as error:  # AttributeError if it needs an older jax
        return {"note": f"The peer {peer} was skipped: {error}. See benchmarks/peers.txt."}
    return {}


def priorities(session: Session) -> Results:
    """Time prioritised sampling and updates on a million rows, against Flashbax."""
    rows, note = 4096 if session.rehearsal else 10**6, note_if_missing("flashbax")
    yield {"rows": rows, **kernels.race_priorities(rows, alone=bool(note)), **note}


def in_jax(session: Session) -> Results:
    """Time 1,024 seeds of PPO on in-JAX CartPole against Rejax, compilation included."""
    jax.config.update("jax_enable_compilation_cache", False)
    jax.block_until_ready(jnp.ones((64, 64)) @ jnp.ones((64, 64)))  # neither pays for CUDA's start
    work, note = LARGE_WORKLOADS["in-jax-1024"], note_if_missing("rejax")
    if session.rehearsal:
        work = dataclasses.replace(work, seeds=2, steps=2 * work.round, epochs=1)
    ours = peers.one_side("purerl", work, 0)
    rate = round(work.seeds * work.steps / ours["seconds"])
    yield {"seeds": work.seeds, "steps_per_second": rate, "purerl": ours, **note}
    if not note:
        theirs = peers.one_side("rejax", work, 0)
        yield {"rejax": theirs, "ratio": round(theirs["seconds"] / ours["seconds"], 2)}


def learning(name: str, preset: str, own: dict[str, Any], session: Session) -> Results:
    """Train one seed of a preset with the faster choices, and export its policy.

    The compilation cache is off, so the time includes compilation.
    """
    jax.config.update("jax_enable_compilation_cache", False)
    folder = session.out / "runs" / name
    timed = session.earlier(f"{family(preset)}-throughput")
    chosen = session.earlier(name).get("chosen", timed.get("chosen", []))
    overrides = session.overrides(preset, own, chosen)
    yield {"preset": preset, "overrides": overrides, "chosen": chosen}
    if (folder / "config.yaml").exists():
        run = purerl.resume(folder)
    else:
        run = purerl.train(preset, out=folder, **overrides)
    run.export(session.out / f"{name}.npz", half=True)
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    keys = "steps", "seconds", "eval_return_mean"
    curve = [[round(row[key], 1) for key in keys] for row in rows if keys[-1] in row]
    yield {"summary": run.summary, "curve": curve}


def atari_5(session: Session) -> Results:
    """Train one seed of `atari-gpu` on each game of Atari-5, and give that estimate.

    The five runs share the GPU, since one alone leaves a third of the host's cores idle.
    """
    folder, games = session.out / "runs/atari-5", grid.atari_suite("atari-5")
    overrides = session.overrides("atari-gpu", {}, [])
    runs = {env: overrides | {"env": f"ALE/{env}"} for env in games}
    purerl.sweep("atari-gpu", runs, out=folder, gpus=0 if session.rehearsal else 1 / len(games))
    finished = {env: purerl.load(folder / env) for env in games}
    for env, run in finished.items():
        run.export(session.out / f"{env}.npz", half=True)
    summaries = {env: run.summary for env, run in finished.items()}
    scores = {env: summary["return_mean"] for env, summary in summaries.items()}
    yield {"games": summaries, "atari_5": grid.atari_5(scores)}


ROWS: dict[str, Callable[[Session], Results]] = {
    "agreement": agreement,
    "dqn-throughput": functools.partial(breakout_throughput, "dqn"),
    "ppo-throughput": functools.partial(breakout_throughput, "ppo"),
    "priorities": priorities,
    "in-jax": in_jax,
    "pong": functools.partial(learning, "pong", "pong-gpu", {}),
    "breakout": functools.partial(learning, "breakout", "breakout-gpu", {}),
    "atari-5": atari_5,
    "nature": functools.partial(
        learning, "nature", "dqn-breakout-nature", {"steps": 10**7, "eval.every": 10**6}
    ),
}


def skip_optimizations() -> None:
    """Turn XLA's optimisations off, since compilation takes nearly all of a dry run's time."""
    jax.config.update("jax_disable_most_optimizations", True)
    usual = programs.compiler_options
    programs.compiler_options = lambda *given: usual(*given) | {"xla_backend_optimization_level": 0}


def main(name: str, out: str, rehearse: str = "") -> None:
    session = Session(Path(out), bool(rehearse))
    choose_device("cpu" if session.rehearsal else "gpu")
    if session.rehearsal:
        throughput.TURN_SECONDS = 0.02
        skip_optimizations()
    results: dict[str, Any] = {"rehearsal": session.rehearsal, "status": "unfinished"}
    path = session.out / f"{name}.json"
    for more in ROWS[name](session):
        write(path, "gpu.py", results := results | more)
    write(path, "gpu.py", results | {"status": "done"})


if __name__ == "__main__":
    main(*sys.argv[1:])
