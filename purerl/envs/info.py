"""What is taken from an environment's `info`, and where its action mask is found."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from purerl.errors import InputError, printable, suggest
from purerl.types import Spec

Reduction = Literal["sum", "last"] | None

SUCCESS, MASK = "is_success", "action_mask"
SUCCESS_RATE = "success_rate"
LEGAL = "legal actions"  # within `TimeStep.info`, until the mask has joined the observation


class MissingInfoError(InputError):
    """A simulator does not give a key or a mask. Another may."""


class Entry(NamedTuple):
    """A key of `TimeStep.info`: how an episode's values are logged, if at all, and one's shape."""

    how: Reduction
    shape: tuple[int, ...] = ()


class InfoRequest(NamedTuple):
    """What the user has asked of an environment besides its observations and rewards."""

    keys: Mapping[str, Reduction] = {}
    mask: bool = False
    uint8: Any = "auto"

    def entries(self, name: str, given: Mapping[str, Any]) -> dict[str, Entry]:
        """Of the `keys`, and `is_success` if it is there. `given` has one environment's `info`."""
        found = {SUCCESS: Entry("last")} if _shape(given.get(SUCCESS)) == () else {}
        for key, how in self.keys.items():
            if key not in given:
                hint = suggest(key, map(str, given)) if given else " It is empty."
                raise MissingInfoError(f"info: {name} has no '{key}' in its info.{hint}")
            if (shape := _shape(given[key])) is None:
                raise InputError(f"info: '{key}' of {name} is no number, but {given[key]!r:.60}.")
            if shape and how:
                raise InputError(
                    f"info: '{key}' of {name} has shape {shape}, and only single numbers are "
                    f"logged. With info.{key}=null it reaches the rollout alone."
                )
            found[key] = Entry(how, shape)
        return found


NOTHING = InfoRequest()


def chosen(info: Any) -> dict[str, Reduction]:
    """The setting `info` as a mapping. A bare key stands for its last value."""
    info = [info] if isinstance(info, str) else info or {}
    if isinstance(info, Mapping | list | tuple) and all(isinstance(key, str) for key in info):
        keys: Any = dict(info) if isinstance(info, Mapping) else dict.fromkeys(info, "last")
        if all(how in ("sum", "last", None) for how in keys.values()):
            if "raw_reward" in keys:
                raise InputError("info: 'raw_reward' is purerl's own name for the score's rewards.")
            return keys
    raise InputError(f"info should map keys to sum, last or null, as {{cost: sum}}, not {info!r}.")


def figure(key: str, values: Any = 0) -> tuple[str, Any]:
    """What the logs call a key, and the values of episodes `[N]` as they are averaged."""
    return (SUCCESS_RATE, values > 0) if key == SUCCESS else (f"info_{key}", values)


def in_words(result: Mapping[str, Any]) -> str:
    """Those of an evaluation's figures that come from `info`."""
    names = [name for name in result if name == SUCCESS_RATE or name.startswith("info_")]
    return printable(", ".join(f"{n} {result[n]:.4g}" for n in names if result[n] is not None))


def read(entries: Mapping[str, Entry], info: Mapping[str, Any]) -> dict[str, Any]:
    """From a batch's `info`, of NumPy's or JAX's arrays `[B, ...]`."""
    return {k: info[k].astype(np.float32).reshape(-1, *e.shape) for k, e in entries.items()}


def mask_in_obs(spec: Spec) -> bool:
    return (MASK,) in [part.path for part in spec.parts]


def no_mask(name: str, *places: str) -> InputError:
    return MissingInfoError(f"action_mask: {name} has no {', '.join(places)} or obs['{MASK}'].")


def _shape(value: Any) -> tuple[int, ...] | None:
    """() for a single number however it is nested, and None for what is no array of numbers."""
    try:
        array = value if isinstance(value, jax.ShapeDtypeStruct) else np.asarray(value)
    except (ValueError, TypeError):
        return None
    return None if array.dtype.kind not in "biuf" else () if array.size == 1 else array.shape
