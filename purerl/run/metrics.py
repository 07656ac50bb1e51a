"""The logged metrics that a config names in order to choose the best checkpoint or to stop."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax

from purerl.config.schema import Config, Stop
from purerl.envs import Env
from purerl.envs.games.pettingzoo import LOST
from purerl.envs.info import SUCCESS_RATE, info_metric
from purerl.errors import suggest
from purerl.loops import LoopState, Trainer
from purerl.loops import state as shared
from purerl.loops.checks import with_timestep
from purerl.loops.state import RECENT
from purerl.loops.trainer import fresh_state
from purerl.settings import SettingError
from purerl.store.checkpoints import Best


def check(config: Config, trainer: Trainer) -> None:
    """Raise a `SettingError` if the config names a metric that this run does not log."""
    known = logged(config, trainer) if config.named_metrics() else set()
    for key, name in config.named_metrics():
        if name not in known:
            raise SettingError(key, f"'{name}' is not logged in this run.{suggest(name, known)}")


def warn_if_unseen(config: Config, *envs: Env) -> None:
    """Warn if the config names a success rate, but no environment ever gave `is_success`."""
    for key, name in config.named_metrics():
        if name.removeprefix("eval_") == SUCCESS_RATE and not any(e.gives_success for e in envs):
            text = f"{key}: {envs[0].name} never gave info['is_success'], so {name} had no effect."
            warnings.warn(text, stacklevel=1)


def settled(row: Mapping[str, Any], since: int = 0) -> dict[str, float]:
    """Return a row's finite metrics, less episodes' means until episode `since` + 100."""

    def early(name: str) -> bool:
        of_episodes = name in ("return_mean", SUCCESS_RATE) or name.startswith("info_")
        return of_episodes and row["episodes"] < since + RECENT

    return {k: v for k, v in row.items() if math.isfinite(v) and not early(k)}


def score(metrics: Mapping[str, float], best_by: str) -> float | None:
    """Return the metric `best_by`, negated if it starts with `-`, or None if it is missing."""
    value = metrics.get(best_by.removeprefix("-"))
    return -value if value is not None and best_by.startswith("-") else value


def rescored(
    best: Best | None, by: str, config: Config, evaluate: Callable[..., Any], other_code: bool
) -> Best | None:
    """Return `best`, which was scored by the metric `by`, scored again under the current config.

    An evaluation metric is measured by `evaluate`, and gives None if missing or NaN. A training
    metric keeps its score, or gives None if the metric or, by `other_code`, the environment
    changed.
    """
    if best is None:
        return None
    if not config.eval.best_by.removeprefix("-").startswith("eval_"):
        return best if by == config.eval.best_by and not other_code else None
    value = score(of_evaluation(evaluate(best.state)), config.eval.best_by)
    return None if value is None or math.isnan(value) else Best(best.state, value)


def stops_met(metrics: Mapping[str, float], stop: Stop) -> list[str]:
    """List `"at_least"` and `"at_most"` if any one of their metrics has reached its limit."""

    def met(limits: Mapping[str, float] | None, sign: int) -> bool:
        pairs = (limits or {}).items()
        return any(sign * metrics.get(name, math.nan) >= sign * limit for name, limit in pairs)

    return ["at_least"] * met(stop.at_least, 1) + ["at_most"] * met(stop.at_most, -1)


def of_evaluation(result: Mapping[str, float]) -> dict[str, float]:
    """Return an evaluation's metrics with `eval_` before each name, and without `episodes`."""
    return {f"eval_{name}": value for name, value in result.items() if name != "episodes"}


def logged(config: Config, trainer: Trainer) -> set[str]:
    """Return the names of all the metrics that this run can log."""
    agent, env = config.agent, trainer.env
    sizes = env.spec, env.num_envs, RECENT, tuple(env.logged.items())
    fresh = jax.eval_shape(lambda x: fresh_state(agent, jax.random.key(0), *sizes, x), trainer.data)
    state = with_timestep(LoopState(*fresh[:4]), env)
    learning = agent, state.train, state.replay, shared.rollout_shapes(agent, state)
    names = {*jax.eval_shape(shared.learn, *learning, state.actor.key, state.faults)[-1].sums}
    if agent.offline:
        names |= {*jax.eval_shape(trainer.held_out_metrics, state)}
    elif config.doctor:
        names |= {*jax.eval_shape(agent.vitals, *learning[1:3], state.actor.timestep.obs)}
        names |= {"reward_min", "reward_max"}
    of_episodes = {"return_mean", *(info_metric(key)[0] for key in env.logged)}
    names |= of_episodes | {f"eval_{name}" for name in (*of_episodes, "return_std")}
    if config.eval.opponent is not None:
        names |= {f"eval_{info_metric(LOST)[0]}"}
    return names | {
        "steps",
        "updates",
        "episodes",
        "seconds",
        "steps_per_second",
        *agent.schedules(),
    }
