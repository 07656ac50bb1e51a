"""Records the code and the library versions that a run was trained with."""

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
_NOT_USER_CODE = "purerl", "builtins", "gymnasium", "flax", "optax", "functools", "typing", "abc"


def make_record(config: Config) -> dict[str, Any]:
    """Return the provenance record of `config`: versions, and digests of the user's code.

    `docs/run-folder.md` describes the keys. The caller adds `simulator` and `steps`.
    """
    agent, env = list(_definitions(config.agent)), list(_env_definitions(config))
    packages = {name.partition(".")[0] for name, _ in (*agent, *env) if not is_own(name)}
    if isinstance(config.env, str) and "/" in config.env:  # a suite, such as brax/ant
        packages.add(config.env.partition("/")[0])
    packages = {*_LIBRARIES, *packages, *(_SIMULATORS.get(name, name) for name in packages)}
    versions = {name: found for name in sorted(packages - {"purerl"}) if (found := _version(name))}
    return {
        "purerl": f"{__version__}+{_purerl_digest()}",
        "libraries": {"python": platform.python_version(), **versions},
        "agent": _digests(agent),
        "env": _digests(env),
        "task": _digests(
            [each for each in env if not _leaves_score_unchanged(each[1])], task_only=True
        ),
        "same_score": [
            name for name, each in _named_wrappers(config) if _leaves_score_unchanged(each)
        ],
        "redefined": is_redefined(config),
        "source": {
            name: text for name, text in map(_name_and_source, (x for _, x in agent + env)) if text
        },
    }


def first_difference(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Describe the first change in agent or environment code, libraries or purerl, or None."""
    for section in ("agent", "env", "libraries"):
        old, new = earlier.get(section) or {}, now[section]
        for name in sorted({*old, *new}):
            if old.get(name) != new.get(name):
                return (
                    f"{name} {old.get(name)}" if section == "libraries" else f"other code in {name}"
                )
    return None if earlier.get("purerl") == now["purerl"] else f"purerl {earlier.get('purerl')}"


def refuse_other_task(folder: RunFolder, config: Config) -> None:
    """Raise if the run trained on a re-registered id that in this process is the standard task."""
    if any(each.get("redefined") for each in folder.read_provenance()) and not is_redefined(config):
        raise InputError(
            f"{folder.path} was trained on a {config.env} that its program had registered anew. "
            f"Register it again, or to score it on the usual task, give env={config.env}."
        )


def is_redefined(config: Config) -> bool:
    """Return whether this process has registered its own environment under the config's id."""
    return isinstance(config.env, str) and not in_jax(config.env) and redefined(config.env)


def _env_definitions(config: Config) -> Iterator[tuple[str, Any]]:
    """Yield the module name and the object of each definition of the environment or a wrapper."""
    env: Any = config.env
    names = [name for name in wrappers.names(config.wrappers) if isinstance(name, str)]
    if isinstance(env, str):
        spec = gymnasium.registry.get(env.rpartition(":")[2])
        env = spec and spec.entry_point
        names += [each for each in (config.env, env) if isinstance(each, str) and ":" in each]
    for module, _, attribute in (name.partition(":") for name in names):
        if module.partition(".")[0] not in _NOT_USER_CODE:
            yield module, getattr(sys.modules.get(module), attribute, None)
    yield from _definitions([env.originals if isinstance(env, Copies) else env, config.wrappers])


def _named_wrappers(config: Config) -> Iterator[tuple[str, Any]]:
    """Yield the name and the class of each wrapper that the config gives as `module:Class`."""
    for name in (each for each in wrappers.names(config.wrappers) if isinstance(each, str)):
        module, _, attribute = name.partition(":")
        yield name, getattr(sys.modules.get(module), attribute, None)


def _leaves_score_unchanged(kind: Any) -> bool:
    """Return whether `kind` is an agent, a network, or an observation or action wrapper class."""
    if not isinstance(kind, type):
        return False
    steps = gymnasium.ObservationWrapper.step, gymnasium.ActionWrapper.step
    networks = any(base.__module__.startswith("flax.") for base in kind.__mro__)
    return networks or issubclass(kind, Settings) or getattr(kind, "step", None) in steps


def _definitions(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the module name and the object of each class and function that `value` is made of.

    Those of Python, purerl and purerl's main dependencies are left out.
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
        yield from _definitions(each)
    kind = value if isinstance(value, type) else type(value)
    for each in [value] if inspect.isfunction(value) else kind.__mro__:
        if (module := each.__module__ or "builtins").partition(".")[0] not in _NOT_USER_CODE:
            yield module, each


def _digests(defined: list[tuple[str, Any]], task_only: bool = False) -> dict[str, str]:
    """Return a hash of each module in `defined`, and of the user's modules that these import.

    Comments do not count. A script counts only by its classes and functions, since the rest changes
    with each experiment. `task_only` leaves out imports, and classes that cannot affect a score.
    """
    found = dict(_name_and_source(each) for module, each in defined if module == "__main__")
    found = {name: _digest(text.encode()) for name, text in found.items()}
    queue = [module for module, _ in defined if module != "__main__"]
    named = set(queue)
    for module in queue:
        file = getattr(sys.modules.get(module), "__file__", None) if module in named else None
        file = file or _user_module_file(module)
        if module in found or not file or not file.endswith(".py"):
            continue
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            tree = ast.parse(Path(file).read_bytes())
            queue += _imports(tree, module, file) if _user_module_file(module) else ()
            if task_only:
                tree.body = [node for node in tree.body if _may_affect_score(node, module)]
            found[module] = _digest(ast.unparse(tree).encode())  # so comments do not count
    return dict(sorted(found.items()))


def _may_affect_score(node: ast.stmt, module: str) -> bool:
    if isinstance(node, ast.ClassDef):
        return not _leaves_score_unchanged(getattr(sys.modules.get(module), node.name, None))
    return not isinstance(node, ast.Import | ast.ImportFrom)


def _user_module_file(module: str) -> str | None:
    """Return the source file of one of the user's modules, or None for a library's module.

    The module is not imported, so that every process finds the same files.
    """
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or top in _NOT_USER_CODE:
        return None
    # An editable install is not on the path, so its own folder is searched too.
    loaded = getattr(sys.modules.get(top), "__file__", None)
    beside = [str(Path(loaded).parents[Path(loaded).stem == "__init__"])] if loaded else []
    files = files_of(module, [*beside, *(entry or os.curdir for entry in sys.path)])
    name = Path(files[-1]).parent.name if files and "__init__" in files[-1] else None
    exact = bool(files) and (name or Path(files[-1]).stem) == module.rpartition(".")[2]
    return files[-1] if exact and "-packages" not in files[-1] else None


def _imports(tree: ast.AST, module: str, file: str) -> list[str]:
    """Return the absolute names of the modules that the source `tree` may import."""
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


def _name_and_source(value: Any) -> tuple[str, str]:
    """Return the `module:name` of a class or function, and its source, or "" if not the user's.

    The rest of its module is not stored, because that may hold secrets and runs are shared.
    """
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
def _purerl_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _digest(b"".join(file.read_bytes() for file in files))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
