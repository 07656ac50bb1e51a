"""Advantage actor-critic: the synchronous form of Mnih et al. (2016), Algorithm S3."""

from typing import Any, ClassVar

from purerl import losses
from purerl.agents.defaults import TaskDefaults
from purerl.agents.on_policy import ActorCriticAgent, OnPolicyState
from purerl.agents.updates import keep_network_state
from purerl.optimizers import OptimizerFactory, RMSProp
from purerl.schedules import Linear, Scheduled
from purerl.settings import Count, NonNegative, Static
from purerl.types import Array, Metrics, PolicyBatch


class A2C(ActorCriticAgent):
    """Advantage actor-critic, which takes one gradient step on each rollout of all environments.

    It also has every setting of `Agent` and `ActorCriticAgent`.

    Attributes:
        n_step: The rollout's length, the paper's t_max. Each return runs to the rollout's end.

    Examples:
        >>> purerl.A2C(n_step=16, entropy_weight=0.01).rollout_length
        16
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
            "steps": 5_000_000,
            "num_envs": 16,
            "log_every": 10_000,
            "agent": {
                "torso": "compact",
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
        """The steps that each environment takes between updates, which is `n_step`."""
        return self.n_step

    def improve(self, state: Any, batch: PolicyBatch, key: Array) -> tuple[Any, Metrics]:
        """Take one gradient step on the whole batch `[N, ...]`. Return the state and metrics."""
        new, metrics = keep_network_state(state, *self.update(state.replace(in_learn=True), batch))
        return new.replace(in_learn=state.in_learn), metrics

    def policy_loss(
        self, state: OnPolicyState, batch: PolicyBatch, log_prob: Array
    ) -> tuple[Array, Metrics]:
        """Return the mean of `−log_prob [N] * advantage` over valid rows, and no metrics."""
        return losses.policy_gradient_loss(log_prob, batch.advantage, batch.valid), {}
