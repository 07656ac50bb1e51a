"""A config that came from someone else must not run the code that came with it."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from purerl.errors import InputError
from purerl.imports import in_current_folder


def code_in(config: Mapping[str, Any]) -> list[Any]:
    """What a config, as plain data, names that may be a module's."""
    from purerl.envs import wrappers  # and so JAX, which reading a folder does not wait for

    return [config.get("algorithm"), config.get("env"), *wrappers.names(config.get("wrappers"))]


def refuse_strangers_code(source: str | os.PathLike[str], *names: Any) -> None:
    """Raise if one of the `names` in a run folder or a policy would run code that came with it.

    The user vouches for a module by importing it, by putting its folder on `PYTHONPATH`, or by
    having started a run with it.
    """
    here, place = Path.cwd(), Path(source).expanduser().resolve()
    home = place if place.is_dir() else place.parent
    listed = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if here in {Path(entry).resolve() for entry in listed}:
        return
    if not (place.is_dir() or home.is_relative_to(here)):  # the user's project may lie below it
        return
    for name, module in _modules(names):
        for file in [] if module in sys.modules else map(Path, in_current_folder(module)):
            came_along = file.is_relative_to(home) or file.resolve().is_relative_to(home)
            if came_along and not _record(file).exists():
                raise InputError(
                    f"{source} names '{name}', which would run {file.relative_to(here)}. That "
                    "code came with it. If you trust it, put PYTHONPATH=. before the command, or "
                    f"import {module} first."
                )


def remember_as_own(*names: Any) -> None:
    """Note that the user has started a run with these names' modules."""
    for _, module in _modules(names):
        for file in map(Path, in_current_folder(module)):
            with contextlib.suppress(OSError):  # then the user is asked
                _record(file).parent.mkdir(parents=True, exist_ok=True)
                _record(file).touch()


def _modules(names: tuple[Any, ...]) -> Iterator[tuple[str, str]]:
    for name in names:
        if isinstance(name, str) and ":" in name:
            yield name, name.partition(":")[0]


def _record(file: Path) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "purerl" / "own-modules" / hashlib.sha256(os.fsencode(file)).hexdigest()
