"""Any Gymnasium environment, stepped in this process or in subprocesses."""

import contextlib
import copy
import dataclasses
import functools
import pickle
import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium

from purerl import masks
from purerl.envs import codes, goals, scoring, survey
from purerl.envs.base import Env
from purerl.envs.copies import layers
from purerl.envs.groups import Factory, Groups, chatty
from purerl.envs.host import HostEnv, HostState
from purerl.envs.info import NOTHING, SUCCESS, Wanted
from purerl.envs.spaces import spec_from_spaces
from purerl.envs.waiting import Call
from purerl.envs.worker import Generators, silenced
from purerl.errors import InputError
from purerl.hardware import free_memory
from purerl.types import TimeStep

_LIMIT = "_max_episode_steps"
_FREE_OF_JAX = (
    *(f"gymnasium.envs.{name}." for name in ("box2d", "classic_control", "mujoco", "toy_text")),
    *("gymnasium.wrappers.common", "pybullet_envs_gymnasium."),
)
_PROCESS_BYTES = 25e6  # Python with NumPy and Gymnasium, at the least


def drawing(factory: Callable[..., gymnasium.Env]) -> gymnasium.Env:
    """`factory()` in the mode `rgb_array`, whether or not the factory takes a `render_mode`."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not in the possible render_modes")
            env = factory(render_mode="rgb_array")
    except TypeError:
        env = factory()
        env.unwrapped.render_mode = "rgb_array"
    except (AssertionError, ValueError, NotImplementedError) as error:
        factory().close()  # which raises if the mode was not the cause
        raise InputError(
            "It refuses render_mode='rgb_array', so it cannot be drawn. Add that to its "
            "render_modes, and return a picture from render."
        ) from error
    if "rgb_array" not in env.metadata.get("render_modes", ()):
        env.close()
        raise InputError("'rgb_array' is not among its render_modes, so it cannot be drawn.")
    return env


class Gymnasium(HostEnv):
    """`num_envs` results of `factory()`, shared among this process and `processes` others.

    Attributes:
        classes: Those of the wrappers and the environment, with their bases.
    """

    def __init__(
        self,
        factory: Factory,
        name: str,
        num_envs: int,
        processes: int,
        wanted: Wanted = NOTHING,
    ) -> None:
        factory = functools.partial(scoring.prepared, factory)
        self.name, self.num_envs = name, num_envs
        self._factory, self._processes = factory, min(processes, num_envs)
        helpers = "subprocesses" if self._processes > 1 else "subprocess"
        self.simulator = f"Gymnasium with {self._processes} {helpers}" if processes else "Gymnasium"
        self._groups: Groups | None = None
        if (needed := self._processes * _PROCESS_BYTES) > (free := free_memory()):
            raise InputError(
                f"processes: {self._processes:,} subprocesses need over {needed / 1e9:,.1f} GB, "
                f"but {free / 1e9:,.1f} GB is free."
            )
        if processes:
            try:
                cloudpickle.dumps(factory)
            except (TypeError, pickle.PicklingError) as error:
                raise InputError(f"{name} cannot be sent to a subprocess: {error}.") from error
        try:
            with Call(name, "its constructor"), Generators(0):
                sample = factory()
        except (Exception, SystemExit) as error:
            plain = isinstance(error, InputError | scoring.Unsupported)
            cause = error if plain else f"{type(error).__name__}: {error}"
            raise InputError(f"{name} could not be made: {cause}") from error
        if not isinstance(sample, gymnasium.Env):
            raise InputError(f"{name} should return a gymnasium.Env, not {type(sample).__name__}.")
        with contextlib.closing(sample):
            for space in ("observation_space", "action_space"):
                if not isinstance(getattr(sample, space, None), gymnasium.Space):
                    raise InputError(f"{name} needs one of gymnasium.spaces as its {space}.")
            spec = spec_from_spaces(name, sample.observation_space, sample.action_space)
            *outer, _ = inner = list(layers(sample))
            spec = dataclasses.replace(spec, standardized=any(map(scoring.normalizes, outer)))
            with Call(name, "a short play"), silenced(chatty()), Generators(0):
                declared = spec
                spec = codes.reading(spec, wanted.uint8, survey.observations(sample, spec))
            self._guessed = codes.guessed_images(declared, spec, wanted.uint8)
            self.spec = goals.attached(spec, goals.OnHost, functools.partial(_method, sample))
            if wanted.mask:
                masks.with_mask(spec)  # which refuses continuous actions
            with Call(name, "a short play"), silenced(chatty()), Generators(0):
                self.info, self._awaited = survey.survey(name, sample, spec, wanted)
            scored = isinstance(sample, scoring.Scored)
            self._reader = survey.reader(spec, self.info, wanted, self._awaited, scored)
            self._gave_success = SUCCESS in wanted.keys
            limited = any(_LIMIT in vars(wrapper) for wrapper in outer)
            self.time_limited = bool(limited or (sample.spec and sample.spec.max_episode_steps))
            self.classes = [kind for layer in inner for kind in type(layer).__mro__]
            self.free_of_jax = all(type(x).__module__.startswith(_FREE_OF_JAX) for x in inner)
            self.fps = sample.metadata.get("render_fps") or self.fps

    @property
    def gives_success(self) -> bool:
        return self._gave_success or bool(self._groups and self._groups.gives_success)

    @property
    def never_given(self) -> set[str]:
        return set(self._awaited) - (self._groups.given if self._groups else set())

    def spare(self) -> contextlib.AbstractContextManager[Env]:
        if not self.in_training:
            return contextlib.nullcontext(self)
        twin = copy.copy(self)
        twin._groups, twin.in_training = None, False
        return twin

    def draws_from_globals(self) -> bool:
        """Whether they have drawn from `np.random` or `random` since they were last seeded."""
        return bool(self._groups and self._groups.draws_from_globals())

    def reset_alike(self, seed: int) -> tuple[HostState, TimeStep]:
        """`reset`, with one seed for all of them."""
        return self._start([seed] * self.num_envs)

    def _start(self, seeds: list[int]) -> tuple[HostState, TimeStep]:
        if self._groups is None or self._groups.closed:
            self.close()
            sizes, modules = (len(seeds), self._processes), {k.__module__ for k in self.classes}
            self._groups = Groups(
                self.name, self.spec, self._factory, *sizes, modules, self._reader, seeds[0]
            )
            self._groups.guessed = self._guessed
        return HostState(self._groups), self._groups.reset(seeds)

    def close(self) -> None:
        self._gave_success, self._awaited = self.gives_success, sorted(self.never_given)
        if self._groups is not None:
            self._groups.close()


def _method(env: gymnasium.Env, name: str) -> Any:
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
