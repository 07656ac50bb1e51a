"""What a few seconds of random play tell about a task, and how fast this machine computes."""

import dataclasses
import math
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purerl import masks
from purerl.envs import Env
from purerl.envs.spaces import LARGEST_CODE, part_columns, random_actions
from purerl.errors import NotFiniteError
from purerl.jax_utils import on_cpu
from purerl.replay.hindsight import goal_distance, goal_motion
from purerl.system.hardware import core_quota, usable_cores
from purerl.types import Spec

_MOST_STEPS = 1_100  # of each environment; past the usual limit of 1,000
_MOST_VALUES = 4e6  # of the observations that are kept
_MOST_COMPONENTS = 64  # for the test of hidden state


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurements:
    """A task under uniformly random actions. It holds nothing by which to recognise a task.

    Attributes:
        step_seconds: The time of one step of one environment, within a batch.
        time_limit: The most steps in an episode, if the environment says.
        episode_length: The mean length of an episode.
        terminations: The share of episodes that ended before any time limit.
        random_return: The mean return of an episode.
        usual_reward: The median reward.
        unusual_share: The share of steps with any other reward.
        largest_reward: The largest magnitude of a reward.
        goal_distance: The mean distance from the achieved to the desired goal; 0 with no goals.
        goal_motion: The share of steps that move the achieved goal; 0 with no goals.
        cells: How many numbers of the observation are a grid's cell codes; 0 if it has no grid.
        hidden_share: The share of the observation's components whose next change only the previous
            step predicts, as when a velocity is left out.
        is_zero_sum: Whether it is a PettingZoo game in which one of two gains what the other loses.
    """

    spec: Spec
    step_seconds: float
    time_limit: int | None
    episode_length: float
    terminations: float
    random_return: float
    usual_reward: float
    unusual_share: float
    largest_reward: float
    goal_distance: float
    goal_motion: float
    cells: int
    hidden_share: float
    is_zero_sum: bool = False


class _Play(NamedTuple):
    """Steps `[T, B, ...]`. `obs` has one more, unless it was too large to keep whole."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray
    last: np.ndarray
    valid: np.ndarray
    seconds: float


def measure(env: Env, seconds: float, seed: int) -> Measurements:
    """Reset `env`, play it at random for at most about `seconds`, and describe what happened."""
    play = _random_play(env, seconds, seed)
    if not (np.isfinite(play.obs).all() and np.isfinite(play.reward).all()):
        raise NotFiniteError(f"{env.name} gave a NaN or infinite value under random actions.")
    # An environment's unfinished episode counts only if it has finished none.
    ends = np.flip(np.cumsum(np.flip(play.last & play.valid, 0), 0), 0)
    rewards = play.reward[play.valid & ((ends > 0) | (ends[0] == 0))]
    episodes, usual = int(np.maximum(ends[0], 1).sum()), float(np.median(rewards))
    return Measurements(
        spec=env.spec,
        step_seconds=play.seconds / env.num_envs,
        time_limit=env.time_limit,
        episode_length=len(rewards) / episodes,
        terminations=float((play.terminal & play.valid).sum() / episodes),
        random_return=float(rewards.sum() / episodes),
        usual_reward=usual,
        unusual_share=float(np.mean(rewards != usual)),
        largest_reward=float(np.abs(rewards).max()),
        goal_distance=float(goal_distance(env.spec, play.obs).mean()) if env.spec.goals else 0.0,
        goal_motion=_goal_motion(env.spec, play) if env.spec.goals else 0.0,
        cells=_cells(env.spec.seen, play.obs),
        hidden_share=_hidden_share(env.spec.seen, play),
        is_zero_sum=env.core.in_python and len(env.spec.players) == 2 and _cancel(play.reward),
    )


def _random_play(env: Env, seconds: float, seed: int) -> _Play:
    draws, (state, step) = np.random.default_rng(seed), env.reset(jax.random.key(seed))
    obs, legal = masks.split(env.spec, np.array(step.obs))
    kept, rows, times, spent = [obs], list[tuple[np.ndarray, ...]](), list[float](), 0.0
    while len(rows) < _MOST_STEPS and spent < seconds:
        action, valid = random_actions(env.spec, env.num_envs, draws, legal), ~np.array(step.last)
        start = time.perf_counter()
        state, step = jax.block_until_ready(env.step(state, action))
        times.append(time.perf_counter() - start)
        spent += times[-1] * (len(times) > 2)  # the first steps may compile
        obs, legal = masks.split(env.spec, np.array(step.obs))
        if (len(kept) - 1) * obs.size < _MOST_VALUES:
            kept.append(obs)
        last = np.array(step.last)
        rows.append((action, np.array(step.reward), last & (step.discount == 0), last, valid))
    action, reward, terminal, last, valid = map(np.stack, zip(*rows, strict=True))
    return _Play(np.stack(kept), action, reward, terminal, last, valid, float(np.mean(times[2:])))


def _cancel(rewards: np.ndarray) -> bool:
    return bool(rewards.any() and np.allclose(rewards[:, ::2], -rewards[:, 1::2]))


def _goal_motion(spec: Spec, play: _Play) -> float:
    valid = play.valid[: len(play.obs) - 1]
    return float(goal_motion(spec, play.obs[:-1][valid], play.obs[1:][valid]).mean())


def _cells(spec: Spec, obs: np.ndarray) -> int:
    """Count the cells of the parts of `obs [T, B, ...]` that are grids of small whole numbers.

    A grid of only 0 and 1 is left out, since it is a set of categories already.
    """
    arrays = part_columns(spec, obs) if spec.parts else [obs]
    return sum(
        part.size
        for part, x in zip(spec.layout, arrays, strict=True)
        if len(part.shape) > 1 and not (part.pixels or part.choices or part.is_set)
        if (x == np.round(x)).all() and x.min() >= -1 and 1 < x.max() <= LARGEST_CODE
    )


def _hidden_share(spec: Spec, play: _Play) -> float:
    """Return the share of components whose change a regression predicts only with the last step.

    Without that step, over 30% of such a change's variance is left, and with it a tenth of that.
    Both regressions have the same random nonlinear features of the observation and the action.
    """
    steps = min(len(play.obs) - 1, len(play.action))
    usable = (play.valid[: steps - 1] & play.valid[1:steps]).reshape(-1)
    if math.prod(spec.obs_shape) > _MOST_COMPONENTS or usable.sum() < 1_000:
        return 0.0

    def rows(x: np.ndarray) -> np.ndarray:
        x = x.reshape(len(usable), -1)[usable][:8_000].astype(np.float64)
        x = x[:, x.std(axis=0) > 1e-9]
        return (x - x.mean(axis=0)) / x.std(axis=0)

    action = play.action[:steps]
    if spec.discrete:
        action = np.eye(max(spec.choices))[action - spec.action_bounds[0]]
    change = np.diff(play.obs[: steps + 1].astype(np.float64), axis=0)
    target, now = rows(change[1:]), np.hstack([rows(play.obs[1:steps]), rows(action[1:])])
    draws = np.random.default_rng(0)
    weights = draws.normal(size=(now.shape[1], 128)) / math.sqrt(max(now.shape[1], 1))
    hidden = np.maximum(now @ weights + draws.normal(size=128), 0)
    features = np.hstack([np.ones((len(now), 1)), now, hidden])

    def unexplained(x: np.ndarray) -> np.ndarray:
        fit = np.linalg.solve(x.T @ x + 1e-3 * np.eye(x.shape[1]), x.T @ target)
        return np.mean((target - x @ fit) ** 2, axis=0)

    without = unexplained(features)
    with_past = unexplained(np.hstack([features, rows(change[:-1]), rows(action[:-1])]))
    return float(np.sum((without > 0.3) & (with_past < without / 10)) / max(len(without), 1))


def matmul_speed() -> float:
    """Return the floating-point operations per second of a large matmul, for each core.

    A small network gains little from more cores, so a GPU too counts as one fast core.
    """
    x, times = jnp.ones((512, 512)), []
    for _ in range(20):
        start = time.perf_counter()
        (x @ x).block_until_ready()
        times.append(time.perf_counter() - start)
    cores = min(len(usable_cores()), core_quota()) if on_cpu() else 1
    return min(2 * 512**3 / min(times) / cores, 500e9)
