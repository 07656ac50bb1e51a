"""Breakout and CartPole with hand-written preprocessing, into which a fault can be injected."""

import collections
from typing import Any

import ale_py
import gymnasium
import numpy as np
from PIL import Image

gymnasium.register_envs(ale_py)


class Breakout(gymnasium.Wrapper):
    def __init__(self, fault: str = "") -> None:
        options = {"obs_type": "grayscale", "repeat_action_probability": 0, "frameskip": 1}
        super().__init__(gymnasium.make("ALE/Breakout-v5", **options))
        self.observation_space = gymnasium.spaces.Box(0, 255, (84, 84, 4), np.uint8)
        self.fault, self.frames = fault, collections.deque[np.ndarray](maxlen=4)

    def reset(self, **arguments: Any) -> tuple[np.ndarray, dict]:
        frame, info = self.env.reset(**arguments)
        for _ in range(7 if self.fault == "fixed no-ops" else self.np_random.integers(1, 31)):
            frame = self.env.step(0)[0]
        self.frames.extend([frame] * 4)
        return self.stack(), info

    def step(self, action: int) -> tuple[Any, ...]:
        frames, rewards, terminated, truncated, infos = zip(
            *map(self.env.step, [action] * 4), strict=True
        )
        self.frames.append(np.maximum(*frames[-2:]))
        if self.fault == "skipped frames' rewards lost":
            rewards = rewards[-1:]
        return self.stack(), sum(rewards), terminated[-1], truncated[-1], infos[-1]

    def stack(self) -> np.ndarray:
        if self.fault == "stack resized as RGBA":
            return shrink(np.stack(self.frames, axis=-1))
        return np.stack([shrink(frame) for frame in self.frames], axis=-1)


def shrink(picture: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(picture).resize((84, 84), Image.Resampling.BILINEAR))


class CartPole(gymnasium.ObservationWrapper):
    def __init__(self, fault: str = "") -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.fault = fault

    def observation(self, observation: np.ndarray) -> np.ndarray:
        if self.fault == "observations cast to integers":
            observation = observation.astype(np.int32)
        return observation.astype(np.float32)
