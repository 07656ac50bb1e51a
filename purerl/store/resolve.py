"""From what a user types to a full `Config`.

Later layers win: the classes' defaults, the algorithm's defaults for this kind of task, the preset
or file, and the overrides.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purerl.agents import Agent
from purerl.errors import InputError, suggest
from purerl.settings import SettingError, Settings, Unsaved
from purerl.store import presets, yaml_io
from purerl.store.config import Config, agent_class, algorithms

Source = str | Path | Mapping[str, Any]
_SECTIONS = ("agent", "eval", "stop", "env_options")
_ENV_KEYS = ("algorithm", "env", "env_options", "simulator", "atari")


def resolve(source: Source, overrides: Mapping[str, Any]) -> Config:
    """The config of a preset, YAML file, algorithm's name or mapping. Keys may be dotted."""
    layers = [_nest(_read(source)), _nest(overrides)]
    for data in (source, overrides):
        if isinstance(data, Mapping) and isinstance(data.get("agent"), Agent):
            layers.append({"algorithm": type(data["agent"]).__name__.lower()})
    given = merge(*layers)
    Config.refuse_unknown(given)
    refuse_unsaved(given)
    kind = agent_class(given.get("algorithm"))
    if "env" not in given:
        raise SettingError("env", "is missing. Name an environment, as in env=CartPole-v1.")

    with Config.from_config({k: given[k] for k in _ENV_KEYS if k in given}).make_env(
        num_envs=1
    ) as env:
        task = "pixels" if env.spec.is_image else "vector" if env.spec.discrete else "continuous"
    path = presets.task_defaults(given["algorithm"], task)
    # Only defaults with parts are needed here, so that one part can be overridden.
    fields = dataclasses.fields(kind)
    defaults = {"agent": {f.name: f.default for f in fields if isinstance(f.default, Settings)}}
    return Config.from_config(
        merge(defaults, yaml_io.read(path) if path else {}, *layers)
    ).absolute()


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
                    tag = {"type": type(earlier).__name__.lower()} if earlier.tagged else {}
                    earlier = tag | dict(earlier.items())
                if isinstance(earlier, Mapping):
                    value = merge(earlier, value, by_type=by_type)
            merged[key] = value
    return merged


def refuse_unsaved(data: Mapping[str, Any], parents: str = "") -> None:
    """A saved config only names its Python objects, which is enough to load but not to train."""
    for key, value in data.items():
        if isinstance(value, Mapping):
            if set(value) == {"python"}:
                raise SettingError(f"{parents}{key}", Unsaved(value["python"]).problem)
            refuse_unsaved(value, f"{parents}{key}.")


def _nest(data: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys as nested mappings."""
    layers = []
    for key, value in data.items():
        *parents, name = str(key).split(".")
        layer = {name: value}
        for parent in reversed(parents):
            layer = {parent: layer}
        layers.append(layer)
    return merge(*layers, by_type=False)


def _read(source: Source) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | Path):
        raise InputError(
            f"The config should be a name, a file or a mapping, not a {type(source).__name__}. "
            'An agent object goes in a keyword, as in train("dqn", env=..., agent=agent).'
        )
    if source in presets.presets():
        return yaml_io.read(presets.presets()[str(source)])
    if source in algorithms():
        return {"algorithm": source}
    path = Path(source).expanduser()
    if path.exists():
        return yaml_io.read(path)
    if path.suffix in (".yaml", ".yml"):
        raise InputError(f"There is no file {path}.")
    known = [*presets.presets(), *algorithms()]
    raise InputError(f"'{source}' is no preset, algorithm or file.{suggest(source, known)}")
