"""Translates Stable-Baselines3's hyperparameters, of a saved model or of RL Zoo's, into purerl's.

A value that is not given is Stable-Baselines3's default, never purerl's.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from purerl.agents import Agent
from purerl.agents.base import agent_class
from purerl.errors import InputError
from purerl.optimizers import SGD, Adam, ParamGroup, RMSProp
from purerl.schedules import Linear

_ON_POLICY = {"gamma": 0.99, "ent_coef": 0.0, "vf_coef": 0.5, "max_grad_norm": 0.5}
_REPLAY = {"gamma": 0.99, "buffer_size": 1_000_000, "learning_starts": 100, "n_steps": 1}
_REPLAY |= {"gradient_steps": 1, "replay_buffer_class": None, "replay_buffer_kwargs": None}  # type: ignore[dict-item]
_Q_LEARNING = {**_REPLAY, "batch_size": 32, "tau": 1.0, "train_freq": 4}
_Q_LEARNING |= {"target_update_interval": 10_000, "exploration_initial_eps": 1.0}
_CONTINUOUS = {**_REPLAY, "batch_size": 256, "tau": 0.005, "train_freq": 1}
_SOFT = {**_CONTINUOUS, "learning_rate": 3e-4, "target_update_interval": 1}
_DETERMINISTIC = {**_CONTINUOUS, "learning_rate": 1e-3, "noise_std": 0.0, "noise_type": None}
DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": {
        **_ON_POLICY,
        **{"learning_rate": 3e-4, "n_steps": 2048, "batch_size": 64, "n_epochs": 10},
        **{"gae_lambda": 0.95, "clip_range": 0.2, "clip_range_vf": None, "target_kl": None},
        "normalize_advantage": True,
    },
    "a2c": {
        **_ON_POLICY,
        **{"learning_rate": 7e-4, "n_steps": 5, "gae_lambda": 1.0, "normalize_advantage": False},
        **{"use_rms_prop": True, "rms_prop_eps": 1e-5},
    },
    "dqn": {
        **_Q_LEARNING,
        **{"learning_rate": 1e-4, "max_grad_norm": 10},
        **{"exploration_fraction": 0.1, "exploration_final_eps": 0.05},
    },
    "qrdqn": {
        **_Q_LEARNING,
        **{"learning_rate": 5e-5, "max_grad_norm": None},
        **{"exploration_fraction": 0.005, "exploration_final_eps": 0.01},
    },
    "sac": {**_SOFT, "ent_coef": "auto", "target_entropy": "auto"},
    "tqc": {
        **_SOFT,
        **{"ent_coef": "auto", "target_entropy": "auto", "top_quantiles_to_drop_per_net": 2},
    },
    "td3": {
        **_DETERMINISTIC,
        **{"policy_delay": 2, "target_policy_noise": 0.2, "target_noise_clip": 0.5},
    },
    "ddpg": {
        **_DETERMINISTIC,
        **{"policy_delay": 1, "target_policy_noise": 0.0, "target_noise_clip": 0.0},
    },
}
_RENAMED = {
    "gamma": "gamma",
    "batch_size": "batch_size",
    "max_grad_norm": "max_grad_norm",
    "vf_coef": "value_weight",
    "gae_lambda": "lam",
    "n_epochs": "epochs",
    "normalize_advantage": "normalize_advantages",
    "buffer_size": "capacity",
    "learning_starts": "warmup",
    "policy_delay": "policy_delay",
    "target_policy_noise": "target_noise",
    "target_noise_clip": "target_noise_clip",
    "top_quantiles_to_drop_per_net": "dropped_quantiles",
}
_ACTIVATIONS = {"ReLU": "relu", "LeakyReLU": "leaky_relu", "Tanh": "tanh", "ELU": "elu"}
_ACTIVATIONS |= {"GELU": "exact_gelu", "SiLU": "silu"}
_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
_POLICY_KWARGS = (
    *("net_arch", "activation_fn", "ortho_init", "log_std_init", "squash_output", "clip_mean"),
    *("features_extractor_class", "features_extractor_kwargs", "share_features_extractor"),
    *("normalize_images", "optimizer_class", "optimizer_kwargs", "n_critics", "n_quantiles"),
    *("use_sde", "use_expln", "full_std", "sde_net_arch", "device"),
)
SDE_STD = 0.3  # of the Gaussian that explores in place of gSDE
_USUAL_EPISODE = 200  # steps


class Translation:
    """An agent's settings, worked out from Stable-Baselines3's `values` for an algorithm.

    Attributes:
        agent: The settings by name.
        notes: A sentence on each that is not translated exactly.
    """

    def __init__(self, algorithm: str, values: Mapping[str, Any], num_envs: int) -> None:
        self.algorithm, self._num_envs = algorithm, num_envs
        known = DEFAULTS[algorithm]
        self._values = known | {name: values[name] for name in known if name in values}
        self.policy_kwargs = dict(values.get("policy_kwargs") or {})
        self.uses_sde = bool(values.get("use_sde"))
        self.on_policy = algorithm in ("ppo", "a2c")
        self.agent = {ours: self._values[k] for k, ours in _RENAMED.items() if k in known}
        self.notes: list[str] = []
        self._schedule("learning_rate", "learning_rate")
        self._policy()
        self._optimizer()
        if self.on_policy:
            self._actor_critic()
        else:
            self._replay()
        if self.uses_sde:
            self.notes.append(f"gSDE is replaced by Gaussian noise, whose std starts at {SDE_STD}.")

    def build(self) -> Agent:
        """Return the agent, with no defaults for the task in place of Stable-Baselines3's."""
        kind = agent_class("td3" if self.algorithm == "ddpg" else self.algorithm)
        return kind.from_config(self.agent).without_task_defaults()

    def set_layers(self, policy: list[int], value: list[int], image_features: int | None) -> None:
        """Set the widths of the layers that follow the features of any images."""
        self.agent |= {"widths": policy, "image_features": image_features}
        self.agent["torso"] = "nature" if image_features else "mlp"
        if self.algorithm not in ("dqn", "qrdqn") and value != policy:
            self.agent["critic_widths"] = value
        shared = self.policy_kwargs.get("share_features_extractor", self.on_policy)
        if self.on_policy:
            self.agent["shared_torso"] = bool(shared and not (policy or value))
        if image_features and shared and not self.agent.get("shared_torso"):
            self.notes.append("The policy and the values each train their own convolutions.")

    def _schedule(self, name: str, ours: str) -> None:
        value = self._values[name]
        if isinstance(value, str) and value.startswith("lin_"):
            value = Linear(float(value[4:]), 0, over=1, unit="run")
        elif value in ("function", 0):  # 0 is what RL Zoo puts in place of a function
            value = DEFAULTS[self.algorithm][name]
            self.notes.append(f"{name} was a Python function, and is now {value}.")
        self.agent[ours] = value

    def _policy(self) -> None:
        given = self.policy_kwargs
        for name in given.keys() - set(_POLICY_KWARGS):
            raise InputError(f"policy_kwargs has {name}, which has no counterpart here.")
        extractor = given.get("features_extractor_class", _EXTRACTORS[0])
        if str(extractor).removeprefix("stable_baselines3.common.torch_layers.") not in _EXTRACTORS:
            raise InputError(f"The features extractor {extractor} has no counterpart here.")
        activation = str(given.get("activation_fn", "Tanh" if self.on_policy else "ReLU"))
        module, _, name = activation.rpartition(".")
        if name not in _ACTIVATIONS or (not module.startswith(("torch.", "nn", "th.")) and module):
            raise InputError(f"The activation {activation} has no counterpart here.")
        self.agent["activation"] = _ACTIVATIONS[name]
        if self.algorithm in ("qrdqn", "tqc"):
            self.agent["quantiles"] = given.get(
                "n_quantiles", 25 if self.algorithm == "tqc" else 200
            )
        if self.algorithm in ("sac", "tqc", "td3", "ddpg"):
            self.agent["num_critics"] = given.get("n_critics", 1 if self.algorithm == "ddpg" else 2)

    def _optimizer(self) -> None:
        values, options = self._values, dict(self.policy_kwargs.get("optimizer_kwargs") or {})
        usual = "RMSprop" if values.get("use_rms_prop") else "Adam"
        name = str(self.policy_kwargs.get("optimizer_class", usual)).rpartition(".")[2]
        if name.startswith("RMSprop"):
            eps = options.get("eps", values.get("rms_prop_eps", 1e-8))
            eps = eps if name == "RMSpropTFLike" else eps**2  # PyTorch adds it after the root
            self.agent["optimizer"] = RMSProp(decay=options.get("alpha", 0.99), eps=eps)
        elif name == "SGD":
            self.agent["optimizer"] = SGD(momentum=options.get("momentum", 0))
        else:
            usual_eps = {"ppo": 1e-5, "a2c": 1e-5, "qrdqn": 0.01 / values.get("batch_size", 1)}
            b1, b2 = options.get("betas", (0.9, 0.999))
            eps = options.get("eps", usual_eps.get(self.algorithm, 1e-8))
            self.agent["optimizer"] = Adam(b1=b1, b2=b2, eps=eps)
        if name not in ("Adam", "SGD", "RMSprop", "RMSpropTFLike") or options.get("weight_decay"):
            self.notes.append(f"The optimiser {name} is replaced by one without weight decay.")

    def _actor_critic(self) -> None:
        values, given = self._values, self.policy_kwargs
        self.agent["rollout_length" if self.algorithm == "ppo" else "n_step"] = values["n_steps"]
        self.agent["entropy_weight"] = values["ent_coef"]
        if not given.get("ortho_init", True):
            self.agent["weight_init"] = "uniform"
        if self.algorithm == "ppo":
            self._schedule("clip_range", "clip_range")
            if isinstance(values["clip_range_vf"], str):
                self.notes.append("clip_range_vf was a schedule, and is now off.")
            else:
                self.agent["value_clip_range"] = values["clip_range_vf"]
            self.agent["max_kl"] = values["target_kl"] and 1.5 * values["target_kl"]

    def _replay(self) -> None:
        values, frequency = self._values, self._values["train_freq"]
        every, unit = frequency if isinstance(frequency, list | tuple) else (frequency, "step")
        if unit == "episode" or every < 0:
            self.notes.append("It updates after each step, and not after each episode.")
            every, per_round = 1, abs(every) * _USUAL_EPISODE
        else:
            per_round = every * self._num_envs
        rate = 1.0 if values["gradient_steps"] < 0 else values["gradient_steps"] / per_round
        self.agent |= {"rollout_length": every, "updates_per_step": rate}
        self.agent["n_step"] = values["n_steps"]
        if self.algorithm in ("dqn", "qrdqn"):
            start, end = (values[f"exploration_{name}_eps"] for name in ("initial", "final"))
            over = values["exploration_fraction"]
            self.agent["epsilon"] = Linear(start, end, over=over, unit="run") if over else end
            self.agent |= {"tau": values["tau"], "target_period": values["target_update_interval"]}
        else:  # their period counts updates, and ours steps
            period = values.get("target_update_interval") or values["policy_delay"]
            self.agent |= {"tau": 1 - (1 - values["tau"]) ** (rate / period), "target_period": 1}
            self._exploration()
        self._hindsight()

    def _exploration(self) -> None:
        values = self._values
        if "noise_std" in values:
            self.agent["exploration_noise"] = float(np.mean(values["noise_std"]))
            if "ornstein" in str(values["noise_type"]).lower():
                self.notes.append("Ornstein-Uhlenbeck noise is replaced by Gaussian noise.")
            return
        if values["target_entropy"] != "auto":
            self.agent["target_entropy"] = float(values["target_entropy"])
        if isinstance(temperature := values["ent_coef"], str):
            self.agent["initial_temperature"] = float(temperature.partition("_")[2] or 1)
        else:
            self.agent["initial_temperature"] = max(temperature, math.ulp(1))
            self.agent["param_groups"] = {"log_temperature": ParamGroup(learning_rate=0)}

    def _hindsight(self) -> None:
        name = str(self._values["replay_buffer_class"]).rpartition(".")[2]
        if name == "HerReplayBuffer":
            options = self._values["replay_buffer_kwargs"] or {}
            goals, how = options.get("n_sampled_goal", 4), options.get("goal_selection_strategy")
            how = how.lower() if isinstance(how, str) else "future"
            if how == "episode":
                self.notes.append("Hindsight takes goals from the future, not the whole episode.")
            self.agent |= {"hindsight": True, "hindsight_share": goals / (goals + 1)}
            self.agent["hindsight_goal"] = "final" if how == "final" else "future"
        elif name not in ("None", "ReplayBuffer", "DictReplayBuffer", "NStepReplayBuffer"):
            self.notes.append(f"The replay buffer {name} is replaced by a uniform one.")
