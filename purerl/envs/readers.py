"""Reads `info` and action masks beside a group of Gymnasium environments.

It imports nothing of the package and is pickled by value, so a subprocess needs no JAX for it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

GIVEN = "has given "


class Reader:
    """A key that a step lacks is its `blank`, or, if it is `held`, its episode's latest value.

    Args:
        keys: The blank of each, in its shape, and whether it is held.
        mask: The key under which to give the legal actions, if they are wanted.
        choices: Of all the action's components together.
        awaited: Keys that have not come yet. Under `GIVEN + key`, the result says where one has.
    """

    def __init__(
        self,
        keys: Mapping[str, tuple[Any, bool]],
        mask: str | None,
        choices: int,
        awaited: Sequence[str] = (),
    ) -> None:
        self._keys, self._mask, self._choices = keys, mask, choices
        self._awaited = awaited
        self._latest: dict[str, np.ndarray] = {}

    def __call__(
        self, envs: Sequence[Any], infos: Sequence[Any], began: np.ndarray, ended: np.ndarray
    ) -> dict[str, np.ndarray] | str:
        """Arrays `[B, ...]` by key, or what is wrong. `began` and `ended [B]` are of episodes."""
        found = {
            GIVEN + key: np.array([info.get(key) is not None for info in infos])
            for key in self._awaited
        }
        for key, (blank, held) in self._keys.items():
            if held and key in self._latest:
                rows = self._latest[key].copy()
                rows[began] = blank
            else:
                rows = np.full((len(infos), *blank.shape), blank)
            for row, info in enumerate(infos):
                if isinstance(value := info.get(key), float):  # the usual kind, and the quickest
                    rows[row] = value
                elif value is not None:
                    try:
                        rows[row] = np.reshape(value, blank.shape) if np.ndim(value) else value
                    except (TypeError, ValueError):
                        if blank.min() < 0:  # nobody has asked for it
                            continue
                        wanted = f"numbers of shape {blank.shape}" if blank.shape else "a number"
                        return f"info[{key!r}] should be {wanted}, not {value!r:.60}."
            found[key] = self._latest[key] = rows
        if self._mask:
            found[self._mask] = legal = np.ones((len(infos), self._choices), bool)
            for row, (env, info, over) in enumerate(zip(envs, infos, ended.tolist(), strict=True)):
                if (mask := mask_of(env, info, over)) is not None and mask.size == self._choices:
                    legal[row] = mask.ravel() > 0
                elif not over:
                    given = "none" if mask is None else f"shape {mask.shape}"
                    return f"Its action mask needs {self._choices} entries, but it gave {given}."
        return found


def mask_of(env: Any, info: Mapping[str, Any], over: bool = False) -> np.ndarray | None:
    """From `info`, or from `action_masks()`, which may well raise once the episode is `over`."""
    if isinstance(mask := info.get("action_mask"), np.ndarray):
        return mask
    if mask is None:
        if not env.has_wrapper_attr("action_masks"):
            return None
        try:
            mask = env.get_wrapper_attr("action_masks")()
        except Exception:
            if not over:
                raise
            return None
    by_component = isinstance(mask, tuple | list) and np.ndim(mask[0] if mask else 0)
    return np.concatenate(mask) if by_component else np.asarray(mask)
