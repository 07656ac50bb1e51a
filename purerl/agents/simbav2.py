"""SimbaV2 (Lee et al., 2025): SAC with scaled rewards, unit weights and categorical critics."""

import math
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pydantic

from purerl import losses
from purerl.agents.base import Torso
from purerl.agents.defaults import TaskDefaults
from purerl.agents.off_policy import OffPolicyState
from purerl.agents.reward_range import RewardRangeAgent, RewardRangeState
from purerl.agents.sac import SAC
from purerl.errors import InputError
from purerl.jax_utils import masked_mean
from purerl.networks import QuantileActorCritic
from purerl.normalizers import LARGEST_RETURN, RewardRange
from purerl.schedules import Linear, Scheduled
from purerl.settings import Count, NonNegative, Positive, Static
from purerl.types import Array, Batch, Metrics, PyTree, Spec


class SimbaV2(SAC, RewardRangeAgent):
    """SAC whose rewards are scaled so that returns lie within ±10, on weights of unit norm.

    So one set of settings suits rewards of any size, and the weights cannot outgrow the learning
    rate. It acts as `SAC` does, and has every setting of that. `q` is in the scaled units, and
    `values` in the rewards' own. With `atoms`, a `network` of your own has the methods of
    `QuantileActorCritic`, and each of your `critic_networks` gives logits `[B, atoms]`.

    Attributes:
        atoms: Each critic is a categorical distribution on this many evenly spaced returns. With
            None it gives one number, and its loss is the squared error.
        target_entropy: By default −0.5 for each component of the action.

    Examples:
        >>> agent, spec = purerl.SimbaV2(atoms=11), purerl.envs.make("Pendulum-v1").spec
        >>> state = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
        >>> jax.eval_shape(agent.values, state, np.zeros((5, 3))).shape
        (5,)
    """

    _takes_choices: ClassVar[bool] = False
    _takes_cell: ClassVar[bool] = False

    learning_rate: Scheduled[NonNegative] = 1e-4
    torso: Torso = "simba"
    widths: Static[tuple[Count, ...] | None] = (128,)
    critic_widths: Static[tuple[Count, ...] | None] = (512, 512)
    updates_per_step: Static[Scheduled[NonNegative]] = 2.0
    normalize_obs: bool = True
    initial_temperature: Positive = 0.01
    atoms: Static[Annotated[Count, pydantic.Field(ge=2)] | None] = 101

    task_defaults: ClassVar[TaskDefaults] = {
        "continuous": {
            "steps": 200_000,
            "num_envs": 8,
            "agent": {
                "learning_rate": Linear(1.5e-3, 7.5e-5, over=1, unit="run"),
                "widths": (48,),
                "critic_widths": (64,),
                "atoms": None,
                "rollout_length": 2,
                "capacity": 1_000_000,
                "warmup": 5_000,
                "warmup_span": 64,
                "batch_size": 128,
                "updates_per_step": 0.5,
                "n_step": 3,
                "tau": 0.015,
                "policy_delay": 2,
            },
        },
        "pixels": {
            "steps": 500_000,
            "num_envs": 8,
            "agent": {
                "learning_rate": 3e-4,
                "torso": "auto",
                "widths": (256, 256),
                "critic_widths": (256, 256),
                "normalize_obs": False,
                "atoms": None,
                "warmup": 5_000,
                "batch_size": 128,
                "updates_per_step": 0.25,
                "n_step": 3,
            },
            "eval": {"final_episodes": 30},
        },
    }

    def make_network(self, spec: Spec) -> Any:
        """Build a policy, and critics that give `atoms` logits or one value; or return your own."""
        if self.network is not None or self.atoms is None:
            return super().make_network(spec)
        critics = self._critics(spec, self.atoms)
        return QuantileActorCritic(self._policy_torso(spec), self._head(spec), critics)

    def init(self, key: Array, spec: Spec) -> RewardRangeState:
        """Return SAC's initial train state, with statistics of the rewards that are still empty."""
        state = super().init(key, spec)
        return RewardRangeState(**vars(state), reward_moments=RewardRange.create())

    def reward_scale(self, state: Any) -> Array:
        """Return the scalar that rewards are divided by: a tenth of the largest likely return."""
        return state.reward_moments.unit(self.gamma)

    def q(self, params: PyTree, spec: Spec, obs: Array, action: Array) -> Array:
        """Return each critic's mean scaled return `[critics, B]`."""
        if self.atoms is None:
            return super().q(params, spec, obs, action)
        return jax.nn.softmax(self._logits(params, spec, obs, action)) @ self._support

    def values(self, state: Any, obs: Array, memory: PyTree = None) -> Array:
        """Return the critics' least value `[B]` of the greedy action, in the rewards' own units."""
        return super().values(state, obs) * self.reward_scale(state)

    def loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, targets: Any
    ) -> tuple[Array, Metrics]:
        """Return SAC's three losses on `batch [N, ...]` with scaled rewards, summed, and metrics.

        The targets' bonus is for the entropy beyond `target_entropy`, which averages 0. The whole
        entropy would move values off the support, and would pay for ending an episode or not.
        """
        spec, fixed, keys = state.spec, jax.lax.stop_gradient(params), state.noise_key()
        temperature, (key, next_key) = jnp.exp(fixed["log_temperature"]), jax.random.split(keys)
        wanted = self.target_entropy
        wanted = -math.prod(spec.action_shape) / 2 if wanted is None else wanted

        following = self.policy(fixed, spec, batch.next_obs)
        next_action, next_log_prob = following.sample_with_log_prob(next_key)
        scaled = batch._replace(reward=batch.reward / self.reward_scale(state))
        bonus = temperature * (-next_log_prob - wanted)
        value_loss, error = self.critic_loss(params, state, scaled, next_action, bonus)

        def actor_loss() -> Array:
            action, log_prob = self.policy(params, spec, batch.obs).sample_with_log_prob(key)
            q = self._combine_critics(self.q(fixed, spec, batch.obs, action))
            return masked_mean(temperature * log_prob - q, batch.valid)

        policy_loss = self._delayed_loss(state, actor_loss)
        # Taken at the next observations, so that an update which skips the actor needs no more.
        entropy = -masked_mean(next_log_prob, batch.valid)
        parts = {"td_error": error, "value_loss": value_loss, "entropy": entropy}
        return self._total_loss(params, batch, following, policy_loss, wanted, parts)

    def critic_loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, next_action: Array, bonus: Array
    ) -> tuple[Array, Array]:
        """Return the critics' loss for scaled rewards, and each row's absolute TD error `[N]`.

        With `atoms` it is the cross-entropy, summed over critics, from the distribution of the
        target critic that has the lowest mean at `next_action`. Without them it is SAC's loss.
        """
        if self.atoms is None:
            return super().critic_loss(params, state, batch, next_action, bonus)
        support, spec = self._support, state.spec
        following = self._logits(state.target_params, spec, batch.next_obs, next_action)
        following = jax.nn.softmax(following)
        lowest = jnp.argmin(following @ support, axis=0)
        chances = jnp.take_along_axis(following, lowest[None, :, None], axis=0)[0]
        returns = batch.reward[:, None] + batch.discount[:, None] * (support + bonus[:, None])
        target = jax.lax.stop_gradient(losses.categorical_projection(returns, chances, support))

        log_p = jax.nn.log_softmax(self._logits(params, spec, batch.obs, batch.action))
        errors = -jnp.sum(target * log_p, axis=(0, 2))
        distance = jnp.abs((target - jnp.exp(log_p)) @ support).mean(axis=0)
        return losses.weighted_mean(errors, batch.weight, batch.valid), distance

    @property
    def _estimates_support(self) -> bool:
        return self.atoms is not None

    @property
    def _support(self) -> Array:
        return jnp.asarray(np.linspace(-1, 1, self.atoms or 0) * LARGEST_RETURN, jnp.float32)

    def _logits(self, params: PyTree, spec: Spec, obs: Array, action: Array) -> Array:
        logits = self._apply(params, spec, "q", obs, action)
        if logits.shape[1:] != (wanted := (len(obs), self.atoms)):
            raise InputError(f"A critic should give shape {wanted}, not {logits.shape[1:]}.")
        return logits
