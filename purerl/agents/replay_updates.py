"""A round's updates from a replay: the target sync, the budget, and batches sampled in blocks."""

from typing import Any

import jax
import jax.numpy as jnp

from purerl import fast_paths
from purerl.agents.contract import overrides
from purerl.agents.state import changing_fields
from purerl.agents.updates import gradient_step, keep_network_state
from purerl.control import device_count, keeping_types, repeat
from purerl.errors import InputError
from purerl.programs import current_device
from purerl.replay import Replay
from purerl.types import Array, Metrics, Spec

_LARGEST_BLOCK = 32


def sync_target(agent: Any, state: Any, updates: int = 0) -> Any:
    """Make every sync of the target network that has come due, however many steps a round takes.

    So many `updates` outside `learn` first use up the newest steps, and then count as further ones.
    """
    if state.target_params is None:
        return state
    period = jnp.maximum(jnp.round(agent.now(agent.target_period, state)), 1).astype(jnp.int32)
    due = (state.steps - state.synced_at) // period
    synced_at, taken = state.synced_at + due * period, state.steps - state.seen_at
    unearned = jnp.where(taken != 0, -taken, state.unearned).astype(jnp.float32)
    if updates:
        rate = agent.now(agent.updates_per_step, state)
        unearned += updates / jnp.where(rate > 0, rate, 1)
        further = jnp.maximum((unearned + 1e-4) // period, 0).astype(jnp.int32)
        due, unearned = due + further, (unearned - further * period).astype(jnp.float32)
    share = 1 - (1 - jnp.float32(agent.tau)) ** due

    def follow(new: Array, old: Array) -> Array:
        is_float = jnp.issubdtype(new.dtype, jnp.inexact)
        return (share * new + (1.0 - share) * old).astype(old.dtype) if is_float else new

    target = jax.lax.cond(
        due > 0,
        lambda: jax.tree.map(follow, state.params, state.target_params),
        lambda: state.target_params,
    )
    clock = {"synced_at": synced_at, "seen_at": state.steps, "unearned": unearned}
    return state.replace(target_params=target, syncs=state.syncs + due, **clock)


def learn_from_replay(
    agent: Any, state: Any, replay: Replay, new_steps: int, key: Array
) -> tuple[Any, Replay, Metrics]:
    """`sample`, `update` and `reprioritize`, as often as this device's `new_steps` have earned.

    Unless the user has overridden a part of that, a block's batches and targets are computed
    together, which gives the same result sooner.
    """
    one_by_one = overrides(agent, "sample", "targets", "update", "descend", "reprioritize")
    outside, state = state, state.replace(in_learn=True)
    devices = device_count(state.axis)
    steps, added = devices * new_steps, devices * replay.added
    block = block_size(agent, state.spec, steps)
    earning = jnp.clip(added - agent.warmup, 0, steps)
    owed = state.owed + earning * jnp.maximum(agent.now(agent.updates_per_step, state), 0)
    blocks = ((owed + 1e-4) // block).astype(jnp.int32)  # ten times 0.1 has to make 1
    steady = 0 if one_by_one else _steady_updates(agent, steps) // block

    def replay_with(priorities: Any) -> Replay:
        return replay if priorities is None else replay.replace(priorities=priorities)

    def one_update(i: Array, carry: Any) -> tuple[Any, Metrics]:
        old, current = state.replace(**carry[0]), replay_with(carry[1])
        batch = agent.sample(old, current, jax.random.fold_in(key, i))
        new, metrics = keep_network_state(old, *agent.update(old, batch))
        metrics, priorities = dict(metrics), carry[1]
        if (errors := metrics.pop("td_error", None)) is None and agent.prioritized:
            raise InputError(f"Priorities need td_error among {type(agent).__name__}'s metrics.")
        if priorities is not None:
            priorities = agent.reprioritize(current, batch, errors).priorities
        return (changing_fields(new, True), priorities), jax.tree.map(jnp.mean, metrics)

    def one_block(i: Array, carry: Any) -> tuple[Any, Metrics]:
        current, priorities = replay_with(carry[1]), carry[1]
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, i * block + jnp.arange(block))
        batches: Any = jax.vmap(lambda key: agent.sample(state, current, key))(keys)
        if steady:
            batches = batches._replace(valid=batches.valid & (i < blocks))
        targets = jax.vmap(lambda batch: agent.targets(state, batch))(batches)
        fields, metrics = jax.lax.scan(keeping_types(one_batch), carry[0], (batches, targets))
        errors = metrics.pop("td_error")
        if agent.prioritized:  # so the block has one batch
            batch = jax.tree.map(lambda array: array[0], batches)
            priorities = agent.reprioritize(current, batch, errors[0]).priorities
        means = jax.tree.map(lambda x: jnp.where(i < blocks, x.mean(), 0), metrics)
        return (fields, priorities), means

    def one_batch(fields: dict[str, Any], data: Any) -> tuple[dict[str, Any], Metrics]:
        new, metrics = gradient_step(agent, state.replace(**fields), *data)
        return changing_fields(new), metrics

    moving = agent.prioritized or overrides(agent, "reprioritize")
    carry = changing_fields(state, one_by_one), replay.priorities if moving else None
    count, body = (blocks * block, one_update) if one_by_one else (blocks, one_block)
    (fields, priorities), sums = repeat(steady or count, body, carry)
    means = jax.tree.map(lambda value: value / jnp.maximum(count, 1), sums)
    fields |= {"owed": owed - blocks * block}
    return outside.replace(**fields), replay_with(priorities), means


def block_size(agent: Any, spec: Spec, steps: int) -> int:
    """How many updates' batches and targets to compute together in a round of `steps`.

    The target network and a uniform replay stand still within a round, so this changes only the
    speed. Priorities move with each update, and are sampled afresh for each.
    """
    if agent.prioritized or not isinstance(agent.updates_per_step, float):
        return 1
    if spec.has_images and current_device().platform == "cpu":  # for the cache
        return 1
    updates = agent.updates_per_step * steps
    return max((n for n in range(1, _LARGEST_BLOCK + 1) if updates % n == 0), default=1)


def _steady_updates(agent: Any, steps: int) -> int:
    """The updates in each round of `steps` after the warm-up, if a static count pays; else 0.

    The host has to ask a GPU for a traced count at each turn of a loop. With a static one, the
    warm-up's rounds go through their updates too, with no valid row.
    """
    pays = current_device().platform != "cpu" and fast_paths.enabled("static_counts")
    if not (pays and isinstance(agent.updates_per_step, float)):
        return 0
    updates = agent.updates_per_step * steps
    return int(updates) if updates.is_integer() else 0
