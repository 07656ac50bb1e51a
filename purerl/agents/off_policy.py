"""What agents with a replay and a target network share: storing, sampling and the update budget."""

import math
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
import pydantic

from purerl import fast_paths
from purerl.agents import vitals
from purerl.agents.base import Agent, TrainState, descended
from purerl.control import device_count, own_share, repeat
from purerl.programs import current_device
from purerl.replay import Replay
from purerl.schedules import Schedule, Scheduled
from purerl.settings import Count, Fraction, NonNegative, Positive, SettingError, Static, Whole
from purerl.types import Array, Batch, Metrics, PyTree, Rollout, Spec

_LARGEST_BLOCK = 32


class OffPolicyState(TrainState, kw_only=True):
    """A train state with a target network.

    Attributes:
        synced_at: The step at which the latest target sync was due.
        syncs: Target syncs so far.
        owed: Updates earned and not yet made, usually a fraction of one.
        seed: The bits of a random key, for an agent whose loss draws noise.
    """

    copies: ClassVar[tuple[str, ...]] = ("target_params",)

    target_params: PyTree
    synced_at: Array
    syncs: Array
    owed: Array
    seed: Array | None = None

    def noise_key(self) -> Array:
        """A key for the next update alone, and on several devices for this one alone."""
        key = jax.random.wrap_key_data(jnp.asarray(self.seed), impl="threefry2x32")
        key = jax.random.fold_in(key, self.updates)
        return key if self.axis is None else jax.random.fold_in(key, jax.lax.axis_index(self.axis))


class OffPolicyAgent(Agent):
    """The base of replay agents. A subclass gives `init`, `act`, `values` and `loss`.

    Attributes:
        rollout_length: Steps that each environment takes between rounds of learning.
        capacity: Steps that the replay holds, over all environments.
        warmup: Steps that a new replay takes in before the first update.
        max_batch_size: The rows drawn when `batch_size` is a schedule; those past its present
            value are masked. Needed for a Python function, whose largest value is unknown.
        updates_per_step: Gradient steps for each step of one environment; 0.25 in Nature's DQN.
        target_period: Steps between syncs of the target network.
        tau: How far each sync moves the target: 1 copies, less is Polyak averaging.
        prioritized: Whether to sample by TD error (Schaul et al., 2016), not uniformly.
        alpha: The exponent of the priorities.
        beta: The exponent of the importance weights.
        priority_offset: Added to each |TD error|, so that no transition is starved.
        new_priority: What a new transition gets: the `"largest"` so far, or its `"td_error"`.
    """

    abstract = True
    max_lag: ClassVar[int] = 1

    rollout_length: Static[Count] = 1
    capacity: Static[Count] = 100_000
    warmup: Static[Whole] = 1_000
    batch_size: Static[Scheduled[Count]] = 64
    max_batch_size: Static[Count | None] = None
    updates_per_step: Static[Scheduled[NonNegative]] = 0.25
    n_step: Static[Count] = 1
    target_period: Scheduled[Count] = 500
    tau: Annotated[Fraction, pydantic.Field(gt=0)] = 1.0
    prioritized: bool = False
    alpha: Scheduled[Fraction] = 0.6
    beta: Scheduled[Fraction] = 0.4
    priority_offset: Positive = 1e-6
    new_priority: Literal["largest", "td_error"] = "largest"

    def targets(self, state: OffPolicyState, batch: Batch) -> PyTree:
        """Optional: what `loss` needs of each row `[N, ...]` that stands still within a round, so
        neither `state.params` nor noise. Many batches' are then computed together.
        """
        return None

    def loss(
        self, params: PyTree, state: OffPolicyState, batch: Batch, targets: PyTree
    ) -> tuple[Array, Metrics]:
        """The scalar loss, and metrics: `td_error [N]` and any scalars."""
        raise NotImplementedError

    def validate(self) -> None:
        sizes = self._batch_sizes()
        if self.max_batch_size is None and not sizes:
            raise SettingError("max_batch_size", "is needed when batch_size is a function.")
        if self.max_batch_size is not None and max(sizes, default=0) > self.max_batch_size:
            raise SettingError("batch_size", f"passes max_batch_size, {self.max_batch_size}.")

    def check(self, spec: Spec, num_envs: int) -> None:
        if self.capacity < (steps := self.rollout_length * num_envs):
            problem = f"{self.capacity} is less than the {steps} steps of one round."
            raise SettingError("agent.capacity", problem)

    def warming_up(self, state: TrainState) -> Array:
        return state.steps < self.warmup

    def state_with_target(
        self, params: PyTree, spec: Spec, noise_key: Array | None = None
    ) -> OffPolicyState:
        zero = jnp.zeros((), jnp.int32)
        seed = None if noise_key is None else jax.random.bits(noise_key, (2,), jnp.uint32)
        fields = {"synced_at": zero, "syncs": zero, "owed": jnp.float32(0), "seed": seed}
        return self.new_state(OffPolicyState, params, spec, target_params=params, **fields)

    def init_replay(self, state: OffPolicyState, num_envs: int) -> Replay:
        alpha = self.now(self.alpha, state) if self.prioritized else 0.0
        capacity = math.ceil(self.capacity / device_count(state.axis))
        return Replay.create(state.spec, capacity, num_envs, alpha)

    def end_episodes(self, replay: Replay) -> Replay:
        return replay.end_episodes()

    def store(self, state: OffPolicyState, replay: Replay, rollout: Rollout) -> Replay:
        """Add a rollout to the replay, and bring the replay's α up to date."""
        replay = replay.add(rollout)
        if self.prioritized and self.new_priority == "td_error":
            batch = replay.get(replay.newest(len(rollout.action)), self.gamma, self.n_step)
            _, metrics = self.loss(state.params, state, batch, self.targets(state, batch))
            replay = self.reprioritize(replay, batch, metrics["td_error"])
        if self.prioritized:
            priorities = replay.priorities.with_alpha(self.now(self.alpha, state))
            replay = replay.replace(priorities=priorities)
        return replay

    def sample(self, state: OffPolicyState, replay: Replay, key: Array) -> Batch:
        """A batch of n-step transitions with its importance weights."""
        rows = self.max_batch_size or int(max(self._batch_sizes()))
        rows = math.ceil(rows / device_count(state.axis))
        used = own_share(jnp.maximum(jnp.round(self.now(self.batch_size, state)), 1), state.axis)
        return replay.sample(key, rows, self.gamma, self.n_step, self.now(self.beta, state), used)

    def reprioritize(self, replay: Replay, batch: Batch, td_error: Array) -> Replay:
        """Set a batch's priorities from its errors `[N]`. A uniform replay stays as it is."""
        if not self.prioritized:
            return replay
        return replay.set_priorities(batch, jnp.abs(td_error) + self.priority_offset)

    def update(self, state: OffPolicyState, batch: Batch) -> tuple[OffPolicyState, Metrics]:
        """Sync the target if `state.steps` has passed its due point, then one gradient step."""
        state = self._sync_target(state)
        return self._update(state, batch, self.targets(state, batch))

    def learn(
        self, state: OffPolicyState, replay: Replay, rollout: Rollout, key: Array
    ) -> tuple[OffPolicyState, Replay, Metrics]:
        state = self._sync_target(state)
        replay = self.store(state, replay, rollout)
        devices = device_count(state.axis)
        steps, added = devices * rollout.steps, devices * replay.added
        block = self._block(state.spec, steps)
        earning = jnp.clip(added - self.warmup, 0, steps)
        owed = state.owed + earning * jnp.maximum(self.now(self.updates_per_step, state), 0)
        blocks = ((owed + 1e-4) // block).astype(jnp.int32)  # ten times 0.1 has to make 1
        steady = self._steady_updates(steps) // block

        def learn_block(i: Array, carry: Any) -> tuple[Any, Metrics]:
            current = replay.replace(priorities=carry[1]) if self.prioritized else replay
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, i * block + jnp.arange(block))
            batches: Any = jax.vmap(lambda key: self.sample(state, current, key))(keys)
            if steady:
                batches = batches._replace(valid=batches.valid & (i < blocks))
            targets = jax.vmap(lambda batch: self.targets(state, batch))(batches)
            learnt, metrics = jax.lax.scan(learn_batch, carry[0], (batches, targets))
            errors = metrics.pop("td_error")
            if self.prioritized:
                batch = jax.tree.map(lambda array: array[0], batches)
                carry = learnt, self.reprioritize(current, batch, errors[0]).priorities
            means = jax.tree.map(lambda x: jnp.where(i < blocks, x.mean(), 0), metrics)
            return (learnt, carry[1]), means

        def learn_batch(learnt: dict[str, Any], data: Any) -> tuple[dict[str, Any], Metrics]:
            new, metrics = self._update(state.replace(**learnt), *data)
            return descended(new), metrics

        priorities = replay.priorities if self.prioritized else None
        carry = descended(state), priorities
        (learnt, priorities), sums = repeat(steady or blocks, learn_block, carry)
        return (
            state.replace(owed=owed - blocks * block, **learnt),
            replay.replace(priorities=priorities) if self.prioritized else replay,
            jax.tree.map(lambda value: value / jnp.maximum(blocks, 1), sums),
        )

    def vitals(self, state: OffPolicyState, replay: Replay, obs: Array) -> Metrics:
        """Also the share of distinct frames, and the share of rows that sampling really uses."""
        signs = super().vitals(state, replay, obs)
        signs["replay_diversity"] = vitals.distinct_share(replay.spread(len(obs)))
        if self.prioritized:
            signs["priority_evenness"] = replay.priorities.evenness()
        return signs

    def _sync_target(self, state: OffPolicyState) -> OffPolicyState:
        """Make every sync that has come due, however many steps a round takes."""
        period = jnp.maximum(jnp.round(self.now(self.target_period, state)), 1).astype(jnp.int32)
        due = (state.steps - state.synced_at) // period
        share = 1 - (1 - jnp.float32(self.tau)) ** due
        target = jax.lax.cond(
            due > 0,
            lambda: optax.incremental_update(state.params, state.target_params, share),
            lambda: state.target_params,
        )
        return state.replace(
            target_params=target, synced_at=state.synced_at + due * period, syncs=state.syncs + due
        )

    def _block(self, spec: Spec, steps: int) -> int:
        """How many updates' batches and targets to compute together in a round of `steps`.

        The target network and a uniform replay stand still within a round, so this changes only
        the speed. Priorities move with each update, and are sampled afresh for each.
        """
        if self.prioritized or not isinstance(self.updates_per_step, float):
            return 1
        if spec.has_images and current_device().platform == "cpu":  # for the cache
            return 1
        updates = self.updates_per_step * steps
        return max((n for n in range(1, _LARGEST_BLOCK + 1) if updates % n == 0), default=1)

    def _steady_updates(self, steps: int) -> int:
        """The updates in each round of `steps` after the warm-up, if a static count pays; else 0.

        The host has to ask a GPU for a traced count at each turn of a loop. With a static one, the
        warm-up's rounds go through their updates too, with no valid row.
        """
        pays = current_device().platform != "cpu" and fast_paths.enabled("static_counts")
        if not (pays and isinstance(self.updates_per_step, float)):
            return 0
        updates = self.updates_per_step * steps
        return int(updates) if updates.is_integer() else 0

    def _batch_sizes(self) -> tuple[Any, ...]:
        size = self.batch_size
        return size.extremes() if isinstance(size, Schedule) else (size,)
