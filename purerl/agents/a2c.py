"""Advantage actor-critic: the synchronous form of Mnih et al. (2016), Algorithm S3."""

from typing import Any

from purerl import losses
from purerl.agents.on_policy import OnPolicyAgent, OnPolicyState
from purerl.optimizers import OptimizerFactory, RMSProp
from purerl.schedules import Scheduled
from purerl.settings import Count, NonNegative, Static
from purerl.types import Array, Metrics, PolicyBatch


class A2C(OnPolicyAgent):
    """One policy-gradient step on each rollout of all environments.

    It also has every setting of `Agent` and `OnPolicyAgent`.

    Attributes:
        n_step: The rollout's length, the paper's t_max. Each return runs to the rollout's end.
    """

    learning_rate: Scheduled[NonNegative] = 7e-4
    optimizer: OptimizerFactory = RMSProp()
    n_step: Static[Count] = 5

    @property
    def rollout_length(self) -> int:
        return self.n_step

    def policy_loss(
        self, state: OnPolicyState, batch: PolicyBatch, log_prob: Array
    ) -> tuple[Array, Metrics]:
        return losses.policy_gradient_loss(log_prob, batch.advantage, batch.valid), {}

    def improve(self, state: Any, batch: PolicyBatch, key: Array) -> tuple[Any, Metrics]:
        return self.update(state, batch)
