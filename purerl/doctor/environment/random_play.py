"""Make a Gymnasium environment from whatever names it, and play it at random."""

import collections
import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from purerl import envs
from purerl.doctor.arrays import leaves
from purerl.doctor.environment import observations
from purerl.envs.gymnasium.adapters import AsGymnasium
from purerl.envs.gymnasium.copies import Copies
from purerl.envs.gymnasium.worker import mask_of, silenced
from purerl.envs.ids import atari_game, best_on_envpool, gymnasium_spec
from purerl.envs.info import MASK
from purerl.envs.jax.tasks import TASKS
from purerl.envs.registry import in_jax
from purerl.errors import InputError

Factory = Callable[[], gymnasium.Env]

_STEPS = 4_000
_MOST_BYTES = 40e6
_SECONDS = 10


class Step(NamedTuple):
    """What a reset or a step gave. `elapsed` is 0 for a reset, and `inner` has the rewards that
    the environment within all wrappers gave meanwhile.
    """

    obs: Any
    reward: float
    terminated: bool
    truncated: bool
    elapsed: int
    inner: tuple[float, ...] = ()


class KeepsLegal(gymnasium.Wrapper):
    """Takes the next legal action in place of one that a mask rules out."""

    def reset(self, **arguments: Any) -> Any:
        self._latest: Any = self.env.reset(**arguments)
        return self._latest

    def step(self, action: Any) -> Any:
        obs, info, first = self._latest[0], self._latest[-1], getattr(self.action_space, "start", 0)
        in_obs = isinstance(obs, dict) and MASK in obs
        mask: Any = obs[MASK] if in_obs else mask_of(self.env, info)
        if isinstance(self.action_space, gymnasium.spaces.Discrete) and np.any(mask):
            legal = first + np.flatnonzero(mask)
            action = legal[np.searchsorted(legal, action) % len(legal)]
        self._latest = self.env.step(action)
        return self._latest


def factory_of(source: Any) -> tuple[str, Factory]:
    if isinstance(source, gymnasium.Env):
        source = Copies(source)
    if callable(source):
        name = getattr(source, "__name__", "<lambda>")
        return "the environment" if name == "<lambda>" else name, source
    if isinstance(source, str) and not (in_jax(source) or atari_game(source)):
        # What only envpool has, or Gymnasium lacks a package for, is played on envpool.
        with contextlib.suppress(*[InputError] * best_on_envpool(source)):
            make = functools.partial(
                gymnasium.make, gymnasium_spec(source, TASKS), disable_env_checker=True
            )
            with made(make, source):
                return source, make
    with envs.make(source) as env:
        return env.name, lambda: AsGymnasium(envs.make(source))


@contextlib.contextmanager
def made(factory: Factory, name: str) -> Iterator[gymnasium.Env]:
    try:
        with silenced("Bullet" in name):
            env = factory()
    except Exception as error:
        raise InputError(f"{name} could not be made: {type(error).__name__}: {error}") from error
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{name} should return a gymnasium.Env, not {type(env).__name__}.")
    with silenced("Bullet" in name), contextlib.closing(env):
        yield env


def play(env: gymnasium.Env, seed: int, action_seed: int) -> Iterator[Step]:
    """Observations are as the environment gave them, not copies."""
    env.action_space.seed(action_seed)
    for episode in itertools.count():
        yield (step := Step(env.reset(seed=None if episode else seed)[0], 0.0, False, False, 0))
        while not (step.terminated or step.truncated):
            obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            reward = float(np.asarray(reward).item())
            yield (step := Step(obs, reward, bool(terminated), bool(truncated), step.elapsed + 1))


def spy_on_rewards(env: gymnasium.Env) -> list[float]:
    rewards: list[float] = []
    core: Any = env.unwrapped
    step = core.step

    def spy(action: Any) -> Any:
        result = step(action)
        rewards.append(float(np.sum(result[1])))
        return result

    core.step = spy
    return rewards


def long_play(env: gymnasium.Env, inner: list[float]) -> tuple[list[Step], bool]:
    """Its steps, and whether an observation changed after it was returned."""
    steps: list[Step] = []
    deadline, size, reused = time.monotonic() + _SECONDS, 0, False
    given: collections.deque[Any] = collections.deque(maxlen=1)
    for step in itertools.islice(play(env, 0, 0), _STEPS):
        reused |= bool(given) and observations.differ(given[0], steps[-1].obs)
        given.append(step.obs)
        steps.append(step._replace(obs=observations.copied(step.obs), inner=tuple(inner)))
        inner.clear()
        size += sum(np.asarray(leaf).nbytes for leaf in leaves(step.obs))
        if size > _MOST_BYTES or time.monotonic() > deadline:
            break
    return steps, reused
