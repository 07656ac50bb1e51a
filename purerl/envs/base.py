"""`Env`, the interface of a batch of environments, and the conversion of rendered frames."""

import contextlib
import dataclasses
import functools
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
    """A batch of `num_envs` environments that step together and reset as `TimeStep` describes.

    Attributes:
        simulator: A description of the backend, such as `"envpool"`.
        pure: Whether all state is in the state pytree, so that `reset` and `step` work under `vmap`
            and can be repeated. Other environments are stepped as a side effect.
        cheap: Whether a compiled step is fast enough for the fused loop to be the best choice.
        in_python: Whether the simulator is Python code, which may use JAX or need the main thread.
            The fused loop is then the best choice wherever it can use the relay.
        is_twin: Whether this is a copy in JAX of a simulator, on which scores are not taken.
        time_limited: Whether every episode is known to end.
        time_limit: The most steps in an episode, if that is known.
        groups: The number of equal parts of the batch that `send_group` can step separately.
        rows: The environments that this process runs, if other hosts run the rest.
        fps: The steps per second at which a video plays at natural speed.
        recipe: The arguments of `make` that rebuild this batch, as evaluation needs.
        info: The requested keys of `TimeStep.info`, and `is_success`.
        parameters: The values of the `parameters` given to `make`, with which `reset` starts.
        resets_for_parameters: Whether new ones take effect only with a `reset`.
        team: If each environment is a whole game of several agents, their `Team`.
        in_training: Whether a `Trainer` has episodes under way in the simulator.
        vet: An optional check of each time step of the `core`, such as for a mask with no legal
            action. The fused loop calls it from Python, since compiled code cannot raise.
        failure: The exception of a step inside a compiled program, of which JAX keeps only the
            text.

    Examples:
        >>> env: purerl.envs.Env = purerl.envs.make("purerl/CartPole-v1", num_envs=2)
        >>> state, timestep = env.reset(jax.random.key(0))
        >>> timestep.obs.shape, env.action_names()
        ((2, 4), ('LEFT', 'RIGHT'))
    """

    name: str
    spec: Spec
    num_envs: int
    simulator: str
    pure: bool = False
    cheap: bool = False
    in_python: bool = False
    is_twin: bool = False
    time_limited: bool = True
    time_limit: int | None = None
    groups: int = 1
    rows: range | None = None
    fps: float = 30
    recipe: Mapping[str, Any] | None = None
    info: Mapping[str, Entry] = MappingProxyType({})
    parameters: Mapping[str, Any] = MappingProxyType({})
    resets_for_parameters: bool = False
    team: Any = None
    in_training: bool = False
    vet: Callable[[TimeStep], object] | None = None
    failure: BaseException | None = None

    @property
    def core(self) -> "Env":
        """The innermost batch, without any of purerl's wrappers."""
        return self

    @property
    def gives_success(self) -> bool:
        """Whether `info` has had `is_success`. Gymnasium may give it only as an episode ends."""
        return SUCCESS in self.info

    @property
    def never_given(self) -> set[str]:
        """The requested keys of `info` that no step has provided so far; by default none."""
        return set()

    @property
    def logged(self) -> dict[str, str]:
        """The logged keys of `info`, each with its reduction over an episode: sum or last."""
        return {key: entry.how for key, entry in self.info.items() if entry.how}

    def reset(self, key: Array) -> tuple[PyTree, TimeStep]:
        """Reset every environment, seeded from `key`, and return the state and first time step."""
        raise NotImplementedError

    def step(self, state: PyTree, action: Array) -> tuple[PyTree, TimeStep]:
        """Apply actions `[B, ...]` in the environment's units, and return the state and time step.

        It works both inside and outside `jit`.
        """
        raise NotImplementedError

    def send(self, state: PyTree, action: Array) -> Wait:
        """Start a step on actions `[B, ...]`, and return the function that waits for its result."""
        raise NotImplementedError

    def send_group(self, state: PyTree, group: int, action: Array) -> Wait:
        """Like `send`, but step only one of the `groups`, on actions `[B / groups, ...]`."""
        raise NotImplementedError

    def set_parameters(self, state: PyTree, values: Mapping[str, Any]) -> PyTree:
        """Change some of the `parameters`, from each environment's next episode on.

        It returns `state`, which may be None, with the change in it. The base has none, and raises.
        """
        raise InputError(f"env_parameters: {self.name} has none on {self.simulator}.")

    def rewards_to_learn(self, raw: np.ndarray) -> np.ndarray:
        """Return the `reward [N]` that comes with each `raw_reward [N]`; by default the same.

        It raises an `InputError` if the one does not follow from the other.
        """
        return raw

    def for_evaluation(self) -> contextlib.AbstractContextManager["Env"]:
        """Provide equivalent environments that can be reset without disturbing a `Trainer`.

        By default the context gives this batch itself.
        """
        return contextlib.nullcontext(self)

    def can_relay(self) -> bool:
        """Return whether a program that is made now can call the simulator through the relay."""
        return False

    def refuse_changes(self) -> None:
        """Raise an `InputError` if a compiled-in attribute has changed. The base does nothing."""

    def render(self, state: PyTree) -> np.ndarray:
        """Draw the first environment as uint8 `[H, W, 3]`. It needs `make(..., render=True)`.

        Subclasses implement it. The base always raises an `InputError`.
        """
        raise InputError(f"{self.name} cannot be drawn.")

    def action_names(self) -> tuple[str, ...]:
        """Return the name of each discrete action, which by default is its number."""
        first = int(self.spec.action_low[0])
        return tuple(str(first + i) for i in range(self.spec.choices[0]))

    def check_spec(self, trained_on: Spec) -> None:
        """Raise an `InputError` unless the spaces match those that a policy was trained on."""
        if not self.spec.same_spaces(trained_on):
            if self.spec.seen.standardized and not trained_on.seen.standardized:
                raise InputError(
                    f"{self.name} is wrapped in NormalizeObservation, but the policy has none of "
                    "its statistics. Give it the environment without that, or with fixed ones."
                )
            now, then = describe(self.spec), describe(trained_on)
            now, then = (now, then) if now != then else (repr(self.spec), repr(trained_on))
            raise InputError(f"{self.name} has {now}, but the run was trained on {then}.")

    def adopt_spec(self, trained_on: Spec) -> None:
        """Replace `self.spec` with the spec that a policy was trained on, keeping this one's goals.

        Call it before `reset`. It takes over the order of parts and standardisation, and raises an
        `InputError` if the spaces differ otherwise.
        """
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
        self.spec = dataclasses.replace(spec, goals=self.spec.goals)  # a stored spec has no goals

    def close(self) -> None:
        """Free the simulators and end their processes. The base does nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{self.num_envs} × {self.name} on {self.simulator}>"

    @functools.cached_property
    def _action_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.spec.action_bounds

    def _check_shape(self, action: Any, groups: int = 1) -> None:
        rows = (len(self.rows or ()) or self.num_envs) // groups
        if action.shape != (shape := (rows, *self.spec.action_shape)):
            raise InputError(f"{self.name} takes actions of shape {shape}, not {action.shape}.")

    def _checked(self, action: np.ndarray, groups: int = 1) -> np.ndarray:
        """Return the actions for one of `groups` parts of the batch, continuous ones clipped.

        A wrong shape, a value that is not finite or a discrete one out of range raises
        `InputError`.
        """
        self._check_shape(action, groups)
        low, high = self._action_bounds
        safe = np.minimum(np.maximum(action, low), high)
        if not self.spec.discrete:
            if np.isfinite(safe).all():
                return safe
            raise InputError(f"{self.name} was given an action that is not finite.")
        if action.dtype.kind not in "iub" or (safe != action).any():
            raise InputError(f"{self.name} takes integers from {low} to {high}, not {action}.")
        return safe


def as_picture(frame: Any, name: str) -> np.ndarray:
    """Convert a frame that the environment `name` has rendered to uint8 `[H, W, 3]`.

    The frame may be grey, have an alpha channel, be channels-first, or be floats up to 1 or 255. Of
    several frames the last is taken. Any other shape or range raises an `InputError`.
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
