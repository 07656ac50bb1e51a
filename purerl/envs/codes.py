"""Small codes, such as a grid's cells, in a space that declares pixels from 0 to 255."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from purerl.envs.spaces import find_part
from purerl.parts import Part
from purerl.types import Spec

Uint8 = Literal["auto", "pixels", "codes"]

_LARGEST_CODE = 24  # a tenth of a pixel's range


def reading(spec: Spec, choice: Uint8, batches: Iterable[Any]) -> Spec:
    """`spec`, with those of its uint8 parts that are codes no longer divided by 255.

    Args:
        batches: Observations `[B, ...]` as the environment gives them. For `"auto"`, they are read
            until each part has shown a value above 24, and the other parts are codes.
    """
    largest = {part: 0 for part in spec.layout if part.pixels and choice != "pixels"}
    for obs in batches if largest and choice == "auto" else ():
        largest = {part: max(x, np.max(find_part(part, obs))) for part, x in largest.items()}
        if min(largest.values()) > _LARGEST_CODE:
            break
    codes = [part for part, x in largest.items() if choice == "codes" or 0 < x <= _LARGEST_CODE]
    if not codes:
        return spec
    parts = tuple(_as_codes(part) if part in codes else part for part in spec.layout)
    if spec.parts:
        return dataclasses.replace(spec, parts=parts)
    return dataclasses.replace(spec, obs_dtype="float32", height_axis=parts[0].height_axis)


def _as_codes(part: Part) -> Part:
    """It stays an image, though a matrix of floats would not be taken for one."""
    plain = part._replace(pixels=False)
    return plain._replace(
        height_axis=None if plain.image_axis == part.image_axis else part.image_axis
    )
