"""Wrappers around a whole batch: pure functions of its time steps, and the action mask."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purerl import masks
from purerl.envs import spaces
from purerl.envs.base import Env, Wait
from purerl.envs.gymnasium import wrapping
from purerl.envs.info import LEGAL, MASK, mask_in_obs, no_mask
from purerl.envs.spaces import unpack_part
from purerl.errors import InputError, RunError
from purerl.jax_utils import staged
from purerl.types import Array, PyTree, Spec, TimeStep, columns, push_frames


class NotPure(InputError):
    """Raised when a wrapper cannot run as a pure JAX function, and so needs Gymnasium."""


class Transform:
    """The base of pure functions on batched time steps. `spec` describes the output.

    A subclass is constructed from the input's spec and the Gymnasium wrapper's arguments.
    """

    spec: Spec

    def blank(self, count: int) -> PyTree:
        """Return the transform's initial state for `count` environments; by default None."""
        return None

    def __call__(self, stack: PyTree, timestep: TimeStep, restart: Array) -> tuple[Any, TimeStep]:
        """Return the new state and time step. `restart [B]` marks an episode's first step."""
        raise NotImplementedError


class FrameStack(Transform):
    """Stacks recent observations. A replay buffer stores a plain `Box`'s frames only once."""

    def __init__(self, spec: Spec, stack_size: int, padding_type: Any = "reset") -> None:
        if not isinstance(padding_type, str) or padding_type != "reset":
            raise NotPure("its padding_type is not 'reset'")
        if spec.has_sets:
            raise InputError("A set cannot be stacked. Give the agent a memory, with agent.cell.")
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
        obs = stack = push_frames(stack, timestep.obs, restart)
        if self._given.parts:
            each = spaces.part_columns(self._given, stack)
            obs = jnp.concatenate([x.reshape(len(x), -1) for x in each], axis=-1)
        return stack, timestep._replace(obs=obs)


class OnObservations(Transform):
    """Applies `func` to each observation. Without `observation_space`, the new one is inferred."""

    def __init__(
        self, spec: Spec, func: Callable[[Any], Any], observation_space: Any = None
    ) -> None:
        self._given, self._func = spec, func
        before = jax.tree.map(lambda x: x[0], spaces.unpack(spec, spec.blank_obs() + 1))
        after = _trace_twice(func, before)
        if observation_space is None and spaces.alike(before, after):
            self.spec = dataclasses.replace(spec, frames=1)
        else:
            space = spaces.space_of(after) if observation_space is None else observation_space
            self.spec = spaces.spec_from_spaces("The wrapper", space, spaces.action_space(spec))
            self.spec = dataclasses.replace(self.spec, action_parts=spec.action_parts)
        shape = spaces.pack(self.spec, jax.tree.map(lambda x: x[None], after)).shape[1:]
        if shape != self.spec.obs_shape:
            raise InputError(f"func gives shape {shape}, but its space says {self.spec.obs_shape}.")

    def __call__(self, stack: None, timestep: TimeStep, restart: Array) -> tuple[Any, TimeStep]:
        obs = jax.vmap(self._func)(spaces.unpack(self._given, timestep.obs))
        return stack, timestep._replace(obs=spaces.pack(self.spec, obs))


class OnRewards(Transform):
    """Applies `func` to each reward. If it only clips, scores still use the original rewards."""

    def __init__(self, spec: Spec, func: Callable[[Any], Any], for_learning: bool = False) -> None:
        self.spec, self._func = spec, func
        self.for_learning = for_learning or wrapping.clips(func)
        if shape := jnp.shape(_trace_twice(func, jnp.float32(1))):
            raise InputError(f"func should give a single number, not shape {shape}.")

    def __call__(self, stack: None, timestep: TimeStep, restart: Array) -> tuple[Any, TimeStep]:
        def new(reward: Array) -> Array:
            return jnp.where(restart, 0, self.applied(reward)).astype(jnp.float32)

        raw = {"raw_reward": timestep.raw_reward} if self.for_learning else {}
        if not self.for_learning and "raw_reward" in timestep.info:
            raw = {"raw_reward": new(timestep.raw_reward)}
        return stack, timestep._replace(reward=new(timestep.reward), info=timestep.info | raw)

    def applied(self, reward: Any) -> Array:
        return jax.vmap(self._func)(reward)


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


def _trace_twice(func: Callable[[Any], Any], sample: Any) -> Any:
    """Return `func(sample)` under `jit`. Raise `NotPure` if tracing fails or two traces differ."""
    try:
        first, second = (jax.jit(lambda x: func(x))(sample) for _ in range(2))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise NotPure(f"JAX cannot trace its func ({cause})") from error
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    if not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs):
        raise NotPure("its func gives two results for one input")
    return first


class EnvWrapper(Env):
    """The base of wrappers around a batch, which delegates to the `inner` batch by default."""

    def __init__(self, inner: Env) -> None:
        self.inner = inner
        for name in ("name", "num_envs", "simulator", "pure", "cheap", "time_limited", "groups"):
            setattr(self, name, getattr(inner, name))
        self.fps, self.info, self.time_limit = inner.fps, inner.info, inner.time_limit

    @property
    def core(self) -> Env:
        return self.inner.core

    @property
    def gives_success(self) -> bool:
        return self.inner.gives_success

    @property
    def never_given(self) -> set[str]:
        return self.inner.never_given

    @contextlib.contextmanager
    def for_evaluation(self) -> Iterator[Env]:
        other = copy.copy(self)
        with self.inner.for_evaluation() as other.inner:
            other.pure = other.inner.pure
            yield other

    def set_parameters(self, state: PyTree, values: Mapping[str, Any]) -> PyTree:
        return self.inner.set_parameters(state, values)

    def rewards_to_learn(self, raw: np.ndarray) -> np.ndarray:
        return self.inner.rewards_to_learn(raw)

    def action_names(self) -> tuple[str, ...]:
        return self.inner.action_names()

    def close(self) -> None:
        self.inner.close()


class Masked(EnvWrapper):
    """Appends the mask of legal actions to each observation, as `purerl.masks` describes."""

    def __init__(self, inner: Env, from_info: bool) -> None:
        super().__init__(inner)
        self.spec, self._from_info = masks.with_mask(inner.spec), from_info
        if inner is inner.core:
            self.vet = functools.partial(self.with_mask, None)
        if not from_info:
            if not mask_in_obs(inner.spec):
                raise no_mask(f"After its wrappers, {self.name}", f"info['{MASK}']")
            mask_from_obs(inner.spec, np.zeros((1, *inner.spec.obs_shape), np.float32))

    def reset(self, key: Array) -> tuple[PyTree, TimeStep]:
        return self.with_mask(*self.inner.reset(key))

    def step(self, state: PyTree, action: Array) -> tuple[PyTree, TimeStep]:
        return self.with_mask(*self.inner.step(state, action))

    def send(self, state: PyTree, action: Array) -> Wait:
        wait = self.inner.send(state, action)
        return lambda: self.with_mask(*wait())

    def send_group(self, state: PyTree, group: int, action: Array) -> Wait:
        wait = self.inner.send_group(state, group, action)
        return lambda: self.with_mask(*wait())

    def render(self, state: PyTree) -> np.ndarray:
        return self.inner.render(state)

    def adopt_spec(self, trained_on: Spec) -> None:
        if trained_on.unmasked:
            self.inner.adopt_spec(trained_on.unmasked)
            self.spec = masks.with_mask(self.inner.spec)
        self.check_spec(trained_on)

    def with_mask(self, state: PyTree, timestep: TimeStep) -> tuple[PyTree, TimeStep]:
        info = dict(timestep.info)
        legal = info.pop(LEGAL) if self._from_info else mask_from_obs(self.inner.spec, timestep.obs)
        stuck = masks.stuck(self.spec, legal)
        if isinstance(stuck, np.ndarray) and not stuck.any():  # the usual step on the host
            return state, timestep._replace(
                obs=masks.join(self.spec, timestep.obs, legal), info=info
            )
        # Traced code cannot raise, so there the loop records a fault instead.
        if not isinstance(stuck, jax.core.Tracer) and (stuck & ~timestep.last).any():
            raise RunError(masks.no_legal_action(self.name))
        # A final observation often has no legal action. Its discount is 0, but a maximum over its
        # actions has to be finite.
        over = stuck & timestep.last
        obs = masks.join(self.spec, timestep.obs, legal | over[:, None])
        return state, timestep._replace(obs=obs, discount=timestep.discount * ~over, info=info)


def mask_from_obs(spec: Spec, obs: Any) -> Any:
    """Return the legal actions `[B, A]` from packed observations, using a stack's newest mask."""
    (part,) = (part for part in spec.parts if part.path == (MASK,))
    mask = unpack_part(part, obs[:, columns(spec.parts, MASK)])
    if mask.ndim > 2 and math.prod(mask.shape[2:]) == sum(spec.choices):
        mask = mask[:, -1]
    return masks.flat(spec, mask, f"obs['{MASK}']")


class TransformedState(NamedTuple):
    """The inner state, the newest time step's `last [B]`, and each transform's own state."""

    env: PyTree
    last: Array
    stacks: tuple[PyTree, ...]


class Transformed(EnvWrapper):
    """Applies `transforms` to each time step, inside the compiled program if the step is traced."""

    def __init__(self, inner: Env, transforms: Sequence[Transform]) -> None:
        super().__init__(inner)
        self._transforms = transforms
        on_rewards = [each for each in transforms if isinstance(each, OnRewards)]
        for inner_one, outer_one in itertools.pairwise(on_rewards):  # as around Gymnasium
            outer_one.for_learning |= inner_one.for_learning
        self.spec = dataclasses.replace(transforms[-1].spec, goals=None)
        self._apply = jax.jit(self._pure_apply)

    def reset(self, key: Array) -> tuple[TransformedState, TimeStep]:
        state, timestep = self.inner.reset(key)
        count = len(timestep.last)
        stacks = tuple(each.blank(count) for each in self._transforms)
        return self._after(TransformedState(state, np.ones(count, bool), stacks), state, timestep)  # type: ignore[arg-type]

    def step(self, state: TransformedState, action: Array) -> tuple[TransformedState, TimeStep]:
        return self._after(state, *self.inner.step(state.env, action))

    def send(self, state: TransformedState, action: Array) -> Wait:
        wait = self.inner.send(state.env, action)
        return lambda: self._after(state, *wait())

    def render(self, state: TransformedState) -> np.ndarray:
        return self.inner.render(state.env)

    def rewards_to_learn(self, raw: np.ndarray) -> np.ndarray:
        rewards: Any = self.inner.rewards_to_learn(raw)
        for each in (each for each in self._transforms if isinstance(each, OnRewards)):
            if each.for_learning:
                rewards = each.applied(rewards)
            elif rewards is not raw:  # it has changed the score too, beneath which a game clips
                raise wrapping.rewards_unknown("TransformReward")
        return np.asarray(rewards)

    def adopt_spec(self, trained_on: Spec) -> None:
        self.check_spec(trained_on)
        self._adopt(trained_on)

    def _after(
        self, state: TransformedState, env: PyTree, timestep: TimeStep
    ) -> tuple[TransformedState, TimeStep]:
        if self.pure or staged():
            stacks, timestep = self._apply(state.stacks, state.last, timestep)
        else:  # the host's time steps stay on the host
            with jax.default_device(jax.local_devices(backend="cpu")[0]):
                stacks, timestep = self._apply(state.stacks, state.last, timestep)
            timestep = jax.tree.map(np.asarray, timestep)
        return TransformedState(env, timestep.last, stacks), timestep

    def _pure_apply(self, stacks: PyTree, restart: Array, timestep: TimeStep) -> Any:
        new = []
        for transform, stack in zip(self._transforms, stacks, strict=True):
            stack, timestep = transform(stack, timestep, restart)
            new.append(stack)
        return tuple(new), timestep
