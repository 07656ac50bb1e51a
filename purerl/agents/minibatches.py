"""Several passes over one rollout's batch, in shuffled minibatches."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from purerl.agents.base import Agent, State, descended, valid_count
from purerl.control import device_count, permutation, update_scan
from purerl.types import Array, Metrics


def run_epochs(
    agent: Agent,
    state: State,
    batch: Any,
    key: Array,
    epochs: int,
    batch_size: int,
    may_go_on: Callable[[Metrics, Array], Array | bool] = lambda metrics, count: True,
) -> tuple[State, Metrics]:
    """The state after all the updates, and the means of their metrics.

    Args:
        batch: A named tuple of `[T * B, ...]` rows in order of time, with `valid`. If it has a
            `memory [B, ...]`, each environment's rows stay together and in order.
        batch_size: The most rows in a minibatch over all devices, or one environment's. All are
            of one size.
        may_go_on: Given a minibatch's metrics and valid count. Updates stop at its first no.
    """
    memory = getattr(batch, "memory", None)
    rows = batch if memory is None else batch._replace(memory=None)
    units = len(batch.action if memory is None else jax.tree.leaves(memory)[0])
    length = len(batch.action) // units
    minibatches = math.ceil(units * device_count(state.axis) / max(batch_size // length, 1))
    size = math.ceil(units / minibatches)

    def shuffle(key: Array) -> Array:
        """Numbers `[minibatches * size]`; those from `units` on are padding."""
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

    def step(carry: Any, chosen: Array) -> tuple[Any, Metrics]:
        learnt, going = carry
        current, part = state.replace(**learnt), take(chosen)
        grads, metrics = agent.gradient(current.params, current, part)
        count = valid_count(part)
        going &= may_go_on(metrics, count)
        new, metrics["grad_norm"] = agent.descend(current, grads, count * going)
        made = new.updates > current.updates
        return (descended(new), going), jax.tree.map(lambda x: jnp.where(made, x, 0), metrics)

    order = jax.lax.map(shuffle, jax.random.split(key, epochs)).reshape(-1, size)
    (learnt, _), metrics = update_scan(step, (descended(state), jnp.bool(True)), order)
    updates = jnp.maximum(learnt["updates"] - state.updates, 1)
    return state.replace(**learnt), jax.tree.map(lambda x: x.sum() / updates, metrics)
