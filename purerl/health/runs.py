"""Diagnoses purerl's own runs from their config, metrics and summary."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from purerl.config.yaml_io import is_offline
from purerl.errors import InputError, Unsaved
from purerl.health import rules
from purerl.health.findings import Diagnosis
from purerl.schedules import Schedule
from purerl.settings import SettingError
from purerl.store import checkpoints
from purerl.store.folder import RunFolder

# Metrics that only some agents log, so their absence is not reported.
_AGENT_SPECIFIC: dict[str, str | None] = dict.fromkeys(
    ("approx_kl", "std", "saturation", "replay_diversity", "priority_evenness")
)
_OF_REWARDS = "reward_min", "reward_max", "return_mean"


def facts_from_config(config: Mapping[str, Any], images: bool) -> dict[str, Any]:
    """Return the hyperparameters that the rules read, from a run's config as plain data.

    A schedule counts as its largest value, and unknown settings are left out. It also derives facts
    such as `final_epsilon`, `advantage_rows`, `updates_per_rollout` and how evaluation differs.
    `images` says whether observations are images.
    """
    agent = config.get("agent") or {}
    facts = {name: max(_extremes(value), default=None) for name, value in agent.items()}
    facts["final_epsilon"] = min(_extremes(agent.get("epsilon")), default=None)
    facts["optimizer"] = (agent.get("optimizer") or {}).get("type")
    if facts["optimizer"] is None:  # the usual rates of a custom optimiser are unknown
        facts["learning_rate"] = None
    rollout = config.get("num_envs", 1) * (agent.get("rollout_length") or agent.get("n_step", 1))
    rows = min(rollout // agent.get("workers", 1), facts.get("batch_size") or rollout)
    if agent.get("normalize_advantages"):
        facts["advantage_rows"] = rows
    if "epochs" in agent:
        facts["updates_per_rollout"] = agent["epochs"] * math.ceil(rollout / rows)
    noisy = agent.get("eval_policy") == "sampled" or (
        agent.get("noisy") and agent.get("eval_noise")
    )
    facts["random_evaluation"] = noisy or facts.get("eval_epsilon")
    facts["evaluation_episodes"] = (config.get("eval") or {}).get("episodes")
    limit = (config.get("eval") or {}).get("max_episode_steps")
    if limit and limit < (config.get("max_episode_steps") or math.inf):
        facts["shorter_evaluation"] = limit
    opponent = (config.get("eval") or {}).get("opponent")
    facts["other_opponent"] = opponent not in (None, config.get("opponent")) or None
    facts |= {"steps": config.get("steps"), "images": images, "pretrained": config.get("init_from")}
    return {name: value for name, value in facts.items() if value is not None}


def facts_from_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return `finished`, true after a final evaluation, and that one's mean and standard error."""
    if not summary.get("episodes"):
        return {"finished": False}
    error = summary["return_std"] / math.sqrt(summary["episodes"])
    return {"finished": True, "final_return": summary["return_mean"], "final_error": error}


def diagnose_rows(
    subject: str, rows: Iterable[Mapping[str, Any]], facts: Mapping[str, Any]
) -> Diagnosis:
    """Diagnose a run from the rows of its metrics log and its `facts`."""
    metrics = rules.RunMetrics.from_rows(rows, facts)
    sources = dict(_AGENT_SPECIFIC)
    if needed := _why_returns_mislead(metrics.series):
        metrics.series.pop("return_mean", None)
        sources["return_mean"] = needed
    diagnosis = rules.diagnose_metrics(subject, metrics, sources=sources)
    if not is_offline(facts):
        return diagnosis
    # The other rules are about an agent that learns from its own actions.
    return Diagnosis(subject, (each for each in diagnosis.findings if each.id == "not-finite"))


def _why_returns_mislead(series: Mapping[str, rules.Series]) -> str | None:
    """Return what the training returns lack as a measure of progress, or None if they are one."""
    values = {name: each.values[np.isfinite(each.values)] for name, each in series.items()}
    values = {name: each for name, each in values.items() if len(each)}
    if any(np.ptp(values[name]) for name in values if name == "level" or name.startswith("env_")):
        return "a task that stays the same"
    groups = [each[-1] for name, each in values.items() if name.startswith("info_return_")]
    low, high, returns = (values.get(x, np.zeros(1)) for x in _OF_REWARDS)
    cancel = low[-1] < 0 < high[-1] and np.abs(returns).max() < 1e-6 * high[-1]
    return (
        "a return that all agents share" if cancel or not np.allclose(groups, groups[:1]) else None
    )


def diagnose_folder(folder: RunFolder) -> Diagnosis:
    """Diagnose the run in `folder` from its metrics, config, summary and any NaN that ended it."""
    summary, images = folder.read_summary(), False
    with contextlib.suppress(InputError):  # there may be no checkpoint, or only a damaged one
        images = checkpoints.open_newest(folder, lambda newest: newest.spec.has_images)
    facts = facts_from_config(folder.read_config(), images) | facts_from_summary(summary)
    if summary.get("not_finite"):
        facts["fault"] = summary["error"].partition(". ")[0].rstrip(".") + "."
    return diagnose_rows(str(folder.path), folder.read_metrics(), facts)


def _extremes(value: Any) -> tuple[float, ...]:
    """Return a valid schedule's extreme values, a number as a 1-tuple, and () for anything else."""
    if isinstance(value, Mapping) and not isinstance(Unsaved.read(value), Unsaved):
        try:
            return Schedule.from_config(value).extremes()
        except SettingError:
            return ()
    return (value,) if isinstance(value, int | float) else ()
