"""Implicit Q-learning (Kostrikov et al., 2022)."""

from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import pydantic

from purerl.agents.defaults import TaskDefaults
from purerl.agents.offline import LoggedBatch, OfflineCriticAgent, OfflineCriticState, task_defaults
from purerl.jax_utils import masked_mean
from purerl.networks import modes
from purerl.networks.heads import Chain
from purerl.networks.layers import dense
from purerl.settings import Fraction, NonNegative, Positive
from purerl.types import Array, Metrics, PyTree, Spec


class IQL(OfflineCriticAgent):
    """Implicit Q-learning, which values only logged actions, and clones the better ones.

    It takes actions of any kind. It also has every setting of `Agent`, `OfflineAgent` and
    `OfflineCriticAgent`.

    Attributes:
        expectile: How far the state value leans to the best logged action: 0.5 is their mean.
        inverse_temperature: The β in the weights exp(β × advantage) of the cloned actions. The
            advantages are in their root mean square over the batch, so it suits any rewards.
        max_weight: Those weights are clipped to this.

    Examples:
        >>> agent, spec = purerl.IQL(widths=[8]), purerl.Spec.with_choices(2, obs_shape=(4,))
        >>> state = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
        >>> jax.eval_shape(agent.values, state, np.zeros((5, 4))).shape
        (5,)
    """

    expectile: Annotated[Fraction, pydantic.Field(gt=0, lt=1)] = 0.7
    inverse_temperature: NonNegative = 3.0
    max_weight: Positive = 100.0

    task_defaults: ClassVar[TaskDefaults] = task_defaults(50_000, 1e-3, 3e-4)

    def state_values(self, params: PyTree, spec: Spec, obs: Array) -> Array:
        """Return the scaled values `[B]` of raw observations `[B, ...]`."""
        return modes.apply(self.make_network(spec), params, obs, method="v")

    def loss(
        self, params: PyTree, state: OfflineCriticState, batch: LoggedBatch
    ) -> tuple[Array, Metrics]:
        """Return the sum of the expectile, critic and weighted cloning losses, and metrics.

        Each loss sends gradients only to its own network.
        """
        spec, valid = state.spec, batch.valid
        logged_q = self.q(state.target_params, spec, batch.obs, batch.action).min(axis=0)
        advantage = logged_q - self.state_values(params, spec, batch.obs)
        leaning = jnp.where(advantage > 0, self.expectile, 1 - self.expectile)
        expectile_loss = masked_mean(leaning * advantage**2, valid)

        next_value = self.state_values(jax.lax.stop_gradient(params), spec, batch.next_obs)
        target = batch.reward / self.reward_unit(state) + batch.discount * next_value
        errors = target - self.q(params, spec, batch.obs, batch.action)
        value_loss = masked_mean(jnp.sum(errors**2, axis=0) / 2, valid)

        advantage = jax.lax.stop_gradient(advantage)
        advantage *= jax.lax.rsqrt(masked_mean(advantage**2, valid) + 1e-16)
        weight = jnp.minimum(jnp.exp(self.inverse_temperature * advantage), self.max_weight)
        weight /= masked_mean(weight, valid)
        policy_loss = -masked_mean(weight * self.log_prob(params, spec, batch), valid)
        return expectile_loss + value_loss + policy_loss, {
            "expectile_loss": expectile_loss,
            "value_loss": value_loss,
            "policy_loss": policy_loss,
            "q_mean": masked_mean(logged_q, valid) * self.reward_unit(state),
        }

    def _valuers(self, spec: Spec) -> tuple[Any, ...]:
        return *super()._valuers(spec), Chain(Chain(*self._critic_torso(spec)), dense(1))
