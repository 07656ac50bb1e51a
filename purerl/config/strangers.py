"""A stored config may be someone else's. It imports only code that the user has run or trusts."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purerl.errors import InputError
from purerl.system import cache
from purerl.system.user_modules import files_of

VARIABLE = "PURERL_TRUST"
_LIBRARIES = "gymnasium.wrappers", "math", "numpy", "jax.numpy", "jax.nn", "ale_py"


def code_in(config: Mapping[str, Any]) -> list[Any]:
    """What a config, as plain data, names that may be a module's."""
    from purerl.envs import wrappers  # and so JAX, which reading a folder does not wait for

    return [config.get("algorithm"), config.get("env"), *wrappers.names(config.get("wrappers"))]


def refuse_strangers_code(source: str | os.PathLike[str], *names: Any) -> None:
    """Raise if one of the `names` in a run folder or a policy would run code that is not trusted.

    The user vouches for a module by importing it, by having started a run with it, by putting its
    folder on `PYTHONPATH`, or by naming it in `PURERL_TRUST`.
    """
    listed = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    vouched = {*_LIBRARIES, *os.environ.get(VARIABLE, "").split(",")}
    for name, module in modules(*names).items():
        if module in sys.modules or module in vouched:
            continue
        on_path = {Path(file).resolve() for file in files_of(module, listed)}
        for file in _files(module):
            if file not in on_path and not (_has_records() and _record(file).exists()):
                raise InputError(
                    f"{source} names '{name}', which would run {file}. You have not started a run "
                    f"with that code. If you trust it, put {VARIABLE}={module} before the command, "
                    f"or import {module} first."
                )


def remember_as_own(*names: Any) -> None:
    """Note that the user has started a run with these names' modules."""
    for module in modules(*names).values():
        for file in _files(module) if _has_records() else ():
            with contextlib.suppress(OSError):  # then the user is asked
                _record(file).touch()


def modules(*names: Any) -> dict[str, str]:
    """The module of each name that has the form `module:Name`."""
    return {name: name.partition(":")[0] for name in names if isinstance(name, str) and ":" in name}


def _files(module: str) -> list[Path]:
    """Those that importing it would run, but for packages that have been imported already."""
    ran = [sys.modules.get(module.rsplit(".", n)[0]) for n in range(1, module.count(".") + 1)]
    skipped = {getattr(each, "__file__", None) for each in ran if module not in sys.modules}
    return [Path(file).resolve() for file in files_of(module) if file not in skipped]


def _has_records() -> bool:
    return cache.make_private(cache.home() / "own-modules")


def _record(file: Path) -> Path:
    return cache.home() / "own-modules" / hashlib.sha256(os.fsencode(file)).hexdigest()
