"""A wrapper that tells the agent how much of the episode is left (Pardo et al., 2018)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

_KEY = "observation"  # of a goal-conditioned task


class TimeFeature(gymnasium.Wrapper):
    """Appends the share of the time limit that is left, from 1 to 0, to a flat `Box` observation.

    In a `Dict`, it extends the part `"observation"`. So it gives what the `TimeFeatureWrapper` of
    SB3-Contrib does, with which many of RL Zoo's agents were trained.

    Args:
        max_steps: The time limit, for an environment whose `spec` has none.

    Examples:
        >>> env = purerl.envs.make("Pendulum-v1", wrappers=["purerl.envs:TimeFeature"])
        >>> env.spec.obs_shape
        (4,)
    """

    def __init__(self, env: gymnasium.Env, max_steps: int = 1_000) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        self._nested = isinstance(space, spaces.Dict)
        box = space.spaces.get(_KEY) if self._nested else space
        if not (isinstance(box, spaces.Box) and len(box.shape) == 1):
            raise ValueError(f"It needs a flat Box, alone or as obs['{_KEY}'], not {space}.")
        low, high = np.append(box.low, 0), np.append(box.high, 1)
        box = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        parts = [(k, box if k == _KEY else x) for k, x in space.items()] if self._nested else []
        self.observation_space = spaces.Dict(parts) if parts else box
        self._limit = getattr(env.spec, "max_episode_steps", None) or max_steps
        self._steps = 0

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        """Start an episode, with all of its time left."""
        obs, info = self.env.reset(**arguments)
        self._steps = 0
        return self._extended(obs), info

    def step(self, action: Any) -> Any:
        """Take a step, and count it."""
        obs, *rest = self.env.step(action)
        self._steps += 1
        return self._extended(obs), *rest

    def _extended(self, obs: Any) -> Any:
        values = np.append(obs[_KEY] if self._nested else obs, 1 - self._steps / self._limit)
        values = values.astype(np.float32)
        return {**obs, _KEY: values} if self._nested else values
