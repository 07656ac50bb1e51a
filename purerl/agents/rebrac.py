"""ReBRAC (Tarasov et al., 2023): TD3 whose actor and critics are kept near the logged actions."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from purerl.agents.base import refuse_unbounded
from purerl.agents.defaults import TaskDefaults
from purerl.agents.offline import (
    LoggedBatch,
    OfflineCriticAgent,
    OfflineCriticState,
    task_defaults,
)
from purerl.agents.state import update_key
from purerl.distributions import Gaussian
from purerl.jax_utils import masked_mean
from purerl.networks import modes
from purerl.schedules import Scheduled
from purerl.settings import Count, NonNegative, Static
from purerl.types import Array, Metrics, PyTree, Spec


class ReBRAC(OfflineCriticAgent):
    """Revisited behaviour-regularised actor-critic, for continuous actions between bounds.

    Its policy is deterministic. It also has every setting of `Agent`, `OfflineAgent` and
    `OfflineCriticAgent`.

    Attributes:
        actor_penalty: The weight of the actor's squared distance from the logged action, beside
            values whose mean size is 1. Lower it for varied data, and raise it for narrow data.
        critic_penalty: The reward that is taken off a target for each unit of squared distance
            between the next action and the logged one.
        policy_delay: The actor is updated only once in this many updates.
        target_noise: The std of the noise on the target policy's actions, which lie in [−1, 1].
        target_noise_clip: That noise is clipped to ± this.

    Examples:
        >>> agent, spec = purerl.ReBRAC(widths=[8]), purerl.envs.make("Pendulum-v1").spec
        >>> state = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
        >>> jax.eval_shape(agent.act, state, np.zeros((5, 3)), jax.random.key(1))[0].shape
        (5, 1)
    """

    layer_norm: bool = True
    actor_penalty: Scheduled[NonNegative] = 0.1
    critic_penalty: NonNegative = 0.01
    policy_delay: Static[Count] = 2
    target_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5

    task_defaults: ClassVar[TaskDefaults] = task_defaults(50_000, 4e-3, 3e-4)

    def check(self, spec: Spec, num_envs: int) -> None:
        """Raise an `InputError` if the actions are discrete or unbounded."""
        refuse_unbounded(self, spec)

    def policy(self, params: PyTree, spec: Spec, obs: Array) -> Gaussian:
        """Return a Gaussian around the actor's actions `[B, D]`, whose std is `target_noise`."""
        mean = super().policy(params, spec, obs).mode()
        return Gaussian(mean, jnp.full_like(mean, jnp.log(self.target_noise + 1e-9)))

    def loss(
        self, params: PyTree, state: OfflineCriticState, batch: LoggedBatch
    ) -> tuple[Array, Metrics]:
        """Return the sum of the critic and actor losses on a batch `[N, ...]`, and metrics.

        Each loss sends gradients only to its own parameters. The actor's counts once in
        `policy_delay` updates.
        """
        spec, valid, unit = state.spec, batch.valid, self.reward_unit(state)

        def distance(action: Array, logged: Array) -> Array:
            return jnp.sum((action - logged.reshape(action.shape)) ** 2, axis=-1)

        following = self.policy(state.target_params, spec, batch.next_obs).mode()
        noise = self.target_noise * jax.random.normal(update_key(state), following.shape)
        noise = jnp.clip(noise, -self.target_noise_clip, self.target_noise_clip)
        following = jnp.clip(following + noise, -1, 1)
        penalty = self.critic_penalty * batch.continues * distance(following, batch.next_action)
        next_q = self.q(state.target_params, spec, batch.next_obs, following).min(axis=0)
        target = batch.reward / unit + batch.discount * (next_q - penalty / unit)
        q = self.q(params, spec, batch.obs, batch.action)
        value_loss = masked_mean(jnp.sum((target - q) ** 2, axis=0) / 2, valid)

        def actor_loss() -> Array:
            action = self.policy(params, spec, batch.obs).mode()
            q = self.q(jax.lax.stop_gradient(params), spec, batch.obs, action).min(axis=0)
            size = jax.lax.stop_gradient(masked_mean(jnp.abs(q), valid)) + 1e-8
            cloning = self.now(self.actor_penalty, state) * distance(action, batch.action)
            return masked_mean(cloning - q / size, valid).astype(jnp.float32)

        policy_loss = modes.when(state.updates % self.policy_delay == 0, actor_loss)
        return value_loss + policy_loss, {
            "value_loss": value_loss,
            "policy_loss": self.policy_delay * policy_loss,  # offsets the zeros of skipped updates
            "q_mean": masked_mean(q.min(axis=0), valid) * unit,
        }

    @property
    def _delays(self) -> dict[str, int]:
        return {"critics": 1, "rest": self.policy_delay}
