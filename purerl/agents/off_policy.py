"""The base class of agents with a replay buffer and a target network, and their update loop."""

import math
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import pydantic

from purerl.agents import vitals
from purerl.agents.base import Agent
from purerl.agents.contract import overrides
from purerl.agents.state import TrainState, changing_fields, update_key
from purerl.agents.updates import gradient_step, keep_network_state
from purerl.errors import InputError
from purerl.jax_utils import device_count, device_share, keeping_types, on_cpu, repeat
from purerl.replay import Replay, hindsight
from purerl.replay.hindsight import Strategy, relabel
from purerl.schedules import Schedule, Scheduled
from purerl.settings import Count, Fraction, NonNegative, Positive, SettingError, Static, Whole
from purerl.system import fast_paths
from purerl.types import Array, Batch, Dataset, Metrics, PyTree, Rollout, Spec


class OffPolicyState(TrainState, kw_only=True):
    """A train state with a target network.

    Attributes:
        synced_at: The step at which the latest target sync was due.
        syncs: Target syncs so far.
        owed: Updates that `updates_per_step` calls for and that are not yet made, usually under 1.
        seen_at: The step count at the last check for a target sync.
        unearned: The steps that updates outside `learn` stand for, less the steps really taken. It
            drives target syncs when `steps` does not advance.
    """

    copies: ClassVar[tuple[str, ...]] = ("target_params",)

    target_params: PyTree
    synced_at: Array
    syncs: Array
    owed: Array
    seen_at: Array
    unearned: Array

    def noise_key(self) -> Array:
        """Return the key for the algorithm's noise in the next update. User code has `loss_key`."""
        return update_key(self)


class OffPolicyAgent(Agent):
    """The base of agents with a replay buffer. Subclasses add `init`, `act`, `values` and `loss`.

    Attributes:
        rollout_length: Steps that each environment takes between rounds of learning.
        capacity: Steps that the replay buffer holds, over all environments.
        warmup: Steps that are added to a new replay buffer before the first update.
        random_warmup: Whether those steps are random, or else the policy's own.
        max_batch_size: The rows drawn when `batch_size` is a schedule; those past its present
            value are masked. Needed for a Python function, whose largest value is unknown.
        updates_per_step: Gradient steps for each step of one environment; 0.25 in Nature's DQN.
        n_step: Rewards that are summed before bootstrapping. A schedule's value is rounded.
        n_step_rewards: Raises a scheduled n, as far as its largest value, until a window holds this
            many nonzero rewards on average. So n stays long where rewards are rare.
        target_period: Steps between syncs of the target network.
        tau: How far each sync moves the target: 1 copies, less is Polyak averaging.
        prioritized: Whether to sample by TD error (Schaul et al., 2016), not uniformly.
        alpha: The exponent of the priorities.
        beta: The exponent of the importance weights.
        priority_offset: Added to each |TD error|, so that no transition is starved.
        new_priority: A new transition's priority: the `"largest"` so far, or its `"td_error"`.
        hindsight: Whether to replay transitions with goals that their episode went on to achieve
            (Andrychowicz et al., 2017).
        hindsight_share: The fraction of each batch that is relabelled; 0.8 is the paper's k = 4.
        hindsight_goal: Relabel with the goal achieved at a random `"future"` step, or the `"final"`
            one.
        goal_shaping: A reward for each unit by which the achieved goal nears the desired one. It is
            added to sampled batches in a form that leaves the best policy as it is.
        goal_motion_bonus: A reward in sampled batches for moving the achieved goal at all, so that
            the agent seeks out an object that it seldom touches by chance. Let it fall to 0.
        data_share: The fraction of each batch that is drawn from the run's `data`, if it has any
            (Ball et al., 2023).
    """

    abstract = True
    max_lag: ClassVar[int] = 1
    _fixed_at_start: ClassVar[tuple[str, ...]] = ("capacity", "prioritized")

    rollout_length: Static[Count] = 1
    capacity: Static[Count] = 100_000
    warmup: Static[Whole] = 1_000
    random_warmup: bool = True
    batch_size: Static[Scheduled[Count]] = 64
    max_batch_size: Static[Count | None] = None
    updates_per_step: Static[Scheduled[NonNegative]] = 0.25
    n_step: Static[Scheduled[Count]] = 1
    n_step_rewards: Static[Scheduled[NonNegative]] = 0.0
    target_period: Scheduled[Count] = 500
    tau: Annotated[Fraction, pydantic.Field(gt=0)] = 1.0
    prioritized: bool = False
    alpha: Scheduled[Fraction] = 0.6
    beta: Scheduled[Fraction] = 0.4
    priority_offset: Positive = 1e-6
    new_priority: Literal["largest", "td_error"] = "largest"
    hindsight: bool = False
    hindsight_share: Fraction = 0.8
    hindsight_goal: Strategy = "future"
    goal_shaping: Positive | None = None
    goal_motion_bonus: Scheduled[NonNegative] | None = None
    data_share: Static[Annotated[Fraction, pydantic.Field(gt=0, lt=1)]] = 0.5

    def targets(self, state: OffPolicyState, batch: Batch) -> PyTree:
        """Precompute per-row inputs `[N, ...]` of `loss`, such as the target network's values.

        It is optional, and must use neither `state.params` nor noise, because many batches' targets
        are computed together before their updates. By default it returns None.
        """
        return None

    def loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, targets: PyTree
    ) -> tuple[Array, Metrics]:
        """Return the scalar loss of a batch, and metrics: `td_error [N]` and any scalars."""
        raise NotImplementedError

    def validate(self) -> None:
        """Raise a `SettingError` if `n_step` or `batch_size` has no known and allowed maximum."""
        if not _extremes(self.n_step):
            raise SettingError("n_step", "should be a number, or a schedule that is no function.")
        sizes = _extremes(self.batch_size)
        if self.max_batch_size is None and not sizes:
            raise SettingError("max_batch_size", "is needed when batch_size is a function.")
        if self.max_batch_size is not None and max(sizes, default=0) > self.max_batch_size:
            raise SettingError("batch_size", f"passes max_batch_size, {self.max_batch_size}.")

    def check(self, spec: Spec, num_envs: int) -> None:
        """Raise a `SettingError` if `capacity` is too small, or if goals are needed and absent.

        `capacity` has to hold one round of all environments, and `n_step` steps.
        """
        if (names := ["hindsight"] * self.hindsight + self._goal_rewards) and spec.goals is None:
            raise SettingError(
                f"agent.{names[0]}",
                "needs observations with an achieved_goal and a desired_goal of one shape, and an "
                "environment with compute_reward(achieved_goal, desired_goal, info). On envpool "
                "only Fetch has that, and none has it after a frame stack or a function.",
            )
        if self.capacity < (steps := self.rollout_length * num_envs):
            problem = f"{self.capacity} is less than the {steps} steps of one round."
            raise SettingError("agent.capacity", problem)
        if (longest := self._longest_window) > self.capacity:
            problem = f"{longest:,} is more than the {self.capacity:,} steps of agent.capacity."
            raise SettingError("agent.n_step", problem)

    def warming_up(self, state: TrainState) -> Array:
        """Return a boolean scalar: whether the agent is still in its random-action warm-up."""
        return (state.steps < self.warmup) & (state.updates == 0) & self.random_warmup

    def state_with_target(
        self, params: PyTree, spec: Spec, noise_key: Array | None = None, **fields: Any
    ) -> OffPolicyState:
        """Return a new train state, whose target network is a copy of `params`.

        `noise_key` gives the state's seed, and `fields` are further fields of the state.
        """
        zero = jnp.zeros((), jnp.int32)
        seed = None if noise_key is None else jax.random.bits(noise_key, (2,), jnp.uint32)
        fields |= {"synced_at": zero, "syncs": zero, "owed": jnp.float32(0), "seed": seed}
        fields |= {"seen_at": zero, "unearned": jnp.float32(0)}
        return self.new_state(OffPolicyState, params, spec, target_params=params, **fields)

    def init_replay(self, state: OffPolicyState, num_envs: int) -> Replay:
        """Return an empty replay buffer for this device's share of `capacity` steps."""
        alpha = self.now(self.alpha, state) if self.prioritized else 0.0
        capacity = math.ceil(self.capacity / device_count(state.axis))
        replay = Replay.create(state.spec, capacity, num_envs, alpha)
        return hindsight.with_goal_tracking(replay) if self.hindsight else replay

    def with_data(self, state: Any, replay: Replay, data: Dataset) -> tuple[Any, Replay]:
        """Return the state with the data's statistics, and the buffer with the data beside it."""
        state, logged = self._beside(state, data)
        return state, replay.replace(data=logged)

    def end_episodes(self, replay: Replay) -> Replay:
        """Return the replay buffer with every running episode truncated, as by a time limit."""
        return replay.end_episodes()

    def store(self, state: OffPolicyState, replay: Replay, rollout: Rollout) -> Replay:
        """Add a rollout `[T, B, ...]` to the replay buffer, and update its priority exponent α.

        It also tracks hindsight's goal rewards, and with `new_priority="td_error"` runs `loss` on
        the new rows to set their priorities.
        """
        replay = hindsight.record_goal_rewards(replay.add(rollout), rollout)
        if self.prioritized and self.new_priority == "td_error":
            newest = replay.newest(len(rollout.action))
            horizon = self._horizon(state, replay)
            batch = replay.get(newest, self.gamma, self._longest_window, horizon)
            batch = self._shaped(state, batch)
            _, metrics = self.loss(state.params, state, batch, self.targets(state, batch))
            replay = self.reprioritize(replay, batch, metrics["td_error"])
        if self.prioritized:
            priorities = replay.priorities.with_alpha(self.now(self.alpha, state))
            replay = replay.replace(priorities=priorities)
        return replay

    def sample(self, state: OffPolicyState, replay: Replay, key: Array) -> Batch:
        """Sample a batch `[N, ...]` of n-step transitions, with importance weights.

        It is this device's share, and rows past the current `batch_size` are marked invalid. With
        `hindsight`, some rows get new goals. Rewards include any `goal_shaping` and
        `goal_motion_bonus`. If the buffer has `data`, the first rows are from that.
        """
        rows = self.max_batch_size or int(max(_extremes(self.batch_size)))
        rows = math.ceil(rows / device_count(state.axis))
        used = device_share(jnp.maximum(jnp.round(self.now(self.batch_size, state)), 1), state.axis)
        if replay.data is None:
            return self._draw(state, replay, key, rows, used)
        logged, logged_used = (
            max(int(self.data_share * rows), 1),
            jnp.ceil(self.data_share * used),
        )
        data = replay.data.replace(goal_rewards=replay.goal_rewards)
        first = self._draw(state, data, jax.random.fold_in(key, 2), logged, logged_used)
        first = first._replace(indices=jnp.full(logged, replay.last.size))  # so it has no priority
        second = self._draw(
            state, replay, key, max(rows - logged, 1), used - jnp.minimum(logged_used, logged)
        )
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), first, second)

    def _draw(self, state: Any, replay: Replay, key: Array, rows: int, used: Array) -> Batch:
        """Sample `rows` transitions from one buffer, of which the first `used` are valid."""
        n, horizon = self._longest_window, self._horizon(state, replay)
        batch = replay.sample(key, rows, self.gamma, n, self.now(self.beta, state), used, horizon)
        if self.hindsight:
            how = self.gamma, n, self.hindsight_share, self.hindsight_goal, horizon
            batch = relabel(replay, batch, jax.random.fold_in(key, 1), *how)
        return self._shaped(state, batch)

    def reprioritize(self, replay: Replay, batch: Batch, td_error: Array) -> Replay:
        """If `prioritized`, set a batch's priorities to `abs(td_error [N]) + priority_offset`."""
        if not self.prioritized:
            return replay
        return replay.set_priorities(batch, jnp.abs(td_error) + self.priority_offset)

    def update(self, state: OffPolicyState, batch: Batch) -> tuple[OffPolicyState, Metrics]:
        """Sync the target network if that is due, and take one gradient step on a batch `[N, ...]`.

        If `state.steps` does not advance, as in offline training, each update counts as
        `1 / updates_per_step` steps toward the next sync. The metrics include `td_error [N]`.
        """
        state = sync_target(self, state, updates=0 if state.in_learn else 1)
        return gradient_step(self, state, batch, self.targets(self._on_features(state), batch))

    def learn(
        self, state: OffPolicyState, replay: Replay, rollout: Rollout, key: Array
    ) -> tuple[OffPolicyState, Replay, Metrics]:
        """Sync the target network if due, store a rollout `[T, B, ...]`, and train from the buffer.

        It makes `updates_per_step` updates for each step after the warm-up. Each update calls
        `sample`, `update` and `reprioritize`. The rollout also updates the normalisers. Returns the
        state, the buffer and mean metrics.
        """
        state, rollout = self._with_bonus(state, rollout)
        state = sync_target(self, self._track(state, rollout))
        replay = self.store(state, replay, rollout)
        return learn_from_replay(self, state, replay, rollout.steps, key)

    def vitals(self, state: OffPolicyState, replay: Replay, obs: Array) -> Metrics:
        """Return scalars: `Agent.vitals`, `replay_diversity`, and any `priority_evenness`."""
        metrics = super().vitals(state, replay, obs)
        metrics["replay_diversity"] = vitals.unique_fraction(replay.spread(len(obs)))
        if self.prioritized:
            metrics["priority_evenness"] = replay.priorities.evenness()
        return metrics

    def _unused(self, spec: Spec) -> dict[str, str]:
        # As with a switch, whoever sets `n_step` may have been handed the other by a preset.
        fixed = not (isinstance(self.n_step, Schedule) or "n_step" in self._given_names)
        reason = {"n_step_rewards": "agent.n_step is no schedule"}
        return super()._unused(spec) | (reason if fixed else {})

    def _switches(self) -> dict[str, str]:
        priorities = dict.fromkeys(
            ("alpha", "beta", "priority_offset", "new_priority"), "prioritized"
        )
        goals = dict.fromkeys(("hindsight_share", "hindsight_goal"), "hindsight")
        return super()._switches() | priorities | goals

    def _on_features(self, state: Any) -> Any:
        """Return the state with the spec of any recurrent encoder's features; by default as is."""
        return state

    def _shaped(self, state: TrainState, batch: Batch) -> Batch:
        """Add the rewards of `goal_shaping` and `goal_motion_bonus` to a batch."""
        if self.goal_motion_bonus is not None:
            motion = hindsight.goal_motion(state.spec, batch.obs, batch.next_obs)
            bonus = self.now(self.goal_motion_bonus, state) * motion
            batch = batch._replace(reward=batch.reward + bonus)
        weight = self.goal_shaping
        return batch if weight is None else hindsight.shaped(state.spec, batch, weight)

    @property
    def _goal_rewards(self) -> list[str]:
        """The names of the settings in use that add to the rewards of sampled batches."""
        return [n for n in ("goal_shaping", "goal_motion_bonus") if getattr(self, n) is not None]

    @property
    def _longest_window(self) -> int:
        return round(max(_extremes(self.n_step)))

    def _horizon(self, state: TrainState, replay: Replay) -> Array | None:
        """Return the present n if `n_step` is a schedule, and otherwise None."""
        if not isinstance(self.n_step, Schedule):
            return None
        n = self.now(self.n_step, state)
        if self.n_step_rewards != 0:
            n = jnp.maximum(n, self.now(self.n_step_rewards, state) * replay.steps_per_reward())
        return jnp.round(n)


def _extremes(setting: Any) -> tuple[Any, ...]:
    """Return values that bound a number or a schedule, or none for a function."""
    return setting.extremes() if isinstance(setting, Schedule) else (setting,)


_LARGEST_BLOCK = 32


def sync_target(agent: Any, state: Any, updates: int = 0) -> Any:
    """Move any target network by `tau` toward the parameters, for each `target_period` passed.

    `updates` counts gradient steps outside `learn`, each worth `1 / updates_per_step` steps. So
    that nothing counts twice, they first use up the steps really taken since the last call.
    """
    if state.target_params is None:
        return state
    period = jnp.maximum(jnp.round(agent.now(agent.target_period, state)), 1).astype(jnp.int32)
    due = (state.steps - state.synced_at) // period
    synced_at, taken = state.synced_at + due * period, state.steps - state.seen_at
    unearned = jnp.where(taken != 0, -taken, state.unearned).astype(jnp.float32)
    if updates:
        rate = agent.now(agent.updates_per_step, state)
        unearned += updates / jnp.where(rate > 0, rate, 1)
        further = jnp.maximum((unearned + 1e-4) // period, 0).astype(jnp.int32)
        due, unearned = due + further, (unearned - further * period).astype(jnp.float32)
    share = 1 - (1 - jnp.float32(agent.tau)) ** due

    def follow(new: Array, old: Array) -> Array:
        is_float = jnp.issubdtype(new.dtype, jnp.inexact)
        return (share * new + (1.0 - share) * old).astype(old.dtype) if is_float else new

    target = jax.lax.cond(
        due > 0,
        lambda: jax.tree.map(follow, state.params, state.target_params),
        lambda: state.target_params,
    )
    clock = {"synced_at": synced_at, "seen_at": state.steps, "unearned": unearned}
    return state.replace(target_params=target, syncs=state.syncs + due, **clock)


def learn_from_replay(
    agent: Any, state: Any, replay: Replay, new_steps: int, key: Array
) -> tuple[Any, Replay, Metrics]:
    """Make the updates that `new_steps` on this device call for, from the replay buffer.

    Each is `sample`, `update` and `reprioritize`. Unless the user has overridden one of them,
    batches and targets are computed in blocks, which gives the same result sooner. Returns the
    state, the buffer and mean metrics. Steps of the warm-up earn no updates, and any that are left
    over stay in `state.owed`.
    """
    one_by_one = overrides(agent, "sample", "targets", "update", "descend", "reprioritize")
    outside, state = state, state.replace(in_learn=True)
    devices = device_count(state.axis)
    steps, added = devices * new_steps, devices * replay.added
    block = block_size(agent, state.spec, steps)
    earning = jnp.clip(added - agent.warmup, 0, steps)
    owed = state.owed + earning * jnp.maximum(agent.now(agent.updates_per_step, state), 0)
    blocks = ((owed + 1e-4) // block).astype(jnp.int32)  # ten times 0.1 has to make 1
    steady = 0 if one_by_one else _static_update_count(agent, steps) // block

    def replay_with(priorities: Any) -> Replay:
        return replay if priorities is None else replay.replace(priorities=priorities)

    def one_update(i: Array, carry: Any) -> tuple[Any, Metrics]:
        old, current = state.replace(**carry[0]), replay_with(carry[1])
        batch = agent.sample(old, current, jax.random.fold_in(key, i))
        new, metrics = keep_network_state(old, *agent.update(old, batch))
        metrics, priorities = dict(metrics), carry[1]
        if (errors := metrics.pop("td_error", None)) is None and agent.prioritized:
            raise InputError(f"Priorities need td_error among {type(agent).__name__}'s metrics.")
        if priorities is not None:
            priorities = agent.reprioritize(current, batch, errors).priorities
        return (changing_fields(new, True), priorities), jax.tree.map(jnp.mean, metrics)

    def one_block(i: Array, carry: Any) -> tuple[Any, Metrics]:
        current, priorities = replay_with(carry[1]), carry[1]
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, i * block + jnp.arange(block))
        batches: Any = jax.vmap(lambda key: agent.sample(state, current, key))(keys)
        if steady:
            batches = batches._replace(valid=batches.valid & (i < blocks))
        targets = jax.vmap(lambda batch: agent.targets(agent._on_features(state), batch))(batches)
        fields, metrics = jax.lax.scan(keeping_types(one_batch), carry[0], (batches, targets))
        errors = metrics.pop("td_error")
        if agent.prioritized:  # so the block has one batch
            batch = jax.tree.map(lambda array: array[0], batches)
            priorities = agent.reprioritize(current, batch, errors[0]).priorities
        means = jax.tree.map(lambda x: jnp.where(i < blocks, x.mean(), 0), metrics)
        return (fields, priorities), means

    def one_batch(fields: dict[str, Any], data: Any) -> tuple[dict[str, Any], Metrics]:
        new, metrics = gradient_step(agent, state.replace(**fields), *data)
        return changing_fields(new), metrics

    moving = agent.prioritized or overrides(agent, "reprioritize")
    carry = changing_fields(state, one_by_one), replay.priorities if moving else None
    count, body = (blocks * block, one_update) if one_by_one else (blocks, one_block)
    (fields, priorities), sums = repeat(steady or count, body, carry)
    means = jax.tree.map(lambda value: value / jnp.maximum(count, 1), sums)
    fields |= {"owed": owed - blocks * block}
    return outside.replace(**fields), replay_with(priorities), means


def block_size(agent: Any, spec: Spec, steps: int) -> int:
    """Return how many updates' batches and targets to compute together in a round of `steps`.

    The target network and a uniform buffer do not change within a round, so this affects only
    speed. Priorities change with each update, so a prioritised agent gets 1. It is also 1 for a
    scheduled rate, or images on a CPU, and otherwise the update count's largest divisor up to 32.
    """
    if agent.prioritized or not isinstance(agent.updates_per_step, float):
        return 1
    if spec.has_images and on_cpu():  # a block of images would not fit the processor's cache
        return 1
    updates = agent.updates_per_step * steps
    return max((n for n in range(1, _LARGEST_BLOCK + 1) if updates % n == 0), default=1)


def _static_update_count(agent: Any, steps: int) -> int:
    """Return the fixed number of updates per round of `steps`, or 0 to use a traced count.

    With a traced count, the host has to query a GPU at each loop iteration. With a static one, the
    warm-up's rounds run their updates too, with no valid row. It is 0 on a CPU, and if the count is
    scheduled or fractional.
    """
    pays = not on_cpu() and fast_paths.enabled("static_counts")
    if not (pays and isinstance(agent.updates_per_step, float)):
        return 0
    updates = agent.updates_per_step * steps
    return int(updates) if updates.is_integer() else 0
