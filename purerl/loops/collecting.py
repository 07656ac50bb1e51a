"""The pipelined loop's jitted functions that begin, extend and finish a rollout on the device.

They take and return `Packed` state. Each time step arrives from the simulator as one array of
bytes, with only the newest frame of each stack.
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
    """The partly written rollout of one group of environments, on the device.

    Attributes:
        timesteps: `[T + 1, B, ...]`.
        answers: The actions and extras, `[T, B, ...]`.
        keys: `[T]`, one for each action.
        row: The index of the newest row.
        obs: The newest observations. Reading them from `timesteps` would copy all the rows.
        last: The newest row's `last` flags.
    """

    timesteps: TimeStep
    answers: PyTree
    keys: Array
    row: Array
    obs: Array
    last: Array
    memory: PyTree


def rows_for(spec: Spec, timestep: TimeStep) -> Rows:
    """Return the byte layout for uploading a time step, with only each stack's newest frame."""
    shape = len(timestep.last), *spec.frame_shape
    frame: Any = jax.ShapeDtypeStruct(shape, timestep.obs.dtype)
    return Rows(timestep._replace(obs=frame))


def with_counters(train: TrainState, collected: Collected) -> TrainState:
    return train.replace(steps=collected.steps, episodes=collected.episodes)


@functools.partial(Program, static_argnums=(3, 4))
def begin(
    packed_agent: Packed, packed_train: Packed, packed: Packed, group: int, groups: int
) -> tuple[Packed, Array]:
    """Start a rollout for group number `group` of `groups`. Return its buffer and first actions.

    `packed` is the `Collected`, and the actions are in the environment's units.
    """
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
    """Append a time `step` in bytes to the donated buffer, and return it and the next actions."""
    agent, train, collected, buffer = unpack(packed_agent, packed_train, packed, packed_buffer)
    buffer = _observe(train.spec, buffer, step)
    return _act(agent, with_counters(train, collected), buffer, packed.joins)


@functools.partial(Program, static_argnums=0)
def finish(spec: Spec, packed: Packed, buffers: list[Packed], steps: list[Array]) -> list[Packed]:
    """Append each group's last step, and join the groups' buffers into one rollout.

    Return the packed `Collected`, with its counters and episodes updated, and the packed `Rollout`.
    """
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
    """Finish a rollout and begin the first group's next one, in a single compiled call.

    `first` and `rest` are the groups' buffers. Return `finish`'s result, and `begin`'s.
    """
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
