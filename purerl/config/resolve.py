"""Builds a full `Config` from what a user gives, or from a stored run and its overrides.

Later layers win: the classes' defaults, the algorithm's defaults for this kind of task, the preset
or file, and the overrides. An agent object is a layer of the settings that it was given.
"""

import dataclasses
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from purerl.agents import Agent
from purerl.agents.base import agent_class, algorithms
from purerl.agents.contract import refuse_unused
from purerl.agents.defaults import STEP_SIZES, Unset
from purerl.agents.exploration import Uniform
from purerl.config import yaml_io
from purerl.config.inheritance import inherited_agent_settings, inherited_preprocessing
from purerl.config.schema import Config, build_agent, refuse_unsaved
from purerl.config.trust import code_names, refuse_untrusted_code
from purerl.envs import Env
from purerl.envs.ids import atari_game
from purerl.errors import InputError, Unsaved, suggest
from purerl.loops.checks import rollout_setting
from purerl.schedules import Schedule
from purerl.settings import SettingError, Settings

Source = str | Path | Mapping[str, Any] | Agent
ConfigOf = Callable[[Any], Mapping[str, Any]]
AUTO = "auto"  # in place of an algorithm or a discount: to be chosen by measuring the task
_ENV_KEYS = (
    *("algorithm", "env", "env_options", "simulator", "atari", "wrappers", "uint8"),
    *("data", "data_options", "max_set_size", "critic_only", "env_parameters", "curriculum"),
)
# These identify a copy of a run's config, even one whose seed or environment was removed.
_KEYS_OF_A_RUN_CONFIG = (
    *("steps", "num_envs", "loop", "lag", "log_every", "render", "eval", "stop", "checkpoint"),
    *("gamma", "learning_rate", "optimizer", "max_grad_norm", "torso", "activation", "network"),
)
_SECTIONS: tuple[str, ...] = ("agent", "eval", "stop", "checkpoint", "env_options", "data_options")
_SECTIONS += ("env_parameters", "curriculum")
_MIN_STRETCH = 1.5  # so that a rate which falls to 0 resumes at at least a third of its start
_NEGLIGIBLE = 1e-3  # of a learning rate's largest value
# None of these affects the shape or the meaning of the saved state.
_CHANGEABLE_ON_RESUME = (
    *("steps", "stop", "eval", "checkpoint", "log_every", "loggers", "render", "doctor"),
    *("device", "deterministic", "processes", "planned_steps"),
    *("agent.learning_rate", "agent.clip_range"),
)
_NEW_RUN_ADVICE = "To start a new run from this one's parameters, train with init_from=DIR."


def resolve(
    source: Source,
    overrides: Mapping[str, Any],
    config_of: ConfigOf | None = None,
    as_preset: bool = False,
) -> Config:
    """Return the full config for a preset, YAML file, algorithm name, mapping or agent.

    The keys of `overrides` may be dotted. `config_of` reads the config of the run that `init_from`
    names, whose network settings then become the defaults. Raising the source's `steps` stretches
    its schedules. It raises if one round is far longer than the run. With `as_preset`, the source's
    keys are not the user's, so they yield to `init_from` and may go unused.
    """
    data = read_source(source)
    agents = [each["agent"] for each in (data, overrides) if isinstance(each.get("agent"), Agent)]
    own, layer = nest(agent_as_mapping(data)), nest(agent_as_mapping(overrides))
    own.pop("search", None)  # the ranges of `purerl tune`
    _refuse_unmeasured(merge(own, layer))
    own, layer = ({k: v for k, v in each.items() if k != "minutes"} for each in (own, layer))
    is_preset = as_preset or (isinstance(source, str) and source in yaml_io.list_presets())
    repeats_a_run = _is_run_config(own) and "algorithm" not in layer and not agents
    try:
        if (
            agents
            and "algorithm" in own
            and not isinstance(agents[-1], agent_class(own["algorithm"]))
        ):
            own.pop("agent", None)  # another algorithm's settings
        layers = (own, layer) if is_preset or repeats_a_run else ({}, merge(own, layer))
        layers[1].update({"algorithm": agents[-1].config_name()} if agents else {})
        config = _resolve(*layers, agents[-1] if agents else None, not repeats_a_run, config_of)
    except SettingError as error:
        is_file = isinstance(source, str | Path) and Path(source).expanduser().is_file()
        if is_file and not sets_key(layer, error.key):
            raise InputError(f"{source}: {error}") from error
        raise
    if "steps" in layer and "steps" in own:
        planned = config.planned_steps or Config.convert("steps", own["steps"])
        longer = with_total_steps(
            config.replace(planned_steps=planned), config.steps, given=_agent_section(layer)
        )
        config = longer.replace(planned_steps=None)
    config = config.absolute()
    if (least := config.agent.rollout_length * config.num_envs) > max(10 * config.steps, 100_000):
        advice = f"Lower num_envs or agent.{rollout_setting(config.agent)}."
        raise SettingError("steps", f"is {config.steps:,}, but one round takes {least:,}. {advice}")
    return config


def _refuse_unmeasured(given: Mapping[str, Any]) -> None:
    """Raise for what only a single run's measurements turn into settings."""
    asked = {
        "minutes": given.get("minutes") is not None,
        "algorithm": given.get("algorithm") == AUTO,
        "agent.gamma": _agent_section(given).get("gamma") == AUTO,
    }
    for key in (key for key in asked if asked[key]):
        problem = "would be measured anew for each run. Train one, and go on from its config.yaml."
        raise SettingError(key, problem)


def environment_config(given: Mapping[str, Any]) -> Config:
    """Return a config that has all of the nested keys but the agent's, to make the environments."""
    keys = {k: value for k, value in given.items() if k not in ("agent", "minutes", "search")}
    Config.refuse_unknown(keys)
    _refuse_without_env(keys)
    return Config.from_config({"num_envs": 16, **keys, "algorithm": "uniform", "agent": Uniform()})


def _refuse_without_env(given: Mapping[str, Any]) -> None:
    if given.get("env") is None and given.get("data") is None:
        raise SettingError("env", "is missing. Name an environment, as in env=CartPole-v1.")


def agent_as_mapping(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `data` with an agent object replaced by the settings that the object was given."""
    agent = data.get("agent")
    return {**data, "agent": agent._as_layer()} if isinstance(agent, Agent) else data


def _resolve(
    preset: dict[str, Any],
    chosen: dict[str, Any],
    given_agent: Agent | None,
    for_task: bool,
    config_of: ConfigOf | None,
) -> Config:
    """Build a config from the task's defaults, then the `preset`, then the user's `chosen` keys.

    Only with `for_task` do the task's defaults apply, and the network settings that `config_of`
    reads from any `init_from` run. `given_agent` fixes the agent's class. A setting that has no
    effect is refused only if it is among the `chosen`.
    """
    given = merge(preset, chosen)
    Config.refuse_unknown(given)
    refuse_unsaved(given)
    kind = type(given_agent) if given_agent else agent_class(given.get("algorithm"))
    _refuse_without_env(given)
    if given.get("data") is None and _agent_section(chosen).get("data_share", 0.5) != 0.5:
        raise SettingError("agent.data_share", "has no effect, since there is no data.")
    path, earlier = given.get("init_from"), dict[str, Any]()
    if for_task and config_of and isinstance(path, str | os.PathLike):
        earlier = dict(config_of(path))
    preset = preset | inherited_preprocessing(earlier, given.get("env"))

    keys = {key: value for key, value in merge(preset, chosen).items() if key in _ENV_KEYS}
    with Config.from_config(keys | {"agent": Uniform()}).make_env(num_envs=1) as env:
        spec = env.spec
    # Nested defaults, such as schedules, are listed so that one field can be overridden.
    fields = dataclasses.fields(kind)
    data = {"agent": {f.name: f.default for f in fields if isinstance(f.default, Settings)}}
    if for_task:
        steps = Config.convert("steps", given["steps"]) if "steps" in given else None
        data = merge(data, kind._task_config(spec, _agent_section(given), steps))
        data = merge(data, _defaults_with_data(kind, given))
    data = merge(data, preset)
    if earlier:
        inherited = inherited_agent_settings(kind, earlier, data, _agent_section(chosen), spec)
        data = merge(data, {"agent": inherited})
    data = merge(data, chosen)

    names = frozenset(_agent_section(chosen))
    if (
        given_agent and not given_agent._pending
    ):  # the layer also lists settings that were not chosen
        names = given_agent._given_names
    agent = build_agent(kind, data)._copy(Unset(), names, {})._adapted_to(spec)
    refuse_unused(agent, spec)
    return Config.from_config(data | {"agent": agent})


def _agent_section(data: Mapping[str, Any]) -> Mapping[str, Any]:
    return data["agent"] if isinstance(data.get("agent"), Mapping) else {}


def _defaults_with_data(kind: type[Agent], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that change if the `given` keys have `data`."""
    if given.get("data") is None:
        return {}
    if not kind.offline:  # critics then meet actions that were never tried (Ball et al., 2023)
        own = _agent_section(given).keys() & {"network", "torso"} or kind.torso != "auto"
        return {"agent": {"layer_norm": True}} if hasattr(kind, "num_critics") and not own else {}
    if given.get("env") is not None:
        return {}
    # A critic's loss says little about its policy, so only cloning is judged by its loss.
    by_loss = (
        not kind.learns_from_rewards and (given.get("data_options") or {}).get("held_out") != 0
    )
    return {"eval": {"best_by": "-held_out_loss"} if by_loss else {"checkpoint": "latest"}}


def _is_run_config(data: Mapping[str, Any]) -> bool:
    """Return whether `data` has the keys that mark a run's full `config.yaml`."""
    return isinstance(data.get("agent"), Mapping) and all(
        key in data or key in data["agent"] for key in _KEYS_OF_A_RUN_CONFIG
    )


def read_source(source: Source) -> Mapping[str, Any]:
    """Return the keys that a preset, file, name, mapping or agent sets, without any defaults.

    It raises for an unknown source, and for a run's config that names untrusted code.
    """
    if isinstance(source, Agent):
        return {"agent": source}
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | Path):
        raise InputError(
            f"The config should be a name, a file, a mapping or an agent object, not {source!r}."
        )
    if source in yaml_io.list_presets():
        return yaml_io.read(yaml_io.list_presets()[str(source)])
    if source == AUTO or source in algorithms():
        return {"algorithm": source}
    path = Path(source).expanduser()
    if path.exists():
        data = yaml_io.read(path)
        if path.with_name("run.json").exists():  # a run folder's
            refuse_untrusted_code(path.parent, *code_names(nest(data)))
        return data
    if re.fullmatch(r"[\w.]{2,}:\w+", str(source)):
        return {"algorithm": source}
    if path.suffix in (".yaml", ".yml"):
        raise InputError(f"There is no file {path}.")
    known = [*yaml_io.list_presets(), *algorithms(), AUTO]
    raise InputError(f"'{source}' is not a preset, an algorithm or a file.{suggest(source, known)}")


def nest(data: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into nested mappings, and an `Env` object into the keys that rebuild it."""
    layers = []
    if isinstance(env := data.get("env"), Env):
        if env.recipe is None:
            raise SettingError("env", "should come from purerl.envs.make, which can make more.")
        renamed = {"options": "env_options", "parameters": "env_parameters"}
        keys = {renamed.get(key, key): value for key, value in env.recipe.items()}
        data = keys | {key: value for key, value in data.items() if key != "env"}
    for key, value in data.items():
        *parents, name = str(key).split(".")
        if len(parents) >= yaml_io.MAX_DEPTH:
            raise SettingError(f"{parents[0]}.…", f"is nested more than {yaml_io.MAX_DEPTH} deep.")
        layer = {name: value}
        for parent in reversed(parents):
            layer = {parent: layer}
        layers.append(layer)
    return merge(*layers, by_type=False)


def merge(*layers: Mapping[str, Any], by_type: bool = True) -> dict[str, Any]:
    """Merge nested mappings key by key, with later layers winning.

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
                    earlier = tag | earlier._as_layer()
                if isinstance(earlier, Mapping):
                    value = merge(earlier, value, by_type=by_type)
            merged[key] = value
    return merged


def sets_key(data: Any, key: str) -> bool:
    """Return whether nested `data` sets the dotted `key`, or a parent of it to a non-mapping."""
    for name in key.split("."):
        if not isinstance(data, Mapping):
            break
        if name not in data:
            return False
        data = data[name]
    return True


def with_total_steps(
    config: Config, steps: int | None, done: int = 0, episodes: int = 0, given: Collection[str] = ()
) -> Config:
    """Return `config` for a run of `steps` in total, with its schedules stretched to fit.

    `steps` is None if the length is unknown. The run has already taken `done` steps. It raises if
    the learning rate has run out for good by step `done`.

    If `steps` is more than was planned, each learning rate and clip range that spanned the run is
    stretched to span it again, and so is one that ends at 0. With an unknown length they stay above
    0. The agent's settings named in `given` stay as they are.
    """
    planned = config.planned_steps or config.steps
    if steps is not None and steps <= planned:
        return config.replace(steps=steps, planned_steps=None if steps == planned else planned)
    length = max(steps or planned, round(_MIN_STRETCH * done))

    def adapt(rate: Any, may_freeze: bool = False) -> Any:
        if not (isinstance(rate, Schedule) and rate.length) or rate.unit == "run":
            return rate
        ends_at_zero = not may_freeze and rate(*[int(rate.length) + 1] * 2) == 0
        if rate.unit != "steps":
            return rate.unending() if ends_at_zero else rate
        if not (ends_at_zero or rate.length >= planned):
            return rate
        rate = rate if steps else rate.unending()
        return rate.stretched(length) if rate.length < (steps or length) else rate

    agent = config.agent
    changes = {name: adapt(value) for name, value in agent.items() if name in STEP_SIZES}
    if groups := agent.param_groups:
        changes["param_groups"] = {
            name: group.replace(learning_rate=adapt(group.learning_rate, may_freeze=True))
            for name, group in groups.items()
        }
    agent = agent.replace(**{name: x for name, x in changes.items() if name not in given})
    rate, total = agent.learning_rate, steps or config.most_steps
    if done and not groups and isinstance(rate, Schedule):
        least = _NEGLIGIBLE * max(rate.extremes(), default=0)
        if rate(done, episodes) <= least >= rate(total, episodes):
            problem = f"has run out by step {done:,}, so further steps would teach nothing."
            raise SettingError("agent.learning_rate", f"{problem} Resume with a new value.")
    planned_steps = None if length == total else length
    return config.replace(steps=total, planned_steps=planned_steps, agent=agent)


def reopen(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    """Build a `Config` from a run's saved config and `overrides`.

    The overrides may supply the Python objects that the saved config could only name. Settings that
    an agent object was not given keep their saved values.
    """
    changes = nest(overrides)
    if isinstance(agent := changes.get("agent"), Agent):
        # Settings that the object was not given keep their saved values. So do schedules in
        # fractions of the run, which were converted to steps when the run was created.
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
    """Return `config` for `env`, with options, parameters, simulator, data and protocol reset.

    It keeps the wrappers, any time limit that `env` does not replace, and for an Atari game the
    resizing method. Snapshots are turned off.
    """
    plain: Any = {"env_options": {}, "simulator": "auto", "atari": "auto", "atari_rewards": None}
    plain |= {"data": None, "data_options": {}, "env_parameters": {}, "curriculum": {}}
    keys: dict[str, Any] = plain | nest({"env": env})
    keys.setdefault("atari_resize", config.atari_resize if atari_game(keys["env"]) else None)
    keys["max_episode_steps"] = keys.get("max_episode_steps") or config.max_episode_steps
    return config.replace(**keys, eval=config.eval.replace(snapshot_every=None))


def refuse_changes(saved: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """Raise if `config` differs from `saved` in a setting that a resume may not change."""
    for key, old, _ in _forbidden_changes(saved, config):
        raise SettingError(key, f"was {old!r}, and cannot change within a run. {_NEW_RUN_ADVICE}")


def refuse_other_levels(trained_with: Mapping[str, Any] | None, config: Config, level: int) -> None:
    """Raise if `config` changes a level of the curriculum up to `level`, which the run is on."""
    old = ((trained_with or {}).get("curriculum") or {}).get("levels", [])[: level + 1]
    if old and old != config.to_config()["curriculum"]["levels"][: level + 1]:
        problem = f"the run is on level {level}, so they have to begin with {old}."
        raise SettingError("curriculum.levels", f"{problem} {_NEW_RUN_ADVICE}")


def describe_edits(
    trained_with: Mapping[str, Any] | None, config: Config | Mapping[str, Any]
) -> str:
    """Describe each change from `trained_with` to `config` that a resume may not make.

    The result is empty if there are none. `max_episode_steps` does not count.
    """
    plain = config.to_config() if isinstance(config, Config) else config
    stored = yaml_io.parse_value(yaml_io.dump(plain), "The config")
    return "; ".join(
        f"{key} was {old!r}, and is now {new!r}"
        for key, old, new in _forbidden_changes(trained_with or {}, stored)
        if key != "max_episode_steps"  # `fit` may change it
    )


def _forbidden_changes(
    saved: Mapping[str, Any], config: Mapping[str, Any], parents: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """Yield `(key, old, new)` for each setting that differs and that a resume may not change."""
    for name, old in saved.items():
        key, new = f"{parents}{name}", config.get(name)
        in_group = key.startswith("agent.param_groups.") and name == "learning_rate"
        # How many more levels are fixed, only the checkpoint can tell: see `refuse_other_levels`.
        later = key == "curriculum.levels" and isinstance(new, list) and (old or [])[:1] == new[:1]
        if (
            in_group
            or later
            or key in _CHANGEABLE_ON_RESUME
            or old == new
            or isinstance(Unsaved.read(old), Unsaved)
        ):
            continue
        # A later release may have more settings than were saved.
        grows = key not in ("env_options", "env_parameters")
        if isinstance(old, Mapping) and isinstance(new, Mapping) and (grows or {*old} == {*new}):
            yield from _forbidden_changes(old, new, f"{key}.")
        else:
            yield key, old, new


def apply_changes(config: Config, before: Mapping[str, Any], after: Mapping[str, Any]) -> Config:
    """Return `config` updated with each setting that differs between `before` and `after`."""
    changes = {key: value for key, value in after.items() if value != before.get(key)}
    if agent := changes.get("agent"):  # its other settings may be Python objects
        changed = {key: value for key, value in agent.items() if value != before["agent"].get(key)}
        data = {**after, "agent": dict(config.agent.items()) | changed}
        changes["agent"] = build_agent(type(config.agent), data)
    return Config.from_config(dict(config.items()) | changes)
