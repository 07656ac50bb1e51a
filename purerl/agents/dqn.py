"""Deep Q-learning (Mnih et al., 2015), with the usual improvements as switches."""

from typing import Literal

import flax.linen as nn

from purerl import losses
from purerl.agents.action_values import ActionValueAgent
from purerl.agents.off_policy import OffPolicyAgent, OffPolicyState
from purerl.networks import QNetwork
from purerl.settings import SettingError
from purerl.types import Array, Batch, Metrics, PyTree, Spec


class DQN(ActionValueAgent, OffPolicyAgent):
    """Q-learning from a replay, against a target network.

    It also has every setting of `Agent`, `ActionValueAgent` and `OffPolicyAgent`.

    Attributes:
        double_q: The online network picks the next action (van Hasselt et al., 2016).
        dueling: Separate state value and advantages (Wang et al., 2016).
        td_loss: `"huber"` clips each error's gradient to ±1, as the paper does.
    """

    double_q: bool = False
    dueling: bool = False
    td_loss: Literal["huber", "squared"] = "huber"

    def validate(self) -> None:
        super().validate()
        if self.dueling and self.network is not None:
            problem = "adds a head to a torso, so pass your module as torso, not as network."
            raise SettingError("dueling", problem)

    def make_network(self, spec: Spec) -> nn.Module:
        return self.network or QNetwork(self.make_torso(spec), spec.choices[0], self.dueling)

    def init(self, key: Array, spec: Spec) -> OffPolicyState:
        return self.state_with_target(self.init_params(key, spec), spec)

    def targets(self, state: OffPolicyState, batch: Batch) -> Array:
        return self.outputs(state.target_params, state.spec, batch.next_obs)

    def loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, targets: Array
    ) -> tuple[Array, Metrics]:
        q = self.outputs(params, state.spec, batch.obs)
        chooser = self.outputs(params, state.spec, batch.next_obs) if self.double_q else targets
        error = losses.double_q_learning_error(
            q, batch.action, batch.reward, batch.discount, targets, chooser
        )
        penalty = losses.huber_loss if self.td_loss == "huber" else losses.squared_loss
        metrics = {"td_error": error, **self.value_metrics(q, batch.valid)}
        return penalty(error, batch.weight, batch.valid), metrics
