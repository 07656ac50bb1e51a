"""What a run needs of its process: a device, a clock for compilation, and a gentle Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

import jax

from purerl.errors import InputError, suggest


def choose_device(name: str) -> Any:
    """The first device of that kind. `"auto"` is JAX's default: a GPU where there is one."""
    if name not in (names := ("auto", "cpu", "gpu")):
        raise InputError(f"Unknown device '{name}'.{suggest(name, names)}")
    try:
        return jax.local_devices(backend=None if name == "auto" else name)[0]
    except RuntimeError as error:
        raise InputError(
            "device: JAX finds no GPU. For an NVIDIA one, install purerl's 'cuda' extra."
        ) from error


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

    def _record(self, event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            while self._spans and self._spans[-1][0] >= start_time:  # traces nest
                self._spans.pop()
            self._spans.append((start_time, end_time))


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Make the first Ctrl-C only set a flag: raised mid-call, it would lose the donated replay."""
    flag = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield flag
        return

    def handle(number: int, frame: Any) -> None:
        if flag.is_set():
            raise KeyboardInterrupt
        flag.set()

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield flag
    finally:
        signal.signal(signal.SIGINT, previous)
