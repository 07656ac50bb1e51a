"""What agents with a replay and a target network share: their settings, storing and sampling."""

import math
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import pydantic

from purerl.agents import vitals
from purerl.agents.base import Agent, TrainState
from purerl.agents.observations import track_observations
from purerl.agents.replay_updates import learn_from_replay, sync_target
from purerl.agents.state import update_key
from purerl.agents.updates import gradient_step
from purerl.control import device_count, own_share
from purerl.replay import Replay, hindsight
from purerl.replay.hindsight import Strategy, relabel
from purerl.schedules import Schedule, Scheduled
from purerl.settings import Count, Fraction, NonNegative, Positive, SettingError, Static, Whole
from purerl.types import Array, Batch, Metrics, PyTree, Rollout, Spec


class OffPolicyState(TrainState, kw_only=True):
    """A train state with a target network.

    Attributes:
        synced_at: The step at which the latest target sync was due.
        syncs: Target syncs so far.
        owed: Updates earned and not yet made, usually a fraction of one.
        seen_at: The step count when the target network was last looked at.
        unearned: The steps that the updates since then stand for, less those that were taken.
    """

    copies: ClassVar[tuple[str, ...]] = ("target_params",)

    target_params: PyTree
    synced_at: Array
    syncs: Array
    owed: Array
    seen_at: Array
    unearned: Array

    def noise_key(self) -> Array:
        """The key for the algorithm's own noise in the next update. Yours is `loss_key`."""
        return update_key(self)


class OffPolicyAgent(Agent):
    """The base of replay agents. A subclass gives `init`, `act`, `values` and `loss`.

    Attributes:
        rollout_length: Steps that each environment takes between rounds of learning.
        capacity: Steps that the replay holds, over all environments.
        warmup: Steps that a new replay takes in before the first update.
        random_warmup: Whether those steps are random, or else the policy's own.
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
        hindsight: Whether to replay transitions with goals that their episode went on to achieve
            (Andrychowicz et al., 2017).
        hindsight_share: Of each batch; 0.8 is the paper's k = 4.
        hindsight_goal: What was achieved at a random `"future"` step, or at the `"final"` one.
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
    n_step: Static[Count] = 1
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
        """Refuse a `batch_size` whose largest value is unknown or too large."""
        sizes = self._batch_sizes()
        if self.max_batch_size is None and not sizes:
            raise SettingError("max_batch_size", "is needed when batch_size is a function.")
        if self.max_batch_size is not None and max(sizes, default=0) > self.max_batch_size:
            raise SettingError("batch_size", f"passes max_batch_size, {self.max_batch_size}.")

    def check(self, spec: Spec, num_envs: int) -> None:
        """Refuse a replay too small for a round or an n-step transition, and goals that lack."""
        if self.hindsight and spec.goals is None:
            raise SettingError(
                "agent.hindsight",
                "needs observations with an achieved_goal and a desired_goal of one shape, and an "
                "environment with compute_reward(achieved_goal, desired_goal, info). On envpool "
                "only Fetch has that, and none has it after a frame stack or a function.",
            )
        if self.capacity < (steps := self.rollout_length * num_envs):
            problem = f"{self.capacity} is less than the {steps} steps of one round."
            raise SettingError("agent.capacity", problem)
        if self.n_step > self.capacity:
            problem = f"{self.n_step:,} is more than the {self.capacity:,} steps of agent.capacity."
            raise SettingError("agent.n_step", problem)

    def warming_up(self, state: TrainState) -> Array:
        """Whether training still acts at random, as a scalar."""
        return (state.steps < self.warmup) & (state.updates == 0) & self.random_warmup

    def state_with_target(
        self, params: PyTree, spec: Spec, noise_key: Array | None = None, **fields: Any
    ) -> OffPolicyState:
        """A fresh train state, whose target network is a copy of `params`."""
        zero = jnp.zeros((), jnp.int32)
        seed = None if noise_key is None else jax.random.bits(noise_key, (2,), jnp.uint32)
        fields |= {"synced_at": zero, "syncs": zero, "owed": jnp.float32(0), "seed": seed}
        fields |= {"seen_at": zero, "unearned": jnp.float32(0)}
        return self.new_state(OffPolicyState, params, spec, target_params=params, **fields)

    def init_replay(self, state: OffPolicyState, num_envs: int) -> Replay:
        """An empty replay of `capacity` steps."""
        alpha = self.now(self.alpha, state) if self.prioritized else 0.0
        capacity = math.ceil(self.capacity / device_count(state.axis))
        replay = Replay.create(state.spec, capacity, num_envs, alpha)
        return hindsight.prepared(replay) if self.hindsight else replay

    def end_episodes(self, replay: Replay) -> Replay:
        """The replay with each episode under way cut off, as by a time limit."""
        return replay.end_episodes()

    def store(self, state: OffPolicyState, replay: Replay, rollout: Rollout) -> Replay:
        """Add a rollout `[T, B, ...]` to the replay, and bring the replay's α up to date."""
        replay = hindsight.note_ends(replay.add(rollout), rollout)
        if self.prioritized and self.new_priority == "td_error":
            batch = replay.get(replay.newest(len(rollout.action)), self.gamma, self.n_step)
            _, metrics = self.loss(state.params, state, batch, self.targets(state, batch))
            replay = self.reprioritize(replay, batch, metrics["td_error"])
        if self.prioritized:
            priorities = replay.priorities.with_alpha(self.now(self.alpha, state))
            replay = replay.replace(priorities=priorities)
        return replay

    def sample(self, state: OffPolicyState, replay: Replay, key: Array) -> Batch:
        """A batch `[N, ...]` of n-step transitions, with its importance weights."""
        rows = self.max_batch_size or int(max(self._batch_sizes()))
        rows = math.ceil(rows / device_count(state.axis))
        used = own_share(jnp.maximum(jnp.round(self.now(self.batch_size, state)), 1), state.axis)
        batch = replay.sample(key, rows, self.gamma, self.n_step, self.now(self.beta, state), used)
        if not self.hindsight:
            return batch
        how = self.gamma, self.n_step, self.hindsight_share, self.hindsight_goal
        return relabel(replay, batch, jax.random.fold_in(key, 1), *how)

    def reprioritize(self, replay: Replay, batch: Batch, td_error: Array) -> Replay:
        """Set a batch's priorities from its errors `[N]`. A uniform replay stays as it is."""
        if not self.prioritized:
            return replay
        return replay.set_priorities(batch, jnp.abs(td_error) + self.priority_offset)

    def update(self, state: OffPolicyState, batch: Batch) -> tuple[OffPolicyState, Metrics]:
        """One gradient step on a batch `[N, ...]`, after any target sync that has come due.

        While `state.steps` stands still, each update counts toward that sync as the steps that
        would have earned it. The metrics include `td_error [N]`.
        """
        state = sync_target(self, state, updates=0 if state.in_learn else 1)
        return gradient_step(self, state, batch, self.targets(state, batch))

    def learn(
        self, state: OffPolicyState, replay: Replay, rollout: Rollout, key: Array
    ) -> tuple[OffPolicyState, Replay, Metrics]:
        """For a subclass that gives none: store a rollout `[T, B, ...]`, and learn."""
        state = sync_target(self, track_observations(state, rollout))
        return learn_from_replay(
            self, state, self.store(state, replay, rollout), rollout.steps, key
        )

    def vitals(self, state: OffPolicyState, replay: Replay, obs: Array) -> Metrics:
        """Also the scalar shares of distinct frames, and of the rows that sampling really uses."""
        signs = super().vitals(state, replay, obs)
        signs["replay_diversity"] = vitals.distinct_share(replay.spread(len(obs)))
        if self.prioritized:
            signs["priority_evenness"] = replay.priorities.evenness()
        return signs

    def _switches(self) -> dict[str, str]:
        priorities = dict.fromkeys(
            ("alpha", "beta", "priority_offset", "new_priority"), "prioritized"
        )
        goals = dict.fromkeys(("hindsight_share", "hindsight_goal"), "hindsight")
        return super()._switches() | priorities | goals

    def _batch_sizes(self) -> tuple[Any, ...]:
        size = self.batch_size
        return size.extremes() if isinstance(size, Schedule) else (size,)
