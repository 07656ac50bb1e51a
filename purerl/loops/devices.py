"""Place a run's state on one device, or shard it by environment over several."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from purerl.agents.base import Agent
from purerl.agents.state import TrainState
from purerl.errors import InputError
from purerl.jax_utils import current_device
from purerl.loops.state import LoopState
from purerl.types import Array, Metrics, PyTree, Rollout

AXIS = "devices"
COPIED, BY_ROW, BY_COLUMN = PartitionSpec(), PartitionSpec(AXIS), PartitionSpec(None, AXIS)
ROLLOUT: Any = Rollout(BY_COLUMN, BY_COLUMN, BY_COLUMN, BY_ROW)  # type: ignore[arg-type]


class _Scalars(NamedTuple):
    """One scalar for each device, `[devices]`."""

    values: Array


def lift(share: PyTree) -> PyTree:
    """Give the scalars in one device's replay buffer an axis, so that all leaves shard by row."""
    return jax.tree.map(lambda leaf: leaf if leaf.ndim else _Scalars(leaf[None]), share)


def lower(share: PyTree) -> PyTree:
    """Turn the `[1]` arrays that `lift` made in a replay buffer back into scalars."""

    def is_scalars(node: Any) -> bool:
        return isinstance(node, _Scalars)

    return jax.tree.map(lambda x: x.values[0] if is_scalars(x) else x, share, is_leaf=is_scalars)


class Devices:
    """Placement on a single device, where nothing moves. `DeviceMesh` overrides it for several.

    Attributes:
        hosts: The number of processes that the devices belong to.
        host: This process's index.
    """

    count = hosts = 1
    host = 0

    def own_rows(self, num_envs: int) -> range:
        """Return the indices of the environments that belong to this host's devices."""
        size = num_envs // self.hosts
        return range(self.host * size, (self.host + 1) * size)

    def upload(self, rows: PyTree, spec: PartitionSpec = BY_ROW) -> PyTree:
        """Return `rows` as they are. A mesh assembles the hosts' rows into a sharded batch."""
        return rows

    def download(self, batch: Array) -> Any:
        """Return `batch [B, ...]` as it is. A mesh returns this host's rows of it."""
        return batch

    def place(self, state: LoopState, pure: bool) -> LoopState:
        """Return `state`. On a mesh, every host calls it to shard the state by environment."""
        return state

    def gather(self, tree: PyTree) -> PyTree:
        """Return `tree`. On a mesh, every host calls it to get each array whole on one device."""
        return tree

    def agree(self, copies: PyTree) -> bool:
        """Return True. On a mesh, every host calls it to compare the replicas' absolute sums."""
        return True

    def first_share(self, tree: PyTree) -> PyTree:
        """Return `tree`. A mesh returns the shards that this host's first device holds."""
        return tree

    def shares(self, replay: PyTree) -> dict[str, PyTree]:
        """Return `{"": replay}`. A mesh returns this host's shards by device number."""
        return {"": replay}

    def join(self, shares: dict[str, PyTree]) -> PyTree:
        """Undo `shares`: return the one shard, or on a mesh assemble them into one buffer."""
        return shares[""]


class DeviceMesh(Devices):
    """A mesh of `count` devices, taken equally from each of `jax.distributed`'s processes."""

    def __init__(self, count: int) -> None:
        platform = current_device().platform
        self.count, self.hosts, self.host = count, jax.process_count(), jax.process_index()
        each, spare = divmod(count, self.hosts)
        if spare:
            raise InputError(f"devices: {count} cannot be shared among {self.hosts} hosts.")
        found = [jax.local_devices(host, platform)[:each] for host in range(self.hosts)]
        if (fewest := min(map(len, found))) < each:
            hint = f" JAX_NUM_CPU_DEVICES={each} makes virtual ones." if platform == "cpu" else ""
            raise InputError(
                f"devices: {each} {platform.upper()} devices are needed on each host, but JAX "
                f"finds {fewest}.{hint}"
            )
        self.mesh, self._own = Mesh(np.ravel(found), (AXIS,)), found[self.host]

    def upload(self, rows: PyTree, spec: PartitionSpec = BY_ROW) -> PyTree:
        sharding = NamedSharding(self.mesh, spec)
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), rows)

    def download(self, batch: Array) -> Any:
        batch = jax.device_put(batch, NamedSharding(self.mesh, BY_ROW))
        return np.concatenate([np.asarray(_on(device, batch)) for device in self._own])

    def place(self, state: LoopState, pure: bool) -> LoopState:
        simulator = None if pure else state.actor.env
        actor = state.actor if pure else state.actor._replace(env=None)
        placed = _place(state.replace(replay=None, actor=actor), self.mesh)
        actor = placed.actor if pure else placed.actor._replace(env=simulator)
        return placed.replace(replay=state.replay, actor=actor)

    def gather(self, tree: PyTree) -> PyTree:
        return self.first_share(_copy(tree, self.mesh))

    def agree(self, copies: PyTree) -> bool:
        sums = np.asarray(_sums(copies, self.mesh))
        return np.allclose(sums, sums[0], rtol=1e-5, equal_nan=True)

    def first_share(self, tree: PyTree) -> PyTree:
        return lower(jax.tree.map(functools.partial(_on, self._own[0]), tree))

    def shares(self, replay: PyTree) -> dict[str, PyTree]:
        return {
            str(number): lower(jax.tree.map(functools.partial(_on, device), replay))
            for number, device in enumerate(self._own, self.host * len(self._own))
        }

    def join(self, shares: dict[str, PyTree]) -> PyTree:
        def whole(*parts: Array) -> Array:
            shape = (self.count * len(parts[0]), *parts[0].shape[1:])
            placed = jax.device_put(list(parts), self._own)
            sharding = NamedSharding(self.mesh, BY_ROW)
            return jax.make_array_from_single_device_arrays(shape, sharding, placed)

        return jax.tree.map(whole, *map(lift, shares.values()))


def _on(device: Any, array: Any) -> Any:
    if not isinstance(array, jax.Array):
        return array
    shards = {shard.device: shard for shard in array.addressable_shards}
    return shards[device].data


@functools.partial(jax.jit, static_argnames="mesh")
def _copy(tree: PyTree, mesh: Mesh) -> PyTree:
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, COPIED))


@functools.partial(jax.jit, static_argnames="mesh")
def _sums(tree: PyTree, mesh: Mesh) -> Array:
    """Return the sum of each float leaf's absolute values on each device, `[devices, leaves]`."""

    def own(leaves: list[Array]) -> Array:
        numbers = [leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]
        return jax.lax.all_gather(jnp.stack([jnp.abs(leaf).sum() for leaf in numbers]), AXIS)

    layouts: Any = {"in_specs": COPIED, "out_specs": COPIED, "check_vma": False}
    return jax.shard_map(own, mesh=mesh, **layouts)(jax.tree.leaves(tree))


@functools.partial(jax.jit, static_argnames="mesh")
def _place(state: LoopState, mesh: Mesh) -> LoopState:
    def like(tree: PyTree, spec: PartitionSpec) -> PyTree:
        return jax.tree.map(lambda leaf: NamedSharding(mesh, spec if leaf.ndim else COPIED), tree)

    actor, wanted = state.actor, like(state, COPIED)
    split = {name: like(getattr(actor, name), BY_ROW) for name in ("env", "timestep", "memory")}
    pending = state.pending and Rollout(*map(like, state.pending, ROLLOUT))
    wanted = wanted.replace(actor=wanted.actor._replace(**split), pending=pending)
    return jax.lax.with_sharding_constraint(state, wanted)


class Sharded(struct.PyTreeNode):
    """Wraps an agent for data-parallel training, with a replica of the train state on each device.

    Each device has its own environments, replay buffer and shuffles. Within `shard_map` the train
    state names the device axis, over which the agents' shared helpers average gradients and
    normalisers. Automatic sharding would have every device compute the whole of a shuffled batch.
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
        """Run `share(agent, state, *values)` on each device, given (value, layout) `arguments`."""
        layouts = (COPIED, COPIED, *(layout for _, layout in arguments))
        # With the check on, JAX would sum gradients itself, before `descend` weighs them.
        function = jax.shard_map(
            share, mesh=self.mesh, in_specs=layouts, out_specs=results, check_vma=False
        )
        return function(self.agent, state.replace(axis=AXIS), *(value for value, _ in arguments))


def _own(key: Array) -> Array:
    return jax.random.fold_in(key, jax.lax.axis_index(AXIS))
