"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from purerl import losses
from purerl.agents.off_policy import OffPolicyState
from purerl.agents.sac import SAC
from purerl.errors import InputError
from purerl.networks import QuantileActorCritic
from purerl.settings import Count, SettingError, Static, Whole
from purerl.types import Array, Batch, PyTree, Spec


class TQC(SAC):
    """SAC whose critics learn quantiles of the return, and whose targets leave out the highest.

    It acts and learns as `SAC` does, and has every setting of that. A `network` of your own has
    the methods of `QuantileActorCritic`, and each of your `critic_networks` gives `[B, quantiles]`.

    Attributes:
        quantiles: How many quantiles each critic estimates, at evenly spaced levels.
        dropped_quantiles: The target drops this many of the highest pooled quantiles per critic.

    Examples:
        >>> agent, spec = purerl.TQC(quantiles=10), purerl.envs.make("Pendulum-v1").spec
        >>> state = jax.eval_shape(lambda: agent.init(jax.random.key(0), spec))
        >>> obs, action = np.zeros((5, 3)), np.zeros((5, 1))
        >>> quantiles = lambda params: agent.return_quantiles(params, spec, obs, action)
        >>> jax.eval_shape(quantiles, state.params).shape
        (2, 5, 10)
    """

    _takes_choices: ClassVar[bool] = False

    quantiles: Static[Count] = 25
    dropped_quantiles: Static[Whole] = 2

    def validate(self) -> None:
        """Raise a `SettingError` unless `dropped_quantiles` is below `quantiles`."""
        super().validate()
        if self.dropped_quantiles >= self.quantiles:
            problem = f"should be below quantiles, {self.quantiles}, not {self.dropped_quantiles}."
            raise SettingError("dropped_quantiles", problem)

    def make_network(self, spec: Spec) -> Any:
        """Build the `QuantileActorCritic`, or return your own `network`."""
        if self.network is not None:
            return self.network
        critics = self._critics(spec, self.quantiles)
        return QuantileActorCritic(self._policy_torso(spec), self._head(spec), critics)

    def return_quantiles(self, params: PyTree, spec: Spec, obs: Array, action: Array) -> Array:
        """Return the critics' quantiles `[critics, B, quantiles]` for observations and actions.

        Any other shape raises an `InputError`.
        """
        quantiles = self._apply(params, spec, "q", obs, action)
        if quantiles.shape[1:] != (wanted := (len(obs), self.quantiles)):
            raise InputError(f"A critic should give shape {wanted}, not {quantiles.shape[1:]}.")
        return quantiles

    def q(self, params: PyTree, spec: Spec, obs: Array, action: Array) -> Array:
        """Return each critic's mean over its quantiles, `[critics, B]`."""
        return self.return_quantiles(params, spec, obs, action).mean(axis=-1)

    def critic_loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, next_action: Array, bonus: Array
    ) -> tuple[Array, Array]:
        """Return the quantile Huber loss, and the absolute TD error `[N]` of each row's mean.

        The loss is a weighted mean over valid rows. It bootstraps from the target critics' pooled
        quantiles at `next_action`, without the `dropped_quantiles` highest per critic, plus the
        entropy `bonus`.
        """
        following = self.return_quantiles(
            state.target_params, state.spec, batch.next_obs, next_action
        )
        kept = len(following) * (self.quantiles - self.dropped_quantiles)
        lowest = -jax.lax.top_k(-jnp.hstack(following), kept)[0]
        returns = batch.reward[:, None] + batch.discount[:, None] * (lowest + bonus[:, None])

        critics = self.return_quantiles(params, state.spec, batch.obs, batch.action)
        levels = np.tile((np.arange(self.quantiles) + 0.5) / self.quantiles, len(critics))
        errors = losses.quantile_huber_error(jnp.hstack(critics), jnp.float32(levels), returns)
        distance = jnp.abs(returns.mean(axis=-1) - critics.mean(axis=-1)).mean(axis=0)
        return losses.weighted_mean(errors, batch.weight, batch.valid), distance

    def _combine_critics(self, q: Array) -> Array:
        return q.mean(axis=0)  # the targets are pessimistic already
