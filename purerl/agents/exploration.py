"""Temporally correlated exploration noise, and the uniformly random policy.

Correlated noise is derived from the run's seed and step count, so it needs no state. The count does
not change within a rollout, so a repeated random action is held for at least one rollout.
"""

import jax
import jax.numpy as jnp
import numpy as np

from purerl import masks
from purerl.agents.base import Agent, Mode
from purerl.agents.state import TrainState, held_key
from purerl.jax_utils import device_count
from purerl.types import Array, PyTree, Spec


def pink_noise(state: TrainState, key: Array, shape: tuple[int, ...], span: int) -> Array:
    """Return standard normal noise `[B, D]` that is pink over time (Eberhard et al., 2023).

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


def persistent_keys(state: TrainState, key: Array, envs: int, span: int) -> Array:
    """Return a key for each environment, `[B]`, that stays the same for a random number of steps.

    Every `span` steps, each environment draws whether its keys last 1, 2, 4 or more steps. This
    makes ε-greedy exploration temporally extended (Dabney et al., 2021).
    """
    held = _held_keys(state, envs, span)
    choice = jax.random.randint(held[-1], (envs,), 0, len(held) + 1)
    keys = jnp.concatenate([key[None], held])[choice]
    return jax.vmap(jax.random.fold_in)(keys, jnp.arange(envs))


def _held_keys(state: TrainState, envs: int, span: int) -> Array:
    """Return one key for each period of 2, 4, 8 and so on steps up to `span`, fixed within it.

    Time is counted in steps of one environment, of which this device has `envs`.
    """
    time, octaves = (
        state.steps // (envs * device_count(state.axis)),
        jnp.arange(1, span.bit_length()),
    )
    # A period's middle step identifies it, since periods of other lengths have other middles.
    middles = (2 * (time >> octaves) + 1) << (octaves - 1)
    return jax.vmap(lambda middle: held_key(state, middle))(middles)


class Uniform(Agent):
    """An agent that takes uniformly random legal actions and never learns."""

    abstract = True

    def state_for(self, spec: Spec) -> TrainState:
        zero = jnp.zeros((), jnp.int32)
        counters: PyTree = {"steps": zero, "episodes": zero, "updates": zero}
        return TrainState(params=None, opt_state=None, spec=spec, axis=None, **counters)

    def act(
        self, state: TrainState, obs: Array, key: Array, memory: PyTree = None, mode: Mode = "train"
    ) -> tuple[Array, PyTree, PyTree]:
        spec = state.spec
        shape = (len(obs), *spec.action_shape)
        legal = masks.split(spec, obs)[1]
        if spec.mixed and legal is None:
            legal = jnp.ones((len(obs), sum(spec.choices)), bool)
        amounts = jax.random.uniform(key, shape, minval=-1, maxval=1)
        if not spec.choices:
            return amounts, memory, None
        if legal is not None:
            logits = jnp.where(masks.by_component(spec, legal), 0.0, -jnp.inf)
            if not spec.mixed:
                return jax.random.categorical(key, logits).reshape(shape), memory, None
            chosen = jax.random.categorical(jax.random.fold_in(key, 1), logits)
            return amounts.at[:, : len(spec.choices)].set(chosen), memory, None
        choices = np.reshape(spec.choices, spec.action_shape)
        return jax.random.randint(key, shape, 0, choices), memory, None
