"""Where what an environment declares would have it misread: its scale, and its images."""

from collections.abc import Iterator

import numpy as np

from purerl.doctor.arrays import show
from purerl.doctor.findings import Finding
from purerl.envs.spaces import LARGEST_CODE
from purerl.types import Part, Spec

_LARGEST_INPUT = 1e4


def scale(spec: Spec, obs: np.ndarray, normalized: bool = False) -> Iterator[Finding]:
    """From observations `[T, *spec.obs_shape]` as an agent gets them, which it may normalise."""
    for part, values in _by_part(spec, obs):
        largest = float(np.abs(values).max(initial=0))
        if normalized or part.choices or not np.isfinite(largest):
            continue
        if part.pixels and 0 < largest <= LARGEST_CODE:
            yield Finding(
                "wild-scale",
                "Observations are divided by 255 as pixels, but look like small codes.",
                f"No value of {part.name} passes {show(largest)}, and its space says 0 to 255.",
                "A grid's cell codes are declared as Box(0, 255, uint8), as MiniGrid's are.",
                "Set uint8=codes, or declare the true upper bound.",
            )
        elif not part.pixels and _like_a_picture(part, values) and largest > 100:
            yield Finding(
                "wild-scale",
                "Observations look like pixels from 0 to 255, but are not scaled.",
                f"{part.name} reaches {show(largest)}, and its space is not Box(0, 255, uint8).",
                "Only that space is divided by 255.",
                "Declare it and give uint8, or divide by 255 yourself.",
            )
        elif largest > _LARGEST_INPUT:
            yield Finding(
                "wild-scale",
                "Observations are so large that they will saturate a network.",
                f"{part.name} reaches {show(largest)}.",
                "They are in the task's own units.",
                "Scale each component to about 1, or set agent.normalize_obs=true.",
            )


def actions(spec: Spec) -> Iterator[Finding]:
    bounds = np.abs(np.where(spec.bounded, spec.action_bounds, 0).astype(float))
    if not spec.discrete and (largest := bounds.max(initial=0)) >= 1e5:
        yield Finding(
            "wild-scale",
            "The actions' bounds are so wide that they may stand for none.",
            f"One is {show(largest)}, and a policy's −1 to 1 is stretched to the bounds.",
            "A large number takes the place of infinity.",
            "Declare the bounds within which actions make sense, or np.inf.",
        )


def unconvolved(spec: Spec, obs: np.ndarray) -> Iterator[str]:
    """A sentence on each part that looks like an image, and is not taken for one."""
    for part, values in _by_part(spec, obs):
        if not part.is_image and _like_a_picture(part, values):
            yield (
                f"{part.name} has shape {part.shape} and looks like an image, but it is flattened "
                "and not convolved. Give it one axis of channels, or declare Box(0, 255, uint8)."
            )


def _like_a_picture(part: Part, values: np.ndarray) -> bool:
    return sum(side >= 32 for side in part.shape) >= 2 and 0 <= values.min() <= values.max() <= 255


def _by_part(spec: Spec, obs: np.ndarray) -> Iterator[tuple[Part, np.ndarray]]:
    """Each part's columns, with pixels from 0 to 255."""
    rows, start = obs.reshape(len(obs), -1), 0
    for part in spec.layout:
        values, start = rows[:, start : start + part.size], start + part.size
        yield part, np.rint(values * 255) if part.pixels and spec.parts else values
