"""A circular replay buffer of single frames. Sampling rebuilds frame stacks and n-step returns."""

import math
from typing import Self

import chex
import jax.numpy as jnp
from flax import struct

from purerl.errors import InputError
from purerl.replay.priorities import Priorities, importance_weights
from purerl.returns import n_step_window
from purerl.types import Array, Batch, Dataset, PyTree, Rollout, Spec

_OVERVIEW_VALUES = 2**24


class Replay(struct.PyTreeNode):
    """A replay buffer for B environments. Donate it to `jit` to update it in place.

    Each array is `[rows, B, ...]`, and a row holds a `TimeStep` and the action taken on it.
    A transition's index is `row * B + environment`. Reset steps, the newest row (which has no
    action yet) and the oldest rows (whose stacks are partly overwritten) have priority 0.

    Attributes:
        head: The row of the newest time step.
        added: Steps added so far, overwritten ones included.
        goal_rewards: For hindsight, the highest goal reward seen in a non-terminal step and in a
            terminal step.
        memory: For a recurrent agent, its state before each row's action.
        data: A dataset's steps, which are drawn beside these. Checkpoints leave it out.

    Examples:
        >>> replay = purerl.replay.Replay.create(purerl.Spec.with_choices(2, obs_shape=()), 8, 1)
        >>> ones = np.ones((3, 1), np.float32)
        >>> steps = purerl.TimeStep(ones, ones, ones, last=ones < 0, info={})
        >>> replay = jax.jit(purerl.replay.Replay.add)(replay, purerl.Rollout(steps, ones[:2]))
        >>> replay.get(np.array([0]), gamma=0.5, n_step=2).reward.tolist()
        [1.5]
    """

    frame: Array
    action: Array
    reward: Array
    discount: Array
    last: Array
    priorities: Priorities
    head: Array
    added: Array
    spec: Spec = struct.field(pytree_node=False)
    goal_rewards: Array | None = None
    data: "Replay | None" = None
    memory: PyTree = None

    @classmethod
    def create(cls, spec: Spec, capacity: int, num_envs: int, alpha: Array | float = 0.0) -> Self:
        """Return an empty buffer for `capacity` steps in all, shared among `num_envs` environments.

        `alpha` is the priorities' exponent, and 0 samples uniformly.
        """
        shape = (math.ceil(capacity / num_envs) + spec.frames, num_envs)
        return cls(
            frame=jnp.zeros((*shape, math.prod(spec.frame_shape)), spec.obs_dtype),
            action=jnp.zeros((*shape, *spec.action_shape), spec.action_dtype),
            reward=jnp.zeros(shape, jnp.float32),
            discount=jnp.zeros(shape, jnp.float32),
            last=jnp.zeros(shape, bool),
            priorities=Priorities.create(jnp.zeros(math.prod(shape)), alpha),
            head=jnp.zeros((), jnp.int32),
            added=jnp.zeros((), jnp.int32),
            spec=spec,
        )

    @classmethod
    def of(cls, data: Dataset, spec: Spec) -> Self:
        """Return a full buffer of one environment, from which a dataset is drawn uniformly."""
        rows = len(data.last)
        return cls(
            frame=data.frame.reshape(rows, 1, -1),
            action=data.action[:, None],
            reward=data.reward[:, None],
            discount=data.discount[:, None],
            last=data.last[:, None],
            priorities=Priorities.create(data.trained_on, 0.0),
            head=jnp.int32(rows - 1),
            added=jnp.int32(rows),
            spec=spec,
        )

    def overview(self, gamma: Array | float) -> Batch:
        """Return one-step transitions from all over a full buffer, to take statistics from."""
        most = min(max(_OVERVIEW_VALUES // math.prod(self.spec.obs_shape), 64), 2**16)
        return self.get(
            jnp.linspace(0, self.last.size - 1, min(self.last.size, most), dtype=int), gamma
        )

    def add(self, rollout: Rollout) -> Self:
        """Append a rollout. Its transitions get the largest priority so far.

        If it does not start where the previous one ended, the episodes so far are closed as if
        by a time limit, so that unrelated steps are never joined. The oldest rows are overwritten.
        A rollout larger than the buffer raises an `InputError`.
        """
        (rows, envs), frames = self.last.shape, self.spec.frames
        steps, length = rollout.timesteps, len(rollout.action)
        chex.assert_shape(steps.obs, (length + 1, envs, *self.spec.obs_shape))
        chex.assert_shape([steps.reward, steps.discount, steps.last], (length + 1, envs))
        chex.assert_shape(rollout.action, (length, envs, *self.spec.action_shape))
        if length + frames > rows:
            raise InputError(
                f"A rollout of {rollout.steps} steps does not fit in a replay of "
                f"{(rows - frames) * envs}."
            )

        frame = self.spec.newest_frame(steps.obs).reshape(length + 1, envs, -1)
        joins = jnp.all(frame[0] == self.frame[self.head]) & jnp.all(
            steps.last[0] == self.last[self.head]
        )
        empty = self.added == 0
        gap = ~joins & ~empty
        start = self.head + gap * frames
        at = (start + jnp.arange(length + 1)) % rows
        # A first stack has no rows behind it, so it is stored whole. Row `rows` is dropped.
        behind = jnp.where(gap | empty, (start + jnp.arange(1 - frames, 0)) % rows, rows)
        if frames > 1:
            older = steps.obs[0, :, :-1].swapaxes(0, 1).reshape(frames - 1, envs, -1)
            frame = jnp.concatenate([older, frame])
        closed = jnp.where(gap & (at[-1] != self.head), self.head, rows)
        flags = jnp.ones((1, envs), bool), jnp.zeros((frames - 1, envs), bool), steps.last
        # In one write, since with a single environment XLA would copy the array between two.
        last = self.last.at[jnp.hstack([closed, behind, at])].set(jnp.vstack(flags), mode="drop")

        drawable = jnp.concatenate([~steps.last[:-1], jnp.zeros((frames, envs), bool)])
        priorities = self.priorities.update(
            self._indices(start, length + frames),
            jnp.where(drawable, self.priorities.largest, 0).reshape(-1),
        )
        return self.replace(
            frame=self.frame.at[jnp.concatenate([behind, at])].set(frame, mode="drop"),
            action=self.action.at[at[:-1]].set(rollout.action.astype(self.action.dtype)),
            # The first time step's reward came with the last rollout, which may have had a bonus.
            reward=self.reward.at[at[1:]].set(steps.reward[1:]),
            discount=self.discount.at[at].set(steps.discount),
            last=last,
            priorities=priorities,
            head=at[-1],
            added=self.added + rollout.steps,
        )

    def end_episodes(self) -> Self:
        """Truncate every running episode, so that the next rollout is never joined to it."""
        return self.replace(last=self.last.at[self.head].set(True))

    def newest(self, length: int) -> Array:
        """Return the indices `[length * B]` of the last `length` steps of each environment."""
        return self._indices(self.head - length, length)

    def spread(self, count: int) -> Array:
        """Return `count` flattened frames `[count, size]`, evenly spaced over the stored steps."""
        stored = jnp.minimum(self.added, self.last.size)
        back = (jnp.arange(count) * (stored / count)).astype(jnp.int32)
        row, env = jnp.divmod(back, self.last.shape[1])
        return self.frame[(self.head - row) % len(self.last), env]

    def steps_per_reward(self) -> Array:
        """Return a scalar: the stored steps for each nonzero reward, or all if there is none."""
        return jnp.minimum(self.added, self.reward.size) / jnp.count_nonzero(self.reward).clip(1)

    def window(
        self, index: Array, n_step: int, horizon: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the rows `[n_step, N]` after each of `index [N]`, and where a window has to end.

        It ends with its episode, at the newest row, and after any `horizon` steps.
        """
        row, env = jnp.divmod(index, self.last.shape[1])
        later = jnp.arange(1, n_step + 1)[:, None]
        ahead = (row + later) % len(self.last)
        cut = self.last[ahead, env] | (ahead == self.head)
        return ahead, cut if horizon is None else cut | (later >= horizon)

    def get(
        self, index: Array, gamma: Array | float, n_step: int = 1, horizon: Array | None = None
    ) -> Batch:
        """Return the batch of n-step transitions that start at `index [N]`.

        A window is cut short where its episode ends and at the newest row; it then bootstraps
        from there, so every transition can be learnt from as soon as it is stored. `horizon`,
        which may be traced, lowers n from the static `n_step`.
        """
        chex.assert_rank(index, 1)
        rows, envs = self.last.shape
        row, env = jnp.divmod(index, envs)
        ahead, cut = self.window(index, n_step, horizon)
        reward, discount, length = n_step_window(
            self.reward[ahead, env], gamma * self.discount[ahead, env], cut
        )
        return Batch(
            obs=self._observation(row, env),
            action=self.action[row, env],
            reward=reward,
            discount=discount,
            next_obs=self._observation((row + length) % rows, env),
            valid=self.priorities.raw[index] > 0,
            indices=index,
        )

    def sample(
        self,
        key: Array,
        size: int,
        gamma: Array | float,
        n_step: int = 1,
        beta: Array | float = 1.0,
        used: Array | None = None,
        horizon: Array | None = None,
    ) -> Batch:
        """Draw `size` transitions by priority, with importance weights for the exponent `beta`.

        With `used`, which may be traced, only that many leading rows are valid. `horizon` is as
        in `get`.
        """
        index, probability = self.priorities.sample(key, size)
        if used is not None:
            probability = jnp.where(jnp.arange(size) < used, probability, 0)
        batch = self.get(index, gamma, n_step, horizon)
        return batch._replace(weight=importance_weights(probability, beta), valid=probability > 0)

    def set_priorities(self, batch: Batch, priority: Array) -> Self:
        """Set the raw `priority [N]`, above 0, of the valid rows of a batch from this buffer.

        A batch without `indices` or `valid` raises an `InputError`.
        """
        if batch.indices is None or batch.valid is None:
            raise InputError("Priorities can only be set for a batch from the replay buffer.")
        index = jnp.where(batch.valid, batch.indices, self.last.size)
        return self.replace(priorities=self.priorities.update(index, priority))

    def _indices(self, first_row: Array, count: int) -> Array:
        rows, envs = self.last.shape
        return ((first_row % rows) * envs + jnp.arange(count * envs)) % (rows * envs)

    def _observation(self, row: Array, env: Array) -> Array:
        """Rebuild the frame stacks that end at `row [N]`, padded with the episode's first frame."""
        stack = [row]
        for _ in range(self.spec.frames - 1):
            before = (stack[0] - 1) % len(self.last)
            stack.insert(0, jnp.where(self.last[before, env], stack[0], before))
        frames = self.frame[jnp.stack(stack, axis=1), env[:, None]]
        return frames.reshape(len(row), *self.spec.obs_shape)
