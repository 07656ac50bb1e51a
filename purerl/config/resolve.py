"""From what a user types to a full `Config`.

Later layers win: the classes' defaults, the algorithm's defaults for this kind of task, the preset
or file, and the overrides. An agent object is a layer of the settings that it was given.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from purerl.agents import Agent
from purerl.agents.base import agent_class, algorithms
from purerl.agents.contract import refuse_unused
from purerl.agents.defaults import Unset
from purerl.agents.uniform import Uniform
from purerl.config import presets, yaml_io
from purerl.config.layers import merge, nest, sets
from purerl.config.lengths import lengthened
from purerl.config.schema import Config, build_agent, refuse_unsaved
from purerl.config.strangers import code_in, refuse_strangers_code
from purerl.envs.ids import atari_game
from purerl.errors import InputError, Unsaved, suggest
from purerl.loops.checks import rollout_setting
from purerl.schedules import Schedule
from purerl.settings import SettingError, Settings

Source = str | Path | Mapping[str, Any] | Agent
ConfigOf = Callable[[Any], Mapping[str, Any]]
_ENV_KEYS = ("algorithm", "env", "env_options", "simulator", "atari", "wrappers", "uint8")
# The settings that change what a network's outputs mean, though not its parameters' shapes.
_MEANING_KEYS = "activation", "initial_std", "min_return", "max_return"
_NETWORK_KEYS = (
    *("torso", "widths", "critic_widths", "layer_norm", "weight_init", "dueling", "noisy", "atoms"),
    *("shared_torso", "std", "cell", "memory_size", "num_critics", "quantiles", "normalize_obs"),
    *("normalize_rewards", *_MEANING_KEYS),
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
    agents = [each["agent"] for each in (data, overrides) if isinstance(each.get("agent"), Agent)]
    own, layer = nest(_without_object(data)), nest(_without_object(overrides))
    own.pop("search", None)  # the ranges of `purerl tune`
    is_preset = isinstance(source, str) and source in presets.list_presets()
    repeats = _is_whole(own) and "algorithm" not in layer and not agents
    try:
        if (
            agents
            and "algorithm" in own
            and not isinstance(agents[-1], agent_class(own["algorithm"]))
        ):
            own.pop("agent", None)  # another algorithm's settings
        layers = (own, layer) if is_preset or repeats else ({}, merge(own, layer))
        layers[1].update({"algorithm": agents[-1].config_name()} if agents else {})
        config = _resolve(*layers, agents[-1] if agents else None, not repeats, config_of)
    except SettingError as error:
        is_file = isinstance(source, str | Path) and Path(source).expanduser().is_file()
        if is_file and not sets(layer, error.key):
            raise InputError(f"{source}: {error}") from error
        raise
    if "steps" in layer and "steps" in own:
        planned = config.planned_steps or Config.convert("steps", own["steps"])
        longer = lengthened(
            config.replace(planned_steps=planned), config.steps, given=_agent_of(layer)
        )
        config = longer.replace(planned_steps=None)
    config = config.absolute()
    if (least := config.agent.rollout_length * config.num_envs) > max(10 * config.steps, 100_000):
        advice = f"Lower num_envs or agent.{rollout_setting(config.agent)}."
        raise SettingError("steps", f"is {config.steps:,}, but one round takes {least:,}. {advice}")
    return config


def _without_object(data: Mapping[str, Any]) -> Mapping[str, Any]:
    agent = data.get("agent")
    return {**data, "agent": agent._as_layer()} if isinstance(agent, Agent) else data


def _resolve(
    preset: dict[str, Any],
    chosen: dict[str, Any],
    given_agent: Agent | None,
    for_task: bool,
    config_of: ConfigOf | None,
) -> Config:
    """Lay the user's `chosen` keys over the `preset` and the task's defaults.

    A setting that has no effect is refused only if it is among the `chosen`.
    """
    given = merge(preset, chosen)
    Config.refuse_unknown(given)
    refuse_unsaved(given)
    kind = type(given_agent) if given_agent else agent_class(given.get("algorithm"))
    if "env" not in given:
        raise SettingError("env", "is missing. Name an environment, as in env=CartPole-v1.")
    path, earlier = given.get("init_from"), dict[str, Any]()
    if for_task and config_of and isinstance(path, str | os.PathLike):
        earlier = dict(config_of(path))
    preset = preset | _inherited_reading(earlier, given["env"])

    keys = {key: value for key, value in merge(preset, chosen).items() if key in _ENV_KEYS}
    with Config.from_config(keys | {"agent": Uniform()}).make_env(num_envs=1) as env:
        spec = env.spec
    # Only defaults with parts are needed here, so that one part can be overridden.
    fields = dataclasses.fields(kind)
    data = {"agent": {f.name: f.default for f in fields if isinstance(f.default, Settings)}}
    if for_task:
        steps = Config.convert("steps", given["steps"]) if "steps" in given else None
        data = merge(data, kind._task_config(spec, _agent_of(given), steps))
    data = merge(data, preset)
    if earlier:
        data = merge(data, {"agent": _inherited(kind, earlier, data, chosen)})
    data = merge(data, chosen)

    names = frozenset(_agent_of(chosen))
    if given_agent and not given_agent._pending:  # its layer has all its settings
        names = given_agent._given_names
    agent = build_agent(kind, data)._copy(Unset(), names, {})._adapted_to(spec)
    refuse_unused(agent, spec)
    return Config.from_config(data | {"agent": agent})


def _agent_of(data: Mapping[str, Any]) -> Mapping[str, Any]:
    return data["agent"] if isinstance(data.get("agent"), Mapping) else {}


def _inherited_reading(earlier: Mapping[str, Any], env: Any) -> dict[str, Any]:
    """How the run that `init_from` names saw its observations."""
    keys = ["uint8", "atari_resize"] if atari_game(env) else ["uint8"]
    return {key: earlier[key] for key in keys if earlier.get(key)}


def _inherited(
    kind: type[Agent],
    earlier: Mapping[str, Any],
    data: Mapping[str, Any],
    chosen: Mapping[str, Any],
) -> dict[str, Any]:
    """The settings with which the policy of the run that `init_from` names acts on as it did.

    They are those of its network, no random warm-up, and the least exploration in `data`.
    """
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    # A run from before a setting existed had the class's default.
    found = {k: _agent_of(earlier).get(k, defaults[k]) for k in _NETWORK_KEYS if k in defaults}
    found = {k: v for k, v in found.items() if not isinstance(Unsaved.read(v), Unsaved)}
    for key in set(_MEANING_KEYS) & found.keys() & _agent_of(chosen).keys():
        in_use = key != "initial_std" or found.get("std") == "state"
        if in_use and kind.convert(key, chosen["agent"][key]) != found[key]:
            problem = f"was {found[key]!r} in the run of init_from, and another changes its policy."
            raise SettingError(f"agent.{key}", problem)
    if "random_warmup" in defaults:
        found["random_warmup"] = False
    if "epsilon" in defaults and "epsilon" not in _agent_of(chosen):
        epsilon = kind.convert("epsilon", data["agent"].get("epsilon", defaults["epsilon"]))
        if isinstance(epsilon, Schedule) and epsilon.extremes():
            found["epsilon"] = min(epsilon.extremes())
    return found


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
