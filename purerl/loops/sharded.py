"""Any agent, data parallel. The loops see one agent, and each device runs it on its own share."""

from collections.abc import Callable
from typing import Any

import jax
from flax import struct
from jax.sharding import Mesh

from purerl.agents.base import Agent, TrainState
from purerl.loops.devices import AXIS, BY_ROW, COPIED, ROLLOUT, lift, lower
from purerl.types import Array, Metrics, PyTree, Rollout


class Sharded(struct.PyTreeNode):
    """Each device has a copy of the train state, and its own environments, replay and shuffles.

    Within `shard_map` the train state names the device axis, over which the agents' shared helpers
    average gradients and normalisers. Automatic sharding would have every device compute the whole
    of a shuffled batch.
    """

    agent: Agent
    mesh: Mesh = struct.field(pytree_node=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.agent, name)

    @property
    def _inner(self) -> Agent:
        return self.agent

    def init_replay(self, state: TrainState, num_envs: int) -> PyTree:
        def share(agent: Agent, state: TrainState) -> PyTree:
            return lift(agent.init_replay(state, num_envs // self.mesh.size))

        return self._on_each(share, state, [], BY_ROW)

    def end_episodes(self, replay: PyTree) -> PyTree:
        def share(replay: PyTree) -> PyTree:
            return lift(self.agent.end_episodes(lower(replay)))

        end = jax.shard_map(share, mesh=self.mesh, in_specs=BY_ROW, out_specs=BY_ROW)
        return jax.jit(end, donate_argnums=0)(replay)

    def act(
        self, state: TrainState, obs: Array, key: Array, memory: PyTree
    ) -> tuple[Array, PyTree, PyTree]:
        def share(agent: Agent, state: TrainState, obs: Array, key: Array, memory: PyTree) -> Any:
            return agent.act(state, obs, _own(key), memory)

        arguments = [(obs, BY_ROW), (key, COPIED), (memory, BY_ROW)]
        return self._on_each(share, state, arguments, BY_ROW)

    def refresh_rollout(self, state: TrainState, rollout: Rollout) -> Rollout:
        share = type(self.agent).refresh_rollout
        return self._on_each(share, state, [(rollout, ROLLOUT)], ROLLOUT)

    def _learn(
        self, state: TrainState, replay: PyTree, rollout: Rollout, key: Array
    ) -> tuple[TrainState, PyTree, Metrics]:
        def share(
            agent: Agent, state: TrainState, replay: PyTree, rollout: Rollout, key: Array
        ) -> Any:
            state, replay, metrics = agent._learn(state, lower(replay), rollout, _own(key))
            return state.replace(axis=None), lift(replay), jax.lax.pmean(metrics, AXIS)

        arguments = [(replay, BY_ROW), (rollout, ROLLOUT), (key, COPIED)]
        return self._on_each(share, state, arguments, (COPIED, BY_ROW, COPIED))

    def _on_each(
        self, share: Callable[..., Any], state: TrainState, arguments: list[Any], results: Any
    ) -> Any:
        """`share(agent, state, *values)` on each device. `arguments` are (value, layout) pairs."""
        layouts = (COPIED, COPIED, *(layout for _, layout in arguments))
        # With the check on, JAX would sum gradients itself, before `descend` weighs them.
        function = jax.shard_map(
            share, mesh=self.mesh, in_specs=layouts, out_specs=results, check_vma=False
        )
        return function(self.agent, state.replace(axis=AXIS), *(value for value, _ in arguments))


def _own(key: Array) -> Array:
    return jax.random.fold_in(key, jax.lax.axis_index(AXIS))
