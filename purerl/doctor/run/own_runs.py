"""This project's own runs, as signs and facts."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import Any

from purerl.doctor.findings import Diagnosis
from purerl.doctor.run import rules, signs
from purerl.errors import InputError, Unsaved
from purerl.schedules import Schedule
from purerl.settings import SettingError
from purerl.store import checkpoints
from purerl.store.folder import RunFolder

# An agent logs these if they apply to it.
_SPECIFIC = dict.fromkeys(
    ("approx_kl", "std", "saturation", "replay_diversity", "priority_evenness")
)


def facts_of(config: Mapping[str, Any], images: bool) -> dict[str, Any]:
    """From a config as plain data, so that the agent's class need not be at hand."""
    agent = config.get("agent") or {}
    facts = {name: max(_extremes(value), default=None) for name, value in agent.items()}
    facts["final_epsilon"] = min(_extremes(agent.get("epsilon")), default=None)
    facts["optimizer"] = (agent.get("optimizer") or {}).get("type")
    if facts["optimizer"] is None:  # what rate suits a user's own is unknown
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
    facts |= {"steps": config.get("steps"), "images": images, "pretrained": config.get("init_from")}
    return {name: value for name, value in facts.items() if value is not None}


def facts_of_result(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The final evaluation's mean and standard error, if there has been one."""
    if not summary.get("episodes"):
        return {"finished": False}
    error = summary["return_std"] / math.sqrt(summary["episodes"])
    return {"finished": True, "final_return": summary["return_mean"], "final_error": error}


def diagnose(
    subject: str, rows: Iterable[Mapping[str, Any]], facts: Mapping[str, Any]
) -> Diagnosis:
    return rules.check(subject, signs.Signs.of_rows(rows, facts), sources=_SPECIFIC)


def check(folder: RunFolder) -> Diagnosis:
    summary, images = folder.read_summary(), False
    with contextlib.suppress(InputError):  # there may be no checkpoint, or no whole one
        images = checkpoints.open_newest(folder, lambda newest: newest.spec.has_images)
    facts = facts_of(folder.read_config(), images) | facts_of_result(summary)
    if summary.get("not_finite"):
        facts["fault"] = summary["error"].partition(". ")[0].rstrip(".") + "."
    return diagnose(str(folder.path), folder.read_metrics(), facts)


def _extremes(value: Any) -> tuple[float, ...]:
    """Of a number or a schedule; none for anything else."""
    if isinstance(value, Mapping) and not isinstance(Unsaved.read(value), Unsaved):
        try:
            return Schedule.from_config(value).extremes()
        except SettingError:
            return ()
    return (value,) if isinstance(value, int | float) else ()
