"""A pixel task small enough to learn in seconds on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np

from purerl.envs.in_jax import Task
from purerl.types import Array, Spec

CELLS, CELL_PIXELS = 6, 6


class Catch(Task):
    """Move a paddle (left, stay, right) under a falling ball: reward 1 for a catch, −1 for a miss.

    The ball falls straight or drifts sideways and wraps around, which only the stack of two
    36×36 frames shows. Every ball can be caught; a random policy scores about −0.67.
    The state is (ball row, ball column, drift, paddle column).
    """

    spec = Spec.with_choices(
        3, obs_shape=(2, CELLS * CELL_PIXELS, CELLS * CELL_PIXELS), obs_dtype="uint8", frames=2
    )
    max_episode_steps = CELLS
    fps = 4
    action_names = ("LEFT", "NOOP", "RIGHT")

    def start(self, key: Array) -> Array:
        drift, column = jnp.divmod(jax.random.randint(key, (), 0, 3 * CELLS), CELLS)
        return jnp.stack([0, column, drift - 1, CELLS // 2])

    def observe(self, state: Array) -> Array:
        row, column, _, paddle = state
        cell = jnp.arange(CELLS * CELL_PIXELS) // CELL_PIXELS
        y, x = cell[:, None], cell
        lit = ((y == row) & (x == column)) | ((y == CELLS - 1) & (x == paddle))
        return lit * jnp.uint8(255)

    def render(self, state: np.ndarray) -> np.ndarray:
        return np.stack([self.observe(jnp.asarray(state))] * 3, axis=-1)

    def advance(self, state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        row, column, drift, paddle = state
        row, column = row + 1, (column + drift) % CELLS
        paddle = jnp.clip(paddle + action - 1, 0, CELLS - 1)
        landed = row == CELLS - 1
        reward = jnp.where(landed, jnp.where(column == paddle, 1.0, -1.0), 0.0)
        return jnp.stack([row, column, drift, paddle]), reward, landed
