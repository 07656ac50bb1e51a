"""CrossQ (Bhatt et al., 2024): SAC with batch normalisation in place of a target network."""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp

from purerl.agents.continuous import squared_critic_loss
from purerl.agents.defaults import TaskDefaults
from purerl.agents.off_policy import OffPolicyState
from purerl.agents.sac import SAC
from purerl.networks import SoftActorCritic
from purerl.networks.heads import Chain
from purerl.networks.torsos import MLP, RenormMLP
from purerl.optimizers import Adam, OptimizerFactory
from purerl.schedules import Linear, Scheduled
from purerl.settings import Count, NonNegative, SettingError, Static, Whole
from purerl.types import Array, Batch, PyTree, Spec


class NoTargetState(OffPolicyState):
    """An off-policy train state without a target network: `target_params` is None."""

    copies: ClassVar[tuple[str, ...]] = ()


class CrossQ(SAC):
    """SAC with batch renormalisation in place of a target network.

    The critics evaluate current and next transitions in one pass, so the batch statistics cover
    both. It has every setting of `SAC`. The dense layers of the policy and of the critics have
    `BatchRenorm`. Modules of your own must bring their own normalisation.

    Attributes:
        renorm_warmup: Updates of plain batch normalisation, before renormalisation begins.

    Examples:
        >>> agent, spec = purerl.CrossQ(widths=[8]), purerl.envs.make("Pendulum-v1").spec
        >>> jax.eval_shape(lambda: agent.init(jax.random.key(0), spec)).target_params is None
        True
    """

    _takes_choices: ClassVar[bool] = False
    _takes_cell: ClassVar[bool] = False

    learning_rate: Scheduled[NonNegative] = 1e-3
    optimizer: OptimizerFactory = Adam(b1=0.5)
    critic_widths: Static[tuple[Count, ...] | None] = (2048, 2048)
    policy_delay: Static[Count] = 3
    renorm_warmup: Static[Whole] = 100_000

    task_defaults: ClassVar[TaskDefaults] = {
        "continuous": {
            "steps": 100_000,
            "num_envs": 8,
            "agent": {
                "learning_rate": Linear(2e-3, 3e-4, over=1, unit="run"),
                "rollout_length": 2,
                "widths": (128, 128),
                "critic_widths": (128, 128),
                "normalize_obs": True,
                "warmup": 4_000,
                "warmup_span": 64,
                "n_step": 3,
                "batch_size": 128,
                "updates_per_step": 0.5,
                "initial_temperature": 0.2,
                "renorm_warmup": 5_000,
            },
        },
        "pixels": {
            "steps": 500_000,
            "num_envs": 8,
            "agent": {
                "critic_widths": (512, 512),
                "warmup": 5_000,
                "batch_size": 128,
                "updates_per_step": 0.25,
                "n_step": 3,
                "initial_temperature": 0.1,
            },
            "eval": {"final_episodes": 30},
        },
    }

    def validate(self) -> None:
        """Raise a `SettingError` for the torso `simba`, which has no batch normalisation."""
        super().validate()
        if self.torso == "simba":
            raise SettingError("torso", "cannot be simba, since CrossQ normalises by the batch.")

    def make_network(self, spec: Spec) -> Any:
        """Build a `SoftActorCritic` with batch renormalisation, or return your own `network`."""
        if self.network is not None:
            return self.network
        torso = self._policy_torso(spec, lambda seen: Chain(*self._split_torso(seen, None)))
        return SoftActorCritic(torso, self._head(spec), self._critics(spec))

    def init(self, key: Array, spec: Spec) -> OffPolicyState:
        """Return SAC's initial train state without a target network."""
        return NoTargetState(**vars(super().init(key, spec).replace(target_params=None)))

    def critic_loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, next_action: Array, bonus: Array
    ) -> tuple[Array, Array]:
        """Return the critics' loss, and each row's absolute TD error `[N]`, averaged over critics.

        The loss is half the squared TD error, summed over critics, as a weighted mean over valid
        rows. It bootstraps from the online critics' minimum at `next_action`, plus the entropy
        `bonus`. One pass covers current and next pairs, so that they share batch statistics.
        """
        obs = jnp.concatenate([batch.obs, batch.next_obs])
        action = jnp.concatenate([batch.action.reshape(next_action.shape), next_action])
        q, next_q = jnp.split(self.q(params, state.spec, obs, action), 2, axis=1)
        return squared_critic_loss(q, batch, next_q.min(axis=0) + bonus)

    def _split_torso(self, spec: Spec, widths: tuple[int, ...] | None) -> tuple[nn.Module, MLP]:
        torso, layers = super()._split_torso(spec, widths)
        return torso, layers.like(RenormMLP, layers.widths, warmup=self.renorm_warmup)

    def _unused(self, spec: Spec) -> dict[str, str]:
        unused = super()._unused(spec)
        if self.network is not None:
            unused["renorm_warmup"] = unused["torso"]
        return unused | dict.fromkeys(("tau", "target_period"), "CrossQ has no target network")
