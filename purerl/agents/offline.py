"""The base class of agents that learn from a dataset alone, and never from their own actions."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pydantic

from purerl.agents.base import Agent, Mode
from purerl.agents.defaults import TaskDefaults
from purerl.agents.state import (
    TrainState,
    changing_fields,
    seed_from,
    update_key,
    weights,
    with_obs_moments,
)
from purerl.agents.updates import gradient_step
from purerl.distributions import Distribution
from purerl.jax_utils import keeping_types
from purerl.networks import ActionCritic, PolicyHead, modes
from purerl.networks.offline import OfflineNetwork
from purerl.networks.torsos import Activation, split_torso
from purerl.normalizers import RewardRange
from purerl.replay import Replay
from purerl.schedules import Linear
from purerl.settings import Count, Fraction, Static
from purerl.types import Array, Dataset, Metrics, PyTree, Rollout, Spec


def task_defaults(steps: int, rate: float, image_rate: float, **settings: Any) -> TaskDefaults:
    """Return an offline agent's defaults, with learning rates that fall from these to 0."""
    falling = Linear(rate, 0, over=1, unit="run")
    layers = {"learning_rate": falling, "widths": (128, 128), "normalize_obs": True}
    convolutions = {"learning_rate": falling.replace(start=image_rate), "torso": "compact"}
    vectors = {"steps": steps, "agent": layers | settings}
    pixels = {"steps": steps, "agent": convolutions, "eval": {"final_episodes": 30}}
    return {"vector": vectors, "continuous": vectors, "pixels": pixels}


class Logged(NamedTuple):
    """What an offline agent has in place of a replay buffer. Checkpoints leave `data` out."""

    data: Replay


class LoggedBatch(NamedTuple):
    """Logged transitions, each array `[N, ...]`. `discount` includes γ.

    Attributes:
        next_action: The logged action at `next_obs`, which means nothing unless `continues`.
    """

    obs: Array
    action: Array
    reward: Array
    discount: Array
    next_obs: Array
    next_action: Array
    continues: Array
    valid: Array | None = None


class OfflineAgent(Agent):
    """The base of agents that learn from `data`. For them a step is one update.

    A subclass implements `loss(params, state, batch)` for a `LoggedBatch`. A `network` of your own
    has the methods of `OfflineNetwork`.

    Attributes:
        updates_per_round: The updates between two checks for a parameter that is not finite.
        normalize_obs: Standardise observations by the data's moments.
        eval_policy: Whether evaluation takes the `"greedy"` action or a `"sampled"` one.
    """

    abstract = True
    offline: ClassVar[bool] = True
    _builds_normalizer = True

    activation: Activation | None = "relu"
    batch_size: Static[Count] = 256
    updates_per_round: Static[Count] = 10
    normalize_obs: bool = False
    eval_policy: Literal["greedy", "sampled"] = "greedy"

    @property
    def rollout_length(self) -> int:
        """The steps of one round, which is `updates_per_round`."""
        return self.updates_per_round

    def make_network(self, spec: Spec) -> nn.Module:
        """Build the `OfflineNetwork`, or return your own `network`."""
        head = PolicyHead(spec, squash_mean=True)
        return self.network or OfflineNetwork(self.make_torso(spec), head, *self._valuers(spec))

    def init(self, key: Array, spec: Spec) -> TrainState:
        """Return a new train state, whose normalisers `with_data` then fills in."""
        return self._fresh_state(TrainState, key, spec)

    def with_data(self, state: Any, replay: PyTree, data: Dataset) -> tuple[Any, Logged]:
        """Return the state with the data's statistics, and the data to pass to `learn`."""
        state, logged = self._beside(state, data)
        return state, Logged(logged)

    def policy(self, params: PyTree, spec: Spec, obs: Array) -> Distribution:
        """Return the distribution over flat actions for raw observations `[B, ...]`."""
        return modes.apply(self.make_network(spec), params, obs, method="policy")

    def act(
        self, state: Any, obs: Array, key: Array, memory: PyTree = None, mode: Mode = "train"
    ) -> tuple[Array, PyTree, PyTree]:
        """Return actions `[B, ...]`, `memory` unchanged, and no extras.

        They are sampled in `"train"`, and in `"eval"` if `eval_policy` says so; else greedy.
        """
        policy = self.policy(state.params, state.spec, obs)
        sampled = mode == "train" or (mode == "eval" and self.eval_policy == "sampled")
        action = policy.sample(key) if sampled else policy.mode()
        return action.reshape(len(obs), *state.spec.action_shape), memory, None

    def batch_at(self, replay: Logged, index: Array) -> LoggedBatch:
        """Return the transitions that start at the data's rows `index [N]`."""
        data, batch = replay.data, replay.data.get(index, self.gamma)
        return LoggedBatch(*batch[:5], data.action[index + 1, 0], ~data.last[index + 1, 0])

    def learn(
        self, state: Any, replay: Logged, rollout: Rollout, key: Array
    ) -> tuple[Any, Logged, Metrics]:
        """Make `updates_per_round` calls to `update` on uniform batches. `rollout` is not used."""

        def step(fields: dict[str, Any], index: Array) -> tuple[dict[str, Any], Metrics]:
            old = state.replace(**fields, in_learn=True)
            new, metrics = self.update(old, self.batch_at(replay, index))
            return changing_fields(new, True), metrics

        def draw(key: Array) -> Array:
            return replay.data.priorities.sample(key, self.batch_size)[0]

        indices = jax.vmap(draw)(jax.random.split(key, self.updates_per_round))
        fields, metrics = jax.lax.scan(keeping_types(step), changing_fields(state, True), indices)
        return state.replace(**fields), replay, jax.tree.map(jnp.mean, metrics)

    def held_out_metrics(self, state: Any, replay: Logged, index: Array) -> Metrics:
        """Return the loss on the rows `index [N]`, and how far greedy actions are from theirs.

        That is the share of discrete actions that differ, or the RMS error in the range [−1, 1].
        """
        batch = self.batch_at(replay, index)
        action = self.act(state, batch.obs, update_key(state), None, "greedy")[0]
        if state.spec.discrete:
            error = jnp.mean(action != batch.action)
        else:
            error = jnp.sqrt(jnp.mean((action - batch.action) ** 2))
        loss = self.loss(state.params, state.replace(updates=0 * state.updates), batch)[0]
        return {"held_out_loss": loss, "held_out_action_error": error}

    def log_prob(self, params: PyTree, spec: Spec, batch: LoggedBatch) -> Array:
        """Return the policy's log-probabilities `[N]` of the logged actions."""
        policy = self.policy(params, spec, batch.obs)
        return policy.log_prob(batch.action.reshape(policy.mode().shape))

    def _valuers(self, spec: Spec) -> tuple[Any, ...]:
        """Return the network's critics and its state value, as far as it has them."""
        return ()

    def _fresh_state(self, kind: Any, key: Array, spec: Spec, **fields: Any) -> Any:
        action = encode_actions(spec, jnp.zeros((1, *spec.action_shape), spec.action_dtype))
        _, variables = modes.init(self.make_network(spec), key, spec.blank_obs(), action)
        params = with_obs_moments(variables, spec, self.normalize_obs)
        fields |= dict.fromkeys(kind.copies, params)
        collections = modes.state_collections(variables)
        return self.new_state(
            kind, params, spec, seed=seed_from(key), state_collections=collections, **fields
        )

    @classmethod
    def _task_config(
        cls, spec: Spec, given: Mapping[str, Any], steps: int | None
    ) -> dict[str, Any]:
        return super()._task_config(spec, given, steps) | {"num_envs": 1}

    def _track_if_skipped(
        self, old: Any, new: Any, replay: PyTree, rollout: Rollout
    ) -> tuple[Any, PyTree]:
        return new, replay

    def _unused(self, spec: Spec) -> dict[str, str]:
        return super()._unused(spec) | {"exploration_bonus": "an offline agent does not explore"}


class OfflineCriticState(TrainState, kw_only=True):
    """A train state with target networks, and the statistics by which rewards are scaled."""

    copies: ClassVar[tuple[str, ...]] = ("target_params",)

    target_params: PyTree
    reward_moments: RewardRange


class OfflineCriticAgent(OfflineAgent):
    """The base of offline agents with two critics. Rewards are scaled so that returns are near 10.

    Attributes:
        critic_widths: The dense layers of the critics and of any state value; by default `widths`.
        tau: How far each update moves the target networks.
    """

    abstract = True

    critic_widths: Static[tuple[Count, ...] | None] = None
    tau: Annotated[Fraction, pydantic.Field(gt=0)] = 0.02

    def init(self, key: Array, spec: Spec) -> OfflineCriticState:
        """Return a new train state, whose target networks are copies of the initial ones."""
        return self._fresh_state(OfflineCriticState, key, spec, reward_moments=RewardRange.create())

    def with_data(self, state: Any, replay: PyTree, data: Dataset) -> tuple[Any, Logged]:
        """Return the state with the statistics of observations and rewards, and the data."""
        moments = RewardRange.create().update(data.reward, jnp.roll(data.trained_on, 1), None)
        return super().with_data(state.replace(reward_moments=moments), replay, data)

    def reward_unit(self, state: OfflineCriticState) -> Array:
        """Return the scalar that rewards are divided by: a tenth of the largest likely return."""
        return state.reward_moments.unit(self.gamma)

    def q(self, params: PyTree, spec: Spec, obs: Array, action: Array) -> Array:
        """Return each critic's scaled values `[2, B]` of observations and actions `[B, ...]`."""
        network = self.make_network(spec)
        return modes.apply(network, params, obs, encode_actions(spec, action), method="q")

    def values(self, state: OfflineCriticState, obs: Array, memory: PyTree = None) -> Array:
        """Return the critics' least value `[B]` of the greedy action, in the rewards' own units."""
        action = self.policy(state.params, state.spec, obs).mode()
        return self.q(state.params, state.spec, obs, action).min(axis=0) * self.reward_unit(state)

    def update(self, state: OfflineCriticState, batch: LoggedBatch) -> tuple[Any, Metrics]:
        """Take one gradient step on a batch `[N, ...]`, and move the target networks by `tau`."""
        new, metrics = gradient_step(self, state, batch)
        moved = optax.incremental_update(weights(new), weights(new, new.target_params), self.tau)
        return new.replace(target_params=modes.combine(moved, new.params)), metrics

    def _valuers(self, spec: Spec) -> tuple[Any, ...]:
        return (tuple(ActionCritic(*self._critic_torso(spec)) for _ in range(2)),)

    def _critic_torso(self, spec: Spec) -> tuple[nn.Module, nn.Module]:
        torso, layers = split_torso(self.make_torso(spec))
        return torso, layers.clone(widths=self.critic_widths or layers.widths)

    def _unused(self, spec: Spec) -> dict[str, str]:
        unused = super()._unused(spec)
        return unused if self.network is None else unused | {"critic_widths": unused["torso"]}


def encode_actions(spec: Spec, action: Array) -> Array:
    """Return actions `[B, ...]` as a critic's input `[B, D]`, with discrete ones one-hot."""
    flat = action.reshape(len(action), math.prod(spec.action_shape))
    if not spec.discrete:
        return flat
    return jnp.hstack([jax.nn.one_hot(flat[:, i], n) for i, n in enumerate(spec.choices)])
