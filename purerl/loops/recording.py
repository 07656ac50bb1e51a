"""Plays whole episodes with a policy, and keeps their transitions."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from purerl import masks
from purerl.agents.base import Agent, Mode
from purerl.agents.state import TrainState
from purerl.envs.base import Env
from purerl.loops.evaluation import check_finite_params, choose_actions, episode_shares
from purerl.loops.packing import pack
from purerl.types import Array, Transitions


def played_episodes(
    agent: Agent, state: TrainState, env: Env, key: Array, episodes: int, mode: Mode
) -> Iterator[Transitions]:
    """Yield exactly `episodes` episodes as they end, each `[T, ...]` in NumPy.

    Actions are in the environment's units, rewards are unclipped, and observations have no mask.
    """
    check_finite_params(state)
    (policy,), remaining = (
        pack((jax.device_put(agent), state)),
        episode_shares(episodes, env.num_envs),
    )
    random = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    env_state, timestep = env.reset(key)
    memory, starts = None, np.zeros(env.num_envs, bool)
    running: list[list[Any]] = [[] for _ in remaining]
    while remaining.any():
        obs, last = np.array(timestep.obs), np.array(timestep.last)
        words = random.integers(2**32, size=2, dtype=np.uint32)
        action, memory = choose_actions(policy, obs, memory, starts, words, mode)
        env_state, timestep = env.send(env_state, action)()
        seen, following = (masks.split(state.spec, np.array(x))[0] for x in (obs, timestep.obs))
        outcome = (np.array(x) for x in (action, timestep.raw_reward, timestep.discount))
        rows, starts = (seen, *outcome, following, np.array(timestep.last), ~last), last
        for number in np.flatnonzero(~last & (remaining > 0)):
            running[number].append([array[number] for array in rows])
            if rows[5][number]:
                columns: list[Any] = [np.stack(each) for each in zip(*running[number], strict=True)]
                yield Transitions._make([*columns, None])
                running[number], remaining[number] = [], remaining[number] - 1
