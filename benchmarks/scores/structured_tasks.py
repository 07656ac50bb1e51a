"""The tasks and opponents of `scores.structured`. Importing it registers the Gymnasium ones."""

import functools
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import purerl


class Ferry(purerl.envs.Task):
    """Reach a quay with a gear and a throttle, and moor within 0.05 of it, in at most 10 steps.

    The gears are astern, ahead and moor. No fixed gear succeeds, and a fixed throttle seldom does.
    """

    actions = spaces.Dict(gear=spaces.Discrete(3), throttle=spaces.Box(0, 1, ()))
    spec = purerl.envs.spec_from_spaces("Ferry", spaces.Box(-3, 3, (1,)), actions)
    max_episode_steps = 10

    def start(self, key: Any) -> Any:
        side, distance = jax.random.split(key)
        return jax.random.rademacher(side, ()) * jax.random.uniform(distance, minval=0.2)

    def observe(self, x: Any) -> Any:
        return x[None]

    def advance(self, x: Any, action: Any, key: Any) -> Any:
        moors = action["gear"] == 2
        later = jnp.clip(x + jnp.array([-0.5, 0.5, 0])[action["gear"]] * action["throttle"], -3, 3)
        arrived = moors & (jnp.abs(x) < 0.05)
        return later, arrived + jnp.abs(x) - jnp.abs(later) - 0.02, moors, {"is_success": arrived}


class Auction(purerl.envs.Task):
    """In one step, name which of four bidders made the highest of `fewest` to `most` bids."""

    size, fewest, most = 40, 1, 20
    spec = purerl.envs.spec_from_spaces(
        "Auction", purerl.envs.PaddedSet(size, 5), spaces.Discrete(4)
    )
    max_episode_steps = 1

    def start(self, key: Any) -> Any:
        keys = jax.random.split(key, 5)
        count = jax.random.randint(keys[0], (), self.fewest, self.most + 1)
        places, winner = jnp.arange(self.size), jax.random.randint(keys[1], (), 0, count)
        below = jnp.where(
            places == winner, 0, jax.random.uniform(keys[2], places.shape, minval=0.1)
        )
        bidder = jax.nn.one_hot(jax.random.randint(keys[3], places.shape, 0, 4), 4)
        bids = jnp.column_stack([jnp.ones(self.size), jax.random.uniform(keys[4]) - below, bidder])
        return bids * (places < count)[:, None], bidder[winner]

    def observe(self, state: Any) -> Any:
        return state[0]

    def advance(self, state: Any, action: Any, key: Any) -> Any:
        return state, state[1][action], True


class Moving(gymnasium.Env):
    """gym-hybrid's `Moving-v0`, which is written for the old Gym."""

    observation_space = spaces.Box(-np.inf, np.inf, (10,))

    def __init__(self) -> None:
        from gym_hybrid.environments import MovingEnv

        self._env = MovingEnv()
        kind, amounts = self._env.action_space
        self.action_space = spaces.Tuple(
            [spaces.Discrete(kind.n), spaces.Box(amounts.low, amounts.high)]
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._env.np_random = self.np_random
        return np.float32(self._env.reset()), {}

    def step(self, action: Any) -> Any:
        obs, reward, done, _ = self._env.step((action[0], action[1].tolist()))
        return np.float32(obs), reward, done, False, {"is_success": done and reward > 0}


def without_velocity(obs: Any) -> Any:
    """Return Pendulum's observation with its velocity set to 0, as in RL Zoo's `PendulumNoVel`."""
    return obs * np.float32([1, 1, 0])


_LINES = [slice(i, i + 3) for i in (0, 3, 6)] + [slice(i, 9, 3) for i in range(3)]
_LINES += [slice(0, 9, 4), slice(2, 7, 2)]


@functools.cache
def _outcomes(board: tuple[int, ...]) -> dict[int, int]:
    """Return each move's result under perfect play, on a board where the mover's marks are 1."""

    def result(move: int) -> int:
        after = (*board[:move], 1, *board[move + 1 :])
        if any(sum(after[line]) == 3 for line in _LINES):
            return 1
        return -max(_outcomes(tuple(-mark for mark in after)).values(), default=0)

    return {move: result(move) for move in range(9) if not board[move]}


def perfect(obs: Any, random: np.random.Generator) -> int:
    """Play tic-tac-toe perfectly, choosing at random among the moves that are equally good."""
    marks = obs["observation"].reshape(9, 2)
    results = _outcomes(tuple((marks[:, 0] - marks[:, 1]).tolist()))
    return int(random.choice([move for move in results if results[move] == max(results.values())]))


gymnasium.register("Moving-v0", Moving, max_episode_steps=201)
