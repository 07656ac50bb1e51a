"""Parse the `wrappers` setting, and apply it around a Gymnasium environment or a whole batch."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import wrappers as stock

from purerl.envs import spaces, transforms
from purerl.envs.base import Env
from purerl.envs.gymnasium.copies import is_own
from purerl.envs.transforms import NotPure, Transformed
from purerl.errors import InputError, Unsaved, suggest
from purerl.system.user_modules import import_own

_PURE: dict[Any, Callable[..., transforms.Transform]] = {
    stock.FrameStackObservation: transforms.FrameStack,
    stock.TransformObservation: transforms.OnObservations,
    stock.TransformReward: transforms.OnRewards,
    stock.ClipReward: transforms.clip_rewards,
}
PURE_NAMES = ", ".join(kind.__name__ for kind in (stock.RepeatAction, *_PURE))
_FORM = "Write each as module:Name, or as {module:Name: {argument: value}}."


class Wrapper(NamedTuple):
    name: str
    make: Callable[..., gymnasium.Env]
    options: dict[str, Any]


def listed(value: Any) -> tuple[Any, ...]:
    """Normalise `wrappers` for a config, with importable objects replaced by `module:Name`.

    It returns a tuple, and raises an `InputError` for a malformed entry.
    """
    entries: list[Any] = []
    for entry in value if isinstance(value, list | tuple) else [value] if value else []:
        entry = Unsaved.read(entry)
        if isinstance(entry, Mapping) and len(entry) == 1:
            ((key, options),) = entry.items()
            if not isinstance(options := options or {}, Mapping):
                raise InputError(f"The arguments of {key} should be a mapping, not {options!r}.")
            options = {k: _named(v, _may_apply) if k == "func" else v for k, v in options.items()}
            by_name = isinstance(key := _named(key, _may_wrap), str) or not callable(key)
            entries.append({str(key): options} if by_name else functools.partial(key, **options))
        elif isinstance(entry, str) or callable(entry):
            entries.append(_named(entry, _may_wrap))
        else:
            raise InputError(f"{entry!r} is no wrapper. {_FORM}")
    return tuple(entries)


def names(value: Any) -> Iterator[Any]:
    """Yield each `module:Name` that these wrappers would import. `value` may be malformed."""
    for entry in value if isinstance(value, list | tuple) else [value]:
        for key, options in entry.items() if isinstance(entry, Mapping) else [(entry, None)]:
            yield from (key, options.get("func")) if isinstance(options, Mapping) else (key,)


def load(entries: Sequence[Any]) -> list[Wrapper]:
    """Import the wrappers that a config lists, and check their arguments.

    By name it allows only Gymnasium wrappers and the user's code, and as `func` nothing of the
    standard library but `math`.
    """
    wrappers = []
    options: Any
    for entry in entries:
        ((key, options),) = (
            entry.items() if isinstance(entry, Mapping) else [(entry, dict[str, Any]())]
        )
        make = _imported(key) if isinstance(key, str) else key
        if isinstance(key, str) and not _may_wrap(make):
            raise InputError(
                f"wrappers: {key} is no gymnasium.Wrapper, nor a function of your own."
            )
        if isinstance(func := options.get("func"), str):
            options = options | {"func": _imported(func)}
            if not _may_apply(options["func"]):
                raise InputError(f"wrappers: func cannot be one of Python's own, as {func} is.")
        wrappers.append(Wrapper(getattr(make, "__name__", "A wrapper"), make, options))
        _check_arguments(wrappers[-1])
    return wrappers


def wrap_gymnasium(
    factory: Callable[[], gymnasium.Env], wrappers: Sequence[Wrapper]
) -> gymnasium.Env:
    """Return `factory()` inside the given Gymnasium wrappers, the first of them innermost.

    If one raises, the environment is closed and an `InputError` names the wrapper.
    """
    env = factory()
    for name, make, options in wrappers:
        try:
            if make is stock.TransformObservation and options.get("observation_space") is None:
                options = options | {"observation_space": _space_after(env, options["func"])}
            env = make(env, **options)
        except Exception as error:
            env.close()
            raise InputError(
                f"Its wrapper {name} raised {type(error).__name__}: {error}"
            ) from error
    return env


def repeats(wrappers: Sequence[Wrapper]) -> tuple[int, Sequence[Wrapper]]:
    """Return a leading `RepeatAction`'s count, or 1 if there is none, and the other wrappers."""
    if wrappers and wrappers[0].make is stock.RepeatAction:
        return transforms.count("num_repeats", wrappers[0].options["num_repeats"]), wrappers[1:]
    return 1, wrappers


def all_pure(wrappers: Sequence[Wrapper]) -> bool:
    return all(each.make in _PURE for each in wrappers)


def as_functions(env: Env, wrappers: Sequence[Wrapper]) -> Env:
    """Apply wrappers to an envpool or JAX batch as pure functions, or raise `NotPure`."""
    made: list[transforms.Transform] = []
    for name, make, options in wrappers:
        try:
            if make not in _PURE:
                late = make is stock.RepeatAction
                raise NotPure("it is not the first" if late else f"it is none of {PURE_NAMES}")
            made.append(_PURE[make](made[-1].spec if made else env.spec, **options))
        except NotPure as error:
            raise NotPure(
                f"wrappers: {name} needs a Gymnasium environment, since {error}"
            ) from None
        except InputError as error:
            raise InputError(f"wrappers: {name}: {error}") from error
    return Transformed(env, made) if made else env


def _may_wrap(make: Any) -> bool:
    """Return whether a config, which may be untrusted, may call this: a wrapper or user code."""
    is_class = isinstance(make, type) and issubclass(make, gymnasium.Wrapper)
    return is_class or is_own(getattr(make, "__module__", None) or "")


def _may_apply(func: Any) -> bool:
    package = (getattr(func, "__module__", None) or "").partition(".")[0]
    return package == "math" or package not in sys.stdlib_module_names


def _named(value: Any, allowed: Callable[[Any], bool]) -> Any:
    """Return `module:Name` if importing that gives `value` and `allowed(value)`; else `value`."""
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    module = stock.__name__ if getattr(stock, name, None) is value else module
    found = callable(value) and getattr(sys.modules.get(module), name, None) is value
    return f"{module}:{name}" if found and module != "__main__" and allowed(value) else value


def _imported(name: str) -> Any:
    module, _, bare = name.partition(":")
    if not bare:
        hint = f"Did you mean 'gymnasium.wrappers:{name}'?" if name in stock.__all__ else _FORM
        raise InputError(f"wrappers: '{name}' names no module. {hint}")
    holder = import_own(module, name)
    if not callable(found := getattr(holder, bare, None)):
        raise InputError(f"wrappers: '{module}' has no '{bare}'.{suggest(bare, dir(holder))}")
    return found


def _check_arguments(wrapper: Wrapper) -> None:
    name, make, options = wrapper
    if make is stock.TransformObservation:
        options = {"observation_space": None} | options
    signature = inspect.signature(make)
    try:
        signature.bind(None, **options)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[1:]) or "none"
        raise InputError(f"wrappers: {name}: {error}. Its arguments are: {known}.") from None


def _space_after(env: gymnasium.Env, func: Callable[[Any], Any]) -> Any:
    before = gymnasium.vector.utils.create_empty_array(env.observation_space, 1)
    (sample,) = gymnasium.vector.utils.iterate(
        gymnasium.vector.utils.batch_space(env.observation_space, 1), before
    )
    with np.errstate(all="ignore"):
        after = func(sample)
    return env.observation_space if spaces.alike(sample, after) else spaces.space_of(after)
