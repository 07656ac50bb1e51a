"""Output that no one reads any more. It imports only the standard library."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any


class _Forgiving:
    """A text stream that, once a write has failed, discards what it is given.

    A character that its encoding lacks is spelt out.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._forgiving():
            encoding = getattr(self._stream, "encoding", None) or "utf-8"
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError:  # the descriptor is replaced, or Python's last flush would fail too
            with contextlib.suppress(OSError), open(os.devnull, "wb") as sink:  # noqa: PTH123
                os.dup2(sink.fileno(), self._stream.fileno())


class _OnlyPythonsThreads(_Forgiving):
    def write(self, text: str) -> int:
        native = threading.current_thread().name.startswith("Dummy")
        return len(text) if native else self._stream.write(text)


@contextlib.contextmanager
def native_threads_muted() -> Iterator[None]:
    """Discard what a library's own threads print in the block, and just after it has failed."""
    with contextlib.redirect_stderr(sys.stderr and _OnlyPythonsThreads(sys.stderr)):
        try:
            yield
        except Exception:
            time.sleep(0.5)
            raise


@contextlib.contextmanager
def outliving_the_terminal() -> Iterator[None]:
    """Within the block, a closed pipe or terminal loses the output and stops nothing."""
    if threading.current_thread() is not threading.main_thread():  # the streams are everyone's
        yield
        return
    with contextlib.ExitStack() as stack:
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            stack.callback(signal.signal, signal.SIGHUP, signal.SIG_DFL)
        for name in ("stdout", "stderr"):
            if (stream := getattr(sys, name)) is not None:
                setattr(sys, name, forgiving := _Forgiving(stream))
                stack.callback(setattr, sys, name, stream)
                stack.callback(forgiving.flush)
        yield
