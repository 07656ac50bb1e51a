"""The pipelined loop: the host steps a costly simulator while the device learns.

With a lag of 1, a round chooses its first actions, sends them, and sets the learner going on the
previous round's rollout before it waits for the simulator. The lag is fixed, so a seed still
fixes the run. Of each frame stack only the newest frame is uploaded.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purerl.agents.base import Agent, TrainState
from purerl.envs.base import Env
from purerl.loops import state as shared
from purerl.loops.devices import BY_COLUMN, Devices
from purerl.loops.state import Actor, Collected, Learnt, LoopState
from purerl.types import Array, PyTree, Rollout, TimeStep


class _Tape(NamedTuple):
    """A rollout being written on the device.

    Attributes:
        obs: `[T + 1, B, ...]`.
        answers: The actions and extras, `[T, B, ...]`.
        keys: `[T]`, one for each action.
        row: The newest row written.
        newest: That row of `obs`. A program that read it there would first copy all the rows.
        last: That row's `last`.
    """

    obs: Array
    answers: PyTree
    keys: Array
    row: Array
    newest: Array
    last: Array
    memory: PyTree


class Pipelined:
    def __init__(self, env: Env, lag: int, devices: Devices) -> None:
        self._env, self._lag, self._devices = env, lag, devices

    def collect(self, agent: Agent, state: LoopState) -> tuple[LoopState, Rollout]:
        return self._collect(agent, state, meanwhile=lambda state: state)

    def step(self, agent: Agent, state: LoopState, rounds: int) -> tuple[LoopState, Learnt]:
        return shared.run_rounds(functools.partial(self._round, agent), state, rounds)

    def _round(self, agent: Agent, state: LoopState) -> tuple[LoopState, Learnt]:
        if self._lag == 0:
            return shared.dispatch_learn(agent, *self.collect(agent, state))
        learnt = None

        def learn(state: LoopState) -> LoopState:
            nonlocal learnt
            if state.pending is not None:
                state, learnt = shared.dispatch_learn(agent, state, state.pending)
            return state

        state, rollout = self._collect(agent, state, meanwhile=learn)
        return state.replace(pending=rollout), learnt or shared.nothing_learnt(
            agent, state, rollout
        )

    def _collect(
        self, agent: Agent, state: LoopState, meanwhile: Callable[[LoopState], LoopState]
    ) -> tuple[LoopState, Rollout]:
        # The whole rollout acts with the parameters that the round began with.
        acting, env_state, spec = state.train, state.actor.env, self._env.spec
        actor = state.actor._replace(env=None)
        tape, action = _begin(agent, acting, actor)
        devices, rows = self._devices, []
        for t in range(agent.rollout_length):
            wait = self._env.send(env_state, devices.download(action))
            if t == 0:
                state = meanwhile(state)
            env_state, timestep = wait()
            frame = devices.upload(spec.newest_frame(timestep.obs))
            rows.append(_without_obs(timestep))
            if t + 1 < agent.rollout_length:
                tape, action = _continue(agent, acting, tape, frame, devices.upload(timestep.last))
        later = devices.upload(jax.tree.map(lambda *arrays: np.stack(arrays), *rows), BY_COLUMN)
        collected, rollout = _finish(acting, actor, state.faults, tape, frame, later)
        collected = collected._replace(actor=collected.actor._replace(env=env_state))
        return collected.into(state), rollout


@jax.jit
def _begin(agent: Agent, train: TrainState, actor: Actor) -> tuple[_Tape, Array]:
    length, obs = agent.rollout_length, actor.timestep.obs
    keys = jax.random.split(shared.round_key(actor.key, train, shared.ACTING), length)
    action, _, extras = jax.eval_shape(agent.act, train, obs, keys[0], actor.memory)
    answers = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), (action, extras))
    rows = jnp.broadcast_to(obs, (length + 1, *obs.shape))
    tape = _Tape(rows, answers, keys, jnp.int32(0), obs, actor.timestep.last, actor.memory)
    return _act(agent, train, tape, obs)


@functools.partial(jax.jit, donate_argnames="tape")
def _continue(
    agent: Agent, train: TrainState, tape: _Tape, frame: Array, last: Array
) -> tuple[_Tape, Array]:
    tape, obs = _observe(train, tape, frame)
    return _act(agent, train, tape._replace(last=last), obs)


@functools.partial(jax.jit, donate_argnames="tape")
def _finish(
    train: TrainState, actor: Actor, faults: Array, tape: _Tape, frame: Array, later: TimeStep
) -> tuple[Collected, Rollout]:
    tape, _ = _observe(train, tape, frame)
    first = _without_obs(actor.timestep)
    timesteps = jax.tree.map(lambda row, rows: jnp.concatenate([row[None], rows]), first, later)
    action, extras = tape.answers
    rollout = Rollout(timesteps._replace(obs=tape.obs), action, extras, actor.memory)
    return shared.account(train, actor, faults, rollout, tape.memory), rollout


def _without_obs(timestep: Any) -> TimeStep:
    return timestep._replace(obs=None)


def _observe(train: TrainState, tape: _Tape, frame: Array) -> tuple[_Tape, Array]:
    obs = train.spec.push_frame(tape.newest, frame, tape.last)
    return tape._replace(obs=tape.obs.at[tape.row + 1].set(obs), row=tape.row + 1, newest=obs), obs


def _act(agent: Agent, train: TrainState, tape: _Tape, obs: Array) -> tuple[_Tape, Array]:
    action, memory, extras = agent.act(train, obs, tape.keys[tape.row], tape.memory)
    answers = jax.tree.map(lambda rows, x: rows.at[tape.row].set(x), tape.answers, (action, extras))
    memory = shared.forget(agent, train.spec, memory, tape.last)
    return tape._replace(answers=answers, memory=memory), train.spec.to_env(action)
