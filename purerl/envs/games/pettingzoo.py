"""A PettingZoo game as one Gymnasium environment, whose observation is its agents' table.

Subprocesses import this module, so it must not import JAX.
"""

import contextlib
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from purerl.envs.games.team import (
    LAST,
    MASK,
    OBSERVATION,
    REWARD,
    STATE,
    team_of,
    without_mask,
)
from purerl.envs.gymnasium.nested import action_leaves, unpacked_action
from purerl.errors import InputError, import_extra, suggest

PREFIX, LOST, CYCLES = "pettingzoo/", "lost", "max_cycles"
Opponent = Callable[[Any, np.random.Generator], Any] | str


def make_game(name: str, **options: Any) -> Any:
    """Make `pettingzoo/ID` from PettingZoo's registry, in the parallel form if it has one."""
    suite, bare = import_extra("pettingzoo", "pettingzoo", name), name.removeprefix(PREFIX)
    with contextlib.suppress(ImportError):
        importlib.import_module("mpe2")  # which registers the particle environments
    if bare not in suite.aec_registry and bare not in suite.parallel_registry:
        known = [PREFIX + each for each in suite.aec_registry]
        raise InputError(f"Unknown environment '{name}'.{suggest(name, known)}")
    return suite.make("parallel" if bare in suite.parallel_registry else "aec", bare, **options)


def as_one_env(factory: Callable[[], Any], with_state: bool, opponent: Opponent | None) -> Any:
    """Return `factory()`, as a `Game` if it is PettingZoo's."""
    env = factory()
    is_game = hasattr(env, "possible_agents") and not isinstance(env, gymnasium.Env)
    return Game(env, with_state, opponent) if is_game else env


class Game(gymnasium.Env):
    """Steps a parallel game, or makes one move of a turn-based one. See `Team` for the table.

    Its own reward is the score: the mean over agents. An agent whose turn it is not observes the
    game, and has one legal action, which is ignored.

    Args:
        opponent: `"random"`, or a function of an observation and a generator that gives an action.
            It plays one of two agents, a different one in each game. That one's row stays out of
            the game, and the score is the other's return.
    """

    def __init__(self, env: Any, with_state: bool, opponent: Opponent | None) -> None:
        self.game, self._names, self._opponent = env, list(env.possible_agents), opponent
        self.has_opponent = opponent is not None
        if self.has_opponent and len(self._names) != 2:
            raise InputError(f"An opponent is for games of two players, not {len(self._names)}.")
        self._takes_turns = hasattr(env, "agent_iter")
        self.metadata, self.render_mode = env.metadata, getattr(env.unwrapped, "render_mode", None)
        observations = {name: env.observation_space(name) for name in self._names}
        actions = [env.action_space(name) for name in self._names]
        self._spaces = list(map(without_mask, observations.values()))
        self._actions = list(map(action_leaves, actions))
        first, infos = self._restart(0, None)
        has_masks = any(_mask(first[name], infos.get(name)) is not None for name in first)
        has_masks |= any(without_mask(space) is not space for space in observations.values())
        self._state_space = getattr(env, "state_space", None)
        how = with_state, self._state_space, has_masks, self._takes_turns
        self.team = team_of(observations, actions, *how)._replace(limit=self._own_limit())
        self._columns, self._blank = self.team.columns, self.team.blank_table()
        self.observation_space = spaces.Box(-np.inf, np.inf, self._blank.shape)
        self.action_space = self.team.joint_actions()
        self._first_choices = np.cumsum([0, *np.ravel(getattr(self.team.action, "nvec", 1))[:-1]])
        self._seat = -1  # the opponent's

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self.has_opponent:
            drawn = seed is not None or self._seat < 0
            self._seat = int(self.np_random.integers(2)) if drawn else 1 - self._seat
        self._table, self._returns = self._blank.copy(), np.zeros(len(self._names))
        self._obs, infos = self._restart(seed, options)
        self._gone: set[Any] = set()
        table, _, _, _, info = self._results(self._obs, {}, {}, {}, infos)
        return table, info

    def step(self, action: np.ndarray) -> Any:
        game = self.game
        if not self._takes_turns:
            return self._results(*game.step({x: self._action(x, action) for x in game.agents}))
        game.step(self._action(game.agent_selection, action))
        obs = {name: game.observe(name) for name in game.agents if name not in self._gone}
        outcome = [dict(x) for x in (game.rewards, game.terminations, game.truncations, game.infos)]
        while game.agents and (
            game.terminations[game.agent_selection] or game.truncations[game.agent_selection]
        ):
            mover = game.agent_selection
            game.step(None)  # which only removes that agent, and may pass the turn to another
            if game.agents and game.agent_selection != mover:
                obs[game.agent_selection] = game.observe(game.agent_selection)
        return self._results(obs, *outcome)

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.game.unwrapped, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.game.unwrapped, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        setattr(self.game.unwrapped, name, value)
        return True

    def _own_limit(self) -> tuple[int, str] | None:
        core = self.game.unwrapped
        for holder in (core, getattr(core, "env", None)):  # some keep their simulator apart
            if isinstance(cycles := getattr(holder, CYCLES, None), int | np.integer) and cycles > 0:
                return int(cycles) * (len(self._names) if self._takes_turns else 1), CYCLES
        return None

    def _restart(self, seed: int | None, options: Any) -> tuple[Any, Any]:
        """Reset the game, and return the observations and infos of the agents that are in it."""
        result = self.game.reset(seed=seed, options=options)
        if not self._takes_turns:
            return result
        return {name: self.game.observe(name) for name in self.game.agents}, self.game.infos

    def _action(self, name: Any, actions: np.ndarray) -> Any:
        row = self._names.index(name)
        if row != self._seat:
            return unpacked_action(self._actions[row], actions[row])
        if callable(self._opponent):
            return self._opponent(self._obs[name], self.np_random)
        space, legal = self.game.action_space(name), self._table[row, self._columns[MASK]]
        if legal.size:
            each = np.split(legal, self._first_choices[1:])
            drawn = np.array([self.np_random.choice(np.flatnonzero(x)) for x in each])
            return unpacked_action(self._actions[row], np.ravel(space.start) + drawn)
        space.seed(int(self.np_random.integers(2**31)))
        return space.sample()

    def _results(self, obs: Any, rewards: Any, ended: Any, cut: Any, infos: Any) -> Any:
        """Write a step's results, each a dict by agent, into the table. Return Gymnasium's five."""
        table, columns, self._obs = self._table, self._columns, obs
        were_in = table[:, LAST] == 0
        for row, name in enumerate(self._names):
            out = bool(ended.get(name) or cut.get(name) or name not in self.game.agents)
            table[row, REWARD:] = rewards.get(name, 0), not ended.get(name), out
            self._gone |= {name} if out and were_in[row] else set()
            if obs.get(name) is not None:
                flat: Any = spaces.flatten(self._spaces[row], without_mask(obs[name]))
                table[row, : len(flat)] = flat
            waits = self._takes_turns and (out or name != self.game.agent_selection)
            if self._takes_turns:
                table[row, columns["to_move"]] = not waits
            mask = _mask(obs.get(name), infos.get(name))
            if self.team.choices:
                self._write_mask(row, out, waits, mask)
            elif mask is not None and not out:
                raise InputError(
                    f"{name} has an {MASK} now, but the first reset gave none. Give one at every "
                    "reset too, even if all actions are legal then."
                )
        table[~were_in, REWARD:LAST] = 0, 1
        if STATE in columns:
            table[:, columns[STATE]] = self._state()
        self._returns += table[:, REWARD]
        if self._seat < 0:
            return table.copy(), float(table[:, REWARD].mean()), table[:, LAST].all(), False, {}
        own, shown = 1 - self._seat, table.copy()
        shown[self._seat, LAST], lead = 1, self._returns[own] - self._returns[self._seat]
        info = {"is_success": float(lead > 0), LOST: float(lead < 0)}
        return shown, float(table[own, REWARD]), bool(table[own, LAST]), False, info

    def _write_mask(self, row: int, out: bool, waits: bool, mask: np.ndarray | None) -> None:
        legal = self._table[row, self._columns[MASK]]
        legal[:] = self._blank[row, self._columns[MASK]]
        if waits and not out:
            legal[:] = 0
            legal[self._first_choices] = 1
        elif mask is not None and not out:
            if len(mask) != (size := int(legal.sum())):
                raise InputError(
                    f"{self._names[row]}'s {MASK} should have {size} entries, not {len(mask)}."
                )
            legal[:size] = mask

    def _state(self) -> Any:
        if self._state_space is None:
            return self._table[:, self._columns[OBSERVATION]].reshape(-1)
        return spaces.flatten(self._state_space, self.game.state())


def _mask(obs: Any, info: Any) -> np.ndarray | None:
    """Return the action mask in an agent's observation or info, flattened, if there is one."""
    for holder in (obs, info):
        if isinstance(holder, Mapping) and holder.get(MASK) is not None:
            return _joined(holder[MASK]) > 0
    return None


def _joined(mask: Any) -> np.ndarray:
    """Flatten an array, or the nested tuples of them that mask a `MultiDiscrete`."""
    nested = isinstance(mask, tuple | list) and not np.isscalar(mask[0])
    return np.concatenate([*map(_joined, mask)]) if nested else np.ravel(mask)
