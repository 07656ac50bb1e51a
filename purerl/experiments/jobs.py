"""A job: runs that one process finishes. A crash in it, even a simulator's, harms no other."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from purerl.config import strangers
from purerl.errors import InputError, RunError
from purerl.experiments.slots import Slot

Failures = dict[str, str]  # the cause, by the path of the run's folder

_POLL_SECONDS = 0.25
_SECONDS_TO_SAVE = 300


class Job(NamedTuple):
    """Run folders by their absolute paths; several are one batch. Modules are found in `cwd`.

    `trusted` are the modules that the user has named, which a worker's home may have no note of.
    """

    folders: tuple[str, ...]
    log: str
    cwd: str
    trusted: tuple[str, ...] = ()


class Died(RunError):
    """A job's process ended without a word. Its runs can go on from their checkpoints."""


def launch(job: Job, slot: Slot, should_stop: Callable[[], bool] = lambda: False) -> Failures:
    """Run a job in a new process, and wait. If this one ends or says so, it saves and stops."""
    from purerl.store.files import refuse_links  # it imports NumPy, before `serve` sets the cores

    cores = [f"--core={core}" for core in slot.cores]
    logs = Path(job.log).parent
    refuse_links(logs.parent, logs.name, f"{logs.name}/{Path(job.log).name}")
    logs.mkdir(parents=True, exist_ok=True)
    with (
        Path(job.log).open("ab") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "purerl", "job", *cores, *job.folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=job.cwd if Path(job.cwd).is_dir() else None,
            env={**slot.environment(), strangers.VARIABLE: ",".join(job.trusted)},
            start_new_session=True,  # so that Ctrl-C reaches it once, through its input
        ) as process,
    ):
        assert process.stdin and process.stdout  # noqa: PT018
        answer: list[bytes] = []
        reader = threading.Thread(target=answer.extend, args=[process.stdout], daemon=True)
        reader.start()
        while reader.is_alive():
            reader.join(_POLL_SECONDS)
            if not process.stdin.closed and should_stop():
                process.stdin.close()
        stopped, status = process.stdin.closed, process.wait()
    if answer:
        return json.loads(answer[0])
    if stopped:
        return {}
    how = f"signal {-status}" if status < 0 else f"exit status {status}"
    raise Died(f"Its process ended with {how}.")


def serve(paths: Sequence[str], cores: Sequence[int]) -> None:
    """The job's own side: output goes to the log, and the `Failures` to standard output."""
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)  # before XLA counts them
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _stop_when_input_closes()
    failures = {}
    for path, error in _finish(paths).items():
        known = isinstance(error, InputError | RunError)
        text = str(error) if known else "".join(traceback.format_exception(error))
        print(f"{path}: {text}")
        lines = (str(error) if known else f"{type(error).__name__}: {error}").splitlines() or [""]
        failures[path] = lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1]}"
    with contextlib.suppress(BrokenPipeError), answer:
        answer.write(json.dumps(failures))


def _stop_when_input_closes() -> None:
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        signal.raise_signal(signal.SIGTERM)
        time.sleep(_SECONDS_TO_SAVE)
        os._exit(1)  # a stuck simulator must not hold the folder for ever

    threading.Thread(target=watch, daemon=True).start()


def _finish(paths: Sequence[str]) -> dict[str, Exception]:
    from purerl.run.loop import train_batch
    from purerl.run.run import resume
    from purerl.store.folder import RunFolder

    left: dict[RunFolder, str] = {}
    try:
        for path in paths:
            folder = RunFolder.existing(path)
            with folder.locked(_SECONDS_TO_SAVE + 10):  # an earlier try may still be saving
                if not folder.finished:
                    left[folder] = path
        if len(left) > 1:
            return {left[folder]: error for folder, error in train_batch(list(left)).items()}
        for path in left.values():
            resume(path)
    except Exception as error:
        return dict.fromkeys(paths, error)
    return {}
