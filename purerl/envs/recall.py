"""A task that no policy without a memory can solve."""

import jax
import jax.numpy as jnp
import numpy as np

from purerl.envs.in_jax import Task
from purerl.errors import InputError
from purerl.types import Array, Spec


class Recall(Task):
    """A cue of −1 or 1 is shown once. After `delay` steps, action 0 or 1 has to name it.

    The right answer earns 1 and the wrong one −1, so chance is 0. The observation is the cue (0
    once it is gone) and whether the answer is due. The state is (cue, steps so far).
    """

    spec = Spec.with_choices(2, obs_shape=(2,))
    fps = 4

    def __init__(self, delay: int = 10) -> None:
        if not isinstance(delay, int) or delay < 1:
            raise InputError(f"delay should be an integer of at least 1, not {delay!r}.")
        self._delay, self.max_episode_steps = delay, delay + 1

    def start(self, key: Array) -> Array:
        return jnp.stack([jax.random.rademacher(key, ()), 0])

    def observe(self, state: Array) -> Array:
        cue, elapsed = state
        return jnp.stack([cue * (elapsed == 0), elapsed == self._delay])

    def render(self, state: np.ndarray) -> np.ndarray:
        """Blue for −1 and orange for 1, black while waiting, and white once the answer is due."""
        cue, elapsed = state
        shown = (31, 119, 180) if cue < 0 else (255, 127, 14)
        return np.full((32, 32, 3), 255 * (elapsed >= self._delay) if elapsed else shown, np.uint8)

    def advance(self, state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        cue, elapsed = state
        due = elapsed == self._delay
        return state.at[1].add(1), due * cue * (2 * action - 1), due
