"""The preflight check: a few random steps before training, to warn of faulty environments."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from purerl import masks
from purerl.envs import Env
from purerl.envs.gymnasium.env import Gymnasium
from purerl.envs.spaces import LARGEST_CODE, random_actions
from purerl.envs.transforms import Masked
from purerl.errors import InputError
from purerl.health.findings import Finding, format_numbers
from purerl.types import ACHIEVED_GOAL, DESIRED_GOAL, Part, Spec, columns

_STEPS = 32
_SECONDS = 1.0
_SEED = 7

Trajectory = list[tuple[np.ndarray, ...]]  # each step's observations, rewards and ends, `[B, ...]`
_LARGEST_INPUT = 1e4


def random_trajectory(env: Env, max_steps: int = _STEPS, alike: bool = True) -> Trajectory:
    """Reset `env` with a fixed seed, take up to `max_steps` random steps, and return them.

    If `alike` is true, all copies get the same actions, and Gymnasium copies the same seed. The
    reset is the first entry. An environment that is not pure JAX stops after a second of stepping.
    """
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
        if len(steps) > max_steps or spent > _SECONDS:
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


def preflight_check(
    env: Env, normalized: bool, auto_torso: bool
) -> tuple[list[str], Trajectory | None]:
    """Take a few random steps in `env`, and return warnings about its seeding and its scales.

    The second result is the trajectory for `drift_warning`, or None unless a seed reproduces it.

    Args:
        normalized: Whether the agent normalises observations.
        auto_torso: Whether the agent chooses its network from the observations' shape.
    """
    first, texts, repeats = random_trajectory(env), list[str](), None
    if isinstance(env.core, Gymnasium):
        texts = _seeding_warnings(
            env, first, random_trajectory(env, len(first) - 1), env.core.draws_from_globals()
        )
        repeats = None if texts or env.core.draws_from_globals() else first
    obs, _ = masks.split(env.spec, np.concatenate([step[0] for step in first]))
    findings = (
        *check_observation_scale(env.spec.seen, obs, normalized),
        *check_action_bounds(env.spec),
    )
    texts += [f"{env.name}: {f.message} {f.evidence} {f.fix} [{f.id}]" for f in findings]
    return texts + list(
        _flattened_image_warnings(env.spec.seen, obs) if auto_torso else ()
    ), repeats


def check_goal_rewards(env: Env) -> None:
    """Raise `InputError` if the reward has a goal-dependent part that `compute_reward` omits.

    Hindsight relabelling would keep that part when it replaces the goal. The test is whether, over
    random steps, the difference correlates above 0.7 with the computed reward or the goal distance.
    """
    assert env.spec.goals is not None
    obs, reward, last = map(
        np.stack, zip(*random_trajectory(env, 4 * _STEPS, alike=False), strict=True)
    )
    names = ACHIEVED_GOAL, DESIRED_GOAL
    achieved, desired = (obs[1:, :, columns(env.spec.layout, name)][~last[:-1]] for name in names)
    computed = np.asarray(getattr(env.spec.goals, "now", env.spec.goals)(achieved, desired)[0])
    given = reward[1:][~last[:-1]]
    rest = np.where(np.isclose(computed, given, rtol=1e-3, atol=1e-4), 0, given - computed)
    for signal in (computed, np.linalg.norm(achieved - desired, axis=-1)):
        varied = len(rest) > 20 and np.ptp(rest) > 1e-3 and np.ptp(signal) > 0
        # A single row may be one in which float32 has rounded a goal across its threshold.
        if varied and np.count_nonzero(rest) > 2 and abs(np.corrcoef(rest, signal)[0, 1]) > 0.7:
            row = np.abs(rest).argmax()
            raise InputError(
                f"agent.hindsight: a step of {env.name} gave the reward {given[row]:g}, where its "
                f"compute_reward gives {computed[row]:g}, and the difference depends on the goal. "
                "Put all that depends on the goal into compute_reward."
            )


def drift_warning(env: Env, before: Trajectory) -> str | None:
    """Replay `env` as `before` training; return a warning if copy 0's first episode differs."""
    now = random_trajectory(env, len(before) - 1)
    # Only the first episode, and not its end: evaluation may have a time limit of its own.
    plays = _of_one_env(now, 0), _of_one_env(before, 0)
    length = min(next((t for t, step in enumerate(each) if step[2]), len(each)) for each in plays)
    if _all_close(*([step[:2] for step in each[: length + 1]] for each in plays)):
        return None
    return (
        f"{env.name} has changed in training: with the same seed and actions it behaves "
        "differently, as under a curriculum. That state is not saved. Evaluation has environments "
        "of its own, and a resume or a load makes new ones, so their scores are for another task."
    )


def _seeding_warnings(
    env: Env, first: Trajectory, again: Trajectory, share_a_stream: bool
) -> list[str]:
    fix = "Call super().reset(seed=seed), and draw from self.np_random."
    repeats = _all_close(first, again)
    rows = range(1, 1 if share_a_stream else env.num_envs)
    apart = all(_all_close(_of_one_env(first, 0), _of_one_env(first, row)) for row in rows)
    if not repeats:
        return [
            f"With the same seed and actions, two episodes of {env.name} differ, so seed may not "
            f"fix the run. If it has a random generator of its own: {fix} If it keeps state from "
            "one episode to the next, evaluation and a resume start without that."
        ]
    if not apart:
        return [
            f"With the same seed and actions, copies of {env.name} play differently. If they share "
            "an object, such as one simulator, each disturbs the others: make it in the "
            "constructor. Or the constructor draws at random, so that each copy is another task."
        ]
    return []


def _of_one_env(steps: Trajectory, row: int) -> Trajectory:
    return [tuple(array[row] for array in step) for step in steps]


def _all_close(one: Trajectory, other: Trajectory) -> bool:
    pairs = (pair for steps in zip(one, other, strict=False) for pair in zip(*steps, strict=True))
    return all(np.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True) for a, b in pairs)


def check_observation_scale(
    spec: Spec, obs: np.ndarray, normalized: bool = False
) -> Iterator[Finding]:
    """Yield findings for observations that would reach the network on a harmful scale.

    Those are small codes that are taken for pixels, unscaled images, and values above 1e4. `obs` is
    `[T, *spec.obs_shape]`. Nothing is reported if the agent has them `normalized`.
    """
    for part, values in _split_parts(spec, obs):
        largest = float(np.abs(values).max(initial=0))
        if normalized or part.choices or not np.isfinite(largest):
            continue
        if part.pixels and 0 < largest <= LARGEST_CODE:
            yield Finding(
                "wild-scale",
                "Observations are divided by 255 as pixels, but look like small codes.",
                f"No value of {part.name} passes {format_numbers(largest)}, and its space says 0 "
                "to 255.",
                "A grid's cell codes are declared as Box(0, 255, uint8), as MiniGrid's are.",
                "Set uint8=codes, or declare the true upper bound.",
            )
        elif not part.pixels and _looks_like_image(part, values) and largest > 100:
            yield Finding(
                "wild-scale",
                "Observations look like pixels from 0 to 255, but are not scaled.",
                f"{part.name} reaches {format_numbers(largest)}, and its space is not Box(0, 255, "
                "uint8).",
                "Only that space is divided by 255.",
                "Declare it and give uint8, or divide by 255 yourself.",
            )
        elif largest > _LARGEST_INPUT:
            yield Finding(
                "wild-scale",
                "Observations are so large that they will saturate a network.",
                f"{part.name} reaches {format_numbers(largest)}.",
                "They are in the task's own units.",
                "Scale each component to about 1, or set agent.normalize_obs=true.",
            )


def check_action_bounds(spec: Spec) -> Iterator[Finding]:
    """Yield a finding if a finite continuous action bound is ±1e5 or beyond, as if for infinity."""
    bounds = np.abs(np.where(spec.bounded, spec.action_bounds, 0).astype(float))
    if not spec.discrete and (largest := bounds.max(initial=0)) >= 1e5:
        yield Finding(
            "wild-scale",
            "The actions' bounds are so wide that they may be meant as unbounded.",
            f"One is {format_numbers(largest)}, and a policy's −1 to 1 is stretched to the bounds.",
            "A large number takes the place of infinity.",
            "Declare the bounds within which actions make sense, or np.inf.",
        )


def _flattened_image_warnings(spec: Spec, obs: np.ndarray) -> Iterator[str]:
    """Yield a warning for each part that looks like an image but would not be convolved."""
    for part, values in _split_parts(spec, obs):
        if not part.is_image and _looks_like_image(part, values):
            yield (
                f"{part.name} has shape {part.shape} and looks like an image, but it is flattened "
                "and not convolved. Give it one axis of channels, or declare Box(0, 255, uint8)."
            )


def _looks_like_image(part: Part, values: np.ndarray) -> bool:
    return sum(side >= 32 for side in part.shape) >= 2 and 0 <= values.min() <= values.max() <= 255


def _split_parts(spec: Spec, obs: np.ndarray) -> Iterator[tuple[Part, np.ndarray]]:
    """Yield each part of the observations with its values, with pixels from 0 to 255."""
    rows, start = obs.reshape(len(obs), -1), 0
    for part in spec.layout:
        values, start = rows[:, start : start + part.size], start + part.size
        yield part, np.rint(values * 255) if part.pixels and spec.parts else values
