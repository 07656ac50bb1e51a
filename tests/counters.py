"""Gymnasium environments in a module without JAX, so that a subprocess imports them quickly."""

import os

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle


class Counter(gymnasium.Env):
    """Counts to `length`, with reward 1 a step. It can be told to go wrong after `at` steps."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, length=5, fault=None, at=0, actions=None):
        self.action_space = actions or gymnasium.spaces.Discrete(2)
        self.length, self.fault, self.at, self.calls = length, fault, at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.array([0, self.np_random.random()]), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.count, self.calls = self.count + 1, self.calls + 1
        fault = self.fault if self.calls >= self.at else None
        if fault == "raise":
            raise KeyError("the sensor fell off")
        if fault == "die":
            os._exit(7)
        if fault == "print":
            print("chatter")
        obs = np.array([np.nan if fault == "observation" else self.count, np.sum(action)])
        return obs, np.nan if fault == "reward" else 1.0, self.count == self.length, False, {}


class Paying(Counter):
    """Each step pays what `pay` gives."""

    wage = 1.0

    def pay(self):
        return self.wage

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.pay(), *rest


def paying(function):
    return type("Mine", (Paying,), {"pay": function, "__module__": function.__module__})


class Rebuilt(Paying, EzPickle):
    def __init__(self):
        Paying.__init__(self)
        EzPickle.__init__(self)
