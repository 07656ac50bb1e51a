"""A JaxMARL game as one `Task`, whose observation is its agents' table."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from purerl.envs.games.team import DISCOUNT, LAST, MASK, OBSERVATION, REWARD, STATE, team_of
from purerl.envs.gymnasium.nested import is_continuous
from purerl.envs.gymnasium.worker import silenced
from purerl.envs.jax.suites import NO_LIMIT, Suite, gymnasium_space, known_id
from purerl.envs.spaces import space_of
from purerl.errors import InputError, import_extra
from purerl.types import Array, PyTree

PREFIX = "jaxmarl/"


class JaxMarl(Suite):
    """Steps every agent of a JaxMARL game. See `Team` for the table. Its reward is their mean.

    JaxMARL reports its time limit as a termination, so `_terminations` finds the true ones.
    """

    def __init__(self, name: str, options: Mapping[str, Any], with_state: bool) -> None:
        # Its import prints which extras are missing, and swaps a notebook's streams for Python's.
        with (
            silenced(),
            contextlib.redirect_stdout(sys.stdout),
            contextlib.redirect_stderr(sys.stderr),
        ):
            suite = import_extra("jaxmarl", "jaxmarl", name)
        bare = known_id(name, suite.registered_envs)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Brax System")
                self._env = env = suite.make(bare, **options)
        except Exception as error:
            raise InputError(f"{name} could not be made: {error}") from error
        self._family = type(env).__module__.removeprefix("jaxmarl.environments.").partition(".")[0]
        if self._family == "mabrax" and env.auto_reset:  # which would lose the final observation
            env.env = env.env.env
        obs, state = jax.eval_shape(env.reset, jax.random.PRNGKey(0))
        if not (isinstance(obs, Mapping) and obs.keys() >= {*env.agents}):
            raise InputError(
                f"{name} is not supported, since it departs from JaxMARL's interface: its "
                "observations are no dict by agent."
            )
        observations = {x: spaces.Box(-np.inf, np.inf, obs[x].shape) for x in env.agents}
        self._actions = [gymnasium_space(env.action_space(agent)) for agent in env.agents]
        self._legal = self._mask_method(state)
        self._endless, limit = _without_limit(env), self._own_limit()
        self.max_episode_steps = limit[0] if limit else NO_LIMIT
        whole = space_of(obs["world_state"]) if "world_state" in obs else None
        team = team_of(observations, self._actions, with_state, whole, bool(self._legal))
        self.team = team._replace(limit=limit)
        self._prepare(name, self.team.joint_actions())

    def _mask_method(self, state: PyTree) -> Callable[[PyTree], Any] | None:
        """Return the method that says which actions are legal, if the game has one."""
        env = self._env
        method = getattr(env, "get_legal_moves", env.get_avail_actions)  # Hanabi has its own name
        try:
            masks = jax.eval_shape(method, state)
        except NotImplementedError:
            return None
        # JaxNav's is a placeholder, and SMAX has one even for continuous actions.
        fit = (
            not is_continuous(space) and masks[agent].size == spaces.flatdim(space)
            for agent, space in zip(env.agents, self._actions, strict=True)
        )
        return method if all(fit) else None

    def _own_limit(self) -> tuple[int, str] | None:
        env = self._env
        if self._family == "mabrax" and env.episode_length:
            return -(-env.episode_length // env.action_repeat), "episode_length"
        if self._family == "coin_game":
            return env.num_inner_steps * env.num_outer_steps, "num_outer_steps"
        if not hasattr(env, "max_steps"):
            return None
        late = self._family in ("mpe", "smax")  # which read their clock before it advances
        option = "num_agents" if self._family == "switch_riddle" else "max_steps"
        return int(env.max_steps) + late, option

    def _terminations(self, arguments: Any, done: Any, info: Any) -> Any:
        """Return what `done` would be with no time limit, after `step_env(*arguments)`."""
        if self._family == "mabrax":
            return {key: x & (info.get("truncation", 0) == 0) for key, x in done.items()}
        if self._family == "coin_game":  # which only its clock ends
            return dict.fromkeys(done, False)
        return self._endless.step_env(*arguments)[3]  # XLA computes the work of both steps once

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
        arguments = key, inner, actions
        obs, inner, rewards, done, info = self._env.step_env(*arguments)
        ended = self._terminations(arguments, done, info)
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
        if self._legal:
            legal = stacked(self._legal(state), columns[MASK])
            found[MASK] = jnp.where(out[:, None], blank[:, columns[MASK]], legal)
        outcome = {REWARD: reward, DISCOUNT: ~ended, LAST: out}
        parts = [found.get(key, blank[:, at]) for key, at in columns.items()]
        return jnp.column_stack([*parts, *outcome.values()]).astype(jnp.float32)


def _without_limit(env: Any) -> Any:
    """Return a shallow copy of a game, and of any that it wraps, with `max_steps` lifted."""
    other = object.__new__(type(env))  # copy.copy would recurse in a wrapper's __getattr__
    vars(other).update(vars(env), max_steps=NO_LIMIT)
    if "_env" in vars(env):
        other._env = _without_limit(env._env)
    return other


def _dtype(space: Any) -> Any:
    return jnp.float32 if space.dtype.kind == "f" else jnp.int32
