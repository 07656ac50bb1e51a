"""The base class of SAC, TD3 and their relatives, which train a policy through Q-value critics."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import pydantic

from purerl import losses, masks
from purerl.agents.base import Network, refuse_unbounded
from purerl.agents.contract import overrides
from purerl.agents.exploration import pink_noise
from purerl.agents.off_policy import OffPolicyAgent
from purerl.agents.state import TrainState, with_obs_moments
from purerl.distributions import Categorical, kl_divergence
from purerl.jax_utils import masked_mean
from purerl.networks import ActionCritic, modes
from purerl.networks.nnx import FromNNX, as_linen
from purerl.networks.torsos import MLP, split_torso
from purerl.schedules import Scheduled
from purerl.settings import Count, Fraction, NonNegative, SettingError, Static
from purerl.types import Array, Batch, Metrics, PyTree, Spec


def _refuse_duplicates(critics: Any) -> Any:
    """Return `critics`, or raise if one NNX module is listed twice, as its weights would repeat."""
    listed = critics if isinstance(critics, tuple | list) else ()
    with_weights = [id(critic) for critic in listed if as_linen(critic) is not critic]
    if len(set(with_weights)) < len(with_weights):
        raise SettingError("", "has one NNX module twice. Build each from a seed of its own.")
    return critics


Critics = Annotated[
    tuple[Network, ...], pydantic.Field(min_length=1), pydantic.BeforeValidator(_refuse_duplicates)
]


class ActionCriticAgent(OffPolicyAgent):
    """The base of SAC and TD3, for continuous actions between bounds.

    Attributes:
        num_critics: The number of critics, which share no parameters.
        critic_widths: The widths of the critics' dense layers; by default `widths`.
        critic_networks: Flax modules of your own, usually two, each from observations `[B, ...]`
            and flat actions `[B, D]` to values `[B]` or `[B, 1]`.
        policy_delay: Everything but the critics is updated only once in this many updates.
        warmup_span: The warm-up's random actions are correlated over this many steps.
        normalize_obs: Standardise observations by their running moments. These are stored with the
            parameters, so the target network has its own.
        anchor_weight: The weight of the greedy action's squared distance from that of the policy
            that the run started with, beside values whose mean size is 1 (Fujimoto and Gu, 2021).
    """

    abstract = True
    _builds_normalizer = True
    _takes_choices: ClassVar[bool] = False

    learning_rate: Scheduled[NonNegative] = 3e-4
    widths: Static[tuple[Count, ...] | None] = (256, 256)
    batch_size: Static[Scheduled[Count]] = 256
    updates_per_step: Static[Scheduled[NonNegative]] = 1.0
    target_period: Scheduled[Count] = 1
    tau: Annotated[Fraction, pydantic.Field(gt=0)] = 0.005
    num_critics: Static[Count] = 2
    critic_widths: Static[tuple[Count, ...] | None] = None
    critic_networks: Critics | None = None
    policy_delay: Static[Count] = 1
    warmup_span: Static[Count] = 1
    normalize_obs: bool = False
    anchor_weight: Scheduled[NonNegative] | None = None

    def validate(self) -> None:
        """Raise a `SettingError` if both `critic_networks` and `network` are given."""
        super().validate()
        if self.critic_networks and self.network is not None:
            raise SettingError(
                "critic_networks", "cannot be given with network, which has its own."
            )

    def check(self, spec: Spec, num_envs: int) -> None:
        """Raise an `InputError` if the actions are unbounded, or discrete for an agent not SAC."""
        if not (self._takes_choices and spec.bounded.all()):
            refuse_unbounded(self, spec)
        super().check(spec, num_envs)

    def make_network(self, spec: Spec) -> Any:
        """Build the actor-critic module, which has the methods `policy` and `q`."""
        raise NotImplementedError

    def policy(self, params: PyTree, spec: Spec, obs: Array) -> Any:
        """Return the action distribution for raw observations `[B, ...]`; for TD3, the actions."""
        chex.assert_shape(obs, (None, *spec.obs_shape))
        return self._apply(params, spec, "policy", obs)

    def q(self, params: PyTree, spec: Spec, obs: Array, action: Array) -> Array:
        """Return each critic's values `[critics, B]` of observations and actions `[B, ...]`."""
        return self._apply(params, spec, "q", obs, action)

    def features(self, state: TrainState, obs: Array) -> Array:
        """Return the output `[B, F]` of the policy's torso for raw observations `[B, ...]`."""
        state, obs, _ = self._recall(state, obs, None)
        obs, _ = masks.split(state.spec, obs)
        return modes.features(self._network(state.spec), state.params["network"], obs)

    def _loss(self, params: PyTree, state: Any, *batch: Any) -> tuple[Array, Metrics]:
        loss, metrics = super()._loss(params, state, *batch)
        if self.anchor_weight is None:
            return loss, metrics
        spec, obs, valid = state.spec, batch[0].obs, batch[0].valid
        policies = [self.policy(each, spec, obs) for each in (state.anchor, params)]
        then, now = (x.mode() if hasattr(x, "mode") else x for x in policies)
        drift = masked_mean(jnp.square(now - then)[:, len(spec.choices) :].sum(axis=-1), valid)
        if spec.choices:
            drift += masked_mean(kl_divergence(*(Categorical(x.logits) for x in policies)), valid)
        q = jax.lax.stop_gradient(self.q(params, spec, obs, batch[0].action))
        weight = self.now(self.anchor_weight, state) * masked_mean(jnp.abs(q).mean(axis=0), valid)
        return loss + weight * drift, metrics | {"anchor_drift": drift}

    def _first_q(self, params: PyTree, spec: Spec, obs: Array, action: Array) -> Array:
        """Return the first critic's values `[B]`. The others run only if user code is involved."""
        if self.network is not None or self.per_group or overrides(self, "q", "make_network"):
            return self.q(params, spec, obs, action)[0]
        network = self.make_network(spec)
        first = network.clone(critics=network.critics[:1])
        return modes.apply(first, params["network"], obs, action, method="q")[0]

    def _apply(self, params: PyTree, spec: Spec, method: str, obs: Array, *action: Array) -> Any:
        obs, _ = masks.split(spec, obs)
        return modes.apply(self._network(spec), params["network"], obs, *action, method=method)

    def _critics(self, spec: Spec, quantiles: int | None = None) -> tuple[nn.Module, ...]:
        if self.critic_networks:
            return tuple(critic.clone() for critic in self.critic_networks)
        parts = (self._split_torso(spec, self.critic_widths) for _ in range(self.num_critics))
        return tuple(ActionCritic(*each, quantiles) for each in parts)

    def _split_torso(self, spec: Spec, widths: tuple[int, ...] | None) -> tuple[nn.Module, MLP]:
        """Split a new torso into its front and its dense layers, resized to `widths` if given."""
        torso, layers = split_torso(self.make_torso(spec))
        return torso, layers if widths is None else layers.clone(widths=widths)

    def _fresh_state(self, key: Array, spec: Spec, **more: Array) -> Any:
        key, noise_key = jax.random.split(key)
        network = as_linen(self._network(spec))
        method = "policy" if isinstance(network, FromNNX) else None  # it needs no __call__
        _, variables = modes.init(network, key, spec.seen.blank_obs(), method=method)
        if self.policy_delay > 1 and "'critics" not in str(jax.tree.structure(variables)):
            problem = "needs your network to hold its critics under the name critics, or else be 1."
            raise SettingError("agent.policy_delay", problem)
        collections = modes.state_collections(variables)
        params = {"network": with_obs_moments(variables, spec, self.normalize_obs), **more}
        return self.state_with_target(params, spec, noise_key, state_collections=collections)

    def _after_warmup(self, state: TrainState, action: Array, key: Array) -> Array:
        """Return `action [B, D]`, or in the warm-up random actions that are uniform in [−1, 1].

        Those are correlated over `warmup_span` steps.
        """
        noise = pink_noise(state, key, action.shape, self.warmup_span)
        return jnp.where(self.warming_up(state), jax.lax.erf(noise / 2**0.5), action)

    def _delayed_loss(self, state: TrainState, policy_loss: Callable[[], Array]) -> Array:
        """Return `policy_loss()` once in `policy_delay` updates; else skip it and return 0."""
        if self.policy_delay == 1:
            return policy_loss()
        due = state.updates % self.policy_delay == 0
        return modes.when(due, lambda: policy_loss().astype(jnp.float32))

    @property
    def _hides_critic_parts(self) -> bool:
        own = self.network is not None or overrides(self, "make_network")
        return not (own or getattr(self, "cell", None))  # the policy reads an encoder too

    @property
    def _delays(self) -> dict[str, int]:
        return {"critics": 1, "rest": self.policy_delay}

    def _unused(self, spec: Spec) -> dict[str, str]:
        unused, names = super()._unused(spec), ("num_critics", "critic_widths")
        if self.network is not None:
            return unused | dict.fromkeys(names, unused["torso"])
        own = names if self.critic_networks else ()
        return unused | dict.fromkeys(own, "agent.critic_networks are modules of your own")


def squared_critic_loss(q: Array, batch: Batch, next_value: Array) -> tuple[Array, Array]:
    """Return half the squared TD error, summed over critics, and each row's mean abs error `[N]`.

    `q` is `[critics, N]`, and its target is `batch.reward + batch.discount * next_value`. The loss
    is a weighted mean over valid rows.
    """
    chex.assert_equal_shape([batch.reward, batch.discount, next_value])
    errors = jax.lax.stop_gradient(batch.reward + batch.discount * next_value) - q
    loss = losses.weighted_mean(jnp.sum(errors**2, axis=0) / 2, batch.weight, batch.valid)
    return loss, jnp.abs(errors).mean(axis=0)
