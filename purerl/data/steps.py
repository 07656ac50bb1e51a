"""`Steps`, the rows of a dataset as a file has them, and the names by which they are found."""

import collections
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from purerl.data.options import ROLES, DataOptions
from purerl.errors import InputError, suggest
from purerl.system.hardware import free_memory

_VECTORS = {
    "next_obs": r"next[ _.]?(?:obs|observation|state)s?",
    "obs": r"(?:obs|observation|state)s?",
    "action": r"(?:act|action)s?",
}
_SINGLE = {
    "reward": r"(?:reward|rew)s?|r",
    "terminated": r"(?:is_)?(?:terminated|termination|terminal)s?",
    "truncated": r"(?:is_)?(?:truncated|truncation|timeout)s?",
    "done": r"(?:is_)?dones?",
    "episode": r"(?:episode|ep|trajectory|traj)(?:[ _]?(?:id|index|idx|number))?",
    "step": r"(?:time[ _]?)?step(?:[ _]?(?:id|index|idx|number))?|t",
}
_COMPONENT = r"(?:[ _./\[]?(\d+)\]?|[ _./](.+))?"
_ABOUT_ACTIONS = r"[ _./](?:log_?)?(?:p|probs?|probability|logits?|masks?)(?:[ _./\[]?\d+\]?)?$"
_NEXT = r"(?i)[ _.]next(?![a-z])"  # within a name, as in obs_next_0 or state_x_next
FLAGS = ("terminated", "truncated", "done")


class Steps(NamedTuple):
    """A dataset's rows, each array `[N, ...]`. What the file does not have is None.

    A row has an observation, the action taken on it, and the reward and the flags that followed.

    Attributes:
        lines: Each row's number in the file, for messages.
        obs: An array, or a dict or tuple of them.
        final: Whether the row holds only the observation that ended an episode.
        spaces: Gymnasium's observation and action space.
    """

    path: Path
    lines: np.ndarray
    obs: Any
    action: np.ndarray
    reward: Any = None
    terminated: Any = None
    truncated: Any = None
    done: Any = None
    next_obs: Any = None
    episode: Any = None
    step: Any = None
    final: Any = None
    spaces: tuple[Any, Any] | None = None

    def rows(self, index: np.ndarray) -> Self:
        """Return the rows that `index` selects."""
        arrays = {name: getattr(self, name) for name in ("lines", "final", *ROLES)}
        return self._replace(**jax.tree.map(lambda array: array[index], arrays))


def is_known_name(name: str) -> bool:
    """Return whether a column of that name would be found without `data_options`."""
    patterns = *(f"(?:{each}){_COMPONENT}" for each in _VECTORS.values()), *_SINGLE.values()
    return any(re.fullmatch(pattern, name.strip(), re.IGNORECASE) for pattern in patterns)


def find_roles(names: Collection[str], options: DataOptions, path: Path) -> dict[str, list[str]]:
    """Return the columns or keys for each of `ROLES` that the file has, or raise if it lacks one.

    Numbered components, as in `obs_0`, are sorted by their numbers. Others keep the file's order.
    Those of `next_obs` are put in the order of `obs`.
    """
    roles = {role: list(given) for role in ROLES if (given := getattr(options, role)) is not None}
    for role, given in roles.items():
        for name in (name for name in given if name not in names):
            raise InputError(f"data_options.{role}: {path} has no '{name}'.{suggest(name, names)}")
    left = [name for name in names if not any(name in taken for taken in roles.values())]
    counts = collections.Counter(names)
    usual = {name: _next_in_front(name, counts) for name in left}
    for role, pattern in (_VECTORS | _SINGLE).items():
        pattern = f"(?:{pattern}){_COMPONENT}" if role in _VECTORS else pattern
        found = {n: m for n in left if (m := re.fullmatch(pattern, usual[n], re.IGNORECASE))}
        if found and role not in roles:
            roles[role] = _components(found, role, path) if role in _VECTORS else list(found)
    roles = {role: each for role, each in roles.items() if each}
    for name in (name for each in roles.values() for name in each if counts[name] > 1):
        raise InputError(f"{path} has {counts[name]} columns named '{name}'. Give each its own.")
    for role in ("obs", "action"):
        if role not in roles:
            raise InputError(
                f"{path} has no {role}: nothing is named like {role} or {role}_0. Name it, as in "
                f"data_options.{role}=[NAME,NAME]. It has: {', '.join(list(names)[:40])}."
            )
    for role in roles.keys() & _SINGLE.keys():
        if len(roles[role]) > 1:
            listed = " and ".join(roles[role])
            raise InputError(f"{path} has both {listed}. Choose one with data_options.{role}.")
    if "next_obs" in roles and options.next_obs is None:
        following = {_component(usual[name]): name for name in roles["next_obs"]}
        if all(_component(name) in following for name in roles["obs"]):
            roles["next_obs"] = [following[_component(name)] for name in roles["obs"]]
    return roles


def _next_in_front(name: str, names: Collection[str]) -> str:
    """Return `next_obs_0` for `obs_next_0`, but only beside `obs_0`, and else the name itself."""
    present = re.sub(_NEXT, "", name)
    return f"next_{present}" if present != name and present in names else name


def _component(name: str) -> str:
    """Return what tells a component from the others, such as `x` for `obs_x` or `next_state.x`."""
    return re.sub(
        rf"(?:{_VECTORS['next_obs']}|{_VECTORS['obs']})[ _./]?", "", name.lower(), count=1
    )


def _components(found: Mapping[str, re.Match[str]], role: str, path: Path) -> list[str]:
    """Return a vector's names, or raise if they are not all whole, all numbered or all named."""
    names = [name for name in found if not re.search(_ABOUT_ACTIONS, name, re.IGNORECASE)]
    names = names if names and role == "action" else list(found)
    numbered = sorted((name for name in names if found[name][1]), key=lambda n: int(found[n][1]))
    named = [name for name in names if found[name][2]]
    if len(names) > 1 and len(names) not in (len(numbered), len(named)):
        raise InputError(
            f"{path} has {', '.join(names[:40])}, which are not named alike. List those of the "
            f"{role}, in order, as data_options.{role}=[NAME,NAME]."
        )
    return numbered or names


def refuse_too_large(path: Path, needed: float) -> None:
    """Raise if reading a dataset, which takes about `needed` bytes, would not fit in memory."""
    if needed > (free := free_memory()):
        raise InputError(
            f"{path} needs about {needed / 1e9:,.1f} GB of memory to read, but {free / 1e9:,.1f} "
            "GB are free. Train on a part of it."
        )
