"""Output that changes in place in a notebook."""

import sys
from typing import Any


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class Slot:
    """One output of the running cell. Each `show` replaces the one before."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, mime_type: str, data: str | bytes) -> None:
        if self._handle is None:
            display = sys.modules["IPython"].display.display
            self._handle = display({mime_type: data}, raw=True, display_id=True)
        else:
            self._handle.update({mime_type: data}, raw=True)
