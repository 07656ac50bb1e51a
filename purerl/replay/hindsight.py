"""Hindsight experience replay (Andrychowicz et al., 2017), with goals relabelled at sampling."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from purerl.errors import InputError
from purerl.replay.ring import Replay
from purerl.returns import n_step_window
from purerl.types import (
    ACHIEVED_GOAL,
    DESIRED_GOAL,
    Array,
    Batch,
    Rollout,
    Spec,
    columns,
    where_rows,
)

Strategy = Literal["future", "final"]

_SEARCH_CHUNK = 64


def with_goal_tracking(replay: Replay) -> Replay:
    """Return the buffer with `goal_rewards` started at −∞, to infer whether goals end episodes.

    It is unchanged if the task has no goals, or reports their terminations itself.
    """
    says = getattr(replay.spec.goals, "terminated", True) is not None
    return replay if says else replay.replace(goal_rewards=jnp.full(2, -jnp.inf, jnp.float32))


def record_goal_rewards(replay: Replay, rollout: Rollout) -> Replay:
    """Update the buffer's `goal_rewards` from a rollout `[T, B, ...]`, if it tracks them.

    They are the highest goal rewards so far, of non-terminal and of terminal steps.
    """
    if replay.goal_rewards is None or replay.spec.goals is None:
        return replay
    steps, names = rollout.transitions(), (ACHIEVED_GOAL, DESIRED_GOAL)
    goals = (steps.next_obs[..., columns(replay.spec.layout, name)] for name in names)
    reward, _ = replay.spec.goals(*goals)
    kinds = steps.valid & jnp.stack([steps.discount > 0, steps.discount == 0])
    best = jnp.where(kinds, reward, -jnp.inf).max(axis=(1, 2))
    return replay.replace(goal_rewards=jnp.maximum(replay.goal_rewards, best))


def relabel(
    replay: Replay,
    batch: Batch,
    key: Array,
    gamma: Array | float,
    n_step: int,
    share: Array | float,
    strategy: Strategy,
    horizon: Array | None = None,
) -> Batch:
    """Give a random `share` of the rows of a batch `[N, ...]` from `replay` a hindsight goal.

    The new goal is what the episode achieved at a random `"future"` step, or at its `"final"` one
    so far. `spec.goals` recomputes the rewards and terminations of each row's n steps. Any reward
    that does not depend on the goal, such as a penalty for a crash, is kept. `horizon` is as in
    `Replay.get`.
    """
    spec, (rows, envs) = replay.spec, replay.last.shape
    if spec.goals is None or batch.indices is None:
        raise InputError("Hindsight needs a spec with goals, and a batch from the replay buffer.")
    achieved, desired = (columns(spec.layout, name) for name in (ACHIEVED_GOAL, DESIRED_GOAL))
    row, env = jnp.divmod(batch.indices, envs)
    coin, draw = jax.random.uniform(key, (2, len(row)))
    later = _steps_left(replay, row, env)
    if strategy == "future":
        later = 1 + (draw * later).astype(jnp.int32)
    goal = replay.frame[(row + later) % rows, env][:, achieved]

    ahead, cut = replay.window(batch.indices, n_step, horizon)
    frames = replay.frame[ahead, env]
    reached, meant = frames[..., achieved], frames[..., desired]
    both = jnp.stack([jnp.broadcast_to(goal, meant.shape), meant])
    rewards, terminations = spec.goals(jnp.broadcast_to(reached, both.shape), both)
    if replay.goal_rewards is not None:  # terminal if no episode continued after such a reward
        going_on, terminal = replay.goal_rewards
        terminations = (rewards > going_on) & (terminal > going_on)
    (reward, own_reward), (ends, ended) = rewards, terminations
    reward += replay.reward[ahead, env] - own_reward
    # Termination at the original goal is undone. Any other termination holds for every goal.
    goes_on = jnp.where(ended, 1, replay.discount[ahead, env]) * ~ends
    reward, discount, length = n_step_window(reward, gamma * goes_on, cut | ends)
    next_obs = replay.frame[(row + length) % rows, env]

    new = batch.obs.at[:, desired].set(goal), reward, discount, next_obs.at[:, desired].set(goal)
    old = batch.obs, batch.reward, batch.discount, batch.next_obs
    obs, reward, discount, next_obs = where_rows(coin < share, new, old)
    return batch._replace(obs=obs, reward=reward, discount=discount, next_obs=next_obs)


def goal_distance(spec: Spec, obs: Any) -> Any:
    """Return the Euclidean distance `[...]` from achieved to desired goal, in `obs [..., D]`."""
    achieved, desired = (columns(spec.layout, name) for name in (ACHIEVED_GOAL, DESIRED_GOAL))
    return ((obs[..., achieved] - obs[..., desired]) ** 2).sum(axis=-1) ** 0.5


def goal_motion(spec: Spec, obs: Any, next_obs: Any) -> Any:
    """Return how far each achieved goal moves from `obs [N, D]` to `next_obs`, `[N]` in [0, 1].

    It is 1 from a 25th of the spread of the achieved goals in `obs` on, whatever their unit.
    """
    now, later = (each[:, columns(spec.layout, ACHIEVED_GOAL)] for each in (obs, next_obs))
    spread = now.var(axis=0).sum() ** 0.5
    return (25 * ((later - now) ** 2).sum(axis=-1) ** 0.5 / (spread + 1e-12)).clip(max=1)


def shaped(spec: Spec, batch: Batch, weight: Array | float) -> Batch:
    """Shape a batch's rewards `[N]` by the potential −`weight` × goal distance (Ng et al., 1999).

    So a small push toward the goal pays at once. The best policy stays the same, and each value is
    higher by `weight` times its observation's distance.
    """
    before, after = (goal_distance(spec, obs) for obs in (batch.obs, batch.next_obs))
    return batch._replace(reward=batch.reward + weight * (before - batch.discount * after))


def _steps_left(replay: Replay, row: Array, env: Array) -> Array:
    """Count the steps from each `row [N]` to its episode's end, or to the newest stored step."""

    def look(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        passed, found = carry
        ahead = (row + passed + jnp.arange(1, _SEARCH_CHUNK + 1)[:, None]) % len(replay.last)
        ends = replay.last[ahead, env] | (ahead == replay.head)
        here = jnp.where(ends.any(axis=0), passed + 1 + ends.argmax(axis=0), 0).astype(found.dtype)
        return passed + _SEARCH_CHUNK, jnp.where(found > 0, found, here)

    start = jnp.int32(0), jnp.zeros_like(row)
    return jax.lax.while_loop(lambda carry: (carry[1] == 0).any(), look, start)[1]
