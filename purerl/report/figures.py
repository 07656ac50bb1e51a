"""What all plots share."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from purerl.errors import InputError
from purerl.store.files import output

_STYLE: Any = {
    "text.parse_math": False,  # titles and labels are users' text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.titlesize": 11,
    "grid.alpha": 0.2,
    "legend.frameon": False,
}
_FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


class Plot(Figure):
    """A matplotlib figure that a notebook shows without pyplot."""

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        check_format(path)
        with output(path) as draft:
            self.savefig(draft)

    _repr_png_ = png


def check_format(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in _FORMATS:
        raise InputError(f"{path} should end in one of {', '.join(_FORMATS)}.")


@contextlib.contextmanager
def new_plot(width: float, height: float) -> Iterator[Plot]:
    """A figure of this many inches, to be drawn within the block."""
    with matplotlib.rc_context(_STYLE):
        yield Plot(figsize=(width, height), dpi=110, layout="constrained")
