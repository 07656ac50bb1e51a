"""The spaces that a game's agents have in common, and the table in which a step is handed over.

To a simulator's batch a game is one environment, whose observation is a table with a row for each
agent. Subprocesses import this module, so it must not import JAX.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from purerl.envs.gymnasium.nested import action_leaves, is_continuous, is_pixels, leaves
from purerl.errors import InputError

OBSERVATION, MASK, STATE = "observation", "action_mask", "state"
REWARD, DISCOUNT, LAST = -3, -2, -1  # a table's last columns


class Team(NamedTuple):
    """A game's agents, and the spaces that serve them all.

    A row of the table has the flattened `observation`, then `choices` columns for the legal
    actions, and then the agent's reward, its discount and whether it is out of the game.

    Attributes:
        observation: A `Dict` of the agent's own observation, its number as `agent`, in a
            turn-based game `to_move`, and the whole `state` if a critic is to see that.
        players: Each agent's `purerl.types.Player`, as a plain tuple.
        choices: The length of the action mask, or 0 if every action is always legal.
        limit: The steps after which the game itself cuts an episode off, if it says, and the
            name of the option that sets them.
    """

    observation: spaces.Dict
    action: Any
    players: tuple[tuple[str, int | None, int | None, bool], ...]
    choices: int
    limit: tuple[int, str] | None = None

    @property
    def columns(self) -> dict[str, slice]:
        """The table's columns for each key of `observation`, and for the action mask."""
        sizes = {key: spaces.flatdim(space) for key, space in self.observation.items()}
        ends = np.cumsum([0, *sizes.values(), self.choices]).tolist()
        return dict(zip([*sizes, MASK], map(slice, ends, ends[1:]), strict=False))

    def blank_table(self) -> np.ndarray:
        """Return the table of agents that have not entered the game, with all their own actions."""
        columns, count = self.columns, len(self.players)
        table = np.zeros((count, columns[MASK].stop + 3), np.float32)
        table[:, columns["agent"]], table[:, DISCOUNT:] = np.eye(count), 1
        own = [size or self.choices for _, size, *_ in self.players]
        table[:, columns[MASK]] = np.arange(self.choices) < np.array(own)[:, None]
        return table

    def joint_actions(self) -> spaces.Box:
        """Return the space of all agents' packed actions, which has no bounds of its own."""
        size = sum(math.prod(space.shape) for _, space in action_leaves(self.action))
        return spaces.Box(-np.inf, np.inf, (len(self.players), size))


def team_of(
    observations: Mapping[Any, Any],
    actions: Sequence[Any],
    with_state: bool,
    state: Any,
    has_masks: bool,
    takes_turns: bool = False,
) -> Team:
    """Describe agents with these spaces. Those that differ are padded to the largest, or refused.

    `state` is the space of the game's own state, or None for all agents' observations together.
    """
    own = [without_mask(space) for space in observations.values()]
    observation, action, sizes = own[0], actions[0], [None] * len(actions)
    widths: list[int | None] = [None] * len(own)
    if any(space != observation for space in own):
        if not all(isinstance(space, spaces.Box) for space in own):
            raise InputError("Its agents' observations differ, which only Box spaces may.")
        if len({*map(is_pixels, own)}) > 1:
            raise InputError("Only some of its agents observe pixels. Scale those to floats.")
        if any(space.shape != observation.shape for space in own):
            widths = [*map(spaces.flatdim, own)]
            observation = _flat(max(map(spaces.flatdim, own)), is_pixels(observation))
    if any(space != action for space in actions):
        action, sizes = _padded_actions(actions)
    parts = [(OBSERVATION, observation), ("agent", spaces.Discrete(len(own)))]
    parts += [("to_move", spaces.MultiBinary(1))] * takes_turns
    if with_state:
        whole = spaces.Tuple([observation] * len(own)) if state is None else state
        # Pixels stay apart from other numbers, to be scaled as an observation's are.
        runs = itertools.groupby((space for _, space in leaves(whole)), is_pixels)
        flat = [_flat(sum(map(spaces.flatdim, run)), pixels) for pixels, run in runs]
        parts.append((STATE, spaces.Tuple(flat) if len(flat) > 1 else flat[0]))
    counts = action.n if isinstance(action, spaces.Discrete) else getattr(action, "nvec", 0)
    choices = int(np.sum(counts)) if has_masks or takes_turns or any(sizes) else 0
    if has_masks and not choices:
        raise InputError("It has action masks, which are for Discrete or MultiDiscrete actions.")
    players = zip(map(str, observations), sizes, widths, [has_masks] * len(own), strict=True)
    return Team(spaces.Dict(parts), action, tuple(players), choices)


def without_mask(obs: Any) -> Any:
    """Return an observation or its space without PettingZoo's `action_mask` beside it."""
    if not (isinstance(obs, Mapping) and MASK in list(obs)):  # a space has an `in` of its own
        return obs
    rest = [(key, part) for key, part in obs.items() if key != MASK]
    if [key for key, _ in rest] == [OBSERVATION]:
        return rest[0][1]
    return spaces.Dict(rest) if isinstance(obs, spaces.Dict) else dict(rest)


def _flat(size: int, pixels: bool) -> spaces.Box:
    return spaces.Box(0, 255, (size,), np.uint8) if pixels else spaces.Box(-np.inf, np.inf, (size,))


def _padded_actions(actions: Sequence[Any]) -> tuple[Any, list[Any]]:
    if all(isinstance(space, spaces.Discrete) and not space.start for space in actions):
        sizes = [int(space.n) for space in actions]
        return spaces.Discrete(max(sizes)), sizes
    if all(is_continuous(space) and len(space.shape) == 1 for space in actions):
        widest = max(actions, key=spaces.flatdim)
        pairs = (
            (getattr(x, end), getattr(widest, end)) for x in actions for end in ("low", "high")
        )
        if all((own == whole[: len(own)]).all() for own, whole in pairs):
            return widest, [space.shape[0] for space in actions]
    raise InputError(
        "Its agents' actions differ. They may be Discrete of any sizes, or flat Box spaces of any "
        "lengths with the same bounds."
    )
