"""The usual case of `descend`, plain Adam on a CPU, as one kernel. The state stays optax's."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from purerl.agents.state import TrainState, weights
from purerl.kernels import descent
from purerl.networks.simba import project
from purerl.optimizers import Adam
from purerl.types import Array, PyTree


def suits(agent: Any, state: TrainState, grads: PyTree) -> bool:
    """Whether the kernel would do just what the agent's optimiser does."""
    if type(agent.optimizer) is not Adam or agent.param_groups:
        return False
    # The kernel checks no size, and a user may bring the state of another network or optimiser.
    adams = list(filter(_is_adam, jax.tree.leaves(state.opt_state, _is_adam)))
    kinds = [weights(state)], [grads], [x.mu for x in adams], [x.nu for x in adams]
    shapes = [
        {path: jnp.shape(x) for tree in trees for path, x in jax.tree.leaves_with_path(tree)}
        for trees in kinds
    ]
    return all(
        found == shapes[0] and descent.suits(jax.tree.leaves(trees))
        for found, trees in zip(shapes, kinds, strict=True)
    )


def _is_adam(node: Any) -> bool:
    return isinstance(node, optax.ScaleByAdamState)


def step(
    agent: Any, state: TrainState, grads: PyTree, scale: Array | None, moving: Array
) -> tuple[PyTree, PyTree]:
    """The new weights and optimiser's state, from `grads` times any `scale`, if `moving` at all."""
    adam, rate = agent.optimizer, agent.now(agent.learning_rate, state)
    paths, structure = jax.tree.flatten_with_path(weights(state))
    params, gradients = dict(paths), dict(jax.tree.leaves_with_path(grads))

    def advance(path: tuple[Any, ...], node: Any) -> Any:
        if not _is_adam(node):  # a delayed part's count of all updates
            return node + moving
        delay = agent._delays.get(getattr(path[1], "key", None), 1) if path[1:] else 1
        due, count = moving & (state.updates % delay == 0), optax.safe_increment(node.count)
        own = dict(jax.tree.leaves_with_path(node.mu))
        debias = (1 / (1 - decay**count) for decay in (adam.b1, adam.b2))
        new, *moments = descent.adam_step(
            (due, 1 if scale is None else scale, rate, adam.b1, adam.b2, adam.eps, *debias),
            [params[name] for name in own],
            *map(jax.tree.leaves, (node.mu, node.nu)),
            [gradients[name] for name in own],
        )
        params.update(zip(own, new, strict=True))
        mean, variance = (jax.tree.unflatten(jax.tree.structure(node.mu), x) for x in moments)
        return optax.ScaleByAdamState(jnp.where(due, count, node.count), mean, variance)

    opt_state = jax.tree.map_with_path(advance, state.opt_state, is_leaf=_is_adam)
    stepped = jax.tree.unflatten(structure, params.values())

    def if_moving(projected: Array, plain: Array) -> Array:
        return plain if projected is plain else jnp.where(moving, projected, plain)

    return jax.tree.map(if_moving, project(stepped), stepped), opt_state
