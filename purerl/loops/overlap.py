"""Ways to run a round's learning while the next rollout is being collected.

A device runs what it is sent in order, so an action would wait behind the whole of the learning.
A CPU has a queue for each thread that calls it, so there the learning is sent from another thread.
A GPU has one queue, so there it is sent in slices, one for each step of the simulator.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.extend.core import get_opaque_trace_state

from purerl._accel import Program
from purerl.jax_utils import flatten_time, on_cpu
from purerl.loops import state as shared
from purerl.loops.collecting import with_counters
from purerl.loops.packing import Packed, pack, unpack
from purerl.system import fast_paths
from purerl.types import Array, PyTree


class Learning(NamedTuple):
    """The part of the loop state that learning updates.

    Attributes:
        train: The train state. Its counts of steps and episodes are those of the last learning.
        totals: The faults, and the `UpdateTotals` of this call's rounds so far.
    """

    train: Packed
    totals: Packed
    replay: PyTree


def _learn(
    agent: Packed,
    kept: Learning,
    replay: PyTree,
    packed: Packed,
    packed_rollout: Packed,
    function: Callable[..., Any] = shared.learn_program.usual,
) -> Learning:
    train, (faults, total), collected, rollout = unpack(*kept[:2], packed, packed_rollout)
    train, replay, faults, learnt = function(
        *unpack(agent),
        with_counters(train, collected),
        replay,
        rollout,
        collected.actor.key,
        faults,
    )
    totals = faults, jax.tree.map(jnp.add, total, learnt)
    packed_train, packed_totals = pack(train, totals, join=packed.joins)
    return Learning(packed_train, packed_totals, replay)


learn = Program(_learn, donate_argnames="replay")


@Program
def refresh(*packed: Packed) -> Packed:
    """Return the refreshed rollout, packed, from a packed agent, state, `Collected` and rollout."""
    agent, train, collected, rollout = unpack(*packed)
    rollout = agent.refresh_rollout(with_counters(train, collected), rollout)
    return pack(rollout, join=packed[-1].joins)[0]


class Learner:
    """Runs one round's learning, on a packed `Collected` and `Rollout`, as one program.

    That `program` is `learn.jitted()`, which `choose` looks up once for all the rounds of a call.
    """

    def __init__(
        self,
        program: Any,
        deterministic: bool,
        agent: Packed,
        learning: Learning,
        collected: Packed,
        rollout: Packed,
    ) -> None:
        self._arguments = agent, learning._replace(replay=None), learning.replay, collected, rollout
        self._program, self._deterministic = program, deterministic
        self._result: Any = None

    def advance(self) -> None:
        """Dispatch the whole round's learning without waiting. Later calls do nothing."""
        if self._result is None:
            self._result = self._program(*self._arguments)

    def finish(self) -> Learning:
        """Return the round's `Learning`, dispatching it first if `advance` has not.

        Call `advance` beforehand for every step of the rollout, or for none.
        """
        self.advance()
        return self._result

    def so_far(self) -> Learning:
        """After an error, return the result if learning was dispatched, or else its input state."""
        _, kept, replay, *_ = self._arguments
        return kept._replace(replay=replay) if self._result is None else self.finish()


class ThreadedLearner(Learner):
    """Runs one round's learning from a background thread, so that a CPU can act meanwhile."""

    def advance(self) -> None:
        if self._result is None:
            # Compiled here, because JAX's settings, such as the default device, are a thread's own.
            compiled = self._program.lower(*self._arguments).compile()
            thread = ThreadPoolExecutor(1)
            self._result = thread.submit(lambda: jax.block_until_ready(compiled(*self._arguments)))
            thread.shutdown(wait=False)

    def finish(self) -> Learning:
        return super().finish().result()  # type: ignore[attr-defined]


class SlicedLearner(Learner):
    """Runs a round's `update_scan` in slices, one per simulator step, so a GPU can act between."""

    _scan: "_Scan | None" = None
    _sent = 0

    def advance(self) -> None:
        if self._result is not None:
            return
        how = {"deterministic": self._deterministic}
        if (scan := self._scan or before_scan(*self._arguments, **how)) is None:
            return super().advance()
        progress = scan_slice(scan.replace(progress=None), scan.progress, **how)
        self._scan, self._sent = scan.replace(progress=progress), self._sent + 1
        if self._sent == scan.slices:
            self._result = after_scan(*self._arguments, progress, **how)


def choose(overlaps: bool, devices: int, deterministic: bool) -> Callable[..., Learner]:
    """Return a factory for the learner that suits the device, and whether learning `overlaps`.

    Overlapping on one device uses a thread on a CPU, and slices elsewhere.
    """
    kind = Learner
    if overlaps and devices == 1:
        if on_cpu() and fast_paths.enabled("learner_thread"):
            kind = ThreadedLearner
        elif fast_paths.enabled("slices"):
            kind = SlicedLearner
    return functools.partial(kind, learn.jitted(deterministic), deterministic)


class _Scan(struct.PyTreeNode):
    """The saved progress of an agent's `update_scan`, which runs one slice at a time.

    Attributes:
        inputs: The constants of `body`, and the rows to scan over, `[slices, updates, ...]`.
        progress: The number of slices done, the carry, and the outputs so far.
    """

    inputs: Packed
    progress: Packed
    body: Any = struct.field(pytree_node=False)
    slices: int = struct.field(pytree_node=False)


def _learn_with(scan: Callable[..., Any], *arguments: Any) -> Learning:
    """Learn for a round, with `scan` replacing the first `update_scan` outside a loop or `jit`."""
    level, used = get_opaque_trace_state(), False

    def once(*inputs: Any) -> Any:
        nonlocal used
        if used or get_opaque_trace_state() != level:
            return jax.lax.scan(*inputs)
        used = True
        return scan(*inputs)

    def learn_once(agent: Any, train: Any, *rest: Any) -> tuple[Any, ...]:
        train, *results = shared.learn(agent, train.replace(update_scan=once), *rest)
        return train.replace(update_scan=None), *results

    return _learn(*arguments, function=learn_once)  # type: ignore[misc]


@Program
def before_scan(agent: Packed, kept: Learning, *rest: Any) -> _Scan | None:
    """Return the learning's `update_scan`, not yet begun, or None if it has none.

    Its updates are split into the most equal slices that the rollout has steps for.
    """
    found, length = [], unpack(agent)[0].rollout_length

    def record(body: Callable[..., Any], carry: PyTree, rows: Array) -> tuple[PyTree, PyTree]:
        traced, (_, output) = jax.make_jaxpr(body, return_shape=True)(carry, rows[0])
        slices = max(n for n in range(1, length + 1) if len(rows) % n == 0)
        rows = rows.reshape(slices, -1, *rows.shape[1:])
        outputs = jax.tree.map(lambda x: jnp.zeros((*rows.shape[:2], *x.shape), x.dtype), output)
        parts = (traced.consts, rows), (jnp.int32(0), carry, outputs)
        inputs, progress = pack(*parts, join=kept.train.joins)
        found.append(_Scan(inputs, progress, traced.jaxpr, slices))
        return carry, flatten_time(outputs)

    _learn_with(record, agent, kept, *rest)
    return found[0] if found else None


@functools.partial(Program, donate_argnames="progress")
def scan_slice(scan: _Scan, progress: Packed) -> Packed:
    """Run the next slice of `scan`'s updates. Return the packed slice count, carry and outputs."""
    (constants, rows), (done, carry, outputs) = unpack(scan.inputs, progress)
    structure = jax.tree.structure((carry, outputs))

    def body(carry: PyTree, row: Array) -> tuple[PyTree, PyTree]:
        results = jax.core.eval_jaxpr(scan.body, constants, *jax.tree.leaves(carry), row)
        return jax.tree.unflatten(structure, results)

    carry, new = jax.lax.scan(body, carry, rows[done])
    outputs = jax.tree.map(lambda whole, part: whole.at[done].set(part), outputs, new)
    return pack((done + 1, carry, outputs), join=progress.joins)[0]


@functools.partial(Program, donate_argnames="replay")
def after_scan(
    agent: Packed, kept: Learning, replay: PyTree, packed: Packed, rollout: Packed, progress: Packed
) -> Learning:
    """Return the round's `Learning`, with its `update_scan`'s results taken from `progress`.

    The little that precedes the scan is computed again. `replay` is donated.
    """
    ((_, carry, outputs),) = unpack(progress)
    results = carry, flatten_time(outputs)
    return _learn_with(lambda *_: results, agent, kept, replay, packed, rollout)
