"""Episode scores, kept on the device in a ring of fixed size."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from purerl.envs.info import figure
from purerl.types import Array, Metrics, PyTree, Rollout

RECENT = 100  # episodes in the moving average


class Episodes(NamedTuple):
    """Finished episodes, oldest first. Each array is `[N]`.

    Attributes:
        returns: Sums of unclipped rewards.
        lengths: Transitions in each.
        steps: The run's step count when each ended.
    """

    returns: np.ndarray
    lengths: np.ndarray
    steps: np.ndarray


class EpisodeLog(NamedTuple):
    """The episodes under way `[B]`, and finished ones; number n lies at `n % size`.

    Attributes:
        info: Of each key that is logged, each finished episode's sum or last value.
        sums: Of those that are summed, the episodes' under way.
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

    def record(self, rollout: Rollout, steps: Array, episodes: Array) -> tuple[Self, Array]:
        """Add a rollout that began at these counts. Also returns the new count of episodes."""
        timesteps, size = rollout.timesteps, len(self.returns)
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
            (scores, lengths, step_counts(rollout, steps), info | summed),
        )
        fields: Any = score, length, *rings, sums
        return type(self)(*fields), number[-1]

    def without_under_way(self) -> Self:
        score, length, sums = jax.tree.map(jnp.zeros_like, (self.score, self.length, self.sums))
        return self._replace(score=score, length=length, sums=sums)

    def recent_means(self, episodes: Array) -> Metrics:
        """Over the last hundred episodes, by their names in the logs; NaN before the first ends.

        An episode whose value of a key of `info` is NaN has no share in that key's mean.
        """
        number = episodes - 1 - jnp.arange(RECENT)
        rings = {"return_mean": self.returns, **dict(map(figure, self.info, self.info.values()))}
        slots, seen = number % len(self.returns), number >= 0
        known = {
            k: seen & (~jnp.isnan(ring[slots]) | (k == "return_mean")) for k, ring in rings.items()
        }
        return {
            k: jnp.mean(jnp.where(known[k], ring[slots], 0), where=known[k], dtype=jnp.float32)
            for k, ring in rings.items()
        }

    def read(self, first: int, end: int) -> Episodes:
        """Episodes `first` to `end − 1` on the host, as far as the ring still has them."""
        size = len(self.returns)
        slots = np.arange(max(first, end - size), end) % size
        return Episodes(
            *(np.asarray(ring)[slots] for ring in (self.returns, self.lengths, self.steps))
        )


def step_counts(rollout: Rollout, steps: Array) -> Array:
    """The run's step count `[T, B]` after each step of a rollout that began at `steps`."""
    length, envs = rollout.action.shape[:2]
    rows = jnp.arange(1, length + 1, dtype=jnp.int32)[:, None]
    return jnp.broadcast_to(steps + envs * rows, (length, envs))
