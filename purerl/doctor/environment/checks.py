"""Play a Gymnasium environment briefly, and look for what would keep any agent from learning."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import passive_env_checker

from purerl.doctor.arrays import show
from purerl.doctor.environment import observations, reading
from purerl.doctor.environment.random_play import (
    Factory,
    KeepsLegal,
    Step,
    factory_of,
    long_play,
    made,
    play,
    spy_on_rewards,
)
from purerl.doctor.findings import Diagnosis, Finding
from purerl.envs.gymnasium.worker import BrokenContract, stack
from purerl.envs.spaces import pack, spec_from_spaces
from purerl.errors import InputError

_READ_STEPS = 500
_COMPARED_SECONDS = 5
_COMPARED_STEPS = 600  # longer than any Atari game's opening


class _Broken(Exception):
    pass


def check(source: Any) -> Diagnosis:
    """`source` is an id, a Gymnasium environment, a function that makes one, or a `Task`."""
    name, factory = factory_of(source)
    diagnosis = _check(name, factory)
    if _is_broken(diagnosis) and not _is_broken(
        legal := _check(name, lambda: KeepsLegal(factory()))
    ):
        return legal  # it only refuses what its mask rules out
    return diagnosis


def _is_broken(diagnosis: Diagnosis) -> bool:
    return any(finding.id == "broken-environment" for finding in diagnosis.findings)


def _check(name: str, factory: Factory) -> Diagnosis:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with made(factory, name) as env:
            space, frames = env.observation_space, _declared_frames(env)
            action_space = env.action_space
            try:
                with _blamed("Gymnasium's checker"):
                    _contract(env)
                with _blamed("Random play"):
                    inner = spy_on_rewards(env)
                    steps, reused = long_play(env, inner)
                    trials = _Trials(factory, name)
                    emulator = hasattr(env.unwrapped, "ale")
                    findings: list[Finding | None] = [*trials.actions(), *trials.seeds(emulator)]
            except _Broken as broken:
                return Diagnosis(name, broken.args)
    images = isinstance(space, spaces.Box) and sum(side >= 32 for side in space.shape) >= 2
    within = np.array([step.elapsed > 0 for step in steps])
    findings += [_reused()] * reused + [*_rewards(steps, images), *_lost_rewards(steps)]
    findings += observations.check([step.obs for step in steps], within, space, frames)
    with contextlib.suppress(InputError, BrokenContract):  # spaces that only other libraries take
        spec = spec_from_spaces(name, space, action_space)
        obs = pack(spec, stack([step.obs for step in steps[:_READ_STEPS]], space))
        findings += [*reading.scale(spec, obs), *reading.actions(spec)]
    skipped = []
    if not images:
        ends = [step for step in steps if step.terminated or step.truncated]
        findings.append(time_limit(ends, steps))
        if len(ends) < 3:
            skipped.append(f"Time limits: only {len(ends)} episodes ended in {len(steps):,} steps.")
    return Diagnosis(name, findings, skipped)


def time_limit(ends: list[Step], steps: Sequence[Step] = ()) -> Finding | None:
    """From the final steps of episodes. All `steps` show how widely observations range."""
    longest = max((step.elapsed for step in ends), default=0)
    at_limit = [step for step in ends if step.elapsed == longest]
    if longest < 20 or len(at_limit) < max(3, len(ends) / 4):
        return None
    if not all(step.terminated for step in at_limit):
        return None
    # Where the observation shows the clock or a goal, the end is part of the task.
    finals = np.array([observations.flat(step.obs) for step in at_limit], float)
    ranges = np.ptp([observations.flat(step.obs) for step in steps], axis=0) if steps else 0
    spread = np.ptp(finals[-max(3, len(finals) // 2) :], axis=0)  # a normaliser has settled
    if (spread <= 0.05 * ranges).any():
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
    if not isinstance(start := passive_env_checker.env_reset_passive_checker(env, seed=0), tuple):
        raise TypeError(f"reset returns a {type(start).__name__}, not (obs, info).")
    result = passive_env_checker.env_step_passive_checker(env, env.action_space.sample())
    if len(result) != 5:
        raise TypeError(f"step returns {len(result)} values, not 5.")


def _declared_frames(env: Any) -> int | None:
    with contextlib.suppress(AttributeError):
        return env.get_wrapper_attr("stack_size")
    return None


class _Trials:
    """Plays one after another, since environments may share a global generator, and each in a new
    environment, since wrappers keep state that a reset does not clear.
    """

    def __init__(self, factory: Factory, name: str) -> None:
        self._factory, self._name = factory, name
        self._first = list(self._play(1, 1))

    def actions(self) -> Iterator[Finding]:
        if self._parting(1, 2) is None:
            yield Finding(
                "actions-have-no-effect",
                "Actions have no effect.",
                "From one seed, two sequences of random actions gave the same observations and "
                "rewards throughout.",
                "The action is not passed on, or a cast or a clip turns every action into one.",
                "Follow the action through step and each wrapper.",
            )

    def seeds(self, emulator: bool) -> Iterator[Finding]:
        if (step := self._parting(1, 1)) is not None:
            yield Finding(
                "seed-ignored",
                "The seed does not fix the environment's randomness.",
                f"With the same seed and actions, two plays differ from step {step} on.",
                "It draws from np.random, random or a generator of its own.",
                "Call super().reset(seed=seed), and draw from self.np_random.",
            )
        elif all(self._parting(seed, 1) is None for seed in (2, 3, 4)):
            if self._reseeds():
                yield Finding(
                    "seed-ignored",
                    "The seed is ignored, so every run sees the same episodes.",
                    "Seeds 1 to 4 gave the same observations and the same random generator.",
                    "A fixed seed is set in reset or in the constructor.",
                    "Pass reset's own seed on, with super().reset(seed=seed).",
                )
            elif emulator:
                yield Finding(
                    "starts-alike",
                    "Every game starts alike, so an agent can learn its moves by heart.",
                    "With the same actions, seeds 1 to 4 gave the same frames throughout.",
                    "The emulator is deterministic, and the number of no-ops is fixed or zero.",
                    "Start with 1 to 30 no-ops of one frame, at random, or use sticky actions.",
                )

    def _parting(self, seed: int, action_seed: int) -> int | None:
        """The first step at which a play differs from the one with both seeds 1."""
        with contextlib.closing(self._play(seed, action_seed)) as other:
            pairs = enumerate(zip(self._first, other, strict=False))
            return next((number for number, (one, two) in pairs if one != two), None)

    def _play(self, seed: int, action_seed: int) -> Generator[int]:
        deadline = time.monotonic() + _COMPARED_SECONDS
        with made(self._factory, self._name) as env:
            for step in itertools.islice(play(env, seed, action_seed), _COMPARED_STEPS):
                yield hash((observations.flat(step.obs).tobytes(), repr(step[1:])))
                if time.monotonic() > deadline:
                    return

    def _reseeds(self) -> bool:
        """Whether it has seeded a generator, and not from the seed that it was given."""
        states = []
        for seed in (1, 2):
            with made(self._factory, self._name) as env:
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


def _lost_rewards(steps: list[Step]) -> Iterator[Finding]:
    earning = [step for step in steps if step.elapsed and len(step.inner) > 1 and any(step.inner)]
    lost = sum(step.reward == 0 for step in earning)
    if lost >= 2 and all(step.reward in (step.inner[0], step.inner[-1]) for step in earning):
        yield Finding(
            "rewards-lost",
            "A wrapper drops the rewards of the frames that it skips.",
            f"In {lost} of the {len(earning)} steps with a reward, the agent got 0.",
            "Only one repeat's reward is returned.",
            "Sum the rewards over an action's repeats.",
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
