"""Copy a user's environment, collect what a subprocess needs to rebuild it, and detect changes."""

import contextlib
import copy
import pickle
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from purerl.errors import InputError

_MOST_BYTES = 1_000_000  # for one value; a module is expected to load larger data itself
_REBUILT_AT_RESET = ("gymnasium.", "ale_py.")
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},)


def layers(env: Any) -> Iterator[Any]:
    """Yield each wrapper of a Gymnasium environment, outermost first, and then the base one."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)


class Copies:
    """A factory that returns deep copies of one environment. The original is never stepped."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env = env
        self.__name__ = self.__qualname__ = env.spec.id if env.spec else type(env).__name__

    def __call__(self) -> gymnasium.Env:
        memo: dict[int, Any] = {}
        try:
            env, attributes = copy.deepcopy(self.__getstate__(), memo)[1:]
        except Exception as error:
            raise InputError(
                f"It cannot be copied ({error}). Pass a function that makes it."
            ) from error
        vars(env.unwrapped).update(attributes)
        copies = {id(layer): memo[id(layer)] for layer in layers(self._env) if id(layer) in memo}
        for layer in layers(env):
            for name, value in vars(layer).items():
                if isinstance(value, types.FunctionType):
                    vars(layer)[name] = _rebound(value, copies)
        return env

    def __getstate__(self) -> tuple[str, gymnasium.Env, dict[str, Any]]:
        """Return the state to pickle: the name, the environment and an `EzPickle`'s attributes.

        Copying an `EzPickle` only reruns its constructor. An attribute that cannot be copied raises
        a `TypeError`, or is left out for Gymnasium's and ale-py's own classes.
        """
        core, attributes = self._env.unwrapped, {}
        for name, value in vars(core).items() if isinstance(core, EzPickle) else ():
            try:
                copy.deepcopy(value, {id(core): core})
                attributes[name] = value
            except Exception as error:
                if not type(core).__module__.startswith(_REBUILT_AT_RESET):
                    raise TypeError(f"its attribute {name} cannot be copied") from error
        return self.__name__, self._env, attributes

    def __setstate__(self, state: tuple[str, gymnasium.Env, dict[str, Any]]) -> None:
        self.__name__, self._env, attributes = state
        self.__qualname__ = self.__name__
        vars(self._env.unwrapped).update(attributes)

    @property
    def originals(self) -> list[Any]:
        return list(layers(self._env))


def snapshot(holders: Iterable[Any]) -> dict[str, bytes]:
    """Pickle the plain-data attributes of objects, classes or modules, to detect later changes.

    It returns the bytes by attribute name, joined where several holders have that name.
    """
    found: dict[str, bytes] = {}
    for holder in holders:
        for name, value in _plain_values(holder).items():
            found[name] = found.get(name, b"") + pickle.dumps(value)
    return found


def attributes_changed_by_play(env: Any, holders: list[Any]) -> set[str]:
    """Return the names of the attributes that change during 200 random steps of a copy of `env`.

    It watches the copy's layers, and the classes and modules among `holders`, and adds Gymnasium's
    own flags. Unless `env` is a `Copies`, the set is empty.
    """
    if not isinstance(env, Copies):
        return set()
    with contextlib.closing(env()) as twin:
        watched = [
            *(each for each in holders if isinstance(each, type | types.ModuleType)),
            *layers(twin),
        ]
        seen = [snapshot(watched)]
        with contextlib.suppress(Exception):  # a random action may be illegal
            twin.reset(seed=0)
            twin.action_space.seed(0)
            for _ in range(200):
                seen.append(snapshot(watched))
                if any(twin.step(twin.action_space.sample())[2:4]):
                    seen.append(snapshot(watched))
                    twin.reset()
    moving = {name for each in seen for name in each if each[name] != seen[0].get(name)}
    return moving | {"_has_reset", "_np_random_seed", "checked_reset", "checked_step"}


def user_classes_and_modules(classes: Iterable[type]) -> list[Any]:
    """Return the user-defined `classes` and their modules, other than `__main__`."""
    own = [kind for kind in classes if is_own(kind.__module__)]
    return own + [sys.modules[kind.__module__] for kind in own if kind.__module__ != "__main__"]


def _rebound(function: types.FunctionType, copies: dict[int, Any]) -> types.FunctionType:
    """Copy a function so that its closure, globals and defaults refer to copied objects.

    `copies` maps each original's id to its copy. `deepcopy` leaves functions as they are.
    """
    cells = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            if id(cell.cell_contents) in copies:
                cell = types.CellType(copies[id(cell.cell_contents)])
        cells.append(cell)
    scope = function.__globals__
    used = {name: id(scope.get(name)) for name in function.__code__.co_names}
    names = {name: copies[original] for name, original in used.items() if original in copies}
    defaults = tuple(copies.get(id(value), value) for value in function.__defaults__ or ())
    scope = scope | names if names else scope
    new = types.FunctionType(function.__code__, scope, function.__name__, defaults, tuple(cells))
    new.__kwdefaults__ = function.__kwdefaults__
    vars(new).update(vars(function))
    return new


def own_settings() -> dict[tuple[str, str], dict[str, Any]]:
    """Return the plain-data globals and class attributes of user modules, by (module, class).

    A subprocess imports those modules anew, and would miss what the program has set since.
    """
    found = {}
    for name, module in list(sys.modules.items()):
        if is_own(name) and not name.startswith("__"):  # `__main__`'s classes are pickled whole
            found[name, ""] = _plain_values(module)
            for key, kind in list(vars(module).items()):
                if type(kind).__name__ != "EnumType" and isinstance(kind, type):
                    found |= {(name, key): _plain_values(kind)} if kind.__module__ == name else {}
    return {place: values for place, values in found.items() if values}


def own_ids() -> dict[str, bytes]:
    """Return pickled entries of Gymnasium's registry, for a subprocess's `gymnasium.make`.

    It covers entry points that are strings or the user's code, and skips any that cannot be
    pickled.
    """
    specs = {}
    for name, spec in gymnasium.registry.items():
        maker = getattr(spec.entry_point, "func", spec.entry_point)
        # Unpickling a library's class would import that library, needed or not.
        if isinstance(maker, str) or is_own(getattr(maker, "__module__", "")):
            with contextlib.suppress(Exception):
                specs[name] = cloudpickle.dumps(spec)
    return specs


def is_own(module: str) -> bool:
    """Return whether an imported module is the user's code, and not purerl or a library."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if not isinstance(file, str):
        return module == "__main__"
    installed = file.startswith(_LIBRARIES) or "-packages" in file
    return not installed and module.partition(".")[0] != "purerl"


def _plain_values(holder: Any) -> dict[str, Any]:
    items = list(vars(holder).items())
    return {k: v for k, v in items if not k.startswith(("__", "_abc")) and _is_plain(v)}


def _is_plain(value: Any, depth: int = 4) -> bool:
    if type(value) in (list, tuple, set, dict) and depth and len(value) * 8 < _MOST_BYTES:
        inner = [*value, *value.values()] if isinstance(value, dict) else value
        return all(_is_plain(each, depth - 1) for each in inner)
    if isinstance(value, np.ndarray | np.generic):
        return value.nbytes < _MOST_BYTES and not value.dtype.hasobject
    if isinstance(value, types.SimpleNamespace) and depth:
        return _is_plain(vars(value), depth - 1)
    return value is None or type(value) in (bool, int, float, str)
