"""`Players`, which gives each agent of a batch of games a row of its own."""

import dataclasses
import math
from typing import Any

import numpy as np

from purerl.envs import spaces
from purerl.envs.base import Env, Wait
from purerl.envs.games.pettingzoo import LOST
from purerl.envs.games.team import DISCOUNT, LAST, MASK, OBSERVATION, REWARD, Team, without_mask
from purerl.envs.info import LEGAL, Entry
from purerl.envs.transforms import EnvWrapper
from purerl.errors import InputError, suggest
from purerl.types import PLAYER, Array, Player, PyTree, Spec, TimeStep


class Players(EnvWrapper):
    """Turns G games of n agents into a batch of G × n rows, in which a game's are adjacent.

    So any algorithm trains one policy for all of them. Each row has its agent's own reward, and
    the game's score as `raw_reward`. With several groups, `info` has each group's mean reward.
    """

    def __init__(self, inner: Env, team: Team, uint8: spaces.Uint8) -> None:
        super().__init__(inner)
        players = tuple(map(Player._make, team.players))
        spec = spaces.spec_from_spaces(inner.name, team.observation, team.action)
        self.spec = dataclasses.replace(spaces.classify_uint8(spec, uint8, ()), players=players)
        self.num_envs, self._mask = inner.num_envs * len(players), team.columns[MASK]
        scales = [np.full(x.size, 1 / 255 if x.pixels else 1, np.float32) for x in self.spec.parts]
        self._scale, groups = np.concatenate(scales), np.array([x.group for x in players])
        members = {f"return_{group}": groups == group for group in dict.fromkeys(groups.tolist())}
        self._groups = members if len(members) > 1 and LOST not in inner.info else {}
        self.info = {**inner.info, **dict.fromkeys(self._groups, Entry("sum"))}

    def reset(self, key: Array) -> tuple[PyTree, TimeStep]:
        return self._by_agent(*self.inner.reset(key))

    def step(self, state: PyTree, action: Array) -> tuple[PyTree, TimeStep]:
        return self._by_agent(*self.inner.step(state, self._joint(action)))

    def send(self, state: PyTree, action: Array) -> Wait:
        wait = self.inner.send(state, self._joint(action))
        return lambda: self._by_agent(*wait())

    def render(self, state: PyTree) -> np.ndarray:
        return self.inner.render(state)

    def action_names(self) -> tuple[str, ...]:
        return Env.action_names(self)

    def adopt_spec(self, trained_on: Spec) -> None:
        self.check_spec(trained_on)

    def _joint(self, action: Any) -> Any:
        action = spaces.pack_action(self.spec, action)
        self._check_shape(action)
        if isinstance(action, np.ndarray):
            action = self._checked(action)
        return action.astype(np.float32).reshape(-1, *self.inner.spec.action_shape)

    def _by_agent(self, state: PyTree, games: Any) -> tuple[PyTree, TimeStep]:
        table, count = games.obs.reshape(self.num_envs, -1), len(self.spec.players)
        info = {**games.info, "raw_reward": games.raw_reward}
        for key, members in self._groups.items():
            info[key] = games.obs[:, np.flatnonzero(members), REWARD].mean(axis=1)
        info = {key: values.repeat(count, axis=0) for key, values in info.items()}
        if self._mask.stop > self._mask.start:
            info[LEGAL] = table[:, self._mask] > 0
        last = (table[:, LAST] > 0) | games.last.repeat(count)  # which may be a time limit
        obs = table[:, : self._mask.start] * self._scale
        return state, TimeStep(obs, table[:, REWARD], table[:, DISCOUNT], last, info)


def player_named(spec: Spec, name: Any) -> int:
    """Return the place of an agent among `spec.players`, or raise an `InputError`."""
    names = [player.name for player in spec.players]
    if not names:
        raise InputError("agent is for a game of several agents, and this run has one.")
    if str(name) not in names:
        hint = suggest(str(name), names) if name else ""
        raise InputError(f"agent should be one of {', '.join(names)}, not {name!r}.{hint}")
    return names.index(str(name))


def as_seen_by(spec: Spec, place: int, obs: Any, mask: Any) -> tuple[Any, Any]:
    """Return the observations and masks that the policy takes, from one agent's own `[B, ...]`.

    They may have PettingZoo's `action_mask` beside them. It is taken to be that agent's turn.
    """
    own, given = without_mask(obs), obs
    mask = given[MASK] if mask is None and own is not given else mask
    if isinstance(mask, tuple) and all(np.ndim(x) == 2 for x in mask):  # a MultiDiscrete's
        mask = np.hstack(mask)
    player = spec.players[place]
    if player.observations:
        own = _padded(
            own, player.observations, spec.layout[0].size, f"{player.name}'s observations"
        )
    rows = len(spaces.find_part(spec.layout[0], {OBSERVATION: own}))
    if mask is None and player.has_mask:
        raise InputError(f"The game has action masks, so pass {MASK} in obs, or mask=.")
    if spec.unmasked:
        size = player.actions or sum(spec.choices)
        mask = np.ones((rows, size), bool) if mask is None else mask
        mask = _padded(mask, size, sum(spec.choices), "mask")
    return {OBSERVATION: own, PLAYER: np.full(rows, place), "to_move": np.ones((rows, 1))}, mask


def _padded(rows: Any, own: int, size: int, name: str) -> np.ndarray:
    """Return `rows`, which have to have `own` numbers each, as `[B, size]`."""
    rows = np.asarray(rows)
    if rows.ndim < 2 or math.prod(rows.shape[1:]) != own:
        raise InputError(f"{name} should have shape [B, {own}], not {rows.shape}.")
    return np.pad(rows.reshape(len(rows), own), [(0, 0), (0, size - own)])
