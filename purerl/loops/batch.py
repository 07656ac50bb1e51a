"""Train several runs on one in-JAX environment as one program, with `vmap`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from purerl._accel import Program
from purerl.loops.checks import check_fits
from purerl.loops.state import LoopState
from purerl.loops.trainer import Trainer
from purerl.types import Array, Metrics, PyTree


class BatchTrainer:
    """Trains several runs in lockstep with `vmap`. Their agents may differ only in leaf values.

    A scalar that is the same in every run, and that no step can make differ, is stored once. That
    keeps counters unbatched: a batched loop count is many times slower.
    """

    def __init__(self, trainers: Sequence[Trainer], states: Sequence[LoopState]) -> None:
        self._trainer = trainers[0]
        check_fits(
            self._trainer.replay_bytes * len(states), "Lower agent.capacity, or batch fewer runs."
        )
        agents = [jax.tree.map(np.asarray, trainer.agent) for trainer in trainers]
        agent_axes, axes = (jax.tree.map(_axis, *trees) for trees in (agents, states))
        self._agents = _stack(agent_axes, agents)
        axes = self._stable_axes(agent_axes, axes, states)
        self._state = _stack(axes, states)

        def step(agents: Any, state: LoopState, replay: PyTree, rounds: Array) -> Any:
            each = jax.vmap(self._trainer.step_with, (agent_axes, axes, None), (axes, 0))
            return each(agents, state.replace(replay=replay), rounds)

        self._step = Program(step, donate_argnames="replay")
        self._take = jax.jit(functools.partial(_take, axes.replace(replay=None)))
        self._take_replay = jax.jit(functools.partial(_take, axes.replay))

    def step(self, rounds: int) -> Metrics:
        """Train every run for `rounds` rounds, and return metrics of shape `[runs]`."""
        state = self._state
        self._state, metrics = self._step.jitted(self._trainer.deterministic)(
            self._agents, state.replace(replay=None), state.replay, rounds
        )
        return metrics

    def state(self, run: int) -> LoopState:
        """Return one run's loop state, without its replay buffer."""
        return self._take(self._state.replace(replay=None), run)

    def replay(self, run: int) -> PyTree:
        """Return a copy of one run's replay buffer."""
        return self._take_replay(self._state.replay, run)

    def _stable_axes(self, agent_axes: Any, axes: Any, states: Sequence[LoopState]) -> Any:
        """Return the state's `vmap` axes: 0 where a step can make runs differ, and else None."""
        batched = []

        @custom_vmap
        def probe(state: LoopState) -> None:
            """Do nothing. Its `vmap` rule runs instead, and records the batched leaves."""

        @probe.def_vmap
        def _(size: int, flags: list[Any], state: LoopState) -> tuple[None, None]:
            batched.append(flags[0])
            return None, None

        def step(agent: Any, state: LoopState, rounds: Array) -> None:
            probe(self._trainer.step_with(agent, state, rounds)[0])

        stacked = jax.eval_shape(functools.partial(_stack, axes), states)
        jax.eval_shape(jax.vmap(step, (agent_axes, axes, None)), self._agents, stacked, 1)
        return jax.tree.map(lambda differs: 0 if differs else None, batched[0])


def _axis(*leaves: Any) -> int | None:
    first = leaves[0]
    plain = first.ndim == 0 and not jax.dtypes.issubdtype(first.dtype, jax.dtypes.prng_key)
    return None if plain and len({leaf.item() for leaf in leaves}) == 1 else 0


def _stack(axes: PyTree, trees: Sequence[PyTree]) -> PyTree:
    def stack(axis: int | None, *leaves: Any) -> Any:
        return leaves[0] if axis is None else jnp.stack(leaves)

    def whole(trees: Sequence[PyTree]) -> PyTree:
        return jax.tree.map(stack, axes, *trees, is_leaf=lambda axis: axis is None)

    return Program(whole)(trees)


def _take(axes: PyTree, tree: PyTree, run: Array) -> PyTree:
    def take(axis: int | None, leaf: Any) -> Any:
        return leaf if axis is None else leaf[run]

    return jax.tree.map(take, axes, tree, is_leaf=lambda axis: axis is None)
