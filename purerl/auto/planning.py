"""Turns what a user asks for into an ordinary config, by measuring whatever that needs."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from purerl.auto import minutes, rules, trials
from purerl.auto.measurements import Measurements, matmul_speed, measure
from purerl.auto.request import Request
from purerl.config.devices import choose_device, training_device
from purerl.config.resolve import Source
from purerl.config.schema import Config
from purerl.errors import InputError

_PLAY, _TIMING, _EACH_TRIAL, _OVERTIME = 0.02, 0.015, 0.04, 0.1  # shares of the run's time


class Plan(NamedTuple):
    """A run's config, the reasons for what was chosen, and the most seconds that it may take."""

    config: Config
    reasons: tuple[str, ...] = ()
    most_seconds: float = math.inf


def plan(source: Source, overrides: Mapping[str, Any], say: Callable[[str], None]) -> Plan:
    """Return the config of a new run, as `resolve` does, with every measured setting made a number.

    `say` gets a line about each measurement that takes a while, and then the reasons.
    """
    request = Request(source, overrides)
    if not (request.is_auto or request.minutes or request.follows_episodes):
        return Plan(request.config({}))
    with jax.default_device(choose_device(request.blank.device)):
        if jax.process_count() > 1:
            raise InputError("Several hosts would not measure alike. Give an algorithm and steps.")
        task, (choice, *others) = _choices(request)
    config, most_seconds = request.config(choice.keys), math.inf
    # The user's own discount leaves nothing to choose between.
    others = [
        each for each in others if request.config(each.keys).agent.gamma != config.agent.gamma
    ]
    if request.minutes or others:
        say(f"{config.title}: measuring the speed of training")
        with jax.default_device(choose_device(training_device(config))):
            speed = trials.time_training(config, min(max(_TIMING * request.seconds, 1.5), 20))
            if others:
                steps = minutes.steps_in(_EACH_TRIAL * request.seconds, config, speed)
                say(f"Trying {1 + len(others)} candidates for {steps:,} steps each")
                choice = _race(request, [choice, *others], steps, task)
                config = request.config(choice.keys)
    if request.minutes:
        most_seconds = request.seconds_left + _OVERTIME * request.seconds
        config, choice = minutes.fit(request, choice, config, task, speed)
    if replaced := [key for key in choice.keys if key != "algorithm" and request.sets(key)]:
        choice = choice.then({}, f"Your own values replace its choice of {', '.join(replaced)}.")
    say("\n  ".join(["Chosen by measurement:", *choice.reasons]))
    return Plan(config, choice.reasons, most_seconds)


def _choices(request: Request) -> tuple[Any, list[rules.Choice]]:
    """Play the task at random, and return its measurements and the candidates, the best first.

    With only data there is nothing to play, and the measurements are None.
    """
    blank, last = request.blank, rules.Choice({})
    if blank.env is None:
        if request.is_auto or request.follows_episodes:
            raise InputError("env: is missing, and auto has to play it. bc and iql need only data.")
        return None, [last]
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
    if not request.minutes:  # the steps are given, and the learner gets as long as the simulator
        seconds = max(budget.seconds, 2 * blank.steps * task.step_seconds)
        budget = budget._replace(seconds=seconds, steps=blank.steps)
    if request.sets("agent.normalize_obs") and request.given["agent"]["normalize_obs"]:
        task = dataclasses.replace(task, cells=0)  # standardised codes are no categories
    if blank.opponent:  # which leaves no place for self-play
        task = dataclasses.replace(task, is_zero_sum=False)
    return task, [each.then(last.keys, *last.reasons) for each in rules.choose(task, budget)]


def _has_mask(blank: Config) -> bool:
    with contextlib.suppress(InputError), blank.make_env(num_envs=1, action_mask=True):
        return True
    return False


def _race(
    request: Request, choices: list[rules.Choice], steps: int, task: Measurements
) -> rules.Choice:
    """Train each choice for `steps`, and return the winner with the scores among its reasons."""
    configs = [request.config(each.keys, steps=steps) for each in choices]
    scores = [trials.score_training(config) for config in configs]
    told = ", and ".join(
        f"γ = {config.agent.gamma:g} scored {score.mean:,.4g}"
        for config, score in zip(configs, scores, strict=True)
    )
    return choices[rules.winner(scores, task)].then({}, f"In short trials, {told}.")
