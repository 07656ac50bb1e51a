"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purerl import losses
from purerl.agents.off_policy import OffPolicyState
from purerl.agents.sac import SAC
from purerl.errors import InputError
from purerl.networks import PolicyHead, QuantileActorCritic
from purerl.settings import Count, SettingError, Static, Whole
from purerl.types import Array, Batch, PyTree, Spec


class TQC(SAC):
    """SAC whose critics learn quantiles of the return, and whose targets leave out the highest.

    It acts and learns as `SAC` does, and has every setting of that. A `network` of your own has
    the methods of `QuantileActorCritic`, and each of your `critic_networks` gives `[B, quantiles]`.

    Attributes:
        quantiles: Of each critic, at evenly spaced levels.
        dropped_quantiles: For each critic, so many of all the critics' highest are left out.
    """

    quantiles: Static[Count] = 25
    dropped_quantiles: Static[Whole] = 2

    def validate(self) -> None:
        """Refuse to drop every quantile."""
        super().validate()
        if self.dropped_quantiles >= self.quantiles:
            problem = f"should be below quantiles, {self.quantiles}, not {self.dropped_quantiles}."
            raise SettingError("dropped_quantiles", problem)

    def make_network(self, spec: Spec) -> Any:
        """The `QuantileActorCritic`, or your own `network`."""
        if self.network is not None:
            return self.network
        critics = self._critics(spec, self.quantiles)
        return QuantileActorCritic(self.make_torso(spec), PolicyHead(spec, "state"), critics)

    def return_quantiles(self, params: PyTree, spec: Spec, obs: Array, action: Array) -> Array:
        """Of each observation and action `[B, ...]`, as `[critics, B, quantiles]`."""
        quantiles = self._apply(params, spec, "q", obs, action)
        if quantiles.shape[1:] != (wanted := (len(obs), self.quantiles)):
            raise InputError(f"A critic should give shape {wanted}, not {quantiles.shape[1:]}.")
        return quantiles

    def q(self, params: PyTree, spec: Spec, obs: Array, action: Array) -> Array:
        """Each critic's mean return of each observation and action, as `[critics, B]`."""
        return self.return_quantiles(params, spec, obs, action).mean(axis=-1)

    def critic_loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, next_action: Array, bonus: Array
    ) -> tuple[Array, Array]:
        """The quantile Huber loss against the target critics' pooled lower quantiles, and each
        row's absolute error `[N]` in the mean.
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

    def _pooled(self, q: Array) -> Array:
        return q.mean(axis=0)  # the targets are pessimistic already
