"""Keeps a stored config, which may be someone else's, from importing untrusted code."""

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
_TRUSTED_LIBRARIES = (
    *("gymnasium.wrappers", "math", "numpy", "jax.numpy", "jax.nn", "ale_py"),
    *("purerl.envs", "purerl.envs.gymnasium.time_feature", "purerl.envs.gymnasium.nested"),
)


def code_names(config: Mapping[str, Any]) -> list[Any]:
    """Return the values in a config that may name a module: algorithm, env, wrappers, opponents."""
    from purerl.envs import wrappers  # imports JAX, which reading a folder must not

    scoring = config.get("eval")
    other = (
        scoring.get("opponent")
        if isinstance(scoring, Mapping)
        else getattr(scoring, "opponent", None)
    )
    named = [config.get("algorithm"), config.get("env"), config.get("opponent"), other]
    return [*named, *wrappers.names(config.get("wrappers"))]


def refuse_untrusted_code(source: str | os.PathLike[str], *names: Any) -> None:
    """Raise if one of the `names` from a run folder or a policy would import untrusted code.

    The user trusts a module by importing it, by having started a run with it, by putting its folder
    on `PYTHONPATH`, or by naming it in `PURERL_TRUST`.
    """
    listed = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    trusted = {*_TRUSTED_LIBRARIES, *os.environ.get(VARIABLE, "").split(",")}
    for name, module in modules_of(*names).items():
        if module in sys.modules or module in trusted:
            continue
        on_path = {Path(file).resolve() for file in files_of(module, listed)}
        for file in _files_run_by_import(module):
            if file not in on_path and not (_records_are_usable() and _record_path(file).exists()):
                raise InputError(
                    f"{source} names '{name}', which would run {file}. You have not started a run "
                    f"with that code. If you trust it, put {VARIABLE}={module} before the command, "
                    f"or import {module} first."
                )


def remember_as_trusted(*names: Any) -> None:
    """Mark the files of each `module:Name` in `names` as trusted, if the cache is usable."""
    for module in modules_of(*names).values():
        for file in _files_run_by_import(module) if _records_are_usable() else ():
            with contextlib.suppress(OSError):  # the module then stays untrusted
                _record_path(file).touch()


def modules_of(*names: Any) -> dict[str, str]:
    """Return the module of each name that has the form `module:Name`, keyed by that name."""
    return {name: name.partition(":")[0] for name in names if isinstance(name, str) and ":" in name}


def _files_run_by_import(module: str) -> list[Path]:
    """Return the files that importing `module` would run, without packages already imported."""
    ran = [sys.modules.get(module.rsplit(".", n)[0]) for n in range(1, module.count(".") + 1)]
    skipped = {getattr(each, "__file__", None) for each in ran if module not in sys.modules}
    return [Path(file).resolve() for file in files_of(module) if file not in skipped]


def _records_are_usable() -> bool:
    """Create the folder of trust records, and return whether only the user can write to it."""
    return cache.make_private(cache.home() / "own-modules")


def _record_path(file: Path) -> Path:
    """Return the path of the empty file whose existence marks the source `file` as trusted."""
    return cache.home() / "own-modules" / hashlib.sha256(os.fsencode(file)).hexdigest()
