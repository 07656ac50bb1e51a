"""Convert Gymnasium spaces to a `Spec`, pack nested observations, and classify uint8 parts."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from purerl import masks
from purerl.envs.gymnasium.nested import (
    PaddedSet,
    action_leaves,
    is_continuous,
    is_pixels,
    leaves,
    nest,
    padded,
)
from purerl.errors import InputError, suggest
from purerl.types import Part, Spec, part_slices

_MOST_CHOICES = 1_000
_MOST_COLUMNS = 10_000_000


def spec_from_spaces(name: str, observation: Any, action: Any, frames: int = 1) -> Spec:
    """Return the `Spec` for an environment's Gymnasium observation and action spaces.

    `name` appears in error messages. `frames` is the number of frames in a stacked observation.
    Unsupported spaces, and empty or huge observations, raise an `InputError`.

    Examples:
        >>> from gymnasium.spaces import Box, Dict, Discrete
        >>> observation = Dict(position=Box(-1, 1, (2,)), room=Discrete(3))
        >>> purerl.envs.spec_from_spaces("Maze", observation, Discrete(4)).obs_shape
        (5,)
    """
    each = [(path, x, *_action_bounds(name, x)) for path, x in action_leaves(action)]
    if not each:
        raise InputError(f"{name} has empty actions, {action}.")
    low, high = ([x for leaf in each for x in np.ravel(leaf[side]).tolist()] for side in (2, 3))
    nested = isinstance(action, spaces.Dict | spaces.Tuple)
    parts = tuple(_parts(name, observation))
    if not sum(part.size for part in parts):
        raise InputError(f"{name} has empty observations, {observation}.")
    if (columns := sum(sum(part.choices) for part in parts)) > _MOST_COLUMNS:
        raise InputError(
            f"{name} has observations of {observation}, which take {columns:,} numbers as one-hot "
            "vectors. Describe the state by a Box of features."
        )
    plain = isinstance(observation, spaces.Box) and not parts[0].is_set
    return Spec(
        obs_shape=parts[0].shape if plain else (sum(part.size for part in parts),),
        obs_dtype="uint8" if plain and parts[0].pixels else "float32",
        frames=frames,
        parts=() if plain else parts,
        discrete=not any(is_continuous(leaf[1]) for leaf in each),
        action_shape=(len(low),) if nested else np.shape(each[0][2]),
        action_low=tuple(low),
        action_high=tuple(high),
        action_parts=tuple(
            Part(path, x.shape) if is_continuous(x) else _discrete_part(path, *bounds)
            for path, x, *bounds in (each if nested else ())
        ),
    )


def _action_bounds(name: str, action: Any) -> tuple[Any, Any]:
    if isinstance(action, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return _whole_bounds(action)
    if is_continuous(action):
        # envpool gives the smallest positive number and the largest where it means no bounds.
        limits = np.finfo(action.dtype)
        unset = (action.low == limits.tiny) & (action.high == limits.max)
        return np.where(unset, limits.min, action.low), action.high
    if isinstance(action, spaces.Box) and np.ptp([1.0 * action.low, action.high]) < _MOST_CHOICES:
        return action.low.astype(int), action.high.astype(int)
    raise InputError(
        f"{name} has actions of {action}. Supported are Discrete, MultiDiscrete, MultiBinary, a "
        f"Box of floats or of up to {_MOST_CHOICES:,} whole numbers, and a Dict or Tuple of them."
    )


def with_critic_only(spec: Spec, keys: Sequence[str], name: str) -> Spec:
    """Return `spec` with the parts under these keys of a `Dict` hidden from the policy."""
    known = {str(part.path[0]) for part in spec.parts if part.path}
    for key in set(keys) - known:
        hint = suggest(key, known) if known else " Its observation is no Dict."
        raise InputError(f"critic_only: {name} has no part '{key}'.{hint}")
    if known <= set(keys):
        raise InputError("critic_only: that would leave the policy nothing to see.")
    parts = tuple(part._replace(critic_only=str(part.path[0]) in keys) for part in spec.parts)
    return dataclasses.replace(spec, parts=parts)


def with_blank_critic_parts(spec: Spec, packed: Any) -> Any:
    """Turn packed observations `[B, ...]` of `spec.for_policy` into `spec`'s, by adding zeros."""
    xp: Any = jnp if isinstance(packed, jax.Array) else np
    seen = iter(part_columns(spec.for_policy, packed))
    blank = functools.partial(xp.zeros, dtype=packed.dtype)
    return xp.hstack(
        [blank((len(packed), x.size)) if x.critic_only else next(seen) for x in spec.parts]
    )


def unpack_action(spec: Spec, packed: Any) -> Any:
    """Split actions `[..., P]` in the environment's units into any `Dict` or `Tuple` they form."""
    entries, start = [], 0
    for part in spec.action_parts:
        values = packed[..., start : (start := start + math.prod(part.shape))]
        values = values.reshape(*packed.shape[:-1], *part.shape)
        entries.append((part.path, values.round().astype(np.int32) if part.choices else values))
    return nest(entries) if entries else packed


def pack_action(spec: Spec, action: Any) -> Any:
    """Undo `unpack_action` for a batch of actions. One that is an array already stays as it is."""
    if not (spec.action_parts and isinstance(action, Mapping | tuple)):
        return action
    whole: Any = action
    each = [functools.reduce(operator.getitem, part.path, whole) for part in spec.action_parts]
    xp: Any = jnp if any(isinstance(x, jax.Array) for x in each) else np
    return xp.hstack([xp.asarray(x, spec.action_dtype).reshape(len(x), -1) for x in each])


def describe(spec: Spec) -> str:
    """Return a one-line description of how a spec's observations and actions are interpreted."""
    hidden = " (for the critic)"
    parts = [f"{x.name} {_words(x)}{hidden * x.critic_only}" for x in spec.seen.parts]
    more = f" and {len(parts) - 6} more parts" if len(parts) > 6 else ""
    seen = "; ".join(parts[:6]) + more if parts else _words(spec.layout[0])
    seen += ", standardised by the agent for NormalizeObservation" * spec.seen.standardized
    count = len(spec.action_low)
    low, high = min(spec.action_low, default=0), max(spec.action_high, default=0)
    if spec.mixed:
        among = " and ".join(map(str, spec.choices[:8]))
        actions = f"one of {among}, with {count - len(spec.choices)} continuous"
    elif not spec.discrete:
        actions = f"{count} continuous, from {low:g} to {high:g}"
    elif count == 1:
        actions = f"one of {spec.choices[0]}" + (f", from {low}" if low else "")
    else:
        actions = f"{count} choices, among {', '.join(map(str, spec.choices[:8]))}"
    agents = f"; {len(spec.players)} agents" if spec.players else ""
    return f"observations: {seen}; actions: {actions}{', masked' if spec.unmasked else ''}{agents}"


def _words(part: Part) -> str:
    if part.is_set:
        return f"a set of up to {part.shape[0]} things, of {part.shape[1] - 1} numbers each"
    if part.choices:
        what = f"one of {part.size}" if len(part.choices) == 1 else f"{len(part.choices)} choices"
        return f"{what}, one-hot"
    scaled = ", divided by 255" if part.pixels else ""
    if not part.is_image:
        flat = f" {part.shape}, flattened" if len(part.shape) > 1 else ""
        return f"{part.size:,} number{'' if part.size == 1 else 's'}{flat}{scaled}"
    height, width = part.shape[part.image_axis :][:2]
    channels = part.size // (height * width)
    planes = f"{channels} channel{'' if channels == 1 else 's'}"
    return f"{part.shape} as a {height}×{width} image of {planes}{scaled}"


def pack(spec: Spec, obs: Any) -> Any:
    """Convert a batch of raw, possibly nested observations to one array `[B, *spec.obs_shape]`.

    The arrays may be NumPy's or JAX's. Only NumPy's are checked for discrete values out of range.
    """
    if not spec.parts:
        return obs if obs.dtype == spec.obs_dtype else obs.astype(spec.obs_dtype)
    columns = [pack_part(part, find_part(part, obs)) for part in spec.parts]
    if len({len(part) for part in columns}) > 1:
        raise InputError("The parts of the observations should all have the same number of rows.")
    return (jnp if isinstance(columns[0], jax.Array) else np).concatenate(columns, axis=-1)


def unpack(spec: Spec, packed: Any) -> Any:
    """Split packed observations `[B, ...]` into nested parts: float32, uint8 pixels or int32."""
    if not spec.parts:
        return packed
    pairs = zip(spec.parts, part_columns(spec, packed), strict=True)
    return nest([(part.path, unpack_part(part, values)) for part, values in pairs])


def part_columns(spec: Spec, packed: Any) -> list[Any]:
    """Split packed observations `[..., size]` into the columns of each part."""
    return [packed[..., at] for _, at in part_slices(spec.parts)]


def unpack_part(part: Part, values: Any) -> Any:
    """Decode one part's packed columns `[B, part.size]` to its values `[B, *part.shape]`."""
    if part.choices:
        xp: Any = jnp if isinstance(values, jax.Array) else np
        each = xp.split(values, np.cumsum(part.choices)[:-1], axis=-1)
        values = xp.stack([x.argmax(axis=-1) for x in each], axis=-1) + np.array(part.first)
        values = values.astype(np.int32)
    elif part.pixels:
        values = (values * 255).round().astype(np.uint8)
    return values.reshape(len(values), *part.shape)


def space_of(sample: Any) -> Any:
    """Infer a Gymnasium space of `Box`es from a sample observation. uint8 is taken for pixels."""
    if isinstance(sample, Mapping):
        return spaces.Dict({key: space_of(each) for key, each in sample.items()})
    if isinstance(sample, tuple):
        return spaces.Tuple(map(space_of, sample))
    sample = sample if hasattr(sample, "dtype") else np.asarray(sample)
    if sample.dtype == np.uint8:
        return spaces.Box(0, 255, sample.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, sample.shape)


def alike(one: Any, other: Any) -> bool:
    """Return whether two observations have the same structure, shapes and kinds of dtype."""

    def form(obs: Any) -> Any:
        return jax.tree.map(lambda x: (np.shape(x), np.asarray(x).dtype.kind), obs)

    return bool(form(one) == form(other))


def observation_space(spec: Spec) -> Any:
    """Return a Gymnasium space for what `unpack` gives, in which floats have no bounds."""

    def space(part: Part) -> Any:
        if not part.choices:
            return space_of(np.zeros(part.shape, np.uint8 if part.pixels else np.float32))
        sizes, first = (np.reshape(each, part.shape) for each in (part.choices, part.first))
        kind: Any = spaces.MultiDiscrete if part.shape else spaces.Discrete
        return kind(sizes[()], start=first[()])

    def nested(inner: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(inner, dict):
            return spaces.Dict([(key, nested(x, (*path, key))) for key, x in inner.items()])
        if isinstance(inner, tuple):
            return spaces.Tuple([nested(x, (*path, i)) for i, x in enumerate(inner)])
        return space(next(part for part in spec.layout if part.path == path))

    return nested(unpack(spec, np.zeros((1, *spec.obs_shape), spec.obs_dtype)), ())


def action_space(spec: Spec) -> Any:
    low, high = spec.action_bounds
    if not spec.discrete:
        return spaces.Box(low, high)
    if spec.action_shape:
        return spaces.MultiDiscrete(high - low + 1, start=low)
    return spaces.Discrete(spec.choices[0], start=int(low))


def random_actions(spec: Spec, count: int, random: np.random.Generator, legal: Any = None) -> Any:
    """Return uniformly random actions `[count, *spec.action_shape]`.

    They are among the `legal [count, A]` ones if given. Unbounded actions are drawn from [−1, 1].
    """
    (low, high), shape = spec.action_bounds, (count, *spec.action_shape)
    if spec.mixed:
        first, whole = len(spec.choices), dataclasses.replace(spec, action_parts=())
        bounds: Any = {
            "action_low": spec.action_low[:first],
            "action_high": spec.action_high[:first],
        }
        choices = dataclasses.replace(whole, discrete=True, action_shape=(first,), **bounds)
        action = random_actions(whole, count, random)
        action[:, :first] = random_actions(choices, count, random, legal)
        return action
    if legal is not None:
        table = masks.by_component(spec, legal)
        draws = table * (1 + random.random(table.shape))
        return (low + draws.argmax(axis=-1).reshape(shape)).astype(spec.action_dtype)
    if spec.discrete:
        return random.integers(low, high + 1, shape).astype(spec.action_dtype)
    low, high = np.where(spec.bounded, low, -1), np.where(spec.bounded, high, 1)
    return random.uniform(low, high, shape).astype(spec.action_dtype)


def find_part(part: Part, obs: Any) -> Any:
    """Return one part's array `[B, *part.shape]` from raw nested observations, or raise."""
    try:
        for key in part.path:
            # An array is never indexed: its rows would pass for a tuple's parts.
            holder: Any = obs if isinstance(obs, Mapping | tuple | list) else {}
            obs = holder[key]
    except (KeyError, IndexError, TypeError):
        raise InputError(f"The observations have no part {part.name}.") from None
    if part.is_set and not (hasattr(obs, "shape") and obs.shape[1:] == part.shape):
        try:
            obs = [padded(_flat_things(part, things), part.shape, part.name) for things in obs]
        except (TypeError, ValueError) as error:
            form = f"each row's things, as the environment's or an array [n, {part.shape[1] - 1}]"
            raise InputError(f"{part.name} should be a list with {form}. {error}") from error
    obs = obs if isinstance(obs, jax.Array) else np.asarray(obs)
    if obs.ndim == 0 or obs.shape[1:] != part.shape:
        wanted = ", ".join(["B", *map(str, part.shape)])
        raise InputError(f"{part.name} should have shape [{wanted}], not {obs.shape}.")
    return obs


def _flat_things(part: Part, things: Any) -> Any:
    """Flatten one row's things as `PadSequences` does, unless they are `[n, features]` already."""
    inner = [Part(*fields) for fields in part.things]
    if not inner or not len(things):
        return things
    by_part = part.stacked and bool(inner[0].path) and isinstance(things, Mapping | tuple)
    with contextlib.suppress(TypeError, ValueError):
        if not by_part and np.asarray(things, float).shape[1:] == (part.shape[1] - 1,):
            return things
    columns = []
    for leaf in inner:
        named = leaf._replace(path=(*part.path, *leaf.path))
        try:
            each = [
                functools.reduce(operator.getitem, leaf.path, x)
                for x in ([things] if by_part else things)
            ]
        except LookupError:
            raise InputError(f"The observations have no part {named.name}.") from None
        values = np.asarray(each[0] if by_part else each)
        if not len(values):
            columns.append(np.zeros((0, leaf.size)))
        elif values.shape[1:] == leaf.shape:
            columns.append(pack_part(named, values))
        else:
            raise InputError(f"{named.name} has shape {values.shape[1:]}, not {leaf.shape}.")
    return np.hstack(columns)


def pack_part(part: Part, values: Any) -> Any:
    """Encode one part `[B, *part.shape]` as float32 `[B, part.size]`: one-hot, scaled or as is.

    A NumPy value outside its discrete space raises an `InputError`.
    """
    values = values.reshape(len(values), -1)
    if not part.choices:
        return values.astype(np.float32) * np.float32(1 / 255 if part.pixels else 1)
    component = np.repeat(np.arange(len(part.choices)), part.choices)
    options = [first + np.arange(n) for first, n in zip(part.first, part.choices, strict=True)]
    chosen = values[:, component] == np.concatenate(options)
    if isinstance(chosen, np.ndarray) and (wrong := chosen.sum(-1) != len(part.choices)).any():
        raise InputError(f"{part.name} is {values[wrong][0]}, which is outside its space.")
    return chosen.astype(np.float32)


def _parts(name: str, observation: Any) -> Iterator[Part]:
    for path, space in leaves(observation):
        if isinstance(space, spaces.Box | spaces.MultiBinary):
            shape = tuple(map(int, space.shape))
            part = Part(path, shape, is_pixels(space), is_set=isinstance(space, PaddedSet))
            yield _with_things(part, getattr(space, "_sequence", None))
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            yield _discrete_part(path, *_whole_bounds(space))
        else:
            raise InputError(
                f"In {name}, {Part(path, ()).name} has the space {type(space).__name__}. Supported "
                "are Box, Discrete, MultiDiscrete, MultiBinary and a Gymnasium environment's "
                "Sequence, and a Dict or Tuple of them."
            )


def _with_things(part: Part, sequence: Any) -> Part:
    """Record how a `Sequence`'s things are flattened, since a stored policy has no environment."""
    if sequence is not None and not isinstance(sequence.feature_space, spaces.Box):
        with contextlib.suppress(InputError):  # such as Text, which is then taken only flattened
            things = (tuple(x._replace(pixels=False)) for x in _parts("", sequence.feature_space))
            return part._replace(things=tuple(things), stacked=sequence.stack)
    return part


def _discrete_part(path: tuple[Any, ...], low: Any, high: Any) -> Part:
    choices, first = (tuple(np.ravel(each).tolist()) for each in (high - low + 1, low))
    return Part(path, np.shape(low), False, choices, first)


def _whole_bounds(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, int), np.ones(space.shape, int)
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + count - 1


Uint8 = Literal["auto", "pixels", "codes"]

LARGEST_CODE = 24  # a tenth of a pixel's range
_BRIGHT = 100


def classify_uint8(spec: Spec, choice: Uint8, batches: Iterable[Any]) -> Spec:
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
    """Return `spec` with every image part marked as holding codes, not pixels."""
    parts = tuple(_as_codes(part) if part.is_image else part for part in spec.parts)
    return dataclasses.replace(spec, parts=parts)


def guessed_images(declared: Spec, spec: Spec, choice: Uint8) -> list[Part]:
    """Return the image parts that are pixels in `declared` but codes in `spec`.

    They may just have been dark. The list is empty unless `choice` is `"auto"`.
    """
    pairs = zip(declared.layout, spec.layout, strict=True) if choice == "auto" else ()
    return [old for old, new in pairs if old.pixels and old.is_image and not new.pixels]


def refuse_bright(parts: Iterable[Part], obs: Any) -> None:
    """Raise an `InputError` if a part that was taken for codes now has a value above 100."""
    for part in parts:
        if (largest := np.max(find_part(part, obs))) > _BRIGHT:
            raise InputError(
                f"{part.name} was read as small codes, since it began with none above "
                f"{LARGEST_CODE}, but now reaches {largest}. Set uint8=pixels or uint8=codes."
            )


def _as_codes(part: Part) -> Part:
    """Return the part with `pixels` off, so it is not divided by 255, keeping its image axes."""
    plain = part._replace(pixels=False)
    return plain._replace(
        height_axis=None if plain.image_axis == part.image_axis else part.image_axis
    )
