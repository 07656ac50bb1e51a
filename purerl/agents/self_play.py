"""Self-play against a pool of earlier policies (Bansal et al., 2018), for games of two players."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from purerl.agents.on_policy import ActorCriticAgent, OnPolicyState, PolicyOutput
from purerl.schedules import Linear
from purerl.settings import Count, SettingError, Static
from purerl.types import Array, Metrics, PolicyBatch, PyTree, Rollout, Spec


class SelfPlayState(OnPolicyState, kw_only=True):
    """A train state with the `pool` of earlier parameters, each array `[pool_size, ...]`."""

    copies: ClassVar[tuple[str, ...]] = ("pool",)

    pool: PyTree


class SelfPlayAgent(ActorCriticAgent):
    """The base of PPO, which can play against its own earlier policies.

    In half of the games it takes both seats, and learns from both. In the others a member of the
    pool takes one, and nothing is learnt from that one's moves.

    Attributes:
        self_play: Whether to keep such a pool.
        pool_size: The number of earlier policies. A new one replaces the oldest.
        pool_period: The steps between two of them.
    """

    abstract = True
    _fixed_at_start: ClassVar[tuple[str, ...]] = ("self_play", "pool_size")

    self_play: bool = False
    pool_size: Static[Count] = 8
    pool_period: Count = 50_000

    def check(self, spec: Spec, num_envs: int) -> None:
        """Raise a `SettingError` if self-play lacks two players, or games for its whole pool."""
        super().check(spec, num_envs)
        if self.self_play and len(spec.players) != 2:
            count = len(spec.players) or 1
            raise SettingError("agent.self_play", f"is for games of two players, not {count}.")
        if self.self_play and not self._opponent_rows(num_envs).size:
            problem = f"needs num_envs of at least {2 * self.pool_size}, twice the pool's size."
            raise SettingError("agent.self_play", problem)

    def init(self, key: Array, spec: Spec) -> OnPolicyState:
        """Return a new train state. With `self_play`, its pool has copies of the new parameters."""
        state = super().init(key, spec)
        if not self.self_play:
            return state
        pool = jax.tree.map(lambda x: jnp.stack([x] * self.pool_size), state.params)
        fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
        return SelfPlayState(**fields, pool=pool)

    def behavior(self, state: Any, obs: Array, memory: PyTree = None) -> PolicyOutput:
        """Return the policy, values `[B]` and recurrent state, from the pool in opponents' rows."""
        own = super().behavior(state, obs, memory)
        if not (self.self_play and (rows := self._opponent_rows(len(obs))).size):
            return own

        def member(params: PyTree, obs: Array, memory: PyTree) -> PolicyOutput:
            return self._policy_step(state.replace(params=params), obs, memory)

        theirs = jax.vmap(member)(state.pool, *jax.tree.map(lambda x: x[rows], (obs, memory)))
        return jax.tree.map(lambda ours, other: ours.at[rows].set(other), own, theirs)

    def batch(self, state: OnPolicyState, rollout: Rollout) -> PolicyBatch:
        """Turn a rollout into rows as every actor-critic does. The opponents' are not valid."""
        batch, (steps, rows) = super().batch(state, rollout), rollout.action.shape[:2]
        if not self.self_play:
            return batch
        own = ~np.isin(np.arange(rows), self._opponent_rows(rows))
        return batch._replace(valid=jnp.asarray(batch.valid) & np.tile(own, steps))

    def learn(
        self, state: Any, replay: Array | None, rollout: Rollout, key: Array
    ) -> tuple[Any, Array | None, Metrics]:
        """Learn as every actor-critic does, and add the new policy to the pool if that is due."""
        new: Any
        new, replay, metrics = super().learn(state, replay, rollout, key)
        if not self.self_play:
            return new, replay, metrics
        period = jnp.maximum(self.pool_period, rollout.steps)
        slot, is_due = new.steps // period % self.pool_size, new.steps % period < rollout.steps

        def put(pool: Array, own: Array) -> Array:
            return pool.at[slot].set(jnp.where(is_due, own, pool[slot]))

        return new.replace(pool=jax.tree.map(put, new.pool, new.params)), replay, metrics

    def _opponent_rows(self, rows: int) -> np.ndarray:
        """Return the rows `[pool_size, games]` that each member plays, in alternate seats."""
        games = np.arange(rows // 4 // self.pool_size * self.pool_size)
        return (rows - 2 - 2 * games + games % 2).reshape(self.pool_size, -1)

    @classmethod
    def _task_config(
        cls, spec: Spec, given: Mapping[str, Any], steps: int | None
    ) -> dict[str, Any]:
        config = super()._task_config(spec, given, steps)
        if not given.get("self_play"):
            return config
        # The score against a weak opponent soon stops telling which policy is the strongest.
        scoring = {"opponent": "random", "episodes": 100, "checkpoint": "latest"}
        # A policy that has stopped exploring never meets the positions of another opponent.
        entropy = {"entropy_weight": Linear(0.3, 0.1, over=1, unit="run")} if spec.discrete else {}
        agent = config["agent"] | entropy | {"eval_policy": "greedy"}
        return config | {"agent": agent, "eval": scoring}

    def _switches(self) -> dict[str, str]:
        return super()._switches() | dict.fromkeys(("pool_size", "pool_period"), "self_play")
