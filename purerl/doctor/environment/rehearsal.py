"""A moment of random play before training, and warnings of what it shows."""

import time
from typing import Any

import jax
import numpy as np

from purerl import masks
from purerl.doctor.environment import reading
from purerl.envs import Env
from purerl.envs.gymnasium.env import Gymnasium
from purerl.envs.spaces import random_actions
from purerl.envs.transforms import Masked
from purerl.errors import InputError
from purerl.types import ACHIEVED_GOAL, DESIRED_GOAL, columns

_STEPS = 32
_SECONDS = 1.0
_SEED = 7

Play = list[tuple[np.ndarray, ...]]  # each step's observations, rewards and ends, `[B, ...]`


def play(env: Env, most_steps: int = _STEPS, alike: bool = True) -> Play:
    """If `alike`, every environment gets the same actions, and a Gymnasium one the same seed."""
    draws = np.random.default_rng(_SEED)
    if alike and isinstance(env.core, Gymnasium):
        state, timestep = env.core.reset_alike(_SEED)
        state, timestep = (
            env.with_mask(state, timestep) if isinstance(env, Masked) else (state, timestep)
        )
    else:
        state, timestep = env.reset(jax.random.key(_SEED))
    steps, spent = [], 0.0
    while True:
        steps.append(tuple(map(np.array, (timestep.obs, timestep.reward, timestep.last))))
        if len(steps) > most_steps or spent > _SECONDS:
            return steps
        action: Any = random_actions(env.spec, 1 if alike else env.num_envs, draws)
        action = np.repeat(action, env.num_envs // len(action), axis=0)
        if (legal := masks.split(env.spec, steps[-1][0])[1]) is not None:
            seed = draws.integers(2**31)  # so that equal masks give equal actions
            each = (
                random_actions(env.spec, 1, np.random.default_rng(seed), m[None]) for m in legal
            )
            action = np.concatenate(list(each))
        start = time.monotonic()
        state, timestep = env.step(state, action)
        spent += 0 if env.pure else time.monotonic() - start


def rehearse(env: Env, normalized: bool, auto_torso: bool) -> tuple[list[str], Play | None]:
    """What to warn of, and the play if a seed repeats it.

    Args:
        normalized: Whether the agent normalises observations.
        auto_torso: Whether it leaves the choice of its network to the observations.
    """
    first, texts, repeats = play(env), list[str](), None
    if isinstance(env.core, Gymnasium):
        texts = _seeds(env, first, play(env, len(first) - 1), env.core.draws_from_globals())
        repeats = None if texts or env.core.draws_from_globals() else first
    obs, _ = masks.split(env.spec, np.concatenate([step[0] for step in first]))
    findings = *reading.scale(env.spec.seen, obs, normalized), *reading.actions(env.spec)
    texts += [f"{env.name}: {f.message} {f.evidence} {f.fix} [{f.id}]" for f in findings]
    return texts + list(reading.unconvolved(env.spec.seen, obs) if auto_torso else ()), repeats


def refuse_other_rewards(env: Env) -> None:
    """Raise if what a step pays besides `compute_reward` depends on the goal.

    Hindsight replay keeps that part in a row whose goal it replaces.
    """
    assert env.spec.goals is not None
    obs, reward, last = map(np.stack, zip(*play(env, 4 * _STEPS, alike=False), strict=True))
    names = ACHIEVED_GOAL, DESIRED_GOAL
    achieved, desired = (obs[1:, :, columns(env.spec.layout, name)][~last[:-1]] for name in names)
    computed = np.asarray(getattr(env.spec.goals, "now", env.spec.goals)(achieved, desired)[0])
    given = reward[1:][~last[:-1]]
    rest = np.where(np.isclose(computed, given, rtol=1e-3, atol=1e-4), 0, given - computed)
    for sign in (computed, np.linalg.norm(achieved - desired, axis=-1)):
        varied = len(rest) > 20 and np.ptp(rest) > 1e-3 and np.ptp(sign) > 0
        # A single row may be one in which float32 has rounded a goal across its threshold.
        if varied and np.count_nonzero(rest) > 2 and abs(np.corrcoef(rest, sign)[0, 1]) > 0.7:
            row = np.abs(rest).argmax()
            raise InputError(
                f"agent.hindsight: a step of {env.name} gave the reward {given[row]:g}, where its "
                f"compute_reward gives {computed[row]:g}, and the difference depends on the goal. "
                "Put all that depends on the goal into compute_reward."
            )


def drift(env: Env, before: Play) -> str | None:
    """Whether the environments that have trained still play as new ones did."""
    now = play(env, len(before) - 1)
    # Only the first episode, and not its end: evaluation may have a time limit of its own.
    plays = _row(now, 0), _row(before, 0)
    length = min(next((t for t, step in enumerate(each) if step[2]), len(each)) for each in plays)
    if _same(*([step[:2] for step in each[: length + 1]] for each in plays)):
        return None
    return (
        f"{env.name} has changed in training: with the same seed and actions it now plays "
        "otherwise, as under a curriculum. That state is not saved. Evaluation has environments "
        "of its own, and a resume or a load makes new ones, so their scores are for another task."
    )


def _seeds(env: Env, first: Play, again: Play, share_a_stream: bool) -> list[str]:
    mend = "Call super().reset(seed=seed), and draw from self.np_random."
    repeats = _same(first, again)
    rows = range(1, 1 if share_a_stream else env.num_envs)
    apart = all(_same(_row(first, 0), _row(first, row)) for row in rows)
    if not repeats:
        return [
            f"With the same seed and actions, two episodes of {env.name} differ, so seed may not "
            f"fix the run. If it has a random generator of its own: {mend} If it keeps state from "
            "one episode to the next, evaluation and a resume start without that."
        ]
    if not apart:
        return [
            f"With the same seed and actions, copies of {env.name} play differently. If they share "
            "an object, such as one simulator, each disturbs the others: make it in the "
            "constructor. Or the constructor draws at random, so that each copy is another task."
        ]
    return []


def _row(steps: Play, row: int) -> Play:
    return [tuple(array[row] for array in step) for step in steps]


def _same(one: Play, other: Play) -> bool:
    pairs = (pair for steps in zip(one, other, strict=False) for pair in zip(*steps, strict=True))
    return all(np.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True) for a, b in pairs)
