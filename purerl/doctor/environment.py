"""Play a Gymnasium environment briefly, and look for what would keep any agent from learning."""

import collections
import contextlib
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import passive_env_checker

from purerl import envs
from purerl.doctor import observations
from purerl.doctor.arrays import leaves, show
from purerl.doctor.findings import Diagnosis, Finding
from purerl.envs.as_gymnasium import AsGymnasium
from purerl.envs.atari import find_game
from purerl.envs.gym import Copies
from purerl.envs.pool import family
from purerl.envs.registry import TASKS, gymnasium_spec
from purerl.envs.worker import silenced
from purerl.errors import InputError

Factory = Callable[[], gymnasium.Env]

_STEPS = 4_000
_MOST_BYTES = 40e6
_SECONDS = 10
_COMPARED_STEPS = 600  # longer than any Atari game's opening


class Step(NamedTuple):
    """What a reset or a step gave. `elapsed` is 0 for a reset."""

    obs: Any
    reward: float
    terminated: bool
    truncated: bool
    elapsed: int


class _Broken(Exception):
    pass


def check(source: Any) -> Diagnosis:
    """`source` is an id, a Gymnasium environment, a function that makes one, or a `Task`."""
    name, factory = _factory(source)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with _made(factory, name) as env:
            space, frames = env.observation_space, _declared_frames(env)
            try:
                with _blamed("Gymnasium's checker"):
                    _contract(env)
                with _blamed("Random play"):
                    steps, reused = _long_play(env)
                    trials = _Trials(factory, name)
                    images = isinstance(space, spaces.Box) and len(space.shape) >= 2
                    findings = [*trials.actions(), *trials.seeds(images)]
            except _Broken as broken:
                return Diagnosis(name, broken.args)
    within = np.array([step.elapsed > 0 for step in steps])
    findings += [_reused()] * reused + [*_rewards(steps, images)]
    findings += observations.check([step.obs for step in steps], within, space, frames)
    skipped = []
    if not images:
        ends = [step for step in steps if step.terminated or step.truncated]
        findings.append(time_limit(ends))
        if len(ends) < 3:
            skipped.append(f"Time limits: only {len(ends)} episodes ended in {len(steps):,} steps.")
    return Diagnosis(name, findings, skipped)


def time_limit(ends: list[Step]) -> Finding | None:
    """From the final steps of episodes."""
    longest = max((step.elapsed for step in ends), default=0)
    at_limit = [step for step in ends if step.elapsed == longest]
    if longest < 20 or len(at_limit) < max(3, len(ends) / 4):
        return None
    if not all(step.terminated for step in at_limit):
        return None
    # Where the observation shows the clock or a goal, the end is part of the task.
    finals = np.array([observations.flat(step.obs) for step in at_limit])
    if (np.ptp(finals, axis=0) == 0).any():
        return None
    return Finding(
        "time-limit-as-termination",
        "A time limit is reported as termination.",
        f"{len(at_limit)} of {len(ends)} episodes terminate at exactly step {longest}, and none "
        "lasts longer. Nothing in their final observations marks the end.",
        "The limit sets terminated, or one done flag stands for both kinds of end. Values are then "
        "biased toward zero.",
        "Report it as truncated, and bootstrap from the final observation.",
    )


def _factory(source: Any) -> tuple[str, Factory]:
    if isinstance(source, gymnasium.Env):
        source = Copies(source)
    if callable(source):
        name = getattr(source, "__name__", "<lambda>")
        return "the environment" if name == "<lambda>" else name, source
    if isinstance(source, str) and not (source in TASKS or find_game(source) or family(source)):
        spec = gymnasium_spec(source)
        return source, lambda: gymnasium.make(spec, disable_env_checker=True)
    with envs.make(source) as env:
        return env.name, lambda: AsGymnasium(envs.make(source))


@contextlib.contextmanager
def _made(factory: Factory, name: str) -> Iterator[gymnasium.Env]:
    try:
        with silenced("Bullet" in name):
            env = factory()
    except Exception as error:
        raise InputError(f"{name} could not be made: {type(error).__name__}: {error}") from error
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{name} should return a gymnasium.Env, not {type(env).__name__}.")
    with silenced("Bullet" in name), contextlib.closing(env):
        yield env


@contextlib.contextmanager
def _blamed(who: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        finding = Finding(
            "broken-environment",
            "The environment does not keep to Gymnasium's interface.",
            f"{who} raised {type(error).__name__}: {error}",
            "It may be written for the old gym, or fail on some actions or states.",
            "reset(seed=, options=) returns (obs, info), and step returns (obs, reward, "
            "terminated, truncated, info), for every action in the action space.",
        )
        raise _Broken(finding) from error


def _contract(env: gymnasium.Env) -> None:
    """The parts of Gymnasium's checker that hold for a wrapped environment too."""
    passive_env_checker.check_action_space(env.action_space)
    passive_env_checker.check_observation_space(env.observation_space)
    passive_env_checker.env_reset_passive_checker(env, seed=0)
    result = passive_env_checker.env_step_passive_checker(env, env.action_space.sample())
    if len(result) != 5:
        raise TypeError(f"step returns {len(result)} values, not 5.")


def _declared_frames(env: Any) -> int | None:
    with contextlib.suppress(AttributeError):
        return env.get_wrapper_attr("stack_size")
    return None


def _play(env: gymnasium.Env, seed: int, action_seed: int) -> Iterator[Step]:
    """Observations are as the environment gave them, not copies."""
    env.action_space.seed(action_seed)
    for episode in itertools.count():
        yield (step := Step(env.reset(seed=None if episode else seed)[0], 0.0, False, False, 0))
        while not (step.terminated or step.truncated):
            obs, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            reward = float(np.reshape(reward, ()))
            yield (step := Step(obs, reward, bool(terminated), bool(truncated), step.elapsed + 1))


def _long_play(env: gymnasium.Env) -> tuple[list[Step], bool]:
    """Its steps, and whether an observation changed after it was returned."""
    steps: list[Step] = []
    deadline, size, reused = time.monotonic() + _SECONDS, 0, False
    given: collections.deque[Any] = collections.deque(maxlen=1)
    for step in itertools.islice(_play(env, 0, 0), _STEPS):
        reused |= bool(given) and observations.differ(given[0], steps[-1].obs)
        given.append(step.obs)
        steps.append(step._replace(obs=observations.copied(step.obs)))
        size += sum(np.asarray(leaf).nbytes for leaf in leaves(step.obs))
        if size > _MOST_BYTES or time.monotonic() > deadline:
            break
    return steps, reused


class _Trials:
    """Pairs of plays, each in new environments: wrappers keep state that a reset does not clear."""

    def __init__(self, factory: Factory, name: str) -> None:
        self._factory, self._name = factory, name

    def actions(self) -> Iterator[Finding]:
        if self._parting((1, 1), (1, 2)) is None:
            yield Finding(
                "actions-have-no-effect",
                "Actions have no effect.",
                "From one seed, two sequences of random actions gave the same observations and "
                "rewards throughout.",
                "The action is not passed on, or a cast or a clip turns every action into one.",
                "Follow the action through step and each wrapper.",
            )

    def seeds(self, images: bool) -> Iterator[Finding]:
        if (step := self._parting((1, 1), (1, 1))) is not None:
            yield Finding(
                "seed-ignored",
                "The seed does not fix the environment's randomness.",
                f"With the same seed and actions, two plays differ from step {step} on.",
                "It draws from np.random, random or a generator of its own.",
                "Call super().reset(seed=seed), and draw from self.np_random.",
            )
        elif all(self._parting((1, 1), (seed, 1)) is None for seed in (2, 3, 4)):
            if self._reseeds():
                yield Finding(
                    "seed-ignored",
                    "The seed is ignored, so every run sees the same episodes.",
                    "Seeds 1 to 4 gave the same observations and the same random generator.",
                    "A fixed seed is set in reset or in the constructor.",
                    "Pass reset's own seed on, with super().reset(seed=seed).",
                )
            elif images:
                yield Finding(
                    "starts-alike",
                    "Every game starts alike, so an agent can learn its moves by heart.",
                    "With the same actions, seeds 1 to 4 gave the same frames throughout.",
                    "The emulator is deterministic, and the number of no-ops is fixed or zero.",
                    "Start with 1 to 30 no-ops of one frame, at random, or use sticky actions.",
                )

    def _parting(self, *seeds: tuple[int, int]) -> int | None:
        """The first step at which plays with these seeds, of resets and of actions, differ."""
        deadline = time.monotonic() + _SECONDS / 2
        with _made(self._factory, self._name) as one, _made(self._factory, self._name) as other:
            other.action_space = observations.copied(other.action_space)  # it may be the class's
            plays = _play(one, *seeds[0]), _play(other, *seeds[1])
            for number, pair in enumerate(
                itertools.islice(zip(*plays, strict=True), _COMPARED_STEPS)
            ):
                if observations.differ(*pair):
                    return number
                if time.monotonic() > deadline:
                    break
        return None

    def _reseeds(self) -> bool:
        """Whether it has seeded a generator, and not from the seed that it was given."""
        states = []
        for seed in (1, 2):
            with _made(self._factory, self._name) as env:
                env.reset(seed=seed)
                states.append(env.unwrapped.np_random.bit_generator.state)
        return states[0] == states[1]


def _reused() -> Finding:
    return Finding(
        "observation-reused",
        "An observation changes after it has been returned.",
        "The array from one step held other values after the next.",
        "The environment returns its own state, and updates it in place. A stored obs then equals "
        "its next_obs.",
        "Return a copy.",
    )


def _rewards(steps: list[Step], images: bool) -> Iterator[Finding]:
    rewards = np.array([step.reward for step in steps if step.elapsed])
    if not np.isfinite(rewards).all():
        yield observations.not_finite("reward", np.isfinite(rewards))
    elif not images and (size := np.sqrt(np.mean(rewards**2))) > 1e3:  # games' scores get clipped
        yield Finding(
            "wild-scale",
            "Rewards are so large that the value loss will swamp all else.",
            f"Their root mean square is {show(size)}.",
            "They are in the task's own units.",
            "Scale them to about 1, or normalise them.",
        )
