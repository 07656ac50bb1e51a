"""Score learning from data: cloning, offline RL, going on in a simulator, and what it costs.

    python -m benchmarks.scores.offline PART... --seeds 0-2

`demonstrations` needs `--imitation`, a clone of HumanCompatibleAI/imitation. `d3rlpy` and `speed`
need `--d3rlpy`, the Python of an environment that has it. Runs and data are kept in `--folder`.
Each result is added to `benchmarks/results/scores/offline.json` as it ends, and one that is there
already is skipped.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import purerl
from benchmarks.common import ROOT
from benchmarks.scores.defaults import random_play
from benchmarks.scores.parts import Cases, main, named, trained
from benchmarks.scores.recorded import MEDIUM, SEED, TEACHERS, dataset

DEMONSTRATIONS = {"CartPole-v1": "cartpole_0", "Pendulum-v1": "pendulum_0"}
ONLINE = {"CartPole-v1": ("ppo",), "Pendulum-v1": ("ppo", "sac"), "Hopper-v4": ("ppo", "sac")}
DENSE, SPARSE = "CartpoleSwingup-v1", "CartpoleSwingupSparse-v1"
UPDATES, EPISODES = 20_000, 50
SIZES = 1_000_000, 10_000_000
# A process's peak memory starts from its parent's, so the command needs a small parent.
_PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def demonstrations(options: Any) -> Cases:
    """Clone the `imitation` project's demonstrations with no simulator, and score that on one."""
    for env, name in DEMONSTRATIONS.items():
        file = options.imitation / f"tests/testdata/expert_models/{name}/rollouts/final.npz"

        def marks(env: str = env, file: Path = file) -> dict[str, float]:
            data = purerl.read_data(file, env)
            return {
                "random": random_play(env),
                "theirs": float(data.reward.sum() / data.last.sum()),
            }

        def cloned(seed: int, env: str = env, file: Path = file) -> float:
            run = trained("bc", options.folder / f"bc-{env}-{seed}", data=file, seed=seed)
            return run.evaluate(100, env=env)["return_mean"]

        yield f"{env}/marks", marks
        for seed in options.seeds:
            yield f"{env}/bc/{seed}", lambda seed=seed, cloned=cloned: cloned(seed)


def recorded(options: Any) -> Cases:
    """Score each offline agent's last parameters on recorded data, and that data's episodes."""

    def logged(env: str, kind: str) -> float:
        data = purerl.read_data(dataset(options.folder, env, kind), env)
        return float(data.reward.sum() / data.last.sum())

    def score(env: str, kind: str, algorithm: str, seed: int) -> float:
        keys = {"data": dataset(options.folder, env, kind), "env": env, "steps": UPDATES}
        keys |= {"seed": seed, "eval": {"every": 0, "final_episodes": EPISODES}}
        if (env, kind, algorithm) == ("HalfCheetah-v4", "medium", "rebrac"):
            keys["agent"] = {"actor_penalty": 0.001}  # the paper's for such data
        run = trained(algorithm, options.folder / f"{algorithm}-{env}-{kind}-{seed}", **keys)
        return run.summary["return_mean"]

    for data in itertools.product(MEDIUM, TEACHERS):
        yield from named(logged, [data])
        learners = itertools.product(("bc", "iql", "rebrac"), options.seeds)
        yield from named(score, [(*data, *each) for each in learners])


def _with_d3rlpy(options: Any, algorithm: str, env: str, *numbers: int) -> tuple[float, Path]:
    """Train for `numbers`: updates, seed and width. Return its updates per second and policy."""
    policy = options.folder / f"d3rlpy-{algorithm}-{env}-{'-'.join(map(str, numbers))}.pt"
    script, data = (
        ROOT / "benchmarks/libraries/with_d3rlpy.py",
        dataset(options.folder, env, "medium"),
    )
    line = map(str, (options.d3rlpy, script, algorithm, data, *numbers, policy))
    printed = subprocess.run(list(line), check=True, capture_output=True, text=True).stdout
    return float(printed.split()[-1]), policy


def d3rlpy(options: Any) -> Cases:
    """Score d3rlpy's agents on the medium data, on the simulator that scores purerl's."""
    import torch

    def score(env: str, algorithm: str, seed: int) -> float:
        policy = torch.jit.load(_with_d3rlpy(options, algorithm, env, UPDATES, seed, 256)[1])
        returns, ended = np.zeros(EPISODES), np.zeros(EPISODES, bool)
        with purerl.envs.make(env, EPISODES) as made, torch.no_grad():
            state, step = made.reset(jax.random.key(seed))
            while not ended.all():
                state, step = made.step(state, policy(torch.tensor(np.array(step.obs))).numpy())
                returns, ended = (
                    returns + np.array(step.reward) * ~ended,
                    ended | np.array(step.last),
                )
        return float(returns.mean())

    cases = itertools.product(options.seeds, MEDIUM, ("iql", "rebrac"))
    return named(score, [(env, algorithm, seed) for seed, env, algorithm in cases])


def speed(options: Any) -> Cases:
    """Time both libraries' updates on HalfCheetah's data, without their start and compilation."""
    env = "HalfCheetah-v4"

    def rates(algorithm: str, width: int) -> dict[str, float]:
        data = purerl.read_data(dataset(options.folder, env, "medium"), env)
        agent = {"iql": purerl.IQL, "rebrac": purerl.ReBRAC}[algorithm](widths=(width, width))
        trainer = purerl.Trainer(agent.absolute(UPDATES), data=data)
        state = jax.block_until_ready(trainer.step(trainer.init(jax.random.key(0)), rounds=10)[0])
        start = time.perf_counter()
        jax.block_until_ready(trainer.step(state, rounds=300)[0])
        ours = 300 * trainer.agent.updates_per_round / (time.perf_counter() - start)
        return {"purerl": ours, "d3rlpy": _with_d3rlpy(options, algorithm, env, 800, 0, width)[0]}

    return named(rates, itertools.product(("iql", "rebrac"), (128, 256)))


def sparse(options: Any) -> Cases:
    """Score SAC on a sparse task, with and without 20 episodes of a dense task's expert."""
    shown = options.folder / "shown"
    task = {"wrappers": [{"gymnasium.wrappers:RepeatAction": {"num_repeats": 4}}]}

    def teach() -> float:
        keys = task | {"env": DENSE, "seed": SEED, "steps": 50_000}
        teacher = trained("sac", options.folder / "teacher-dense", **keys)
        return teacher.record(shown, 20, explore=True, env=SPARSE)["return_mean"]

    def score(kind: str, seed: int) -> float:
        keys = task | {"env": SPARSE, "seed": seed, "steps": 30_000}
        keys |= {"eval": {"every": 0, "final_episodes": 30}}
        keys |= {"data": shown} if kind == "with" else {}
        run = trained("sac", options.folder / f"sparse-{kind}-{seed}", **keys)
        return run.summary["return_mean"]

    yield "teacher", teach
    yield from named(
        score, [(kind, seed) for seed in options.seeds for kind in ("with", "without")]
    )


def online(options: Any) -> Cases:
    """Go on from clones of the other parts' data. Keep the clone's score and each evaluation's."""

    def curve(env: str, algorithm: str, seed: int) -> list[float]:
        name = f"bc-{env}-medium-{seed}" if env in MEDIUM else f"bc-{env}-{seed}"
        keys = {"env": env, "init_from": options.folder / name, "seed": seed}
        keys |= {"steps": 50_000 if algorithm == "sac" else 300_000}
        keys |= {"eval": {"episodes": 30, "final_episodes": 1}}
        run = trained(algorithm, options.folder / f"{algorithm}-{env}-{seed}", **keys)
        first = purerl.load(options.folder / name).evaluate(30, env=env)["return_mean"]
        returns = run.history["eval_return_mean"]
        return np.round([first, *returns[np.isfinite(returns)]], 1).tolist()

    return named(curve, [(e, a, s) for e in ONLINE for a in ONLINE[e] for s in options.seeds])


def size(options: Any) -> Cases:
    """Time a whole `iql` command of 1,000 updates on rows like HalfCheetah's, with its memory."""

    def cost(rows: int) -> dict[str, float]:
        random, ends = np.random.default_rng(0), np.arange(rows) % 1_000 == 999
        phases = np.arange(rows, dtype=np.float32)[:, None] % 1_000 * random.random(17, np.float32)
        arrays = {"observations": np.sin(phases / 10), "actions": np.cos(phases[:, :6])}
        with tempfile.TemporaryDirectory() as folder:
            arrays |= {"rewards": phases[:, 0], "terminals": ends & False, "timeouts": ends}
            np.savez(Path(folder, "log.npz"), **arrays)
            del arrays, phases
            line = [sys.executable, "-m", "purerl", "train", "iql", "data=log.npz", "steps=1000"]
            start = time.monotonic()
            line = [sys.executable, "-c", _PEAK, *line]
            printed = subprocess.run(line, cwd=folder, check=True, capture_output=True).stdout
        seconds, kilobytes = time.monotonic() - start, int(printed.split()[-1])
        return {"seconds": round(seconds, 1), "megabytes": kilobytes >> 10}

    for rows in SIZES:
        yield str(rows), lambda rows=rows: cost(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--imitation", type=Path, default=Path("imitation"))
    parser.add_argument("--d3rlpy", type=Path, default=Path("d3rlpy/bin/python"))
    main("offline", parser, demonstrations, recorded, d3rlpy, speed, sparse, online, size)
