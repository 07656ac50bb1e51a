"""A batch of Gymnasium environments as an `Env`, and the short play that finds their `info`."""

import contextlib
import copy
import dataclasses
import functools
import pickle
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import cloudpickle
import gymnasium
import numpy as np
import psutil

from purerl import masks
from purerl.envs import goals, spaces
from purerl.envs.base import Env
from purerl.envs.games.pettingzoo import LOST, Game
from purerl.envs.gymnasium import worker, wrapping
from purerl.envs.gymnasium.copies import layers
from purerl.envs.gymnasium.groups import Factory, WorkerPool, pybullet_loaded
from purerl.envs.gymnasium.hangs import Call
from purerl.envs.gymnasium.isolation import Surroundings
from purerl.envs.gymnasium.nested import PackedActions
from purerl.envs.gymnasium.worker import Generators, silenced
from purerl.envs.host import HostEnv, HostState
from purerl.envs.info import LEGAL, MASK, NOTHING, SUCCESS, Entry, InfoRequest, mask_in_obs, no_mask
from purerl.envs.spaces import random_actions, spec_from_spaces
from purerl.errors import InputError, suggest
from purerl.system.hardware import core_quota, free_memory, usable_cores
from purerl.types import ACHIEVED_GOAL, DESIRED_GOAL, Spec, TimeStep

_LIMIT = "_max_episode_steps"
_STOCK = (
    *(f"gymnasium.envs.{name}." for name in ("box2d", "classic_control", "mujoco", "toy_text")),
    *("gymnasium.wrappers.common", "pybullet_envs_gymnasium."),
)
_PROCESS_BYTES = 25e6  # Python with NumPy and Gymnasium, at the least
_LEAST_SHARE_SECONDS = 100e-6  # of simulation in each process and step, to pay for the pipes


class Gymnasium(HostEnv):
    """A batch of `num_envs` Gymnasium environments, run in this process and `processes` others.

    Attributes:
        classes: The classes of the wrappers and the environment, with their bases.
        stock: Whether all of those are Gymnasium's or PyBullet's own, and none is the user's.
    """

    in_python = True

    def __init__(
        self,
        factory: Factory,
        name: str,
        num_envs: int,
        processes: int | Literal["auto"],
        wanted: InfoRequest = NOTHING,
        max_set_size: int | None = None,
    ) -> None:
        factory = functools.partial(wrapping.prepared, factory, max_set_size)
        self.name, self.num_envs = name, num_envs
        self._factory = factory
        self._surroundings: Surroundings | None = None
        self._processes = 0 if processes == "auto" else min(processes, num_envs)
        self._groups: WorkerPool | None = None
        if (needed := self._processes * _PROCESS_BYTES) > (free := free_memory()):
            raise InputError(
                f"processes: {self._processes:,} subprocesses need over {needed / 1e9:,.1f} GB, "
                f"but {free / 1e9:,.1f} GB is free."
            )
        if self._processes:
            try:
                cloudpickle.dumps(factory)
            except (TypeError, pickle.PicklingError) as error:
                raise InputError(f"{name} cannot be sent to a subprocess: {error}.") from error
        try:
            with Call(name, "its constructor"), Generators(0):
                sample = factory()
        except (Exception, SystemExit) as error:
            plain = isinstance(error, InputError)
            cause = error if plain else f"{type(error).__name__}: {error}"
            raise InputError(f"{name} could not be made: {cause}") from error
        if not isinstance(sample, gymnasium.Env):
            raise InputError(f"{name} should return a gymnasium.Env, not {type(sample).__name__}.")
        with contextlib.closing(sample):
            for space in ("observation_space", "action_space"):
                if not isinstance(getattr(sample, space, None), gymnasium.Space):
                    raise InputError(f"{name} needs one of gymnasium.spaces as its {space}.")
            *outer, core = inner = list(layers(sample))
            actions = (sample.env if isinstance(sample, PackedActions) else sample).action_space
            spec = spec_from_spaces(name, sample.observation_space, actions)
            self.team = core.team if isinstance(core, Game) else None
            if self.team:  # its table has the masks, and its info says only who has won
                wanted = InfoRequest({LOST: "last"} if core.has_opponent else {})
            holders = [core.game.unwrapped] if self.team else inner
            self._attributes = {key for holder in holders for key in dir(holder)}
            spec = dataclasses.replace(spec, standardized=any(map(wrapping.normalizes, outer)))
            with Call(name, "a short play"), silenced(pybullet_loaded()), Generators(0):
                declared = spec
                spec = spaces.classify_uint8(spec, wanted.uint8, _random_observations(sample, spec))
            self._guessed = spaces.guessed_images(declared, spec, wanted.uint8)
            self.spec = goals.with_goals(spec, goals.HostGoals, functools.partial(_method, sample))
            if wanted.mask:
                masks.with_mask(spec)  # which refuses continuous actions
            with Call(name, "a short play"), silenced(pybullet_loaded()), Generators(0):
                self.info, self._awaited = find_info_entries(name, sample, spec, wanted)
            self._scored = any(isinstance(layer, wrapping.RawScore) for layer in outer)
            self._reader = _make_reader(spec, self.info, wanted, self._awaited, self._scored)
            self._gave_success = SUCCESS in wanted.keys
            limits = [vars(wrapper)[_LIMIT] for wrapper in outer if _LIMIT in vars(wrapper)]
            self.time_limit = min(limits, default=None)
            self.time_limited = bool(limits or (sample.spec and sample.spec.max_episode_steps))
            self.classes = [kind for layer in inner for kind in type(layer).__mro__]
            self.stock = all(type(x).__module__.startswith(_STOCK) for x in inner)
            self.fps = sample.metadata.get("render_fps") or self.fps
            if processes == "auto" and not self.team:  # timing it would take illegal actions
                self._use_spare_cores(sample, spec)
        count = self._processes
        helpers = f" with {count} {'subprocesses' if count > 1 else 'subprocess'}" if count else ""
        self.simulator = f"Gymnasium{helpers}"

    def _use_spare_cores(self, sample: gymnasium.Env, spec: Spec) -> None:
        """Choose the number of subprocesses, if the environment is self-contained and costly."""
        most = int(min(len(usable_cores()), core_quota(), self.num_envs))
        if most < 2 or sample.render_mode:
            return
        surroundings = Surroundings.of(self._factory, self.classes)
        if surroundings and surroundings.can_be_imported():
            with Call(self.name, "a short play"), silenced(pybullet_loaded()):
                seconds = _seconds_of_a_step(sample, spec)
            room = free_memory() // (2 * psutil.Process().memory_info().rss)
            shares = min(most, int(self.num_envs * seconds / _LEAST_SHARE_SECONDS))
            if (count := min(shares - 1, room)) > 0:
                self._processes, self._surroundings = count, surroundings

    @property
    def gives_success(self) -> bool:
        return self._gave_success or bool(self._groups and self._groups.gives_success)

    @property
    def never_given(self) -> set[str]:
        return set(self._awaited) - (self._groups.given if self._groups else set())

    def for_evaluation(self) -> contextlib.AbstractContextManager[Env]:
        if not self.in_training:
            return contextlib.nullcontext(self)
        other = copy.copy(self)
        other._groups, other.in_training = None, False
        return other

    def set_parameters(self, state: Any, values: Mapping[str, Any]) -> Any:
        for key in values.keys() - self._attributes:
            hint = suggest(key, (each for each in self._attributes if each[0] != "_"))
            raise InputError(f"env_parameters: {self.name} has no attribute '{key}'.{hint}")
        if self.spec.goals and not self.parameters:
            self.spec = dataclasses.replace(self.spec, goals=self._goals_with(values)[0])
        self.parameters = {**self.parameters, **values}
        if self._groups and not self._groups.closed:
            self._groups.plan(self.parameters)
        return state

    def rewards_to_learn(self, raw: np.ndarray) -> np.ndarray:
        if not self._scored:
            return raw
        with Generators(0), contextlib.closing(self._factory()) as sample:
            return sample.get_wrapper_attr("rewards_to_learn")(raw)

    def changes_goals(self, values: Mapping[str, Any]) -> bool:
        """Return whether `spec.goals`, which has the first parameters, is wrong for these."""
        first: Any = self.spec.goals
        return goals.differ(first, *self._goals_with({**self.parameters, **values}))

    def _goals_with(self, values: Mapping[str, Any]) -> tuple[Any, np.ndarray]:
        """Return the goal function under these parameters, and some goals `[N, G]` to try it on."""
        try:
            with (
                Call(self.name, "a short play"),
                silenced(pybullet_loaded()),
                Generators(0),
                contextlib.closing(self._factory()) as sample,
            ):
                for name, value in values.items():
                    sample.set_wrapper_attr(name, copy.deepcopy(value))
                space: Any = copy.deepcopy(sample.observation_space)
                space.seed(0)
                seen = [np.stack([space[DESIRED_GOAL].sample() for _ in range(32)])]
                for obs in _random_observations(sample, self.spec):
                    seen += obs[ACHIEVED_GOAL], obs[DESIRED_GOAL]
                sample.reset(seed=0)  # which may derive the reward's terms from the parameters
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"env_parameters: with {values}, {self.name} gave {cause}") from error
        method = functools.partial(_method, sample)
        function: Any = goals.with_goals(self.spec, goals.HostGoals, method).goals
        return function, np.vstack([spaces.pack_part(function.part, rows) for rows in seen])

    def draws_from_globals(self) -> bool:
        """Return whether an environment has used a global random generator since its seeding."""
        return bool(self._groups and self._groups.draws_from_globals())

    def reset_alike(self, seed: int) -> tuple[HostState, TimeStep]:
        """Reset every environment with the same seed, and return the state and first time step."""
        return self._start([seed] * self.num_envs)

    def _start(self, seeds: list[int]) -> tuple[HostState, TimeStep]:
        if self._groups is None or self._groups.closed:
            self.close()
            if self._surroundings and not self._surroundings.can_be_imported():  # edited since
                self._processes, self._surroundings = 0, None
            sizes, modules = (len(seeds), self._processes), {k.__module__ for k in self.classes}
            self._groups = self._groups or WorkerPool(self.name)  # a new one would recompile
            setup: Any = modules, self._reader, seeds[0], self._surroundings
            self._groups.open(self.spec, self._factory, *sizes, *setup)
            self._groups.guessed = self._guessed
            if self.parameters:
                self._groups.plan(dict(self.parameters))
        return HostState(self._groups), self._groups.reset(seeds)

    @contextlib.contextmanager
    def _stepping(
        self, simulator: Any, action: np.ndarray, into: TimeStep
    ) -> Iterator[Callable[[], None]]:
        with simulator.stepping(action, into) as step:
            yield step

    def close(self) -> None:
        self._gave_success, self._awaited = self.gives_success, sorted(self.never_given)
        if self._groups is not None:
            self._groups.close()


def _method(env: gymnasium.Env, name: str) -> Any:
    return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None


_EPISODES, _STEPS, _SECONDS = 5, 5_000, 5.0


def find_info_entries(
    name: str, env: gymnasium.Env, spec: Spec, wanted: InfoRequest
) -> tuple[dict[str, Entry], list[str]]:
    """Return the entries of `Env.info`, and the requested keys that may still appear later.

    It plays at random only if `wanted` asks for something. A missing key raises `MissingInfoError`
    if an episode has ended without it.
    """
    unseen: list[str] = []
    given: dict[str, Any] = {}
    if wanted.keys or wanted.mask:
        try:
            given, episodes = _play(name, env, spec, wanted)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{name} failed in random play: {type(error).__name__}: {error}"
            ) from error
        unseen = [key for key in wanted.keys if key not in given and not episodes]
    return {SUCCESS: Entry("last")} | wanted.entries(name, given | dict.fromkeys(unseen, 0)), unseen


def _seconds_of_a_step(env: gymnasium.Env, spec: Spec) -> float:
    """Return the median processor time of up to 15 random steps, in seconds.

    It returns 0 if a step fails or draws from a global generator, which rules out subprocesses.
    """
    random, times = np.random.default_rng(0), list[float]()
    with contextlib.suppress(Exception):
        with (generators := Generators(0)):
            env.reset(seed=0)
            while len(times) < 15 and sum(times) < 0.1:
                action = random_actions(spec, 1, random)[0].astype(env.action_space.dtype)
                start, result = time.thread_time(), env.step(action)
                times.append(time.thread_time() - start)
                if any(result[2:4]):
                    env.reset()
        return 0.0 if generators.used else statistics.median(times)
    return 0.0


def _random_observations(env: gymnasium.Env, spec: Spec) -> Iterator[Any]:
    """Yield 32 observations `[1, ...]` from random play, stopping silently at any error."""
    random = np.random.default_rng(0)
    with contextlib.suppress(Exception):
        obs, over = env.reset(seed=0)[0], False
        for _ in range(32):
            yield worker.stack([obs], env.observation_space)
            action = random_actions(spec, 1, random)[0].astype(env.action_space.dtype)
            obs, _, *ends, _ = (env.reset()[0], 0, False, {}) if over else env.step(action)
            over = any(ends)


def _make_reader(
    spec: Spec, entries: dict[str, Entry], wanted: InfoRequest, awaited: list[str], scored: bool
) -> worker.Reader:
    def blank(key: str) -> np.ndarray:
        unsaid = key == SUCCESS and key not in wanted.keys
        return np.full(entries[key].shape, -1 if unsaid else 0, np.float32)

    keys = {key: (blank(key), entry.how == "last") for key, entry in entries.items()}
    keys |= {wrapping.RAW_REWARD: (np.zeros((), np.float32), False)} if scored else {}
    own_mask = wanted.mask and not mask_in_obs(spec)
    choices = sum(spec.choices) if own_mask else 0
    return worker.Reader(keys, LEGAL if own_mask else None, choices, awaited)


def _play(name: str, env: Any, spec: Spec, wanted: InfoRequest) -> tuple[dict[str, Any], int]:
    """Play at random, and return a sample value of each `info` key and the episode count.

    It stops once every wanted key has appeared, or after 5 episodes, 5,000 steps or 5 seconds. It
    also checks any wanted action mask.
    """
    random, deadline = np.random.default_rng(0), time.monotonic() + _SECONDS
    (obs, info), episodes = env.reset(seed=0), 0
    given = dict(info or {})
    for _ in range(_STEPS):
        legal = _legal(name, env, spec, obs, info or {}) if wanted.mask else None
        if wanted.keys.keys() <= given.keys() or episodes == _EPISODES:
            break
        action = random_actions(spec, 1, random, legal)[0].astype(env.action_space.dtype)
        obs, _, terminated, truncated, info = env.step(action)
        given |= {key: value for key, value in (info or {}).items() if value is not None}
        if terminated or truncated:
            (obs, info), episodes = env.reset(), episodes + 1
        if time.monotonic() > deadline:
            break
    return given, episodes


def _legal(name: str, env: Any, spec: Spec, obs: Any, info: Any) -> np.ndarray:
    mask: Any
    if mask_in_obs(spec):
        mask = np.asarray(obs[MASK]).reshape(-1)[-sum(spec.choices) :]  # of a stack, the newest
    elif (mask := worker.mask_of(env, info)) is None:
        raise no_mask(name, f"info['{MASK}'] at reset", "method action_masks()")
    legal = masks.flat(spec, mask[None], f"The action mask of {name}")
    if masks.stuck(spec, legal):
        raise InputError(masks.no_legal_action(name))
    return legal
