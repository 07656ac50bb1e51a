"""The protocol of a batch of environments."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from purerl.envs.info import SUCCESS, Entry
from purerl.envs.spaces import describe
from purerl.errors import InputError
from purerl.types import Array, PyTree, Spec, TimeStep

Wait = Callable[[], tuple[PyTree, TimeStep]]


class Env:
    """`num_envs` environments that step together and reset themselves, as `TimeStep` describes.

    Attributes:
        simulator: What runs them, in words.
        pure: Whether all their state is in the state pytree, so that they can be `vmap`ped and
            a step can be replayed. Other environments are stepped as a side effect.
        cheap: Whether a step is so quick inside a compiled program that the fused loop is best.
        free_of_jax: Whether a step is known to run no JAX program. One that did could wait for
            ever for the threads of a long program that has called it.
        time_limited: Whether every episode is known to end.
        groups: Equal parts of the batch that can be stepped apart, with `send_group`.
        fps: Steps a second at which a picture of them moves at its natural pace.
        recipe: The arguments with which `make` gives more of them, as evaluation needs.
        info: The keys of `TimeStep.info` that were chosen, and `is_success`.
        in_training: Whether a `Trainer` has episodes under way in the simulator.
        failure: What a step raised inside a compiled program, of which JAX keeps only the text.
    """

    name: str
    spec: Spec
    num_envs: int
    simulator: str
    pure: bool = False
    cheap: bool = False
    free_of_jax: bool = False
    time_limited: bool = True
    groups: int = 1
    fps: float = 30
    recipe: Mapping[str, Any] | None = None
    info: Mapping[str, Entry] = MappingProxyType({})
    in_training: bool = False
    failure: BaseException | None = None

    @property
    def core(self) -> "Env":
        """The simulator's own batch, within any of purerl's wrappers."""
        return self

    @property
    def gives_success(self) -> bool:
        """Whether `is_success` has been seen. Gymnasium may give it only as an episode ends."""
        return SUCCESS in self.info

    @property
    def never_given(self) -> set[str]:
        """Those keys of `info` that no step has had so far."""
        return set()

    @property
    def logged(self) -> dict[str, str]:
        """Those keys of `info` that are logged, each with `"sum"` or `"last"`."""
        return {key: entry.how for key, entry in self.info.items() if entry.how}

    def reset(self, key: Array) -> tuple[PyTree, TimeStep]:
        """Start every environment, each on its own random stream drawn from `key`."""
        raise NotImplementedError

    def step(self, state: PyTree, action: Array) -> tuple[PyTree, TimeStep]:
        """Take actions `[B, ...]`, in the environment's own units. Works in and out of `jit`."""
        raise NotImplementedError

    def send(self, state: PyTree, action: Array) -> Wait:
        """Start a step on actions `[B, ...]`, and return the function that waits for its result."""
        raise NotImplementedError

    def send_group(self, state: PyTree, group: int, action: Array) -> Wait:
        """`send` for the actions `[B / groups, ...]` of one of several `groups`."""
        raise NotImplementedError

    def spare(self) -> contextlib.AbstractContextManager["Env"]:
        """Environments like these that can be reset without harm to a `Trainer`'s episodes."""
        return contextlib.nullcontext(self)

    def refuse_changes(self) -> None:
        """Raise an `InputError` if the user has changed something that a step would not see."""

    def render(self, state: PyTree) -> np.ndarray:
        """The first environment as uint8 `[H, W, 3]`. They must have been made with `render`."""
        raise InputError(f"{self.name} cannot be drawn.")

    def action_names(self) -> tuple[str, ...]:
        """What the values of a single discrete choice are called; by default their numbers."""
        first = int(self.spec.action_low[0])
        return tuple(str(first + i) for i in range(self.spec.choices[0]))

    def check_spec(self, trained_on: Spec) -> None:
        """Raise an `InputError` unless a policy for that spec can act here."""
        if not self.spec.same_spaces(trained_on):
            if self.spec.seen.standardized and not trained_on.seen.standardized:
                raise InputError(
                    f"{self.name} is wrapped in NormalizeObservation, but the policy has none of "
                    "its statistics. Give it the environment without that, or with fixed ones."
                )
            now, then = describe(self.spec), describe(trained_on)
            now, then = (now, then) if now != then else (repr(self.spec), repr(trained_on))
            raise InputError(f"{self.name} has {now}, but the run was trained on {then}.")

    def read_as(self, trained_on: Spec) -> None:
        """Before a reset: give observations as a policy for that spec knows them, or raise."""
        if trained_on.standardized and not self.spec.unmasked:  # the policy does that itself
            self.spec = dataclasses.replace(self.spec, standardized=True)
        if not self.pure and len(self.spec.parts) == len(trained_on.parts):
            places = {part.path: place for place, part in enumerate(trained_on.parts)}
            parts = sorted(self.spec.parts, key=lambda part: places.get(part.path, 0))
            if dataclasses.replace(self.spec, parts=tuple(parts)).same_spaces(trained_on):
                self._adopt(trained_on)  # a Dict's keys may come in another order
        self.check_spec(trained_on)
        self._adopt(trained_on)

    def _adopt(self, spec: Spec) -> None:
        self.spec = dataclasses.replace(spec, goals=self.spec.goals)  # which no file can hold

    def close(self) -> None:
        """Free the simulators and end their processes."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self.num_envs} × {self.name} on {self.simulator}>"


def as_picture(frame: Any, name: str) -> np.ndarray:
    """What the environment `name` has drawn, as uint8 `[H, W, 3]`.

    It may be grey, have an alpha, have its channels first, or be floats up to 1 or up to 255.
    """
    picture = np.asarray(frame)
    if picture.ndim == 4 and len(picture):  # the frames since the last call, or a batch of one
        picture = picture[-1]
    picture = picture[..., None] if picture.ndim == 2 else picture
    if picture.ndim == 3 and picture.shape[-1] not in (1, 3, 4):
        picture = np.moveaxis(picture, 0, -1)
    shaped = picture.ndim == 3 and picture.size and picture.shape[-1] in (1, 3, 4)
    if not (shaped and picture.dtype.kind in "biuf"):
        raise InputError(f"{name} cannot be drawn: its render gave no [H, W, 3] image.")
    picture = np.repeat(picture, 3, -1) if picture.shape[-1] == 1 else picture[..., :3]
    if picture.dtype == np.uint8:
        return picture.copy()
    least, most = float(picture.min()), float(picture.max())
    scale = 255 if picture.dtype.kind in "bf" and most <= 1.5 else 1
    if not -0.05 * 255 <= least * scale <= most * scale <= (1.5 if scale > 1 else 1.05) * 255:
        raise InputError(
            f"{name} cannot be drawn: its render gave {picture.dtype} values from {least:g} to "
            f"{most:g}. They should be from 0 to 255, or floats from 0 to 1."
        )
    return np.rint(picture.astype(np.float32) * scale).clip(0, 255).astype(np.uint8)
