"""The arrays of an observation, and which of them are images."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

NO_IMAGE = -1
ACHIEVED_GOAL, DESIRED_GOAL = "achieved_goal", "desired_goal"  # as in Gymnasium-Robotics

_LEAST_SIDE = 5


class Part(NamedTuple):
    """One array within an observation that is no plain `Box`.

    Attributes:
        path: The keys that lead to it through `Dict`s and `Tuple`s.
        pixels: Whether its values are from 0 to 255. Packed, they are from 0 to 1.
        choices: How many values each component can take, if they are discrete. Packed, each is
            one-hot.
        first: The least value of each such component.
        height_axis: `image_axis`, where that is not to be guessed from the shape.
    """

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    pixels: bool = False
    choices: tuple[int, ...] = ()
    first: tuple[int, ...] = ()
    height_axis: int | None = None

    @property
    def size(self) -> int:
        """Its columns in the packed observation."""
        return sum(self.choices) or math.prod(self.shape)

    @property
    def image_axis(self) -> int:
        """The axis of its height, which its width follows, or `NO_IMAGE`."""
        if self.height_axis is not None:
            return self.height_axis
        return NO_IMAGE if self.choices else guess_height_axis(self.shape, self.pixels)

    @property
    def side(self) -> int:
        """Its shorter side if it is an image, and otherwise 0."""
        axis = self.image_axis
        return 0 if axis == NO_IMAGE else min(self.shape[axis : axis + 2])

    @property
    def is_image(self) -> bool:
        """Whether it is one that is large enough to convolve."""
        return self.side >= _LEAST_SIDE

    @property
    def name(self) -> str:
        """As it would be indexed: `obs['image']`."""
        return "obs" + "".join(f"[{key!r}]" for key in self.path)


def columns(parts: tuple[Part, ...], key: str) -> slice:
    """Where the part of this key lies in a packed observation."""
    place = [part.path for part in parts].index((key,))
    start = sum(part.size for part in parts[:place])
    return slice(start, start + parts[place].size)


def outer_channels(shape: tuple[int, ...]) -> int:
    """The height's axis in `[H, W]`, or in three axes whose shorter outer one is channels."""
    return int(len(shape) == 3 and shape[0] < shape[-1])


def guess_height_axis(shape: tuple[int, ...], pixels: bool) -> int:
    """Height and width are neighbours, and the other axes are channels or frames.

    A matrix of floats is more often a list than a picture.
    """
    if len(shape) == 4:
        return max(range(3), key=lambda axis: min(shape[axis : axis + 2]))
    if len(shape) == 3:  # a board may have more planes than rows
        square = [axis for axis in (0, 1) if shape[axis] == shape[axis + 1] >= _LEAST_SIDE]
        return square[0] if square else outer_channels(shape)
    return 0 if len(shape) == 2 and pixels else NO_IMAGE


Array = jax.Array
PyTree = Any
Metrics = dict[str, Array]

MAX_STEPS = 2**31 - 1  # counters are int32; float32 would skip steps past 17 million
_NO_BOUND = 1e30  # the largest float32 often stands for infinity


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """All that an agent knows of an environment. Shapes are those of one environment.

    Attributes:
        obs_shape: The observation's shape.
        obs_dtype: `"uint8"` for values from 0 to 255, such as pixels; otherwise `"float32"`.
        frames: Above 1, the observation's first axis is a stack of this many frames, oldest
            first. It shifts by one each step and starts an episode as copies of the first frame.
        parts: Unless the environment's observation is a `Box`, what is packed, side by side, into
            the vector that agents see.
        discrete: Whether actions are integers.
        action_shape: `()` for a single discrete choice.
        action_low: The least value of each component of the action, flattened.
        action_high: The greatest value of each component, inclusive.
        height_axis: Of an image, the axis of its height, which its width follows; −1 for no image.
            By default it is guessed from the shape.
        unmasked: With an action mask, the spec without it. See `purerl.masks`.
        standardized: Whether the environment leaves it to the agent to standardise observations,
            in place of a `NormalizeObservation` wrapper.
        goals: Of a task with goals, from achieved and desired ones `[..., G]` to the rewards and
            terminations `[...]` that they give. It is traced.
    """

    obs_shape: tuple[int, ...]
    obs_dtype: str = "float32"
    frames: int = 1
    parts: tuple[Part, ...] = ()
    discrete: bool
    action_shape: tuple[int, ...] = ()
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]
    height_axis: int | None = None
    unmasked: "Spec | None" = None
    standardized: bool = False
    goals: Callable[[Array, Array], tuple[Array, Array]] | None = None

    @classmethod
    def with_choices(cls, actions: int, **observation: Any) -> "Spec":
        """The spec of a task with one choice among `actions` at each step."""
        return cls(discrete=True, action_low=(0,), action_high=(actions - 1,), **observation)

    @property
    def choices(self) -> tuple[int, ...]:
        """How many values each component of a discrete action can take."""
        bounds = zip(self.action_low, self.action_high, strict=True)
        return tuple(int(high - low) + 1 for low, high in bounds)

    @property
    def action_dtype(self) -> np.dtype:
        """The type of an action of any shape: int32 or float32."""
        return np.dtype(np.int32 if self.discrete else np.float32)

    @property
    def action_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest action, each of `action_shape`."""
        bounds = np.array([self.action_low, self.action_high], self.action_dtype)
        low, high = bounds.reshape(2, *self.action_shape)
        return low, high

    @property
    def bounded(self) -> np.ndarray:
        """Whether each component of an action has two finite bounds, as `action_shape`."""
        return np.asarray((np.abs(self.action_bounds) < _NO_BOUND).all(axis=0))

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The shape of one frame of a stack, or else of the observation."""
        return self.obs_shape[1:] if self.frames > 1 else self.obs_shape

    @property
    def seen(self) -> "Spec":
        """That of what a network sees, which is the observation without any action mask."""
        return self.unmasked or self

    @property
    def layout(self) -> tuple[Part, ...]:
        """The `parts` that a network sees, or a plain `Box` as one."""
        seen, pixels = self.seen, self.obs_dtype == "uint8"
        return seen.parts or (Part((), seen.obs_shape, pixels, height_axis=seen.height_axis),)

    def same_spaces(self, other: "Spec") -> bool:
        """Whether the two are equal, but for which axes are taken for an image's."""
        if self.unmasked and other.unmasked:
            return self.unmasked.same_spaces(other.unmasked)
        parts = [[part._replace(height_axis=None) for part in s.parts] for s in (self, other)]
        blank: Any = {"parts": (), "height_axis": None, "goals": None}
        rest = [dataclasses.replace(spec, **blank) for spec in (self, other)]
        return parts[0] == parts[1] and rest[0] == rest[1]

    @property
    def has_images(self) -> bool:
        """Whether the observation, or a part of it, is an image."""
        return any(part.is_image for part in self.layout)

    def blank_obs(self) -> Array:
        """Zeros `[1, *obs_shape]`, to initialise a network with."""
        return jnp.zeros((1, *self.obs_shape), self.obs_dtype)

    def newest_frame(self, obs: Any) -> Any:
        """`[..., *obs_shape]` → `[..., *frame_shape]`."""
        if self.frames == 1:
            return obs
        return obs[(..., -1, *[slice(None)] * len(self.frame_shape))]

    def push_frame(self, obs: Array, frame: Array, restart: Array) -> Array:
        """The observations `[B, ...]` that follow `obs`; `restart [B]` marks new episodes."""
        return frame if self.frames == 1 else pushed(obs, frame, restart)

    def to_env(self, action: Array) -> Array:
        """A policy's actions as the environment takes them, always within its bounds.

        Policies count discrete actions from 0 and give continuous ones in [−1, 1]. A component
        with an infinite bound is not rescaled.
        """
        low, high = self.action_bounds
        if self.discrete:
            return self.clip(action + low)
        low, high = np.where(self.bounded, low, -1), np.where(self.bounded, high, 1)
        return self.clip((low / 2 + high / 2) + (high / 2 - low / 2) * action)

    def clip(self, action: Array) -> Array:
        """Force an environment's actions `[B, ...]` into its bounds; NaN is taken as 0."""
        return jnp.clip(jnp.nan_to_num(action), *self.action_bounds).astype(self.action_dtype)


class TimeStep(NamedTuple):
    """What a batch of environments returns from one call. Each array is `[B, ...]`.

    The call after `last` ignores its action and returns the next episode's first observation,
    with reward 0 and discount 1. That reset step is no transition.

    Attributes:
        obs: The observation; at `last`, the episode's final one.
        reward: The reward to learn from.
        discount: 0 where the future is worth nothing (termination, a lost life) and 1
            otherwise, also at a time limit.
        last: Whether `obs` ends its episode, for whatever reason.
        info: Further arrays, as float32: the keys chosen with `info`, Atari's unclipped
            `raw_reward`, and `is_success`, which is −1 where a Gymnasium environment does not say.
    """

    obs: Array
    reward: Array
    discount: Array
    last: Array
    info: dict[str, Array]

    @property
    def raw_reward(self) -> Array:
        """The rewards `[B]` that count toward the reported score."""
        return self.info.get("raw_reward", self.reward)


class Transitions(NamedTuple):
    """A rollout as `[T, B, ...]` arrays, where row t describes transition t.

    `discount` does not include γ. `last` marks a transition that ends its episode, and `valid`
    is false at reset steps, whose other fields mean nothing.
    """

    obs: Array
    action: Array
    reward: Array
    discount: Array
    next_obs: Array
    last: Array
    valid: Array
    extras: PyTree


class Rollout(NamedTuple):
    """T steps of B environments, time-major. Its last time step is the next rollout's first.

    Attributes:
        timesteps: `[T + 1, B, ...]`.
        action: `[T, B, ...]`, as the policy gave it; `action[t]` answers `timesteps.obs[t]`.
        extras: `[T, B, ...]`, whatever else the agent's `act` returned.
        memory: `[B, ...]`, the policy's memory before its first action.
    """

    timesteps: TimeStep
    action: Array
    extras: PyTree = None
    memory: PyTree = None

    @property
    def steps(self) -> int:
        """T × B."""
        return self.action.shape[0] * self.action.shape[1]

    def transitions(self) -> Transitions:
        """The same steps as `[T, B, ...]` arrays, with a row for each transition."""
        steps = self.timesteps
        return Transitions(
            obs=steps.obs[:-1],
            action=self.action,
            reward=steps.reward[1:],
            discount=steps.discount[1:],
            next_obs=steps.obs[1:],
            last=steps.last[1:],
            valid=~steps.last[:-1],
            extras=self.extras,
        )


class Batch(NamedTuple):
    """Transitions to learn from off-policy. Each array is `[N, ...]`.

    The target of a row is `reward + discount * value(next_obs)`.

    Attributes:
        reward: The discounted sum of up to n rewards.
        discount: Includes γ for each of those steps; 0 after a termination.
        weight: Importance weights, or None for all 1.
        valid: Which rows count, or None for all.
        indices: Where each row lies in the replay, to update its priority.
    """

    obs: Array
    action: Array
    reward: Array
    discount: Array
    next_obs: Array
    weight: Array | None = None
    valid: Array | None = None
    indices: Array | None = None


class PolicyBatch(NamedTuple):
    """Transitions to learn from on-policy. Each array is `[N, ...]`.

    Attributes:
        action: As it was sampled, before any clipping.
        log_prob: Of that action, under the policy that took it.
        value: Of `obs`, as estimated at that time.
        target: What the value should have been.
        valid: Which rows count, or None for all.
        memory: A recurrent policy's, `[B, ...]`, before the first row. The rows are then T steps
            of B environments in order of time, and one that is not valid ends an episode.
        proximal_log_prob: Of the action, under the policy that the updates start from. None
            where that policy took it, as it does without a lag.
    """

    obs: Array
    action: Array
    log_prob: Array
    value: Array
    advantage: Array
    target: Array
    valid: Array | None = None
    memory: PyTree = None
    proximal_log_prob: Array | None = None


def pushed(stack: Array, frame: Array, restart: Array) -> Array:
    """Stacks `[B, K, ...]` one frame `[B, ...]` on, or copies of that frame where `restart [B]`."""
    shifted = jnp.concatenate([stack[:, 1:], frame[:, None]], axis=1)
    return where_rows(restart, jnp.broadcast_to(frame[:, None], stack.shape), shifted)


def where_rows(mask: Array, chosen: PyTree, other: PyTree) -> PyTree:
    """Leaf by leaf, `chosen` where `mask` and `other` elsewhere. `mask` spans the leading axes."""

    def select(a: Array, b: Array) -> Array:
        return jnp.where(jnp.reshape(mask, mask.shape + (1,) * (b.ndim - mask.ndim)), a, b)

    return jax.tree.map(select, chosen, other)
