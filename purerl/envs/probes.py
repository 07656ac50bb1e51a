"""Tiny tasks whose true values are known. Each needs one ability more than the one before."""

import jax
import jax.numpy as jnp

from purerl.envs.in_jax import Task
from purerl.types import Array, Spec

Outcome = tuple[Array, Array, Array]


class Probe(Task):
    """The state is the observation, one number. There are two actions, or with `continuous` one
    number in [−1, 1] whose sign stands for them.
    """

    max_episode_steps = 3

    def __init__(self, continuous: bool = False) -> None:
        box = Spec(
            obs_shape=(1,), discrete=False, action_shape=(1,), action_low=(-1,), action_high=(1,)
        )
        self.spec = box if continuous else Spec.with_choices(2, obs_shape=(1,))

    def start(self, key: Array) -> Array:
        return jnp.float32(1)

    def observe(self, state: Array) -> Array:
        return state[None]


class ProbeValue(Probe):
    """One step with reward 1. The value is 1."""

    def advance(self, state: Array, action: Array, key: Array) -> Outcome:
        return state, jnp.float32(1), jnp.bool(True)


class ProbeObservation(Probe):
    """One step whose reward is the observation, −1 or 1. So is the value."""

    def start(self, key: Array) -> Array:
        return jax.random.rademacher(key, (), jnp.float32)

    def advance(self, state: Array, action: Array, key: Array) -> Outcome:
        return state, state, jnp.bool(True)


class ProbeDiscount(Probe):
    """Observation −1, then 1, then reward 1 and the end. The values are γ and 1."""

    def start(self, key: Array) -> Array:
        return jnp.float32(-1)

    def advance(self, state: Array, action: Array, key: Array) -> Outcome:
        return jnp.float32(1), (state > 0).astype(jnp.float32), state > 0


class ProbeAction(ProbeObservation):
    """One step. Action 0 earns 1 at observation −1, action 1 at 1, and the other earns −1."""

    def advance(self, state: Array, action: Array, key: Array) -> Outcome:
        return state, jnp.where(action.reshape(()) > 0, state, -state), jnp.bool(True)


class ProbeTimeLimit(Probe):
    """Reward 1 for ever, cut off after three steps. The value is 1 / (1 − γ)."""

    def advance(self, state: Array, action: Array, key: Array) -> Outcome:
        return state, jnp.float32(1), jnp.bool(False)
