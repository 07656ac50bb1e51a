"""A small process that makes a run obey a signal, even if its environment hangs in C.

It runs as a script. On standard input it gets the number of each signal that the run has received,
and `SAVING` and `SAVED` around each checkpoint. `NOT_OURS` makes it forget the signals so far.
"""

import contextlib
import os
import select
import signal
import sys
import time

NOT_OURS, SAVING, SAVED = 253, 254, 255
# The signals that it sends to the run. Windows has neither, and no watchdog.
BREAK_OFF, DUMP_STACK = (getattr(signal, name, 0) for name in ("SIGURG", "SIGVTALRM"))
_TICK = 0.1  # seconds


def watch(run: int, break_off: float, kill: float, interactive: bool, fatal: set[int]) -> None:
    """Wait for a signal to the process `run`, and interrupt it if it lives `break_off` seconds on.

    The signals' numbers come on standard input, and it returns when that closes. It kills `run`
    after `kill` seconds if the signal is `fatal`, or is a second Ctrl-C outside an `interactive`
    session. The timer pauses while the run saves, and then starts over.
    """
    for number in (signal.SIGINT, *fatal):  # a scheduler signals every process of a job
        signal.signal(number, signal.SIG_IGN)
    received: list[int] = []
    saves, ticks = 0, 0  # counted in ticks, because the clock runs on while a job is suspended
    while True:
        if select.select([0], [], [], _TICK if received else None)[0]:
            if not (news := os.read(0, 4096)):
                return
            with contextlib.suppress(OSError):
                os.write(1, bytes(n for n in news if n < NOT_OURS and n != BREAK_OFF))
            if NOT_OURS in news:
                received, ticks = [], 0
            received += [number for number in news if number in (signal.SIGINT, *fatal)]
            saves += news.count(SAVING) - news.count(SAVED)
            ticks = 0 if SAVED in news else ticks
        elif not saves:
            ticks += 1
            may_kill = fatal & set(received) or (len(received) > 1 and not interactive)
            if may_kill and ticks * _TICK >= kill:
                return _kill(run)
            if ticks * _TICK >= break_off:
                os.kill(run, BREAK_OFF)


def _kill(run: int) -> None:
    text = "purerl: the run ignores the signal, so it is killed. Its checkpoints are intact.\n"
    with contextlib.suppress(OSError):
        os.write(2, text.encode())
    os.kill(run, DUMP_STACK)
    time.sleep(0.5)
    os.kill(run, signal.SIGKILL)


if __name__ == "__main__":
    run, break_off, kill, interactive, *fatal = sys.argv[1:]
    watch(int(run), float(break_off), float(kill), interactive == "1", set(map(int, fatal)))
