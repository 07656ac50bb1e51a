"""What the benchmarks share: where they ran, and how a result is written."""

import functools
import importlib.metadata
import json
import os
import platform
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

RESULTS, POLICIES = (Path(__file__).parent / name for name in ("results", "policies"))
Rows = Iterator[Iterable[Any]]  # of a table, its head first
PACKAGES = (
    *("purerl", "jax", "flax", "envpool", "gymnasium"),
    *("stable-baselines3", "torch", "sbx-rl", "rejax", "rlax", "flashbax"),
)


@functools.cache
def machine() -> dict[str, Any]:
    """The hardware, and the versions of those `PACKAGES` that are installed."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    jax = sys.modules.get("jax")
    return {
        **({"device": jax.devices()[0].device_kind} if jax else {}),
        "cpu": names[0] if names else platform.processor(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in PACKAGES if name in installed},
    }


def seed_range(text: str) -> range:
    """From `FIRST-LAST`, or from one seed."""
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def read(path: Path | None) -> dict[str, Any]:
    return json.loads(path.read_text()) if path and path.exists() else {}


def load(name: str) -> dict[str, Any]:
    """A result that the project keeps."""
    return json.loads((RESULTS / f"{name}.json").read_text())


def write(path: Path, command: str, results: dict[str, Any]) -> None:
    facts = {"command": command, "date": time.strftime("%Y-%m-%d"), "machine": machine()}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(facts | results, indent=1) + "\n")
    print(f"Wrote {path}", file=sys.stderr)


def keep(path: Path, command: str, section: str, key: str, value: Any) -> None:
    """Add one entry to a file of results, whose other entries stay."""
    results = {k: v for k, v in read(path).items() if k not in ("command", "date", "machine")}
    results[section] = dict(sorted((results.get(section, {}) | {key: value}).items()))
    write(path, command, results)
