"""Moments of the observations that lie among the parameters, so a target network has its own."""

from collections.abc import Mapping
from typing import Any

import jax

from purerl import masks
from purerl.agents.state import State, TrainState
from purerl.control import flatten_time
from purerl.normalizers import OBS_MOMENTS, Moments, unless_moved
from purerl.types import Rollout


def track_observations(state: State, rollout: Rollout) -> State:
    """Move the moments of `normalize_obs`, if it is on, by a rollout `[T, B, ...]`.

    For a `learn` of your own, in an agent with action values or action critics.
    """
    return track_rows(state, flatten_time(rollout.transitions())) if _has_moments(state) else state


def track_rows(state: State, batch: Any) -> State:
    """Move those moments by a batch's `obs [N, ...]`, where it is `valid`."""
    if not _has_moments(state):
        return state
    obs, _ = masks.split(state.spec, batch.obs)
    moments = jax.tree.map(
        lambda old: old.update(obs, batch.valid, state.axis),
        state.params[OBS_MOMENTS],
        is_leaf=_is_moments,
    )
    return state.replace(params={**state.params, OBS_MOMENTS: moments})


def catch_up(old: State, new: State, rollout: Rollout) -> State:
    """`new`, with the rollout in its moments if they are still those of `old`."""
    if not _has_moments(old):
        return new
    each = (state.params[OBS_MOMENTS] for state in (old, new, track_observations(old, rollout)))
    moments = jax.tree.map(unless_moved, *each, is_leaf=_is_moments)
    return new.replace(params={**new.params, OBS_MOMENTS: moments})


def _has_moments(state: TrainState) -> bool:
    return isinstance(state.params, Mapping) and OBS_MOMENTS in state.params


def _is_moments(node: Any) -> bool:
    return isinstance(node, Moments)
