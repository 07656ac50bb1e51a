"""Turns what a user asks for into an ordinary config, by measuring whatever that needs."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from purerl.agents import Agent
from purerl.auto import rules, trials
from purerl.auto.measurements import Measurements, matmul_speed, measure
from purerl.config.devices import choose_device, training_device
from purerl.config.resolve import (
    AUTO,
    Source,
    environment_config,
    is_run_config,
    merge,
    nest,
    read_source,
    resolve,
    sets_key,
)
from purerl.config.schema import Config
from purerl.errors import InputError
from purerl.settings import Positive, SettingError, Settings
from purerl.store.checkpoints import saved_config

_DEFAULT_MINUTES = 5.0
# Shares of the run's time.
_PLAY, _TIMING, _EACH_TRIAL, _EVALUATION, _UPKEEP, _OVERTIME = 0.02, 0.015, 0.04, 0.1, 0.03, 0.1
_START_AND_END_SECONDS = 4.0  # for the imports, the last checkpoint and the curve
_CALL_SECONDS = 200e-6  # what evaluation adds to a step of its batch


class Plan(NamedTuple):
    """A run's config, the reasons for what was chosen, and the most seconds that it may take."""

    config: Config
    reasons: tuple[str, ...] = ()
    most_seconds: float = math.inf


class _Length(Settings):
    minutes: Positive | None


def plan(source: Source, overrides: Mapping[str, Any], say: Callable[[str], None]) -> Plan:
    """Return the config of a new run, as `resolve` does, with every measured setting made a number.

    `say` gets a line about each measurement that takes a while, and then the reasons.
    """
    request = _Request(source, overrides)
    if not (request.is_auto or request.minutes or request.follows_episodes):
        return Plan(request.config(rules.Choice({})))
    with jax.default_device(choose_device(request.blank.device)):
        if jax.process_count() > 1:
            raise InputError("Several hosts would not measure alike. Give an algorithm and steps.")
        task, (choice, *others) = _choices(request)
    config, most_seconds = request.config(choice), math.inf
    # The user's own discount leaves nothing to choose between.
    others = [each for each in others if request.config(each).agent.gamma != config.agent.gamma]
    if request.minutes or others:
        say(f"{config.title}: measuring the speed of training")
        with jax.default_device(choose_device(training_device(config))):
            speed = trials.time_training(config, min(max(_TIMING * request.seconds, 1.5), 20))
            if others:
                steps = _steps_in(_EACH_TRIAL * request.seconds, config, speed)
                say(f"Trying {1 + len(others)} candidates for {steps:,} steps each")
                choice = _race(request, [choice, *others], steps, task)
        config = request.config(choice)
    if request.minutes:
        most_seconds = request.seconds_left + _OVERTIME * request.seconds
        config = _fit(request, choice, task, speed)
        rate = f"{1 / speed.learning:,.0f} steps/s"
        why = f"{config.steps:,} steps, which at {rate} fill minutes={request.minutes:g}."
        choice = choice.then({}, why)
    say("\n  ".join(["Chosen by measurement:", *choice.reasons]))
    return Plan(config, choice.reasons, most_seconds)


class _Request:
    """What the user has given, and the clock of the time that they allow."""

    def __init__(self, source: Source, overrides: Mapping[str, Any]) -> None:
        self._started, self._source, self._later = time.perf_counter(), source, nest(overrides)
        own = nest(read_source(source))
        self.given, self.minutes = merge(own, self._later), _minutes(own, self._later)
        agent = self.given.get("agent")
        self.is_auto = self.given.get("algorithm") == AUTO
        self.follows_episodes = isinstance(agent, Mapping) and agent.get("gamma") == AUTO
        if own.get("algorithm") == AUTO and (not self.is_auto or isinstance(agent, Agent)):
            raise SettingError("algorithm", "is what auto chooses. Put yours in the place of auto.")
        if self.is_auto and "steps" not in self.given:
            self.minutes = self.minutes or _DEFAULT_MINUTES
        self.gamma: float | None = None  # for `agent.gamma=auto`, once it has been measured
        self.seconds = 60 * (self.minutes or _DEFAULT_MINUTES)

    @functools.cached_property
    def blank(self) -> Config:
        """The config without an agent, which makes the environments."""
        return environment_config(self.given)

    @property
    def seconds_left(self) -> float:
        return self.seconds - (time.perf_counter() - self._started) - _START_AND_END_SECONDS

    def sets(self, key: str) -> bool:
        """Return whether the user has set this dotted key, other than by a stored config."""
        return sets_key(self._later if is_run_config(self.given) else self.given, key)

    def config(self, choice: rules.Choice, **keys: Any) -> Config:
        """Return the config of `choice`. The user's keys win over it, and `keys` over those."""
        keys["minutes"] = None
        if self.follows_episodes:
            keys["agent"] = {"gamma": self.gamma}
        if not self.is_auto:
            return resolve(self._source, merge(self._later, keys), saved_config)
        users = {key: value for key, value in self.given.items() if key != "algorithm"}
        return resolve(choice.keys, merge(users, keys), saved_config)


def _choices(request: _Request) -> tuple[Measurements, list[rules.Choice]]:
    """Play the task at random, and return its measurements and the candidates, the best first."""
    blank, last = request.blank, rules.Choice({})
    if request.is_auto and "action_mask" not in request.given and _has_mask(blank):
        blank = blank.replace(action_mask=True)
        last = last.then({"action_mask": True}, "Only legal actions, since it has a mask.")
    thorough = request.is_auto or request.follows_episodes
    with blank.make_env() as env:
        task = measure(env, _PLAY * request.seconds if thorough else 0.2, blank.seed)
    if request.follows_episodes:
        request.gamma = rules.discount(task)
        last = last.then({}, rules.why_discount(task, request.gamma))
    if not request.is_auto:
        return task, [last]
    budget = rules.Budget(request.seconds, matmul_speed())
    budget = budget if request.minutes else budget._replace(steps=blank.steps)
    return task, [each.then(last.keys, *last.reasons) for each in rules.choose(task, budget)]


def _minutes(own: Mapping[str, Any], later: Mapping[str, Any]) -> float | None:
    """Return the minutes that were asked for. An override of `steps` replaces a file's minutes."""
    layer = later if later.keys() & {"minutes", "steps"} else own
    minutes = _Length(minutes=layer.get("minutes")).minutes
    if minutes and "steps" in layer:
        raise SettingError("minutes", "sets steps, so give only one of the two.")
    return minutes


def _has_mask(blank: Config) -> bool:
    with contextlib.suppress(InputError), blank.make_env(num_envs=1, action_mask=True):
        return True
    return False


def _race(
    request: _Request, choices: list[rules.Choice], steps: int, task: Measurements
) -> rules.Choice:
    """Train each choice for `steps`, and return the winner with the scores among its reasons."""
    configs = [request.config(each, steps=steps) for each in choices]
    scores = [trials.score_training(config) for config in configs]
    told = ", and ".join(
        f"γ = {config.agent.gamma:g} scored {score.mean:,.4g}"
        for config, score in zip(configs, scores, strict=True)
    )
    return choices[rules.winner(scores, task)].then({}, f"In short trials, {told}.")


def _steps_in(seconds: float, config: Config, speed: trials.Speed) -> int:
    """Return the steps, in whole rounds, that `config` trains for in `seconds`."""
    warmup = getattr(config.agent, "warmup", 0) if speed.warmup else 0
    warmup = min(warmup, seconds / 2 / speed.warmup) if warmup else 0
    steps = warmup + (seconds - warmup * speed.warmup) / speed.learning
    size = config.agent.rollout_length * config.num_envs
    return max(int(min(steps, config.most_steps)) // size, 1) * size


def _fit(
    request: _Request, choice: rules.Choice, task: Measurements, speed: trials.Speed
) -> Config:
    """Return the choice's config, with training and evaluations that take the time that is left.

    Evaluations that the user did not set become fewer and shorter if they would take over a tenth.
    """
    config = request.config(choice)
    seconds, left = request.seconds, request.seconds_left
    scoring, size = config.eval, config.eval.num_envs
    batch = rules.episode_length(task) * (size * task.step_seconds + _CALL_SECONDS)
    each, final = (math.ceil(n / size) for n in (scoring.episodes, scoring.final_episodes))
    share = min(_EVALUATION * seconds / (batch * (10 * each + final)), 1)
    keys: dict[str, Any] = {}
    if share < 1 and not request.sets("eval.final_episodes"):
        final = max(int(share * final), 1)
        keys["final_episodes"] = min(final * size, scoring.final_episodes)
    left -= speed.setup / 3 + batch * final + _UPKEEP * seconds
    count = max(int(10 * share), 1)
    if request.sets("eval.every"):
        count = _steps_in(left, config, speed) // scoring.every + 1 if scoring.every else 0
    if (left := left - batch * each * count) < seconds / 10:
        problem = f"is too short: starting, measuring and evaluating take {seconds - left:,.0f} s."
        raise SettingError("minutes", problem)
    steps = _steps_in(left, config, speed)
    if not request.sets("eval.every"):
        keys["every"] = math.ceil(steps / count)
    fitted = request.config(choice, steps=steps, eval=keys)
    if not request.sets("log_every"):
        fitted = fitted.replace(log_every=None).absolute()
    # A stored config has its schedules in steps, and one that spanned that run has to span this.
    spanning = {
        name: schedule.stretched(steps)
        for name, schedule in config.agent.schedules().items()
        if schedule.unit == "steps" and schedule.length == config.steps
    }
    return fitted.replace(agent=fitted.agent._with_defaults(**spanning))
