"""Measure the time and memory that logging, checkpoints and the doctor add to a run.

    python -m benchmarks.reliability.upkeep time dqn-cartpole-per ppo-lunarlander
    python -m benchmarks.reliability.upkeep memory dqn-cartpole-per ppo-cartpole
    python -m benchmarks.reliability.upkeep replay

`time` runs a preset with TensorBoard on and no evaluations, alternating with a bare loop around
`Trainer.step` that takes the same steps. `memory` watches a run of ten times a preset's length.
`replay` saves and restores a full million-step Atari replay buffer, which needs 8 GB of memory and
of disk.
"""

import argparse
import collections
import gc
import importlib
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import purerl
from benchmarks.common import write
from purerl.config.resolve import resolve
from purerl.loops.checks import size_in_bytes
from purerl.run import hooks, progress, seeds, session
from purerl.store import checkpoints
from purerl.store.folder import RunFolder

KEY = jax.random.key(0)
STEPS, TURNS = {"dqn-cartpole-per": 1_500_000, "ppo-lunarlander": 4_000_000}, 50


def resident() -> int:
    """Return this process's resident memory in bytes."""
    return psutil.Process().memory_info().rss


def time_cost(preset: str, scratch: Path) -> dict[str, Any]:
    """Return the share of a whole run's time that a bare `Trainer` loop would save."""
    config = resolve(preset, {})
    keys = {"steps": STEPS[preset], "agent": config.agent, "loggers": "tensorboard"}
    keys |= {"eval.every": 0, "eval.final_episodes": 1, "stop.eval_return": None}
    trainer = purerl.Trainer(config.agent, config.make_env())
    state, at = trainer.init(seeds.key_for(config.seed, seeds.TRAINING)), 0
    spent: dict[str, float] = collections.defaultdict(float)
    turns: list[tuple[float, float]] = []
    resumed = time.perf_counter()

    def take_turn(row: dict[str, float]) -> None:
        """Advance the bare loop to the step that the run has reached, and time both."""
        nonlocal state, at, resumed
        if row["steps"] - at >= STEPS[preset] / TURNS:
            start = time.perf_counter()
            state, _ = trainer.step(state, (row["steps"] - at) // trainer.steps_per_round)
            jax.block_until_ready(state.train)
            turns.append((start - resumed, (end := time.perf_counter()) - start))
            at, resumed, spent["paused"] = row["steps"], end, spent["paused"] + end - start

    def timed(owner: Any, name: str, part: str) -> Any:
        function = getattr(owner, name)

        def wrapper(*arguments: Any) -> Any:
            start, result = time.perf_counter(), function(*arguments)
            spent[part] += (time.perf_counter() - start) * (len(turns) > 0 and at < last)
            return result

        return mock.patch.object(owner, name, wrapper)

    last = STEPS[preset] * (1 - 1.5 / TURNS)
    clock = mock.Mock(monotonic=lambda: time.monotonic() - spent["paused"])
    with (
        mock.patch.object(progress, "time", clock),  # the run's timers ignore the bare loop
        timed(session, "vital_signs", "doctor"),
        timed(hooks.Doctor, "diagnose", "doctor"),
        timed(session.Session, "save", "checkpoints"),
        timed(hooks.LearningCurve, "after_summary", "curve"),
    ):
        purerl.train(preset, out=scratch / preset, callbacks=take_turn, **keys)
    run, bare = np.array(turns[1:]).T  # the first turn compiles
    parts = {name: round(spent[name] / run.sum(), 4) for name in ("doctor", "checkpoints", "curve")}
    error = (run - bare).std(ddof=1) / len(run) ** 0.5 / run.mean()
    cost = {"cost": round(1 - bare.sum() / run.sum(), 4), "standard_error": round(error, 4)}
    return {"steps": STEPS[preset], "run_seconds": round(run.sum(), 1), **cost, "shares": parts}


def memory_over_time(preset: str, scratch: Path) -> dict[str, Any]:
    """Return the memory in use at each tenth of a run of ten times the preset's length."""
    steps, sizes = 10 * resolve(preset, {}).steps, []
    keys = {"steps": steps, "stop.eval_return": None, "loggers": "tensorboard"}
    keys |= {"checkpoint.every": steps // 20, "out": scratch / preset, "progress": False}
    purerl.train(preset, callbacks=lambda _: sizes.append(resident()), **keys)
    tenths = [sizes[len(sizes) * tenth // 10 - 1] for tenth in range(1, 11)]
    return {"steps": steps, "megabytes_at_each_tenth": [round(size / 1e6) for size in tenths]}


def measured(work: Callable[[], Any]) -> tuple[Any, int, float]:
    """Call `work`, and return its result, the peak resident memory and the seconds."""
    done, sizes, start = threading.Event(), [resident()], time.perf_counter()

    def watch() -> None:
        while not done.wait(0.002):
            sizes.append(resident())

    (watcher := threading.Thread(target=watch)).start()
    try:
        result = jax.block_until_ready(work())
    finally:
        done.set()
        watcher.join()
    return result, max(sizes), time.perf_counter() - start


def replay_memory(scratch: Path) -> dict[str, Any]:
    """Return the time and peak memory of saving and restoring a full Atari replay buffer."""
    config, folder = resolve("dqn-breakout-nature", {}), RunFolder(scratch)
    trainer = purerl.Trainer(config.agent, config.make_env())
    importlib.import_module("orbax.checkpoint")  # no part of the cost
    state = trainer.init(KEY)
    fill = jax.jit(
        lambda x: x + jax.lax.broadcasted_iota(jnp.int32, x.shape, 0).astype(x.dtype) | 1,
        donate_argnums=0,
    )
    frames = jax.block_until_ready(fill(state.replay.frame))
    state, size = (
        state.replace(replay=state.replay.replace(frame=frames)),
        size_in_bytes(state.replay),
    )
    sample = jax.device_get(frames[::97, 0, :8])
    _, *saving = measured(lambda state=state: checkpoints.save(folder, state, False, None, {}))
    del state, frames
    gc.collect()
    state, *restoring = measured(
        lambda: checkpoints.open_newest(folder, lambda found: found.loop_state(trainer, KEY))
    )
    assert (state.replay.frame[::97, 0, :8] == sample).all()
    return {"replay_gigabytes": round(size / 1e9, 2)} | {
        name: {"process_peak_over_replay": round(peak / size, 3), "seconds": round(seconds, 1)}
        for name, (peak, seconds) in (("saving", saving), ("restoring", restoring))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=("time", "memory", "replay"))
    parser.add_argument("presets", nargs="*")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "replay":
            results = replay_memory(Path(scratch))
        else:
            measure = time_cost if options.what == "time" else memory_over_time
            results = {preset: measure(preset, Path(scratch)) for preset in options.presets}
    print(results)
    if options.json:
        write(options.json, " ".join(["upkeep.py", options.what, *options.presets]), results)


if __name__ == "__main__":
    main()
