"""Rainbow (Hessel et al., 2018): distributions of returns, and noisy layers in place of ε."""

from typing import Annotated, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import pydantic

from purerl import losses, masks
from purerl.agents.defaults import TaskDefaults
from purerl.agents.off_policy import OffPolicyState
from purerl.agents.q_learning import NoisyAgent, pixel_defaults
from purerl.agents.reward_range import RewardRangeAgent, RewardRangeState
from purerl.agents.state import TrainState
from purerl.networks import DistributionalQNetwork, modes
from purerl.networks.heads import CategoricalQNetwork
from purerl.networks.torsos import split_torso
from purerl.normalizers import RewardRange
from purerl.optimizers import Adam, OptimizerFactory
from purerl.schedules import Linear, Scheduled
from purerl.settings import Count, Fraction, NonNegative, Real, SettingError, Static
from purerl.types import Array, Batch, Metrics, PyTree, Spec


class Rainbow(NoisyAgent, RewardRangeAgent):
    """Categorical Q-learning (Bellemare et al., 2017), with n-step returns and priorities.

    It also has every setting of `Agent`, `ActionValueAgent`, `OffPolicyAgent` and `NoisyAgent`.
    Without noisy layers, the streams share the torso's dense layers, as DQN's do. A `network` of
    your own is called as `DistributionalQNetwork` is, and brings its own noise and streams.

    Attributes:
        atoms: The number of returns in the support, evenly spaced from `min_return` to
            `max_return`. The true discounted returns have to lie between those. An end that is None
            is estimated from the rewards so far and γ.

    Examples:
        >>> agent = purerl.Rainbow(atoms=5, min_return=-10, max_return=10)
        >>> agent.support(state=None).tolist()  # with both ends fixed, no state is needed
        [-10.0, -5.0, 0.0, 5.0, 10.0]
    """

    learning_rate: Scheduled[NonNegative] = 6.25e-5
    optimizer: OptimizerFactory = Adam(eps=1.5e-4)
    epsilon: Scheduled[Fraction] = 0.0
    n_step: Static[Scheduled[Count]] = 3
    prioritized: bool = True
    alpha: Scheduled[Fraction] = 0.5
    atoms: Static[Annotated[Count, pydantic.Field(ge=2)]] = 51
    min_return: Real | None = None
    max_return: Real | None = None
    noisy: bool = True
    double_q: bool = True
    dueling: bool = True

    task_defaults: ClassVar[TaskDefaults] = {
        "vector": {
            "steps": 100_000,
            "num_envs": 16,
            "agent": {
                "learning_rate": Linear(2e-3, 1e-4, over=1, unit="run"),
                "optimizer": Adam(eps=1e-5),
                "rollout_length": 4,
                "widths": (64, 64),
                "layer_norm": True,
                "normalize_obs": True,
                "warmup": 5_000,
                # Noisy layers alone only dither.
                "epsilon": Linear(1, 0.03, over=0.3, unit="run"),
                "noise_span": 64,
                "updates_per_step": 0.125,
                "target_period": 250,
                "n_step": 8,
                "beta": Linear(0.4, 1, over=1, unit="run"),
            },
        },
        "pixels": pixel_defaults(
            max_grad_norm=10,
            beta=Linear(0.4, 1, over=1, unit="run"),
            initial_noise=0.1,  # this and the next as in DeepMind's dqn_zoo
            eval_noise=True,
        ),
    }

    def validate(self) -> None:
        """Raise a `SettingError` if both ends are set and `max_return <= min_return`."""
        super().validate()
        low, high = self.min_return, self.max_return
        if isinstance(low, float) and isinstance(high, float) and low >= high:
            raise SettingError("max_return", f"should be above min_return, {low:g}, not {high:g}.")

    def support(self, state: Any) -> Array:
        """Return the support `[atoms]` of the return distribution: its evenly spaced values.

        They span `min_return` to `max_return`. An end that is None comes from the rewards seen so
        far.
        """
        low: Any = self.min_return
        high: Any = self.max_return
        if low is None or high is None:
            least, greatest = state.reward_moments.returns(self.gamma)
            span = greatest - least
            # A fixed end may lie beyond the estimate of the other end.
            if low is None:
                low = least if high is None else jnp.where(least < high, least, high - span)
            if high is None:
                high = jnp.where(greatest > low, greatest, low + span)
        return jnp.linspace(low, high, self.atoms)

    def make_network(self, spec: Spec) -> nn.Module:
        """Build the network of logits `[B, A, atoms]`, noisy or plain, or return your own."""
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
        """Return a new train state, whose target network is a copy of the initial parameters.

        It tracks the rewards' range too, unless both ends of the support are fixed.
        """
        key, noise_key = jax.random.split(key)
        params = self.init_params(key, spec, self.atoms)
        collections = modes.state_collections(params)
        state = self.state_with_target(params, spec, noise_key, state_collections=collections)
        moments = RewardRange.create() if self._estimates_support else None
        return RewardRangeState(**vars(state), reward_moments=moments)

    def loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, targets: Any
    ) -> tuple[Array, Metrics]:
        """Return C51's KL loss as a weighted mean over valid rows, and metrics.

        `td_error [N]` is each row's KL from the target network's projected distribution. With
        `double_q`, `params` picks the next action. `targets` is unused.
        """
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
            masks.rule_out(state.spec, batch.next_obs, self._means(state, chooser)),
            self.support(state),
        )
        loss = losses.weighted_mean(error, batch.weight, batch.valid)
        q = masks.rule_out(state.spec, batch.obs, self._means(state, logits))
        return loss, {"td_error": error, **self.value_metrics(q, batch.valid)}

    def _mean_returns(self, state: TrainState, obs: Array, *noise: Array | int) -> Array:
        return self._means(state, self.outputs(state.params, state.spec, obs, *noise))

    @property
    def _estimates_support(self) -> bool:
        return self.min_return is None or self.max_return is None

    def _means(self, state: TrainState, logits: Array) -> Array:
        return jnp.sum(jax.nn.softmax(logits) * self.support(state), axis=-1)
