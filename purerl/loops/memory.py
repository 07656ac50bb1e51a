"""Refuse what cannot fit, before anything is allocated."""

import math

import jax

from purerl.errors import InputError
from purerl.hardware import free_memory
from purerl.programs import current_device
from purerl.types import PyTree


def size_in_bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def check_fits(
    needed: int, advice: str = "Lower agent.capacity.", what: str = "The replay"
) -> None:
    """Compare so many bytes with what is free on the device in use."""
    device = current_device()
    stats = device.memory_stats() or {}
    if device.platform != "cpu" and "bytes_limit" in stats:
        free = stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    else:
        free = free_memory()
    if needed > free:
        raise InputError(
            f"{what} needs {needed / 1e9:,.1f} GB, but the {device.platform.upper()} has "
            f"{free / 1e9:,.1f} GB free. {advice}"
        )
