"""Matches the observations and actions of a saved model to those of an environment here."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from purerl.envs.spaces import describe, spec_from_spaces
from purerl.errors import InputError
from purerl.normalizers import LIMIT, Moments
from purerl.sb3.model import Model, Normalization
from purerl.types import Part, Spec


class Input(NamedTuple):
    """One part of the observation, as the model reads it and as it is packed here.

    Attributes:
        key: Its key in a `Dict`, or None.
        order: For each of the part's packed columns `[size]`, the column that the model gives it.
        scale: The model's input for each unit of the packed part.
        cnn: The prefix of its `NatureCNN`'s weights within a features extractor, or None.
    """

    key: str | None
    space: Any
    part: Part
    order: np.ndarray
    scale: float
    cnn: str | None


def is_image(space: Any) -> bool:
    """Return whether Stable-Baselines3 takes a space for an image, and divides it by 255."""
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3
    return is_bytes and bool((space.low == 0).all() and (space.high == 255).all())


def parts_of(model: Model) -> dict[Any, Any]:
    """Return the model's observation spaces by key, in the order of its features."""
    space = model.observation_space
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def match(model: Model, spec: Spec, name: str) -> list[Input]:
    """Return the model's inputs in the order of `spec`'s parts, or raise if the spaces differ."""
    theirs = spec_from_spaces(str(model.path), model.observation_space, model.action_space)
    by_key, ours = parts_of(model), {(*part.path, None)[0]: part for part in spec.layout}
    bounds: Any = [(each.action_low, each.action_high) for each in (spec, theirs)]
    same = spec.discrete == theirs.discrete and np.shape(bounds[0]) == np.shape(bounds[1])
    same = same and np.allclose(*bounds) and ours.keys() == by_key.keys()
    inputs = [_input(model, key, by_key[key], ours[key]) for key in ours] if same else [None]
    if None in inputs or len(inputs) != len(spec.layout):
        longer = theirs.obs_shape == (math.prod(spec.obs_shape) + 1,)
        hint = " If that was TimeFeatureWrapper, add wrappers=purerl.envs:TimeFeature." * longer
        raise InputError(
            f"{model.path} was trained on {describe(theirs)}. But {name} has {describe(spec)}. "
            f"Give it the wrappers that the model had.{hint}"
        )
    return [each for each in inputs if each]


def _input(model: Model, key: Any, space: Any, part: Part) -> Input | None:
    """Return how the model reads `part`, or None if its `space` is of another shape."""
    (theirs,) = spec_from_spaces("The model", space, spaces.Discrete(2)).layout
    prefix = "" if key is None else f"extractors.{key}."
    cnn = any(name.endswith(f"extractor.{prefix}cnn.0.weight") for name in model.weights)
    divides = is_image(space) and (model.values["policy_kwargs"] or {}).get("normalize_images", 1)
    scale = (255 if part.pixels else 1) / (255 if divides else 1)
    order: np.ndarray = np.arange(theirs.size)
    if len(part.shape) == len(theirs.shape) == 3:  # it may have moved the channels to the front
        moved = part.shape != theirs.shape or (cnn and part.image_axis == 0)
        order = order.reshape(theirs.shape).transpose((1, 2, 0) if moved else (0, 1, 2))
        fits = order.shape == part.shape and (not cnn or part.image_axis == (not moved))
    else:  # a stack of vectors may be flat
        fits = not cnn and theirs.shape in (part.shape, (math.prod(part.shape),))
    if not (fits and theirs.choices == part.choices):
        return None
    return Input(key, space, part, order.reshape(-1), scale, prefix if cnn else None)


def moments_of(normalization: Normalization, inputs: list[Input], spec: Spec) -> Moments:
    """Return the moments of `normalize_obs` that standardise as a `VecNormalize` does.

    A part that it leaves alone gets a mean of 0 and a variance of 1, so it must lie within ±10.
    """
    means, variances = [], []
    for each in inputs:
        found, space = normalization.obs.get(each.key), each.space
        if found and each.part.pixels:
            raise InputError(f"VecNormalize on the pixels of {each.part.name} has no counterpart.")
        if found and found.mean.size != each.part.size:
            raise InputError(f"The VecNormalize is another model's: {each.part.name} differs.")
        unbounded = isinstance(space, spaces.Box) and np.abs([space.low, space.high]).max() > LIMIT
        if not found and unbounded and not each.part.pixels:
            raise InputError(
                f"norm_obs_keys leaves out {each.part.name}, which has no counterpart here: every "
                "part would be clipped at 10."
            )
        means.append(found.mean.reshape(-1)[each.order] if found else np.zeros(each.part.size))
        variances.append(found.var.reshape(-1)[each.order] if found else np.ones(each.part.size))
    mean, var = (np.concatenate(x).reshape(spec.obs_shape) for x in (means, variances))
    rows = max(each.rows for each in normalization.obs.values())
    return Moments(*(jnp.asarray(x, jnp.float32) for x in (mean, var - 1e-8, rows)))
