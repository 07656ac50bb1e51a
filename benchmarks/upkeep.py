"""What keeping a run costs, in time and in memory.

    python benchmarks/upkeep.py time dqn-cartpole-per ppo-lunarlander --json result.json
    python benchmarks/upkeep.py memory dqn-cartpole-per ppo-cartpole --json result.json
    python benchmarks/upkeep.py replay --json result.json

`time` runs a preset with TensorBoard on and no evaluations, and the same steps in a bare loop
around `Trainer.step`, in turns. `memory` watches a run of ten times a preset's length. `replay`
saves and restores a full million-step Atari replay, which needs 8 GB of memory and of disk.
"""

import argparse
import gc
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from common import write

import purerl
from purerl.loops.memory import size_in_bytes
from purerl.store import checkpoints, trees
from purerl.store.folder import RunFolder
from purerl.store.resolve import resolve

KEY = jax.random.key(0)
SECONDS, TURNS = 60, 3


def resident() -> int:
    return psutil.Process().memory_info().rss


def time_cost(preset: str, scratch: Path) -> dict[str, Any]:
    config = resolve(preset, {})
    trainer = purerl.Trainer(config.agent, config.make_env())

    def bare(steps: int) -> float:
        state = jax.block_until_ready(trainer.step(trainer.init(KEY), 2)[0])
        rounds, start = steps // trainer.steps_per_round, time.perf_counter()
        jax.block_until_ready(trainer.step(state, rounds)[0].train)
        return rounds * trainer.steps_per_round / (time.perf_counter() - start)

    def kept(steps: int, turn: int) -> tuple[float, float]:
        """Steps a second with everything counted, and the share of time outside `Trainer.step`."""
        quiet = {"eval.every": 0, "stop.eval_return": None, "eval.final_episodes": 1}
        keys = quiet | {"steps": steps, "agent": config.agent, "loggers": "tensorboard"}
        run = purerl.Run(preset, out=scratch / f"{preset}-{turn}", progress=False, **keys)
        history = run.fit(2 * trainer.steps_per_round).fit(steps).history  # the first compiles
        training = history["steps"] / history["steps_per_second"]
        spent = [
            column[-1] - column[2] for column in (history["steps"], history["seconds"], training)
        ]
        return spent[0] / spent[1], 1 - spent[2] / spent[1]

    steps = int(SECONDS * bare(config.steps // 4))
    turns = [(bare(steps), *kept(steps, turn)) for turn in range(TURNS)]
    return {
        "steps": steps,
        "bare_steps_per_second": [round(turn[0]) for turn in turns],
        "run_steps_per_second": [round(turn[1]) for turn in turns],
        "ratio": round(statistics.median(turn[1] / turn[0] for turn in turns), 3),
        "share_outside_the_train_step": [round(turn[2], 4) for turn in turns],
    }


def memory_over_time(preset: str, scratch: Path) -> dict[str, Any]:
    steps, sizes = 10 * resolve(preset, {}).steps, []
    keys = {"steps": steps, "stop.eval_return": None, "loggers": "tensorboard"}
    keys |= {"checkpoint.every": steps // 20, "out": scratch / preset, "progress": False}
    purerl.train(preset, callbacks=lambda _: sizes.append(resident()), **keys)
    tenths = [sizes[len(sizes) * tenth // 10 - 1] for tenth in range(1, 11)]
    return {"steps": steps, "megabytes_at_each_tenth": [round(size / 1e6) for size in tenths]}


def measured(work: Callable[[], Any]) -> tuple[Any, int, float]:
    """The result, the most resident memory meanwhile, and the seconds."""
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
    config, folder = resolve("dqn-breakout-nature", {}), RunFolder(scratch)
    trainer = purerl.Trainer(config.agent, config.make_env())
    trees.import_orbax()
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
