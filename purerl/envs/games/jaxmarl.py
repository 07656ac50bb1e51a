"""A JaxMARL game as one `Task`, whose observation is its agents' table."""

import contextlib
import copy
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from purerl.envs.games.team import DISCOUNT, LAST, MASK, OBSERVATION, REWARD, STATE, team_of
from purerl.envs.gymnasium.worker import silenced
from purerl.envs.jax.suites import NO_LIMIT, Suite, gymnasium_space, known_id
from purerl.errors import InputError, import_extra
from purerl.types import Array, PyTree

PREFIX = "jaxmarl/"


class JaxMarl(Suite):
    """Steps every agent of a JaxMARL game. See `Team` for the table. Its reward is their mean.

    JaxMARL reports its time limit as a termination, so true ones come from a copy with no limit.
    """

    def __init__(self, name: str, options: Mapping[str, Any], with_state: bool) -> None:
        # Its import prints which extras are missing, and swaps a notebook's streams for Python's.
        with (
            silenced(),
            contextlib.redirect_stdout(sys.stdout),
            contextlib.redirect_stderr(sys.stderr),
        ):
            suite = import_extra("jaxmarl", "jaxmarl", name)
        try:
            self._env = env = suite.make(known_id(name, suite.registered_envs), **options)
        except TypeError as error:
            raise InputError(f"{name} could not be made: {error}") from error
        self._endless = copy.copy(env)
        self._endless.max_steps = NO_LIMIT
        self.max_episode_steps = int(getattr(env, "max_steps", NO_LIMIT)) + 1  # as it counts them
        obs, state = jax.eval_shape(env.reset, jax.random.PRNGKey(0))
        self._has_masks = False
        with contextlib.suppress(NotImplementedError):
            self._has_masks = bool(jax.eval_shape(env.get_avail_actions, state))
        observations = {x: spaces.Box(-np.inf, np.inf, obs[x].shape) for x in env.agents}
        self._actions = [gymnasium_space(env.action_space(agent)) for agent in env.agents]
        size = obs["world_state"].size if "world_state" in obs else 0
        self.team = team_of(
            observations, self._actions, size if with_state else None, self._has_masks
        )
        self._prepare(name, self.team.joint_actions())

    def _reset(self, key: Array) -> tuple[PyTree, PyTree]:
        obs, state = self._env.reset(jax.random.key_data(key))
        nobody = jnp.zeros(len(self._actions), bool)
        return self._table(obs, state, 0.0 * nobody, nobody, nobody), (state, nobody)

    def _step(self, state: PyTree, action: Array, key: Array) -> tuple[Any, ...]:
        def in_order(by_agent: Mapping[str, Array]) -> Array:
            return jnp.stack([jnp.reshape(by_agent[agent], ()) for agent in self._env.agents])

        (inner, were_out), key = state, jax.random.key_data(key)
        actions = {
            agent: row[: int(np.prod(space.shape))].reshape(space.shape).astype(_dtype(space))
            for agent, row, space in zip(self._env.agents, action, self._actions, strict=True)
        }
        # XLA computes the two calls' shared work once.
        ended = self._endless.step_env(key, inner, actions)[3]
        obs, inner, rewards, done, _ = self._env.step_env(key, inner, actions)
        reward, out = in_order(rewards) * ~were_out, were_out | in_order(done) | done["__all__"]
        table = self._table(obs, inner, reward, in_order(ended) | ended["__all__"], out)
        return (table, (inner, out)), reward.mean(), out.all(), {}

    def _table(self, obs: Any, state: PyTree, reward: Array, ended: Array, out: Array) -> Array:
        def stacked(by_agent: Mapping[str, Array], at: slice) -> Array:
            rows = (by_agent[agent].ravel().astype(jnp.float32) for agent in self._env.agents)
            return jnp.stack([jnp.pad(row, (0, at.stop - at.start - len(row))) for row in rows])

        blank, columns = self.team.blank_table(), self.team.columns
        found = {OBSERVATION: stacked(obs, columns[OBSERVATION])}
        if STATE in columns:
            whole = obs.get("world_state", found[OBSERVATION]).ravel()
            found[STATE] = jnp.broadcast_to(whole, (len(blank), len(whole)))
        if self._has_masks:
            legal = stacked(self._env.get_avail_actions(state), columns[MASK])
            found[MASK] = jnp.where(out[:, None], blank[:, columns[MASK]], legal)
        outcome = {REWARD: reward, DISCOUNT: ~ended, LAST: out}
        parts = [found.get(key, blank[:, at]) for key, at in columns.items()]
        return jnp.column_stack([*parts, *outcome.values()]).astype(jnp.float32)


def _dtype(space: Any) -> Any:
    return jnp.float32 if space.dtype.kind == "f" else jnp.int32
