"""The offline loop: compiled rounds of updates on data that stays on the device."""

from typing import Any

from purerl._accel import CachedProgram, small_operations_in_order
from purerl.agents.base import Agent
from purerl.agents.state import TrainState
from purerl.errors import InputError
from purerl.jax_utils import repeat
from purerl.loops import state as shared
from purerl.loops.state import LoopState, UpdateTotals
from purerl.system.fast_paths import enabled
from purerl.types import Array, PyTree


class Offline:
    """The loop that never acts. A round is a call to `learn` with no rollout, and a step an update.

    The data is not donated, since nothing changes it.
    """

    surviving_replay: PyTree = None

    def __init__(self, deterministic: bool) -> None:
        def _rounds(*arguments: Any) -> Any:
            return _learn_for(*arguments)

        _rounds.__name__ += "_in_order" * enabled("in_order")  # JAX's cache knows nothing of a pass
        self._chunk, self._deterministic = CachedProgram(_rounds), deterministic

    def step(self, agent: Agent, state: LoopState, rounds: int) -> tuple[LoopState, UpdateTotals]:
        chunk = self._chunk.jitted(self._deterministic)
        arguments = agent, state.train, state.replay, state.actor.key, state.faults, rounds
        (train, faults), learnt = small_operations_in_order(lambda: chunk(*arguments), None)
        return state.replace(train=train, faults=faults), learnt

    def collect(self, agent: Agent, state: LoopState) -> Any:
        raise InputError(f"{type(agent).__name__} learns from data, and collects nothing.")


def _learn_for(
    agent: Agent, train: TrainState, data: PyTree, key: Array, faults: Array, rounds: Array
) -> tuple[tuple[TrainState, Array], UpdateTotals]:
    no_rollout: Any = None

    def one_round(_: Array, carry: tuple[TrainState, Array]) -> tuple[Any, UpdateTotals]:
        train = carry[0].replace(steps=carry[0].steps + agent.rollout_length)
        train, _, faults, learnt = shared.learn(agent, train, data, no_rollout, key, carry[1])
        return (train, faults), learnt

    return repeat(rounds, one_round, (train, faults))
