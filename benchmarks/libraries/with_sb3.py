"""Train with Stable-Baselines3, or with SBX, which has the same interface on JAX."""

import dataclasses
import importlib
import itertools
import os
import time
from types import ModuleType, SimpleNamespace
from typing import Any

import envpool
import gymnasium
import numpy as np
import pybullet_envs_gymnasium  # noqa: F401
import torch
from stable_baselines3.common import evaluation, vec_env
from stable_baselines3.common.noise import NormalActionNoise

from benchmarks.libraries.workloads import BULLET_SWINGUP, CONTINUOUS, Result, Workload

_TRIAL_SHARE, _TRIAL_TURNS = 100, 3
EPISODES, EVALUATION_SEED = 100, 10_000


class Pool(vec_env.DummyVecEnv):
    """An envpool `VecEnv` that resets as soon as an episode ends, as these libraries expect."""

    def __init__(self, work: Workload, seed: int) -> None:
        options: dict[str, Any] = {"reward_clip": True} if work.atari else {}
        if work.env.startswith(("CartPole", "Pendulum")):
            options["num_threads"] = 1  # the quickest, and what purerl uses
        self.pool = envpool.make_gymnasium(work.env, num_envs=work.num_envs, seed=seed, **options)
        spaces = self.pool.observation_space, self.pool.action_space
        vec_env.VecEnv.__init__(self, work.num_envs, *spaces)

    def get_attr(self, name: str, indices: Any = None) -> list[None]:
        return [None] * self.num_envs

    def reset(self) -> np.ndarray:
        return self.pool.reset()[0]

    def step_wait(self) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, _ = self.pool.step(self.actions)
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        if len(ended := np.flatnonzero(terminated | truncated).astype(np.int32)):
            for i in ended:
                infos[i]["terminal_observation"] = obs[i].copy()
                infos[i]["TimeLimit.truncated"] = truncated[i]
            first, info = self.pool.reset(ended)
            obs[info["env_id"]] = first
        return obs, reward, terminated | truncated, infos

    def close(self) -> None:
        pass


def _environments(work: Workload, simulator: str, seed: int) -> Any:
    if simulator == "envpool":
        env = Pool(work, seed)
    else:
        makers = [lambda: gymnasium.make(work.env)] * work.num_envs
        apart = simulator == "SubprocVecEnv"
        env = vec_env.SubprocVecEnv(makers, "fork") if apart else vec_env.DummyVecEnv(makers)
    return vec_env.VecNormalize(env, gamma=work.gamma) if work.normalize else env


def _model(library: ModuleType, work: Workload, env: Any, seed: int) -> Any:
    network: dict[str, Any] = {} if work.atari else {"net_arch": list(work.widths)}
    common = {
        "policy": "CnnPolicy" if work.atari else "MlpPolicy",
        "env": env,
        "seed": seed,
        "gamma": work.gamma,
        "learning_rate": work.learning_rate,
        "policy_kwargs": network,
    }
    replay: dict[str, Any] = {
        "buffer_size": work.capacity,
        "learning_starts": work.warmup,
        "batch_size": work.batch_size,
        "train_freq": work.length,
        "gradient_steps": work.updates,
    }
    if work.algorithm == "td3":  # which has no noise unless it is given some
        replay["action_noise"] = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    if work.algorithm in CONTINUOUS:
        return getattr(library, CONTINUOUS[work.algorithm])(**common, **replay)
    if work.algorithm == "dqn":
        if work.atari:
            network["optimizer_class"] = torch.optim.RMSprop
            network["optimizer_kwargs"] = {"alpha": 0.95, "eps": 0.01 / 32, "centered": True}
        return library.DQN(
            **common,
            **replay,
            target_update_interval=work.target_period,
            exploration_fraction=0.16,
            exploration_final_eps=0.04,
        )
    common |= {"n_steps": work.length, "gae_lambda": work.lam, "ent_coef": work.entropy_weight}
    if work.algorithm == "a2c":
        return library.A2C(**common)
    return library.PPO(**common, n_epochs=work.epochs, batch_size=work.batch_size)


def _train(library: ModuleType, work: Workload, seed: int, simulator: str, threads: int) -> Result:
    torch.set_num_threads(threads)
    start = time.perf_counter()
    env = _environments(work, simulator, seed)
    model = _model(library, work, env, seed)
    if work.atari:  # the layout in which PyTorch's convolutions are quickest on a CPU
        model.policy.to(memory_format=torch.channels_last)
    if work.warm_steps:
        model.learn(work.warm_steps)
        start = time.perf_counter()
    model.learn(work.steps, reset_num_timesteps=not work.warm_steps)
    seconds = time.perf_counter() - start
    env.close()

    def act(obs: np.ndarray) -> np.ndarray:
        obs = env.normalize_obs(obs) if work.normalize else obs
        return model.predict(obs, deterministic=True)[0]

    uses_torch = library.__name__ != "sbx"
    return Result(seconds, act, simulator + f", {threads} PyTorch threads" * uses_torch)


def run(library: ModuleType, work: Workload, seed: int, on_gymnasium: bool) -> Result:
    """Train the workload with the thread count and vector environment that short trials favour."""
    on_gymnasium |= work.env == BULLET_SWINGUP
    simulators = ["DummyVecEnv", "SubprocVecEnv"] if on_gymnasium else ["envpool"]
    cores = os.cpu_count() or 1
    # A trial would hide SBX's compilation, and convolutions want every core.
    threads = [cores] if library.__name__ == "sbx" or work.atari else sorted({1, cores})
    settings = list(itertools.product(simulators, threads))
    if len(settings) > 1:
        trial = dataclasses.replace(
            work, steps=work.steps // _TRIAL_SHARE, warm_steps=work.warmup + work.round
        )
        turns = settings * _TRIAL_TURNS  # one alone may meet a slow moment of the machine
        settings = sorted(turns, key=lambda each: _train(library, trial, seed, *each).seconds)
    return _train(library, work, seed, *settings[0])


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
    """Train with Stable-Baselines3 on envpool, and return the final greedy policy's mean return.

    `algorithm` is the name of a class in Stable-Baselines3 or sb3-contrib.
    """

    def make(count: int, seed: int) -> Any:
        work: Any = SimpleNamespace(env=env, num_envs=count, atari=False)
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
