"""Call any Flax module in training or evaluation mode, and keep its state apart from its weights.

A network is in training mode exactly where a loss is differentiated through its weights. So a
target network, acting and anything behind `stop_gradient` are in evaluation mode.

A loss returns no batch statistics and is given no dropout key, so the `LossTape` that supplies the
one and collects the other cannot be an argument. It is the package's only context variable.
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
    """One evaluation of a loss, while it is being traced.

    Attributes:
        params: The weights and the state, to hand to the loss.
        calls: Of networks in training mode, so far.
    """

    def __init__(self, weights: PyTree, state: PyTree, key: Callable[[], Array]) -> None:
        self._state = jax.tree.map(jnp.copy, state)  # so that each leaf is an object of its own
        self.params, self.calls = combine(weights, self._state), 0
        self._weights = {id(leaf) for leaf in jax.tree.leaves(weights)}
        self._key, self._level = key, get_opaque_trace_state()
        self._written: dict[int, Array] = {}

    def trains(self, variables: PyTree) -> bool:
        leaves = jax.tree.leaves(variables)
        return any(id(leaf) in self._weights for leaf in leaves) or _is_differentiated(leaves)

    def next_key(self) -> Array:
        self.calls += 1
        return jax.random.fold_in(self._key(), self.calls)

    def latest(self, tree: PyTree) -> PyTree:
        """`tree`, with what the calls so far have written to its state."""
        return jax.tree.map(lambda leaf: self._written.get(id(leaf), leaf), tree)

    def write(self, old: PyTree, new: PyTree) -> None:
        if get_opaque_trace_state() != self._level:
            raise InputError(
                "A network is called within vmap, scan or jit in a loss, so that call cannot "
                "update its batch statistics or other state. Merge the axes into the batch."
            )
        if same_structure(old, new):  # what `sow` adds is no state
            pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
            self._written |= {id(leaf): value.astype(leaf.dtype) for leaf, value in pairs}

    def when(self, due: Array, compute: Callable[[], Array]) -> Array:
        """See the function `when`."""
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
        """None if no call has written to it."""
        reached = any(id(leaf) in self._written for leaf in jax.tree.leaves(self._state))
        return self.latest(self._state) if reached else None


_tape: contextvars.ContextVar[LossTape | None] = contextvars.ContextVar("loss", default=None)


@contextlib.contextmanager
def recording_loss(weights: PyTree, state: PyTree, key: Callable[[], Array]) -> Iterator[LossTape]:
    """Within the block, `apply` on these `weights` is in training mode, with keys from `key()`."""
    token = _tape.set(current := LossTape(weights, state, key))
    try:
        yield current
    finally:
        _tape.reset(token)


def when(due: Array, compute: Callable[[], Array]) -> Array:
    """The float32 scalar `compute()` if `due`, and else 0. What its networks write is kept."""
    current = _tape.get()
    if current is not None and current._level == get_opaque_trace_state():
        return current.when(due, compute)
    return jax.lax.cond(due, compute, lambda: jnp.float32(0))


def init(network: Any, key: Array, *inputs: Any, method: Any = None) -> tuple[Any, PyTree]:
    """A Linen or NNX module's outputs for a batch of `inputs [B, ...]`, and its variables.

    An NNX module's untrained layers are drawn anew from `key`, and the others kept as they are.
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
    """The output `[B, F]` of a network's method `features`, or else of its `torso`."""

    def call(module: nn.Module, obs: Array) -> Any:
        for method in filter(callable, (getattr(module, n, None) for n in ("features", "torso"))):
            return method(obs)
        raise InputError(f"{type(module).__name__} needs a method features, or a torso.")

    return apply(network, variables, obs, method=call)


def state_collections(variables: Mapping[str, Any]) -> tuple[str, ...]:
    """The names of a module's collections that are not weights, and the usual ones."""
    own = (k for k, v in variables.items() if isinstance(v, Mapping) and "params" not in (k, *v))
    return tuple(sorted({*own, *STATE_COLLECTIONS} - {EXTRA}))


def split(params: PyTree, collections: Collection[str]) -> tuple[PyTree, PyTree]:
    """The weights, and the state in those `collections`. Each has None for the other's arrays."""

    def is_state(path: tuple[Any, ...]) -> bool:
        names = (getattr(part, "key", None) for part in path)
        return next((n for n in names if n == "params" or n in collections), "params") != "params"

    return (
        jax.tree.map_with_path(lambda path, x: None if is_state(path) else x, params),
        jax.tree.map_with_path(lambda path, x: x if is_state(path) else None, params),
    )


def combine(part: PyTree, rest: PyTree) -> PyTree:
    """One of `split`'s trees, with `rest`'s arrays in its gaps."""
    return jax.tree.map(lambda a, b: b if a is None else a, part, rest, is_leaf=lambda x: x is None)


def _is_differentiated(arrays: list[Array]) -> bool:
    """Whether a gradient flows back through any, as through weights that a loss has masked."""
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
    def tell(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        method = getattr(context.module, context.method_name, None)
        return call(*args, **with_mode(method, args, kwargs, train) if callable(method) else kwargs)

    return nn.intercept_methods(tell)
