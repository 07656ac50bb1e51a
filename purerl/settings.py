"""The base class of settings, and number types whose range is checked.

An agent's fields are at once its Python arguments, its config keys and its pytree leaves, so each
is declared once, with its range in its annotation. `Real` is any finite float, `Positive` is above
0, `NonNegative` is 0 or above, and `Fraction` is in [0, 1]. `Whole` is an integer from 0, and
`Count` an integer from 1. `Static` marks a number that sets a shape or a loop count.

Examples:
    >>> from purerl.settings import Count, Fraction, NonNegative, Positive, Real, Static, Whole
    >>> class CuriousPPO(purerl.PPO):
    ...     bonus_weight: NonNegative = 0.1
    ...     bonus_offset: Real = 0.0
    ...     bonus_limit: Positive = 1.0
    ...     bonus_decay: Fraction = 0.99
    ...     bonus_start: Whole = 0
    ...     ensemble_size: Static[Count] = 5
    >>> CuriousPPO(bonus_decay=2)
    Traceback (most recent call last):
    purerl.settings.SettingError: bonus_decay: should be less than or equal to 1, not 2.
"""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import numpy as np
import pydantic

from purerl.errors import InputError, Unsaved, suggest
from purerl.types import MAX_STEPS

__all__ = ["Count", "Fraction", "NonNegative", "Positive", "Real", "Static", "Whole"]

T = TypeVar("T")


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


_NUMBER = pydantic.BeforeValidator(_refuse_bool)
_STATIC = object()
_cached: Any = functools.cache  # mypy thinks a frozen dataclass's type is unhashable

Real = Annotated[float, pydantic.Field(allow_inf_nan=False), _NUMBER]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False), _NUMBER]
NonNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False), _NUMBER]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1, allow_inf_nan=False), _NUMBER]
Whole = Annotated[int, pydantic.Field(ge=0, le=MAX_STEPS), _NUMBER]
Count = Annotated[int, pydantic.Field(ge=1, le=MAX_STEPS), _NUMBER]

# A static number is not a pytree leaf, so a new value recompiles.
Static = Annotated[T, _STATIC]


class SettingError(InputError):
    """An invalid value or key. `key` is the dotted path of the setting, such as `agent.gamma`."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.key, self.problem = key, problem

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.key, self.problem)

    def under(self, parent: str) -> "SettingError":
        """Return a copy of this error with `parent` prepended to its key."""
        return type(self)(f"{parent}.{self.key}" if self.key else parent, self.problem)


class UnknownKey(SettingError):
    """A config key that does not match any setting."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """The base of frozen dataclasses that are validated when built and are JAX pytrees.

    Numbers are leaves unless marked `Static`; flags, names and Python objects are static.
    Arrays and tracers pass unchecked, so that settings can be built under `jit` and `vmap`.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field]]
    # Whether the config form names its class under the key `type`.
    tagged: ClassVar[bool] = False
    # Attributes that are not settings, but count in equality and are kept through `jit`.
    _extra_attributes: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, kw_only: bool = True) -> None:
        # A dataclass would silently ignore a new default that has no annotation.
        annotations = inspect.get_annotations(cls)
        for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
            if field.name in vars(cls) and not isinstance(vars(cls)[field.name], property):
                annotations.setdefault(field.name, field.type)
        cls.__annotations__ = annotations
        dataclasses.dataclass(frozen=True, kw_only=kw_only, eq=False, repr=False)(cls)
        jax.tree_util.register_pytree_node(cls, _flatten, functools.partial(_unflatten, cls))

    def __post_init__(self) -> None:
        for name in _hints(type(self)):
            object.__setattr__(self, name, self.convert(name, getattr(self, name)))
        self.validate()

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._decided().items())
        return f"{type(self).__qualname__}({fields})"

    def _identity(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in (*_hints(type(self)), *self._extra_attributes))

    def _decided(self) -> dict[str, Any]:
        """Return all settings by name. An agent's override omits those that await a default."""
        return dict(self.items())

    def _as_layer(self) -> dict[str, Any]:
        """Return by name the settings that override earlier layers of a config; by default all."""
        return self._decided()

    def validate(self) -> None:
        """Raise a `SettingError` if fields conflict with one another. The base checks nothing."""

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def items(self) -> list[tuple[str, Any]]:
        """Return each field's name and value."""
        return [(name, getattr(self, name)) for name in _hints(type(self))]

    @classmethod
    def convert(cls, name: str, value: Any) -> Any:
        """Validate `value` and convert it to the type of field `name`, or raise `SettingError`.

        Arrays pass unchecked.
        """
        if isinstance(value, jax.Array | np.ndarray):
            return value
        if isinstance(value, np.generic):
            value = value.item()
        value = Unsaved.read(value)
        try:
            return _adapter(cls, name).validate_python(value)
        except pydantic.ValidationError as failure:
            raise _explain(failure, value).under(name) from None

    @classmethod
    def config_name(cls) -> str:
        """Return this class's name in a config, which is its own name in lower case."""
        return cls.__name__.lower()

    @classmethod
    def kinds(cls) -> dict[str, type[Self]]:
        """Return all subclasses by config name. A user's class wins over a built-in namesake."""
        found = [kind for each in cls.__subclasses__() for kind in (each, *each.kinds().values())]
        found.sort(key=lambda kind: not kind.__module__.startswith("purerl."))
        return {kind.config_name(): kind for kind in found}

    @classmethod
    def from_config(cls, data: Any) -> Self:
        """Build an instance from a config mapping, or from a name alone if the class is tagged.

        A tagged class builds the subclass that `type` names, and an instance is returned as it is.
        Unknown or missing keys raise a `SettingError`.
        """
        if isinstance(data, cls):
            return data
        if cls.tagged and isinstance(data, str):
            data = {"type": data}
        if not isinstance(data, Mapping):
            raise SettingError("", f"should be a mapping of keys to values, not {data!r}.")
        data, kind = dict(data), cls
        if cls.tagged:
            name = data.pop("type", None)
            if str(name) not in cls.kinds():
                problem = "is missing." if name is None else f"'{name}' is unknown."
                raise SettingError("type", problem + suggest(name, cls.kinds()))
            kind = cls.kinds()[name]
        kind.refuse_unknown(data)
        for field in dataclasses.fields(kind):
            required = field.default is field.default_factory is dataclasses.MISSING
            if required and field.name not in data:
                raise SettingError(field.name, "is missing.")
        return kind(**data)

    @classmethod
    def refuse_unknown(cls, data: Mapping[str, Any]) -> None:
        """Raise a `SettingError` for the first key of `data` that is not a field."""
        for key in data:
            if key not in _hints(cls):
                raise UnknownKey(str(key), "unknown key." + suggest(key, _hints(cls)))

    def to_config(self) -> dict[str, Any]:
        """Return plain data that `from_config` reads back. Python objects appear by name only."""
        tag = {"type": self.config_name()} if self.tagged else {}
        return tag | {name: as_plain(value) for name, value in self._decided().items()}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return handler(Annotated[Any, pydantic.AfterValidator(cls.from_config)])


@_cached
def _hints(cls: type[Settings]) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


@_cached
def _adapter(cls: type[Settings], name: str) -> pydantic.TypeAdapter:
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    hint = _hints(cls)[name]
    return pydantic.TypeAdapter(hint, config=None if dataclasses.is_dataclass(hint) else config)


def _explain(failure: pydantic.ValidationError, value: Any) -> SettingError:
    """Convert pydantic's first validation error into a `SettingError` with a short message."""
    error = failure.errors()[0]
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, SettingError):
        entry = error["loc"][:1] if isinstance(value, Mapping) else ()  # of a plain dict
        return cause.under(str(entry[0])) if entry and entry[0] in value else cause
    problem = str(cause or error["msg"]).removeprefix("Input ").split(", unable to")[0]
    problem = problem.replace("a valid tuple", "a list").split(", got a number")[0]
    given = error.get("input", value)
    shown = f"a {type(given).__name__}" if "\n" in repr(given) else repr(given)
    return SettingError("", f"{problem}, not {shown}.")


def as_plain(value: Any) -> Any:
    """Convert `value` to lists, dicts and scalars. Other objects become `{"python": name}`."""
    if isinstance(value, Settings):
        return value.to_config()
    if isinstance(value, Mapping):
        return {key: as_plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [as_plain(item) for item in value]
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Unsaved):
        return {"python": value.name}
    name = getattr(value, "python_name", type(value).__qualname__)
    return {"python": getattr(value, "__qualname__", name)}


def _flatten(settings: Settings) -> tuple[tuple[Any, ...], Any]:
    # Cached on the instance: every call of a jitted function flattens its arguments.
    if "_flat" not in vars(settings):
        leaves: dict[str, Any] = {}
        static = {name: getattr(settings, name) for name in settings._extra_attributes}
        for name, value in settings.items():
            marked = _STATIC in getattr(_hints(type(settings))[name], "__metadata__", ())
            numeric = all(map(_is_number, jax.tree.leaves(value)))
            (leaves if numeric and not marked else static)[name] = value
        vars(settings)["_flat"] = tuple(leaves.values()), (tuple(leaves), tuple(static.items()))
    return vars(settings)["_flat"]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | jax.Array | np.ndarray) and not isinstance(value, bool)


def _unflatten(cls: type[Settings], layout: Any, leaves: Any) -> Settings:
    settings = object.__new__(cls)  # JAX puts anything in the leaves, so nothing is checked
    names, static = layout
    vars(settings).update(static, **dict(zip(names, leaves, strict=True)))
    vars(settings)["_flat"] = tuple(leaves), layout
    return settings
