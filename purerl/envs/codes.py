"""Small codes, such as a grid's cells, in a space that declares pixels from 0 to 255."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from purerl.envs.spaces import find_part
from purerl.errors import InputError
from purerl.parts import Part
from purerl.types import Spec

Uint8 = Literal["auto", "pixels", "codes"]

LARGEST_CODE = 24  # a tenth of a pixel's range
_BRIGHT = 100


def reading(spec: Spec, choice: Uint8, batches: Iterable[Any]) -> Spec:
    """Return `spec` with each uint8 part that holds codes marked as plain numbers, not pixels.

    Args:
        batches: Observations `[B, ...]` as the environment gives them. For `"auto"`, they are read
            until each part has shown a value above 24, and the other parts are codes.
    """
    largest = {part: 0 for part in spec.layout if part.pixels and choice != "pixels"}
    for obs in batches if largest and choice == "auto" else ():
        largest = {part: max(x, np.max(find_part(part, obs))) for part, x in largest.items()}
        if min(largest.values()) > LARGEST_CODE:
            break
    codes = [part for part, x in largest.items() if choice == "codes" or 0 < x <= LARGEST_CODE]
    if not codes:
        return spec
    parts = tuple(_as_codes(part) if part in codes else part for part in spec.layout)
    if spec.parts:
        return dataclasses.replace(spec, parts=parts)
    return dataclasses.replace(spec, obs_dtype="float32", height_axis=parts[0].height_axis)


def with_grids(spec: Spec) -> Spec:
    """`spec`, with each image among its parts read as codes."""
    parts = tuple(_as_codes(part) if part.is_image else part for part in spec.parts)
    return dataclasses.replace(spec, parts=parts)


def guessed_images(declared: Spec, spec: Spec, choice: Uint8) -> list[Part]:
    """The images that `reading` has taken for codes, though they may only have been dark so far."""
    pairs = zip(declared.layout, spec.layout, strict=True) if choice == "auto" else ()
    return [old for old, new in pairs if old.pixels and old.is_image and not new.pixels]


def refuse_bright(parts: Iterable[Part], obs: Any) -> None:
    """Raise if one of those `parts` of observations `[B, ...]` now looks like pixels."""
    for part in parts:
        if (largest := np.max(find_part(part, obs))) > _BRIGHT:
            raise InputError(
                f"{part.name} was read as small codes, since it began with none above "
                f"{LARGEST_CODE}, but now reaches {largest}. Set uint8=pixels or uint8=codes."
            )


def _as_codes(part: Part) -> Part:
    """It stays an image, though a matrix of floats would not be taken for one."""
    plain = part._replace(pixels=False)
    return plain._replace(
        height_axis=None if plain.image_axis == part.image_axis else part.image_axis
    )
