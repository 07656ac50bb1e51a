"""`import_zoo`: from an entry of RL Zoo's hyperparameters to a config."""

import ast
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purerl.config import yaml_io
from purerl.config.resolve import environment_config, merge, nest
from purerl.envs.ids import atari_game
from purerl.errors import InputError, suggest
from purerl.sb3.settings import DEFAULTS, SDE_STD, Translation
from purerl.settings import as_plain
from purerl.store.files import output
from purerl.types import Spec

_WRAPPERS = {"TimeFeatureWrapper": "purerl.envs:TimeFeature"}
_OWN_KEYS = (
    *("n_timesteps", "n_envs", "policy", "policy_kwargs", "normalize", "frame_stack"),
    *("env_wrapper", "env_kwargs", "use_sde", "sde_sample_freq", "use_sde_at_warmup"),
    *("optimize_memory_usage", "stats_window_size"),
)


def import_zoo(
    path: str | os.PathLike[str],
    /,
    env: str,
    *,
    algorithm: str | None = None,
    entry: str | None = None,
    out: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Return the config for an entry of a file of RL Zoo's `hyperparams`, to pass to `train`.

    What the entry leaves out gets Stable-Baselines3's default. No text of it is run as code.

    Args:
        algorithm: By default the file's name, as in `ppo.yml`.
        entry: The entry's name; by default the environment's id, or else `atari` or `default`.
        out: A YAML file to write, with a comment on each setting that is not translated exactly.
        overrides: Config keys to add, such as `wrappers`.

    Examples:
        >>> config = purerl.import_zoo("hyperparams/ppo.yml", "Hopper-v4")  # doctest: +SKIP
        >>> run = purerl.train(config)  # doctest: +SKIP
    """
    file = Path(path).expanduser()
    if (algorithm := algorithm or file.stem.lower()) not in DEFAULTS:
        raise InputError(
            f"'{algorithm}' has no counterpart here. If the file is for one of "
            f"{', '.join(DEFAULTS)}, name that with algorithm=."
        )
    entry, values = _entry(file, env, entry)
    for key in values.keys() - DEFAULTS[algorithm].keys() - set(_OWN_KEYS):
        raise InputError(f"{file}: {entry} has {key}, which has no counterpart in {algorithm}.")
    for key in values.keys() & {"policy_kwargs", "replay_buffer_kwargs", "normalize"}:
        values[key] = _literal(values[key], key)
    given = nest({"env": env, **overrides})
    own = {"steps": int(values.get("n_timesteps", 1e6)), "num_envs": values.get("n_envs", 1)}
    keys = merge({"env": env}, own, environment_keys(values, given), given)
    with environment_config(keys).make_env(num_envs=1) as made:
        settings = _translate(algorithm, values, keys["num_envs"], made.spec)
    agent = settings.build()
    config = as_plain(merge({"algorithm": agent.config_name()}, {"agent": agent.to_config()}, keys))
    config["agent"] = config.pop("agent")  # the long section goes last
    if out is not None:
        lines = f"From the entry {entry} of {file.name}.", *settings.notes
        comments = "".join(f"# {' '.join(line.split())}\n" for line in lines)
        if Path(out).expanduser().exists():
            raise InputError(f"{out} exists already. Choose another name.")
        with output(out) as draft:
            draft.write_text(comments + yaml_io.dump(config), encoding="utf-8")
    return config


def _entry(file: Path, env: str, name: str | None) -> tuple[str, dict[str, Any]]:
    entries = {str(k): v for k, v in yaml_io.read(file).items() if isinstance(v, Mapping)}
    bare = str(env).rpartition(":")[2]
    names = [name] if name else [bare, "atari" if atari_game(env) else "default"]
    for each in filter(entries.__contains__, names):
        return each, dict(entries[each])
    hint = suggest(names[0], entries)
    raise InputError(f"{file} has no entry '{names[0]}'.{hint} entry=NAME takes another task's.")


def _translate(algorithm: str, values: Mapping[str, Any], num_envs: int, spec: Spec) -> Translation:
    settings = Translation(algorithm, values, num_envs)
    agent, options = settings.agent, settings.policy_kwargs
    policy = values.get("policy", "MlpPolicy")
    if policy not in ("MlpPolicy", "CnnPolicy", "MultiInputPolicy"):
        raise InputError(f"The policy {policy} has no counterpart here.")
    sizes = options.get("features_extractor_kwargs") or {}
    features = sizes.get("features_dim", 512) if policy == "CnnPolicy" else None
    if policy == "MultiInputPolicy" and spec.has_images:
        features = sizes.get("cnn_output_dim", 256)
    usual = [] if policy == "CnnPolicy" else [64, 64]
    if algorithm in ("sac", "tqc", "td3", "ddpg"):
        usual = [256, 256] if algorithm in ("sac", "tqc") or policy == "CnnPolicy" else [400, 300]
    settings.set_layers(*_widths(options.get("net_arch", usual)), features)

    normalize = values.get("normalize") or False
    wanted = normalize if isinstance(normalize, Mapping) else {}
    agent["normalize_obs"] = bool(normalize and wanted.get("norm_obs", True))
    scales_rewards = bool(normalize and wanted.get("norm_reward", True))
    if settings.on_policy:
        agent["normalize_rewards"] = scales_rewards
    elif scales_rewards:
        settings.notes.append("Rewards are not scaled, as VecNormalize would scale them.")
    if settings.on_policy and not spec.discrete:  # their std is in the environment's units
        radius = (max(spec.action_high) - min(spec.action_low)) / 2 if spec.bounded.all() else 1
        std = math.exp(options.get("log_std_init", 0)) / radius
        agent["initial_std"] = SDE_STD if settings.uses_sde else round(min(max(std, 0.01), 5), 4)
    return settings


def _widths(net_arch: Any) -> tuple[list[int], list[int]]:
    """Return the policy's and the value's widths, from any of the forms that `net_arch` has had."""
    layers: list[Any] = [net_arch] if isinstance(net_arch, Mapping) else list(net_arch)
    *shared, last = layers or [{}]
    if not isinstance(last, Mapping):
        return list(net_arch), list(net_arch)
    return [*shared, *last.get("pi", ())], [*shared, *last.get("vf", last.get("qf", ()))]


def _literal(value: Any, key: str) -> Any:
    """Return the data in text such as `dict(activation_fn=nn.ReLU)`, where a class is its name."""

    def read(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
            return {each.arg: read(each.value) for each in node.keywords}
        if isinstance(node, ast.Dict):
            return {
                ast.literal_eval(k or node): read(v)
                for k, v in zip(node.keys, node.values, strict=True)
            }
        if isinstance(node, ast.List | ast.Tuple):
            return [read(each) for each in node.elts]
        is_name = isinstance(node, ast.Name | ast.Attribute)
        return ast.unparse(node) if is_name else ast.literal_eval(node)

    try:
        return read(ast.parse(value.strip(), mode="eval").body) if isinstance(value, str) else value
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InputError(f"{key} should be plain values and names, not {value!r:.200}.") from error


def environment_keys(values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `env_options` for RL Zoo's `values`, and `wrappers` unless they are `given`.

    An Atari game is preprocessed and stacked already. Other wrappers are refused by name.
    """
    keys = {"env_options": values["env_kwargs"]} if values.get("env_kwargs") else {}
    if "wrappers" in given or atari_game(given["env"]) or not isinstance(given["env"], str):
        return keys
    listed, wrappers = values.get("env_wrapper") or [], list[Any]()
    for each in listed if isinstance(listed, list) else [listed]:
        ((name, options),) = each.items() if isinstance(each, Mapping) else [(each, None)]
        module, _, bare = str(name).rpartition(".")
        module = "gymnasium.wrappers" if module.startswith("gymnasium.wrappers") else module
        if not (module == "gymnasium.wrappers" or bare in _WRAPPERS):
            raise InputError(
                f"The wrapper {name} has no counterpart here. To use it or one of your own, give "
                f"wrappers={module}:{bare}."
            )
        ours = _WRAPPERS.get(bare, f"{module}:{bare}")
        wrappers.append({ours: options} if options else ours)
    if size := values.get("frame_stack"):
        stack = {"stack_size": size, "padding_type": "zero"}
        wrappers.append({"gymnasium.wrappers:FrameStackObservation": stack})
    return keys | ({"wrappers": wrappers} if wrappers else {})
