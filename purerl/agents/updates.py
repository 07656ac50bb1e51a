"""The gradient step and the minibatch loop that agents share."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from purerl import _accel
from purerl.agents.contract import overrides
from purerl.agents.state import State, TrainState, changing_fields, update_key, weights
from purerl.errors import InputError
from purerl.jax_utils import device_count, keeping_types, permutation, total
from purerl.networks import modes
from purerl.normalizers import Moments
from purerl.optimizers import Adam, group_labels, project_unit_kernels, with_delays
from purerl.types import Array, Metrics, PyTree, where_rows

if TYPE_CHECKING:
    from purerl.agents.base import Agent

NETWORK_STATE = "network_state"  # the metrics key that carries new batch statistics


def optimizer_of(agent: "Agent", state: TrainState | None) -> optax.GradientTransformation:
    """Build the agent's optax optimiser, with its parameter groups and current learning rates.

    `state` may be None if the optimiser is only to be initialised.
    """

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
    """Return the gradient of `agent.loss` for the trainable part of `params`, and metrics.

    The metrics include `loss` and any new batch statistics. It raises an `InputError` if the
    networks have such state and the loss never updates it.
    """
    trained, untrained = modes.split(params, state.state_collections)

    def loss_of(trained: PyTree) -> tuple[Array, Metrics]:
        with modes.recording_loss(trained, untrained, lambda: update_key(state)) as tape:
            loss, metrics = agent._loss(tape.params, state, *batch)
        if (written := tape.new_state()) is not None:
            return loss, {**metrics, NETWORK_STATE: written}
        held = jax.tree.leaves(untrained, lambda node: isinstance(node, Moments))
        if not all(isinstance(each, Moments) for each in held):  # `learn` updates normalisers
            raise InputError(
                f"{type(agent).__name__}.loss never updates its networks' batch statistics or "
                "other state. Call them as purerl.networks.apply(network, params, obs), and leave "
                "those arrays of params as they are."
            )
        return loss, metrics

    (loss, metrics), grads = jax.value_and_grad(loss_of, has_aux=True)(trained)
    return grads, {"loss": loss, **metrics}


def descend(agent: "Agent", state: State, grads: PyTree, count: Array) -> tuple[State, Array]:
    """Average `grads` over devices, clip and apply them. Return the new state and their norm.

    `count` is this device's number of valid rows, and weights the average. With no valid row at all
    the state is unchanged. The norm is from before clipping.
    """
    grads, params = weights(state, grads), weights(state)
    if state.axis is not None:  # a single all-reduce, since each one has a fixed cost
        flat, unflatten = ravel_pytree((optax.tree.scale(count, grads), 1.0 * count))
        sums, count = unflatten(total(flat, state.axis))
        grads = optax.tree.scale(1 / jnp.maximum(count, 1), sums)
    norm, limit, moving = _accel.global_norm(grads), agent.max_grad_norm, jnp.asarray(count > 0)
    scale = None if limit is None else limit / jnp.maximum(norm, limit)
    if not (new := _fused_adam(agent, state, grads, scale, moving)):
        grads = grads if scale is None else optax.tree.scale(scale, grads)
        changes, opt_state = optimizer_of(agent, state).update(grads, state.opt_state, params)
        new = project_unit_kernels(optax.apply_updates(params, changes)), opt_state
        new = where_rows(moving, new, (params, state.opt_state))
    params, opt_state = new
    params = modes.combine(params, state.params)
    return state.replace(params=params, opt_state=opt_state, updates=state.updates + moving), norm


def _fused_adam(
    agent: "Agent", state: TrainState, grads: PyTree, scale: Array | None, moving: Array
) -> tuple[PyTree, PyTree] | None:
    """Take an Adam step with the fused CPU kernel, and return the new weights and optimiser state.

    `scale` is the clipping factor for `grads`, if any. Nothing changes unless `moving` is true.
    Unit kernels are renormalised. It returns None for another optimiser, with parameter groups, or
    if the kernel does not apply.
    """
    if type(adam := agent.optimizer) is not Adam or agent.param_groups:
        return None
    rate = agent.now(agent.learning_rate, state)
    scalars = 1 if scale is None else scale, rate, adam.b1, adam.b2, adam.eps

    def is_due(part: Any) -> Array:
        return state.updates % agent._delays.get(part, 1) == 0

    def if_moving(projected: Array, plain: Array) -> Array:
        return plain if projected is plain else jnp.where(moving, projected, plain)

    new = _accel.adam_step(weights(state), state.opt_state, grads, scalars, is_due, moving)
    return new and (jax.tree.map(if_moving, project_unit_kernels(new[0]), new[0]), new[1])


def gradient_step(
    agent: "Agent", state: State, batch: Any, *given: Any, at: PyTree = None
) -> tuple[State, Metrics]:
    """Take one gradient step on `batch`, and return the new state and metrics.

    The gradient is computed at the parameters `at`, by default the state's, and `given` are further
    arguments of `loss`. Outside `learn`, the batch also updates the normalisers.
    """
    grads, metrics = agent.gradient(state.params if at is None else at, state, batch, *given)
    new, norm = agent.descend(state, grads, valid_count(batch))
    new, metrics = keep_network_state(state, new, {**metrics, "grad_norm": norm})
    return new if state.in_learn else agent._track(new, batch), metrics


def keep_network_state(old: State, new: State, metrics: Metrics) -> tuple[State, Metrics]:
    """Move any batch statistics from a step's metrics into the state, if the step was taken.

    They are averaged over devices, and always removed from the metrics.
    """
    if NETWORK_STATE not in metrics:
        return new, metrics
    metrics = dict(metrics)
    written = metrics.pop(NETWORK_STATE)
    if new.axis is not None:  # devices see different rows, but their statistics must agree
        written = jax.tree.map(lambda x: jax.lax.pmean(x, new.axis).astype(x.dtype), written)
    before = modes.split(old.params, old.state_collections)[1]
    written = where_rows(new.updates > old.updates, written, before)
    return new.replace(params=modes.combine(written, new.params)), metrics


def valid_count(batch: Any) -> Array:
    return jnp.int32(len(batch.action)) if batch.valid is None else jnp.sum(batch.valid)


def run_epochs(
    agent: "Agent",
    state: State,
    batch: Any,
    key: Array,
    epochs: int,
    batch_size: int,
    should_continue: Callable[[Metrics, Array], Array] | None = None,
) -> tuple[State, Metrics]:
    """Run `epochs` of `agent.update` on shuffled minibatches. Return the state and mean metrics.

    Args:
        batch: A named tuple of `[T * B, ...]` rows in order of time, with `valid`. If it has a
            `memory [B, ...]`, each environment's rows stay together and in order.
        batch_size: The most rows in a minibatch over all devices. A recurrent minibatch has at
            least one environment's rows. All minibatches are of one size.
        should_continue: Called with a minibatch's metrics and valid count. Once it returns false,
            that update and all later ones are discarded.
    """
    memory = getattr(batch, "memory", None)
    rows = batch if memory is None else batch._replace(memory=None)
    units = len(batch.action if memory is None else jax.tree.leaves(memory)[0])
    length = len(batch.action) // units
    minibatches = math.ceil(units * device_count(state.axis) / max(batch_size // length, 1))
    size = math.ceil(units / minibatches)

    def shuffle(key: Array) -> Array:
        """Return shuffled indices `[minibatches * size]`; those from `units` on are padding."""
        count = minibatches * size
        return permutation(key, count) if minibatches > 1 else jnp.arange(count)

    def take(chosen: Array) -> Any:
        if minibatches == 1:
            return batch
        real, chosen = jnp.tile(chosen < units, length), jnp.minimum(chosen, units - 1)
        index = (units * jnp.arange(length)[:, None] + chosen).reshape(-1)
        part = jax.tree.map(lambda array: array[index], rows)
        if memory is not None:
            part = part._replace(memory=jax.tree.map(lambda array: array[chosen], memory))
        return part._replace(valid=real & (part.valid is None or part.valid))

    own_step = overrides(agent, "update", "descend")

    def step(carry: Any, chosen: Array) -> tuple[Any, Metrics]:
        (fields, going), part = carry, take(chosen)
        old = state.replace(**fields, in_learn=True)
        new, metrics = keep_network_state(old, *agent.update(old, part))
        changed = changing_fields(new, own_step)
        if should_continue:
            going &= should_continue(metrics, valid_count(part))
            changed = jax.tree.map(functools.partial(jnp.where, going), changed, fields)
        made = changed["updates"] > old.updates
        return (changed, going), jax.tree.map(lambda x: jnp.where(made, x, 0), metrics)

    order = jax.lax.map(shuffle, jax.random.split(key, epochs)).reshape(-1, size)
    start = changing_fields(state, own_step), jnp.bool(True)
    (fields, _), metrics = (state.update_scan or jax.lax.scan)(keeping_types(step), start, order)
    updates = jnp.maximum(fields["updates"] - state.updates, 1)
    return state.replace(**fields), jax.tree.map(lambda x: x.sum() / updates, metrics)
