"""Jobs in processes on this machine."""

import concurrent.futures
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from purerl.experiments import planning, slots
from purerl.experiments.jobs import Died, Failures, Job, launch
from purerl.experiments.planning import Runs


class Machine:
    """On leaving it, jobs under way save and stop, and no other starts.

    Attributes:
        capacity: The jobs that it runs at once.
    """

    def __init__(self, count: int, like: Runs, cpus: int | None, gpus: float | None) -> None:
        """For `count` jobs of runs `like` these."""
        self._gpus = planning.default_gpus(like, local=True) if gpus is None else gpus
        self._slots = slots.on_this_machine(count, cpus, self._gpus, planning.replay_bytes(like))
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
