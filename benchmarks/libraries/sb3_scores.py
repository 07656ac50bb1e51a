"""What Stable-Baselines3 scores on envpool's simulators: the final policy, acting greedily."""

import importlib
import types
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import evaluation, vec_env

from sides.baselines import Pool

EPISODES, EVALUATION_SEED = 100, 10_000


class _Positions(vec_env.VecEnvWrapper):
    """CartPole with zeros for its velocities."""

    _KEPT = np.float32([1, 0, 1, 0])

    def reset(self) -> np.ndarray:
        return self.venv.reset() * self._KEPT

    def step_wait(self) -> tuple[Any, ...]:
        obs, reward, done, infos = self.venv.step_wait()
        for info in (info for info in infos if "terminal_observation" in info):
            info["terminal_observation"] = info["terminal_observation"] * self._KEPT
        return obs * self._KEPT, reward, done, infos


def score(
    algorithm: str,
    env: str,
    steps: int,
    seed: int,
    num_envs: int = 1,
    normalize: bool = False,
    positions: bool = False,
    policy: str = "MlpPolicy",
    **settings: Any,
) -> float:
    """The mean return of `EPISODES`. `algorithm` is a class's name there, or in sb3-contrib."""

    def make(count: int, seed: int) -> Any:
        work: Any = types.SimpleNamespace(env=env, num_envs=count, atari=False)
        pool = vec_env.VecMonitor(Pool(work, seed))
        return _Positions(pool) if positions else pool

    torch.set_num_threads(1)
    train, test = make(num_envs, 100 * seed), make(20, EVALUATION_SEED)
    if normalize:
        train = vec_env.VecNormalize(train, gamma=settings["gamma"])
        test = vec_env.VecNormalize(test, training=False)
        test.obs_rms = train.obs_rms
    library = importlib.import_module("stable_baselines3")
    kind = getattr(library, algorithm, None) or getattr(
        importlib.import_module("sb3_contrib"), algorithm
    )
    model = kind(policy, train, seed=seed, **settings).learn(steps)
    return float(evaluation.evaluate_policy(model, test, EPISODES)[0])
