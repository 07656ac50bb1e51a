"""Track calls into a user's environment, and warn when one seems to hang."""

import os
import signal
import sys
import threading
import time
import traceback
import warnings

_PATIENCE_SECONDS = 10.0
_SHOWN_FRAMES = 4

_calls: set["Call"] = set()
_told: dict[tuple[str, str], float] = {}  # the longest wait that has been reported
_watcher: threading.Thread | None = None


class Call:
    """A context manager that tracks a call `what` into the environment `name`, to detect hangs."""

    def __init__(self, name: str, what: str, subprocess: int | None = None) -> None:
        self.name, self.what, self.subprocess = name, what, subprocess

    def __enter__(self) -> None:
        global _watcher
        self.since, self.thread = time.monotonic(), threading.get_ident()
        _calls.add(self)
        if _watcher is None:
            _watcher = threading.Thread(target=_watch, name="purerl-waits", daemon=True)
            _watcher.start()

    def __exit__(self, *exception: object) -> None:
        _calls.discard(self)

    def __str__(self) -> str:
        text = f"{self.name} has been in {self.what} for {time.monotonic() - self.since:,.0f} s"
        if self.subprocess:
            return f"{text}, in subprocess {self.subprocess}, whose stack is on standard error."
        frames = traceback.extract_stack(sys._current_frames().get(self.thread))
        return f"{text}, at:\n{''.join(traceback.format_list(frames[-_SHOWN_FRAMES:]))}".rstrip()

    def report(self) -> None:
        warnings.warn(f"The environment {self}", stacklevel=1)
        if self.subprocess and hasattr(signal, "SIGURG"):
            os.kill(self.subprocess, signal.SIGURG)


def under_way() -> list[Call]:
    return list(_calls)


def _watch() -> None:
    while True:
        time.sleep(1)
        for call in under_way():
            waited, key = time.monotonic() - call.since, (call.name, call.what)
            if waited >= max(_PATIENCE_SECONDS, 4 * _told.get(key, 0)):
                _told[key] = waited
                call.report()
