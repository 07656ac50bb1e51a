"""Decide which simulator an environment id refers to: envpool, Gymnasium or an Atari game."""

import functools
import inspect
import re
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from purerl.envs.atari.games import Game, find_game
from purerl.envs.gymnasium.worker import silenced
from purerl.errors import InputError, import_extra, suggest
from purerl.system.user_modules import import_own

# Ids that Gymnasium has retired, and envpool still knows.
_RETIRED = {
    "LunarLander-v2": "LunarLander-v3",
    "LunarLanderContinuous-v2": "LunarLanderContinuous-v3",
}
# Packages that register with Gymnasium the very tasks that envpool has ported.
_PORTED = (
    *("minigrid", "highway_env", "gymnasium_robotics", "metaworld", "myosuite", "shimmy"),
    *("mujoco_playground", "jumanji", "vizdoom", "procgen", "pgx", "gfootball"),
)


@functools.cache
def envpool_tasks() -> dict[str, str]:
    """Return each envpool task's family by its id. If envpool is missing, warn and return none."""
    try:
        from purerl.envs.envpool.env import families
    except (ImportError, OSError) as error:
        warnings.warn(
            f"envpool cannot be imported ({error}), so Gymnasium and ale-py take its place. "
            "They are slower.",
            stacklevel=1,
        )
        return {}
    return families()


def best_on_envpool(name: str, options: Collection[str] = ()) -> bool:
    """Return whether `simulator="auto"` should run this id on envpool.

    It should not for a user's own id, for Gymnasium's toy-text tasks (some of envpool's ignore a
    time limit), or with `options` that only Gymnasium's simulator has. An id that envpool lacks
    gives False.
    """
    family = None if ":" in name or redefined(name) else envpool_tasks().get(name)
    if family is None or not (spec := gymnasium.registry.get(_RETIRED.get(name, name))):
        return family is not None
    if family == "toy_text":
        return False
    from purerl.envs.envpool import env as pool

    return not options or set(options) <= pool.option_names(name) or not _takes(spec, options)


def on_gymnasium(name: str, options: Collection[str]) -> bool:
    """Return whether Gymnasium can make this id here, with these constructor arguments."""
    spec = gymnasium.registry.get(_RETIRED.get(name, name))
    return spec is not None and _takes(spec, options)


def redefined(name: str) -> bool:
    """Return whether this program has registered its own version of an id that envpool has.

    That means another entry point, or for a stock class other arguments, wrappers or time limit.
    """
    if name not in gymnasium.registry or name not in envpool_tasks():
        return False
    spec = gymnasium.registry[name]
    if not _home(spec).startswith("gymnasium.") or envpool_tasks()[name] == "toy_text":
        return _registered_by_user(name)
    from purerl.envs.envpool import env as pool

    box2d = envpool_tasks()[name] == "box2d"  # others have a class for each variant
    stock = {key: True for key in ("hardcore", "continuous") if box2d and key in name.lower()}
    other_limit = spec.max_episode_steps not in (None, pool.time_limit(name))
    return other_limit or spec.kwargs != stock or bool(spec.additional_wrappers)


def refuse_missing_simulator(name: str, options: Collection[str]) -> None:
    """Raise an `InputError` if envpool lacks an option and Gymnasium's simulator cannot load."""
    from purerl.envs.envpool import env as pool

    spec = gymnasium.registry.get(_RETIRED.get(name, name))
    lacking = options and spec and set(options) - pool.option_names(name)
    if lacking and spec and isinstance(spec.entry_point, str):
        try:
            load_env_creator(spec.entry_point)
        except (ImportError, gymnasium.error.Error) as error:
            key = min(lacking)
            raise InputError(
                f"On envpool, {name} has no option '{key}'.{suggest(key, pool.option_names(name))} "
                f"Gymnasium's simulator may have it, but cannot be imported: {error}"
            ) from error


def _takes(spec: EnvSpec, options: Collection[str]) -> bool:
    """Return whether Gymnasium's simulator is installed and accepts all these arguments."""
    try:
        maker: Any = spec.entry_point
        maker = load_env_creator(maker) if isinstance(maker, str) else maker
        if getattr(maker, "__module__", "") == "gymnasium.envs":  # it only says that it has moved
            return False
        return set(options) <= inspect.signature(maker).parameters.keys()
    except (ImportError, gymnasium.error.Error):
        return False


def atari_game(env: Any) -> Game | None:
    """Return the Atari game that `env` names, or None for a user's own id or anything else."""
    return find_game(env) if isinstance(env, str) and not _registered_by_user(env) else None


def _registered_by_user(name: str) -> bool:
    """Return whether the id's Gymnasium entry is the user's or a third party's, not a stock one."""
    home = _home(gymnasium.registry[name]) if name in gymnasium.registry else "gymnasium"
    package = re.split("[.:]", home)[0]
    return package not in ("gymnasium", "ale_py") and not (
        package in _PORTED and name in envpool_tasks()
    )


def _home(spec: EnvSpec) -> str:
    maker = spec.entry_point
    return maker if isinstance(maker, str) else getattr(maker, "__module__", "")


def gymnasium_spec(name: str, others: Iterable[str] = ()) -> EnvSpec:
    """Return Gymnasium's `EnvSpec` for an id or `module:Id`, or raise an `InputError`.

    `others` lists more ids to suggest for a misspelt one. It imports the module, or PyBullet's
    tasks, if needed, and maps a retired id to its successor.
    """
    module, _, bare = name.partition(":") if ":" in name else ("", "", name)
    if module:
        import_own(module, name)
    if "BulletEnv-" in bare:
        _register_bullet(bare)
    bare = _RETIRED.get(bare, bare)
    if bare not in gymnasium.registry:
        if module:
            own = [f"{module}:{each}" for each in gymnasium.registry if _registered_by_user(each)]
            hint = suggest(name, own) if own else " It has to call gymnasium.register."
            raise InputError(f"The module '{module}' registers no environment '{bare}'.{hint}")
        known = [*others, *gymnasium.registry, *envpool_tasks()]
        raise InputError(f"Unknown environment '{name}'.{suggest(bare, known)}")
    return gymnasium.registry[bare]


def _register_bullet(name: str) -> None:
    with silenced():
        for module in ("pybullet", "pybullet_envs_gymnasium"):
            import_extra(module, "bullet", name)
