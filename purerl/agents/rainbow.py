"""Rainbow (Hessel et al., 2018): distributions of returns, and noisy layers in place of ε."""

from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import pydantic

from purerl import losses, masks
from purerl.agents.base import TrainState
from purerl.agents.noisy_layers import NoisyAgent
from purerl.agents.observations import track_observations
from purerl.agents.off_policy import OffPolicyState
from purerl.agents.replay_updates import learn_from_replay, sync_target
from purerl.networks import DistributionalQNetwork, modes
from purerl.networks.by_name import split_torso
from purerl.networks.heads import CategoricalQNetwork
from purerl.optimizers import Adam, OptimizerFactory
from purerl.replay import Replay
from purerl.schedules import Scheduled
from purerl.settings import Count, Fraction, NonNegative, Real, SettingError, Static
from purerl.types import Array, Batch, Metrics, PyTree, Rollout, Spec


class Rainbow(NoisyAgent):
    """Categorical Q-learning (Bellemare et al., 2017), with n-step returns and priorities.

    It also has every setting of `Agent`, `ActionValueAgent`, `OffPolicyAgent` and `NoisyAgent`.
    Without noisy layers, the streams share the torso's dense layers, as DQN's do. A `network` of
    your own is called as `DistributionalQNetwork` is, and brings its own noise and streams.

    Attributes:
        atoms: The returns that have a probability, evenly spaced from `min_return` to
            `max_return`. The true discounted returns have to lie between those.
    """

    learning_rate: Scheduled[NonNegative] = 6.25e-5
    optimizer: OptimizerFactory = Adam(eps=1.5e-4)
    epsilon: Scheduled[Fraction] = 0.0
    n_step: Static[Count] = 3
    prioritized: bool = True
    alpha: Scheduled[Fraction] = 0.5
    atoms: Static[Annotated[Count, pydantic.Field(ge=2)]] = 51
    min_return: Real = -10.0
    max_return: Real = 10.0
    noisy: bool = True
    double_q: bool = True
    dueling: bool = True

    def validate(self) -> None:
        """Refuse an empty range of returns."""
        super().validate()
        low, high = self.min_return, self.max_return
        if isinstance(low, float) and isinstance(high, float) and low >= high:
            raise SettingError("max_return", f"should be above min_return, {low:g}, not {high:g}.")

    @property
    def support(self) -> Array:
        """The returns `[atoms]` that have a probability."""
        return jnp.linspace(self.min_return, self.max_return, self.atoms)

    def make_network(self, spec: Spec) -> nn.Module:
        """The module from observations `[B, ...]` to logits `[B, A, atoms]`."""
        if self.network is not None:
            return self.network
        if not self.noisy:
            parts = self.make_torso(spec), spec.choices[0], self.atoms, self.dueling
            return CategoricalQNetwork(*parts)
        torso, stream = split_torso(self.make_torso(spec), 1)
        return DistributionalQNetwork(
            torso, stream, spec.choices[0], self.atoms, self.dueling, self.initial_noise
        )

    def init(self, key: Array, spec: Spec) -> OffPolicyState:
        """Fresh parameters, a target network that starts as their copy, and the noise's seed."""
        key, noise_key = jax.random.split(key)
        params = self.init_params(key, spec, self.atoms)
        collections = modes.state_collections(params)
        return self.state_with_target(params, spec, noise_key, state_collections=collections)

    def learn(
        self, state: OffPolicyState, replay: Replay, rollout: Rollout, key: Array
    ) -> tuple[OffPolicyState, Replay, Metrics]:
        """Sync the target if due, store a rollout `[T, B, ...]`, and make the updates it earns.

        Each is `sample`, then `update` down the `loss` below, and then `reprioritize`.
        """
        state = sync_target(self, track_observations(state, rollout))
        replay = self.store(state, replay, rollout)
        return learn_from_replay(self, state, replay, rollout.steps, key)

    def loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, targets: Any
    ) -> tuple[Array, Metrics]:
        """The mean KL divergence of a batch `[N, ...]`, with each row's as `td_error`."""
        keys = jax.random.split(state.noise_key(), 3)
        logits = self.outputs(params, state.spec, batch.obs, keys[0])
        chooser = next_logits = self.outputs(
            state.target_params, state.spec, batch.next_obs, keys[1]
        )
        if self.double_q:
            chooser = self.outputs(
                jax.lax.stop_gradient(params), state.spec, batch.next_obs, keys[2]
            )
        error = losses.categorical_q_learning_error(
            logits,
            batch.action,
            batch.reward,
            batch.discount,
            next_logits,
            masks.rule_out(state.spec, batch.next_obs, self._means(chooser)),
            self.support,
        )
        loss = losses.weighted_mean(error, batch.weight, batch.valid)
        q = masks.rule_out(state.spec, batch.obs, self._means(logits))
        return loss, {"td_error": error, **self.value_metrics(q, batch.valid)}

    def _mean_returns(self, state: TrainState, obs: Array, *noise: Array | int) -> Array:
        return self._means(self.outputs(state.params, state.spec, obs, *noise))

    def _means(self, logits: Array) -> Array:
        return jnp.sum(jax.nn.softmax(logits) * self.support, axis=-1)
