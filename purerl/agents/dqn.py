"""Deep Q-learning (Mnih et al., 2015), with the usual improvements as switches."""

from typing import ClassVar, Literal

import flax.linen as nn
import jax

from purerl import losses, masks
from purerl.agents.contract import overrides
from purerl.agents.defaults import TaskDefaults
from purerl.agents.memory import RememberingAgent
from purerl.agents.off_policy import OffPolicyState
from purerl.agents.q_learning import ActionValueAgent, pixel_defaults, vector_defaults
from purerl.agents.state import seed_from
from purerl.networks import QNetwork, modes
from purerl.networks.layers import INITIALIZERS, with_uniform_biases
from purerl.settings import Fraction, SettingError
from purerl.types import Array, Batch, Metrics, PyTree, Spec


class DQN(ActionValueAgent, RememberingAgent):
    """Deep Q-learning, with a replay buffer and a target network.

    It also has every setting of `Agent`, `ActionValueAgent`, `OffPolicyAgent` and
    `RememberingAgent`.

    Attributes:
        double_q: The online network picks the next action (van Hasselt et al., 2016).
        dueling: Separate state value and advantages (Wang et al., 2016).
        td_loss: `"huber"` clips each error's gradient to ±1, as the paper does.
        action_gap: The weight α of advantage learning (Bellemare et al., 2016), or 0 for none.

    Examples:
        >>> agent = purerl.DQN(widths=[8], double_q=True)
        >>> state = agent.init(jax.random.key(0), purerl.Spec.with_choices(2, obs_shape=(4,)))
        >>> agent.values(state, np.zeros((5, 4))).shape
        (5, 2)
    """

    double_q: bool = False
    dueling: bool = False
    td_loss: Literal["huber", "squared"] = "huber"
    action_gap: Fraction = 0.0

    task_defaults: ClassVar[TaskDefaults] = {
        "vector": vector_defaults(td_loss="squared"),
        "pixels": pixel_defaults(double_q=True),
    }

    def validate(self) -> None:
        """Raise a `SettingError` if `dueling` is combined with your own `network`."""
        super().validate()
        if self.dueling and self.network is not None:
            problem = "adds a head to a torso, so pass your module as torso, not as network."
            raise SettingError("dueling", problem)

    def make_network(self, spec: Spec) -> nn.Module:
        """Build the `QNetwork`, which gives values `[B, A]`, or return your own `network`."""
        # Glorot's rule is Dopamine's, which has it in the output layer too.
        head = INITIALIZERS["glorot" if self.weight_init == "glorot" else "uniform"]
        return self.network or QNetwork(self.make_torso(spec), spec.choices[0], self.dueling, head)

    def init(self, key: Array, spec: Spec) -> OffPolicyState:
        """Return a new train state, whose target network is a copy of the initial parameters.

        Built-in networks with the default weight initialisation get uniform biases, not zeros.
        """
        params = self.init_params(key, seen := self._features_spec(spec))
        built_in = self.network is None and isinstance(self.torso, str) and self.torso != "simba"
        if (
            built_in
            and self.weight_init in (None, "uniform")
            and not overrides(self, "make_network", "make_torso")
        ):
            # With zero initial biases, fewer runs end with a good policy.
            params |= {"params": with_uniform_biases(params["params"], jax.random.fold_in(key, 1))}
        state = self.state_with_target(
            params, seen, state_collections=modes.state_collections(params)
        )
        return self._with_encoder(state.replace(seed=seed_from(key)), key, spec)

    def targets(self, state: OffPolicyState, batch: Batch) -> Array:
        """Return the target network's action values `[N, A]` for `next_obs`, −∞ where masked."""
        next_q = self.outputs(state.target_params, state.spec, batch.next_obs)
        return masks.rule_out(state.spec, batch.next_obs, next_q)

    def loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, targets: Array
    ) -> tuple[Array, Metrics]:
        """Return the weighted mean TD loss over valid rows, and metrics `td_error [N]` and `q_max`.

        It is Huber or half the square, as `td_loss` says. `targets [N, A]` are the target network's
        next values. With `double_q`, `params` picks the next action.
        """
        q = self.outputs(params, state.spec, batch.obs)
        chooser = targets
        if self.double_q:
            chooser = self.outputs(jax.lax.stop_gradient(params), state.spec, batch.next_obs)
        chooser = masks.rule_out(state.spec, batch.next_obs, chooser)
        legal_q = masks.rule_out(state.spec, batch.obs, q)
        reward = batch.reward + self.action_gap * losses.action_gap_penalty(legal_q, batch.action)
        error = losses.double_q_learning_error(
            q, batch.action, reward, batch.discount, targets, chooser
        )
        penalty = losses.huber_loss if self.td_loss == "huber" else losses.squared_loss
        metrics = self.value_metrics(legal_q, batch.valid)
        return penalty(error, batch.weight, batch.valid), {"td_error": error, **metrics}
