"""Coordinate the hosts of a run that spans several."""

import contextlib
import enum
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from purerl.config.schema import Config
from purerl.errors import InputError, RunError
from purerl.loops import LoopState, Trainer
from purerl.store import checkpoints, trees
from purerl.store.folder import RunFolder
from purerl.types import PyTree


class _Order(enum.IntEnum):
    STEP = enum.auto()
    GATHER = enum.auto()
    WRITE = enum.auto()
    END = enum.auto()


def connect_hosts(coordinator: str, hosts: int | None = None, host: int | None = None) -> None:
    """Join a multi-host run as host number `host` of `hosts`. Call it before JAX is first used.

    `coordinator` is the first host's `"name:port"`, or `"auto"` to ask Slurm or MPI.

    Examples:
        >>> purerl.connect_hosts("head:8476", 2, 0)  # doctest: +SKIP
    """
    jax.config.update("jax_enable_preemption_service", False)  # SIGTERM has to reach the run
    try:
        if coordinator == "auto":
            jax.distributed.initialize(num_processes=hosts, process_id=host)
            return
        if hosts is None or host is None or not coordinator.rpartition(":")[2].isdigit():
            raise ValueError("Give it as NAME:PORT, with --num-hosts and --host-id.")
        jax.distributed.initialize(
            coordinator,
            hosts,
            host,
            cluster_detection_method="deactivate",
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator),
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(f"--coordinator {coordinator}: {error}") from error


class Hosts:
    """Coordinates a run's hosts. The one that `leads` gives orders, evaluates and writes logs."""

    def __init__(self, trainer: Trainer) -> None:
        if (count := trainer.devices.count) < (hosts := jax.process_count()):
            raise InputError(f"devices counts those of all {hosts} hosts, so cannot be {count}.")
        self._trainer, self._devices = trainer, trainer.devices
        self.leads, self._in_step = trainer.devices.host == 0, True

    def meet(self, *numbers: int) -> np.ndarray:
        """Wait for every host, and return each host's `numbers` as `[hosts, N]`."""
        mine = np.array(numbers or [0], np.int32)
        return mine[None] if self._devices.hosts == 1 else multihost_utils.process_allgather(mine)

    def create(self, folder: RunFolder, config: Config) -> None:
        self.meet()  # all have seen that the folder is free
        if self.leads:
            folder.create(config)
        self.meet()

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """On the first host, tell the others when the block ends, and whether it failed.

        After a step that failed they are told nothing, since they may be anywhere in it.
        """
        failed = True
        try:
            yield
            failed = False
        finally:
            if self._in_step:
                self._tell(_Order.END, failed)

    @contextlib.contextmanager
    def stepping(self, rounds: int) -> Iterator[None]:
        self._tell(_Order.STEP, rounds)
        self._in_step = False  # if the step fails, the other hosts may be anywhere in it
        yield
        self._in_step = True

    def gather(self, state: LoopState) -> LoopState:
        """Return the `loop_part` of `state`, gathered from all devices by every host.

        It raises `RunError` if the devices' copies of the train state have drifted apart.
        """
        self._tell(_Order.GATHER)
        loop, agreed = self._gather(state)
        if not agreed:
            raise RunError(
                f"The devices' copies of {type(self._trainer.agent).__name__} have drifted apart. "
                "Take its gradient steps through update or descend, which average over devices."
            )
        return loop

    def write_replay(self, path: Path, replay: PyTree) -> None:
        """Have each host write its shards of the replay buffer under `path`. Raise if any fails."""
        self._tell(_Order.WRITE)
        self._write(path, replay)

    def follow(self, state: LoopState, folder: RunFolder) -> LoopState:
        """Step, gather and write as the first host orders, and return the final state.

        It raises `RunError` if the first host says that the run has failed.
        """
        while True:
            order, number = self.meet(0, 0)[0].tolist()
            if order == _Order.STEP:
                state, _ = self._trainer.step(state, number)
            elif order == _Order.GATHER:
                self._gather(state)
            elif order == _Order.WRITE:
                with contextlib.suppress(OSError):  # the first host reports it
                    self._write(folder.draft / "replay", state.replay)
            elif number:
                raise RunError("The run has failed. Host 0 has the cause.")
            else:
                return state

    def _tell(self, order: _Order, number: int = 0) -> None:
        if not self._in_step and self._devices.hosts > 1:
            raise RunError("A step has failed, so the hosts can no longer work together.")
        self.meet(order, number)

    def _gather(self, state: LoopState) -> tuple[LoopState, bool]:
        loop = checkpoints.loop_part(state, self._trainer.env.pure)
        return self._devices.gather(loop), self._devices.agree(state.train)

    def _write(self, path: Path, replay: PyTree) -> None:
        failure = None
        try:
            for name, share in self._devices.shares(replay).items():
                trees.write_replay(path / name, share)
        except OSError as error:
            failure = error
        if (failed := self.meet(failure is not None)).any():
            raise failure or OSError(f"host {failed.argmax()} could not write its replay buffer")
