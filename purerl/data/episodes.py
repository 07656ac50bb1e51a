"""From a file's rows to episodes in the form that agents take: sorted, ended and packed."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from purerl.data.steps import FLAGS, Steps
from purerl.envs import spaces
from purerl.errors import InputError
from purerl.types import Dataset, Spec

_MOST_HELD_OUT_ROWS, _MOST_HELD_OUT_VALUES = 8_192, 2**24  # on which the loss is measured
_LEAST_EPISODES = 5  # for whole ones to be held out


def packed(steps: Steps, spec: Spec) -> Steps:
    """Return the rows in order, with observations packed and actions in `spec`'s shape.

    It raises if the shapes do not fit.
    """
    if spec.unmasked:
        raise InputError("action_mask cannot be combined with data, which has no masks.")
    obs, next_obs = (x if x is None else _pack(x, steps, spec) for x in (steps.obs, steps.next_obs))
    if (size := steps.action[0].size) != math.prod(spec.action_shape):
        raise InputError(f"{steps.path} has actions of size {size}, for {spaces.describe(spec)}.")
    action = steps.action.reshape(len(steps.action), *spec.action_shape)
    steps = steps._replace(obs=obs, next_obs=next_obs, action=action)
    if steps.episode is not None or steps.step is not None:
        order = _order(steps.episode, steps.step)
        steps = steps if (np.diff(order) == 1).all() else steps.rows(order)
    # A flag beside a final observation is that of the transition which led to it.
    flags = {name: x for name in FLAGS if (x := getattr(steps, name)) is not None}
    moved = {name: (x | np.roll(x & steps.final, -1)) & ~steps.final for name, x in flags.items()}
    return steps._replace(**moved)


def _order(episode: Any, step: Any) -> np.ndarray:
    """Return the rows from first to last. A `step` that starts again gives only the direction."""
    if episode is not None or len(np.unique(step)) == len(step):
        return np.lexsort([key for key in (step, episode) if key is not None])
    return np.arange(len(step))[:: -1 if np.median(np.diff(step)) < 0 else 1]


def _pack(obs: Any, steps: Steps, spec: Spec) -> np.ndarray:
    sizes = [part[0].size for part in jax.tree.leaves(obs)]
    if not spec.layout[0].path:  # one array, which a table has flattened
        shape = spec.layout[0].shape
        if not (isinstance(obs, np.ndarray) and obs.shape[1:] in (shape, (math.prod(shape),), ())):
            sizes = []
        if sizes != [math.prod(shape)]:
            found = jax.tree.map(lambda part: part.shape[1:], obs)
            raise InputError(
                f"{steps.path} has observations of shape {found}, for {spaces.describe(spec)}."
            )
        obs = obs.reshape(len(obs), *shape)
        if (
            spec.obs_dtype == "uint8"
            and obs.dtype != np.uint8
            and (obs != obs.clip(0, 255) // 1).any()
        ):
            raise InputError(f"{steps.path} should have raw pixels: whole numbers from 0 to 255.")
    try:
        return spaces.pack(spec, obs)
    except InputError as error:
        raise InputError(f"{steps.path}: {error}") from error


class Ends(NamedTuple):
    """Where episodes end. Each array is `[N]`, and true for a row whose transition is the last.

    Attributes:
        marked: By a flag, by the episode's label, or by the step starting again.
        broken: Without a mark, since the next row's step, observation or stack does not follow on.
        unclear: Marked, but nothing says whether as terminated or as truncated.
    """

    marked: np.ndarray
    broken: np.ndarray
    terminated: np.ndarray
    unclear: np.ndarray

    @property
    def any(self) -> np.ndarray:
        return self.marked | self.broken


def find_ends(steps: Steps, spec: Spec, time_limit: int | None, kind: str | int | None) -> Ends:
    """Return the ends of `packed` rows. The last row always ends an episode.

    `kind` is `data_options.ends`, and `time_limit` the environment's.
    """
    none = np.zeros(len(steps.obs), bool)
    terminated, truncated, done = (
        none if flags is None else flags
        for flags in (steps.terminated, steps.truncated, steps.done)
    )
    marked, broken = terminated | truncated | done | np.roll(steps.final, -1), none.copy()
    marked[-1] = True
    if steps.episode is not None:
        marked[:-1] |= steps.episode[1:] != steps.episode[:-1]
    clock = None  # the step, in units of its usual gap
    if steps.step is not None and (gaps := np.diff(steps.step)).max(initial=0) > 0:
        usual = np.median(gaps[gaps > 0])
        clock = (steps.step - steps.step.min()) / usual
        marked[:-1] |= (gaps < 0) & (steps.step[1:] == steps.step.min())
        broken[:-1] = (gaps <= 0) | (gaps > 1.5 * usual)
    if steps.next_obs is not None:
        close = np.isclose(steps.next_obs[:-1], steps.obs[1:], 1e-4, 1e-6)
        broken[:-1] |= ~close.all(axis=tuple(range(1, close.ndim)))
    if spec.frames > 1:
        broken[:-1] |= _differ(steps.obs[:-1, 1:], steps.obs[1:, :-1])
    marked, broken = marked & ~steps.final, broken & ~marked & ~steps.final

    either = marked & (np.arange(len(none)) < len(none) - 1) if steps.done is None else done
    either, unclear = either & ~truncated, none
    limit = kind if isinstance(kind, int) else None if kind else time_limit
    at_limit = _at_limit(clock, marked | steps.final, limit) if limit else none
    if steps.terminated is not None:  # its column stands, unless `kind` says otherwise
        terminated = terminated | (either & (kind == "terminated"))
        terminated &= ~(at_limit & isinstance(kind, int))
    elif steps.done is not None and steps.truncated is not None:
        terminated = either
    else:
        terminated = either & ~at_limit & (kind != "truncated")
        if steps.done is None:  # a log may as well have been cut off there
            unclear = terminated & (kind is None)
        elif not (kind or limit):
            length = lengths_so_far(marked | steps.final)
            longest = either & (length == length.max())
            unclear = longest & (longest.sum() > 1 and length.max() > 1)
    return Ends(marked, broken, terminated, unclear)


def _differ(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return whether each row `[N]` of two arrays `[N, ...]` differs anywhere."""
    return np.any(one != other, axis=tuple(range(1, one.ndim)))


def _at_limit(clock: np.ndarray | None, ends: np.ndarray, limit: int) -> np.ndarray:
    """Return whether each row `[N]` is step `limit` of its episode.

    A `clock [N]`, in steps from 0, also counts the rows that are missing.
    """
    length = lengths_so_far(ends)
    found = length == limit
    if clock is not None:
        found |= np.round(clock - clock[np.arange(len(clock)) + 1 - length]) + 1 == limit
        if (np.diff(clock) < 0).any():  # it restarts, so it counts missing first rows too
            found |= np.round(clock) + 1 == limit
    return found


def lengths_so_far(ends: np.ndarray) -> np.ndarray:
    """Return each row's place `[N]` in its episode, counted from 1, given the `ends [N]`."""
    place = np.arange(len(ends))
    return place + 1 - np.maximum.accumulate(np.where(np.roll(ends, 1), place, 0))


def as_dataset(steps: Steps, ends: Ends, spec: Spec, held_out: float, cloned: bool) -> Dataset:
    """Return checked rows as a `Dataset`, with a share of the episodes `held_out`.

    An episode needs the observation that followed its last action. If the file does not have that,
    a truncated episode loses its last transition, and a terminated one does not need it.
    Behaviour cloning needs no next observation, so with `cloned` every row is kept.
    """
    open_ended = ends.any & ~np.roll(steps.final, -1)
    extended = open_ended & (ends.terminated | (steps.next_obs is not None or cloned))
    older = _older_frames(steps.obs, np.roll(open_ended | steps.final, 1), spec)
    source = np.repeat(np.arange(len(extended)), counts := older + 1 + extended)
    # Each row's place beside the file's own: below 0 for older frames, and 1 for an added end.
    place = np.arange(len(source)) - (np.cumsum(counts) - counts + older)[source]
    added, leading = place > 0, place < 0
    last = added | ((steps.final | (open_ended & ~extended))[source] & ~leading)
    obs = steps.obs[source] if spec.frames == 1 else steps.obs[source, np.minimum(place, 0) - 1]
    if steps.next_obs is not None:
        obs[added] = spec.newest_frame(steps.next_obs)[extended]
    if not (transitions := ~(last | leading)).any():
        raise InputError(f"{steps.path} has no episode with two rows, and so no transition.")

    def following(values: np.ndarray, first: float) -> np.ndarray:
        """Return each transition's value on the row that it leads to, as in a `TimeStep`."""
        return np.roll(np.where(transitions, values[source], first), 1).astype(np.float32)

    action = _policy_units(np.nan_to_num(steps.action), spec)[source]
    reward = following(np.zeros(len(extended)) if steps.reward is None else steps.reward, 0)
    apart = _held_out(last, transitions, held_out)
    if not (trained_on := transitions & ~apart).any():
        raise InputError(f"{steps.path} is too short for a part of it to be held out.")
    most = int(np.clip(_MOST_HELD_OUT_VALUES // math.prod(spec.obs_shape), 64, _MOST_HELD_OUT_ROWS))
    chosen = np.flatnonzero(apart)[:: -(-int(apart.sum()) // most) or 1].astype(np.int32)
    arrays = obs, action, reward, following(~ends.terminated, 1), last, trained_on, chosen
    name = steps.path.name if steps.path.is_file() else steps.path.parent.name
    return Dataset(*arrays, spec, name, steps=int(transitions.sum()), only_for_cloning=cloned)


def _older_frames(obs: np.ndarray, starts: np.ndarray, spec: Spec) -> np.ndarray:
    """Return how many frames `[N]` go before each row, for its stack to be rebuilt as it was.

    A buffer keeps only the newest frames, and fills an episode's first stack with copies.
    """
    older = np.zeros(len(obs), int)
    if spec.frames > 1:
        older[starts] = (spec.frames - 1) * _differ(obs[starts], obs[starts, -1:])
    return older


def _policy_units(action: np.ndarray, spec: Spec) -> np.ndarray:
    """Undo `spec.to_env` for actions `[N, ...]`, clipped to their bounds."""
    low, high = spec.action_bounds
    action = np.clip(action, low, high)
    if not spec.discrete:
        low, high = np.where(spec.bounded, low, -1), np.where(spec.bounded, high, 1)
    units = action - low if spec.discrete else (action - (low + high) / 2) / ((high - low) / 2)
    return units.astype(spec.action_dtype)


def _held_out(last: np.ndarray, transitions: np.ndarray, share: float) -> np.ndarray:
    """Return the `transitions [R]` of evenly spaced episodes, or with few episodes the last."""
    if not share:
        return np.zeros_like(transitions)
    episode = (np.cumsum(last) - last)[transitions]
    if len(episodes := np.unique(episode)) < _LEAST_EPISODES:
        return transitions & (np.cumsum(transitions) > (1 - share) * len(episode))
    wanted = max(round(share * len(episodes)), 1)
    chosen = episodes[((np.arange(wanted) + 0.5) * len(episodes) / wanted).astype(int)]
    apart = transitions.copy()
    apart[transitions] = np.isin(episode, chosen)
    return apart
