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
from purerl.agents.contract import warn_of_unused
from purerl.agents.registry import agent_class, algorithms
from purerl.config import presets, yaml_io
from purerl.config.layers import merge, nest, sets
from purerl.config.schema import Config, refuse_unsaved
from purerl.config.strangers import code_in, refuse_strangers_code
from purerl.errors import InputError, suggest
from purerl.settings import SettingError, Settings
from purerl.types import Spec

Source = str | Path | Mapping[str, Any] | Agent
ConfigOf = Callable[[Any], Mapping[str, Any]]
_ENV_KEYS = ("algorithm", "env", "env_options", "simulator", "atari", "wrappers")
# The defaults that shape a network's parameters, or what it sees.
_NETWORK_KEYS = (
    *("torso", "widths", "critic_widths", "activation", "layer_norm", "weight_init"),
    *("dueling", "normalize_obs"),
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
    if for_task and (tuned := _task_defaults(kind, task)):
        defaults = merge(
            defaults, tuned | {"agent": _for_network(tuned["agent"], given, config_of)}
        )
    return Config.from_config(merge(defaults, *layers)).absolute(), spec


def _for_network(
    defaults: dict[str, Any], given: Mapping[str, Any], config_of: ConfigOf | None
) -> dict[str, Any]:
    """An agent's `defaults`, less those that would not fit a network which exists already."""
    rest = {key: value for key, value in defaults.items() if key not in _NETWORK_KEYS}
    if isinstance(agent := given.get("agent"), Mapping) and agent.get("network") is not None:
        return {key: value for key, value in defaults.items() if key in (*rest, "normalize_obs")}
    if not (config_of and isinstance(path := given.get("init_from"), str | os.PathLike)):
        return defaults
    earlier = config_of(path).get("agent") or {}
    return rest | {key: earlier[key] for key in (defaults.keys() - rest.keys()) & earlier.keys()}


def _task_defaults(kind: type[Agent], task: str) -> dict[str, Any]:
    """Those of the class or of its nearest parent, less the fields that were declared since."""
    declared: set[str] = set()
    for base in (base for base in kind.__mro__ if issubclass(base, Agent)):
        if path := presets.task_defaults(base.config_name(), task):
            data = yaml_io.read(path)
            return data | {"agent": {k: v for k, v in data["agent"].items() if k not in declared}}
        declared |= inspect.get_annotations(base).keys()
    return {}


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
