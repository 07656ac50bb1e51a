"""What environments that run outside JAX share: specs, seeds, action checks and the callback."""

import functools
import weakref
from collections.abc import Iterable, MutableMapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from purerl.envs import staging
from purerl.envs.base import Env, Wait
from purerl.errors import InputError
from purerl.programs import current_device, staged
from purerl.types import Array, TimeStep

_ACTION_NAMES = {
    "Acrobot": ("TORQUE −1", "NOOP", "TORQUE +1"),
    "CartPole": ("LEFT", "RIGHT"),
    "LunarLander": ("NOOP", "LEFT ENGINE", "MAIN ENGINE", "RIGHT ENGINE"),
    "MountainCar": ("LEFT", "NOOP", "RIGHT"),
}


class Simulator(Protocol):
    """A running batch of environments."""

    def send(self, action: np.ndarray) -> None: ...

    def recv(self) -> TimeStep: ...

    def render(self) -> np.ndarray: ...


class Groups:
    """Several simulators as one. Each has an equal share of the rows, in order."""

    def __init__(self, simulators: list[Simulator]) -> None:
        self.simulators = simulators

    def send(self, action: np.ndarray) -> None:
        shares = np.split(action, len(self.simulators))
        for simulator, share in zip(self.simulators, shares, strict=True):
            simulator.send(share)

    def recv(self) -> TimeStep:
        return _concatenate([simulator.recv() for simulator in self.simulators])

    def render(self) -> np.ndarray:
        return self.simulators[0].render()


def _concatenate(timesteps: Iterable[TimeStep]) -> TimeStep:
    return jax.tree.map(lambda *rows: np.concatenate(rows), *timesteps)


class HostState(struct.PyTreeNode):
    """Names a simulator. It is static, so a compiled program keeps its simulator alive and is
    never used with another. `handle` only orders the calls within a program.
    """

    simulator: Simulator = struct.field(pytree_node=False)
    handle: Any = struct.field(default_factory=lambda: np.zeros(8, np.uint8))


def _host_states(tree: Any) -> list[HostState]:
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, HostState))
    return [node for node in nodes if isinstance(node, HostState)]


def simulators_in(tree: Any) -> list[Simulator]:
    return [state.simulator for state in _host_states(tree)]


def has_failed(env_state: Any) -> Array:
    """Whether a relayed step of the simulator within this state has raised, as a scalar."""
    return jnp.array([(x.handle == staging.FAILED).all() for x in _host_states(env_state)]).any()


_relays: MutableMapping[int, staging.Relay] = weakref.WeakValueDictionary()


class HostEnv(Env):
    """An `Env` over a `Simulator`. A subclass gives `_start`.

    Attributes:
        rows: The environments that this process runs, if other hosts run the rest.
    """

    rows: range | None = None

    def reset(self, key: Array) -> tuple[HostState, TimeStep]:
        # Hashed, not counted up from a seed: neighbouring runs must not share streams.
        entropy = np.random.SeedSequence(np.asarray(jax.random.key_data(key)).tolist())
        seeds = entropy.generate_state(self.num_envs) >> 1
        shares = np.split(seeds[self.rows or slice(None)], self.groups)
        states, timesteps = zip(*(self._start(share.tolist()) for share in shares), strict=True)
        state, timestep = states[0], timesteps[0]
        if self.groups > 1:
            state = HostState(Groups([each.simulator for each in states]))
            timestep = _concatenate(timesteps)
        self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), timestep)
        return state, timestep

    def step(self, state: HostState, action: Array) -> tuple[HostState, TimeStep]:
        # Under jit even a constant action has to be staged, or the step would run only once.
        if not staged():
            return self.send(state, action)()
        self._check_shape(action)
        return self._traced_step(state, self.spec.clip(action))

    def send(self, state: HostState, action: Any) -> Wait:
        state.simulator.send(self._checked(np.asarray(action)))
        return lambda: (state, state.simulator.recv())

    def send_group(self, state: Any, group: int, action: Any) -> Wait:
        simulator = state.simulator.simulators[group]
        simulator.send(self._checked(np.asarray(action), self.groups))
        return lambda: (state, simulator.recv())

    def render(self, state: HostState) -> np.ndarray:
        return state.simulator.render()

    def action_names(self) -> tuple[str, ...]:
        names = _ACTION_NAMES.get(self.name.partition("-v")[0], ())
        return names if self.spec.choices == (len(names),) else super().action_names()

    def relay(self, simulator: Simulator) -> staging.Relay:
        """The same for as long as anything holds it, such as a program that calls it."""
        return _relays.get(id(simulator)) or _relays.setdefault(
            id(simulator), self._new_relay(simulator)
        )

    def _start(self, seeds: list[int]) -> tuple[HostState, TimeStep]:
        raise NotImplementedError

    def _traced_step(self, state: HostState, action: Array) -> tuple[HostState, TimeStep]:
        if staging.is_relayed():
            handle, timestep = staging.stage(self.relay(state.simulator), state.handle, action)
            return state.replace(handle=handle), timestep
        outside = HostState(state.simulator)

        def call(action: Any) -> TimeStep:
            try:
                return self.send(outside, action)()[1]
            except BaseException as error:
                self.failure = error
                raise

        def call_in_place(context: Any, buffers: Any, handle: Any, action: Any) -> None:
            for buffer, rows in zip(*map(jax.tree.leaves, (buffers[1], call(action))), strict=True):
                np.asarray(buffer)[...] = rows

        if current_device().platform != "cpu":
            # Ordered, because a pure callback may be dropped or repeated.
            return state, io_callback(call, self._shapes, action, ordered=True)
        # A CPU's buffers can be written where they lie, which is much quicker.
        shapes = jax.ShapeDtypeStruct(outside.handle.shape, outside.handle.dtype), self._shapes
        step = buffer_callback(
            call_in_place, shapes, has_side_effect=True, input_output_aliases={0: 0}
        )
        handle, timestep = staging.stage(step, state.handle, action)
        return state.replace(handle=handle), timestep

    def _new_relay(self, simulator: Any) -> staging.Relay:
        from purerl.kernels import relay  # no other device has a need of LLVM

        outside = HostState(simulator)

        def call_in_place(operands: list[np.ndarray], results: list[np.ndarray]) -> None:
            (handle, action), buffers = operands, results[1:]
            try:
                if handle[0] != staging.FAILED:
                    _, timestep = self.send(outside, action)()
                    for buffer, rows in zip(buffers, jax.tree.leaves(timestep), strict=True):
                        buffer[...] = rows
                    return
            except BaseException as error:
                self.failure, handle[...] = error, staging.FAILED
            for buffer in buffers:
                buffer.fill(0)

        handle = jax.ShapeDtypeStruct((8,), np.uint8)
        results, structure = jax.tree.flatten((handle, self._shapes))
        dtype = jax.dtypes.canonicalize_dtype(self.spec.action_dtype)
        action = jax.ShapeDtypeStruct((len(self._shapes.last), *self.spec.action_shape), dtype)
        slot = relay.for_function(call_in_place, (handle, action), results)

        def step(*operands: Array) -> Any:
            return jax.tree.unflatten(structure, slot(results, *operands))

        return staging.Relay(step, (slot.number,), simulator)

    @functools.cached_property
    def _action_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.spec.action_bounds

    def _check_shape(self, action: Any, groups: int = 1) -> None:
        rows = (len(self.rows or ()) or self.num_envs) // groups
        if action.shape != (shape := (rows, *self.spec.action_shape)):
            raise InputError(f"{self.name} takes actions of shape {shape}, not {action.shape}.")

    def _checked(self, action: np.ndarray, groups: int = 1) -> np.ndarray:
        """envpool checks nothing: an action out of range can crash the process."""
        self._check_shape(action, groups)
        low, high = self._action_bounds
        safe = np.minimum(np.maximum(action, low), high)
        if not self.spec.discrete:
            if np.isfinite(safe).all():
                return safe
            raise InputError(f"{self.name} was given an action that is not finite.")
        if action.dtype.kind not in "iub" or (safe != action).any():
            raise InputError(f"{self.name} takes integers from {low} to {high}, not {action}.")
        return safe
