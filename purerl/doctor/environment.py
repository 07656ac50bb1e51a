"""Plays a Gymnasium environment at random, and looks for faults that stop any agent learning."""

import collections
import contextlib
import copy
import functools
import itertools
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import passive_env_checker

from purerl import envs
from purerl.doctor import catalogue, observations
from purerl.doctor.arrays import leaves
from purerl.envs.games import jaxmarl, pettingzoo
from purerl.envs.gymnasium.adapters import AsGymnasium
from purerl.envs.gymnasium.copies import Copies
from purerl.envs.gymnasium.worker import BrokenContract, mask_of, silenced, stack
from purerl.envs.ids import atari_game, best_on_envpool, gymnasium_spec
from purerl.envs.info import MASK
from purerl.envs.jax.tasks import TASKS
from purerl.envs.registry import in_jax
from purerl.envs.spaces import pack, spec_from_spaces
from purerl.errors import InputError
from purerl.health.findings import Diagnosis, Finding, format_numbers
from purerl.health.preflight import check_action_bounds, check_observation_scale

Factory = Callable[[], gymnasium.Env]

_STEPS = 4_000
_MAX_BYTES = 40e6
_SECONDS = 10
_SCALE_CHECK_STEPS = 500
_COMPARED_SECONDS = 5
_FOR_ONE_AGENT = "has several agents, and these checks are for one. A run of it can be checked."
_COMPARED_STEPS = 600  # longer than any Atari game's opening


class Step(NamedTuple):
    """The result of one reset or step.

    Attributes:
        elapsed: The steps since the episode began, which is 0 for a reset.
        inner: The rewards that the unwrapped environment gave during this step.
    """

    obs: Any
    reward: float
    terminated: bool
    truncated: bool
    elapsed: int
    inner: tuple[float, ...] = ()


class _LegalActions(gymnasium.Wrapper):
    """A wrapper that replaces an action forbidden by the action mask with the next legal one."""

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


def _factory_for(source: Any) -> tuple[str, Factory]:
    """Return a name for `source`, and a function that makes it as a Gymnasium environment.

    An instance is copied, and an id is made once here as a trial.
    """
    if isinstance(source, gymnasium.Env):
        source = Copies(source)
    if callable(source):
        name = getattr(source, "__name__", "<lambda>")
        return "the environment" if name == "<lambda>" else name, source
    if isinstance(source, str) and source.startswith((jaxmarl.PREFIX, pettingzoo.PREFIX)):
        raise InputError(f"{source} {_FOR_ONE_AGENT}")
    if isinstance(source, str) and not (in_jax(source) or atari_game(source)):
        # Fall back to envpool for an id that Gymnasium lacks, or lacks a package for.
        with contextlib.suppress(*[InputError] * best_on_envpool(source)):
            make = functools.partial(
                gymnasium.make, gymnasium_spec(source, TASKS), disable_env_checker=True
            )
            with _open_env(make, source):
                return source, make
    with envs.make(source) as env:
        return env.name, lambda: AsGymnasium(envs.make(source))


@contextlib.contextmanager
def _open_env(factory: Factory, name: str) -> Iterator[gymnasium.Env]:
    """Make an environment and close it afterwards. Raise `InputError` if it cannot be made."""
    try:
        with silenced("Bullet" in name):
            env = factory()
    except Exception as error:
        raise InputError(f"{name} could not be made: {type(error).__name__}: {error}") from error
    if hasattr(env, "possible_agents"):
        raise InputError(f"{name} {_FOR_ONE_AGENT}")
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{name} should return a gymnasium.Env, not {type(env).__name__}.")
    with silenced("Bullet" in name), contextlib.closing(env):
        yield env


def _random_steps(env: gymnasium.Env, seed: int, action_seed: int) -> Iterator[Step]:
    """Yield resets and random steps for ever, uncopied. `seed` seeds only the first reset."""
    env.action_space.seed(action_seed)
    for episode in itertools.count():
        yield (step := Step(env.reset(seed=None if episode else seed)[0], 0.0, False, False, 0))
        while not (step.terminated or step.truncated):
            obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            reward = float(np.asarray(reward).item())
            yield (step := Step(obs, reward, bool(terminated), bool(truncated), step.elapsed + 1))


def _record_inner_rewards(env: gymnasium.Env) -> list[float]:
    """Patch the unwrapped environment to append each of its rewards to the returned list."""
    rewards: list[float] = []
    core: Any = env.unwrapped
    step = core.step

    def recording_step(action: Any) -> Any:
        result = step(action)
        rewards.append(float(np.sum(result[1])))
        return result

    core.step = recording_step
    return rewards


def _record_steps(env: gymnasium.Env, inner: list[float]) -> tuple[list[Step], bool]:
    """Return up to 4,000 random steps, and whether an observation changed after it was returned.

    It stops early at 10 seconds or 40 MB. The rewards in `inner` are moved into each step.
    """
    steps: list[Step] = []
    deadline, size, reused = time.monotonic() + _SECONDS, 0, False
    given: collections.deque[Any] = collections.deque(maxlen=1)
    for step in itertools.islice(_random_steps(env, 0, 0), _STEPS):
        reused |= bool(given) and observations.differ(given[0], steps[-1].obs)
        given.append(step.obs)
        steps.append(step._replace(obs=copy.deepcopy(step.obs), inner=tuple(inner)))
        inner.clear()
        size += sum(np.asarray(leaf).nbytes for leaf in leaves(step.obs))
        if size > _MAX_BYTES or time.monotonic() > deadline:
            break
    return steps, reused


class _BrokenEnvError(Exception):
    pass


def check_env(source: Any) -> Diagnosis:
    """Diagnose an environment, given as an id, a Gymnasium instance, a factory or a `Task`.

    It acts at random, and checks the interface, seeding, actions, rewards, observations and time
    limit. If it breaks, but not on the actions that its mask allows, only the latter count.
    """
    name, factory = _factory_for(source)
    diagnosis = _diagnose(name, factory)
    if _is_broken(diagnosis) and not _is_broken(
        legal := _diagnose(name, lambda: _LegalActions(factory()))
    ):
        return legal  # it fails only on actions that its mask forbids
    return diagnosis


def _is_broken(diagnosis: Diagnosis) -> bool:
    return any(finding.id == "broken-environment" for finding in diagnosis.findings)


def _diagnose(name: str, factory: Factory) -> Diagnosis:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with _open_env(factory, name) as env:
            space, frames = env.observation_space, _declared_frames(env)
            action_space = env.action_space
            try:
                with _errors_as_broken_env("Gymnasium's checker"):
                    _check_interface(env)
                with _errors_as_broken_env("Random play"):
                    inner = _record_inner_rewards(env)
                    steps, reused = _record_steps(env, inner)
                    trials = _SeedComparison(factory, name)
                    emulator = hasattr(env.unwrapped, "ale")
                    findings: list[Finding | None] = [*trials.actions(), *trials.seeds(emulator)]
            except _BrokenEnvError as broken:
                return Diagnosis(name, broken.args)
    images = isinstance(space, spaces.Box) and sum(side >= 32 for side in space.shape) >= 2
    within = np.array([step.elapsed > 0 for step in steps])
    findings += [_reused_finding()] * reused + [
        *_check_rewards(steps, images),
        *_check_skipped_rewards(steps),
    ]
    findings += observations.check_observations([step.obs for step in steps], within, space, frames)
    with contextlib.suppress(InputError, BrokenContract):  # spaces that purerl cannot train on
        spec = spec_from_spaces(name, space, action_space)
        obs = pack(spec, stack([step.obs for step in steps[:_SCALE_CHECK_STEPS]], space))
        findings += [*check_observation_scale(spec, obs), *check_action_bounds(spec)]
    skipped = []
    if not images:
        ends = [step for step in steps if step.terminated or step.truncated]
        findings.append(check_time_limit(ends, steps))
        if len(ends) < 3:
            skipped.append(f"Time limits: only {len(ends)} episodes ended in {len(steps):,} steps.")
    return Diagnosis(name, findings, skipped)


def check_time_limit(ends: list[Step], steps: Sequence[Step] = ()) -> Finding | None:
    """Return a finding if episodes seem to terminate at a time limit, where they should truncate.

    `ends` has the last step of each episode, and `steps` show how widely observations range. At
    least 3, and a quarter, must end at the longest length, 20 or more, all by termination, with no
    component of their final observations nearly constant.
    """
    longest = max((step.elapsed for step in ends), default=0)
    at_limit = [step for step in ends if step.elapsed == longest]
    if longest < 20 or len(at_limit) < max(3, len(ends) / 4):
        return None
    if not all(step.terminated for step in at_limit):
        return None
    # Where the observation shows the clock or a goal, the end is part of the task.
    finals = np.array([observations.flatten(step.obs) for step in at_limit], float)
    ranges = np.ptp([observations.flatten(step.obs) for step in steps], axis=0) if steps else 0
    spread = np.ptp(finals[-max(3, len(finals) // 2) :], axis=0)  # a normaliser has settled
    if (spread <= 0.05 * ranges).any():
        return None
    return catalogue.finding(
        "limit-terminates",
        f"{len(at_limit)} of {len(ends)} episodes terminate at exactly step {longest}, and none "
        "lasts longer. Nothing in their final observations marks the end.",
    )


@contextlib.contextmanager
def _errors_as_broken_env(who: str) -> Iterator[None]:
    """Re-raise any error but `InputError` as a `_BrokenEnvError` whose finding names `who`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        finding = catalogue.finding(
            "broken-interface", f"{who} raised {type(error).__name__}: {error}"
        )
        raise _BrokenEnvError(finding) from error


def _check_interface(env: gymnasium.Env) -> None:
    """Reset and step `env` once under Gymnasium's passive checks. Raise if it breaks the API."""
    passive_env_checker.check_action_space(env.action_space)
    passive_env_checker.check_observation_space(env.observation_space)
    if not isinstance(start := passive_env_checker.env_reset_passive_checker(env, seed=0), tuple):
        raise TypeError(f"reset returns a {type(start).__name__}, not (obs, info).")
    result = passive_env_checker.env_step_passive_checker(env, env.action_space.sample())
    if len(result) != 5:
        raise TypeError(f"step returns {len(result)} values, not 5.")


def _declared_frames(env: Any) -> int | None:
    with contextlib.suppress(AttributeError):
        return env.get_wrapper_attr("stack_size")
    return None


class _SeedComparison:
    """Compares random trajectories with equal and different seeds, to test seeding and actions.

    Trajectories run one after another, since environments may share a global generator. Each has a
    new environment, since wrappers keep state that a reset does not clear.
    """

    def __init__(self, factory: Factory, name: str) -> None:
        self._factory, self._name = factory, name
        self._first = list(self._play(1, 1))

    def actions(self) -> Iterator[Finding]:
        if self._first_difference(1, 2) is None:
            yield catalogue.finding(
                "actions-have-no-effect",
                "From one seed, two sequences of random actions gave the same observations and "
                "rewards throughout.",
            )

    def seeds(self, emulator: bool) -> Iterator[Finding]:
        if (step := self._first_difference(1, 1)) is not None:
            yield catalogue.finding(
                "seed-not-used",
                f"With the same seed and actions, two trajectories differ from step {step} on.",
            )
        elif all(self._first_difference(seed, 1) is None for seed in (2, 3, 4)):
            if self._has_fixed_seed():
                yield catalogue.finding(
                    "seed-fixed",
                    "Four seeds gave the same observations and the same random generator.",
                )
            elif emulator:
                yield catalogue.finding(
                    "starts-alike",
                    "With the same actions, four seeds gave the same frames throughout.",
                )

    def _first_difference(self, seed: int, action_seed: int) -> int | None:
        """Play with these seeds; return the first step unlike the play with (1, 1), or None."""
        with contextlib.closing(self._play(seed, action_seed)) as other:
            pairs = enumerate(zip(self._first, other, strict=False))
            return next((number for number, (one, two) in pairs if one != two), None)

    def _play(self, seed: int, action_seed: int) -> Generator[int]:
        deadline = time.monotonic() + _COMPARED_SECONDS
        with _open_env(self._factory, self._name) as env:
            for step in itertools.islice(_random_steps(env, seed, action_seed), _COMPARED_STEPS):
                yield hash((observations.flatten(step.obs).tobytes(), repr(step[1:])))
                if time.monotonic() > deadline:
                    return

    def _has_fixed_seed(self) -> bool:
        """Return whether new environments, reset with seeds 1 and 2, get one `np_random` state."""
        states = []
        for seed in (1, 2):
            with _open_env(self._factory, self._name) as env:
                env.reset(seed=seed)
                states.append(env.unwrapped.np_random.bit_generator.state)
        return states[0] == states[1]


def _reused_finding() -> Finding:
    return catalogue.finding(
        "observation-reused", "The array from one step held other values after the next."
    )


def _check_skipped_rewards(steps: list[Step]) -> Iterator[Finding]:
    earning = [step for step in steps if step.elapsed and len(step.inner) > 1 and any(step.inner)]
    lost = sum(step.reward == 0 for step in earning)
    if lost >= 2 and all(step.reward in (step.inner[0], step.inner[-1]) for step in earning):
        yield catalogue.finding(
            "rewards-lost", f"In {lost} of the {len(earning)} steps with a reward, the agent got 0."
        )


def _check_rewards(steps: list[Step], images: bool) -> Iterator[Finding]:
    rewards = np.array([step.reward for step in steps if step.elapsed])
    if not np.isfinite(rewards).all():
        yield observations.not_finite_finding("reward", np.isfinite(rewards))
    elif not images and (size := np.sqrt(np.mean(rewards**2))) > 1e3:  # agents clip games' scores
        yield catalogue.finding(
            "rewards-huge", f"Their root mean square is {format_numbers(size)}."
        )
