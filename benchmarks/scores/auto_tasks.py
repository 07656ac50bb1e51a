"""Registers RL Zoo's CartPole without velocities, whose two velocities are always 0."""

import gymnasium
import numpy as np


def without_velocities() -> gymnasium.Env:
    env, kept = gymnasium.make("CartPole-v1"), np.float32([1, 0, 1, 0])
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs * kept, None)


gymnasium.register("CartPoleNoVel-v1", without_velocities)
