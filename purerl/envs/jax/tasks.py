"""purerl's built-in JAX tasks, including the probe tasks, by their `purerl/` ids."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from PIL import Image, ImageDraw

from purerl.envs.jax.env import Task
from purerl.envs.spaces import spec_from_spaces
from purerl.errors import InputError
from purerl.types import ACHIEVED_GOAL, DESIRED_GOAL, Array, Spec


class CartPole(Task):
    """The cart-pole of Barto, Sutton and Anderson (1983), with Gymnasium's constants.

    The state and observation are (x, ẋ, θ, θ̇). Action 0 pushes left and 1 right.
    """

    GRAVITY = 9.8  # m/s²
    CART_MASS, POLE_MASS = 1.0, 0.1  # kg
    HALF_LENGTH = 0.5  # m
    FORCE = 10.0  # N
    DT = 0.02  # s
    MAX_X, MAX_ANGLE = 2.4, math.radians(12)

    spec = Spec.with_choices(2, obs_shape=(4,))
    max_episode_steps = 500
    fps = 1 / DT
    action_names = ("LEFT", "RIGHT")

    def start(self, key: Array) -> Array:
        return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)

    def observe(self, state: Array) -> Array:
        return state

    def render(self, state: np.ndarray) -> np.ndarray:
        return cart_and_pole(state[0], state[2], self.MAX_X, 2 * self.HALF_LENGTH)

    def advance(self, state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        _, speed, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        mass, moment = self.CART_MASS + self.POLE_MASS, self.POLE_MASS * self.HALF_LENGTH
        push = (jnp.where(action == 1, self.FORCE, -self.FORCE) + moment * spin**2 * sin) / mass
        turn = (self.GRAVITY * sin - cos * push) / (
            self.HALF_LENGTH * (4 / 3 - self.POLE_MASS * cos**2 / mass)
        )
        state = state + self.DT * jnp.stack([speed, push - moment * turn * cos / mass, spin, turn])
        fallen = (jnp.abs(state[0]) > self.MAX_X) | (jnp.abs(state[2]) > self.MAX_ANGLE)
        return state, jnp.float32(1), fallen


class Swingup(Task):
    """Swing a hanging pole up and hold it there. The reward is cos θ, with θ = 0 upright.

    It is a fast replica of PyBullet's InvertedPendulumSwingupBulletEnv-v0, for training. Report
    results from evaluation on the real task.

    The state is (x, ẋ, θ, θ̇) and the observation (x, ẋ, cos θ, sin θ, θ̇). It never terminates.
    """

    DT = 0.0165  # s
    GRAVITY = 9.8  # m/s²
    FORCE = 100.0  # N, for an action of 1
    CART_MASS, POLE_MASS = 10.471976, 5.018592  # kg
    ARM = 0.3  # m, from the hinge to the pole's centre of mass
    TILT = 0.0016667  # rad, by which that centre is off the hinge's zero
    INERTIA = 0.2665395  # kg·m², about that centre
    DRAG = 0.04  # 1/s, times 1 + speed
    RAIL = 1.0  # m to either side
    PUSH_BACK, DEEP = (
        0.2,
        0.04,
    )  # each step undoes the share PUSH_BACK of any overshoot smaller than DEEP metres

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
        return cart_and_pole(state[0], state[2], self.RAIL, 2 * self.ARM)

    def advance(self, state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        x, speed, angle, spin = state
        across, up = self.ARM * jnp.sin(angle + self.TILT), self.ARM * jnp.cos(angle + self.TILT)
        pole_vx, pole_vz = speed + up * spin, -across * spin
        pole_drag = self.POLE_MASS * self.DRAG * (1 + jnp.hypot(pole_vx, pole_vz))

        force = self.FORCE * action[0] + self.POLE_MASS * across * spin**2
        force -= self.CART_MASS * self.DRAG * (1 + jnp.abs(speed)) * speed + pole_drag * pole_vx
        torque = (
            self.POLE_MASS * self.GRAVITY * across
            - self.INERTIA * self.DRAG * (1 + jnp.abs(spin)) * spin
        )
        torque -= pole_drag * (up * pole_vx - across * pole_vz)

        mass, coupling, inertia = (
            self.CART_MASS + self.POLE_MASS,
            self.POLE_MASS * up,
            self.INERTIA + self.POLE_MASS * self.ARM**2,
        )
        step = self.DT / (mass * inertia - coupling**2)
        speed += step * (inertia * force - coupling * torque)
        spin += step * (mass * torque - coupling * force)

        # Past a rail's end the cart stops dead, and its momentum swings the pole.
        depth, outward = jnp.abs(x) - self.RAIL, jnp.sign(x)
        back = jnp.where(depth < self.DEEP, self.PUSH_BACK * depth / self.DT, 0)
        lost = jnp.where(depth >= 0, outward * jnp.maximum(outward * speed + back, 0), 0)
        speed, spin = speed - lost, spin + coupling / inertia * lost

        angle = (angle + self.DT * spin + jnp.pi) % (
            2 * jnp.pi
        ) - jnp.pi  # wrapped, to keep precision
        return jnp.stack([x + self.DT * speed, speed, angle, spin]), jnp.cos(angle), jnp.bool(False)


CELLS, CELL_PIXELS = 6, 6


class Catch(Task):
    """Move a paddle (left, stay, right) under a falling ball: reward 1 for a catch, −1 for a miss.

    The ball falls straight or drifts sideways and wraps around, which only the stack of two
    36×36 frames shows. Every ball can be caught; a random policy scores about −0.67.
    The state is (ball row, ball column, drift, paddle column).
    """

    spec = Spec.with_choices(
        3, obs_shape=(2, CELLS * CELL_PIXELS, CELLS * CELL_PIXELS), obs_dtype="uint8", frames=2
    )
    max_episode_steps = CELLS
    fps = 4
    action_names = ("LEFT", "NOOP", "RIGHT")

    def start(self, key: Array) -> Array:
        drift, column = jnp.divmod(jax.random.randint(key, (), 0, 3 * CELLS), CELLS)
        return jnp.stack([0, column, drift - 1, CELLS // 2])

    def observe(self, state: Array) -> Array:
        row, column, _, paddle = state
        cell = jnp.arange(CELLS * CELL_PIXELS) // CELL_PIXELS
        y, x = cell[:, None], cell
        lit = ((y == row) & (x == column)) | ((y == CELLS - 1) & (x == paddle))
        return lit * jnp.uint8(255)

    def render(self, state: np.ndarray) -> np.ndarray:
        return np.stack([self.observe(jnp.asarray(state))] * 3, axis=-1)

    def advance(self, state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        row, column, drift, paddle = state
        row, column = row + 1, (column + drift) % CELLS
        paddle = jnp.clip(paddle + action - 1, 0, CELLS - 1)
        landed = row == CELLS - 1
        reward = jnp.where(landed, jnp.where(column == paddle, 1.0, -1.0), 0.0)
        return jnp.stack([row, column, drift, paddle]), reward, landed


class Recall(Task):
    """A memory task: a cue of −1 or 1 is shown once, and must be named after `delay` steps.

    Action 0 names −1 and action 1 names 1. The right answer earns 1 and the wrong one −1. The
    observation is the cue (0 once it is gone) and whether the answer is due. The state is (cue,
    steps so far).
    """

    spec = Spec.with_choices(2, obs_shape=(2,))
    fps = 4

    def __init__(self, delay: int = 10) -> None:
        if not isinstance(delay, int) or delay < 1:
            raise InputError(f"delay should be an integer of at least 1, not {delay!r}.")
        self._delay, self.max_episode_steps = delay, delay + 1

    def start(self, key: Array) -> Array:
        return jnp.stack([jax.random.rademacher(key, ()), 0])

    def observe(self, state: Array) -> Array:
        cue, elapsed = state
        return jnp.stack([cue * (elapsed == 0), elapsed == self._delay])

    def render(self, state: np.ndarray) -> np.ndarray:
        """Draw blue for −1, orange for 1, black while waiting, and white when the answer is due."""
        cue, elapsed = state
        shown = (31, 119, 180) if cue < 0 else (255, 127, 14)
        return np.full((32, 32, 3), 255 * (elapsed >= self._delay) if elapsed else shown, np.uint8)

    def advance(self, state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        cue, elapsed = state
        due = elapsed == self._delay
        return state.at[1].add(1), due * cue * (2 * action - 1), due


class BitFlip(Task):
    """Flip one of `bits` bits in each step to match a goal (Andrychowicz et al., 2017).

    Each step that misses earns −1, and there are `bits` steps. The state is the observation.
    """

    fps = 4

    def __init__(self, bits: int = 20) -> None:
        if not isinstance(bits, int) or bits < 2:
            raise InputError(f"bits should be an integer of at least 2, not {bits!r}.")
        self._bits = self.max_episode_steps = bits
        parts: Any = {name: spaces.MultiBinary(bits) for name in (ACHIEVED_GOAL, DESIRED_GOAL)}
        self.spec = spec_from_spaces("BitFlip", spaces.Dict(parts), spaces.Discrete(bits))

    def start(self, key: Array) -> dict[str, Array]:
        bits, wrong = jax.random.bernoulli(key, shape=(2, self._bits))
        wrong = wrong.at[0].set(wrong[0] | ~wrong.any())
        return {ACHIEVED_GOAL: bits, DESIRED_GOAL: bits ^ wrong}

    def observe(self, state: dict[str, Array]) -> dict[str, Array]:
        return state

    def advance(self, state: dict[str, Array], action: Array, key: Array) -> tuple[Any, ...]:
        goals = state[ACHIEVED_GOAL] ^ (jnp.arange(self._bits) == action), state[DESIRED_GOAL]
        done, reward = self.compute_terminated(*goals, {}), self.compute_reward(*goals, {})
        return state | {ACHIEVED_GOAL: goals[0]}, reward, done, {"is_success": done}

    def compute_reward(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Array:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: Array, desired_goal: Array, info: Any) -> Array:
        return jnp.all(achieved_goal == desired_goal)

    def render(self, state: dict[str, np.ndarray]) -> np.ndarray:
        """Draw the current bits above the goal's, in black and white."""
        rows = np.stack([state[ACHIEVED_GOAL], state[DESIRED_GOAL]]).astype(np.uint8)
        return np.kron(rows[..., None], np.full((16, 16, 3), 255, np.uint8))


Outcome = tuple[Array, Array, Array]


class Probe(Task):
    """The base of tiny tasks with known true values, each of which tests one part of an agent.

    The state is the observation, one number. There are two actions, or with `continuous` one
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
    """A one-step probe with reward 1, so the true value is 1."""

    def advance(self, state: Array, action: Array, key: Array) -> Outcome:
        return state, jnp.float32(1), jnp.bool(True)


class ProbeObservation(Probe):
    """A one-step probe whose reward, and so its true value, is the observation: −1 or 1."""

    def start(self, key: Array) -> Array:
        return jax.random.rademacher(key, (), jnp.float32)

    def advance(self, state: Array, action: Array, key: Array) -> Outcome:
        return state, state, jnp.bool(True)


class ProbeDiscount(Probe):
    """A two-step probe with observations −1 and 1 and a final reward of 1. The values are γ, 1."""

    def start(self, key: Array) -> Array:
        return jnp.float32(-1)

    def advance(self, state: Array, action: Array, key: Array) -> Outcome:
        return jnp.float32(1), (state > 0).astype(jnp.float32), state > 0


class ProbeAction(ProbeObservation):
    """A one-step probe: action 0 earns 1 at observation −1, action 1 at 1, and the other −1."""

    def advance(self, state: Array, action: Array, key: Array) -> Outcome:
        return state, jnp.where(action.reshape(()) > 0, state, -state), jnp.bool(True)


class ProbeTimeLimit(Probe):
    """A probe with reward 1 at every step, truncated after three. The true value is 1 / (1 − γ)."""

    def advance(self, state: Array, action: Array, key: Array) -> Outcome:
        return state, jnp.float32(1), jnp.bool(False)


_WIDTH, _HEIGHT, _SMOOTHING = 480, 320, 2


def cart_and_pole(x: float, angle: float, rail: float, length: float) -> np.ndarray:
    """Draw `[H, W, 3]` a cart at `x` on a rail to ±`rail`, its pole `angle` radians off upright."""
    image = Image.new("RGB", (_WIDTH * _SMOOTHING, _HEIGHT * _SMOOTHING), "white")
    scale = image.width / (2 * (rail + length))

    def point(across: float, up: float) -> tuple[float, float]:
        return image.width / 2 + scale * across, image.height / 2 - scale * up

    draw, size = ImageDraw.Draw(image), length / 4
    draw.line([point(-rail, 0), point(rail, 0)], "#999999", 2 * _SMOOTHING)
    draw.rectangle([point(x - size, size / 2), point(x + size, -size / 2)], "#1f3b57")
    tip = point(x + length * math.sin(angle), length * math.cos(angle))
    draw.line([point(x, 0), tip], "#d9822b", round(scale * size / 3))
    return np.asarray(image.reduce(_SMOOTHING))


TASKS: dict[str, Callable[..., Task]] = {
    "purerl/CartPole-v1": CartPole,
    "purerl/Swingup-v0": Swingup,
    "purerl/Catch-v0": Catch,
    "purerl/Recall-v0": Recall,
    "purerl/BitFlip-v0": BitFlip,
    "purerl/ProbeValue-v0": ProbeValue,
    "purerl/ProbeObservation-v0": ProbeObservation,
    "purerl/ProbeDiscount-v0": ProbeDiscount,
    "purerl/ProbeAction-v0": ProbeAction,
    "purerl/ProbeTimeLimit-v0": ProbeTimeLimit,
}
