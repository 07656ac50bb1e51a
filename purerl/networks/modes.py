"""Call any Flax module in training or evaluation mode, and keep its state apart from its weights.

A network is in training mode exactly where a loss is differentiated through its weights. So a
target network, acting and anything behind `stop_gradient` are in evaluation mode.

A loss is not passed a dropout key and does not return batch statistics. A `LossTape` supplies the
keys and collects the statistics, and so it is the package's only context variable.
"""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import get_opaque_trace_state

from purerl.errors import InputError
from purerl.jax_utils import same_structure
from purerl.networks.nnx import as_linen, with_mode
from purerl.normalizers import OBS_MOMENTS, normalize_observations
from purerl.types import Array, PyTree

STATE_COLLECTIONS = ("batch_stats", "nnx_state", OBS_MOMENTS)
EXTRA = "extra"  # the collection of `Agent.add_params`, which is trained


class LossTape:
    """Supplies random keys to one traced call of a loss, and records its networks' new state.

    Attributes:
        params: The weights and the state, to pass to the loss.
        calls: The number of network calls in training mode so far.
    """

    def __init__(self, weights: PyTree, state: PyTree, key: Callable[[], Array]) -> None:
        self._state = jax.tree.map(jnp.copy, state)  # so that each leaf is an object of its own
        self.params, self.calls = combine(weights, self._state), 0
        self._weights = {id(leaf) for leaf in jax.tree.leaves(weights)}
        self._key, self._level = key, get_opaque_trace_state()
        self._written: dict[int, Array] = {}

    def trains(self, variables: PyTree) -> bool:
        """Return whether the loss is differentiated with respect to any of `variables`."""
        leaves = jax.tree.leaves(variables)
        return any(id(leaf) in self._weights for leaf in leaves) or _is_differentiated(leaves)

    def next_key(self) -> Array:
        self.calls += 1
        return jax.random.fold_in(self._key(), self.calls)

    def latest(self, tree: PyTree) -> PyTree:
        """Return `tree` with each state array replaced by the newest value recorded for it."""
        return jax.tree.map(lambda leaf: self._written.get(id(leaf), leaf), tree)

    def write(self, old: PyTree, new: PyTree) -> None:
        """Record the state arrays `new` as the newest values of the arrays `old`.

        It raises an `InputError` inside a nested transformation, and ignores a `new` of another
        structure.
        """
        if get_opaque_trace_state() != self._level:
            raise InputError(
                "A network is called within vmap, scan or jit in a loss, so that call cannot "
                "update its batch statistics or other state. Merge the axes into the batch."
            )
        if same_structure(old, new):  # values that `sow` adds are not state
            pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
            self._written |= {id(leaf): value.astype(leaf.dtype) for leaf, value in pairs}

    def when(self, due: Array, compute: Callable[[], Array]) -> Array:
        """Return the scalar `compute()` if `due` and else 0, by `lax.cond`.

        Any network state that `compute` writes is recorded, and takes effect only if `due`.
        """
        level, before, reached = self._level, self._written, set[int]()

        def taken() -> tuple[Array, PyTree]:
            self._level, self._written = get_opaque_trace_state(), dict(before)
            found = compute(), self.latest(self._state)
            reached.update(self._written)
            self._level, self._written = level, before
            return found

        value, state = jax.lax.cond(due, taken, lambda: (jnp.float32(0), self.latest(self._state)))
        pairs = zip(jax.tree.leaves(self._state), jax.tree.leaves(state), strict=True)
        self._written = {id(leaf): new for leaf, new in pairs if id(leaf) in reached}
        return value

    def new_state(self) -> PyTree:
        """Return the networks' updated state, or None if no call has written to it."""
        reached = any(id(leaf) in self._written for leaf in jax.tree.leaves(self._state))
        return self.latest(self._state) if reached else None


_tape: contextvars.ContextVar[LossTape | None] = contextvars.ContextVar("loss", default=None)


@contextlib.contextmanager
def recording_loss(weights: PyTree, state: PyTree, key: Callable[[], Array]) -> Iterator[LossTape]:
    """Within the block, `apply` on these `weights` is in training mode, with keys from `key()`.

    It yields the `LossTape` that records updates to the networks' non-trainable `state`.
    """
    token = _tape.set(current := LossTape(weights, state, key))
    try:
        yield current
    finally:
        _tape.reset(token)


def when(due: Array, compute: Callable[[], Array]) -> Array:
    """Return the float32 scalar `compute()` if `due` and else 0, keeping network state updates."""
    current = _tape.get()
    if current is not None and current._level == get_opaque_trace_state():
        return current.when(due, compute)
    return jax.lax.cond(due, compute, lambda: jnp.float32(0))


def init(network: Any, key: Array, *inputs: Any, method: Any = None) -> tuple[Any, PyTree]:
    """Initialise a Linen or NNX module on `inputs [B, ...]`. Return its outputs and variables.

    An NNX module's untrained layers are drawn anew from `key`, and the others kept as they are.

    Examples:
        >>> network, obs = purerl.networks.MLP(widths=(8,)), np.ones((5, 3))
        >>> features, variables = purerl.networks.init(network, jax.random.key(0), obs)
        >>> features.shape, variables["params"]["Dense_0"]["kernel"].shape
        ((5, 8), (3, 8))
    """
    with _mode(train=False):
        return as_linen(network).init_with_output(key, *inputs, method=method)


def apply(
    network: Any, variables: PyTree, *inputs: Any, method: Any = None, train: bool | None = None
) -> Any:
    """Call a Linen or NNX module on a batch of `inputs [B, ...]`, and return its outputs.

    If the variables have the moments of `normalize_obs`, the first input is standardised by them.

    Args:
        train: Whether to call it in training mode, where dropout gets a key and new batch
            statistics become part of the update. That mode exists only within `Agent.loss`, and is
            the default there for the weights that the loss is differentiated through.

    Examples:
        >>> network, obs = purerl.networks.MLP(widths=(8,)), np.ones((5, 3))
        >>> _, variables = purerl.networks.init(network, jax.random.key(0), obs)
        >>> purerl.networks.apply(network, variables, obs).shape
        (5, 8)
    """
    network, tape = as_linen(network), _tape.get()
    if train and tape is None:
        raise InputError("train=True works only within an agent's loss, during an update.")
    if OBS_MOMENTS in variables:
        variables = dict(variables)
        inputs = normalize_observations(variables.pop(OBS_MOMENTS), inputs[0]), *inputs[1:]
    collections = [name for name in state_collections(variables) if name in variables]
    if tape and (tape.trains(variables) if train is None else train):
        # Flax serves every other stream, such as "dropout", from this one.
        options: Any = {"rngs": {"params": tape.next_key()}, "mutable": collections}
        with _mode(train=True):
            outputs, new = network.apply(tape.latest(variables), *inputs, method=method, **options)
        for name in collections:
            tape.write(variables[name], new[name])
        return outputs
    try:
        with _mode(train=False):
            scratch = [name for name in collections if name != "batch_stats"]
            return network.apply(variables, *inputs, method=method, mutable=scratch)[0]
    except (flax.errors.ModifyScopeVariableError, flax.errors.InvalidRngError) as error:
        raise InputError(
            "A layer of the network stays in training mode while the agent acts. Give your module "
            "an argument train, and pass use_running_average=not train to BatchNorm and "
            "deterministic=not train to Dropout."
        ) from error


def features(network: Any, variables: PyTree, obs: Array) -> Array:
    """Return the output `[B, F]` of a network's `features` method, or else of its `torso`."""

    def call(module: nn.Module, obs: Array) -> Any:
        for method in filter(callable, (getattr(module, n, None) for n in ("features", "torso"))):
            return method(obs)
        raise InputError(f"{type(module).__name__} needs a method features, or a torso.")

    return apply(network, variables, obs, method=call)


def state_collections(variables: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names of the non-trainable Flax collections, both standard and in `variables`."""
    own = (k for k, v in variables.items() if isinstance(v, Mapping) and "params" not in (k, *v))
    return tuple(sorted({*own, *STATE_COLLECTIONS} - {EXTRA}))


def split(params: PyTree, collections: Collection[str]) -> tuple[PyTree, PyTree]:
    """Split `params` into weights and the state in `collections`, each with None in its gaps."""

    def is_state(path: tuple[Any, ...]) -> bool:
        names = (getattr(part, "key", None) for part in path)
        return next((n for n in names if n == "params" or n in collections), "params") != "params"

    return (
        jax.tree.map_with_path(lambda path, x: None if is_state(path) else x, params),
        jax.tree.map_with_path(lambda path, x: x if is_state(path) else None, params),
    )


def combine(part: PyTree, rest: PyTree) -> PyTree:
    """Return `part` with each None leaf filled in from `rest`. This undoes `split`."""
    return jax.tree.map(lambda a, b: b if a is None else a, part, rest, is_leaf=lambda x: x is None)


def _is_differentiated(arrays: list[Array]) -> bool:
    """Return whether a gradient is being taken through any of `arrays`."""
    found: list[Array] = []

    @jax.custom_jvp
    def probe(arrays: list[Array]) -> Array:
        return jnp.zeros(())

    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        found.extend(t for t in tangents[0] if not isinstance(t, SymbolicZero))
        return jnp.zeros(()), jnp.zeros(())

    probe.defjvp(rule, symbolic_zeros=True)
    probe(arrays)
    return bool(found)


def _mode(train: bool) -> contextlib.AbstractContextManager[None]:
    """Return a context in which module methods are passed their training or evaluation flags."""

    def tell(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        method = getattr(context.module, context.method_name, None)
        return call(*args, **with_mode(method, args, kwargs, train) if callable(method) else kwargs)

    return nn.intercept_methods(tell)
