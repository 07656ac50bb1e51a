"""What a run needs of its process: clocks, and imports in the background."""

import contextlib
import importlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Self

import jax


class CompileClock:
    """Adds up the time that JAX spends tracing, lowering and compiling while it is entered."""

    def __init__(self) -> None:
        self._spans: list[tuple[float, float]] = []

    def __enter__(self) -> Self:
        jax.monitoring.register_event_time_span_listener(self._record)
        return self

    def __exit__(self, *exception: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._record)

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self._spans)

    def now(self) -> float:
        """The time, on a clock that stands still while JAX compiles."""
        return time.perf_counter() - self.seconds

    def _record(self, event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            while self._spans and self._spans[-1][0] >= start_time:  # traces nest
                self._spans.pop()
            self._spans.append((start_time, end_time))


@contextlib.contextmanager
def importing(*modules: str) -> Iterator[None]:
    """Import modules beside the block. XLA leaves Python and usually a core idle."""

    def work() -> None:
        with contextlib.suppress(Exception):  # it is raised again where the module is used
            for name in modules:
                importlib.import_module(name)
        sys.setswitchinterval(usual)

    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, 2e-4))  # else the block waits 5 ms after each call to XLA
    (thread := threading.Thread(target=work, daemon=True)).start()
    try:
        yield
    finally:
        thread.join()


class Pacer:
    """Says when a chore is due: so seldom that it takes `share` of the time, and no more often
    than every `least` seconds. `cost` is a first guess at its seconds.
    """

    def __init__(self, least: float, share: float, cost: float = 0) -> None:
        self._least, self._share = least, share
        self._plan(cost)

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._plan(time.monotonic() - start)

    def _plan(self, cost: float) -> None:
        self._next = time.monotonic() + max(self._least, cost / self._share)
