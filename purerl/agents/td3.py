"""Twin delayed DDPG (Fujimoto et al., 2018), and its special case DDPG (Lillicrap et al., 2016)."""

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
from purerl.networks import DeterministicActorCritic
from purerl.networks.layers import dense
from purerl.schedules import Linear, Scheduled
from purerl.settings import Count, NonNegative, Static
from purerl.types import Array, Batch, Metrics, PyTree, Spec


class TD3(ActionCriticAgent):
    """Twin delayed DDPG, with a deterministic policy, for bounded continuous actions.

    With `num_critics=1`, `policy_delay=1`, `target_period=1` and `target_noise=0` it is DDPG.
    It also has every setting of `Agent`, `OffPolicyAgent` and `ActionCriticAgent`. A `network` of
    your own has the methods of `DeterministicActorCritic`.

    Attributes:
        exploration_noise: The std of the noise on actions in training, for actions in [−1, 1].
        target_noise: The std of the noise on the target policy's actions.
        target_noise_clip: The target policy's noise is clipped to ± this.

    Examples:
        >>> ddpg = purerl.TD3(num_critics=1, policy_delay=1, target_period=1, target_noise=0)
    """

    policy_delay: Static[Count] = 2
    target_period: Scheduled[Count] = 2
    exploration_noise: Scheduled[NonNegative] = 0.1
    target_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5

    task_defaults: ClassVar[TaskDefaults] = {
        "continuous": {
            "steps": 100_000,
            "num_envs": 8,
            "agent": {
                "learning_rate": Linear(2e-3, 3e-4, over=1, unit="run"),
                "rollout_length": 2,
                "widths": (128, 128),
                "layer_norm": True,
                "normalize_obs": True,
                "warmup": 4_000,
                "warmup_span": 64,
                "n_step": 3,
                "batch_size": 128,
                "updates_per_step": 0.5,
                "tau": 0.02,
                "exploration_noise": 0.2,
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
                "exploration_noise": 0.2,
            },
            "eval": {"final_episodes": 30},
        },
    }

    def make_network(self, spec: Spec) -> Any:
        """Build the `DeterministicActorCritic`, or return your own `network`."""
        if self.network is not None:
            return self.network
        head = dense(math.prod(spec.action_shape))
        return DeterministicActorCritic(self._policy_torso(spec), head, self._critics(spec))

    def init(self, key: Array, spec: Spec) -> OffPolicyState:
        """Return a new train state, whose target networks are copies of the initial ones."""
        return self._fresh_state(key, spec)

    def values(self, state: TrainState, obs: Array, memory: PyTree = None) -> Array:
        """Return the value `[B]` of the policy's action, as the minimum over the critics."""
        action = self.policy(state.params, state.spec, obs)
        return self.q(state.params, state.spec, obs, action).min(axis=0)

    def act(
        self, state: TrainState, obs: Array, key: Array, memory: PyTree = None, mode: Mode = "train"
    ) -> tuple[Array, PyTree, PyTree]:
        """Return the policy's actions `[B, ...]` in [−1, 1], with Gaussian noise in training.

        During the warm-up, training actions are uniformly random. It also returns `memory`
        unchanged, and no extras.
        """
        action = self.policy(state.params, state.spec, obs)
        if mode == "train":
            noise = self.now(self.exploration_noise, state) * jax.random.normal(key, action.shape)
            action = self._after_warmup(state, jnp.clip(action + noise, -1, 1), key)
        return action.reshape(len(obs), *state.spec.action_shape), memory, None

    def loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, targets: Any
    ) -> tuple[Array, Metrics]:
        """Return the sum of the critic and actor losses on a batch `[N, ...]`, and metrics.

        Each loss sends gradients only to its own parameters. Targets take the target critics'
        minimum at a noisy action. The actor follows the first critic, once in `policy_delay`
        updates.
        """
        spec, fixed = state.spec, jax.lax.stop_gradient(params)
        next_action = self.policy(state.target_params, spec, batch.next_obs)
        noise = self.target_noise * jax.random.normal(state.noise_key(), next_action.shape)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        next_action = jnp.clip(next_action + noise, -1, 1)
        next_q = self.q(state.target_params, spec, batch.next_obs, next_action).min(axis=0)
        value_loss, error = squared_critic_loss(
            self.q(params, spec, batch.obs, batch.action), batch, next_q
        )

        def actor_loss() -> Array:
            action = self.policy(params, spec, batch.obs)
            return -masked_mean(self._first_q(fixed, spec, batch.obs, action), batch.valid)

        policy_loss = self._delayed_loss(state, actor_loss)
        return value_loss + policy_loss, {
            "td_error": error,
            "value_loss": value_loss,
            "policy_loss": self.policy_delay * policy_loss,  # offsets the zeros of skipped updates
        }
