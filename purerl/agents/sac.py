"""Soft actor-critic with a learnt temperature (Haarnoja et al., 2018, arXiv 1812.05905)."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from purerl.agents.base import Mode
from purerl.agents.continuous import ActionCriticAgent, squared_critic_loss
from purerl.agents.defaults import TaskDefaults
from purerl.agents.off_policy import OffPolicyState
from purerl.agents.state import TrainState
from purerl.jax_utils import masked_mean
from purerl.networks import PolicyHead, SoftActorCritic
from purerl.schedules import Linear
from purerl.settings import Positive, Real
from purerl.types import Array, Batch, Metrics, PyTree, Spec


class SAC(ActionCriticAgent):
    """Twin critics and a squashed Gaussian policy, for continuous actions between bounds.

    It also has every setting of `Agent`, `OffPolicyAgent` and `ActionCriticAgent`. A `network` of
    your own has the methods of `SoftActorCritic`.

    Attributes:
        initial_temperature: Where the weight of the entropy starts.
        target_entropy: The temperature moves so that the policy has this, in nats, over actions
            in [−1, 1]. By default −1 for each component.
    """

    _fixed_at_start: ClassVar[tuple[str, ...]] = ("capacity", "prioritized", "initial_temperature")

    initial_temperature: Positive = 1.0
    target_entropy: Real | None = None

    task_defaults: ClassVar[TaskDefaults] = {
        "continuous": {
            "steps": 100_000,
            "num_envs": 8,
            "agent": {
                "learning_rate": Linear(2e-3, 3e-4, over=1, unit="run"),
                "rollout_length": 2,
                "widths": (128, 128),
                "normalize_obs": True,
                "warmup": 4_000,
                "warmup_span": 64,
                "batch_size": 128,
                "updates_per_step": 1,
                "tau": 0.01,
                "initial_temperature": 0.2,
            },
        },
        "pixels": {
            "steps": 500_000,
            "num_envs": 8,
            "agent": {
                "warmup": 5_000,
                "batch_size": 128,
                "updates_per_step": 0.25,
                "n_step": 3,
                "initial_temperature": 0.1,
            },
            "eval": {"final_episodes": 30},
        },
    }

    def make_network(self, spec: Spec) -> Any:
        """The `SoftActorCritic`, or your own `network`."""
        if self.network is not None:
            return self.network
        return SoftActorCritic(
            self.make_torso(spec), PolicyHead(spec, "state"), self._critics(spec)
        )

    def init(self, key: Array, spec: Spec) -> OffPolicyState:
        """Fresh networks and temperature, and targets that start as their copy."""
        log_temperature = jnp.log(jnp.asarray(self.initial_temperature, jnp.float32))
        return self._fresh_state(key, spec, log_temperature=log_temperature)

    def values(self, state: TrainState, obs: Array, memory: PyTree = None) -> Array:
        """The critics' value `[B]` of the greedy action. Later entropy counts as reward."""
        action = self.policy(state.params, state.spec, obs).mode()
        return self._pooled(self.q(state.params, state.spec, obs, action))

    def act(
        self, state: TrainState, obs: Array, key: Array, memory: PyTree = None, mode: Mode = "train"
    ) -> tuple[Array, PyTree, PyTree]:
        """Observations `[B, ...]` → actions in [−1, 1], sampled in training and else the mode."""
        policy = self.policy(state.params, state.spec, obs)
        action = policy.mode()
        if mode == "train":
            action = self._after_warmup(state, policy.sample(key), key)
        return action.reshape(len(obs), *state.spec.action_shape), memory, None

    def loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, targets: Any
    ) -> tuple[Array, Metrics]:
        """The paper's three losses on a batch `[N, ...]`. Each reaches only its own parameters."""
        spec, fixed, keys = state.spec, jax.lax.stop_gradient(params), state.noise_key()
        temperature, (key, next_key) = jnp.exp(fixed["log_temperature"]), jax.random.split(keys)

        action, log_prob = self.policy(fixed, spec, batch.next_obs).sample_with_log_prob(next_key)
        value_loss, error = self.critic_loss(params, state, batch, action, -temperature * log_prob)

        policy = self.policy(params, spec, batch.obs)
        action, log_prob = policy.sample_with_log_prob(key)

        def actor_loss() -> Array:
            q = self._pooled(self.q(fixed, spec, batch.obs, action))
            return masked_mean(temperature * log_prob - q, batch.valid)

        policy_loss = self._when_due(state, actor_loss)
        entropy = -masked_mean(jax.lax.stop_gradient(log_prob), batch.valid)
        wanted = (
            -math.prod(spec.action_shape) if self.target_entropy is None else self.target_entropy
        )
        return value_loss + policy_loss + params["log_temperature"] * (entropy - wanted), {
            "td_error": error,
            "value_loss": value_loss,
            "policy_loss": self.policy_delay * policy_loss,  # so that its mean is over its updates
            "entropy": entropy,
            "temperature": temperature,
            "std": masked_mean(jnp.exp(policy.log_std).mean(axis=-1), batch.valid),
        }

    def critic_loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, next_action: Array, bonus: Array
    ) -> tuple[Array, Array]:
        """The critics' scalar loss, and each row's absolute error `[N]`.

        The policy has drawn `next_action [N, D]`, whose entropy is worth `bonus [N]`.
        """
        next_q = self.q(state.target_params, state.spec, batch.next_obs, next_action).min(axis=0)
        q = self.q(params, state.spec, batch.obs, batch.action)
        return squared_critic_loss(q, batch, next_q + bonus)

    def _pooled(self, q: Array) -> Array:
        """The value `[B]` that the policy climbs, from those `[critics, B]` of all."""
        return q.min(axis=0)
