"""Select, check and name the entries of an environment's `info`, and find its action mask."""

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
    """Raised when a simulator lacks a requested `info` key or mask, which another may provide."""


class Entry(NamedTuple):
    """Describes a key of `TimeStep.info`: its reduction over an episode, if any, and its shape."""

    how: Reduction
    shape: tuple[int, ...] = ()


class InfoRequest(NamedTuple):
    """What the user has requested: `info` keys, an action mask, and how to read uint8 values."""

    keys: Mapping[str, Reduction] = {}
    mask: bool = False
    uint8: Any = "auto"

    def entries(self, name: str, given: Mapping[str, Any]) -> dict[str, Entry]:
        """Check the requested keys against one environment's `info`, and return their entries.

        `is_success` is included whenever `given` has it. It raises for a key that is missing, is
        not numeric, or is an array that would be logged. `given` is that `info`, and `name` names
        the environment in errors.
        """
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
                    f"logged. With info.{key}=null it is kept in the rollout, but not logged."
                )
            found[key] = Entry(how, shape)
        return found


NOTHING = InfoRequest()


def chosen(info: Any) -> dict[str, Reduction]:
    """Parse the `info` setting into a reduction for each key. A bare key means `"last"`.

    Any other form, and the reserved key `raw_reward`, raise an `InputError`.
    """
    info = [info] if isinstance(info, str) else info or {}
    if isinstance(info, Mapping | list | tuple) and all(isinstance(key, str) for key in info):
        keys: Any = dict(info) if isinstance(info, Mapping) else dict.fromkeys(info, "last")
        if all(how in ("sum", "last", None) for how in keys.values()):
            if "raw_reward" in keys:
                raise InputError("info: 'raw_reward' is reserved for purerl's unclipped rewards.")
            return keys
    raise InputError(f"info should map keys to sum, last or null, as {{cost: sum}}, not {info!r}.")


def info_metric(key: str, values: Any = 0) -> tuple[str, Any]:
    """Return the metric name for an `info` key, and the episodes' values `[N]` to average.

    `is_success` gives `success_rate` and `values > 0`; any other key gives `info_<key>`.
    """
    return (SUCCESS_RATE, values > 0) if key == SUCCESS else (f"info_{key}", values)


def format_info_metrics(result: Mapping[str, Any]) -> str:
    """Format an evaluation's `success_rate` and `info_*` metrics as one line of text."""
    names = [name for name in result if name == SUCCESS_RATE or name.startswith("info_")]
    return printable(", ".join(f"{n} {result[n]:.4g}" for n in names if result[n] is not None))


def format_task(result: Mapping[str, Any]) -> str:
    """Format the level and the `env_*` parameters that an evaluation used, or return ""."""
    names = [name for name in result if name == "level" or name.startswith("env_")]
    shown = ", ".join(f"{name.removeprefix('env_')} {result[name]:g}" for name in names)
    return printable(shown and f"Evaluated with {shown}")


def read(entries: Mapping[str, Entry], info: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of a batch's `info` as float32 arrays `[B, ...]`, NumPy or JAX."""
    return {k: info[k].astype(np.float32).reshape(-1, *e.shape) for k, e in entries.items()}


def mask_in_obs(spec: Spec) -> bool:
    return (MASK,) in [part.path for part in spec.parts]


def no_mask(name: str, *places: str) -> InputError:
    return MissingInfoError(f"action_mask: {name} has no {', '.join(places)} or obs['{MASK}'].")


def _shape(value: Any) -> tuple[int, ...] | None:
    """Return a value's shape: () for any single number, and None if it is not numeric."""
    try:
        array = value if isinstance(value, jax.ShapeDtypeStruct) else np.asarray(value)
    except (ValueError, TypeError):
        return None
    return None if array.dtype.kind not in "biuf" else () if array.size == 1 else array.shape
