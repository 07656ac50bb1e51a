"""Wrappers that give nested actions and sets of things the fixed shapes that a batch needs.

Subprocesses import this module, so it must not import JAX.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from purerl.errors import InputError

Path = tuple[Any, ...]


def leaves(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each space within `Dict`s and `Tuple`s, after the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(inner, (*path, key))
    else:
        yield path, space


def nest(entries: Sequence[tuple[Path, Any]]) -> Any:
    """Undo `leaves`: put each value at its path, in dicts and tuples."""
    if not entries[0][0]:
        return entries[0][1]
    keys = dict.fromkeys(path[0] for path, _ in entries)
    inner = {key: nest([(path[1:], x) for path, x in entries if path[0] == key]) for key in keys}
    return tuple(inner[i] for i in range(len(keys))) if set(keys) == {*range(len(keys))} else inner


def is_continuous(space: Any) -> bool:
    return isinstance(space, spaces.Box) and space.dtype.kind == "f"


def is_pixels(space: Any) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and 255 in space.high


def action_leaves(space: Any) -> list[tuple[Path, Any]]:
    """Return an action space's `leaves` in their packed order, with the discrete ones first."""
    return sorted(leaves(space), key=lambda leaf: is_continuous(leaf[1]))


def unpacked_action(parts: Sequence[tuple[Path, Any]], packed: np.ndarray) -> Any:
    """Return the action of a space with these `action_leaves` from the start of `packed [P]`."""
    entries, start = [], 0
    for path, space in parts:
        values = packed[start : (start := start + math.prod(space.shape))].reshape(space.shape)
        if is_continuous(space):  # a bound may have been rounded outward
            values = np.clip(values.astype(space.dtype), space.low, space.high)
        else:
            values = np.rint(values).astype(space.dtype)
        entries.append((path, int(values) if isinstance(space, spaces.Discrete) else values))
    return nest(entries)


class PackedActions(gymnasium.ActionWrapper):
    """Takes the action of a `Dict` or `Tuple` space as one vector of floats."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._parts = action_leaves(env.action_space)
        size = sum(math.prod(space.shape or ()) for _, space in self._parts)
        self.action_space = spaces.Box(-np.inf, np.inf, (size,))

    def action(self, action: Any) -> Any:
        return unpacked_action(self._parts, action)


class PaddedSet(spaces.Box):
    """The space of up to `size` things in any order, as rows `[size, 1 + features]`.

    A row's first number is 1 for a thing, and 0 for padding. A `Sequence` becomes this, and a
    `Task` can give it to `spec_from_spaces`.

    Examples:
        >>> from gymnasium.spaces import Discrete
        >>> spec = purerl.envs.spec_from_spaces("Fruit", purerl.envs.PaddedSet(20, 2), Discrete(4))
        >>> spec.parts[0].shape, spec.parts[0].is_set
        ((20, 3), True)
    """

    _sequence: spaces.Sequence | None = None  # which it stands for

    def __init__(self, size: int, features: int) -> None:
        super().__init__(-np.inf, np.inf, (size, 1 + features), np.float32)


def padded(things: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Return `things [n, features]` as an element of a `PaddedSet` of this `shape`."""
    if len(things) > shape[0]:
        raise InputError(f"{name} has {len(things)} things, but max_set_size is {shape[0]}.")
    rows = np.zeros(shape, np.float32)
    rows[: len(things), 0] = 1
    rows[: len(things), 1:] = np.reshape(things, (len(things), shape[1] - 1))
    return rows


class PadSequences(gymnasium.ObservationWrapper):
    """Turns each `Sequence` within the observation into a `PaddedSet` of at most `size` things."""

    def __init__(self, env: gymnasium.Env, size: int) -> None:
        super().__init__(env)
        self._size = size
        self.observation_space = self._space(env.observation_space)

    def observation(self, observation: Any) -> Any:
        return self._convert(observation, self.env.observation_space, self.observation_space)

    def _space(self, space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(key, self._space(each)) for key, each in space.items()])
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple(map(self._space, space))
        if not isinstance(space, spaces.Sequence):
            return space
        table = PaddedSet(self._size, spaces.flatdim(space.feature_space))
        table._sequence = space
        return table

    def _convert(self, obs: Any, old: Any, new: Any) -> Any:
        if isinstance(old, spaces.Dict):
            return {key: self._convert(obs[key], old[key], new[key]) for key in old}
        if isinstance(old, spaces.Tuple):
            return tuple(map(self._convert, obs, old, new))
        if not isinstance(old, spaces.Sequence):
            return obs
        if not isinstance(old.feature_space, spaces.Box):
            if old.stack:
                obs = gymnasium.vector.utils.iterate(old.stacked_feature_space, obs)
            obs = [spaces.flatten(old.feature_space, thing) for thing in obs]
        return padded(obs, new.shape, "An observation")


class RowsAsSet(gymnasium.ObservationWrapper):
    """Reads a table whose first column is 1 for a thing, and 0 for padding, as a set.

    highway-env lists its vehicles so. The observation becomes a `Dict` with the set as `"others"`.

    Args:
        own_rows: The leading rows that keep their place, as `"own"`, such as the agent's vehicle.

    Examples:
        >>> env = purerl.envs.make("HighwayFast-v0", wrappers=["purerl.envs:RowsAsSet"])
        >>> [(part.name, part.shape) for part in env.spec.parts]
        [("obs['others']", (4, 5)), ("obs['own']", (1, 5))]
    """

    def __init__(self, env: gymnasium.Env, own_rows: int = 1) -> None:
        super().__init__(env)
        space = env.observation_space
        if not (isinstance(space, spaces.Box) and len(space.shape) == 2):
            raise ValueError(f"It needs a Box with a row for each thing, not {space}.")
        (rows, columns), self._own = space.shape, own_rows
        if not 0 <= own_rows < rows:
            raise ValueError(f"own_rows should be from 0 to {rows - 1}.")
        parts: dict[str, Any] = {"others": PaddedSet(rows - own_rows, columns - 1)}
        parts |= {"own": spaces.Box(-np.inf, np.inf, (own_rows, columns))} if own_rows else {}
        self.observation_space = spaces.Dict(parts)

    def observation(self, observation: Any) -> Mapping[str, Any]:
        """Split the table. It raises if the first column of the set is not all 0 and 1."""
        own, others = np.split(observation, [self._own])
        if not set(others[:, 0].tolist()) <= {0, 1}:
            raise ValueError("RowsAsSet needs a first column of 1 for a thing, and 0 for padding.")
        return {"others": others, "own": own} if self._own else {"others": others}


def with_fixed_shapes(env: Any, max_set_size: int | None) -> Any:
    """Return a Gymnasium environment with nested actions packed, and any `Sequence` padded."""
    found = leaves(getattr(env, "observation_space", None))
    if any(isinstance(space, spaces.Sequence) for _, space in found):
        if max_set_size is None:
            raise InputError("Its observation has a Sequence. Set max_set_size to the most things.")
        env = PadSequences(env, max_set_size)
    nested = isinstance(getattr(env, "action_space", None), spaces.Dict | spaces.Tuple)
    return PackedActions(env) if nested else env
