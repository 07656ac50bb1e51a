"""Defer signals during training, so that a run saves before a signal takes effect.

The handler only sets a flag, since raising within a call would lose the donated replay buffer. An
environment that hangs would never let the run see that flag, so `watchdog.py` ends it from outside.
"""

import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

import jax

from purerl.envs.gymnasium import hangs
from purerl.run import watchdog
from purerl.system.streams import outliving_the_terminal

# Schedulers send these. Each is left alone if the program has a handler of its own for it.
_FROM_SCHEDULERS = ("SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM")
_SECONDS_TO_BREAK_OFF = 4.0  # after a signal, until a call into the environment is interrupted
_SECONDS_TO_KILL = 20.0  # and until the process is killed, not counting the time for saving


class Interrupted(BaseException):
    """Raised to stop a run after a signal. An environment's `except Exception` cannot catch it."""


class Signals(threading.Event):
    """A flag that is set once a signal has asked the run to stop.

    Attributes:
        received: The numbers of the signals so far.
        to_watchdog: The pipe to the watchdog process, if there is one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.received: list[int] = []
        self.to_watchdog: int | None = None

    @property
    def fatal(self) -> int | None:
        """The first signal received that is to end the process, or None. Ctrl-C does not count."""
        return next((number for number in self.received if number != signal.SIGINT), None)

    def handle(self, number: int, frame: Any) -> None:
        """Record the signal and set the flag. A second Ctrl-C raises `KeyboardInterrupt`."""
        self.set()
        self.received.append(number)
        if number == signal.SIGINT and self.received.count(number) > 1:
            raise KeyboardInterrupt

    def break_off(self, number: int, frame: Any) -> None:
        """After a signal, on one host, raise `Interrupted` if inside an environment's call."""
        if not self.is_set():  # a handler that the program has installed since took the signal
            self._tell_watchdog(watchdog.NOT_OURS)
        elif jax.process_count() == 1:  # other hosts would be left in the middle of a step
            for call in hangs.under_way():
                if call.thread == threading.get_ident() and call.what != "close":
                    with contextlib.suppress(Warning):
                        call.report()
                    raise Interrupted

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Pause the watchdog's timer in the block, so that it never kills a run that is saving."""
        self._tell_watchdog(watchdog.SAVING)
        try:
            yield
        finally:
            self._tell_watchdog(watchdog.SAVED)

    def _tell_watchdog(self, news: int) -> None:
        if self.to_watchdog is not None:
            with contextlib.suppress(OSError):  # someone has killed it
                os.write(self.to_watchdog, bytes([news]))


@contextlib.contextmanager
def deferred_signals() -> Iterator[Signals]:
    """Yield a flag that Ctrl-C, SIGTERM and the like set. They take effect when the block ends.

    Meanwhile a watchdog process ends a run that hangs. Off the main thread, the flag is never set.
    """
    signals = Signals()
    if threading.current_thread() is not threading.main_thread():
        yield signals
        return
    others = [getattr(signal, name) for name in _FROM_SCHEDULERS if hasattr(signal, name)]
    fatal = [signal.SIGTERM, *(n for n in others if signal.getsignal(n) == signal.SIG_DFL)]
    with outliving_the_terminal(), contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, *fatal):
            stack.enter_context(_handled(number, signals.handle))
        if os.name == "posix":
            stack.enter_context(_watched(signals, fatal))
        yield signals
    if signals.fatal:
        signal.raise_signal(signals.fatal)
        raise SystemExit(128 + signals.fatal)  # the program's own handler did not exit
    if signals.received:
        raise KeyboardInterrupt


@contextlib.contextmanager
def _handled(number: int, handler: Any) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if previous is None else previous)


@contextlib.contextmanager
def _watched(signals: Signals, fatal: list[signal.Signals]) -> Iterator[None]:
    """Run the watchdog process during the block, and forward each signal's number to it.

    After a signal it breaks off a hung environment call, and may kill this process if `fatal`.
    """
    # In a notebook or at a prompt, Ctrl-C only interrupts a command. The process has to live on.
    interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    numbers = _SECONDS_TO_BREAK_OFF, _SECONDS_TO_KILL, int(interactive), *map(int, fatal)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_handled(watchdog.BREAK_OFF, signals.break_off))
        faulthandler.register(watchdog.DUMP_STACK, 2)
        stack.callback(faulthandler.unregister, watchdog.DUMP_STACK)
        # The program may listen for signals too, as asyncio does. The watchdog passes them on.
        listener = signal.set_wakeup_fd(-1)
        stack.callback(signal.set_wakeup_fd, listener)  # even if no process can be started
        process: Any = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, *map(str, (os.getpid(), *numbers))],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL if listener < 0 else listener,
            start_new_session=True,  # which keeps it from signals to this process's whole group
        )
        stack.enter_context(process)
        stack.callback(process.kill)  # an environment's forked child may hold the pipe open
        os.set_blocking(pipe := process.stdin.fileno(), False)
        signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)
        stack.callback(signal.set_wakeup_fd, listener)
        signals.to_watchdog = pipe
        stack.callback(setattr, signals, "to_watchdog", None)
        yield
