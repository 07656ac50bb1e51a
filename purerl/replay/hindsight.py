"""Hindsight experience replay (Andrychowicz et al., 2017): other goals, chosen at sampling."""

from typing import Literal

import jax
import jax.numpy as jnp

from purerl.errors import InputError
from purerl.replay.ring import Replay
from purerl.returns import n_step_window
from purerl.types import ACHIEVED_GOAL, DESIRED_GOAL, Array, Batch, Rollout, columns, where_rows

Strategy = Literal["future", "final"]

_ROWS_AT_ONCE = 64


def prepared(replay: Replay) -> Replay:
    """An empty replay that finds out whether a goal ends an episode, if the task does not say."""
    says = getattr(replay.spec.goals, "terminated", True) is not None
    return replay if says else replay.replace(goal_rewards=jnp.full(2, -jnp.inf, jnp.float32))


def note_ends(replay: Replay, rollout: Rollout) -> Replay:
    """Bring a `prepared` replay's `goal_rewards` up to date with a rollout `[T, B, ...]`."""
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
) -> Batch:
    """A batch `[N, ...]` from `replay`, with a `share` of its rows made over for another goal.

    That is what the episode achieved at a `"future"` step, or at its `"final"` one so far. The
    rewards and terminations of a row's n steps are those that `spec.goals` gives for it. What
    a step paid besides its own goal's reward, such as a penalty for a crash, stays in the row.
    """
    spec, (rows, envs) = replay.spec, replay.last.shape
    if spec.goals is None or batch.indices is None:
        raise InputError("Hindsight needs a spec with goals, and a batch from the replay.")
    achieved, desired = (columns(spec.layout, name) for name in (ACHIEVED_GOAL, DESIRED_GOAL))
    row, env = jnp.divmod(batch.indices, envs)
    coin, draw = jax.random.uniform(key, (2, len(row)))
    later = _steps_left(replay, row, env)
    if strategy == "future":
        later = 1 + (draw * later).astype(jnp.int32)
    goal = replay.frame[(row + later) % rows, env][:, achieved]

    ahead = (row + jnp.arange(1, n_step + 1)[:, None]) % rows
    frames = replay.frame[ahead, env]
    reached, meant = frames[..., achieved], frames[..., desired]
    both = jnp.stack([jnp.broadcast_to(goal, meant.shape), meant])
    rewards, terminations = spec.goals(jnp.broadcast_to(reached, both.shape), both)
    if replay.goal_rewards is not None:  # a reward ends it if no episode has gone on after as much
        going_on, terminal = replay.goal_rewards
        terminations = (rewards > going_on) & (terminal > going_on)
    (reward, own_reward), (ends, ended) = rewards, terminations
    reward += replay.reward[ahead, env] - own_reward
    # An episode that ended at its own goal would have gone on. Any other end holds for every goal.
    goes_on = jnp.where(ended, 1, replay.discount[ahead, env]) * ~ends
    cut = replay.last[ahead, env] | (ahead == replay.head)
    reward, discount, length = n_step_window(reward, gamma * goes_on, cut | ends)
    next_obs = replay.frame[(row + length) % rows, env]

    new = batch.obs.at[:, desired].set(goal), reward, discount, next_obs.at[:, desired].set(goal)
    old = batch.obs, batch.reward, batch.discount, batch.next_obs
    obs, reward, discount, next_obs = where_rows(coin < share, new, old)
    return batch._replace(obs=obs, reward=reward, discount=discount, next_obs=next_obs)


def _steps_left(replay: Replay, row: Array, env: Array) -> Array:
    """From each row `[N]` to its episode's final observation, or to the newest one."""

    def look(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        passed, found = carry
        ahead = (row + passed + jnp.arange(1, _ROWS_AT_ONCE + 1)[:, None]) % len(replay.last)
        ends = replay.last[ahead, env] | (ahead == replay.head)
        here = jnp.where(ends.any(axis=0), passed + 1 + ends.argmax(axis=0), 0).astype(found.dtype)
        return passed + _ROWS_AT_ONCE, jnp.where(found > 0, found, here)

    start = jnp.int32(0), jnp.zeros_like(row)
    return jax.lax.while_loop(lambda carry: (carry[1] == 0).any(), look, start)[1]
