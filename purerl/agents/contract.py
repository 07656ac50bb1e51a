"""Checks that every setting that a user gives, and every method they override, takes effect."""

import dataclasses
import difflib
import types
from collections.abc import Collection, Iterator
from typing import Any

from purerl.errors import InputError
from purerl.types import Spec


def overrides(agent: Any, *methods: str) -> bool:
    """Return whether user code overrides any of these methods, so no fast path may skip them."""

    def is_own(name: str) -> bool:
        owner = next(kind for kind in type(agent).__mro__ if name in vars(kind))
        homes = owner.__module__, getattr(vars(owner)[name], "__module__", None) or ""
        return not all(home.startswith("purerl.") for home in homes)

    return any(is_own(name) for name in methods if hasattr(type(agent), name))


def refuse_unused(agent: Any, spec: Spec) -> None:
    """Raise an `InputError` for an overridden method or a given setting that training ignores.

    A name counts as used if the user's own methods read it. A setting is also accepted if the user
    has explicitly turned off the feature that it belongs to, as in an ablation. A method whose name
    looks like a typo of a built-in one raises too.
    """
    kind, used = type(agent), _read_by_own_methods(type(agent))
    for name, meant in _misspelt(kind):
        if name not in used:
            raise InputError(
                f"{kind.__name__}.{name} overrides nothing. Did you mean '{meant}'? If not, give "
                "it a name that is less like that."
            )
    defaults = {field.name: field.default for field in dataclasses.fields(agent)}
    for name, reason in (switched_off(agent, agent._given_names) | agent._unused(spec)).items():
        if name in used:
            continue
        if name not in defaults and overrides(agent, name):
            raise InputError(f"{kind.__name__}.{name} is never called, since {reason}.")
        if name in agent._given_names and differs(getattr(agent, name), defaults[name]):
            raise InputError(f"agent.{name} has no effect, since {reason}. Leave it out.")


def switched_off(agent: Any, but: Collection[str] = ()) -> dict[str, str]:
    """Map each setting whose feature is off to the reason, `but` for the named switches'."""
    values = {name: (key, getattr(agent, key)) for name, key in agent._switches().items()}
    return {
        name: f"agent.{key} is {'not set' if value is None else 'false'}"
        for name, (key, value) in values.items()
        if not value and key not in but
    }


def _read_by_own_methods(kind: type) -> set[str]:
    """Return the names that user-defined methods of `kind` refer to, other than their own."""

    def names(code: types.CodeType) -> set[str]:
        inner = (names(each) for each in code.co_consts if isinstance(each, types.CodeType))
        return set(code.co_names).union(*inner)

    own = (base for base in kind.__mro__ if not base.__module__.startswith("purerl."))
    members = ((name, getattr(x, "fget", x)) for base in own for name, x in vars(base).items())
    methods = [(name, x) for name, x in members if hasattr(x, "__code__") and name[:2] != "__"]
    return set().union(*(names(method.__code__) - {name} for name, method in methods))


def _misspelt(kind: type) -> Iterator[tuple[str, str]]:
    """Yield each user-defined name that looks like a typo of a built-in one, with that name."""
    ours = next(base for base in kind.__mro__ if base.__module__.startswith("purerl."))
    own = set(dir(kind)) - set(dir(ours)) - {field.name for field in dataclasses.fields(kind)}
    for name in sorted(name for name in own if not name.startswith("_")):
        for meant in difflib.get_close_matches(name, dir(ours), n=1, cutoff=0.9):
            yield name, meant


def differs(value: Any, other: Any) -> bool:
    """Return whether two values differ. Arrays are compared by identity, as they may be traced."""
    arrays = hasattr(value, "dtype") or hasattr(other, "dtype")
    return value is not other and (arrays or value != other)
