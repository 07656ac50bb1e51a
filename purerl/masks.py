"""Action masks (Huang and Ontañón, 2022).

The mask is stored in the observation, so rollouts, replay buffers and batches need no extra field.
A masked spec's observation is the flattened one, followed by a 1 for each illegal action. All
zeros, as in an empty replay buffer, thus allow everything. If the spec has no mask, `join`, `split`
and `rule_out` change nothing.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purerl.errors import InputError
from purerl.types import Array, Spec

__all__ = ["join", "rule_out", "split"]


def with_mask(spec: Spec) -> Spec:
    """Return the spec whose flattened observations end in an action mask. Raise if continuous."""
    if not spec.choices:
        raise InputError("action_mask is for discrete actions, but these are continuous.")
    shape = (math.prod(spec.obs_shape) + sum(spec.choices),)
    plain: Any = {"frames": 1, "parts": (), "height_axis": None}
    return dataclasses.replace(spec, obs_shape=shape, unmasked=spec, **plain)


def flat(spec: Spec, mask: Any, name: str = "The action mask") -> Any:
    """Check the shape of masks `[B, A]` or `[B, K, A]`, and return booleans `[B, sum(choices)]`."""
    choices = spec.choices
    each = (len(choices),) if spec.mixed else spec.action_shape
    shapes = [(sum(choices),), *[(*each, choices[0])] * (len(set(choices)) == 1)]
    if mask.shape[1:] not in shapes:
        raise InputError(
            f"{name} should have shape {shapes[0]} for each environment, one entry for each "
            f"choice, not {mask.shape[1:]}."
        )
    return mask.reshape(len(mask), -1) > 0


def join(spec: Spec, obs: Any, legal: Any) -> Any:
    """Append the action mask `legal [B, A]` to observations `[B, ...]`, as agents expect them.

    Examples:
        >>> spec = purerl.masks.with_mask(purerl.Spec.with_choices(2, obs_shape=(1,)))
        >>> purerl.masks.join(spec, np.array([[0.5]]), legal=np.array([[True, False]])).tolist()
        [[0.5, 0.0, 1.0]]
    """
    if spec.unmasked is None:
        return obs
    xp: Any = jnp if isinstance(obs, jax.Array) or isinstance(legal, jax.Array) else np
    return xp.concatenate([obs.reshape(len(obs), -1), (~legal).astype(obs.dtype)], axis=-1)


def split(spec: Spec, obs: Any) -> tuple[Any, Any]:
    """Split joined observations into the plain ones and the booleans `legal [..., A]`.

    `legal` is None if the spec has no mask.

    Examples:
        >>> spec = purerl.masks.with_mask(purerl.Spec.with_choices(2, obs_shape=(1,)))
        >>> [array.tolist() for array in purerl.masks.split(spec, np.array([0.5, 0.0, 1.0]))]
        [[0.5], [True, False]]
    """
    if spec.unmasked is None:
        return obs, None
    count = sum(spec.choices)
    seen = obs[..., :-count].reshape(*obs.shape[:-1], *spec.unmasked.obs_shape)
    return seen, obs[..., -count:] == 0


def rule_out(spec: Spec, obs: Array, scores: Array) -> Array:
    """Set logits or values `[B, A]` or `[B, K, A]` to −∞ for actions that `obs [B, ...]` masks.

    Examples:
        >>> spec = purerl.masks.with_mask(purerl.Spec.with_choices(2, obs_shape=(1,)))
        >>> purerl.masks.rule_out(spec, np.array([[0.5, 0, 1]]), np.array([[3.0, 7.0]])).tolist()
        [[3.0, -inf]]
    """
    if (legal := split(spec, obs)[1]) is None:
        return scores
    return jnp.where(by_component(spec, legal).reshape(scores.shape), scores, -jnp.inf)


def by_component(spec: Spec, legal: Any) -> Any:
    """Split a flat mask by action component, into `[..., K, max(choices)]` padded with False."""
    choices = np.array(spec.choices)
    if len(set(spec.choices)) == 1:
        return legal.reshape(*legal.shape[:-1], len(choices), -1)
    exists = np.arange(choices.max()) < choices[:, None]
    return legal[..., np.maximum(exists.cumsum().reshape(exists.shape) - 1, 0)] & exists


def stuck(spec: Spec, legal: Any) -> Any:
    """Return booleans `[...]` that are true where the mask `legal [..., A]` allows no action.

    For an action of several components, one component with no legal choice is enough.
    """
    if not spec.action_shape:
        return ~legal.any(axis=-1)
    return ~by_component(spec, legal).any(axis=-1).all(axis=-1)


def allowed(spec: Spec, legal: Array, action: Array) -> Array:
    """Return whether the mask `legal [..., A]` allows each action `[..., *action_shape]`."""
    table = by_component(spec, legal)
    action = action[..., : len(spec.choices)] if spec.mixed else action
    chosen = action.reshape(*table.shape[:-1], 1) == jnp.arange(table.shape[-1])
    return (table & chosen).any(axis=-1).all(axis=-1)


def no_legal_action(env_name: str, when: str = "") -> str:
    """Return the error message for an action mask that allows nothing in mid-episode."""
    return (
        f"The action mask of {env_name} allows no action{when}, though the episode is not over. "
        "End the episode there, or allow an action that passes. A mask is above 0 where an action "
        "is legal, so give one that is added to logits, 0 or −inf, as mask == 0."
    )
