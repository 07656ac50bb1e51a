"""Jobs on Dask's distributed scheduler, which sends one again if its worker dies."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Self

from purerl.errors import InputError, import_extra
from purerl.experiments import planning, slots
from purerl.experiments.jobs import Died, Failures, Job, launch
from purerl.experiments.planning import Runs

_RETRIES = 2  # of a process that dies on a worker that lives
_CONNECT_SECONDS = 20
_lock = threading.Lock()


class Cluster:
    """Each job asks for the resources `CPU` and `GPU`, which workers have to declare.

    Attributes:
        capacity: The jobs that the present workers can run at once.
    """

    def __init__(self, address: str, like: Runs, cpus: int | None, gpus: float | None) -> None:
        gpus = planning.default_gpus(like, local=False) if gpus is None else gpus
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
        futures = {
            self._client.submit(
                _on_worker, job, self._gpus, resources=self._needs, retries=_RETRIES, pure=False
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
                known = isinstance(error, Died | InputError)
                cause = str(error) if known else f"{type(error).__name__}: {error}"
                failures = dict.fromkeys(job.folders, cause)
            future.release()  # or it would be sent again when its worker leaves
            yield job, failures


def _on_worker(job: Job, gpus: float) -> Failures:
    with _lock:
        lending = _gpu_slots(gpus).lend() if gpus else contextlib.nullcontext(slots.Slot())
    with lending as slot:
        return launch(job, slot)


@functools.cache
def _gpu_slots(gpus: float) -> slots.Slots:
    return slots.Slots(slots.on_gpus(gpus))
