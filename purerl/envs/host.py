"""The base of environments that run outside JAX, and how a compiled program steps them."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import mlir

from purerl import _accel
from purerl.envs.base import Env, Wait
from purerl.envs.spaces import pack_action
from purerl.jax_utils import debugging, on_cpu, staged
from purerl.system import fast_paths
from purerl.types import Array, PyTree, TimeStep

_ACTION_NAMES = {
    "Acrobot": ("TORQUE −1", "NOOP", "TORQUE +1"),
    "CartPole": ("LEFT", "RIGHT"),
    "LunarLander": ("NOOP", "LEFT ENGINE", "MAIN ENGINE", "RIGHT ENGINE"),
    "MountainCar": ("LEFT", "NOOP", "RIGHT"),
}


FAILED = 255  # fills the handle once a relayed step has raised


@dataclasses.dataclass(frozen=True, eq=False)
class Relay:
    """A simulator's traceable `step(handle, action)`, which programs reach by slot number alone.

    Attributes:
        mailbox: If Python steps the simulator, the memory through which it serves a program.
    """

    step: Callable[[Array, Array], PyTree]
    slots: tuple[int, ...]
    simulator: Any
    mailbox: Any = None

    def __call__(self, handle: Array, action: Array) -> PyTree:
        return self.step(handle, action)

    def __reduce__(self) -> Any:
        return tuple, (self.slots,)


class Simulator(Protocol):
    """The interface of a running batch of environments: `send` actions, then `recv` a time step."""

    def send(self, action: np.ndarray) -> None: ...

    def recv(self) -> TimeStep: ...

    def render(self) -> np.ndarray: ...


class SimulatorGroups:
    """Joins several simulators into one. Each has an equal share of the rows, in order."""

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
    """The state of a `HostEnv`: a reference to its running simulator.

    The reference is static, so a compiled program keeps its simulator alive and never uses another.

    Attributes:
        handle: Each step takes and returns it, which keeps the steps of a program in order.
        relayed: Whether a compiled step goes through the relay of `purerl._accel`. Its program has
            to be run by `HostEnv.serve`. If a step raises, the program goes on with a handle that
            is `FAILED`.
    """

    simulator: Simulator = struct.field(pytree_node=False)
    handle: Any = struct.field(default_factory=lambda: np.zeros(8, np.uint8))
    relayed: bool = struct.field(pytree_node=False, default=False)


def _host_states(tree: Any) -> list[HostState]:
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, HostState))
    return [node for node in nodes if isinstance(node, HostState)]


def simulators_in(tree: Any) -> list[Simulator]:
    return [state.simulator for state in _host_states(tree)]


def with_relay(tree: Any, relayed: bool) -> Any:
    """Return a tree in which every `HostState` is marked as `relayed`, or as not."""

    def is_host(node: Any) -> bool:
        return isinstance(node, HostState)

    def mark(node: Any) -> Any:
        return node.replace(relayed=relayed) if is_host(node) else node

    return jax.tree.map(mark, tree, is_leaf=is_host)


def has_failed(env_state: Any) -> Array:
    """Return a scalar that is true if a relayed step of a simulator in this state has raised."""
    return jnp.array([(x.handle == FAILED).all() for x in _host_states(env_state)]).any()


_relays: MutableMapping[int, Relay] = weakref.WeakValueDictionary()


class HostEnv(Env):
    """An `Env` whose `Simulator` runs outside JAX. A subclass implements `_start`."""

    def reset(self, key: Array) -> tuple[HostState, TimeStep]:
        # Hashed, not counted up from a seed: neighbouring runs must not share streams.
        entropy = np.random.SeedSequence(np.asarray(jax.random.key_data(key)).tolist())
        seeds = entropy.generate_state(self.num_envs) >> 1
        shares = np.split(seeds[self.rows or slice(None)], self.groups)
        states, timesteps = zip(*(self._start(share.tolist()) for share in shares), strict=True)
        state, timestep = states[0], timesteps[0]
        if self.groups > 1:
            state = HostState(SimulatorGroups([each.simulator for each in states]))
            timestep = _concatenate(timesteps)
        self._shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), timestep)
        return state, timestep

    def step(self, state: HostState, action: Array) -> tuple[HostState, TimeStep]:
        # Under jit even a constant action has to be staged, or the step would run only once.
        if not staged():
            return self.send(state, action)()
        self._check_shape(action := pack_action(self.spec, action))
        return self._traced_step(state, self.spec.clip(action))

    def send(self, state: HostState, action: Any) -> Wait:
        state.simulator.send(self._checked(np.asarray(pack_action(self.spec, action))))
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

    def can_relay(self) -> bool:
        suits = on_cpu() and not debugging() and fast_paths.enabled("relay")
        kernel: Any = "relay" if self._through_xla else "mailbox"
        return suits and _accel.load_kernel(kernel) is not None

    @property
    def _through_xla(self) -> bool:
        """Whether the simulator has a native step that XLA can call. Otherwise Python steps it."""
        return False

    def relay(self, simulator: Simulator) -> Relay:
        """Return the traceable step through which programs call `simulator`, creating it if needed.

        It is reused as long as anything refers to it.
        """
        return _relays.get(id(simulator)) or _relays.setdefault(
            id(simulator), self._new_relay(simulator)
        )

    def serve(
        self, simulator: Any, program: Callable[[], Any], vet: Callable[[TimeStep], object] | None
    ) -> tuple[Any, BaseException | None]:
        """Run a `program` of relayed steps to its end, and return its result and any step's error.

        If Python steps the simulator, it does so on this thread, while the program is suspended.
        It then gives each time step to `vet`.
        """
        if (mailbox := self.relay(simulator).mailbox) is None:
            return program(), None
        into = jax.tree.unflatten(jax.tree.structure(self._shapes), mailbox.results[1:])
        with self._stepping(simulator, mailbox.operand, into) as step:
            return mailbox.serve(program, (lambda: (step(), vet(into))) if vet else step, FAILED)

    @contextlib.contextmanager
    def _stepping(
        self, simulator: Any, action: np.ndarray, into: TimeStep
    ) -> Iterator[Callable[[], None]]:
        """Yield a function that steps on what `action` then holds, and fills `into`."""
        buffers = jax.tree.leaves(into)

        def step() -> None:
            simulator.send(action.copy())
            for buffer, rows in zip(buffers, jax.tree.leaves(simulator.recv()), strict=True):
                buffer[...] = rows

        yield step

    def _start(self, seeds: list[int]) -> tuple[HostState, TimeStep]:
        raise NotImplementedError

    def _traced_step(self, state: HostState, action: Array) -> tuple[HostState, TimeStep]:
        if state.relayed:
            handle, timestep = stage(self.relay(state.simulator), state.handle, action)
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

        if not (on_cpu() and fast_paths.enabled("in_place_callbacks")):
            # Ordered, because a pure callback may be dropped or repeated.
            return state, io_callback(call, self._shapes, action, ordered=True)
        # On a CPU the callback can write into XLA's buffers directly, which is much faster.
        shapes = jax.ShapeDtypeStruct(outside.handle.shape, outside.handle.dtype), self._shapes
        step = buffer_callback(
            call_in_place, shapes, has_side_effect=True, input_output_aliases={0: 0}
        )
        handle, timestep = stage(step, state.handle, action)
        return state.replace(handle=handle), timestep

    def _new_relay(self, simulator: Any) -> Relay:
        handle = jax.ShapeDtypeStruct((8,), np.uint8)
        results, structure = jax.tree.flatten((handle, self._shapes))
        dtype = jax.dtypes.canonicalize_dtype(self.spec.action_dtype)
        action = jax.ShapeDtypeStruct((len(self._shapes.last), *self.spec.action_shape), dtype)
        mailbox = _accel.load_kernel("mailbox").Mailbox(action, results)

        def step(*operands: Array) -> Any:
            return jax.tree.unflatten(structure, mailbox.slot(results, *operands))

        return Relay(step, (mailbox.slot.number,), simulator, mailbox)


def _lower(context: Any, *operands: Any, call: Any, results: Any, owner: Any) -> Any:
    context.module_context.add_keepalive(owner)  # which keeps its simulator alive
    return mlir.lower_fun(call)(context, *operands)


_step = Primitive("simulator_step")
_step.multiple_results = True
_step.def_abstract_eval(lambda *_, call, results, owner: results)
mlir.register_lowering(_step, _lower)


def stage(step: Callable[[Array, Array], PyTree], handle: Array, action: Array) -> PyTree:
    """Call a simulator's `step(handle, action)` within a program that is being traced.

    JAX dispatches a program with a declared effect through Python, at about 2 ms a call. This
    primitive declares none to JAX, while XLA still sees the calls as side effects, and neither
    drops nor repeats them.
    """
    jitted = jax.jit(step)  # traced once, for the shapes and for the lowering
    shapes, structure = jax.tree.flatten(jax.eval_shape(jitted, handle, action))
    results = tuple(jax.core.ShapedArray(shape.shape, shape.dtype) for shape in shapes)

    def call(*args: Array) -> list[Any]:
        return jax.tree.leaves(jitted(*args))

    found = _step.bind(handle, action, call=call, results=results, owner=step)
    return jax.tree.unflatten(structure, found)
