"""One gradient step, in the parts that every agent shares."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from purerl.agents import fused_adam
from purerl.agents.state import State, TrainState, update_key, weights
from purerl.control import total
from purerl.errors import InputError
from purerl.kernels import descent
from purerl.networks import modes
from purerl.networks.simba import project
from purerl.normalizers import Moments
from purerl.optimizers import group_labels, with_delays
from purerl.types import Array, Metrics, PyTree, where_rows

if TYPE_CHECKING:
    from purerl.agents.base import Agent

NETWORK_STATE = "network_state"  # among a gradient's metrics, if the networks have any


def optimizer_of(agent: "Agent", state: TrainState | None) -> optax.GradientTransformation:
    """With its groups, at the state's learning rates. Initialising it needs no state."""

    def build(factory: Any, rate: Any) -> optax.GradientTransformation:
        optimizer = factory(jnp.float32(0) if state is None else agent.now(rate, state))
        return with_delays(optimizer, agent._delays, 0 if state is None else state.updates)

    main = build(agent.optimizer, agent.learning_rate)
    if not (groups := agent.param_groups):
        return main
    parts = {
        name: build(
            group.optimizer or agent.optimizer,
            agent.learning_rate if group.learning_rate is None else group.learning_rate,
        )
        for name, group in groups.items()
    }
    return optax.partition(parts | {"rest": main}, lambda params: group_labels(params, groups))


def gradient(agent: "Agent", params: PyTree, state: TrainState, *batch: Any) -> tuple[Any, Metrics]:
    trained, untrained = modes.split(params, state.state_collections)

    def loss_of(trained: PyTree) -> tuple[Array, Metrics]:
        with modes.training(trained, untrained, lambda: update_key(state)) as training:
            loss, metrics = agent.loss(training.params, state, *batch)
        if (written := training.new_state()) is not None:
            return loss, {**metrics, NETWORK_STATE: written}
        held = jax.tree.leaves(untrained, lambda node: isinstance(node, Moments))
        if not all(isinstance(each, Moments) for each in held):  # a normaliser moves in `learn`
            raise InputError(
                f"{type(agent).__name__}.loss never updates its networks' batch statistics or "
                "other state. Call them as purerl.networks.apply(network, params, obs), and leave "
                "those arrays of params as they are."
            )
        return loss, metrics

    (loss, metrics), grads = jax.value_and_grad(loss_of, has_aux=True)(trained)
    return grads, {"loss": loss, **metrics}


def descend(agent: "Agent", state: State, grads: PyTree, count: Array) -> tuple[State, Array]:
    grads, params = weights(state, grads), weights(state)
    if state.axis is not None:  # in one message, since each has a cost of its own
        flat, unflatten = ravel_pytree((optax.tree.scale(count, grads), 1.0 * count))
        sums, count = unflatten(total(flat, state.axis))
        grads = optax.tree.scale(1 / jnp.maximum(count, 1), sums)
    norm, limit, moving = global_norm(grads), agent.max_grad_norm, jnp.asarray(count > 0)
    scale = None if limit is None else limit / jnp.maximum(norm, limit)
    if fused_adam.suits(agent, state, grads):
        params, opt_state = fused_adam.step(agent, state, grads, scale, moving)
    else:
        grads = grads if scale is None else optax.tree.scale(scale, grads)
        changes, opt_state = optimizer_of(agent, state).update(grads, state.opt_state, params)
        new = project(optax.apply_updates(params, changes)), opt_state
        params, opt_state = where_rows(moving, new, (params, state.opt_state))
    params = modes.combine(params, state.params)
    return state.replace(params=params, opt_state=opt_state, updates=state.updates + moving), norm


def global_norm(tree: PyTree) -> Array:
    """The Euclidean norm of all of a tree's arrays together."""
    leaves = jax.tree.leaves(tree)
    return descent.norm(leaves) if descent.suits(leaves) else optax.tree.norm(tree)


def gradient_step(
    agent: "Agent", state: State, batch: Any, *given: Any, at: PyTree = None
) -> tuple[State, Metrics]:
    """`agent.gradient`, by default `at` the state's parameters, and then `agent.descend`.

    Outside `learn` nothing else has shown the batch to the normalisers, so they take it in.
    """
    grads, metrics = agent.gradient(state.params if at is None else at, state, batch, *given)
    new, norm = agent.descend(state, grads, valid_count(batch))
    new, metrics = keep_network_state(state, new, {**metrics, "grad_norm": norm})
    return new if state.in_learn else agent._observe(new, batch), metrics


def keep_network_state(old: State, new: State, metrics: Metrics) -> tuple[State, Metrics]:
    """Move any batch statistics from a step's metrics into the state, if the step was taken."""
    if NETWORK_STATE not in metrics:
        return new, metrics
    metrics = dict(metrics)
    written = metrics.pop(NETWORK_STATE)
    if new.axis is not None:  # each device has seen its own rows, and their copies must agree
        written = jax.tree.map(lambda x: jax.lax.pmean(x, new.axis).astype(x.dtype), written)
    before = modes.split(old.params, old.state_collections)[1]
    written = where_rows(new.updates > old.updates, written, before)
    return new.replace(params=modes.combine(written, new.params)), metrics


def valid_count(batch: Any) -> Array:
    return jnp.int32(len(batch.action)) if batch.valid is None else jnp.sum(batch.valid)
