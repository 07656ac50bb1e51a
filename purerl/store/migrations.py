"""Converts what earlier releases stored into the current form.

Modules that need JAX are imported inside the functions, so that reading a recent run's logs does
not import it.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from purerl.types import Part

# The keys that every release has written. An agent has only those that its class defines.
_KEYS_OF_EVERY_RELEASE = {
    "": "algorithm env env_options simulator processes atari max_episode_steps num_envs steps seed "
    "device loop lag init_from log_every loggers render doctor",
    "agent": "gamma learning_rate optimizer max_grad_norm torso widths activation network "
    "rollout_length capacity warmup batch_size max_batch_size updates_per_step n_step "
    "target_period tau prioritized alpha beta priority_offset new_priority epsilon eval_epsilon "
    "double_q dueling td_loss lam value_weight entropy_weight shared_torso std initial_std "
    "bound_weight normalize_obs normalize_rewards normalize_advantages eval_policy epochs "
    "clip_range value_clip_range max_kl workers initial_temperature target_entropy atoms "
    "min_return max_return initial_noise cell memory_size",
    "eval": "every episodes final_episodes num_envs max_episode_steps checkpoint video "
    "video_steps snapshot_every",
    "stop": "episodes return_mean window eval_return",
    "checkpoint": "seconds every replay",
}


def missing_key(config: Mapping[str, Any]) -> str | None:
    """Return the first dotted key that every release stores but `config` lacks, or None.

    An agent's keys are checked only if its class is built in.
    """
    from purerl.agents.base import algorithms

    kind = algorithms().get(str(config.get("algorithm")))
    # A user's class may have gained settings since the run was stored.
    built_in = kind is not None and kind.__module__.startswith("purerl.")
    fields = {field.name for field in dataclasses.fields(kind)} if kind and built_in else set()
    if "normalize_rewards" not in fields:  # all but the actor-critics got this one later
        fields.discard("normalize_obs")
    if config.get("algorithm") != "recurrentppo":
        fields -= {"cell", "memory_size"}
    for section, names in _KEYS_OF_EVERY_RELEASE.items():
        held = config.get(section) if section else config
        for name in names.split():
            if (section != "agent" or name in fields) and name not in _mapping(held):
                return f"{section}.{name}".lstrip(".")
    return None


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def migrate(config: dict[str, Any]) -> dict[str, Any]:
    """Return a stored config with the values that its run used for keys that were added later.

    Only keys whose default differs from the earlier behaviour are filled in. Those are `uint8` and,
    for an Atari game, `atari_resize`.
    """
    if "uint8" in config:
        return config
    from purerl.envs.ids import atari_game

    config = config | {"uint8": "pixels"}
    if "atari_resize" in config:
        return config
    if atari_game(config.get("env")):
        by_area = _mapping(config.get("env_options")).get("use_inter_area_resize")
        return config | {"atari_resize": "area" if by_area else "bilinear"}
    return config


def with_later_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with defaults for the scalar settings that later releases added.

    This lets runs from different releases be compared.
    """
    from purerl.agents.base import algorithms
    from purerl.config.schema import Config, Curriculum, Eval, Stop
    from purerl.data.options import DataOptions

    def filled(kind: Any, held: Any) -> dict[str, Any]:
        defaults = {field.name: field.default for field in dataclasses.fields(kind)}
        plain = {k: v for k, v in defaults.items() if isinstance(v, str | int | float | None)}
        return {**held, **{key: value for key, value in plain.items() if key not in held}}

    kinds = {"agent": algorithms().get(str(config.get("algorithm"))), "eval": Eval, "stop": Stop}
    held = {name: kind for name, kind in kinds.items() if kind and _mapping(config.get(name))}
    sections = {name: filled(kind, config[name]) for name, kind in held.items()}
    empty: dict[str, Any] = {"wrappers": [], "info": {}}
    sections["data_options"] = filled(DataOptions, _mapping(config.get("data_options")))
    empty |= {"critic_only": [], "env_parameters": {}, "curriculum": Curriculum().to_config()}
    empty |= {name: config[name] for name in empty if config.get(name)}
    return filled(Config, config) | sections | empty


def migrate_arrays(arrays: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored train state's arrays, with defaults for the fields that were added later.

    Those are a zero `seed`, from which such an agent drew nothing, and a target network clock with
    no update counted. Observation moments are moved to the names that are `wanted`.
    """
    clock = {"seen_at": arrays.get("steps"), "unearned": np.float32(0)}
    return {"seed": np.zeros(2, np.uint32), **clock, **migrate_obs_moments(arrays, wanted)}


def migrate_obs_moments(arrays: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored arrays with the moments of `normalize_obs` under the names that are `wanted`.

    Formats 1 and 2 have them in a field of the state (actor-critics), within each torso
    (Q-learning), or beside the network (continuous control).
    """
    moved, sources = {}, set()
    for name in wanted.keys() - arrays.keys():
        if found := re.fullmatch(r"(\w+)-(?:network-)?obs_moments-(\w+)", name):
            pattern = rf"({found[1]}-)?obs_moments-(.*-)?{found[2]}"
            for source in (each for each in arrays if re.fullmatch(pattern, each)):
                workers = wanted[name].shape[:1] if found[1] == "worker_params" else ()
                moved[name] = np.broadcast_to(arrays[source], workers + np.shape(arrays[source]))
                sources.add(source)
    return {name: x for name, x in arrays.items() if name not in sources} | moved


def migrate_loop(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored loop state's arrays, with defaults for the ones that were added later.

    Those are zeros for `is_success` and the unclipped reward, in the shapes that are `wanted`, and
    "never" for the two entries of `faults` about action masks.
    """
    from purerl.types import MAX_STEPS

    later = "-is_success", "-raw_reward"
    added = {name: np.zeros(x.shape) for name, x in wanted.items() if name.endswith(later)}
    arrays = added | dict(saved)
    if np.shape(arrays.get("faults", ())) == (4,):
        arrays["faults"] = np.insert(arrays["faults"], 1, [MAX_STEPS] * 2)
    return arrays


def migrate_height_axis(part: "Part") -> int:
    """Return the image height axis that a release which stored none would have inferred.

    Such releases treated no array of four axes as an image.
    """
    from purerl.types import NO_IMAGE, outer_channels

    image = not part.choices and len(part.shape) in ((2, 3) if part.pixels else (3,))
    return outer_channels(part.shape) if image else NO_IMAGE


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Return a stored summary, with `not_finite` inferred from its error if it is missing."""
    if "error" in summary:
        summary.setdefault("not_finite", "NaN or infinite" in str(summary["error"]))
    return summary
