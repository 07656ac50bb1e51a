"""The settings that a new run takes over from the run of its `init_from`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from purerl.agents import Agent
from purerl.config.yaml_io import is_offline
from purerl.envs.ids import atari_game
from purerl.errors import Unsaved
from purerl.optimizers import ParamGroup
from purerl.schedules import Piecewise, Schedule
from purerl.settings import SettingError
from purerl.types import Spec

# The settings that change what a network's outputs mean, though not its parameters' shapes.
_OUTPUT_KEYS = "activation", "initial_std", "squash_mean", "mean_limit", "min_return", "max_return"
_POLICY_KEYS = "torso", "widths", "image_features", "activation", "layer_norm", "normalize_obs"
_NETWORK_KEYS = (
    *(*_POLICY_KEYS, *_OUTPUT_KEYS, "critic_widths", "weight_init", "dueling", "noisy", "atoms"),
    *("shared_torso", "std", "cell", "memory_size", "per_group", "num_critics", "quantiles"),
    "normalize_rewards",
)
FIRST_STD = 0.2  # with which a policy that was learnt offline starts to explore
# The policy waits until the new value function can tell it something, and then moves slowly.
_WAITING = ParamGroup(learning_rate=Piecewise(((0.2, 0), (0.3, 1e-4), (1, 1e-5)), unit="run"))
# A low rate alone does not keep it: many small steps by wrong values add up.
_KL_ANCHOR = Piecewise(((0.3, 1), (1, 0.1)), unit="run")
_ACTION_ANCHOR = Piecewise(((0.3, 1), (0.5, 0.2), (1, 0.03)), unit="run")


def inherited_preprocessing(earlier: Mapping[str, Any], env: Any) -> dict[str, Any]:
    """Return the `earlier` run's `uint8`, and its `atari_resize` if `env` is an Atari game."""
    keys = ["uint8", "atari_resize"] if atari_game(env) else ["uint8"]
    return {key: earlier[key] for key in keys if earlier.get(key)}


def takes_policy_only(earlier: Mapping[str, Any], algorithm: Any) -> bool:
    """Return whether the `earlier` run was offline, and `algorithm` is another one."""
    return is_offline(earlier.get("agent") or {}) and earlier.get("algorithm") != algorithm


def inherited_agent_settings(
    kind: type[Agent],
    earlier: Mapping[str, Any],
    data: Mapping[str, Any],
    chosen: Mapping[str, Any],
    spec: Spec,
) -> dict[str, Any]:
    """Return the agent settings that make a new run start out acting like the `earlier` one.

    These are the earlier run's network settings, no random warm-up, and the lowest epsilon of the
    schedule in `data`. It raises if the `chosen` agent settings change what the network's outputs
    mean, as `activation` does.
    """
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    policy_only = takes_policy_only(earlier, kind.config_name())
    # A run from before a setting existed had the class's default.
    keys, theirs = _POLICY_KEYS if policy_only else _NETWORK_KEYS, earlier.get("agent") or {}
    found = {key: theirs.get(key, defaults[key]) for key in keys if key in defaults}
    found = {k: v for k, v in found.items() if not isinstance(Unsaved.read(v), Unsaved)}
    if policy_only and not kind.offline:
        found |= _going_online(defaults, spec)
    for key in set(_OUTPUT_KEYS) & found.keys() & chosen.keys():
        in_use = key != "initial_std" or found.get("std") == "state"
        if in_use and kind.convert(key, chosen[key]) != found[key]:
            problem = f"was {found[key]!r} in the run of init_from, and another changes its policy."
            raise SettingError(f"agent.{key}", problem)
    if "random_warmup" in defaults:
        found["random_warmup"] = False
    if "epsilon" in defaults and "epsilon" not in chosen:
        epsilon = kind.convert("epsilon", data["agent"].get("epsilon", defaults["epsilon"]))
        if isinstance(epsilon, Schedule) and epsilon.extremes():
            found["epsilon"] = min(epsilon.extremes())
    return found


def _going_online(defaults: Mapping[str, Any], spec: Spec) -> dict[str, Any]:
    """Return the settings with which an agent with these fields keeps an offline policy's skill."""
    if "shared_torso" in defaults:
        groups = dict.fromkeys(("torso", "policy"), _WAITING)
        gaussian = {} if spec.discrete else {"squash_mean": True, "initial_std": FIRST_STD}
        held = {"param_groups": groups, "anchor_weight": _KL_ANCHOR, "entropy_weight": 0.0}
        return {"shared_torso": False, **held, **gaussian}
    if "num_critics" not in defaults:
        return {}
    groups = {"critics": ParamGroup(), "torso": _WAITING, "head": _WAITING}
    if "initial_temperature" not in defaults:
        return {"param_groups": groups, "anchor_weight": _ACTION_ANCHOR}
    groups["log_temperature"] = _WAITING
    return {"param_groups": groups, "anchor_weight": _ACTION_ANCHOR, "initial_temperature": 0.01}
