"""What purerl calls the settings that Stable-Baselines3 and RL Zoo name differently."""

import dataclasses
from collections.abc import Iterable

from purerl.settings import UnknownKey

# Of several names, an agent has the first that is among its settings.
_OF_THE_AGENT = {
    "learning_starts": "warmup",
    "buffer_size": "capacity",
    "n_steps": "rollout_length n_step",
    "n_epochs": "epochs",
    "gae_lambda": "lam",
    "ent_coef": "entropy_weight initial_temperature",
    "vf_coef": "value_weight",
    "clip_range_vf": "value_clip_range",
    "target_kl": "max_kl",
    "normalize_advantage": "normalize_advantages",
    "train_freq": "rollout_length",
    "gradient_steps": "updates_per_step",
    "target_update_interval": "target_period",
    "exploration_fraction": "epsilon",
    "exploration_initial_eps": "epsilon",
    "exploration_final_eps": "epsilon",
    "action_noise": "exploration_noise",
    "noise_std": "exploration_noise",
    "target_policy_noise": "target_noise",
    "top_quantiles_to_drop_per_net": "dropped_quantiles",
    "n_quantiles": "quantiles",
    "n_critics": "num_critics",
    "net_arch": "widths",
    "policy_kwargs": "widths",
    "activation_fn": "activation",
    "log_std_init": "initial_std",
    "ortho_init": "weight_init",
    "share_features_extractor": "shared_torso",
    "normalize": "normalize_obs",
    "norm_obs": "normalize_obs",
    "norm_reward": "normalize_rewards",
    "use_rms_prop": "optimizer",
    "optimizer_class": "optimizer",
    "n_sampled_goal": "hindsight_share",
    "goal_selection_strategy": "hindsight_goal",
    "lstm_hidden_size": "memory_size",
}
_OF_THE_RUN = {
    "n_timesteps": "steps",
    "total_timesteps": "steps",
    "n_envs": "num_envs",
    "env_wrapper": "wrappers",
    "env_kwargs": "env_options",
    "tensorboard_log": "loggers",
    "eval_freq": "eval.every",
    "n_eval_episodes": "eval.episodes",
}
_MEANINGS = {
    "updates_per_step": "which is gradient_steps / (train_freq × n_envs)",
    "epsilon": "a schedule such as {type: linear, start: 1, end: 0.05, over: 0.1, unit: run}",
    "initial_std": "which is no logarithm",
    "hindsight_share": "which is n / (n + 1)",
}
SB3_NAMES = frozenset({*_OF_THE_AGENT, *_OF_THE_RUN})


def sb3_hint(key: str, kind: type | None, prefix: str = "") -> str:
    """Return the error's text for one of `SB3_NAMES`, with the name in an agent of class `kind`.

    `prefix` goes before the name of an agent's setting.
    """
    start = "is Stable-Baselines3's name."
    if key in _OF_THE_RUN:
        return f"{start} Here it is the run's key '{_OF_THE_RUN[key]}'."
    names = _OF_THE_AGENT[key].split()
    if kind is not None:
        own = {field.name for field in dataclasses.fields(kind)}
        order = names[::-1] if key == "n_steps" and "capacity" in own else names
        if not (names := [name for name in order if name in own]):
            return f"{start} {kind.__name__} has no such setting."
    meaning = f", {_MEANINGS[names[0]]}" if names[0] in _MEANINGS else ""
    return f"{start} Here it is '{prefix}{names[0]}'{meaning}."


def refuse_sb3_names(kind: type, keys: Iterable[str]) -> None:
    """Raise for a key that is Stable-Baselines3's, and no setting of the agent class `kind`."""
    for key in sorted(SB3_NAMES.intersection(keys)):
        if key not in {field.name for field in dataclasses.fields(kind)}:
            raise UnknownKey(key, sb3_hint(key, kind))
