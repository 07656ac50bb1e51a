"""Consecutive steps from the replay buffer, for an agent with a recurrent state."""

import jax
import jax.numpy as jnp

from purerl.replay.ring import Replay
from purerl.returns import n_step_window
from purerl.types import Array, Batch, History, PyTree


def with_memory(replay: Replay, memory: PyTree) -> Replay:
    """Store the recurrent state `[T, B, ...]` from before each of the newest T steps."""
    steps = len(jax.tree.leaves(memory)[0])
    rows = (replay.head + jnp.arange(-steps, 0)) % len(replay.last)
    return replay.replace(
        memory=jax.tree.map(lambda x, y: x.at[rows].set(y), replay.memory, memory)
    )


def sample_sequences(
    replay: Replay,
    key: Array,
    count: int,
    burn_in: int,
    length: int,
    n_step: int,
    gamma: Array | float,
    horizon: Array | None = None,
) -> tuple[Batch, Array]:
    """Draw `count` sequences uniformly, as a batch of `length * count` transitions in time order.

    Its `history` begins `burn_in` steps earlier, and ends `n_step` later. A sequence runs on across
    the end of an episode, and its rows past the newest step are not valid. The second result `[N]`
    is the row of the history that is each transition's `next_obs`.
    """
    size, envs = replay.last.shape
    start, env = jnp.divmod(replay.priorities.sample(key, count)[0], envs)
    rows = (start + jnp.arange(burn_in + length + n_step)[:, None]) % size
    index = (rows * envs + env).reshape(-1)
    stored = (jnp.cumsum(rows == replay.head, axis=0) == 0).reshape(-1)
    memory = jax.tree.map(lambda x: x[start, env], replay.memory)
    valid = (replay.priorities.raw[index] > 0) & stored
    history = History(replay.get(index, gamma).obs, memory, valid)

    trained = slice(burn_in * count, (burn_in + length) * count)
    batch = replay.get(index[trained], gamma, n_step, horizon)
    cut = replay.window(index[trained], n_step, horizon)[1]
    steps = n_step_window(jnp.zeros(cut.shape), jnp.ones(cut.shape), cut)[2]
    later = jnp.arange(len(index))[trained] + steps * count
    return batch._replace(valid=history.valid[trained], history=history), later
