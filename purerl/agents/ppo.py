"""Proximal policy optimisation (Schulman et al., 2017) with generalised advantage estimation."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from purerl import losses
from purerl.agents.defaults import TaskDefaults
from purerl.agents.on_policy import OnPolicyState, log_prob_of_batch
from purerl.agents.self_play import SelfPlayAgent
from purerl.agents.updates import run_epochs
from purerl.jax_utils import flatten_time, masked_mean, total
from purerl.networks import RecurrentActorCritic
from purerl.networks.recurrent import Cell, blank_state, build_cell
from purerl.optimizers import Adam, OptimizerFactory
from purerl.schedules import Linear, Scheduled
from purerl.settings import Count, Fraction, NonNegative, Positive, Static
from purerl.types import Array, Metrics, PolicyBatch, PyTree, Rollout, Spec


class PPO(SelfPlayAgent):
    """Proximal policy optimisation: epochs of clipped policy-gradient steps on each rollout.

    It acts as every actor-critic does: it samples from `policy`, and keeps each action's
    `log_prob` and the state's `value`. It also has every setting of `Agent`, `ActorCriticAgent` and
    `SelfPlayAgent`.

    Attributes:
        rollout_length: Steps that each environment takes between rounds of learning.
        batch_size: The most rows in a minibatch. A rollout is split into equal ones.
        clip_range: The probability ratio is clipped to 1 ± this.
        value_clip_range: How far a value may move from its old estimate before it is clipped; None
            for no clipping.
        max_kl: A round's updates stop at the first minibatch whose approximate KL is above this.
        cell: A recurrent cell between each torso and its head, or None. Gradients then flow through
            a whole rollout, so a minibatch is a subset of the environments. A `network` of your own
            is called as `RecurrentActorCritic` is.
        memory_size: The number of hidden units in each cell.

    Examples:
        >>> agent = purerl.PPO(widths=[8], clip_range=0.1)
        >>> state = agent.init(jax.random.key(0), purerl.Spec.with_choices(2, obs_shape=(4,)))
        >>> policy, value = agent.policy(state, np.zeros((5, 4)))
        >>> policy.logits.shape, value.shape
        ((5, 2), (5,))
    """

    max_lag: ClassVar[int] = 1

    learning_rate: Scheduled[NonNegative] = 3e-4
    optimizer: OptimizerFactory = Adam(eps=1e-5)
    lam: Fraction = 0.95
    normalize_advantages: bool = True
    rollout_length: Static[Count] = 128
    epochs: Static[Count] = 4
    batch_size: Static[Count] = 256
    clip_range: Scheduled[NonNegative] = 0.2
    value_clip_range: Positive | None = None
    max_kl: Positive | None = None
    cell: Cell | None = None
    memory_size: Static[Count] = 64

    task_defaults: ClassVar[TaskDefaults] = {
        "vector": {
            "steps": 500_000,
            "num_envs": 32,
            "agent": {
                "learning_rate": Linear(1e-3, 0, over=1, unit="run"),
                "normalize_obs": True,
                "normalize_rewards": True,
                "rollout_length": 64,
                "epochs": 8,
                "batch_size": 256,
                "entropy_weight": 0.01,
            },
        },
        "continuous": {
            "steps": 500_000,
            "num_envs": 16,
            "agent": {
                "learning_rate": Linear(1e-3, 0, over=1, unit="run"),
                "initial_std": 0.6,  # with 1, HalfCheetah often settles for running on its back
                "normalize_obs": True,
                "normalize_rewards": True,
                "rollout_length": 64,
                "epochs": 8,
                "batch_size": 256,
            },
        },
        "pixels": {
            "steps": 5_000_000,
            "num_envs": 32,
            "log_every": 10_000,
            "agent": {
                "torso": "compact",
                "learning_rate": Linear(6e-4, 0, over=1, unit="run"),
                "entropy_weight": 0.01,
                "rollout_length": 64,
                "epochs": 2,
                "batch_size": 256,
                # A greedy policy can fail to serve, and wait out the time limit.
                "eval_policy": "sampled",
            },
            "eval": {"final_episodes": 30},
        },
    }

    def init_memory(self, spec: Spec, num_envs: int) -> PyTree:
        """Return each cell's all-zero recurrent state `[B, memory_size]`, or None with no cell."""
        return self.cell and tuple(blank_state(cell, num_envs) for cell in self._cells(spec))

    def make_network(self, spec: Spec) -> nn.Module:
        """Build the `ActorCritic` or `RecurrentActorCritic`, or return your own `network`."""
        if self.network is not None or not self.cell:
            return super().make_network(spec)
        torsos, head = self.make_parts(spec)
        return RecurrentActorCritic(torsos, self._cells(spec), head)

    def improve(
        self, state: OnPolicyState, batch: PolicyBatch, key: Array
    ) -> tuple[OnPolicyState, Metrics]:
        """Run `epochs` passes of `update` over shuffled minibatches of a batch `[N, ...]`.

        With `max_kl`, the first update that exceeds it and all later ones are discarded. Returns
        the new state and mean metrics.
        """

        def within_kl_limit(metrics: Metrics, count: Array) -> Array:
            excess = metrics["approx_kl"] - jnp.asarray(self.max_kl)
            return total(excess * count, state.axis) <= 0

        should_continue = None if self.max_kl is None else within_kl_limit
        return run_epochs(self, state, batch, key, self.epochs, self.batch_size, should_continue)

    def policy_loss(
        self, state: OnPolicyState, batch: PolicyBatch, log_prob: Array
    ) -> tuple[Array, Metrics]:
        """Return the clipped surrogate loss and metrics, given current log-probabilities `[N]`.

        The metrics are `approx_kl` and `clip_fraction`. With a lag, it clips around the proximal
        policy, and weights the advantages by importance.
        """
        clip_range = self.now(self.clip_range, state)
        proximal, advantage = batch.log_prob, batch.advantage
        if batch.proximal_log_prob is not None:  # with a lag: see `refresh_rollout`
            proximal = batch.proximal_log_prob
            advantage *= jnp.exp(proximal - batch.log_prob)  # the importance weight
        loss = losses.clipped_surrogate_loss(log_prob, proximal, advantage, clip_range, batch.valid)
        log_ratio = log_prob - proximal
        change = jnp.expm1(log_ratio)  # ratio − 1, a zero-mean control variate for the KL
        return loss, {
            "approx_kl": masked_mean(change - log_ratio, batch.valid),  # unbiased, never negative
            "clip_fraction": masked_mean(jnp.abs(change) > clip_range, batch.valid),
        }

    def value_loss(self, state: OnPolicyState, batch: PolicyBatch, value: Array) -> Array:
        """Return the mean over valid rows of `(value [N] − batch.target)²`.

        With `value_clip_range`, each row takes the larger of that and the squared error of the
        value clipped to within that range of `batch.value`.
        """
        clip_range = self.value_clip_range
        return losses.value_loss(value, batch.target, batch.value, clip_range, batch.valid)

    def refresh_rollout(self, state: OnPolicyState, rollout: Rollout) -> Rollout:
        """Recompute a lagged rollout's values `[T, B]`, and add the current log-probabilities.

        The loss then clips around the current policy. Clipping around the older policy that acted
        would undo much of the last round's progress (Hilton et al., 2021).
        """
        steps = rollout.transitions()
        rows = flatten_time(steps._replace(extras=None))
        policy, value = self.policy(state, rows.obs, rollout.memory, rows.valid)
        fresh = {"value": value, "proximal_log_prob": log_prob_of_batch(state, policy, rows)}
        fresh = {name: array.reshape(steps.valid.shape) for name, array in fresh.items()}
        return rollout._replace(extras=rollout.extras | fresh)

    def _cells(self, spec: Spec) -> tuple[nn.RNNCellBase, ...]:
        return tuple(build_cell(self.cell, self.memory_size) for _ in range(self.torso_count(spec)))

    def _switches(self) -> dict[str, str]:
        return super()._switches() | {"memory_size": "cell"}

    def _unused(self, spec: Spec) -> dict[str, str]:
        unused = super()._unused(spec)
        if self.cell and self.network is not None:
            del unused["shared_torso"]  # it also sets the number of recurrent states
        return unused
