"""Fits a run's steps, schedules and evaluations to its minutes."""

import math
from typing import Any

from purerl.agents import Agent
from purerl.auto.measurements import Measurements
from purerl.auto.request import Request
from purerl.auto.rules import LONGEST_LIMIT, Choice
from purerl.auto.trials import Speed
from purerl.config.schema import Config
from purerl.schedules import Schedule
from purerl.settings import SettingError

_EVALUATION, _UPKEEP = 0.1, 0.03  # shares of the run's time
_CALL_SECONDS = 200e-6  # what evaluation adds to a step of its batch


def steps_in(seconds: float, config: Config, speed: Speed) -> int:
    """Return the steps, in whole rounds, that `config` trains for in `seconds`.

    A warm-up counts for at most a quarter of them.
    """
    most = 4 * seconds / (speed.warmup + 3 * speed.learning)
    warmup = min(getattr(config.agent, "warmup", 0), most / 4) if speed.warmup else 0
    steps = warmup + (seconds - warmup * speed.warmup) / speed.learning
    size = config.agent.rollout_length * config.num_envs
    return max(int(min(steps, config.most_steps)) // size, 1) * size


def fit(
    request: Request, choice: Choice, config: Config, task: Measurements | None, speed: Speed
) -> tuple[Config, Choice]:
    """Return the choice's `config` fitted to the time left, and the choice with more reasons.

    It raises if that time is too short to learn in, or for the user's own warm-up. `task` is None
    if there is no simulator to evaluate on.
    """
    left = request.seconds_left - speed.setup / 3 - _UPKEEP * request.seconds
    count, scoring = 0, dict[str, Any]()
    if task:
        left, count, scoring = _after_evaluations(request, config, task, speed, left)
    elif left <= 0:
        raise SettingError(
            "minutes", f"is too short: starting takes {request.seconds - left:,.0f} s."
        )
    steps = steps_in(left, config, speed)
    if task and not request.sets("eval.every"):
        scoring["every"] = math.ceil(steps / count)
    fitted = request.config(choice.keys, steps=steps, eval=scoring)
    if not request.sets("log_every"):
        fitted = fitted.replace(log_every=None).absolute()
    changes = _rescaled(request, config, steps) if request.has_own_length else {}
    rate = f"{1 / speed.learning:,.0f} steps/s"
    choice = choice.then({}, f"{steps:,} steps, which at {rate} fill minutes={request.minutes:g}.")
    if (warmup := getattr(fitted.agent, "warmup", 0)) > steps // 4:
        if not request.sets("agent.warmup"):
            changes["warmup"] = steps // 4
            choice = choice.then({}, "The warm-up is cut to a quarter of those.")
        elif warmup > steps // 2:
            problem = f"has time for {steps:,} steps, too few for an agent.warmup of {warmup:,}."
            raise SettingError("minutes", problem)
    return fitted.replace(agent=fitted.agent._with_defaults(**changes)), choice


def _after_evaluations(
    request: Request, config: Config, task: Measurements, speed: Speed, left: float
) -> tuple[float, int, dict[str, Any]]:
    """Return the seconds `left` for training, the number of evaluations, and keys under `eval`.

    Evaluations that the user did not set become fewer if they could take over a tenth of the run.
    """
    scoring, keys = config.eval, {}
    size = min(scoring.num_envs, max(scoring.episodes, scoring.final_episodes))
    each, final = (math.ceil(n / size) for n in (scoring.episodes, scoring.final_episodes))
    # How long a trained policy's episodes are is not known yet.
    limit = config.eval_limit or task.time_limit or math.inf
    longest = limit if limit <= LONGEST_LIMIT else 4 * task.episode_length
    step = size * task.step_seconds + _CALL_SECONDS
    share = min(_EVALUATION * request.seconds / (longest * step * (10 * each + final)), 1)
    if share < 1 and not request.sets("eval.final_episodes"):
        final = max(int(share * final), 1)
        keys["final_episodes"] = min(final * size, scoring.final_episodes)
    count = max(int(10 * share), 1)
    if request.sets("eval.every"):
        count = steps_in(left, config, speed) // scoring.every + 1 if scoring.every else 0
    batches = each * count + final
    at_best = left - batches * min(task.episode_length, longest) * step
    if at_best < request.seconds / 10:
        needed = f"{request.seconds - at_best:,.0f} s"
        raise SettingError("minutes", f"is too short: starting and evaluating take {needed}.")
    return max(left - batches * longest * step, at_best / 2), count, keys


def _rescaled(request: Request, config: Config, steps: int) -> dict[str, Any]:
    """Return the agent's schedules that were written for the config's length, scaled to `steps`."""
    agent: Agent = config.agent

    def scaled(value: Any) -> Any:
        if not (isinstance(value, Schedule) and value.unit == "steps" and value.length):
            return value
        return value.stretched(value.length * steps / (config.planned_steps or config.steps))

    changes = {name: scaled(value) for name, value in agent.schedules().items()}
    if groups := agent.param_groups:
        changes["param_groups"] = {
            name: group.replace(learning_rate=scaled(group.learning_rate))
            for name, group in groups.items()
        }
    return {name: value for name, value in changes.items() if not request.sets(f"agent.{name}")}
