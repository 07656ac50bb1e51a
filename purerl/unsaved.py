"""What takes the place of a Python object in a stored config."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

from purerl.errors import InputError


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
