"""Shows a run's progress: a bar on a terminal, one updating line in a notebook, or plain lines."""

import datetime
import math
import sys
import threading
import time
from typing import Any, Self

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from purerl.errors import printable, return_text

_SECONDS_BETWEEN_LINES = 5.0
_SILENT_SECONDS = 10.0
_SECONDS_BETWEEN_CHANGES = 0.25


def in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _roughly(minutes: float) -> str:
    """Return a duration in minutes, hours or days, whichever gives a small whole number."""
    units = ("day", 24 * 60), ("hour", 60), ("minute", 1)
    unit, size = next((each for each in units if minutes >= 2 * each[1]), units[-1])
    return f"{(count := round(minutes / size)):,} {unit}{'s' * (count > 1)}"


class NotebookOutput:
    """An output of the running notebook cell. Each `show` replaces what it displayed before."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, mime_type: str, data: str | bytes) -> None:
        if self._handle is None:
            display = sys.modules["IPython"].display.display
            self._handle = display({mime_type: data}, raw=True, display_id=True)
        else:
            self._handle.update({mime_type: data}, raw=True)


class Display:
    """Shows the progress of a run of `total` steps, or nothing if `visible` is false.

    `total` is None if the length is unknown. Inside a `with` block, a thread reports `activity`
    whenever there has been no update for a while. With `activity_only`, there is no progress bar,
    and output goes to standard error.
    """

    def __init__(
        self, total: int | None, visible: bool = True, activity_only: bool = False
    ) -> None:
        # Names and paths are users' text, so nothing is read as markup.
        self._console = Console(
            markup=False,
            highlight=False,
            emoji=False,
            force_jupyter=False,
            quiet=not visible,
            stderr=activity_only,
        )
        self.activity = "compiling and training"
        self._evaluation_counts: list[int] | None = None
        self._ended, self._updated = threading.Event(), time.monotonic()
        self._thread = threading.Thread(target=self._report_activity, daemon=True)
        self._total, self._printed = total, time.monotonic()
        self._bar, self._cell = (
            None,
            NotebookOutput() if visible and in_notebook() and not activity_only else None,
        )
        if visible and self._console.is_interactive and not (self._cell or activity_only):
            columns = BarColumn(bar_width=12), TextColumn("{task.description}", markup=False)
            self._bar = Progress(
                *columns, console=self._console, refresh_per_second=4, transient=True
            )
            self._task = self._bar.add_task("compiling", total=total)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._ended.set()
        self._thread.join()
        if self._bar:
            self._bar.stop()
        if self._cell:
            self._cell.show("text/plain", "")

    def say(self, line: str) -> None:
        """Print a line of text, with control characters escaped."""
        self._console.print(printable(line), soft_wrap=True)

    def evaluation(self, steps: int, mean: float, std: float) -> None:
        """Print the result of a periodic evaluation, except in a notebook."""
        if not self._cell:  # a notebook has the live curve
            self.say(f"{steps:,} steps: evaluation {return_text(mean, std)}")

    def forecast(self, steps: int, steps_per_second: float) -> None:
        """Say about how long the steps after `steps` will take, if that is over a minute."""
        left = (self._total or 0) - steps
        if (minutes := left / steps_per_second / 60) > 1:
            self.say(
                f"At {steps_per_second:,.0f} steps/s, the remaining {left:,} steps take about "
                f"{_roughly(minutes)}, without evaluations."
            )

    def update(
        self, steps: int, steps_per_second: float, metric: tuple[str, float], steady: bool = True
    ) -> None:
        """Show the step, the speed and a named metric, and if the speed is `steady` the time left.

        Plain lines are 5 s or more apart.
        """
        name, value = metric
        score = return_text(value) if name == "return" else f"{value:.4g}"
        score = "-" if math.isnan(value) else score
        line = f" steps  {steps_per_second:,.0f} steps/s  {name} {score}"
        line = f"{steps:,}{line}" if self._total is None else f"{steps:,}/{self._total:,}{line}"
        if self._total is not None and steady:
            left = datetime.timedelta(seconds=round(max(self._total - steps, 0) / steps_per_second))
            line += f"  {left} left"
        self.begin(f"{steps:,} steps, and training")
        self._updated = time.monotonic()
        if self._bar:
            self._bar.update(self._task, completed=steps, description=line)
        elif self._cell and self._is_due(_SECONDS_BETWEEN_CHANGES):
            self._cell.show("text/plain", line)
        elif self._is_due(_SECONDS_BETWEEN_LINES):
            self.say(line)

    def begin(self, activity: str) -> None:
        """Set the activity that is reported when there has been no update for a while."""
        self.activity, self._evaluation_counts = activity, None

    def begin_evaluation(self) -> None:
        self.activity, self._evaluation_counts = "evaluating", [0, 0]

    def count_evaluation(self, last: Any) -> None:
        """Add B to the evaluation's count of steps, and the flags in `last [B]` to its episodes."""
        if self._evaluation_counts:
            self._evaluation_counts[0] += len(last)
            self._evaluation_counts[1] += int(np.asarray(last).sum())

    def _report_activity(self) -> None:
        while not self._ended.wait(1):
            if (silence := time.monotonic() - self._updated) < _SECONDS_BETWEEN_LINES:
                continue
            counts = self._evaluation_counts
            so_far = ": {:,} steps and {:,} episodes".format(*counts) if counts else ""
            line = f"{self.activity}{so_far}, {silence:,.0f} s"
            if self._bar:
                self._bar.update(self._task, description=line)
            elif self._cell:
                self._cell.show("text/plain", line)
            elif silence > _SILENT_SECONDS and self._is_due(max(_SILENT_SECONDS, silence / 4)):
                self.say(line)

    def _is_due(self, seconds: float) -> bool:
        """Return whether `seconds` have passed since the last output, and if so start over."""
        if waited := time.monotonic() - self._printed >= seconds:
            self._printed = time.monotonic()
        return waited
