"""purerl's environments and probe tasks behind Gymnasium's interface, for other libraries."""

import functools
import itertools
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces

from purerl.envs.base import Env
from purerl.envs.jax.tasks import TASKS
from purerl.envs.spaces import action_space
from purerl.types import Array


class AsGymnasium(gymnasium.Env):
    """Presents an `Env` with `num_envs=1` as a `gymnasium.Env`."""

    def __init__(self, env: Env) -> None:
        self._env, self._ended, spec = env, False, env.spec
        low, high = (0, 255) if spec.obs_dtype == "uint8" else (-np.inf, np.inf)
        dtype: Any = np.dtype(spec.obs_dtype).type
        self.observation_space = spaces.Box(low, high, spec.obs_shape, dtype)
        self.action_space = action_space(spec)
        self.stack_size = spec.frames
        self._cpu = jax.devices("cpu")[0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if self._ended and seed is None:
            return self.step(self._env.spec.action_bounds[0])[0], {}
        with jax.default_device(self._cpu):
            self._state, timestep = self._env.reset(jax.random.key(self.np_random.integers(2**31)))
        self._ended = False
        return np.array(timestep.obs)[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        spec = self._env.spec
        action = np.asarray(action, spec.action_dtype).reshape(1, *spec.action_shape)
        with jax.default_device(self._cpu):
            self._state, timestep = self._env.step(self._state, action)
        obs, reward, discount, last = (np.array(array)[0] for array in timestep[:4])
        self._ended = bool(last)
        return obs, float(reward), bool(last and not discount), bool(last and discount), {}

    def close(self) -> None:
        self._env.close()


class ProbeEnv(gymnasium.Env):
    """A probe task as a `gymnasium.Env`. It uses a table, since calling JAX is far slower."""

    def __init__(self, name: str, continuous: bool = False) -> None:
        self.observation_space = spaces.Box(-1, 1, (1,), np.float32)
        self.action_space = action_space(TASKS[name](continuous).spec)
        self._starts, self._outcomes = _table(name)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        # Not `integers`: an action space with the same seed would draw the very same numbers.
        self._state = self._starts[int(self.np_random.random() * 1e9) % len(self._starts)]
        return np.array([self._state], np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        choice = int(np.asarray(action).item() > 0)
        self._state, reward, terminated = self._outcomes[self._state, choice]
        return np.array([self._state], np.float32), reward, terminated, False, {}


@functools.cache
def _table(name: str) -> tuple[list[float], dict[tuple[float, int], Any]]:
    """Return a probe's start states, and the outcome of each (state, action) pair."""
    task, pairs = TASKS[name](), list(itertools.product((-1.0, 1.0), (0, 1)))

    @jax.jit
    def tabulate(states: Array, actions: Array) -> Any:
        keys = jax.random.split(jax.random.key(0), 32)
        return jax.vmap(task.start)(keys), jax.vmap(task.advance)(states, actions, keys[:4])

    with jax.default_device(jax.devices("cpu")[0]):
        starts, outcomes = jax.device_get(tabulate(*np.array(pairs, np.float32).T))
    rows = zip(*(column.tolist() for column in outcomes), strict=True)
    return np.unique(starts).tolist(), dict(zip(pairs, rows, strict=True))


def register_probes() -> None:
    for name, task in TASKS.items():
        if name.startswith("purerl/Probe") and name not in gymnasium.registry:
            for env_id in (name, name.replace("-v0", "Continuous-v0")):
                gymnasium.register(
                    env_id,
                    f"{__name__}:ProbeEnv",
                    max_episode_steps=task().max_episode_steps,
                    kwargs={"name": name, "continuous": env_id != name},
                )
