"""Collects the votes of one of the script's processes, and writes them to a report file."""

import contextlib
import functools
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

Place = tuple[str, int] | None  # a file and line of the user's script

HOME_VARIABLE = "PURERL_DOCTOR"  # names the folder that the doctor has made for this script
_SECONDS_BETWEEN_REPORTS = 0.4


@functools.cache
def home() -> Path:
    """Return the temporary folder that the doctor has made for this script."""
    return Path(os.environ[HOME_VARIABLE])


@functools.cache
def is_user_code(file: str) -> bool:
    """Return whether a source file belongs to the user's script, and not to a library."""
    library = "-packages" in file or file.startswith(("<", os.path.dirname(os.__file__)))  # noqa: PTH120
    return not (library or file.startswith(str(Path(__file__).parents[3]) + os.sep))


def user_frames() -> Iterator[FrameType]:
    """Yield the stack frames that run the user's code, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if is_user_code(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def current_line() -> Place:
    """Return the file and line of the user's code that is running, or None."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_user_code(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)


class Evidence:
    """The votes, counts and settings that the watchers have gathered in this process.

    Attributes:
        votes: For each fault: the votes for it, all votes, and the place and detail of the first
            vote for it.
        counts: Counters such as `steps`, `episodes`, `backwards` and `updates`.
        settings: The script's hyperparameters by purerl's names, each with its place in the script.
        kinds: Tags for what the script does and uses, such as `q`, `policy`, `actor` and `torch`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.clear()

    def clear(self) -> None:
        self.votes: dict[str, list[Any]] = {}
        self.counts: dict[str, int] = dict.fromkeys(
            ("steps", "episodes", "backwards", "updates"), 0
        )
        self.settings: dict[str, tuple[Any, Place]] = {}
        self.kinds: set[str] = set()
        self.findings: list[dict[str, Any]] = []
        self.failures: list[str] = []
        self._reported = 0.0

    def vote(self, fault: str, found: Any, place: Place, detail: str) -> bool:
        """Add one vote on whether `fault` is present, and return `found` as a bool."""
        tally = self.votes.setdefault(fault, [0, 0, None, ""])
        tally[0], tally[1] = tally[0] + bool(found), tally[1] + 1
        if found and not tally[3]:
            tally[2:] = place, detail
        return bool(found)

    def judge(self, fault: str, found: Any, place: Place, detail: str) -> bool:
        """Replace all earlier votes on `fault` by this one, and return `found` as a bool."""
        self.votes.pop(fault, None)
        return self.vote(fault, found, place, detail)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Hold the lock and swallow exceptions, to spare the script. The first 20 are recorded."""
        with self.lock:
            try:
                yield
            except Exception:
                if len(self.failures) < 20:
                    self.failures.append(traceback.format_exc())

    def report(self, at_once: bool = False) -> None:
        """Write this process's report file, at most every 0.4 seconds unless `at_once`."""
        if not at_once and time.monotonic() < self._reported + _SECONDS_BETWEEN_REPORTS:
            return
        self._reported, names = time.monotonic(), ("votes", "counts", "settings", "findings")
        data = {name: getattr(self, name) for name in (*names, "failures")}
        with self.lock, contextlib.suppress(OSError):  # the doctor may have finished
            draft = home() / "reports" / f"{os.getpid()}.draft"
            draft.write_text(json.dumps(data | {"kinds": sorted(self.kinds)}))
            draft.replace(draft.with_suffix(".json"))


evidence = Evidence()
vote, judge = evidence.vote, evidence.judge
