"""Gymnasium's wrappers for frame stacks, observations and rewards, as pure functions of a batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purerl.envs import scoring, spaces
from purerl.errors import InputError
from purerl.types import Array, PyTree, Spec, TimeStep, pushed


class NotPure(InputError):
    """A wrapper can run only around a Gymnasium environment. The message says why."""


class Transform:
    """Made from the spec before it and its wrapper's arguments. `spec` is that of its result."""

    spec: Spec

    def blank(self, count: int) -> PyTree:
        """What it remembers of so many environments before their first step."""
        return None

    def __call__(self, stack: PyTree, timestep: TimeStep, restart: Array) -> tuple[Any, TimeStep]:
        """`restart [B]` marks the first time step of an episode."""
        raise NotImplementedError


class FrameStack(Transform):
    """A plain `Box` becomes a stack of `frames`, which a replay stores one by one."""

    def __init__(self, spec: Spec, stack_size: int, padding_type: Any = "reset") -> None:
        if not isinstance(padding_type, str) or padding_type != "reset":
            raise NotPure("its padding_type is not 'reset'")
        self._given, self._size = spec, count("stack_size", stack_size)
        parts = tuple(
            part._replace(
                shape=(stack_size, *part.shape),
                choices=part.choices * stack_size,
                first=part.first * stack_size,
            )
            for part in spec.parts
        )
        shape = (stack_size * spec.obs_shape[0],) if parts else (stack_size, *spec.obs_shape)
        frames = 1 if parts else stack_size
        self.spec = dataclasses.replace(
            spec, obs_shape=shape, parts=parts, frames=frames, height_axis=None
        )

    def blank(self, count: int) -> np.ndarray:
        return np.zeros((count, self._size, *self._given.obs_shape), self._given.obs_dtype)

    def __call__(self, stack: Array, timestep: TimeStep, restart: Array) -> tuple[Any, TimeStep]:
        obs = stack = pushed(stack, timestep.obs, restart)
        if self._given.parts:
            each = spaces.part_columns(self._given, stack)
            obs = jnp.concatenate([x.reshape(len(x), -1) for x in each], axis=-1)
        return stack, timestep._replace(obs=obs)


class OnObservations(Transform):
    """`func` takes one observation. Without a space, that of its results is worked out."""

    def __init__(
        self, spec: Spec, func: Callable[[Any], Any], observation_space: Any = None
    ) -> None:
        self._given, self._func = spec, func
        before = jax.tree.map(lambda x: x[0], spaces.unpack(spec, spec.blank_obs() + 1))
        after = _rehearsed(func, before)
        if observation_space is None and spaces.alike(before, after):
            self.spec = dataclasses.replace(spec, frames=1)
        else:
            space = spaces.space_of(after) if observation_space is None else observation_space
            self.spec = spaces.spec_from_spaces("The wrapper", space, spaces.action_space(spec))
        shape = spaces.pack(self.spec, jax.tree.map(lambda x: x[None], after)).shape[1:]
        if shape != self.spec.obs_shape:
            raise InputError(f"func gives shape {shape}, but its space says {self.spec.obs_shape}.")

    def __call__(self, stack: None, timestep: TimeStep, restart: Array) -> tuple[Any, TimeStep]:
        obs = jax.vmap(self._func)(spaces.unpack(self._given, timestep.obs))
        return stack, timestep._replace(obs=spaces.pack(self.spec, obs))


class OnRewards(Transform):
    """`func` takes one reward. If it only clips, the score stays that of the rewards beneath."""

    def __init__(self, spec: Spec, func: Callable[[Any], Any], for_learning: bool = False) -> None:
        self.spec, self._func = spec, func
        self.for_learning = for_learning or scoring.clips(func)
        if shape := jnp.shape(_rehearsed(func, jnp.float32(1))):
            raise InputError(f"func should give a single number, not shape {shape}.")

    def __call__(self, stack: None, timestep: TimeStep, restart: Array) -> tuple[Any, TimeStep]:
        def new(reward: Array) -> Array:
            return jnp.where(restart, 0, jax.vmap(self._func)(reward)).astype(jnp.float32)

        raw = {"raw_reward": timestep.raw_reward} if self.for_learning else {}
        if not self.for_learning and "raw_reward" in timestep.info:
            raw = {"raw_reward": new(timestep.raw_reward)}
        return stack, timestep._replace(reward=new(timestep.reward), info=timestep.info | raw)


def clip_rewards(spec: Spec, min_reward: Any = None, max_reward: Any = None) -> OnRewards:
    if min_reward is max_reward is None or (
        None not in (min_reward, max_reward) and min_reward > max_reward
    ):
        raise InputError("It needs a min_reward, a max_reward, or both in that order.")
    return OnRewards(spec, lambda reward: jnp.clip(reward, min_reward, max_reward), True)


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise InputError(f"{name} should be an integer of at least 1, not {value!r}.")
    return value


def _rehearsed(func: Callable[[Any], Any], sample: Any) -> Any:
    """`func(sample)`. Tracing would freeze NumPy's noise, so two traces have to agree."""
    try:
        first, second = (jax.jit(lambda x: func(x))(sample) for _ in range(2))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise NotPure(f"JAX cannot trace its func ({cause})") from error
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    if not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs):
        raise NotPure("its func gives two results for one input")
    return first
