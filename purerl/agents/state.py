"""The train state, with helpers for its random keys and its observation normaliser."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct

from purerl import masks
from purerl.jax_utils import flatten_time
from purerl.networks import modes
from purerl.normalizers import OBS_MOMENTS, Moments
from purerl.novelty import VisitCounts
from purerl.types import PLAYER, Array, PyTree, Rollout, Spec, part_slices, where_rows

_SEEDS, _LOSSES, _HELD = range(2**31, 2**31 + 3)  # folded into keys; above any update count


class TrainState(struct.PyTreeNode, kw_only=True):
    """An agent's parameters, optimiser state and counters.

    It is immutable and never donated, so a script may keep an old one.

    Attributes:
        params: The networks' variables: their weights, and state such as batch statistics.
        steps: Environment steps so far, summed over environments, with reset steps. The loop
            advances it.
        episodes: Finished episodes so far. The loop advances it.
        updates: Gradient steps so far.
        seed: A random key or its bits, from which `loss_key` draws.
        visits: The counts behind `exploration_bonus`, or None if there is none.
        anchor: With `anchor_weight`, the parameters that the run started from.
        axis: The name of the device axis over which gradients are averaged, if there is one.
        in_learn: Whether `learn` is running. Outside it, `update` also updates the normalisers.
        update_scan: Runs the loop over a round's minibatches in place of `jax.lax.scan`. On a GPU
            the pipelined loop sets it, to cut that loop into slices.
        state_collections: The Flax collections within `params` that no optimiser touches.

    Examples:
        >>> spec = purerl.Spec.with_choices(2, obs_shape=(4,))
        >>> state = purerl.DQN().new_state(purerl.TrainState, {"weights": np.zeros(3)}, spec)
        >>> int(state.steps), int(state.updates)
        (0, 0)
    """

    # Fields that hold lagging copies of `params`. An exported policy leaves them out.
    copies: ClassVar[tuple[str, ...]] = ()

    params: PyTree
    opt_state: PyTree
    steps: Array
    episodes: Array
    updates: Array
    seed: Array | None = None
    visits: VisitCounts | None = None
    anchor: PyTree = None
    spec: Spec = struct.field(pytree_node=False)
    axis: str | None = struct.field(pytree_node=False, default=None)
    in_learn: bool = struct.field(pytree_node=False, default=False)
    update_scan: Callable[..., Any] | None = struct.field(pytree_node=False, default=None)
    state_collections: tuple[str, ...] = struct.field(
        pytree_node=False, default=modes.STATE_COLLECTIONS
    )

    @property
    def held_copies(self) -> tuple[str, ...]:
        """The names of the `copies`, and of any `anchor`."""
        return self.copies + ("anchor",) * (self.anchor is not None)

    def replace_obs_moments(self, moments: Moments) -> Self:
        """Return this state with new `normalize_obs` moments. A target network keeps its own."""
        return self.replace(params=put_obs_moments(self.params, moments))

    def with_params(self, params: PyTree) -> Self:
        """Return this state with new `params`, copied also to any target network or anchor.

        If `params` lack the moments of `normalize_obs`, the state keeps its own.
        """
        params = _keeping_obs_moments(params, self.params)

        def like(copy: PyTree) -> PyTree:
            return jax.tree.map(lambda new, old: jnp.broadcast_to(new, old.shape), params, copy)

        return self.replace(params=params, **{n: like(getattr(self, n)) for n in self.held_copies})

    def loss_key(self) -> Array:
        """Return a random key for your own loss, different for each update and each device."""
        return jax.random.fold_in(update_key(self), jnp.uint32(_LOSSES))


State = TypeVar("State", bound=TrainState)


def update_key(state: TrainState) -> Array:
    """Return a random key derived from the state's seed, its update count and this device."""
    key = jnp.zeros(2, jnp.uint32) if state.seed is None else state.seed
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(jnp.asarray(key), impl="threefry2x32")
    key = jax.random.fold_in(key, state.updates)
    return key if state.axis is None else jax.random.fold_in(key, jax.lax.axis_index(state.axis))


def held_key(state: TrainState, number: Array) -> Array:
    """Return a random key that depends only on the state's seed, this device and `number`."""
    return jax.random.fold_in(update_key(state.replace(updates=jnp.uint32(_HELD))), number)


def seed_from(key: Array) -> Array:
    """Derive a `TrainState.seed` from `key`, independent of weights initialised with that key."""
    return jax.random.bits(jax.random.fold_in(key, jnp.uint32(_SEEDS)), (2,), jnp.uint32)


def seed_of(params: PyTree) -> Array:
    """Derive a `TrainState.seed` from a checksum of the initial parameters."""
    floats = [x for x in map(jnp.asarray, jax.tree.leaves(params)) if x.dtype.kind == "f"]
    bits = (jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32) for x in floats)
    return jnp.full(2, sum((x.sum(dtype=jnp.uint32) for x in bits), jnp.uint32(0)))


def weights(state: TrainState, tree: PyTree = None) -> PyTree:
    """Return the trainable part of `state.params`, or of a `tree` with the same structure."""
    return modes.split(state.params if tree is None else tree, state.state_collections)[0]


def changing_fields(state: TrainState, everything: bool = False) -> dict[str, Any]:
    """Return the fields of `state` that a gradient step changes, as the carry of a loop.

    The others stay outside the loop, so they are never copied. With `everything`, all array fields
    are returned, since a user's own step may change any.
    """
    if not everything:
        return {"params": state.params, "opt_state": state.opt_state, "updates": state.updates}
    fields = dataclasses.fields(state)
    return {f.name: getattr(state, f.name) for f in fields if f.metadata.get("pytree_node", True)}


def with_obs_moments(variables: PyTree, spec: Spec, wanted: bool) -> PyTree:
    """Add fresh moments for `normalize_obs` to a network's variables, if they are `wanted`."""
    if not wanted or spec.source:  # an encoder has them in place of the network behind it
        return variables
    return {**variables, OBS_MOMENTS: Moments.create(spec.seen.obs_shape)}


def track_observations(state: State, steps: Any) -> State:
    """Update the running moments of `normalize_obs`, if it is on. Use it in a `learn` of your own.

    Args:
        steps: A rollout `[T, B, ...]`, or a batch with `obs [N, ...]` and `valid [N]`.

    Examples:
        >>> env = purerl.envs.make("purerl/CartPole-v1")
        >>> trainer = purerl.Trainer(purerl.PQN(normalize_obs=True), env)
        >>> state, rollout = trainer.collect(trainer.init(jax.random.key(0)))
        >>> state = purerl.agents.track_observations(state.train, rollout)
        >>> bool(state.params["obs_moments"].rows > 0)
        True
    """
    if (moments := obs_moments(state)) is None:
        return state
    rows = flatten_time(steps.transitions()) if isinstance(steps, Rollout) else steps
    obs, _ = masks.split(state.spec, rows.obs)
    if not (state.spec.has_sets or state.spec.players):
        return state.replace_obs_moments(moments.update(obs, rows.valid, state.axis))
    return state.replace_obs_moments(moments.merge(_moments_by_part(state, obs, rows.valid)))


def _moments_by_part(state: TrainState, obs: Array, valid: Array | None) -> Moments:
    """Return the moments of `obs [N, D]`, in which a set's places share those of its things.

    So order and padding change nothing. The marks of padding and of the agent keep their values.
    """
    mean, var, count = Moments.of(obs, valid, state.axis)
    for part, at in part_slices(state.spec.layout):
        if part.is_set:
            things = obs[:, at].reshape(len(obs), *part.shape)
            present = (things[..., 0] > 0.5) & (True if valid is None else valid[:, None])
            shared = Moments.of(flatten_time(things), present.reshape(-1), state.axis)
            mean = mean.at[at].set(jnp.tile(shared.mean.at[0].set(0), part.shape[0]))
            var = var.at[at].set(jnp.tile(shared.var.at[0].set(1), part.shape[0]))
        elif state.spec.players and part.path == (PLAYER,):
            mean, var = mean.at[at].set(0), var.at[at].set(1)
    return Moments(mean, var, count)


def unless_updated(old: Any, new: Any, tracked: Any) -> Any:
    """Return the running moments `new` if they differ from `old`, and otherwise `tracked`.

    So a rollout is counted once, whether or not `learn` did it. If `old` is None, it is `new`.
    """
    if old is None:
        return new
    return where_rows(jnp.all(new.mean == old.mean) & (new.rows == old.rows), tracked, new)


def obs_moments(state: TrainState) -> Moments | None:
    """Return the running moments of `normalize_obs`, or None if it is off."""
    nodes = jax.tree.leaves_with_path(state.params, _is_moments)
    return next((node for path, node in nodes if _is_obs_moments(path, node)), None)


def put_obs_moments(params: PyTree, moments: Moments) -> PyTree:
    """Replace the moments of `normalize_obs`, wherever in the parameters the network has them."""

    def put(path: tuple[Any, ...], node: Any) -> Any:
        return moments if _is_obs_moments(path, node) else node

    return jax.tree.map_with_path(put, params, is_leaf=_is_moments)


def _keeping_obs_moments(new: PyTree, old: PyTree) -> PyTree:
    if not (isinstance(new, Mapping) and isinstance(old, Mapping)):
        return new
    if OBS_MOMENTS in old:
        return {OBS_MOMENTS: old[OBS_MOMENTS], **new}
    if "network" in old and "network" in new:  # where continuous-control agents have them
        return {**new, "network": _keeping_obs_moments(new["network"], old["network"])}
    return new


def _is_moments(node: Any) -> bool:
    return isinstance(node, Moments)


def _is_obs_moments(path: tuple[Any, ...], node: Any) -> bool:
    return _is_moments(node) and bool(path) and getattr(path[-1], "key", None) == OBS_MOMENTS
