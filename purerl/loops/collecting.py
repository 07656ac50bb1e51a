"""The pipelined loop's programs for one rollout: begin it, go on with it, and finish it.

They take and return `Packed` state. What the simulator gives comes as one array of bytes, which
has only the newest frame of each stack.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purerl._accel import Program
from purerl.agents.base import Agent
from purerl.agents.state import TrainState
from purerl.loops import state as shared
from purerl.loops.packing import Packed, Rows, pack, unpack
from purerl.loops.state import Collected
from purerl.types import Array, PyTree, Rollout, Spec, TimeStep


class _Buffer(NamedTuple):
    """One group of environments' part of a rollout, as it is being written on the device.

    Attributes:
        timesteps: `[T + 1, B, ...]`.
        answers: The actions and extras, `[T, B, ...]`.
        keys: `[T]`, one for each action.
        row: The newest row written.
        obs: That row's. A program that read it from `timesteps` would first copy all the rows.
        last: That row's.
    """

    timesteps: TimeStep
    answers: PyTree
    keys: Array
    row: Array
    obs: Array
    last: Array
    memory: PyTree


def rows_for(spec: Spec, timestep: TimeStep) -> Rows:
    """How such a time step is sent to the device, with only the newest frame of each stack."""
    shape = len(timestep.last), *spec.frame_shape
    frame: Any = jax.ShapeDtypeStruct(shape, timestep.obs.dtype)
    return Rows(timestep._replace(obs=frame))


def with_counters(train: TrainState, collected: Collected) -> TrainState:
    return train.replace(steps=collected.steps, episodes=collected.episodes)


@functools.partial(Program, static_argnums=(3, 4))
def begin(
    packed_agent: Packed, packed_train: Packed, packed: Packed, group: int, groups: int
) -> tuple[Packed, Array]:
    """A new buffer for one of several equal `groups`, and that group's first actions."""
    agent, train, collected = unpack(packed_agent, packed_train, packed)
    train, actor, length = with_counters(train, collected), collected.actor, agent.rollout_length
    first, memory = jax.tree.map(
        lambda rows: jnp.split(rows, groups)[group], (actor.timestep, actor.memory)
    )
    keys = jax.random.split(shared.round_key(actor.key, train, shared.ACTING), groups * length)
    keys = keys[group * length : (group + 1) * length]
    action, _, extras = jax.eval_shape(agent.act, train, first.obs, keys[0], memory)
    answers = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), (action, extras))
    rows = jax.tree.map(lambda x: jnp.broadcast_to(x, (length + 1, *x.shape)), first)
    buffer = _Buffer(rows, answers, keys, jnp.int32(0), first.obs, first.last, memory)
    return _act(agent, train, buffer, packed.joins)


@functools.partial(Program, donate_argnames="packed_buffer")
def act_step(
    packed_agent: Packed, packed_train: Packed, packed: Packed, packed_buffer: Packed, step: Array
) -> tuple[Packed, Array]:
    """The buffer with one more `step` of the simulator, and the actions that answer it."""
    agent, train, collected, buffer = unpack(packed_agent, packed_train, packed, packed_buffer)
    buffer = _observe(train.spec, buffer, step)
    return _act(agent, with_counters(train, collected), buffer, packed.joins)


@functools.partial(Program, static_argnums=0)
def finish(spec: Spec, packed: Packed, buffers: list[Packed], steps: list[Array]) -> list[Packed]:
    """From each group's buffer and last step: the new `Collected`, and the `Rollout`."""
    collected, *parts = unpack(packed, *buffers)
    parts = [_observe(spec, buffer, step) for buffer, step in zip(parts, steps, strict=True)]

    def joined(name: str, axis: int) -> Any:
        trees = (getattr(part, name) for part in parts)
        return jax.tree.map(lambda *rows: jnp.concatenate(rows, axis), *trees)

    action, extras = joined("answers", 1)
    rollout = Rollout(joined("timesteps", 1), action, extras, collected.actor.memory)
    collected = shared.record_rollout(spec, collected, rollout, joined("memory", 0))
    return pack(collected, rollout, join=packed.joins)


@functools.partial(Program, donate_argnames="first")
def finish_and_begin(
    agent: Packed, train: Packed, packed: Packed, steps: list[Array], first: Packed, *rest: Packed
) -> tuple[list[Packed], tuple[Packed, Array]]:
    """`finish` a rollout and `begin` the next for the `first` group's buffer, in one call."""
    buffers = [first, *rest]
    finished = finish(unpack(train)[0].spec, packed, buffers, steps)
    return finished, begin(agent, train, finished[0], 0, len(buffers))


def _observe(spec: Spec, buffer: _Buffer, step: Array) -> _Buffer:
    timestep = rows_for(spec, jax.tree.map(lambda rows: rows[0], buffer.timesteps)).from_bytes(step)
    timestep = timestep._replace(obs=spec.push_frame(buffer.obs, timestep.obs, buffer.last))
    row = buffer.row + 1
    timesteps = _write(buffer.timesteps, row, timestep)
    return buffer._replace(timesteps=timesteps, row=row, obs=timestep.obs, last=timestep.last)


def _act(agent: Agent, train: TrainState, buffer: _Buffer, join: bool) -> tuple[Packed, Array]:
    action, memory, extras = agent.act(train, buffer.obs, buffer.keys[buffer.row], buffer.memory)
    answers = _write(buffer.answers, buffer.row, (action, extras))
    memory = shared.reset_recurrent_state(agent, train.spec, memory, buffer.last)
    (packed,) = pack(buffer._replace(answers=answers, memory=memory), join=join)
    return packed, train.spec.to_env(action)


def _write(tree: PyTree, index: Array, row: PyTree) -> PyTree:
    return jax.tree.map(lambda rows, x: rows.at[index].set(x), tree, row)
