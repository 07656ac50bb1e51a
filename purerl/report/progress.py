"""A run's progress: a bar on a terminal, one changing line in a notebook, plain lines elsewhere."""

import datetime
import math
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from purerl.report.notebook import Slot, in_notebook

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_CHANGES = 0.25


class Display:
    """Shows a run of `total` steps, if that is known, or nothing when `visible` is false."""

    def __init__(self, total: int | None, visible: bool = True) -> None:
        # Names and paths are users' text, so nothing is read as markup.
        self._console = Console(
            markup=False, highlight=False, emoji=False, force_jupyter=False, quiet=not visible
        )
        self._total, self._printed = total, time.monotonic()
        self._bar, self._slot = None, Slot() if visible and in_notebook() else None
        if visible and self._console.is_interactive and not self._slot:
            columns = BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
            self._bar = Progress(
                *columns, console=self._console, refresh_per_second=4, transient=True
            )
            self._task = self._bar.add_task("compiling", total=total)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()
        if self._slot:
            self._slot.show("text/plain", "")

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def evaluation(self, steps: int, mean: float, std: float) -> None:
        if not self._slot:  # a notebook has the live curve
            self.say(f"{steps:,} steps: evaluation {mean:,.1f} ± {std:,.1f}")

    def update(self, steps: int, steps_per_second: float, recent_return: float) -> None:
        score = "-" if math.isnan(recent_return) else f"{recent_return:,.1f}"
        line = f" steps  {steps_per_second:,.0f} steps/s  return {score}"
        if self._total is None:
            line = f"{steps:,}{line}"
        else:
            left = datetime.timedelta(seconds=round(max(self._total - steps, 0) / steps_per_second))
            line = f"{steps:,}/{self._total:,}{line}  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=steps, description=line)
        elif self._slot and self._waited(_SECONDS_BETWEEN_CHANGES):
            self._slot.show("text/plain", line)
        elif self._waited(_SECONDS_BETWEEN_LINES):
            self.say(line)

    def _waited(self, seconds: float) -> bool:
        if waited := time.monotonic() - self._printed >= seconds:
            self._printed = time.monotonic()
        return waited
