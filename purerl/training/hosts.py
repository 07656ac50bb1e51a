"""A run on several hosts. The first decides everything, and tells the others what to join in."""

import enum
import os

import jax
import numpy as np
from jax.experimental import multihost_utils

from purerl.errors import InputError
from purerl.loops.devices import Devices


class Order(enum.IntEnum):
    STEP = enum.auto()
    GATHER = enum.auto()
    WRITE = enum.auto()
    END = enum.auto()


def connect(coordinator: str, hosts: int | None, host: int | None) -> None:
    """Join the other hosts, before JAX is first used. `"auto"` asks Slurm or MPI who they are."""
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


def exchange(devices: Devices, *numbers: int) -> np.ndarray:
    """Every host's `numbers`, `[hosts, N]`. It waits for all of them."""
    mine = np.array(numbers, np.int32)
    return mine[None] if devices.hosts == 1 else multihost_utils.process_allgather(mine)


def tell(devices: Devices, order: Order, number: int = 0) -> None:
    exchange(devices, order, number)


def hear(devices: Devices) -> tuple[Order, int]:
    order, number = exchange(devices, 0, 0)[0].tolist()
    return Order(order), number
