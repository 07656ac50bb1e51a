"""Health metrics for any agent: how its values, actions and hidden units vary between states."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from purerl.types import Array, Metrics, Spec

SATURATED = 0.99  # an action in [−1, 1] of at least this magnitude counts as saturated
STILL = 1e-5  # a unit whose output varies by less than this between states counts as dead


def value_health(values_of: Callable[[], Array]) -> Metrics:
    """Return the mean and spread of values, and the largest fraction of dead units in a layer.

    `values_of()` applies a network to a batch of states, and returns `[B, A]` or `[B]`. A state's
    value is its largest. A unit that feeds a dense layer is dead if it varies by under 1e-5.
    """
    widths: set[int] = set()
    dead = []

    def watch(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        in_rnn = isinstance(context.module.parent, nn.RNNCellBase)  # its state starts at zero
        if isinstance(context.module, nn.Dense) and args and not in_rnn:
            if args[0].shape[-1] in widths:  # it is fed by a dense layer, not by the observation
                dead.append(jnp.mean(jnp.ptp(args[0], axis=0) < STILL))
            widths.add(context.module.features)
        return method(*args, **kwargs)

    with nn.intercept_methods(watch):
        values = values_of()
    values = values.reshape(len(values), -1).max(axis=-1)
    metrics = {"value_mean": values.mean(), "value_spread": jnp.std(values - values[0])}
    return metrics | ({"dead_units": jnp.stack(dead).max()} if dead else {})


def action_health(action: Array, spec: Spec) -> Metrics:
    """Return how much greedy actions `[B, ...]` vary, and if continuous how often they saturate.

    `action_spread` is the share that differ from the commonest action, or if continuous the mean
    std.
    """
    action = action.reshape(len(action), -1)
    if spec.discrete:
        agree = (action[:, None] == action[None]).all(axis=-1)
        return {"action_spread": 1 - agree.sum(axis=-1).max() / len(action)}
    bounded, action = spec.bounded.reshape(-1)[len(spec.choices) :], action[:, len(spec.choices) :]
    action = jnp.where(bounded, jnp.clip(action, -1, 1), action)
    return {
        "action_spread": action.std(axis=0).mean(),
        "saturation": jnp.mean((jnp.abs(action) >= SATURATED) & bounded),
    }


def unique_fraction(rows: Array) -> Array:
    """Return the fraction of `rows [N, ...]` that are not duplicates, judged by a checksum."""
    flat = rows.reshape(len(rows), -1).astype(jnp.float32)
    marks = (flat * jnp.cos(jnp.arange(flat.shape[1]) * 2.4)).sum(axis=-1)
    return 1 - jnp.tril(marks[:, None] == marks, -1).any(axis=-1).mean()
