"""The pipelined loop: the host steps a costly simulator while the device learns.

With a lag of 1, a round acts with the parameters that it began with, and learns from the previous
round's rollout while it waits for the simulator. The lag is fixed, so a seed still fixes the run.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purerl import fast_paths
from purerl.agents.base import Agent
from purerl.envs.base import Env
from purerl.loops import collecting, learners
from purerl.loops import state as shared
from purerl.loops.devices import Devices
from purerl.loops.learners import Learning
from purerl.loops.packing import Packed, pack, unpack
from purerl.loops.state import Actor, Collected, Learnt, LoopState
from purerl.types import Rollout


class Pipelined:
    def __init__(self, env: Env, lag: int, devices: Devices) -> None:
        self._env, self._lag, self._devices = env, lag, devices
        # On several devices, leaves that lie differently cannot be joined.
        self._join = devices.count == 1 and fast_paths.enabled("packing")
        self._zeros: Learnt | None = None

    def collect(self, agent: Agent, state: LoopState) -> tuple[LoopState, Rollout]:
        collector = _Collector(agent, self._env, state.actor, self._devices)
        train, collected = pack(state.train, _collected(state), join=self._join)
        collected, rollout = unpack(*collector.rollout(train, collected))
        return collector.into(state, collected), rollout

    def step(self, agent: Agent, state: LoopState, rounds: int) -> tuple[LoopState, Learnt]:
        collector = _Collector(agent, self._env, state.actor, self._devices)
        learner = learners.choose(self._lag > 0 and agent.rollout_length > 1, self._devices.count)
        learning, collected, pending = self.packed(agent, state)
        for _ in range(rounds):
            if self._lag == 0:
                collected, rollout = collector.rollout(learning.train, collected)
                learning = learner(agent, learning, collected, rollout).finish()
            elif pending is None:
                collected, pending = collector.rollout(learning.train, collected)
            else:
                if learners.refreshes(agent):
                    pending = learners.refresh(agent, learning.train, pending)
                work = learner(agent, learning, collected, pending)
                collected, pending = collector.rollout(learning.train, collected, work.advance)
                learning = work.finish()
        train, (faults, learnt), unpacked, pending_rollout = unpack(
            learning.train, learning.totals, collected, pending or pack(None)[0]
        )
        state = state.replace(train=train, replay=learning.replay, pending=pending_rollout)
        state = collector.into(state, unpacked)
        return state.replace(faults=jnp.minimum(faults, state.faults)), learnt

    def packed(self, agent: Agent, state: LoopState) -> tuple[Learning, Packed, Packed | None]:
        """What rounds carry: the `Learning`, the `Collected` and the rollout that is pending."""
        collected = _collected(state)
        if self._zeros is None:
            self._zeros = _nothing_learnt(agent, state.replace(actor=collected.actor, pending=None))
        train, totals, packed, pending = pack(
            state.train, (state.faults, self._zeros), collected, state.pending, join=self._join
        )
        learning = Learning(train, totals, state.replay)
        return learning, packed, None if state.pending is None else pending


class _Collector:
    """Steps the simulator through whole rollouts. Its groups of environments take turns."""

    def __init__(self, agent: Agent, env: Env, actor: Actor, devices: Devices) -> None:
        self._agent, self._env, self._env_state, self._devices = agent, env, actor.env, devices
        self._rows = collecting.rows_for(env.spec, actor.timestep)
        self._begin, self._go_on = collecting.begin.jitted(), collecting.go_on.jitted()
        self._finish = collecting.finish.jitted()

    def rollout(
        self, train: Packed, collected: Packed, meanwhile: Callable[[], None] = lambda: None
    ) -> list[Packed]:
        """The new `Collected`, and the `Rollout`. `meanwhile` is called once in each step."""
        agent, groups = self._agent, range(self._env.groups)
        buffers: dict[int, Packed] = {}
        waits: dict[int, Any] = {}
        for t in range(agent.rollout_length):
            for group in groups:
                if t == 0:
                    buffers[group], action = self._begin(
                        agent, train, collected, group, len(groups)
                    )
                else:
                    step = self._receive(waits[group])
                    buffers[group], action = self._go_on(
                        agent, train, collected, buffers[group], step
                    )
                waits[group] = self._send(group, self._devices.download(action))
            meanwhile()
        steps = [self._receive(wait) for wait in waits.values()]
        return self._finish(self._env.spec, collected, list(buffers.values()), steps)

    def into(self, state: LoopState, collected: Collected) -> LoopState:
        return collected._replace(actor=collected.actor._replace(env=self._env_state)).into(state)

    def _send(self, group: int, action: Any) -> Any:
        if self._env.groups == 1:
            return self._env.send(self._env_state, action)
        return self._env.send_group(self._env_state, group, action)

    def _receive(self, wait: Any) -> Any:
        self._env_state, timestep = wait()
        timestep = collecting.newest_only(self._env.spec, timestep)
        return self._devices.upload(self._rows.to_bytes(timestep))


def _collected(state: LoopState) -> Collected:
    return Collected(
        state.actor._replace(env=None), state.faults, state.train.steps, state.train.episodes
    )


def _nothing_learnt(agent: Agent, state: LoopState) -> Learnt:
    """Zeros in the shape of what a round's learning gives."""
    rollout = shared.rollout_shapes(agent, state)
    arguments = agent, state.train, state.replay, rollout, state.actor.key, state.faults
    shapes = shared.learn_program.usual.eval_shape(*arguments)[-1]
    return jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), shapes)
