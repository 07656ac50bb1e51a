"""Moments of the observations that lie among the parameters, so a target network has its own."""

from typing import Any

import jax

from purerl import masks
from purerl.agents.state import State
from purerl.control import flatten_time
from purerl.normalizers import OBS_MOMENTS, Moments
from purerl.types import Rollout


def track_observations(state: State, rollout: Rollout) -> State:
    """Move them, if there are any, by the observations that a rollout `[T, B, ...]` acted on."""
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
