"""Turns what a user asks for into an ordinary config, by measuring whatever that needs."""

import contextlib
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
    merge,
    nest,
    read_source,
    resolve,
    sets_key,
)
from purerl.config.schema import Config
from purerl.errors import InputError
from purerl.health.preflight import check_goal_rewards
from purerl.settings import Positive, SettingError, Settings
from purerl.store.checkpoints import saved_config

_DEFAULT_MINUTES = 5.0
# Shares of the run's time.
_PLAY, _TIMING, _EACH_TRIAL, _EVALUATION, _UPKEEP, _OVERTIME = 0.02, 0.015, 0.04, 0.1, 0.03, 0.1
_START_AND_END_SECONDS = 4.0  # for the imports, the last checkpoint and the curve
_CALL_SECONDS = 200e-6  # what evaluation adds to a step of its batch

Resolver = Callable[[Mapping[str, Any]], Config]


class Plan(NamedTuple):
    """A run's config, the reasons for what was chosen, and the most seconds that it may take."""

    config: Config
    reasons: tuple[str, ...] = ()
    most_seconds: float = math.inf


class _Request(Settings):
    minutes: Positive | None


def plan(source: Source, overrides: Mapping[str, Any], say: Callable[[str], None]) -> Plan:
    """Return the config of a new run, as `resolve` does, with every measured setting made a number.

    `say` gets a line about each measurement that takes a while, and then the reasons.
    """
    started, own, later = time.perf_counter(), nest(read_source(source)), nest(overrides)
    given, minutes = merge(own, later), _minutes(own, later)
    is_auto = given.get("algorithm") == AUTO
    agent = given.get("agent")
    follows_episodes = isinstance(agent, Mapping) and agent.get("gamma") == AUTO
    if not (is_auto or minutes or follows_episodes):
        return Plan(resolve(source, later | {"minutes": None}, saved_config))
    if own.get("algorithm") == AUTO and (not is_auto or isinstance(agent, Agent)):
        raise SettingError("algorithm", "is what auto chooses. Put your own in the place of auto.")
    if is_auto and "steps" not in given:
        minutes = minutes or _DEFAULT_MINUTES
    seconds, blank = 60 * (minutes or _DEFAULT_MINUTES), environment_config(given)
    choose_device(blank.device)
    if jax.process_count() > 1:
        raise InputError("Each host would measure otherwise. Give an algorithm and steps.")

    choice = rules.Choice({})
    if is_auto and "action_mask" not in given and _has_mask(blank):
        blank = blank.replace(action_mask=True)
        choice = choice.then({"action_mask": True}, "Only legal actions, since it has a mask.")
    with jax.default_device(choose_device(blank.device)), blank.make_env() as env:
        task = measure(env, _PLAY * seconds if is_auto or follows_episodes else 0.2, blank.seed)
        if is_auto and env.spec.goals:
            check_goal_rewards(env)
    fixed: dict[str, Any] = {"minutes": None}
    if follows_episodes:
        fixed["agent"] = {"gamma": (gamma := rules.discount(task))}
        choice = choice.then({}, rules.why_discount(task, gamma))

    def resolver(choice: rules.Choice) -> Resolver:
        """Return a function from further keys to the config of this choice."""
        if not is_auto:
            return lambda keys: resolve(source, merge(later, fixed, keys), saved_config)
        users = {key: value for key, value in given.items() if key != "algorithm"}
        return lambda keys: resolve(choice.keys, merge(users, fixed, keys), saved_config)

    if is_auto:
        with jax.default_device(choose_device(blank.device)):
            budget = rules.Budget(seconds, matmul_speed())
        choices = [each.then(choice.keys, *choice.reasons) for each in rules.choose(task, budget)]
        choice = choices[0]
    config = resolver(choice)({})
    with jax.default_device(choose_device(training_device(config))):
        if minutes or is_auto:
            say(f"{config.title}: measuring the speed of training")
            speed = trials.time_training(config, min(max(_TIMING * seconds, 1.5), 20))
        # A key of the user's own may leave nothing to choose between.
        if is_auto and len({resolver(each)({}).agent.gamma for each in choices}) > 1:
            steps = _steps_in(_EACH_TRIAL * seconds, config, speed)
            say(f"Trying {len(choices)} candidates for {steps:,} steps each")
            choice = _race(choices, resolver, steps, task)
            config = resolver(choice)({})
    reasons, most_seconds = choice.reasons, math.inf
    if minutes:
        left = seconds - (time.perf_counter() - started) - _START_AND_END_SECONDS
        config = _fit(resolver(choice), config, given, task, speed, seconds, left)
        most_seconds = left + _OVERTIME * seconds
        rate = f"{1 / speed.learning:,.0f} steps/s"
        reasons += (f"{config.steps:,} steps, which at {rate} fill minutes={minutes:g}.",)
    for reason in reasons:
        say(f"  {reason}")
    return Plan(config, reasons, most_seconds)


def _minutes(own: Mapping[str, Any], later: Mapping[str, Any]) -> float | None:
    """Return the minutes that were asked for. An override of `steps` replaces a file's minutes."""
    layer = later if later.keys() & {"minutes", "steps"} else own
    minutes = _Request(minutes=layer.get("minutes")).minutes
    if minutes and "steps" in layer:
        raise SettingError("minutes", "sets steps, so give only one of the two.")
    return minutes


def _has_mask(blank: Config) -> bool:
    with contextlib.suppress(InputError), blank.make_env(num_envs=1, action_mask=True):
        return True
    return False


def _race(
    choices: list[rules.Choice],
    resolver: Callable[[rules.Choice], Resolver],
    steps: int,
    task: Measurements,
) -> rules.Choice:
    """Train each choice for `steps`, and return the winner with the scores among its reasons."""
    configs = [resolver(each)({"steps": steps}) for each in choices]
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
    resolver: Resolver,
    config: Config,
    given: Mapping[str, Any],
    task: Measurements,
    speed: trials.Speed,
    seconds: float,
    left: float,
) -> Config:
    """Return the config whose training and evaluations take the time that is `left` of `seconds`.

    Evaluations that the user did not set become fewer and shorter if they would take over a tenth.
    """
    scoring, size = config.eval, config.eval.num_envs
    batch = rules.episode_length(task) * (size * task.step_seconds + _CALL_SECONDS)
    each, final = (math.ceil(n / size) for n in (scoring.episodes, scoring.final_episodes))
    share = min(_EVALUATION * seconds / (batch * (10 * each + final)), 1)
    keys: dict[str, Any] = {}
    if share < 1 and not sets_key(given, "eval.final_episodes"):
        final = max(int(share * final), 1)
        keys["final_episodes"] = min(final * size, scoring.final_episodes)
    left -= speed.setup / 3 + batch * final + _UPKEEP * seconds
    count = max(int(10 * share), 1)
    if sets_key(given, "eval.every"):
        count = _steps_in(left, config, speed) // scoring.every + 1 if scoring.every else 0
    if (left := left - batch * each * count) < seconds / 10:
        problem = f"is too short: starting, measuring and evaluating take {seconds - left:,.0f} s."
        raise SettingError("minutes", problem)
    steps = _steps_in(left, config, speed)
    if share < 1 and not sets_key(given, "eval.every"):
        keys["every"] = math.ceil(steps / count)
    fitted = resolver({"steps": steps, "eval": keys})
    # A stored config has its schedules in steps, and one that spanned that run has to span this.
    spanning = {
        name: schedule.stretched(steps)
        for name, schedule in config.agent.schedules().items()
        if schedule.unit == "steps" and schedule.length == config.steps
    }
    return fitted.replace(agent=fitted.agent._with_defaults(**spanning))
