"""A run's progress: a bar on a terminal, and plain lines anywhere else."""

import datetime
import math
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_SECONDS_BETWEEN_LINES = 5.0


class Display:
    """Shows a run of `total` steps, or nothing when `visible` is false."""

    def __init__(self, total: int, visible: bool = True) -> None:
        # Names and paths are users' text, so nothing is read as markup.
        self._console = Console(markup=False, highlight=False, emoji=False, quiet=not visible)
        self._total, self._printed = total, time.monotonic()
        self._bar = None
        if visible and (self._console.is_interactive or self._console.is_jupyter):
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

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def update(self, steps: int, steps_per_second: float, recent_return: float) -> None:
        left = datetime.timedelta(seconds=round(max(self._total - steps, 0) / steps_per_second))
        score = "-" if math.isnan(recent_return) else f"{recent_return:,.1f}"
        line = (
            f"{steps:,}/{self._total:,} steps  {steps_per_second:,.0f} steps/s  "
            f"return {score}  {left} left"
        )
        if self._bar:
            self._bar.update(self._task, completed=steps, description=line)
        elif time.monotonic() - self._printed >= _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            self.say(line)
