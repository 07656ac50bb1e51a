"""Exceptions that the command shows without a traceback, and helpers for their messages."""

import dataclasses
import difflib
import importlib
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _EscapedError(Exception):
    """An exception whose text has control characters escaped, as it may quote an untrusted file."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(_EscapedError, ValueError):
    """Raised when a setting, name or file is invalid. The command exits with status 2.

    Examples:
        >>> try:
        ...     purerl.DQN(gamma=2)
        ... except purerl.InputError as error:
        ...     print(error)
        gamma: should be less than or equal to 1, not 2.
    """


class RunError(_EscapedError, RuntimeError):
    """Raised when a run has started and cannot continue. The command exits with status 1.

    Examples:
        >>> try:  # doctest: +SKIP
        ...     purerl.train("dqn", "CartPole-v1")
        ... except purerl.RunError as error:
        ...     print("Training stopped:", error)
    """


class NotFiniteError(RunError):
    """An observation, a reward or a parameter was NaN or infinite."""


def import_extra(module: str, extra: str, user: str) -> Any:
    """Import an optional module, or raise an `InputError` that says which extra to install.

    `user` names the feature that needs the module, for the message.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{user} needs {module} ({error}). In purerl's folder, run: pip install '.[{extra}]'"
        ) from error


def printable(text: object) -> str:
    """Return `text` with its control characters escaped, so that it is safe to print."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def return_decimals(size: float) -> int:
    """Return how many decimals show a return of this size, so that a small one is not lost."""
    return 1 if not 0 < size < 10 else min(max(1 - math.floor(math.log10(size)), 2), 8)


def return_text(mean: float, std: float | None = None) -> str:
    """Format a return, and any spread, with the decimals that the larger of the two needs."""
    numbers = [mean] if std is None else [mean, std]
    decimals = return_decimals(max(map(abs, numbers)))
    return " ± ".join(f"{number:,.{decimals}f}" for number in numbers)


def suggest(name: object, known: Iterable[str]) -> str:
    """Return a "Did you mean" hint for a misspelt `name`, or else list up to 40 `known` names.

    With no near match and more names than that, it returns an empty string.
    """
    by_lower = {option.lower(): option for option in sorted(known)}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.6)
    if nearest:
        return f" Did you mean '{by_lower[nearest[0]]}'?"
    return f" Choose from: {', '.join(by_lower.values())}." if len(by_lower) <= 40 else ""


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """A placeholder for a Python object that a config stored by name only. Calling it raises."""

    name: str

    @classmethod
    def read(cls, value: Any) -> Any:
        """Return an `Unsaved` if `value` is `{"python": name}`, and otherwise `value` itself."""
        marker = isinstance(value, Mapping) and set(value) == {"python"}
        return cls(str(value["python"])) if marker else value

    @property
    def problem(self) -> str:
        return (
            f"was the Python object {self.name}, which a config cannot hold. Pass it again from "
            "Python, as agent=... or env=..., to purerl.load, resume or train."
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"A setting of this run {self.problem}")
