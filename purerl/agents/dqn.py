"""Deep Q-learning (Mnih et al., 2015), with the usual improvements as switches."""

from typing import Literal

import chex
import flax.linen as nn
import jax.numpy as jnp

from purerl import losses
from purerl.agents.base import Mode
from purerl.agents.off_policy import OffPolicyAgent, OffPolicyState
from purerl.control import masked_mean
from purerl.distributions import epsilon_greedy
from purerl.errors import InputError
from purerl.networks import QNetwork
from purerl.schedules import Linear, Scheduled
from purerl.settings import Fraction, SettingError
from purerl.types import Array, Batch, Metrics, PyTree, Spec


class DQN(OffPolicyAgent):
    """Q-learning from a replay, against a target network, for one discrete choice at each step.

    It also has every setting of `Agent` and `OffPolicyAgent`. A `network` of your own maps raw
    observations `[B, ...]` to action values `[B, A]`.

    Attributes:
        epsilon: The chance of a random action in training. During `warmup` it is 1.
        eval_epsilon: The same in evaluation; 0.05 in the paper.
        double_q: The online network picks the next action (van Hasselt et al., 2016).
        dueling: Separate state value and advantages (Wang et al., 2016).
        td_loss: `"huber"` clips each error's gradient to ±1, as the paper does.
    """

    epsilon: Scheduled[Fraction] = Linear(1.0, 0.05, over=10_000)
    eval_epsilon: Fraction = 0.0
    double_q: bool = False
    dueling: bool = False
    td_loss: Literal["huber", "squared"] = "huber"

    def validate(self) -> None:
        super().validate()
        if self.dueling and self.network is not None:
            problem = "adds a head to a torso, so pass your module as torso, not as network."
            raise SettingError("dueling", problem)

    def check(self, spec: Spec, num_envs: int) -> None:
        if not spec.discrete or spec.action_shape:
            kind = "several discrete choices" if spec.discrete else "continuous"
            raise InputError(
                f"DQN needs one discrete action at each step, but this environment's actions are "
                f"{kind}, of shape {spec.action_shape}."
            )
        super().check(spec, num_envs)

    def init(self, key: Array, spec: Spec) -> OffPolicyState:
        obs = jnp.zeros((1, *spec.obs_shape), spec.obs_dtype)
        q, params = self._network(spec).init_with_output(key, obs)
        if jnp.shape(q) != (1, *spec.choices):
            raise InputError(
                f"The network should give one value for each action, shape {(1, *spec.choices)} "
                f"for one observation, but gave {jnp.shape(q)}."
            )
        return self.state_with_target(params, spec)

    def values(self, state: OffPolicyState, obs: Array) -> Array:
        return self._q(state.params, state.spec, obs)

    def act(
        self,
        state: OffPolicyState,
        obs: Array,
        key: Array,
        memory: PyTree = None,
        mode: Mode = "train",
    ) -> tuple[Array, PyTree, PyTree]:
        if mode == "train":
            epsilon = jnp.where(state.steps < self.warmup, 1.0, self.now(self.epsilon, state))
        else:
            epsilon = jnp.asarray(self.eval_epsilon if mode == "eval" else 0.0)
        return epsilon_greedy(key, self.values(state, obs), epsilon), memory, None

    def targets(self, state: OffPolicyState, batch: Batch) -> Array:
        return self._q(state.target_params, state.spec, batch.next_obs)

    def loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, targets: Array
    ) -> tuple[Array, Metrics]:
        q = self._q(params, state.spec, batch.obs)
        chooser = self._q(params, state.spec, batch.next_obs) if self.double_q else targets
        error = losses.double_q_learning_error(
            q, batch.action, batch.reward, batch.discount, targets, chooser
        )
        penalty = losses.huber_loss if self.td_loss == "huber" else losses.squared_loss
        metrics = {"td_error": error, "q_max": masked_mean(q.max(axis=-1), batch.valid)}
        return penalty(error, batch.weight, batch.valid), metrics

    def _q(self, params: PyTree, spec: Spec, obs: Array) -> Array:
        chex.assert_shape(obs, (None, *spec.obs_shape))
        return jnp.asarray(self._network(spec).apply(params, obs))

    def _network(self, spec: Spec) -> nn.Module:
        return self.network or QNetwork(self.make_torso(spec), spec.choices[0], self.dueling)
