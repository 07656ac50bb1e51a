"""The rows of `gpu.py`, which starts this file once for each.

A row yields its results as it gets them, and each is written at once.
"""

import dataclasses
import functools
import importlib
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import gpu_choices
import jax
import jax.numpy as jnp
import kernels
import peers
import throughput
from common import read, write
from jax.flatten_util import ravel_pytree
from sides.works import LARGE_WORKS

import purerl
from purerl import fast_paths, programs
from purerl.config.resolve import resolve
from purerl.config.schema import Config
from purerl.run.device import choose_device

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


@dataclasses.dataclass(frozen=True)
class Session:
    out: Path
    rehearsal: bool

    def earlier(self, row: str) -> dict[str, Any]:
        return read(self.out / f"{row}.json")

    def overrides(self, preset: str, own: dict[str, Any], choices: list[str]) -> dict[str, Any]:
        """The row's `own`, a rehearsal's sizes, and what the `choices` make of those."""
        if self.rehearsal:
            own = own | _FEW[gpu_choices.family(preset)] | _TINY
        return gpu_choices.apply(choices, preset, own)


def agreement(session: Session) -> Results:
    """A few rounds on the device with every fast path, against the CPU with none.

    Plain SGD and full float32 products leave rounding as the only difference that is allowed.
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
        gpu_choices.disable([])
        fast = change(config)
        gpu_choices.disable(list(get_args(fast_paths.Name)))
        with jax.default_device(jax.devices("cpu")[0]):
            plain = change(config)
        differences[name] = float(jnp.linalg.norm(fast - plain) / jnp.linalg.norm(plain))
        yield {"differences": differences, "tolerance": TOLERANCE}
    if not all(difference < TOLERANCE for difference in differences.values()):
        sys.exit(f"The device's results differ from the CPU's by {differences}.")


def loop_rate(config: Config, profile: Path | None = None) -> int:
    """Steps a second, once the loop is running."""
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
    """Time each choice against the best so far, then measure afresh with the quicker ones."""
    preset, own = _PRESETS[name]
    earlier = session.earlier(f"{name}-throughput")
    chosen, trials = earlier.get("chosen", []), earlier.get("trials", {})

    def config(choices: list[str]) -> Config:
        return resolve(preset, session.overrides(preset, own, choices))

    best = loop_rate(config(chosen), session.out / "profiles" / name)
    yield {"preset": preset, "loop": best, "chosen": chosen, "trials": trials}
    for choice in [each for each in gpu_choices.CHOICES[name] if each not in trials]:
        rate = loop_rate(config([*chosen, choice]))
        trials[choice] = {"without": best, "with": rate}
        if rate > best:
            chosen, best = [*chosen, choice], rate
        yield {"loop": best, "chosen": chosen, "trials": trials}
    yield throughput.measure(config(chosen))


def missing(peer: str) -> dict[str, str]:
    """A note if the peer cannot be imported."""
    try:
        importlib.import_module(peer)
    except (ImportError, AttributeError) as error:  # the second, where it needs an older jax
        return {"note": f"The peer {peer} was skipped: {error}. See benchmarks/peers.txt."}
    return {}


def priorities(session: Session) -> Results:
    rows, note = 4096 if session.rehearsal else 10**6, missing("flashbax")
    yield {"rows": rows, **kernels.race_priorities(rows, alone=bool(note)), **note}


def in_jax(session: Session) -> Results:
    """Both sides' times include compilation, as in `peers.py`."""
    jax.config.update("jax_enable_compilation_cache", False)
    jax.block_until_ready(jnp.ones((64, 64)) @ jnp.ones((64, 64)))  # neither pays for CUDA's start
    work, note = LARGE_WORKS["in-jax-1024"], missing("rejax")
    if session.rehearsal:
        work = dataclasses.replace(work, seeds=2, steps=2 * work.round, epochs=1)
    ours = peers.one_side("purerl", work, 0)
    rate = round(work.seeds * work.steps / ours["seconds"])
    yield {"seeds": work.seeds, "steps_per_second": rate, "purerl": ours, **note}
    if not note:
        theirs = peers.one_side("rejax", work, 0)
        yield {"rejax": theirs, "ratio": round(theirs["seconds"] / ours["seconds"], 2)}


def learning(name: str, preset: str, own: dict[str, Any], session: Session) -> Results:
    """One seed, from an empty compilation cache, with the quicker choices. Keeps the policy."""
    jax.config.update("jax_enable_compilation_cache", False)
    folder = session.out / "runs" / name
    timed = session.earlier(f"{gpu_choices.family(preset)}-throughput")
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


ROWS: dict[str, Callable[[Session], Results]] = {
    "agreement": agreement,
    "dqn-throughput": functools.partial(breakout_throughput, "dqn"),
    "ppo-throughput": functools.partial(breakout_throughput, "ppo"),
    "priorities": priorities,
    "in-jax": in_jax,
    "pong": functools.partial(learning, "pong", "pong-gpu", {}),
    "breakout": functools.partial(learning, "breakout", "breakout-gpu", {}),
    "nature": functools.partial(
        learning, "nature", "dqn-breakout-nature", {"steps": 10**7, "eval.every": 10**6}
    ),
}


def compile_in_haste() -> None:
    """Compiling takes nearly all of a rehearsal's time."""
    jax.config.update("jax_disable_most_optimizations", True)
    usual = programs.compiler_options
    programs.compiler_options = lambda platform, effort: usual(platform, 0)


def main(name: str, out: str, rehearse: str = "") -> None:
    session = Session(Path(out), bool(rehearse))
    choose_device("cpu" if session.rehearsal else "gpu")
    if session.rehearsal:
        throughput.TURN_SECONDS = 0.02
        compile_in_haste()
    results: dict[str, Any] = {"rehearsal": session.rehearsal, "status": "unfinished"}
    path = session.out / f"{name}.json"
    for more in ROWS[name](session):
        write(path, "gpu.py", results := results | more)
    write(path, "gpu.py", results | {"status": "done"})


if __name__ == "__main__":
    main(*sys.argv[1:])
