"""A saved config, opened again: what may change in it, and what may not."""

from collections.abc import Iterator, Mapping
from typing import Any

from purerl.agents import Agent
from purerl.config import yaml_io
from purerl.config.layers import merge, nest
from purerl.config.schema import Config, build_agent
from purerl.envs.ids import atari_game
from purerl.errors import Unsaved
from purerl.settings import SettingError

# What a resume may change: nothing that gives the saved state its shape or its meaning.
_REVISABLE = (
    *("steps", "stop", "eval", "checkpoint", "log_every", "loggers", "render", "doctor"),
    *("device", "deterministic", "processes", "planned_steps"),
    *("agent.learning_rate", "agent.clip_range"),
)
_ANEW = "To start a new run from this one's parameters, train with init_from=DIR."


def reopen(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    """A run's saved config, with `overrides` such as the Python objects that it could not hold."""
    changes = nest(overrides)
    if isinstance(agent := changes.get("agent"), Agent):
        # What it was not given is as saved. So are fractions of the run, which became steps when
        # the run was made.
        layer = {k: v for k, v in agent._as_layer().items() if getattr(v, "unit", None) != "run"}
        if agent.param_groups and (groups := saved["agent"].get("param_groups")):
            layer["param_groups"] = {
                name: group.replace(learning_rate=groups[name]["learning_rate"])
                if name in groups and getattr(group.learning_rate, "unit", None) == "run"
                else group
                for name, group in agent.param_groups.items()
            }
        stored = {name: value for name, value in saved["agent"].items() if hasattr(agent, name)}
        data = {"algorithm": agent.config_name(), "agent": agent._decided() | stored | layer}
        changes |= data | {"agent": build_agent(type(agent), data)}
    return Config.from_config(merge(saved, changes)).absolute()


def with_env(config: Config, env: Any) -> Config:
    """`config` for another environment, without the settings that belonged to its own. An Atari
    game is still resized as the policy has learnt to see it.
    """
    plain: Any = {"env_options": {}, "simulator": "auto", "atari": "auto", "atari_rewards": None}
    keys: dict[str, Any] = plain | nest({"env": env})
    keys.setdefault("atari_resize", config.atari_resize if atari_game(keys["env"]) else None)
    keys["max_episode_steps"] = keys.get("max_episode_steps") or config.max_episode_steps
    return config.replace(**keys, eval=config.eval.replace(snapshot_every=None))


def refuse_changes(saved: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """Raise unless a run that was saved with one config can go on with another, as plain data."""
    for key, old, _ in _changes(saved, config):
        raise SettingError(key, f"was {old!r}, and cannot change within a run. {_ANEW}")


def edits(trained_with: Mapping[str, Any] | None, config: Config | Mapping[str, Any]) -> str:
    """Where `config`, read from a run folder, is not what the run was trained with."""
    plain = config.to_config() if isinstance(config, Config) else config
    stored = yaml_io.parse_value(yaml_io.dump(plain), "The config")
    return "; ".join(
        f"{key} was {old!r}, and is now {new!r}"
        for key, old, new in _changes(trained_with or {}, stored)
        if key != "max_episode_steps"  # `fit` may change it
    )


def _changes(
    saved: Mapping[str, Any], config: Mapping[str, Any], parents: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """Each key that differs and may not, with its old and its new value."""
    for name, old in saved.items():
        key, new = f"{parents}{name}", config.get(name)
        in_group = key.startswith("agent.param_groups.") and name == "learning_rate"
        if in_group or key in _REVISABLE or old == new or isinstance(Unsaved.read(old), Unsaved):
            continue
        grows = key != "env_options"  # a later release may have more settings than were saved
        if isinstance(old, Mapping) and isinstance(new, Mapping) and (grows or {*old} == {*new}):
            yield from _changes(old, new, f"{key}.")
        else:
            yield key, old, new


def follow(config: Config, before: Mapping[str, Any], after: Mapping[str, Any]) -> Config:
    """`config`, with the settings that differ between two saved forms of it."""
    changes = {key: value for key, value in after.items() if value != before.get(key)}
    if agent := changes.get("agent"):  # the rest of it may be Python objects
        changed = {key: value for key, value in agent.items() if value != before["agent"].get(key)}
        data = {**after, "agent": dict(config.agent.items()) | changed}
        changes["agent"] = build_agent(type(config.agent), data)
    return Config.from_config(dict(config.items()) | changes)
