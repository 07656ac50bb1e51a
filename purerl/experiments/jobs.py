"""Runs training jobs in subprocesses, on this machine or on a Dask cluster.

A job is one process that trains one run or one batch of runs, so a crash harms no other job. This
module must not import NumPy or JAX, which count the cores before `serve` has restricted them.
"""

import concurrent.futures
import contextlib
import functools
import importlib.util
import json
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from purerl.config.trust import VARIABLE
from purerl.errors import InputError, RunError, import_extra
from purerl.store.files import refuse_links
from purerl.system.hardware import core_quota, free_memory, nvidia_gpus, usable_cores

_PROCESS_BYTES = 1e9
Failures = dict[str, str]  # the cause of each failure, by run folder
_POLL_SECONDS = 0.25
_SECONDS_TO_SAVE = 300
_RETRIES = 2  # for a job whose process dies while its worker survives
_CONNECT_SECONDS = 20
_lock = threading.Lock()


class Slot(NamedTuple):
    """The cores and GPUs that one job may use.

    Attributes:
        cores: If empty, the job may use any core.
        memory: The job's share of each GPU's memory.
    """

    cores: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()
    memory: float = 1

    def environment(self) -> dict[str, str]:
        """Return `os.environ` limited to this slot's GPUs and memory share, or else the CPU."""
        if not self.gpus:
            return {**os.environ, "JAX_PLATFORMS": "cpu"}
        # JAX falls back to the CPU if both this deprecated variable and its successor are set.
        own = "XLA_PYTHON_CLIENT_MEM_FRACTION" in os.environ
        share = {} if own else {"XLA_CLIENT_MEM_FRACTION": f"{0.75 * self.memory:.3f}"}
        return share | {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}


class SlotPool:
    """A pool that gives each slot to one thread at a time."""

    def __init__(self, slots: list[Slot]) -> None:
        self.count = len(slots)
        self._free: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        for slot in slots:
            self._free.put(slot)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Slot]:
        """Wait for a free slot, and hold it for the duration of the block."""
        slot = self._free.get()
        try:
            yield slot
        finally:
            self._free.put(slot)


def jax_has_gpus() -> bool:
    """Return whether there is a JAX plugin and an NVIDIA GPU, without initialising JAX."""
    return bool(importlib.util.find_spec("jax_plugins") and nvidia_gpus())


def gpu_slots(gpus: float) -> list[Slot]:
    """Divide this machine's GPUs into slots of `gpus` each. A fraction lets jobs share a GPU."""
    names = nvidia_gpus()
    if gpus > 1 and gpus % 1:
        raise InputError(f"--gpus should be a whole number, or a fraction of one, not {gpus:g}.")
    if len(names) < (each := math.ceil(gpus)):
        raise InputError(
            f"Each run needs {each} GPU{'s' * (each > 1)}, but there are {len(names)}."
        )
    groups = [tuple(names[i : i + each]) for i in range(0, len(names) - each + 1, each)]
    return [Slot(gpus=group, memory=gpus / each) for group in groups] * int(each / gpus + 1e-9)


def local_slots(runs: int, cpus: int | None, gpus: float, replay_bytes: int = 0) -> SlotPool:
    """Divide this machine into as many slots as its cores, GPUs and memory allow, up to `runs`.

    Each has `cpus` cores, or an equal share if None, and `gpus` GPUs. It needs 1 GB of memory, plus
    `replay_bytes` without a GPU. There is always at least one.
    """
    cores = usable_cores()
    if cpus is not None and cpus > len(cores):
        raise InputError(f"--cpus is {cpus}, but this machine has {len(cores)} to use.")
    slots = gpu_slots(gpus) if gpus else [Slot()] * len(cores)
    memory = _PROCESS_BYTES + (0 if gpus else replay_bytes)
    room = min(len(cores), core_quota()) // (cpus or 1), free_memory() // memory
    slots = slots[: max(int(min(runs, *room)), 1)]
    each = cpus or len(cores) // len(slots)
    shares = (tuple(cores[i * each : (i + 1) * each]) for i in range(len(slots)))
    return SlotPool([slot._replace(cores=own) for slot, own in zip(slots, shares, strict=True)])


class Job(NamedTuple):
    """The runs that one process trains. Several runs are trained as one batch.

    Attributes:
        folders: The absolute paths of the run folders.
        log: The file for the process's output.
        cwd: The working directory, in which the user's modules are found.
        trusted: Modules that the user has named. A remote worker may have no record of them.
    """

    folders: tuple[str, ...]
    log: str
    cwd: str
    trusted: tuple[str, ...] = ()


class JobDiedError(RunError):
    """A job's process ended without a result. Its runs can resume from their checkpoints."""


def launch(job: Job, slot: Slot, should_stop: Callable[[], bool] = lambda: False) -> Failures:
    """Run a job in a new process on `slot`, wait, and return each failure's cause by folder.

    The job saves and stops once the polled `should_stop` returns true, or this process ends. A
    process that ends with no result and was not stopped raises `JobDiedError`.
    """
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
            env={**slot.environment(), VARIABLE: ",".join(job.trusted)},
            start_new_session=True,  # so that Ctrl-C reaches it once, through its input
        ) as process,
    ):
        assert process.stdin and process.stdout  # noqa: PT018
        result: list[bytes] = []
        reader = threading.Thread(target=result.extend, args=[process.stdout], daemon=True)
        reader.start()
        while reader.is_alive():
            reader.join(_POLL_SECONDS)
            if not process.stdin.closed and should_stop():
                process.stdin.close()
        stopped, status = process.stdin.closed, process.wait()
    if result:
        return json.loads(result[0])
    if stopped:
        return {}
    how = f"signal {-status}" if status < 0 else f"exit status {status}"
    raise JobDiedError(f"Its process ended with {how}.")


def serve(paths: Sequence[str], cores: Sequence[int]) -> None:
    """Train the runs at `paths` inside a job's process, restricted to `cores`.

    The failures go to standard output as JSON, and all other output goes to standard error. The
    runs save and stop when standard input closes.
    """
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)  # before XLA counts them
    result = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _stop_when_input_closes()
    failures = {}
    for path, error in _train_to_end(paths).items():
        known = isinstance(error, InputError | RunError)
        text = str(error) if known else "".join(traceback.format_exception(error))
        print(f"{path}: {text}")
        lines = (str(error) if known else f"{type(error).__name__}: {error}").splitlines() or [""]
        failures[path] = lines[0] if len(lines) == 1 else f"{lines[0]} {lines[-1]}"
    with contextlib.suppress(BrokenPipeError), result:
        result.write(json.dumps(failures))


def _stop_when_input_closes() -> None:
    """Start a thread that raises SIGTERM once standard input closes, and exits 300 s later."""
    pipe = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(pipe, 1)
        signal.raise_signal(signal.SIGTERM)
        time.sleep(_SECONDS_TO_SAVE)
        os._exit(1)  # a stuck simulator must not hold the folder for ever

    threading.Thread(target=watch, daemon=True).start()


def _train_to_end(paths: Sequence[str]) -> dict[str, Exception]:
    """Train the unfinished runs at `paths`, as a batch if several. Return the errors by path."""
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


class Machine:
    """Runs jobs on this machine. On exit, running jobs save and stop, and no more start.

    Attributes:
        capacity: The number of jobs that run at once.
    """

    def __init__(self, count: int, cpus: int | None, gpus: float, replay_bytes: int) -> None:
        self._gpus, self._slots = gpus, local_slots(count, cpus, gpus, replay_bytes)
        self.capacity = self._slots.count
        self.threads = concurrent.futures.ThreadPoolExecutor(self.capacity)
        self.stopping = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stopping.set()
        self.threads.shutdown(cancel_futures=True)

    def __str__(self) -> str:
        return f"on this machine's {'GPUs' if self._gpus else 'CPU'}, {self.capacity} at a time"

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Failures]]:
        """Run the jobs in parallel, and yield each with its failures as it ends."""
        futures = {self.threads.submit(self.finish, job): job for job in jobs}
        for future in concurrent.futures.as_completed(futures):
            yield futures[future], future.result()

    def finish(self, job: Job, should_stop: Callable[[], bool] = lambda: False) -> Failures:
        """Run a job in the next free slot, wait, and return the cause of each failure by folder.

        `should_stop` is polled while the job runs, and True makes it save and stop. If the machine
        is stopping, no job starts. A process that dies fails all of the job's runs.
        """
        with self._slots.borrow() as slot:
            if self.stopping.is_set():
                return {}
            try:
                return launch(job, slot, lambda: self.stopping.is_set() or should_stop())
            except (JobDiedError, OSError) as error:
                return dict.fromkeys(job.folders, str(error))


class Cluster:
    """Runs jobs on a Dask cluster, which retries a job if its worker dies.

    Each job asks for the resources `CPU` and `GPU`, which workers have to declare.

    Attributes:
        capacity: The number of jobs that the current workers can run at once.
    """

    def __init__(self, address: str, cpus: int | None, gpus: float) -> None:
        self._dask = import_extra("distributed", "dask", "--scheduler")
        self._gpus, self._needs = gpus, {"CPU": cpus or 1} | ({"GPU": gpus} if gpus else {})
        try:
            self._client = self._dask.Client(address, timeout=_CONNECT_SECONDS)
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {address}: {error}") from error
        workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        self.capacity = sum(
            min(w["nthreads"], *(int(w["resources"].get(k, 0) / n) for k, n in self._needs.items()))
            for w in workers
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def __str__(self) -> str:
        needs = " ".join(f"{name}={amount:g}" for name, amount in self._needs.items())
        if self.capacity:
            return f"on a cluster with room for {self.capacity} at a time"
        return f"waiting for a worker with at least --resources '{needs}'"

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Failures]]:
        """Submit the jobs, and yield each with its failures as it ends."""
        futures = {
            self._client.submit(
                _run_on_worker, job, self._gpus, resources=self._needs, retries=_RETRIES, pure=False
            ): job
            for job in jobs
        }
        for future in self._dask.as_completed(futures):
            job = futures.pop(future)
            try:
                failures = future.result()
            except self._dask.KilledWorker:
                failures = dict.fromkeys(job.folders, "Every worker that took it died.")
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt):
                    raise
                known = isinstance(error, JobDiedError | InputError)
                cause = str(error) if known else f"{type(error).__name__}: {error}"
                failures = dict.fromkeys(job.folders, cause)
            future.release()  # or it would be sent again when its worker leaves
            yield job, failures


def _run_on_worker(job: Job, gpus: float) -> Failures:
    """Run a job on a Dask worker, in one of the worker's GPU slots if it needs GPUs."""
    with _lock:
        borrowing = _worker_gpu_slots(gpus).borrow() if gpus else contextlib.nullcontext(Slot())
    with borrowing as slot:
        return launch(job, slot)


@functools.cache
def _worker_gpu_slots(gpus: float) -> SlotPool:
    return SlotPool(gpu_slots(gpus))
