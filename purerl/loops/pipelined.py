"""The pipelined loop: the host steps a costly simulator while the device learns.

With a lag of 1, a round acts with the parameters that it began with, and learns from the previous
round's rollout while it waits for the simulator. The lag is fixed, so a seed still fixes the run.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purerl.agents.base import Agent
from purerl.envs.base import Env, Wait
from purerl.loops import collecting, overlap
from purerl.loops import state as shared
from purerl.loops.devices import Devices
from purerl.loops.overlap import Learning
from purerl.loops.packing import Packed, pack, unpack
from purerl.loops.state import FAULTS, NEVER, Actor, Collected, LoopState, UpdateTotals
from purerl.system import fast_paths
from purerl.types import Array, PyTree, Rollout


class Carried(NamedTuple):
    """A `LoopState` and its agent in packed form, without the replay buffer."""

    agent: Packed
    train: Packed
    collected: Packed
    pending: Packed | None


class Pipelined:
    """The loop that steps the simulator from Python, and acts and learns on the device."""

    surviving_replay: PyTree = None  # the replay buffer after a `step` that raised

    def __init__(self, env: Env, lag: int, devices: Devices, deterministic: bool) -> None:
        self._env, self._lag, self._devices = env, lag, devices
        self._deterministic = deterministic
        # Leaves with different shardings cannot be concatenated.
        self._join = devices.count == 1 and fast_paths.enabled("packing")
        self._zeros: Packed | None = None
        # What the last `step` returned, so that the next need not pack it again.
        self._last: tuple[list[Any], Any, Carried] | None = None

    def collect(self, agent: Agent, state: LoopState) -> tuple[LoopState, Rollout]:
        own, train, collected = pack(agent, state.train, _collected(state), join=self._join)
        collector = _Collector(
            own, agent.rollout_length, self._env, state.actor, self._devices, self._deterministic
        )
        unpacked, rollout = unpack(*collector.rollout(train, collected))
        return collector.into(state, unpacked), rollout

    def step(self, agent: Agent, state: LoopState, rounds: int) -> tuple[LoopState, UpdateTotals]:
        own, train, collected, pending = self.carried(agent, state)
        learning = Learning(train, self.no_totals(agent, state), state.replay)
        collector = _Collector(
            own, agent.rollout_length, self._env, state.actor, self._devices, self._deterministic
        )
        learner = overlap.choose(
            self._lag > 0 and agent.rollout_length > 1, self._devices.count, self._deterministic
        )
        # Skip this call for agents that have nothing to refresh.
        refresh = agent._refreshes and overlap.refresh.jitted(self._deterministic)
        work = None
        try:
            for left in reversed(range(rounds)):
                if self._lag == 0:
                    collected, rollout = collector.rollout(learning.train, collected)
                    learning = learner(own, learning, collected, rollout).finish()
                    continue
                if pending is None:
                    collector.run(learning.train, collected)
                else:
                    if refresh:
                        pending = refresh(own, learning.train, collected, pending)
                    work = learner(own, learning, collected, pending)
                    collector.run(learning.train, collected, work.advance)
                    learning, work = work.finish(), None
                collected, pending = collector.finish(collected, learning.train if left else None)
        except BaseException:
            with contextlib.suppress(Exception):
                self.surviving_replay = (work.so_far() if work else learning).replay
            raise
        train, (faults, learnt), unpacked, pending_rollout = unpack(
            learning.train, learning.totals, collected, pending or pack(None)[0]
        )
        unpacked = unpacked._replace(faults=_earliest(state.faults, unpacked.faults, faults))
        state = state.replace(train=train, replay=learning.replay, pending=pending_rollout)
        state = collector.into(state, unpacked)
        self._last = *_flatten(agent, state), Carried(own, learning.train, collected, pending)
        return state, learnt

    def carried(self, agent: Agent, state: LoopState) -> Carried:
        leaves, structure = _flatten(agent, state)
        if self._last:
            old_leaves, old_structure, carried = self._last
            if structure == old_structure and all(map(operator.is_, leaves, old_leaves)):
                return carried
        own, train, collected, pending = pack(
            agent, state.train, _collected(state), state.pending, join=self._join
        )
        return Carried(own, train, collected, None if state.pending is None else pending)

    def no_totals(self, agent: Agent, state: LoopState) -> Packed:
        """Return the initial `totals` of a `Learning`: no faults and no updates."""
        if self._zeros is None:
            state = state.replace(actor=_collected(state).actor, pending=None)
            rollout = shared.rollout_shapes(agent, state)
            arguments = agent, state.train, state.replay, rollout, state.actor.key, state.faults
            shapes = shared.learn_program.usual.eval_shape(*arguments)[-1]
            zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
            totals = np.full(len(FAULTS), NEVER, np.int32), zeros
            (self._zeros,) = pack(jax.device_put(totals), join=self._join)
        return self._zeros


class _Collector:
    """Steps the simulator through whole rollouts, alternating between its environment groups."""

    def __init__(
        self,
        agent: Packed,
        length: int,
        env: Env,
        actor: Actor,
        devices: Devices,
        deterministic: bool,
    ) -> None:
        self._agent, self._env, self._env_state, self._devices = agent, env, actor.env, devices
        self._length, rows = length, collecting.rows_for(env.spec, actor.timestep)
        # Reused in each step. That is safe: once an action is back, the device has read them.
        count = env.num_envs // devices.hosts // env.groups
        self._bytes = [rows.blank(count) for _ in range(env.groups)]
        self._begin = collecting.begin.jitted(deterministic)
        self._act_step = collecting.act_step.jitted(deterministic)
        self._finish_and_begin = collecting.finish_and_begin.jitted(deterministic)
        # One entry for each group that has begun the current rollout.
        self._buffers: list[Packed] = []
        self._waits: list[Wait] = []

    def rollout(self, train: Packed, collected: Packed) -> list[Packed]:
        self.run(train, collected)
        return self.finish(collected)

    def run(
        self, train: Packed, collected: Packed, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        """Choose and send all of a rollout's actions, calling `meanwhile` once in each step.

        It acts with the train state `train`, and leaves the last step for `finish` to wait for.
        """
        agent, groups = self._agent, self._env.groups
        buffers, waits = self._buffers, self._waits
        for group in range(len(buffers), groups):
            buffer, action = self._begin(agent, train, collected, group, groups)
            buffers.append(buffer)
            waits.append(self._send(group, action))
        meanwhile()
        for _ in range(self._length - 1):
            for group in range(groups):
                step = self._receive(group)
                buffers[group], action = self._act_step(
                    agent, train, collected, buffers[group], step
                )
                waits[group] = self._send(group, action)
            meanwhile()

    def finish(self, collected: Packed, next_train: Packed | None = None) -> list[Packed]:
        """Wait for the last step, and return the packed `Collected` and `Rollout`.

        Given `next_train`, the same call also chooses and sends the next rollout's first actions.
        """
        buffers, steps = self._buffers, list(map(self._receive, range(self._env.groups)))
        self._buffers, self._waits = [], []
        if next_train is None:
            return collecting.finish(self._env.spec, collected, buffers, steps)
        finished, (buffer, action) = self._finish_and_begin(
            self._agent, next_train, collected, steps, *buffers
        )
        self._buffers, self._waits = [buffer], [self._send(0, action)]
        return finished

    def into(self, state: LoopState, collected: Collected) -> LoopState:
        return collected._replace(actor=collected.actor._replace(env=self._env_state)).into(state)

    def _send(self, group: int, action: Any) -> Wait:
        action = self._devices.download(action)
        if self._env.groups == 1:
            return self._env.send(self._env_state, action)
        return self._env.send_group(self._env_state, group, action)

    def _receive(self, group: int) -> Any:
        step, views = self._bytes[group]
        self._env_state, timestep = self._waits[group]()
        obs, *rest = jax.tree.leaves(timestep)
        for view, leaf in zip(views, (self._env.spec.newest_frame(obs), *rest), strict=True):
            view[...] = leaf
        return self._devices.upload(step)


def _collected(state: LoopState) -> Collected:
    return Collected(
        state.actor._replace(env=None), state.faults, state.train.steps, state.train.episodes
    )


def _flatten(agent: Agent, state: LoopState) -> tuple[list[Any], Any]:
    return jax.tree.flatten((agent, state.train, _collected(state), state.pending))


@jax.jit
def _earliest(*faults: Array) -> Array:
    return jnp.stack(faults).min(axis=0)
