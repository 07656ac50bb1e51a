"""Advantage actor-critic: the synchronous form of Mnih et al. (2016), Algorithm S3."""

from typing import Any, ClassVar

from purerl import losses
from purerl.agents import actor_critic as shared
from purerl.agents.actor_critic import ActorCriticAgent, OnPolicyState
from purerl.agents.defaults import TaskDefaults
from purerl.agents.updates import keep_network_state
from purerl.normalizers import standardize
from purerl.optimizers import OptimizerFactory, RMSProp
from purerl.returns import gae
from purerl.schedules import Linear, Scheduled
from purerl.settings import Count, NonNegative, Static
from purerl.types import Array, Metrics, PolicyBatch, PyTree, Rollout


class A2C(ActorCriticAgent):
    """One policy-gradient step on each rollout of all environments.

    It also has every setting of `Agent` and `ActorCriticAgent`.

    Attributes:
        n_step: The rollout's length, the paper's t_max. Each return runs to the rollout's end.
    """

    learning_rate: Scheduled[NonNegative] = 7e-4
    optimizer: OptimizerFactory = RMSProp()
    n_step: Static[Count] = 5

    task_defaults: ClassVar[TaskDefaults] = {
        "vector": {
            "steps": 1_000_000,
            "num_envs": 8,
            "agent": {
                "gamma": 0.995,
                "learning_rate": Linear(1e-3, 0, over=1, unit="run"),
                "max_grad_norm": 2,
                "n_step": 8,
                "lam": 0.9,
                "value_weight": 2,
                "entropy_weight": 0.01,
                "normalize_obs": True,
                "normalize_rewards": True,
            },
        },
        "continuous": {
            "steps": 1_000_000,
            "num_envs": 16,
            "agent": {
                "learning_rate": Linear(1e-3, 0, over=1, unit="run"),
                "max_grad_norm": 2,
                "activation": "elu",
                "initial_std": 0.5,
                "n_step": 8,
                "lam": 0.9,
                "value_weight": 2,
                "normalize_obs": True,
                "normalize_rewards": True,
            },
        },
        "pixels": {
            "steps": 10_000_000,
            "num_envs": 16,
            "log_every": 10_000,
            "agent": {
                "learning_rate": Linear(7e-4, 0, over=1, unit="run"),
                "entropy_weight": 0.01,
                "value_weight": 0.25,
                "eval_policy": "sampled",
            },
            "eval": {"final_episodes": 30},
        },
    }

    @property
    def rollout_length(self) -> int:
        """`n_step`."""
        return self.n_step

    def learn(
        self, state: OnPolicyState, replay: Array | None, rollout: Rollout, key: Array
    ) -> tuple[OnPolicyState, Array | None, Metrics]:
        """Advantages for a rollout `[T, B, ...]`, and then one update on all of them."""
        state, replay = shared.track_returns(state, replay, rollout, self.gamma)
        batch = self.batch(state, rollout)
        state, metrics = self.improve(state, batch, key)
        state = shared.track_observations(state, batch)
        return state, replay, {**metrics, "explained_variance": shared.explained_variance(batch)}

    def batch(self, state: OnPolicyState, rollout: Rollout) -> PolicyBatch:
        """A rollout's advantages and returns, as `[T * B, ...]` rows. The paper's λ is 1."""
        steps = rollout.transitions()
        value, next_value = steps.extras["value"], shared.next_values(self, state, rollout)
        reward, discount = shared.scaled(state, steps.reward), self.gamma * steps.discount
        advantage = gae(reward, discount, value, next_value, steps.last, self.lam)
        return shared.policy_batch(rollout, advantage, target=advantage + value)

    def improve(self, state: Any, batch: PolicyBatch, key: Array) -> tuple[Any, Metrics]:
        """One `update` on the whole batch `[N, ...]`."""
        new, metrics = keep_network_state(state, *self.update(state.replace(in_learn=True), batch))
        return new.replace(in_learn=state.in_learn), metrics

    def loss(self, params: PyTree, state: Any, batch: PolicyBatch) -> tuple[Array, Metrics]:
        """The scalar that `update` descends on a batch `[N, ...]`, and its metrics."""
        current = state.replace(params=params)
        policy, value = self.policy(current, batch.obs, batch.memory, batch.valid)
        if self.normalize_advantages:
            batch = batch._replace(advantage=standardize(batch.advantage, batch.valid, state.axis))
        policy_loss, metrics = self.policy_loss(state, batch, shared.log_prob(state, policy, batch))
        value_loss = self.value_loss(state, batch, value)
        entropy_loss = losses.entropy_loss(policy.entropy(), batch.valid)
        bound_loss, std = shared.bound_loss(state, policy, batch)
        loss = policy_loss + self.value_weight * value_loss
        loss += self.now(self.entropy_weight, state) * entropy_loss
        loss += self.bound_weight * bound_loss
        parts = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": -entropy_loss}
        return loss, parts | metrics | std

    def policy_loss(
        self, state: OnPolicyState, batch: PolicyBatch, log_prob: Array
    ) -> tuple[Array, Metrics]:
        """The policy-gradient loss, given the present log-probabilities `[N]` of the actions."""
        return losses.policy_gradient_loss(log_prob, batch.advantage, batch.valid), {}

    def value_loss(self, state: OnPolicyState, batch: PolicyBatch, value: Array) -> Array:
        """The mean squared error of the present values `[N]`."""
        return losses.value_loss(value, batch.target, valid=batch.valid)
