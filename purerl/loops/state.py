"""The state that both loops carry, and the steps they share: recording a rollout and learning."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from purerl import masks
from purerl._accel import Program, global_norm
from purerl.agents.base import Agent
from purerl.agents.state import TrainState, weights
from purerl.envs.info import info_metric
from purerl.jax_utils import typed_like
from purerl.types import MAX_STEPS, Array, Metrics, PyTree, Rollout, Spec, TimeStep, where_rows

RECENT = 100  # episodes in the moving average


class Episodes(NamedTuple):
    """Finished episodes, oldest first. Each array is `[N]`.

    Attributes:
        returns: Each episode's sum of unclipped rewards.
        lengths: Each episode's number of transitions.
        steps: The run's step count when each ended.
    """

    returns: np.ndarray
    lengths: np.ndarray
    steps: np.ndarray


class EpisodeLog(NamedTuple):
    """Totals of running episodes `[B]`, and a ring of finished ones with number n at `n % size`.

    Attributes:
        info: For each logged key, each finished episode's sum or last value.
        sums: For each summed key, the running episodes' totals `[B]`.
    """

    score: Array
    length: Array
    returns: Array
    lengths: Array
    steps: Array
    info: dict[str, Array]
    sums: dict[str, Array]

    @classmethod
    def create(cls, num_envs: int, size: int, logged: Mapping[str, str]) -> Self:
        def zeros(count: int, *dtypes: type) -> list[Array]:
            return [jnp.zeros(count, dtype) for dtype in dtypes]

        floats, ints = jnp.float32, jnp.int32
        info = {key: jnp.zeros(size, floats) for key in logged}
        sums = {key: jnp.zeros(num_envs, floats) for key, how in logged.items() if how == "sum"}
        arrays = *zeros(num_envs, floats, ints), *zeros(size, floats, ints, ints)
        return cls._make([*arrays, info, sums])

    def record(self, timesteps: TimeStep, counts: Array, episodes: Array) -> tuple[Self, Array]:
        """Return the log with the episodes of `timesteps [T + 1, B]` added, and their new count.

        `counts [T, B]` are the step counts, and `episodes` is the count before. Reset steps add no
        reward or length.
        """
        size = len(self.returns)
        valid, ended = ~timesteps.last[:-1], timesteps.last[1:]

        def add(totals: PyTree, row: tuple[Array, PyTree]) -> tuple[PyTree, PyTree]:
            totals = jax.tree.map(lambda a, b: jnp.where(row[0], a + b, 0), totals, row[1])
            return totals, totals

        info = {key: timesteps.info[key][1:] for key in self.info}
        terms = timesteps.raw_reward[1:], valid, {key: info[key] for key in self.sums}
        (score, length, sums), (scores, lengths, summed) = jax.lax.scan(
            add, (self.score, self.length, self.sums), (valid, terms)
        )
        number = episodes + jnp.cumsum(ended.reshape(-1), dtype=jnp.int32)
        slot = jnp.where(ended.reshape(-1), (number - 1) % size, size)
        rings = jax.tree.map(
            lambda ring, rows: ring.at[slot].set(rows.reshape(-1), mode="drop"),
            (self.returns, self.lengths, self.steps, self.info),
            (scores, lengths, counts, info | summed),
        )
        fields: Any = score, length, *rings, sums
        return type(self)(*fields), number[-1]

    def without_under_way(self) -> Self:
        score, length, sums = jax.tree.map(jnp.zeros_like, (self.score, self.length, self.sums))
        return self._replace(score=score, length=length, sums=sums)

    def recent_means(self, episodes: Array) -> Metrics:
        """Return the mean return and `info` metrics of the last 100 episodes, or NaN before any.

        An episode whose value for an `info` key is NaN is left out of that key's mean.
        """
        number = episodes - 1 - jnp.arange(RECENT)
        rings = {
            "return_mean": self.returns,
            **dict(map(info_metric, self.info, self.info.values())),
        }
        slots, seen = number % len(self.returns), number >= 0
        known = {
            k: seen & (~jnp.isnan(ring[slots]) | (k == "return_mean")) for k, ring in rings.items()
        }
        return {
            k: jnp.mean(jnp.where(known[k], ring[slots], 0), where=known[k], dtype=jnp.float32)
            for k, ring in rings.items()
        }

    def read(self, first: int, end: int) -> Episodes:
        """Return episodes `first` to `end − 1` as NumPy arrays, less any that are overwritten."""
        size = len(self.returns)
        slots = np.arange(max(first, end - size), end) % size
        return Episodes(
            *(np.asarray(ring)[slots] for ring in (self.returns, self.lengths, self.steps))
        )


def step_counts(rollout: Rollout, steps: Array) -> Array:
    """Return `steps + B * (t + 1)` as `[T, B]`: the step count after each row of a rollout."""
    length, envs = rollout.action.shape[:2]
    rows = jnp.arange(1, length + 1, dtype=jnp.int32)[:, None]
    return jnp.broadcast_to(steps + envs * rows, (length, envs))


ACTING, LEARNING = 0, 1
NEVER = MAX_STEPS
# A cause is listed before its effects, so that it is the one reported in a tie.
FAULTS = ("overflow", "mask", "action", "observation", "reward", "parameter")


class Actor(NamedTuple):
    """The state that acting carries from one rollout to the next.

    Attributes:
        timestep: The newest time step, from which the next action is chosen.
        memory: The policy's recurrent state before that action.
        key: Fixed for the run. Each round's keys derive from it and the step count.
        rewards: The least and the greatest reward so far, counting 0. They bound the true values.
    """

    env: PyTree
    timestep: TimeStep
    memory: PyTree
    episodes: EpisodeLog
    key: Array
    rewards: Array


class LoopState(struct.PyTreeNode):
    """The state that `Trainer.step` takes and returns. A step donates `replay`, and only that.

    Attributes:
        faults: For each of `FAULTS`, the first step at which it happened: the step counter
            overflowed, a mask allowed nothing, a masked action was taken, or a value was not
            finite.
        pending: With a lag, the rollout that the next round learns from.
    """

    train: TrainState
    replay: PyTree
    actor: Actor
    faults: Array
    pending: Rollout | None = None


class Collected(NamedTuple):
    """The part of the loop state that collecting updates. It has no parameters to copy."""

    actor: Actor
    faults: Array
    steps: Array
    episodes: Array

    def into(self, state: LoopState) -> LoopState:
        train = state.train.replace(steps=self.steps, episodes=self.episodes)
        return state.replace(train=train, actor=self.actor, faults=self.faults)


class UpdateTotals(NamedTuple):
    """Metrics summed over updates, and the number of those updates."""

    sums: Metrics
    updates: Array


def round_key(key: Array, train: TrainState, purpose: int) -> Array:
    """Return `key` folded with the step count and `purpose`, which is `ACTING` or `LEARNING`."""
    return jax.random.fold_in(key, 2 * train.steps.astype(jnp.uint32) + purpose)


def restart_key(key: Array, train: TrainState) -> Array:
    """Return the key that seeds the environments when they restart at this step."""
    # Steps stop short of MAX_STEPS, so no round folds in this number.
    return jax.random.fold_in(jax.random.fold_in(key, jnp.uint32(2 * MAX_STEPS)), train.steps)


def rollout_shapes(agent: Agent, state: LoopState) -> Rollout:
    """Return the shapes and dtypes of the next rollout from `state`."""

    def stack(tree: PyTree, rows: int) -> PyTree:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), tree)

    actor, length = state.actor, agent.rollout_length
    action, memory, extras = jax.eval_shape(
        agent.act, state.train, actor.timestep.obs, actor.key, actor.memory
    )
    action, extras = stack((action, extras), length)
    return Rollout(stack(actor.timestep, length + 1), action, extras, memory)


def reset_recurrent_state(agent: Agent, spec: Spec, memory: PyTree, last: Array) -> PyTree:
    """Return the recurrent state, reset in the rows where `last [B]` marks an episode's end."""
    return where_rows(last, agent.init_memory(spec, len(last)), memory)


def record_rollout(spec: Spec, before: Collected, rollout: Rollout, memory: PyTree) -> Collected:
    """Return `before` with its actor, counters, episode log and faults updated for a rollout.

    The actor takes the last time step, the recurrent state `memory`, and the rewards' new range.
    """
    actor, faults, steps, episodes = before
    timesteps, counts = rollout.timesteps, step_counts(rollout, steps)
    games = spec.by_game(timesteps), counts[:, :: spec.rows_per_game]
    log, episodes = actor.episodes.record(*games, episodes)

    def first_fault(values: Array) -> Array:
        """Return the first step at which `values [T + 1, B, ...]` is not finite, or `NEVER`."""
        finite = jnp.isfinite(values).reshape(*values.shape[:2], -1).all(axis=-1)
        return jnp.where(finite[0].all(), jnp.where(finite[1:], NEVER, counts).min(), steps)

    overflow = jnp.where(steps >= NEVER - rollout.steps, NEVER - rollout.steps, NEVER)
    illegal: list[Any] = [NEVER, NEVER]
    if (legal := masks.split(spec, timesteps.obs[:-1])[1]) is not None:
        wrong = masks.stuck(spec, legal), ~masks.allowed(spec, legal, rollout.action)
        illegal = [jnp.where(each & ~timesteps.last[:-1], counts, NEVER).min() for each in wrong]
    not_finite = first_fault(timesteps.obs), first_fault(timesteps.raw_reward)
    found = jnp.stack([overflow, *illegal, *not_finite, NEVER])
    rewards = jnp.concatenate([actor.rewards, timesteps.reward.reshape(-1)])
    actor = actor._replace(
        timestep=jax.tree.map(lambda rows: rows[-1], timesteps),
        memory=memory,
        episodes=log,
        rewards=jnp.stack([rewards.min(), rewards.max()]),
    )
    after = Collected(actor, jnp.minimum(faults, found), steps + rollout.steps, episodes)
    return typed_like(after, before)


def learn(
    agent: Agent, train: TrainState, replay: PyTree, rollout: Rollout, key: Array, faults: Array
) -> tuple[TrainState, PyTree, Array, UpdateTotals]:
    """Learn from a rollout. Return the train state, replay buffer, faults and metric totals.

    The totals are each metric times the number of updates, and `update_norm`, the norm of the
    parameters' change. If that is not finite, a parameter fault is recorded.
    """
    *learnt, metrics = agent._learn(train, replay, rollout, round_key(key, train, LEARNING))
    new, replay = typed_like(tuple(learnt), (train, replay))
    moved = global_norm(optax.tree.sub(weights(new), weights(train)))
    faults = faults.at[-1].min(jnp.where(jnp.isfinite(moved), NEVER, train.steps))
    updates = new.updates - train.updates
    sums = {name: value * updates for name, value in metrics.items()}
    return new, replay, faults, UpdateTotals(sums | {"update_norm": moved}, updates)


learn_program = Program(learn, donate_argnames="replay")


def dispatch_learn(
    agent: Agent, state: LoopState, rollout: Rollout, deterministic: bool = False
) -> tuple[LoopState, UpdateTotals]:
    """Learn from a rollout without waiting, donating the buffer. Return the state and totals."""
    train, replay, faults, learnt = learn_program.jitted(deterministic)(
        agent, state.train, state.replay, rollout, state.actor.key, state.faults
    )
    return state.replace(train=train, replay=replay, faults=faults), learnt
