"""Puts the watchers in place, each once the library that it watches has been imported."""

import atexit
import builtins
import faulthandler
import importlib
import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

from purerl.doctor.script.inside.evidence import evidence, home, is_users

_ENVIRONMENTS = {"Env", "VectorEnv", "VecEnv"}


def install() -> None:
    sys.meta_path.insert(0, _AfterImport())
    builtins.__build_class__ = _spying(builtins.__build_class__)
    faulthandler.register(signal.SIGURG, os.open(home() / "stacks", os.O_WRONLY | os.O_APPEND))
    atexit.register(evidence.report, at_once=True)
    os.register_at_fork(after_in_child=_start_afresh)


def _start_afresh() -> None:
    evidence.lock = threading.RLock()
    evidence.forget()


def _inside(name: str) -> Any:
    return importlib.import_module(f"purerl.doctor.script.inside.{name}")


_PATCHES: dict[str, Callable[[Any], None]] = {
    "torch": lambda module: _inside("learning").watch(),
    "gymnasium": lambda module: _inside("leniency").patch_gymnasium(module),
    "numpy": lambda module: _inside("leniency").patch_numpy(module),
    "matplotlib.pyplot": lambda module: setattr(module, "pause", lambda *_: None),
    **{
        name: lambda module: evidence.kinds.add(module.__name__)
        for name in ("jax", "keras", "tensorflow")
    },
}


class _AfterImport:
    """A finder that lets the others find a module, and patches it once it has run."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in self._finding or (name not in _PATCHES and name != "gym"):
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if name == "gym":
            return spec or _inside("old_gym").spec_if_wanted()
        if spec:
            run = spec.loader.exec_module

            def run_and_patch(module: Any) -> None:
                run(module)
                _PATCHES[name](module)

            spec.loader.exec_module = run_and_patch
        return spec


def _spying(build: Callable[..., Any]) -> Callable[..., Any]:
    """Whatever class is an environment, a library's or the script's own, has its calls recorded."""

    def build_class(body: Any, name: str, /, *bases: Any, **keywords: Any) -> Any:
        kind = build(body, name, *bases, **keywords)
        if isinstance(kind, type) and ("step" in vars(kind) or "reset" in vars(kind)):
            step = getattr(getattr(kind, "step", None), "__code__", None)
            own = is_users(body.__code__.co_filename) and hasattr(kind, "reset")
            declared = _ENVIRONMENTS & {base.__name__ for base in kind.__mro__}
            if declared or (own and step and step.co_argcount == 2):
                _inside("spy").watch(kind)
        return kind

    return build_class
