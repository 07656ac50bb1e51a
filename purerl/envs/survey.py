"""What a Gymnasium environment gives in `info`, found out by playing it before training."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from purerl import masks
from purerl.envs import readers, scoring, worker
from purerl.envs.info import LEGAL, MASK, SUCCESS, Entry, Wanted, mask_in_obs, no_mask
from purerl.envs.spaces import random_actions
from purerl.errors import InputError
from purerl.types import Spec

_EPISODES, _STEPS, _SECONDS = 5, 5_000, 5.0


def survey(
    name: str, env: gymnasium.Env, spec: Spec, wanted: Wanted
) -> tuple[dict[str, Entry], list[str]]:
    """The entries of `Env.info`, or an error that names what lacks. It plays only for `wanted`.

    It also returns the keys that may yet come, since no episode has ended.
    """
    unseen: list[str] = []
    given: dict[str, Any] = {}
    if wanted.keys or wanted.mask:
        try:
            given, episodes = _play(name, env, spec, wanted)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{name} failed in random play: {type(error).__name__}: {error}"
            ) from error
        unseen = [key for key in wanted.keys if key not in given and not episodes]
    return {SUCCESS: Entry("last")} | wanted.entries(name, given | dict.fromkeys(unseen, 0)), unseen


def observations(env: gymnasium.Env, spec: Spec) -> Iterator[Any]:
    """Batches of one from a short random play. Any error is left for training to meet."""
    random = np.random.default_rng(0)
    with contextlib.suppress(Exception):
        obs, over = env.reset(seed=0)[0], False
        for _ in range(32):
            yield worker.stack([obs], env.observation_space)
            action = random_actions(spec, 1, random)[0].astype(env.action_space.dtype)
            obs, _, *ends, _ = (env.reset()[0], 0, False, {}) if over else env.step(action)
            over = any(ends)


def reader(
    spec: Spec, entries: dict[str, Entry], wanted: Wanted, awaited: list[str], scored: bool
) -> readers.Reader:
    def blank(key: str) -> np.ndarray:
        unsaid = key == SUCCESS and key not in wanted.keys
        return np.full(entries[key].shape, -1 if unsaid else 0, np.float32)

    keys = {key: (blank(key), entry.how == "last") for key, entry in entries.items()}
    keys |= {scoring.RAW_REWARD: (np.zeros((), np.float32), False)} if scored else {}
    own_mask = wanted.mask and not mask_in_obs(spec)
    choices = sum(spec.choices) if own_mask else 0
    return readers.Reader(keys, LEGAL if own_mask else None, choices, awaited)


def _play(name: str, env: Any, spec: Spec, wanted: Wanted) -> tuple[dict[str, Any], int]:
    """A value of each key that was seen, and the episodes that ended."""
    random, deadline = np.random.default_rng(0), time.monotonic() + _SECONDS
    (obs, info), episodes = env.reset(seed=0), 0
    given = dict(info or {})
    for _ in range(_STEPS):
        legal = _legal(name, env, spec, obs, info or {}) if wanted.mask else None
        if wanted.keys.keys() <= given.keys() or episodes == _EPISODES:
            break
        action = random_actions(spec, 1, random, legal)[0].astype(env.action_space.dtype)
        obs, _, terminated, truncated, info = env.step(action)
        given |= {key: value for key, value in (info or {}).items() if value is not None}
        if terminated or truncated:
            (obs, info), episodes = env.reset(), episodes + 1
        if time.monotonic() > deadline:
            break
    return given, episodes


def _legal(name: str, env: Any, spec: Spec, obs: Any, info: Any) -> np.ndarray:
    mask: Any
    if mask_in_obs(spec):
        mask = np.asarray(obs[MASK]).reshape(-1)[-sum(spec.choices) :]  # of a stack, the newest
    elif (mask := readers.mask_of(env, info)) is None:
        raise no_mask(name, f"info['{MASK}'] at reset", "method action_masks()")
    legal = masks.flat(spec, mask[None], f"The action mask of {name}")
    if masks.stuck(spec, legal):
        raise InputError(masks.no_legal_action(name))
    return legal
