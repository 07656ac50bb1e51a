"""What a run was trained with besides its config: code, libraries and simulator."""

import ast
import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import os
import platform
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium

from purerl.config.schema import Config
from purerl.envs import wrappers
from purerl.envs.gymnasium.copies import Copies, is_own
from purerl.envs.ids import redefined
from purerl.envs.registry import in_jax
from purerl.errors import InputError
from purerl.settings import Settings
from purerl.store.folder import RunFolder
from purerl.system.user_modules import files_of
from purerl.version import __version__

_LIBRARIES = "jax", "jaxlib", "flax", "optax", "numpy", "gymnasium", "envpool", "ale-py"
_SIMULATORS = {"pybullet_envs_gymnasium": "pybullet", "mujoco_playground": "playground"}
_OURS = "purerl", "builtins", "gymnasium", "flax", "optax", "functools", "typing", "abc"


def of(config: Config) -> dict[str, Any]:
    """The record that `docs/run-folder.md` describes, but for the simulator and the step."""
    agent, env = list(_defined_by(config.agent)), list(_of_env(config))
    packages = {name.partition(".")[0] for name, _ in (*agent, *env) if not is_own(name)}
    if isinstance(config.env, str) and "/" in config.env:  # a suite, such as brax/ant
        packages.add(config.env.partition("/")[0])
    packages = {*_LIBRARIES, *packages, *(_SIMULATORS.get(name, name) for name in packages)}
    versions = {name: found for name in sorted(packages - {"purerl"}) if (found := _version(name))}
    return {
        "purerl": f"{__version__}+{_own_digest()}",
        "libraries": {"python": platform.python_version(), **versions},
        "agent": _digests(agent),
        "env": _digests(env),
        "task": _digests([each for each in env if not _keeps_the_score(each[1])], task_only=True),
        "same_score": [name for name, each in _named_wrappers(config) if _keeps_the_score(each)],
        "redefined": is_redefined(config),
        "source": {name: text for name, text in map(_source, (x for _, x in agent + env)) if text},
    }


def difference(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """In words, the first thing in which two records differ."""
    for section in ("agent", "env", "libraries"):
        old, new = earlier.get(section) or {}, now[section]
        for name in sorted({*old, *new}):
            if old.get(name) != new.get(name):
                return (
                    f"{name} {old.get(name)}" if section == "libraries" else f"other code in {name}"
                )
    return None if earlier.get("purerl") == now["purerl"] else f"purerl {earlier.get('purerl')}"


def refuse_other_task(folder: RunFolder, config: Config) -> None:
    """Raise if the run's id was registered anew when it trained, and is now the usual task."""
    if any(each.get("redefined") for each in folder.read_provenance()) and not is_redefined(config):
        raise InputError(
            f"{folder.path} was trained on a {config.env} that its program had registered anew. "
            f"Register it again, or to score it on the usual task, give env={config.env}."
        )


def is_redefined(config: Config) -> bool:
    """Whether this program has registered the config's id anew."""
    return isinstance(config.env, str) and not in_jax(config.env) and redefined(config.env)


def _of_env(config: Config) -> Iterator[tuple[str, Any]]:
    env: Any = config.env
    names = [name for name in wrappers.names(config.wrappers) if isinstance(name, str)]
    if isinstance(env, str):
        spec = gymnasium.registry.get(env.rpartition(":")[2])
        env = spec and spec.entry_point
        names += [each for each in (config.env, env) if isinstance(each, str) and ":" in each]
    for module, _, attribute in (name.partition(":") for name in names):
        if module.partition(".")[0] not in _OURS:
            yield module, getattr(sys.modules.get(module), attribute, None)
    yield from _defined_by([env.originals if isinstance(env, Copies) else env, config.wrappers])


def _named_wrappers(config: Config) -> Iterator[tuple[str, Any]]:
    for name in (each for each in wrappers.names(config.wrappers) if isinstance(each, str)):
        module, _, attribute = name.partition(":")
        yield name, getattr(sys.modules.get(module), attribute, None)


def _keeps_the_score(kind: Any) -> bool:
    """Whether it is an agent, a network, or a wrapper of only observations or actions."""
    if not isinstance(kind, type):
        return False
    steps = gymnasium.ObservationWrapper.step, gymnasium.ActionWrapper.step
    networks = any(base.__module__.startswith("flax.") for base in kind.__mro__)
    return networks or issubclass(kind, Settings) or getattr(kind, "step", None) in steps


def _defined_by(value: Any) -> Iterator[tuple[str, Any]]:
    """The module and the object of each class and function within `value` that is not a library's
    on which purerl depends.
    """
    inner: Iterable[Any] = ()
    if isinstance(value, Settings | Mapping):
        inner = [each for _, each in value.items()]
    elif isinstance(value, list | tuple):
        inner = value
    elif isinstance(value, functools.partial):
        inner = [value.func]
    elif snapshot := getattr(value, "snapshot", None):  # of an NNX module
        inner = [getattr(snapshot, "kind", None)]
    for each in inner:
        yield from _defined_by(each)
    kind = value if isinstance(value, type) else type(value)
    for each in [value] if inspect.isfunction(value) else kind.__mro__:
        if (module := each.__module__ or "builtins").partition(".")[0] not in _OURS:
            yield module, each


def _digests(defined: list[tuple[str, Any]], task_only: bool = False) -> dict[str, str]:
    """By module, with those of the user's that these import. A script counts only by its classes
    and functions, since the rest of it changes with each experiment.

    With `task_only`, imports and the classes that have no part in a score are left out.
    """
    found = dict(_source(each) for module, each in defined if module == "__main__")
    found = {name: _digest(text.encode()) for name, text in found.items()}
    waiting = [module for module, _ in defined if module != "__main__"]
    named = set(waiting)
    for module in waiting:
        file = getattr(sys.modules.get(module), "__file__", None) if module in named else None
        file = file or _own_file(module)
        if module in found or not file or not file.endswith(".py"):
            continue
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            tree = ast.parse(Path(file).read_bytes())
            waiting += _imports(tree, module, file) if _own_file(module) else ()
            if task_only:
                tree.body = [node for node in tree.body if _may_score(node, module)]
            found[module] = _digest(ast.unparse(tree).encode())  # so comments do not count
    return dict(sorted(found.items()))


def _may_score(node: ast.stmt, module: str) -> bool:
    if isinstance(node, ast.ClassDef):
        return not _keeps_the_score(getattr(sys.modules.get(module), node.name, None))
    return not isinstance(node, ast.Import | ast.ImportFrom)


def _own_file(module: str) -> str | None:
    """Found without importing it, so that every process finds the same modules."""
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or top in _OURS:
        return None
    loaded = getattr(
        sys.modules.get(top), "__file__", None
    )  # an editable install's is off the path
    beside = [str(Path(loaded).parents[Path(loaded).stem == "__init__"])] if loaded else []
    files = files_of(module, [*beside, *(entry or os.curdir for entry in sys.path)])
    name = Path(files[-1]).parent.name if files and "__init__" in files[-1] else None
    exact = bool(files) and (name or Path(files[-1]).stem) == module.rpartition(".")[2]
    return files[-1] if exact and "-packages" not in files[-1] else None


def _imports(tree: ast.AST, module: str, file: str) -> list[str]:
    package = module.split(".")[: None if Path(file).stem == "__init__" else -1]
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            origin = ".".join([*base, *filter(None, [node.module])])
            names += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    return names


def _source(value: Any) -> tuple[str, str]:
    """Only of what the config names: other code beside it may hold keys, and runs are shared."""
    module = getattr(value, "__module__", "")
    name = f"{module}:{getattr(value, '__qualname__', '')}"
    if not is_own(module):
        return name, ""
    # A notebook has the source of its functions, but not that of its classes.
    for parts in ([value], filter(inspect.isfunction, vars(value).values())):
        with contextlib.suppress(OSError, TypeError):
            return name, "".join(map(inspect.getsource, parts))
    return name, ""


@functools.cache
def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return None


@functools.cache
def _own_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _digest(b"".join(file.read_bytes() for file in files))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
