"""A run that is asked for more steps than it was made for has to learn in them."""

from collections.abc import Collection
from typing import Any

from purerl.agents.defaults import STEP_SIZES
from purerl.config.schema import Config
from purerl.schedules import Schedule
from purerl.settings import SettingError

_LEAST_GROWTH = 1.5  # so that a rate which falls to 0 goes on from at least a third of its start
_NEGLIGIBLE = 1e-3  # of a learning rate's largest value


def lengthened(
    config: Config, steps: int | None, done: int = 0, episodes: int = 0, given: Collection[str] = ()
) -> Config:
    """`config` for a run of `steps` in all, or of unknown length, that has taken `done` of them.

    If that is more than was planned, each learning rate and clip range that spanned the run is
    stretched to span it again, and so is the agent's own if it ends at 0. With an unknown length
    they stay above 0. The agent's settings that are `given` along with `steps` stay as they are.
    """
    planned = config.planned_steps or config.steps
    if steps is not None and steps <= planned:
        return config.replace(steps=steps, planned_steps=None if steps == planned else planned)
    length = max(steps or planned, round(_LEAST_GROWTH * done))

    def adapt(rate: Any, may_freeze: bool = False) -> Any:
        if not (isinstance(rate, Schedule) and rate.length) or rate.unit == "run":
            return rate
        ends_at_zero = not may_freeze and rate(*[int(rate.length) + 1] * 2) == 0
        if rate.unit != "steps":
            return rate.unending() if ends_at_zero else rate
        if not (ends_at_zero or rate.length >= planned):
            return rate
        rate = rate if steps else rate.unending()
        return rate.stretched(length) if rate.length < (steps or length) else rate

    agent = config.agent
    changes = {name: adapt(value) for name, value in agent.items() if name in STEP_SIZES}
    if groups := agent.param_groups:
        changes["param_groups"] = {
            name: group.replace(learning_rate=adapt(group.learning_rate, may_freeze=True))
            for name, group in groups.items()
        }
    agent = agent.replace(**{name: x for name, x in changes.items() if name not in given})
    rate, total = agent.learning_rate, steps or config.most_steps
    if done and not groups and isinstance(rate, Schedule):
        least = _NEGLIGIBLE * max(rate.extremes(), default=0)
        if rate(done, episodes) <= least >= rate(total, episodes):
            problem = f"has run out by step {done:,}, so further steps would teach nothing."
            raise SettingError("agent.learning_rate", f"{problem} Resume with it set anew.")
    planned_steps = None if length == total else length
    return config.replace(steps=total, planned_steps=planned_steps, agent=agent)
