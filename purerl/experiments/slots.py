"""A machine's cores and GPUs, shared out among the processes of a sweep."""

import contextlib
import importlib.util
import math
import os
import queue
from collections.abc import Iterator
from typing import NamedTuple

from purerl.errors import InputError
from purerl.system.hardware import core_quota, free_memory, nvidia_gpus, usable_cores

_PROCESS_BYTES = 1e9


class Slot(NamedTuple):
    """What one process may use. With no `cores`, any. `memory` is its share of each GPU's."""

    cores: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()
    memory: float = 1

    def environment(self) -> dict[str, str]:
        if not self.gpus:
            return {**os.environ, "JAX_PLATFORMS": "cpu"}
        # With its deprecated twin also set, JAX would fall back to the CPU.
        own = "XLA_PYTHON_CLIENT_MEM_FRACTION" in os.environ
        share = {} if own else {"XLA_CLIENT_MEM_FRACTION": f"{0.75 * self.memory:.3f}"}
        return share | {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}


class Slots:
    """Lends each slot to one thread at a time."""

    def __init__(self, slots: list[Slot]) -> None:
        self.count = len(slots)
        self._free: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        for slot in slots:
            self._free.put(slot)

    @contextlib.contextmanager
    def lend(self) -> Iterator[Slot]:
        slot = self._free.get()
        try:
            yield slot
        finally:
            self._free.put(slot)


def jax_has_gpus() -> bool:
    """Without starting JAX on them, which would take their memory."""
    return bool(importlib.util.find_spec("jax_plugins") and nvidia_gpus())


def on_gpus(gpus: float) -> list[Slot]:
    """Slots of `gpus` GPUs each. A fraction lets several runs share one."""
    names = nvidia_gpus()
    if gpus > 1 and gpus % 1:
        raise InputError(f"--gpus should be a whole number, or a fraction of one, not {gpus:g}.")
    if len(names) < (each := math.ceil(gpus)):
        raise InputError(
            f"Each run needs {each} GPU{'s' * (each > 1)}, but there are {len(names)}."
        )
    groups = [tuple(names[i : i + each]) for i in range(0, len(names) - each + 1, each)]
    return [Slot(gpus=group, memory=gpus / each) for group in groups] * int(each / gpus + 1e-9)


def on_this_machine(runs: int, cpus: int | None, gpus: float, replay_bytes: int = 0) -> Slots:
    """As many slots as fit, up to one for each run. By default they share out all the cores."""
    cores = usable_cores()
    if cpus is not None and cpus > len(cores):
        raise InputError(f"--cpus is {cpus}, but this machine has {len(cores)} to use.")
    slots = on_gpus(gpus) if gpus else [Slot()] * len(cores)
    memory = _PROCESS_BYTES + (0 if gpus else replay_bytes)
    room = min(len(cores), core_quota()) // (cpus or 1), free_memory() // memory
    slots = slots[: max(int(min(runs, *room)), 1)]
    each = cpus or len(cores) // len(slots)
    shares = (tuple(cores[i * each : (i + 1) * each]) for i in range(len(slots)))
    return Slots([slot._replace(cores=own) for slot, own in zip(slots, shares, strict=True)])
