"""Several passes over one rollout's batch, in shuffled minibatches."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from purerl.agents.base import Agent
from purerl.agents.contract import overrides
from purerl.agents.state import State, changing_fields
from purerl.agents.updates import keep_network_state, valid_count
from purerl.control import device_count, permutation, update_scan
from purerl.types import Array, Metrics


def run_epochs(
    agent: Agent,
    state: State,
    batch: Any,
    key: Array,
    epochs: int,
    batch_size: int,
    may_go_on: Callable[[Metrics, Array], Array] | None = None,
) -> tuple[State, Metrics]:
    """The state after an `agent.update` on each, and the means of their metrics.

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

    own_step = overrides(agent, "update", "descend")

    def step(carry: Any, chosen: Array) -> tuple[Any, Metrics]:
        (fields, going), part = carry, take(chosen)
        old = state.replace(**fields, in_learn=True)
        new, metrics = keep_network_state(old, *agent.update(old, part))
        changed = changing_fields(new, own_step)
        if may_go_on:
            going &= may_go_on(metrics, valid_count(part))
            changed = jax.tree.map(functools.partial(jnp.where, going), changed, fields)
        made = changed["updates"] > old.updates
        return (changed, going), jax.tree.map(lambda x: jnp.where(made, x, 0), metrics)

    order = jax.lax.map(shuffle, jax.random.split(key, epochs)).reshape(-1, size)
    start = changing_fields(state, own_step), jnp.bool(True)
    (fields, _), metrics = update_scan(step, start, order)
    updates = jnp.maximum(fields["updates"] - state.updates, 1)
    return state.replace(**fields), jax.tree.map(lambda x: x.sum() / updates, metrics)
