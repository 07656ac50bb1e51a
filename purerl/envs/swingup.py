"""A twin in JAX of PyBullet's InvertedPendulumSwingupBulletEnv-v0.

It makes training fast. A result should come from evaluating on the real task.
"""

import jax
import jax.numpy as jnp
import numpy as np

from purerl.envs.drawing import cart_and_pole
from purerl.envs.in_jax import Task
from purerl.types import Array, Spec

DT = 0.0165  # s
GRAVITY = 9.8  # m/s²
FORCE = 100.0  # N, for an action of 1
CART_MASS, POLE_MASS = 10.471976, 5.018592  # kg
ARM = 0.3  # m, from the hinge to the pole's centre of mass
TILT = 0.0016667  # rad, by which that centre is off the hinge's zero
INERTIA = 0.2665395  # kg·m², about that centre
DRAG = 0.04  # 1/s, times 1 + speed
RAIL = 1.0  # m to either side
PUSH_BACK, DEEP = 0.2, 0.04  # each step undoes this share of an overshoot of less than this, in m


class Swingup(Task):
    """Swing a hanging pole up and hold it there. The reward is cos θ, with θ = 0 upright.

    The state is (x, ẋ, θ, θ̇) and the observation (x, ẋ, cos θ, sin θ, θ̇). It never terminates.
    """

    spec = Spec(
        obs_shape=(5,), discrete=False, action_shape=(1,), action_low=(-1.0,), action_high=(1.0,)
    )
    max_episode_steps = 1000
    fps = 60

    def start(self, key: Array) -> Array:
        return jnp.zeros(4).at[2].set(jnp.pi + jax.random.uniform(key, minval=-0.1, maxval=0.1))

    def observe(self, state: Array) -> Array:
        x, speed, angle, spin = state
        return jnp.stack([x, speed, jnp.cos(angle), jnp.sin(angle), spin])

    def render(self, state: np.ndarray) -> np.ndarray:
        return cart_and_pole(state[0], state[2], RAIL, 2 * ARM)

    def advance(self, state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        x, speed, angle, spin = state
        across, up = ARM * jnp.sin(angle + TILT), ARM * jnp.cos(angle + TILT)
        pole_vx, pole_vz = speed + up * spin, -across * spin
        pole_drag = POLE_MASS * DRAG * (1 + jnp.hypot(pole_vx, pole_vz))

        force = FORCE * action[0] + POLE_MASS * across * spin**2
        force -= CART_MASS * DRAG * (1 + jnp.abs(speed)) * speed + pole_drag * pole_vx
        torque = POLE_MASS * GRAVITY * across - INERTIA * DRAG * (1 + jnp.abs(spin)) * spin
        torque -= pole_drag * (up * pole_vx - across * pole_vz)

        mass, coupling, inertia = (
            CART_MASS + POLE_MASS,
            POLE_MASS * up,
            INERTIA + POLE_MASS * ARM**2,
        )
        step = DT / (mass * inertia - coupling**2)
        speed += step * (inertia * force - coupling * torque)
        spin += step * (mass * torque - coupling * force)

        # Past a rail's end the cart stops dead, and its momentum swings the pole.
        depth, outward = jnp.abs(x) - RAIL, jnp.sign(x)
        back = jnp.where(depth < DEEP, PUSH_BACK * depth / DT, 0)
        lost = jnp.where(depth >= 0, outward * jnp.maximum(outward * speed + back, 0), 0)
        speed, spin = speed - lost, spin + coupling / inertia * lost

        angle = (angle + DT * spin + jnp.pi) % (2 * jnp.pi) - jnp.pi  # wrapped, to keep precision
        return jnp.stack([x + DT * speed, speed, angle, spin]), jnp.cos(angle), jnp.bool(False)
