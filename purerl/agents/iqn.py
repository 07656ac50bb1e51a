"""Implicit quantile networks (Dabney et al., 2018), with Munchausen targets as a switch."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from purerl import losses, masks
from purerl.agents.defaults import TaskDefaults
from purerl.agents.off_policy import OffPolicyState
from purerl.agents.q_learning import NoisyAgent, pixel_defaults
from purerl.agents.state import TrainState
from purerl.jax_utils import pick_vector
from purerl.networks import QuantileNetwork, modes
from purerl.networks.torsos import split_torso
from purerl.optimizers import Adam, OptimizerFactory
from purerl.schedules import Linear, Scheduled
from purerl.settings import Count, Fraction, NonNegative, Positive, Static
from purerl.types import Array, Batch, Metrics, PyTree, Spec


class IQN(NoisyAgent):
    """Implicit quantile networks: Q-learning of each action's return at random quantile levels.

    It also has every setting of `Agent`, `ActionValueAgent`, `OffPolicyAgent` and `NoisyAgent`. A
    `network` of your own is called as `QuantileNetwork` is.

    Attributes:
        quantiles: How many levels are drawn for each row, and for its target: the paper's N and N′.
        acting_quantiles: How many evenly spaced levels are averaged for an action's value: the
            paper's K.
        munchausen: Whether targets follow a softmax policy, and add the taken action's scaled
            log-probability to the reward (Vieillard et al., 2020).
        munchausen_weight: That paper's α, the scale.
        munchausen_temperature: That paper's τ, in the units of the rewards.

    Examples:
        >>> agent = purerl.IQN(widths=[8, 8], munchausen=True)
        >>> state = agent.init(jax.random.key(0), purerl.Spec.with_choices(2, obs_shape=(4,)))
        >>> levels = np.array([[0.1, 0.5, 0.9]])
        >>> agent.outputs(state.params, state.spec, np.zeros((5, 4)), levels).shape
        (5, 2, 3)
    """

    learning_rate: Scheduled[NonNegative] = 5e-5
    optimizer: OptimizerFactory = Adam(eps=0.01 / 32)
    quantiles: Static[Count] = 8
    acting_quantiles: Static[Count] = 32
    munchausen: bool = False
    munchausen_weight: Fraction = 0.9
    munchausen_temperature: Positive = 0.03

    task_defaults: ClassVar[TaskDefaults] = {
        "vector": {
            "steps": 100_000,
            "num_envs": 8,
            "agent": {
                "gamma": 0.995,
                "learning_rate": Linear(2e-3, 5e-5, over=1, unit="run"),
                "rollout_length": 4,
                "widths": (64, 64),
                "layer_norm": True,
                "normalize_obs": True,
                "warmup": 5_000,
                "target_period": 100,
                "n_step": 3,
                "dueling": True,
                "acting_quantiles": 16,
                "epsilon": Linear(1, 0.03, over=0.3, unit="run"),
                "noise_span": 64,
            },
        },
        "pixels": pixel_defaults(acting_quantiles=8),
    }

    def make_network(self, spec: Spec) -> nn.Module:
        """Build the `QuantileNetwork`, which gives `[B, A, N]`, or return your own `network`."""
        if self.network is not None:
            return self.network
        torso, stream = split_torso(self.make_torso(spec), 1)
        sigma = self.initial_noise if self.noisy else None
        return QuantileNetwork(torso, stream, spec.choices[0], self.dueling, sigma)

    def init(self, key: Array, spec: Spec) -> OffPolicyState:
        """Return a new train state, whose target network is a copy of the initial parameters."""
        key, noise_key = jax.random.split(key)
        levels = jnp.full((1, self.quantiles), 0.5)
        params = self.init_params(key, spec, self.quantiles, inputs=(levels,))
        collections = modes.state_collections(params)
        return self.state_with_target(params, spec, noise_key, state_collections=collections)

    def loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, targets: Any
    ) -> tuple[Array, Metrics]:
        """Return the quantile Huber loss at random levels, and metrics `td_error [N]` and `q_max`.

        The loss is summed over levels, and is a weighted mean over valid rows. `td_error` is the
        mean distance between a row's quantiles and its TD targets. `targets` is unused.
        """
        keys = jax.random.split(state.noise_key(), 3)
        levels, next_levels = jax.random.uniform(keys[0], (2, len(batch.obs), self.quantiles))
        quantiles = self.outputs(params, state.spec, batch.obs, levels, keys[1])
        taken = pick_vector(quantiles, batch.action)
        returns = jax.lax.stop_gradient(self.returns(params, state, batch, next_levels, keys[2]))
        error = self.quantiles * losses.quantile_huber_error(taken, levels, returns)
        q = masks.rule_out(state.spec, batch.obs, quantiles.mean(axis=-1))
        return losses.weighted_mean(error, batch.weight, batch.valid), {
            "td_error": jnp.abs(returns[:, None] - taken[..., None]).mean(axis=(1, 2)),
            **self.value_metrics(q, batch.valid),
        }

    def returns(
        self, params: PyTree, state: OffPolicyState, batch: Batch, levels: Array, key: Array
    ) -> Array:
        """Return the TD target `[N, M]` at each of `levels [N, M]`. `key` is for noisy layers.

        It bootstraps from the target network's quantiles of the greedy action, which `params` picks
        with `double_q`. With `munchausen` it uses soft quantiles, and adds that bonus to the
        reward.
        """

        def estimate(params: PyTree, obs: Array) -> tuple[Array, Array]:
            quantiles = self.outputs(params, state.spec, obs, levels, key)
            return quantiles, masks.rule_out(state.spec, obs, quantiles.mean(axis=-1))

        following, next_q = estimate(state.target_params, batch.next_obs)
        if self.double_q:
            next_q = estimate(jax.lax.stop_gradient(params), batch.next_obs)[1]
        reward = batch.reward
        if self.munchausen:
            temperature, q = (
                self.munchausen_temperature,
                estimate(state.target_params, batch.obs)[1],
            )
            reward += self.munchausen_weight * losses.munchausen_bonus(q, batch.action, temperature)
            following = losses.soft_quantiles(following, next_q, temperature)
        else:
            following = pick_vector(following, jnp.argmax(next_q, axis=-1))
        return reward[:, None] + batch.discount[:, None] * following

    def _mean_returns(self, state: TrainState, obs: Array, *noise: Array | int) -> Array:
        levels = (np.arange(self.acting_quantiles, dtype=np.float32) + 0.5) / self.acting_quantiles
        return self.outputs(state.params, state.spec, obs, levels[None], *noise).mean(axis=-1)

    def _switches(self) -> dict[str, str]:
        names = "munchausen_weight", "munchausen_temperature"
        return super()._switches() | dict.fromkeys(names, "munchausen")
