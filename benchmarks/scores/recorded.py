"""Record the datasets of `scores.offline`, from SAC runs that were stopped early."""

from pathlib import Path

import minari
import numpy as np

from benchmarks.scores.parts import trained

# The return at which a teacher is medium: about a third of an expert's, as in D4RL.
MEDIUM = {"HalfCheetah-v4": 4_000, "Hopper-v4": 1_200}
# The shares of that return at which each kind of data's teachers stop. They give equal steps.
TEACHERS = {"medium": (1.0,), "mixed": (0.05, 0.3, 0.6, 1.0)}
STEPS = 200_000
SEED = 100  # of the teachers, and so of none of the learners


def dataset(folder: Path, env: str, kind: str) -> Path:
    """Return an `.npz` with D4RL's keys, and record it first if it is not there."""
    if (file := folder / f"{env}-{kind}.npz").exists():
        return file
    episodes, steps = [], STEPS // len(TEACHERS[kind])
    for share in TEACHERS[kind]:
        keys = {"stop": {"eval_return": share * MEDIUM[env]}, "eval": {"every": 1_000}}
        run = trained("sac", folder / f"teacher-{env}-{share}", env=env, seed=SEED, **keys)
        left, part = steps, 0
        while left > 0:
            out = folder / f"recorded-{env}-{kind}-{share}-{(part := part + 1)}"
            run.record(out, 50, explore=True, seed=part)
            for episode in minari.MinariDataset(out / "data").iterate_episodes():
                episodes += [episode] * (left > 0)
                left -= len(episode)
    np.savez(
        file,
        observations=np.concatenate([each.observations[:-1] for each in episodes]),
        actions=np.concatenate([each.actions for each in episodes]),
        rewards=np.concatenate([each.rewards for each in episodes]),
        terminals=np.concatenate([each.terminations for each in episodes]),
        timeouts=np.concatenate([each.truncations & ~each.terminations for each in episodes]),
    )
    return file
