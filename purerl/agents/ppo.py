"""Proximal policy optimisation (Schulman et al., 2017) with generalised advantage estimation."""

from typing import ClassVar

import jax.numpy as jnp

from purerl import losses
from purerl.agents.minibatches import run_epochs
from purerl.agents.on_policy import OnPolicyAgent, OnPolicyState
from purerl.control import flatten_time, masked_mean, total
from purerl.optimizers import Adam, OptimizerFactory
from purerl.schedules import Scheduled
from purerl.settings import Count, Fraction, NonNegative, Positive, Static
from purerl.types import Array, Metrics, PolicyBatch, Rollout


class PPO(OnPolicyAgent):
    """Several epochs of clipped policy-gradient steps on each rollout.

    It also has every setting of `Agent` and `OnPolicyAgent`.

    Attributes:
        rollout_length: Steps that each environment takes between rounds of learning.
        batch_size: The most rows in a minibatch. A rollout is split into equal ones.
        clip_range: How far the probability ratio may move from 1 with any gain.
        value_clip_range: The same for values, in their own units; None for no clipping.
        max_kl: A round's updates stop at the first minibatch whose approximate KL is above this.
    """

    max_lag: ClassVar[int] = 1

    learning_rate: Scheduled[NonNegative] = 3e-4
    optimizer: OptimizerFactory = Adam(eps=1e-5)
    lam: Fraction = 0.95
    normalize_advantages: bool = True
    rollout_length: Static[Count] = 128
    epochs: Static[Count] = 4
    batch_size: Static[Count] = 256
    clip_range: Scheduled[NonNegative] = 0.2
    value_clip_range: Positive | None = None
    max_kl: Positive | None = None

    def refresh_rollout(self, state: OnPolicyState, rollout: Rollout) -> Rollout:
        """Present values, and the present policy as the one to stay near (Hilton et al., 2021).

        Clipping around the older policy that acted would undo much of the last round's progress.
        """
        steps = rollout.transitions()
        obs, action, valid = flatten_time((steps.obs, steps.action, steps.valid))
        policy, value = self.policy(state, obs, rollout.memory, valid)
        log_prob = policy.log_prob(action.reshape(policy.mode().shape))
        shape = steps.valid.shape
        fresh = {"value": value.reshape(shape), "proximal_log_prob": log_prob.reshape(shape)}
        return rollout._replace(extras=rollout.extras | fresh)

    def policy_loss(
        self, state: OnPolicyState, batch: PolicyBatch, log_prob: Array
    ) -> tuple[Array, Metrics]:
        clip_range = self.now(self.clip_range, state)
        proximal, advantage = batch.log_prob, batch.advantage
        if batch.proximal_log_prob is not None:
            proximal = batch.proximal_log_prob
            advantage *= jnp.exp(proximal - batch.log_prob)  # the importance weight
        loss = losses.clipped_surrogate_loss(log_prob, proximal, advantage, clip_range, batch.valid)
        log_ratio = log_prob - proximal
        change = jnp.expm1(log_ratio)  # the ratio less 1; its mean is 0, and it steadies the KL
        return loss, {
            "approx_kl": masked_mean(change - log_ratio, batch.valid),  # unbiased, never negative
            "clip_fraction": masked_mean(jnp.abs(change) > clip_range, batch.valid),
        }

    def value_loss(self, state: OnPolicyState, batch: PolicyBatch, value: Array) -> Array:
        clip_range = self.value_clip_range
        return losses.value_loss(value, batch.target, batch.value, clip_range, batch.valid)

    def improve(
        self, state: OnPolicyState, batch: PolicyBatch, key: Array
    ) -> tuple[OnPolicyState, Metrics]:
        def close_enough(metrics: Metrics, count: Array) -> Array | bool:
            if self.max_kl is None:
                return True
            return total((metrics["approx_kl"] - self.max_kl) * count, state.axis) <= 0

        return run_epochs(self, state, batch, key, self.epochs, self.batch_size, close_enough)
