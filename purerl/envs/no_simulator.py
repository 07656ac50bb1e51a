"""The stand-in for an environment in a run that has only data."""

import numpy as np

from purerl.envs.base import Env
from purerl.errors import InputError
from purerl.types import Array, PyTree, Spec, TimeStep


class NoSimulator(Env):
    """An environment that has spaces, and cannot be stepped. Its one observation is all zeros."""

    simulator, pure, num_envs = "no simulator", True, 1

    def __init__(self, spec: Spec, name: str) -> None:
        self.spec, self.name = spec, name

    def reset(self, key: Array) -> tuple[PyTree, TimeStep]:
        """Return no state, and a blank time step."""
        zero = np.zeros(1, np.float32)
        return None, TimeStep(self.spec.blank_obs(), zero, zero + 1, zero > 0, {})  # type: ignore[arg-type]

    def step(self, state: PyTree, action: Array) -> tuple[PyTree, TimeStep]:
        """Raise an `InputError`."""
        raise InputError(f"{self.name} is data, with no simulator to step. Give an env.")

    send = step  # type: ignore[assignment]
