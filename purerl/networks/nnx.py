"""Wrap a Flax NNX module as a Linen one, so that its arrays become part of the train state."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from purerl.errors import InputError
from purerl.types import Array, PyTree

_COLLECTIONS = ("params", "batch_stats", "nnx_state")


def is_module(value: Any) -> bool:
    """Return whether `value` is a Linen or an NNX module."""
    return isinstance(value, nn.Module) or _is_nnx(value)


def as_linen(module: Any) -> Any:
    """Wrap a snapshot of an NNX module as a Linen module. Return anything else unchanged."""
    return FromNNX(_Snapshot(module)) if _is_nnx(module) else module


class Container(nn.Module):
    """A Linen module whose submodules may be NNX modules, which it wraps."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if _is_nnx(value):
                object.__setattr__(self, field.name, as_linen(value))
            elif isinstance(value, tuple | list) and any(map(_is_nnx, value)):
                object.__setattr__(self, field.name, tuple(map(as_linen, value)))
        super().__post_init__()


class _Snapshot:
    """An NNX module's graph and initial arrays. As a static field, it is compared by identity."""

    def __init__(self, module: Any) -> None:
        self.kind, self.name = type(module), type(module).__qualname__
        self.graph, *states = _split(module)
        self.rngs, *self.states = jax.tree.map(lambda leaf: leaf, states)  # new variables
        self.untrained = _untrained(_by_path(self.states[0]))


class FromNNX(nn.Module):
    """A Linen module that runs an NNX module.

    Weights are in `params`, batch statistics in `batch_stats`, and other state in `nnx_state`.
    Random streams are not stored: each training call reseeds them.
    """

    snapshot: _Snapshot

    @property
    def python_name(self) -> str:
        return self.snapshot.name

    def __call__(self, *inputs: Any, train: bool = False) -> Any:
        return self._run(("__call__",), inputs, train)

    def policy(self, obs: Array, train: bool = False) -> Any:
        return self._run(("policy",), (obs,), train)

    def q(self, obs: Array, action: Array, train: bool = False) -> Any:
        return self._run(("q",), (obs, action), train)

    def features(self, obs: Array, train: bool = False) -> Any:
        return self._run(("features", "torso"), (obs,), train)

    @nn.nowrap
    def _run(self, methods: tuple[str, ...], inputs: tuple[Any, ...], train: bool) -> Any:
        module = self._build(train)
        method = next(filter(callable, (getattr(module, name, None) for name in methods)), None)
        if method is None:
            raise InputError(f"{self.snapshot.name} needs the method {' or '.join(methods)}.")
        outputs = method(*inputs, **with_mode(method, inputs, {}, train))
        if train:
            for collection, state in zip(_COLLECTIONS[1:], _split(module)[3:], strict=True):
                self._store(collection, state)
        return outputs

    @nn.nowrap
    def _build(self, train: bool) -> Any:
        """Rebuild the NNX module from this module's variables, in training or evaluation mode.

        During `init` it first creates those variables from the snapshot, with untrained weights
        redrawn. In training it also reseeds the module's random streams.
        """
        states, rngs = [], self.snapshot.rngs
        for collection, first in zip(_COLLECTIONS, self.snapshot.states, strict=True):
            if self.is_initializing():
                self._store(collection, self._redrawn(first) if collection == "params" else first)
            stored = traverse_util.flatten_dict(dict(self.variables.get(collection, {})))
            leaves = [stored[path] for path in _by_path(first)]
            states.append(jax.tree.unflatten(jax.tree.structure(first), leaves))
        rngs = jax.tree.map(self._reseed if train else lambda leaf: leaf, rngs)
        module = sys.modules["flax.nnx"].merge(self.snapshot.graph, rngs, *states)
        (module.train if train else module.eval)()
        return module

    @nn.nowrap
    def _redrawn(self, weights: PyTree) -> PyTree:
        """Re-randomise each untrained layer's weights, by shuffling them and flipping signs.

        This keeps the distribution of independent draws without knowing the initialiser. An
        orthogonal matrix has whole rows and columns shuffled, so that it stays orthogonal.
        """
        arrays = _by_path(weights)
        for path, orthogonal in self.snapshot.untrained.items():
            matrix = arrays[path].reshape(-1, arrays[path].shape[-1] if orthogonal else 1)
            for _ in range(2):
                order, signs = jax.random.split(self.make_rng("params"))
                flips = jax.random.rademacher(signs, (len(matrix), 1), matrix.dtype)
                matrix = (flips * jax.random.permutation(order, jnp.asarray(matrix))).T
            arrays[path] = matrix.reshape(arrays[path].shape)
        return jax.tree.unflatten(jax.tree.structure(weights), arrays.values())

    @nn.nowrap
    def _store(self, collection: str, state: PyTree) -> None:
        for name, value in traverse_util.unflatten_dict(_by_path(state)).items():
            self.put_variable(collection, name, value)

    @nn.nowrap
    def _reseed(self, leaf: Array) -> Array:
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.split(self.make_rng("dropout"), leaf.shape) if is_key else leaf


def _is_nnx(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # slow to import, and already loaded if NNX is in use
    return nnx is not None and isinstance(value, nnx.Module)


def _split(module: Any) -> tuple[Any, ...]:
    """Split an NNX module into its graph, random streams, and a state for each collection."""
    nnx = sys.modules["flax.nnx"]
    kinds = nnx.RngState, nnx.Param, nnx.BatchStat, nnx.Not(nnx.Intermediate)
    return nnx.split(module, *kinds, ...)[:-1]


def _untrained(weights: dict[tuple[str, ...], Array]) -> dict[tuple[str, ...], bool]:
    """Find the weight matrices that look untrained, and map each path to whether it is orthogonal.

    A matrix has to look randomly drawn. Training moves biases, so its layer's bias has to be
    constant too, or without one, all the module's biases.
    """
    arrays = {k: np.asarray(v) for k, v in weights.items() if not isinstance(v, jax.core.Tracer)}
    constant = {path[:-1]: np.ptp(x) == 0 for path, x in arrays.items() if path[-1] == "bias"}
    # A bias of size 1 is always constant, so it counts as untrained only if it is 0.
    constant |= {p[:-1]: not x.any() for p, x in arrays.items() if p[-1] == "bias" and x.size == 1}
    whole, found = bool(constant) and all(constant.values()), {}
    for path, x in arrays.items():
        drawn = x.ndim > 1 and x.min() < 0 < x.max() and len(np.unique(np.abs(x))) > 0.5 * x.size
        if drawn and constant.get(path[:-1], whole):
            matrix = x.reshape(-1, x.shape[-1]).astype(float)
            gram = matrix.T @ matrix if len(matrix) > x.shape[-1] else matrix @ matrix.T
            found[path] = len(gram) > 1 and np.allclose(
                gram / gram[0, 0], np.eye(len(gram)), atol=1e-3
            )
    return found


def _by_path(state: PyTree) -> dict[tuple[str, ...], Array]:
    return {
        tuple(str(part.key) for part in path if hasattr(part, "key")): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


# The usual names of mode arguments, each with its value in training mode.
_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def with_mode(
    method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], train: bool
) -> dict[str, Any]:
    """Return `kwargs` plus the mode flags, such as `train`, that a bound method accepts.

    A flag is not added if the call already gives it, or if the module has it as an attribute.
    """
    parameters = enumerate(inspect.signature(method).parameters.values())
    names = [p.name for place, p in parameters if place >= len(args) or p.kind == p.KEYWORD_ONLY]
    module = getattr(method, "__self__", None)
    attributes = {name: getattr(module, name, None) for name in names if name in _FLAGS}
    # Every NNX module has a method called `train`.
    open_flags = (name for name, value in attributes.items() if value is None or callable(value))
    return {name: _FLAGS[name] == train for name in open_flags} | dict(kwargs)
