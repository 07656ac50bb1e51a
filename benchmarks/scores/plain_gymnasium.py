"""Atari games on Gymnasium and its own wrappers, in which purerl's environments have no part."""

from collections.abc import Callable

import ale_py
import gymnasium
import numpy as np
from gymnasium import wrappers

gymnasium.register_envs(ale_py)


def play(
    act: Callable[[np.ndarray], np.ndarray], game: str, games: int, steps: int = 4_500
) -> np.ndarray:
    """The scores `[games]` under Nature's protocol. `act` takes frame stacks `[B, 4, 84, 84]`."""

    def make() -> gymnasium.Env:
        env = gymnasium.make(f"ALE/{game}-v5", frameskip=1, repeat_action_probability=0.0)
        return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env, noop_max=30), 4)

    envs, scores = {number: make() for number in range(games)}, np.zeros(games)
    obs = np.stack([env.reset(seed=number)[0] for number, env in envs.items()])
    for _ in range(steps):
        actions = act(obs)
        for number, env in list(envs.items()):
            obs[number], reward, terminated, truncated, _ = env.step(actions[number])
            scores[number] += float(reward)
            if terminated or truncated:
                envs.pop(number).close()
        if not envs:
            break
    return scores
