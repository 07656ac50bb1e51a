"""Jobs in processes on this machine."""

import concurrent.futures
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from purerl.experiments import slots
from purerl.experiments.jobs import Died, Failures, Job, launch


class Machine:
    """On leaving it, jobs under way save and stop, and no other starts.

    Attributes:
        capacity: The jobs that it runs at once.
    """

    def __init__(self, runs: int, cpus: int | None, gpus: float) -> None:
        self._slots, self._gpus = slots.on_this_machine(runs, cpus, gpus), gpus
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
        futures = {self.threads.submit(self.finish, job): job for job in jobs}
        for future in concurrent.futures.as_completed(futures):
            yield futures[future], future.result()

    def finish(self, job: Job, should_stop: Callable[[], bool] = lambda: False) -> Failures:
        """Wait for a slot, and then for the job."""
        with self._slots.lend() as slot:
            if self.stopping.is_set():
                return {}
            try:
                return launch(job, slot, lambda: self.stopping.is_set() or should_stop())
            except (Died, OSError) as error:
                return dict.fromkeys(job.folders, str(error))
