"""Moments of the observations that lie among the parameters, so a target network has its own."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from purerl import masks
from purerl.agents.base import Agent
from purerl.agents.contract import NoEffectWarning, overrides
from purerl.agents.state import State, TrainState
from purerl.control import flatten_time
from purerl.normalizers import OBS_MOMENTS, Moments
from purerl.types import Rollout

_tracked = contextvars.ContextVar("tracked", default=False)


def track_observations(state: State, rollout: Rollout) -> State:
    """Move the moments of `normalize_obs`, if it is on, by a rollout `[T, B, ...]`.

    For a `learn` of your own, in an agent with action values or action critics.
    """
    _tracked.set(True)
    if OBS_MOMENTS not in state.params:
        return state
    steps = flatten_time(rollout.transitions())
    obs, _ = masks.split(state.spec, steps.obs)

    def is_moments(node: Any) -> bool:
        return isinstance(node, Moments)

    moments = jax.tree.map(
        lambda old: old.update(obs, steps.valid, state.axis) if is_moments(old) else old,
        state.params[OBS_MOMENTS],
        is_leaf=is_moments,
    )
    return state.replace(params={**state.params, OBS_MOMENTS: moments})


@contextlib.contextmanager
def warning_if_untracked(agent: Agent, state: TrainState) -> Iterator[None]:
    """Around `learn`, for a user's own methods that leave `normalize_obs` with no effect."""
    _tracked.set(False)
    yield
    if not (isinstance(state.params, Mapping) and OBS_MOMENTS in state.params):
        unheeded = agent._torso_normalizes and "normalize_obs" not in agent._unused(state.spec)
        method, remedy = "make_network", "Build it on Agent.make_torso"
    else:
        unheeded = overrides(agent, "learn") and not _tracked.get()
        method, remedy = "learn", "Begin it with purerl.agents.track_observations"
    if unheeded:
        warnings.warn(
            f"agent.normalize_obs has no effect, since {type(agent).__name__}.{method} leaves it "
            f"out. {remedy}, or set it to false.",
            NoEffectWarning,
            stacklevel=3,
        )
