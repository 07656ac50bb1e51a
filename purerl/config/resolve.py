"""From what a user types to a full `Config`.

Later layers win: the classes' defaults, the algorithm's defaults for this kind of task, the preset
or file, and the overrides.
"""

import dataclasses
import inspect
import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from purerl.agents import Agent
from purerl.agents.action_values import ActionValueAgent
from purerl.agents.contract import warn_of_unused
from purerl.agents.registry import agent_class, algorithms
from purerl.config import presets, yaml_io
from purerl.config.layers import merge, nest, sets
from purerl.config.schema import Config, refuse_unsaved
from purerl.config.strangers import code_in, refuse_strangers_code
from purerl.errors import InputError, suggest
from purerl.settings import SettingError, Settings
from purerl.types import Spec
from purerl.unsaved import Unsaved

Source = str | Path | Mapping[str, Any] | Agent
ConfigOf = Callable[[Any], Mapping[str, Any]]
_ENV_KEYS = ("algorithm", "env", "env_options", "simulator", "atari", "wrappers")
# The settings that shape a network's parameters, what it sees, or what they mean.
_NETWORK_KEYS = (
    *("torso", "widths", "critic_widths", "activation", "layer_norm", "weight_init"),
    *("dueling", "initial_std", "normalize_obs"),
)
# By these a copy of a run's config is known, even one with its seed or its task taken out.
_IN_EVERY_RUN = (
    *("steps", "num_envs", "loop", "lag", "log_every", "render", "eval", "stop", "checkpoint"),
    *("gamma", "learning_rate", "optimizer", "max_grad_norm", "torso", "activation", "network"),
)


def resolve(
    source: Source, overrides: Mapping[str, Any], config_of: ConfigOf | None = None
) -> Config:
    """The config of a preset, YAML file, algorithm's name, mapping or agent. Keys may be dotted.

    `config_of` reads that of the run which `init_from` names. Its network is then the default.
    """
    data = read(source)
    own, layer = nest(data), nest(overrides)
    own.pop("search", None)  # the ranges of `purerl tune`
    agents = [each["agent"] for each in (data, overrides) if isinstance(each.get("agent"), Agent)]
    try:
        layers = [own, layer, *({"algorithm": a.config_name()} for a in agents)]
        repeats = _is_whole(own) and "algorithm" not in layer
        config, spec = _resolve(layers, not repeats, config_of)
    except SettingError as error:
        is_file = isinstance(source, str | Path) and Path(source).expanduser().is_file()
        if is_file and not sets(layer, error.key):
            raise InputError(f"{source}: {error}") from error
        raise
    is_preset = isinstance(source, str) and source in presets.list_presets()
    given = layer if is_preset else merge(own, layer)
    warn_of_unused(config.agent, spec, None if agents else given.get("agent", ()))
    if (least := config.agent.rollout_length * config.num_envs) > max(10 * config.steps, 100_000):
        warnings.warn(
            f"One round takes {least:,} steps, so the run cannot stop at steps={config.steps:,}.",
            stacklevel=2,
        )
    return config


def _resolve(
    layers: list[dict[str, Any]], for_task: bool, config_of: ConfigOf | None
) -> tuple[Config, Spec]:
    given = merge(*layers)
    Config.refuse_unknown(given)
    refuse_unsaved(given)
    kind = agent_class(given.get("algorithm"))
    if "env" not in given:
        raise SettingError("env", "is missing. Name an environment, as in env=CartPole-v1.")

    bare = Config.from_config({key: given[key] for key in _ENV_KEYS if key in given})
    with bare.make_env(num_envs=1) as env:
        spec = env.spec
    task = "pixels" if spec.has_images else "vector" if spec.discrete else "continuous"
    # Only defaults with parts are needed here, so that one part can be overridden.
    fields = dataclasses.fields(kind)
    defaults = {"agent": {f.name: f.default for f in fields if isinstance(f.default, Settings)}}
    if for_task:
        defaults = merge(defaults, _task_defaults(kind, task, given, config_of))
    return Config.from_config(merge(defaults, *layers)).absolute(), spec


def _task_defaults(
    kind: type[Agent], task: str, given: Mapping[str, Any], config_of: ConfigOf | None
) -> dict[str, Any]:
    """Those of the nearest of purerl's own classes, less the fields that were declared since."""
    declared: set[str] = set()
    for base in (base for base in kind.__mro__ if issubclass(base, Agent)):
        ours = base.__module__.startswith("purerl.")
        if ours and (path := presets.task_defaults(base.config_name(), task)):
            data = yaml_io.read(path)
            agent = data["agent"] | _inherited(base, given, config_of)
            left_out = declared | _replaced(base, given)
            return data | {"agent": {k: v for k, v in agent.items() if k not in left_out}}
        declared |= inspect.get_annotations(base).keys()
    return {}


def _inherited(
    kind: type[Agent], given: Mapping[str, Any], config_of: ConfigOf | None
) -> dict[str, Any]:
    """The network's settings in the run that `init_from` names, if there is one."""
    if not (config_of and isinstance(path := given.get("init_from"), str | os.PathLike)):
        return {}
    earlier = config_of(path).get("agent") or {}
    # A run from before a setting existed had the class's default.
    defaults = {f.name: f.default for f in dataclasses.fields(kind) if f.name in _NETWORK_KEYS}
    found = {key: earlier.get(key, default) for key, default in defaults.items()}
    return {k: v for k, v in found.items() if not isinstance(Unsaved.read(v), Unsaved)}


def _replaced(kind: type[Agent], given: Mapping[str, Any]) -> set[str]:
    """The settings of which a user's own module takes the place."""
    agent = given["agent"] if isinstance(given.get("agent"), Mapping) else {}
    in_torso = {"normalize_obs"} if issubclass(kind, ActionValueAgent) else set()
    if agent.get("network") is not None:
        return (set(_NETWORK_KEYS) - {"normalize_obs"}) | in_torso
    return set() if isinstance(agent.get("torso", ""), str) else in_torso


def _is_whole(data: Mapping[str, Any]) -> bool:
    """A run's config has every setting of its release. Later ones keep the classes' defaults."""
    return isinstance(data.get("agent"), Mapping) and all(
        key in data or key in data["agent"] for key in _IN_EVERY_RUN
    )


def read(source: Source) -> Mapping[str, Any]:
    """The keys that a source itself sets."""
    if isinstance(source, Agent):
        return {"agent": source}
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | Path):
        raise InputError(
            f"The config should be a name, a file, a mapping or an agent object, not {source!r}."
        )
    if source in presets.list_presets():
        return yaml_io.read(presets.list_presets()[str(source)])
    if source in algorithms():
        return {"algorithm": source}
    path = Path(source).expanduser()
    if path.exists():
        data = yaml_io.read(path)
        if path.with_name("run.json").exists():  # a run folder's
            refuse_strangers_code(path.parent, *code_in(data))
        return data
    if re.fullmatch(r"[\w.]{2,}:\w+", str(source)):
        return {"algorithm": source}
    if path.suffix in (".yaml", ".yml"):
        raise InputError(f"There is no file {path}.")
    known = [*presets.list_presets(), *algorithms()]
    raise InputError(f"'{source}' is no preset, algorithm or file.{suggest(source, known)}")
