"""Find the machine's cores, free memory and GPUs without importing JAX."""

import math
import os
import subprocess
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_quota() -> float:
    """Return the container's CPU quota in cores, or infinity if there is none."""
    numbers = _limit("cpu.max")
    return numbers[0] / numbers[1] if numbers else math.inf


def free_memory() -> int:
    """Return the available memory in bytes, capped by any container's memory limit."""
    return min([psutil.virtual_memory().available, *_limit("memory.max")])


def _limit(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no cgroup, or "max"
        return []


def nvidia_gpus() -> list[str]:
    """Return the NVIDIA GPUs that this process may use, as `CUDA_VISIBLE_DEVICES` names them."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    count = sum(line.startswith(b"GPU ") for line in listing.splitlines())
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None or not count:
        return [str(number) for number in range(count)]
    return [name for name in allowed.replace(" ", "").split(",") if name and name != "-1"]
