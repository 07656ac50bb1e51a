"""Random draws that persist from step to step, so that exploration gets somewhere.

They follow from the run's seed and its step count, and so need no memory. The count stands still
within a rollout, which is therefore the shortest time for which a draw is held.
"""

import jax
import jax.numpy as jnp

from purerl.agents.state import TrainState, held_key
from purerl.jax_utils import device_count
from purerl.types import Array


def pink_noise(state: TrainState, key: Array, shape: tuple[int, ...], span: int) -> Array:
    """Standard normal, `[B, D]`, and pink over time (Eberhard et al., 2023).

    It is the sum of draws that are held for 1, 2, 4 and so on, up to `span` steps. The held ones'
    variance is divided by D, since holding every joint of a body at once tips it over.
    """
    fresh = jax.random.normal(key, shape)
    if span == 1:
        return fresh
    keys = _held_keys(state, shape[0], span)
    slow = jax.vmap(lambda key: jax.random.normal(key, shape))(keys).sum(axis=0)
    each = 1 / ((len(keys) + 1) * shape[1])
    return (1 - each * len(keys)) ** 0.5 * fresh + each**0.5 * slow


def lasting_keys(state: TrainState, key: Array, envs: int, span: int) -> Array:
    """A key for each environment, `[B]`, for ε-greedy choices that last (Dabney et al., 2021).

    For each `span` steps, an environment draws whether its key lasts 1, 2, 4 or more of them.
    """
    held = _held_keys(state, envs, span)
    choice = jax.random.randint(held[-1], (envs,), 0, len(held) + 1)
    keys = jnp.concatenate([key[None], held])[choice]
    return jax.vmap(jax.random.fold_in)(keys, jnp.arange(envs))


def _held_keys(state: TrainState, envs: int, span: int) -> Array:
    """Keys that change every 2, 4, 8 and so on steps of each environment, up to `span`."""
    time, octaves = (
        state.steps // (envs * device_count(state.axis)),
        jnp.arange(1, span.bit_length()),
    )
    # Each period is named by the step at its middle, which no other octave's period has.
    middles = (2 * (time >> octaves) + 1) << (octaves - 1)
    return jax.vmap(lambda middle: held_key(state, middle))(middles)
