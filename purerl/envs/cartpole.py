"""The cart-pole of Barto, Sutton and Anderson (1983), with Gymnasium's constants."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from purerl.envs.drawing import cart_and_pole
from purerl.envs.in_jax import Task
from purerl.types import Array, Spec

GRAVITY = 9.8  # m/s²
CART_MASS, POLE_MASS = 1.0, 0.1  # kg
HALF_LENGTH = 0.5  # m
FORCE = 10.0  # N
DT = 0.02  # s
MAX_X, MAX_ANGLE = 2.4, math.radians(12)


class CartPole(Task):
    """The state and observation are (x, ẋ, θ, θ̇). Action 0 pushes left and 1 right."""

    spec = Spec.with_choices(2, obs_shape=(4,))
    max_episode_steps = 500
    fps = 1 / DT
    action_names = ("LEFT", "RIGHT")

    def start(self, key: Array) -> Array:
        return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)

    def observe(self, state: Array) -> Array:
        return state

    def render(self, state: np.ndarray) -> np.ndarray:
        return cart_and_pole(state[0], state[2], MAX_X, 2 * HALF_LENGTH)

    def advance(self, state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        _, speed, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        mass, moment = CART_MASS + POLE_MASS, POLE_MASS * HALF_LENGTH
        push = (jnp.where(action == 1, FORCE, -FORCE) + moment * spin**2 * sin) / mass
        turn = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / mass))
        state = state + DT * jnp.stack([speed, push - moment * turn * cos / mass, spin, turn])
        fallen = (jnp.abs(state[0]) > MAX_X) | (jnp.abs(state[2]) > MAX_ANGLE)
        return state, jnp.float32(1), fallen
