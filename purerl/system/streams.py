"""Survive a closed terminal or pipe, and mute native threads, with the standard library alone."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any


class _SafeStream:
    """Wraps a text stream so that, once a write has failed, it discards all output.

    A character that the stream's encoding lacks is written as a backslash escape.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._ignoring_errors():
            encoding = getattr(self._stream, "encoding", None) or "utf-8"
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._ignoring_errors():
            self._stream.flush()

    @contextlib.contextmanager
    def _ignoring_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError:  # the descriptor is replaced, or Python's last flush would fail too
            with contextlib.suppress(OSError), open(os.devnull, "wb") as sink:  # noqa: PTH123
                os.dup2(sink.fileno(), self._stream.fileno())


class _PythonThreadsOnly(_SafeStream):
    def write(self, text: str) -> int:
        native = threading.current_thread().name.startswith("Dummy")
        return len(text) if native else self._stream.write(text)


@contextlib.contextmanager
def native_threads_muted() -> Iterator[None]:
    """Discard native threads' writes to `sys.stderr` in the block, and briefly after an error."""
    with contextlib.redirect_stderr(sys.stderr and _PythonThreadsOnly(sys.stderr)):
        try:
            yield
        except Exception:
            time.sleep(0.5)
            raise


@contextlib.contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Ignore SIGHUP and failed writes to stdout and stderr in the block, if on the main thread."""
    if threading.current_thread() is not threading.main_thread():  # all threads share the streams
        yield
        return
    with contextlib.ExitStack() as stack:
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            stack.callback(signal.signal, signal.SIGHUP, signal.SIG_DFL)
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is not None:
                setattr(sys, name, forgiving := _SafeStream(stream))
                stack.callback(setattr, sys, name, stream)
                stack.callback(forgiving.flush)
        yield
