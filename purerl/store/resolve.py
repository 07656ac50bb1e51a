"""From what a user types to a full `Config`.

Later layers win: the classes' defaults, the algorithm's defaults for this kind of task, the preset
or file, and the overrides.
"""

import dataclasses
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purerl.agents import Agent
from purerl.envs import Env
from purerl.errors import InputError, suggest
from purerl.settings import SettingError, Settings, Unsaved
from purerl.store import presets, yaml_io
from purerl.store.config import Config, agent_class, algorithms, refuse_unsaved

Source = str | Path | Mapping[str, Any] | Agent
_SECTIONS = ("agent", "eval", "stop", "checkpoint", "env_options")
_ENV_KEYS = ("algorithm", "env", "env_options", "simulator", "atari")
# What a resume may change: nothing that gives the saved state its shape or its meaning.
_REVISABLE = (
    *("steps", "stop", "eval", "checkpoint", "log_every", "loggers", "render", "doctor"),
    *("device", "processes", "agent.learning_rate"),
)


def resolve(source: Source, overrides: Mapping[str, Any]) -> Config:
    """The config of a preset, YAML file, algorithm's name, mapping or agent. Keys may be dotted."""
    data = read(source)
    own, layer = nest(data), nest(overrides)
    own.pop("search", None)  # the ranges of `purerl tune`
    agents = [each["agent"] for each in (data, overrides) if isinstance(each.get("agent"), Agent)]
    try:
        return _resolve([own, layer, *({"algorithm": agent.config_name()} for agent in agents)])
    except SettingError as error:
        is_file = isinstance(source, str | Path) and Path(source).expanduser().is_file()
        if is_file and not _sets(layer, error.key):
            raise InputError(f"{source}: {error}") from error
        raise


def _sets(data: Any, key: str) -> bool:
    for name in key.split("."):
        if not isinstance(data, Mapping):
            break
        if name not in data:
            return False
        data = data[name]
    return True


def _resolve(layers: list[dict[str, Any]]) -> Config:
    given = merge(*layers)
    Config.refuse_unknown(given)
    refuse_unsaved(given)
    kind = agent_class(given.get("algorithm"))
    if "env" not in given:
        raise SettingError("env", "is missing. Name an environment, as in env=CartPole-v1.")

    with Config.from_config({k: given[k] for k in _ENV_KEYS if k in given}).make_env(
        num_envs=1
    ) as env:
        task = "pixels" if env.spec.has_images else "vector" if env.spec.discrete else "continuous"
    # Only defaults with parts are needed here, so that one part can be overridden.
    fields = dataclasses.fields(kind)
    defaults = {"agent": {f.name: f.default for f in fields if isinstance(f.default, Settings)}}
    return Config.from_config(merge(defaults, _task_defaults(kind, task), *layers)).absolute()


def _task_defaults(kind: type[Agent], task: str) -> dict[str, Any]:
    """Those of the class or of its nearest parent, less the fields that were declared since."""
    declared: set[str] = set()
    for base in (base for base in kind.__mro__ if issubclass(base, Agent)):
        if path := presets.task_defaults(base.config_name(), task):
            data = yaml_io.read(path)
            return data | {"agent": {k: v for k, v in data["agent"].items() if k not in declared}}
        declared |= inspect.get_annotations(base).keys()
    return {}


def reopen(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    """A run's saved config, with `overrides` such as the Python objects that it could not hold."""
    changes = nest(overrides)
    if isinstance(agent := changes.get("agent"), Agent):
        # Fractions of the run became steps when it was created, and `steps` may have moved since.
        relative = [name for name, schedule in agent.schedules().items() if schedule.unit == "run"]
        fixed = {name: value for name, value in saved["agent"].items() if name in relative}
        changes |= {"agent": agent.replace(**fixed), "algorithm": agent.config_name()}
    return Config.from_config(merge(saved, changes)).absolute()


def with_env(config: Config, env: Any) -> Config:
    """`config` for another environment, without the settings that belonged to its own."""
    plain = {"env_options": {}, "simulator": "auto", "atari": "auto"}
    keys = plain | nest({"env": env})
    keys["max_episode_steps"] = keys.get("max_episode_steps") or config.max_episode_steps
    return config.replace(**keys, eval=config.eval.replace(snapshot_every=None))


def refuse_changes(saved: Mapping[str, Any], config: Mapping[str, Any], parents: str = "") -> None:
    """Raise unless a run that was saved with one config can go on with another, as plain data."""
    for name, old in saved.items():
        key, new = f"{parents}{name}", config.get(name)
        if key in _REVISABLE or old == new or isinstance(Unsaved.read(old), Unsaved):
            continue
        grows = key != "env_options"  # a later release may have more settings than were saved
        if not (
            isinstance(old, Mapping)
            and isinstance(new, Mapping)
            and (grows or set(old) == set(new))
        ):
            raise SettingError(
                key,
                f"was {old!r}, and cannot change within a run. To start a new run from this one's "
                "parameters, train with init_from=DIR.",
            )
        refuse_changes(old, new, f"{key}.")


def follow(config: Config, before: Mapping[str, Any], after: Mapping[str, Any]) -> Config:
    """`config`, with the settings that differ between two saved forms of it."""
    changes = {key: value for key, value in after.items() if value != before.get(key)}
    if agent := changes.get("agent"):  # the rest of it may be Python objects
        changed = {key: value for key, value in agent.items() if value != before["agent"].get(key)}
        changes["agent"] = dict(config.agent.items()) | changed
    return Config.from_config(dict(config.items()) | changes)


def names(overrides: Mapping[str, Any], section: str) -> set[str]:
    """The keys of a section that `overrides` sets."""
    return set(nest(overrides).get(section) or ())


def merge(*layers: Mapping[str, Any], by_type: bool = True) -> dict[str, Any]:
    """Nested mappings merged key by key.

    With `by_type`, a schedule or optimiser that names its `type` replaces the earlier one whole.
    """
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            earlier = merged.get(key)
            if value is None and key in _SECTIONS:  # a heading with nothing under it
                value = {}
            if isinstance(value, Mapping) and not (
                by_type and "type" in value and key not in _SECTIONS
            ):
                if isinstance(earlier, str):
                    earlier = {"type": earlier}
                if isinstance(earlier, Settings):
                    tag = {"type": earlier.config_name()} if earlier.tagged else {}
                    earlier = tag | dict(earlier.items())
                if isinstance(earlier, Mapping):
                    value = merge(earlier, value, by_type=by_type)
            merged[key] = value
    return merged


def nest(data: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys as nested mappings, and a batch of environments as the keys that make it."""
    layers = []
    if isinstance(env := data.get("env"), Env):
        if env.recipe is None:
            raise SettingError("env", "should come from purerl.envs.make, which can make more.")
        keys = {"env_options" if key == "options" else key: v for key, v in env.recipe.items()}
        data = keys | {key: value for key, value in data.items() if key != "env"}
    for key, value in data.items():
        *parents, name = str(key).split(".")
        if len(parents) >= yaml_io.MOST_DEPTH:
            raise SettingError(f"{parents[0]}.…", f"is nested more than {yaml_io.MOST_DEPTH} deep.")
        layer = {name: value}
        for parent in reversed(parents):
            layer = {parent: layer}
        layers.append(layer)
    return merge(*layers, by_type=False)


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
    if source in presets.presets():
        return yaml_io.read(presets.presets()[str(source)])
    if source in algorithms():
        return {"algorithm": source}
    path = Path(source).expanduser()
    if path.exists():
        return yaml_io.read(path)
    if re.fullmatch(r"[\w.]{2,}:\w+", str(source)):
        return {"algorithm": source}
    if path.suffix in (".yaml", ".yml"):
        raise InputError(f"There is no file {path}.")
    known = [*presets.presets(), *algorithms()]
    raise InputError(f"'{source}' is no preset, algorithm or file.{suggest(source, known)}")
