"""An environment as a user might write one: float64, far from 0, with actions not in [−1, 1]."""

import gymnasium
import numpy as np


class Thermostat(gymnasium.Env):
    """Hold a room at 21 degrees. Half power throughout scores about −130."""

    observation_space = gymnasium.spaces.Box(-50, 100, (2,), np.float64)
    action_space = gymnasium.spaces.Box(0, 10, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inside, self.outside = self.np_random.uniform([18, -5], [24, 15])
        return np.array([self.inside, self.outside]), {}

    def step(self, action):
        self.inside += 0.1 * (self.outside - self.inside) + 0.4 * float(action[0])
        return np.array([self.inside, self.outside]), -abs(self.inside - 21), False, False, {}


gymnasium.register("Thermostat-v0", Thermostat, max_episode_steps=30)
