"""Batches of environments within an action mask, or within wrappers that are pure functions."""

import contextlib
import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from purerl import masks
from purerl.envs.base import Env, Wait
from purerl.envs.info import LEGAL, MASK, mask_in_obs, no_mask
from purerl.envs.spaces import unpack_part
from purerl.envs.transforms import OnRewards, Transform
from purerl.errors import RunError
from purerl.parts import columns
from purerl.programs import staged
from purerl.types import Array, PyTree, Spec, TimeStep


class Around(Env):
    """What is not a subclass's own business is the `inner` batch's."""

    def __init__(self, inner: Env) -> None:
        self.inner = inner
        for name in ("name", "num_envs", "simulator", "pure", "cheap", "time_limited", "groups"):
            setattr(self, name, getattr(inner, name))
        self.fps, self.info = inner.fps, inner.info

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
    def spare(self) -> Iterator[Env]:
        twin = copy.copy(self)
        with self.inner.spare() as twin.inner:
            yield twin

    def action_names(self) -> tuple[str, ...]:
        return self.inner.action_names()

    def close(self) -> None:
        self.inner.close()


class Masked(Around):
    """Joins the legal actions to each observation, as `purerl.masks` describes."""

    def __init__(self, inner: Env, from_info: bool) -> None:
        super().__init__(inner)
        self.spec, self._from_info = masks.with_mask(inner.spec), from_info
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

    def read_as(self, trained_on: Spec) -> None:
        if trained_on.unmasked:
            self.inner.read_as(trained_on.unmasked)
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
        # Within a program nothing can be raised, so the loop notes it as a fault.
        if not isinstance(stuck, jax.core.Tracer) and (stuck & ~timestep.last).any():
            raise RunError(masks.no_legal_action(self.name))
        # A final observation often allows nothing. It has no future, but needs a finite maximum.
        over = stuck & timestep.last
        obs = masks.join(self.spec, timestep.obs, legal | over[:, None])
        return state, timestep._replace(obs=obs, discount=timestep.discount * ~over, info=info)


def mask_from_obs(spec: Spec, obs: Any) -> Any:
    """The legal actions `[B, A]` in packed observations. Of a stack of masks, the newest."""
    (part,) = (part for part in spec.parts if part.path == (MASK,))
    mask = unpack_part(part, obs[:, columns(spec.parts, MASK)])
    if mask.ndim > 2 and math.prod(mask.shape[2:]) == sum(spec.choices):
        mask = mask[:, -1]
    return masks.flat(spec, mask, f"obs['{MASK}']")


class TransformedState(NamedTuple):
    """`last [B]` is of the newest time step, and `stacks` has what each transform remembers."""

    env: PyTree
    last: Array
    stacks: tuple[PyTree, ...]


class Transformed(Around):
    """Applies `transforms` to each time step: within the program, if the step is in one."""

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

    def read_as(self, trained_on: Spec) -> None:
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
