"""The two failures that reach users as a message instead of a traceback."""

import dataclasses
import difflib
import importlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Message(Exception):
    """It may quote a stranger's file."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(_Message, ValueError):
    """A setting, name or file cannot be used. The command exits with status 2."""


class RunError(_Message, RuntimeError):
    """A run that had started could not go on. The command exits with status 1."""


class NotFiniteError(RunError):
    """An observation, a reward or a parameter was NaN or infinite."""


def import_extra(module: str, extra: str, user: str) -> Any:
    """A module that only an extra installs. `user` is what needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{user} needs {module} ({error}). In purerl's folder, run: pip install '.[{extra}]'"
        ) from error


def printable(text: object) -> str:
    """Users' text with its control characters spelt out, so that no terminal acts on them."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or lists a short set of them."""
    by_lower = {option.lower(): option for option in sorted(known)}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.6)
    if nearest:
        return f" Did you mean '{by_lower[nearest[0]]}'?"
    return f" Choose from: {', '.join(by_lower.values())}." if len(by_lower) <= 40 else ""


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """Stands for a Python object that a config could only name. Using it is an error."""

    name: str

    @classmethod
    def read(cls, value: Any) -> Any:
        """`value`, or an `Unsaved` if it is what a config writes for a Python object."""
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
