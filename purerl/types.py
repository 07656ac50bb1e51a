"""The data types that environments, agents and loops exchange: specs, time steps and batches."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

NO_IMAGE = -1
ACHIEVED_GOAL, DESIRED_GOAL = "achieved_goal", "desired_goal"  # as in Gymnasium-Robotics
PLAYER = "agent"  # the part of an observation that says which of several agents it is for

_MIN_IMAGE_SIDE = 5


class Part(NamedTuple):
    """One array within a structured observation, such as an entry of a `Dict` space.

    Agents see all parts flattened and concatenated into one vector, the packed observation.

    Attributes:
        path: The keys that lead to it through `Dict`s and `Tuple`s.
        pixels: Whether its values are from 0 to 255. Packing scales them to [0, 1].
        choices: How many values each component can take, if discrete. Packing makes each one-hot.
        first: The smallest value of each discrete component.
        height_axis: The axis of an image's height, or None to guess that axis from the shape.
        is_set: Whether its rows are things in any order. The first column is 0 for padding.
        critic_only: Whether it is hidden from the policy.
        things: For a `Sequence` of anything but a `Box`, the parts of one thing, as plain tuples.
        stacked: Whether that `Sequence` gives each of those parts as one array for all its things.
    """

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    pixels: bool = False
    choices: tuple[int, ...] = ()
    first: tuple[int, ...] = ()
    height_axis: int | None = None
    is_set: bool = False
    critic_only: bool = False
    things: tuple[tuple[Any, ...], ...] = ()
    stacked: bool = False

    @property
    def size(self) -> int:
        """The number of columns that this part takes up in the packed observation."""
        return sum(self.choices) or math.prod(self.shape)

    @property
    def image_axis(self) -> int:
        """The axis of the image's height, with the width on the next axis, or `NO_IMAGE`."""
        if self.height_axis is not None:
            return self.height_axis
        return NO_IMAGE if self.choices else guess_height_axis(self.shape, self.pixels)

    @property
    def side(self) -> int:
        """The length of the image's shorter side, or 0 if this part is not an image."""
        axis = self.image_axis
        return 0 if axis == NO_IMAGE else min(self.shape[axis : axis + 2])

    @property
    def is_image(self) -> bool:
        """Whether this part is an image that is large enough for convolutions."""
        return self.side >= _MIN_IMAGE_SIDE

    @property
    def name(self) -> str:
        """The expression that selects this part of an observation, such as `obs['image']`."""
        return "obs" + "".join(f"[{key!r}]" for key in self.path)


class Player(NamedTuple):
    """One of a game's several agents.

    Attributes:
        actions: If its actions are padded to fit the others', the number of its own choices or
            continuous components.
        observations: If its observation is padded, the number of its own components.
        has_mask: Whether the game says which of its actions are legal.
    """

    name: str
    actions: int | None = None
    observations: int | None = None
    has_mask: bool = False

    @property
    def group(self) -> str:
        """Its name without any number at the end."""
        return re.sub(r"[_ -]?\d+$", "", self.name)


def part_slices(parts: tuple[Part, ...]) -> Iterator[tuple[Part, slice]]:
    """Yield each part with the slice of a packed observation that holds it."""
    start = 0
    for part in parts:
        yield part, slice(start, start := start + part.size)


def columns(parts: tuple[Part, ...], key: str) -> slice:
    """Return the slice of a packed observation that holds the part with this top-level key."""
    return {part.path: at for part, at in part_slices(parts)}[key,]


def outer_channels(shape: tuple[int, ...]) -> int:
    """Return an image's height axis: 1 if its shape looks like `[C, H, W]`, and otherwise 0."""
    return int(len(shape) == 3 and shape[0] < shape[-1])


def guess_height_axis(shape: tuple[int, ...], pixels: bool) -> int:
    """Guess which axis of `shape` is an image's height. Return `NO_IMAGE` if there is no image.

    The width is on the next axis, and the other axes are channels or frames. A 2-D array counts as
    an image only if it holds `pixels`, since a matrix of floats is more often a table.
    """
    if len(shape) == 4:
        return max(range(3), key=lambda axis: min(shape[axis : axis + 2]))
    if len(shape) == 3:  # a board may have more planes than rows
        square = [axis for axis in (0, 1) if shape[axis] == shape[axis + 1] >= _MIN_IMAGE_SIDE]
        return square[0] if square else outer_channels(shape)
    return 0 if len(shape) == 2 and pixels else NO_IMAGE


Array = jax.Array
PyTree = Any
Metrics = dict[str, Array]

MAX_STEPS = 2**31 - 1  # counters are int32; float32 would skip steps past 17 million
_NO_BOUND = 1e30  # the largest float32 often stands for infinity


@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """An environment's observation and action spaces, which is all that an agent knows of it.

    Shapes have no batch axis.

    Attributes:
        obs_shape: The observation's shape.
        obs_dtype: `"uint8"` for values from 0 to 255, such as pixels; otherwise `"float32"`.
        frames: Above 1, the observation's first axis is a stack of this many frames, oldest
            first. It shifts by one each step and starts an episode as copies of the first frame.
        parts: The arrays that are packed into the vector that agents see. Empty if the
            environment's observation is a plain `Box`.
        discrete: Whether actions are integers. Mixed ones are floats, some of them whole.
        action_shape: `()` for a single discrete choice.
        action_low: The least value of each component of the action, flattened.
        action_high: The greatest value of each component, inclusive.
        action_parts: The arrays of a `Dict` or `Tuple` action, which is packed into one vector.
            The discrete ones come first, as numbers and not one-hot.
        players: The agents of a game that has several. Each has a row of the batch, in this order.
        source: If the observations are a recurrent encoder's features, the spec of its input.
        height_axis: The axis of an image's height, with the width on the next axis; −1 for no
            image. By default it is guessed from the shape.
        unmasked: The spec without the action mask, if there is a mask. See `purerl.masks`.
        standardized: Whether the agent must standardise observations, in place of the environment's
            `NormalizeObservation` wrapper.
        goals: For a goal-conditioned task, a traceable function from achieved and desired goals
            `[..., G]` to rewards and terminations `[...]`.

    Examples:
        >>> spec = purerl.Spec(obs_shape=(3,), discrete=False, action_low=(0,), action_high=(10,))
        >>> spec.to_env(np.array([-1.0, 0.0, 1.0])).tolist()
        [0.0, 5.0, 10.0]
    """

    obs_shape: tuple[int, ...]
    obs_dtype: str = "float32"
    frames: int = 1
    parts: tuple[Part, ...] = ()
    discrete: bool
    action_shape: tuple[int, ...] = ()
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]
    action_parts: tuple[Part, ...] = ()
    players: tuple[Player, ...] = ()
    source: "Spec | None" = None
    height_axis: int | None = None
    unmasked: "Spec | None" = None
    standardized: bool = False
    goals: Callable[[Array, Array], tuple[Array, Array]] | None = None

    @classmethod
    def with_choices(cls, actions: int, **observation: Any) -> "Spec":
        """Return the spec of a task with a single discrete action, which has `actions` values."""
        return cls(discrete=True, action_low=(0,), action_high=(actions - 1,), **observation)

    @property
    def choices(self) -> tuple[int, ...]:
        """How many values each discrete component of an action can take."""
        if not self.discrete:
            return tuple(count for part in self.action_parts for count in part.choices)
        bounds = zip(self.action_low, self.action_high, strict=True)
        return tuple(int(high - low) + 1 for low, high in bounds)

    @property
    def mixed(self) -> bool:
        """Whether an action has both discrete and continuous components."""
        return not self.discrete and bool(self.choices)

    @property
    def rows_per_game(self) -> int:
        """The rows of a batch that one environment takes: one for each of its agents."""
        return len(self.players) or 1

    @property
    def for_policy(self) -> "Spec":
        """This spec without the parts that only a critic sees."""
        parts = tuple(part for part in self.parts if not part.critic_only)
        if parts == self.parts:
            return self
        return dataclasses.replace(self, parts=parts, obs_shape=(sum(x.size for x in parts),))

    @property
    def action_dtype(self) -> np.dtype:
        """The dtype of actions: int32 if they are discrete, and otherwise float32."""
        return np.dtype(np.int32 if self.discrete else np.float32)

    @property
    def action_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper bound of an action, each of shape `action_shape`."""
        bounds = np.array([self.action_low, self.action_high], self.action_dtype)
        low, high = bounds.reshape(2, *self.action_shape)
        return low, high

    @property
    def bounded(self) -> np.ndarray:
        """Whether each action component has two finite bounds, in the shape `action_shape`."""
        return np.asarray((np.abs(self.action_bounds) < _NO_BOUND).all(axis=0))

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The shape of one frame of a frame stack, or `obs_shape` if frames are not stacked."""
        return self.obs_shape[1:] if self.frames > 1 else self.obs_shape

    @property
    def seen(self) -> "Spec":
        """The spec of the network's input, which is the observation without any action mask."""
        return self.unmasked or self

    @property
    def layout(self) -> tuple[Part, ...]:
        """The `parts` of the network's input. A plain `Box` observation gives a single part."""
        seen, pixels = self.seen, self.obs_dtype == "uint8"
        return seen.parts or (Part((), seen.obs_shape, pixels, height_axis=seen.height_axis),)

    def same_spaces(self, other: "Spec") -> bool:
        """Return whether two specs are equal, ignoring height axes and goal functions."""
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

    @property
    def has_sets(self) -> bool:
        """Whether the observation, or a part of it, is a set of things."""
        return any(part.is_set for part in self.layout)

    def by_game(self, timestep: "TimeStep") -> "TimeStep":
        """Reduce time steps `[..., B, ...]` to one row for each game, to count and score episodes.

        A game is over once all of its agents are. Its `raw_reward` and `info` are in every row.
        """
        if not self.players:
            return timestep
        *lead, _ = timestep.last.shape
        first = (*[slice(None)] * len(lead), slice(None, None, len(self.players)))
        over = timestep.last.reshape(*lead, -1, len(self.players)).all(axis=-1)
        return jax.tree.map(lambda rows: rows[first], timestep)._replace(last=over)

    def blank_obs(self) -> Array:
        """Return an all-zero observation `[1, *obs_shape]`, for initialising a network."""
        return jnp.zeros((1, *self.obs_shape), self.obs_dtype)

    def newest_frame(self, obs: Any) -> Any:
        """Return the newest frame `[..., *frame_shape]` of observations `[..., *obs_shape]`."""
        if self.frames == 1:
            return obs
        return obs[(..., -1, *[slice(None)] * len(self.frame_shape))]

    def push_frame(self, obs: Array, frame: Array, restart: Array) -> Array:
        """Return the frame stacks `obs [B, ...]` with the oldest frame dropped and `frame` added.

        Where `restart [B]` marks a new episode, the whole stack is filled with `frame`. If frames
        are not stacked, the result is just `frame`.
        """
        return frame if self.frames == 1 else push_frames(obs, frame, restart)

    def to_env(self, action: Array) -> Array:
        """Convert a policy's actions `[B, ...]` to the environment's range, and clip them to it.

        Policies count discrete actions from 0 and give continuous ones in [−1, 1]. A component
        with an infinite bound is not rescaled.
        """
        low, high = self.action_bounds
        if self.discrete:
            return self.clip(action + low)
        low, high = np.where(self.bounded, low, -1), np.where(self.bounded, high, 1)
        scaled = (low / 2 + high / 2) + (high / 2 - low / 2) * action
        if self.mixed:
            scaled = jnp.where(np.arange(len(low)) < len(self.choices), action + low, scaled)
        return self.clip(scaled)

    def clip(self, action: Array) -> Array:
        """Clip actions `[B, ...]` to the environment's bounds, after replacing NaN with 0."""
        return jnp.clip(jnp.nan_to_num(action), *self.action_bounds).astype(self.action_dtype)


class TimeStep(NamedTuple):
    """The result of one reset or step of a batch of environments. Each array is `[B, ...]`.

    The call after `last` ignores its action and returns the next episode's first observation,
    with reward 0 and discount 1. That reset step is not a transition. One of several agents stays
    `last` from when it leaves until its game starts again.

    Attributes:
        obs: The observation; at `last`, the episode's final one.
        reward: The reward to learn from.
        discount: 0 where no future reward counts (termination, a lost life), and otherwise 1, even
            at a time limit.
        last: Whether `obs` ends its episode, for whatever reason.
        info: Further arrays, as float32: the keys chosen with `info`, Atari's unclipped
            `raw_reward`, and `is_success`, which is −1 where a Gymnasium environment omits it.

    Examples:
        >>> step = purerl.TimeStep(np.zeros((1, 4)), np.ones(1), np.ones(1), np.array([True]), {})
        >>> (step.last & (step.discount > 0)).tolist()  # truncated, not terminated
        [True]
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
        action: `[T, B, ...]`, the policy's output; `action[t]` is taken on `timesteps.obs[t]`.
        extras: `[T, B, ...]`, whatever else the agent's `act` returned.
        memory: `[B, ...]`, the policy's recurrent state before its first action.

    Examples:
        >>> ones, last = np.ones((3, 1)), np.array([[False], [True], [False]])
        >>> rollout = purerl.Rollout(purerl.TimeStep(ones, ones, ones, last, {}), action=ones[:2])
        >>> rollout.transitions().valid.tolist()  # the second step is a reset
        [[True], [False]]
    """

    timesteps: TimeStep
    action: Array
    extras: PyTree = None
    memory: PyTree = None

    @property
    def steps(self) -> int:
        """The number of environment steps in the rollout, T × B."""
        return self.action.shape[0] * self.action.shape[1]

    def transitions(self) -> Transitions:
        """Return the rollout as `[T, B, ...]` arrays, with one row for each transition."""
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


class History(NamedTuple):
    """The steps around a batch of sequences, from which a recurrent encoder computes features.

    Attributes:
        obs: `[T * B, ...]`, in time order.
        memory: The recurrent state `[B, ...]` before the first step.
        valid: `[T * B]`, false for a row after which that state is reset.
    """

    obs: Array
    memory: PyTree
    valid: Array


class Batch(NamedTuple):
    """A batch of transitions for off-policy learning. Each array is `[N, ...]`.

    The target of a row is `reward + discount * value(next_obs)`.

    Attributes:
        reward: The discounted sum of up to n rewards.
        discount: Includes γ for each of those steps; 0 after a termination.
        weight: Importance weights, or None for all 1.
        valid: Which rows count, or None for all.
        indices: Each row's index in the replay buffer, for updating its priority.
        history: If the rows are sequences in time order, the steps around them.

    Examples:
        >>> obs, ones = np.zeros((2, 4)), np.ones(2)
        >>> batch = purerl.Batch(obs, np.array([0, 1]), ones, np.array([0.9, 0.0]), next_obs=obs)
        >>> (batch.reward + batch.discount * 10).tolist()  # the targets, if next values are 10
        [10.0, 1.0]
    """

    obs: Array
    action: Array
    reward: Array
    discount: Array
    next_obs: Array
    weight: Array | None = None
    valid: Array | None = None
    indices: Array | None = None
    history: Any = None


class PolicyBatch(NamedTuple):
    """A batch of transitions for on-policy learning. Each array is `[N, ...]`.

    Attributes:
        action: The action as it was sampled, before any clipping.
        log_prob: The action's log-probability under the policy that took it.
        value: The value of `obs`, as estimated when the action was taken.
        target: The regression target for the value function.
        valid: Which rows count, or None for all.
        memory: The recurrent state `[B, ...]` before the first row, if there is one. The rows are
            then T steps of B environments in time order, and an invalid row ends an episode.
        proximal_log_prob: The action's log-probability under the policy that the updates start
            from. None if that policy took the action, as it does when acting does not lag learning.

    Examples:
        >>> obs, action, ones = np.zeros((2, 4)), np.array([0, 1]), np.ones(2)
        >>> batch = purerl.PolicyBatch(obs, action, -ones, ones, advantage=ones, target=2 * ones)
        >>> float(purerl.losses.policy_gradient_loss(batch.log_prob, batch.advantage))
        1.0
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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Dataset:
    """Logged episodes, one after another, as R time steps. `read_data` makes one from a file.

    An episode has one more row than it has steps, for the observation that ends it. If its first
    stack is not made of copies, it also starts with a row for each of the older frames.

    Attributes:
        frame: `[R, *spec.frame_shape]`, each observation, or the newest frame of its stack.
        action: `[R, ...]`, the action taken on it, in a policy's units.
        reward: `[R]`, the reward that came with it. It, `discount` and `last` are a `TimeStep`'s.
        trained_on: `[R]`, whether a transition starts there that may be drawn.
        held_out: `[H]`, rows of the episodes that are not trained on, to measure a loss on.
        steps: The number of transitions, with those that are held out.
        only_for_cloning: Whether it was read for behaviour cloning. Its rewards, and the
            observations that end its episodes, may then be placeholders.
    """

    frame: Any
    action: Any
    reward: Any
    discount: Any
    last: Any
    trained_on: Any
    held_out: Any
    spec: Spec = dataclasses.field(metadata={"static": True})
    name: str = dataclasses.field(metadata={"static": True})
    steps: int = dataclasses.field(metadata={"static": True})
    only_for_cloning: bool = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"<{self.steps:,} steps in {int(np.sum(self.last)):,} episodes from {self.name}>"


def push_frames(stack: Array, frame: Array, restart: Array) -> Array:
    """Shift `frame [B, ...]` into frame stacks `[B, K, ...]`, filling those that `restart [B]`."""
    shifted = jnp.concatenate([stack[:, 1:], frame[:, None]], axis=1)
    return where_rows(restart, jnp.broadcast_to(frame[:, None], stack.shape), shifted)


def where_rows(mask: Array, chosen: PyTree, other: PyTree) -> PyTree:
    """Select `chosen` where `mask` is true and `other` elsewhere, along each leaf's first axes."""

    def select(a: Array, b: Array) -> Array:
        return jnp.where(jnp.reshape(mask, mask.shape + (1,) * (b.ndim - mask.ndim)), a, b)

    return jax.tree.map(select, chosen, other)
