"""Schedules: hyperparameters that change with the number of steps or episodes.

A schedule keeps its final value once it ends. A field of type `Scheduled[T]` accepts a number of
type T, a schedule whose values are in T's range, or any traceable function of the step.

Examples:
    >>> class BonusDQN(purerl.DQN):
    ...     bonus: purerl.schedules.Scheduled[purerl.settings.Fraction] = 0.1
    >>> float(BonusDQN(bonus=purerl.schedules.Linear(1, 0, over=100)).bonus(25))
    0.75
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeAlias, TypeVar

import jax.numpy as jnp
import pydantic

from purerl.errors import InputError
from purerl.settings import NonNegative, Positive, Real, SettingError, Settings
from purerl.types import Array

__all__ = ["Exponential", "Function", "Linear", "Piecewise", "Schedule", "Scheduled"]

T = TypeVar("T")

_MAX_RUNS = 10  # a larger length with unit "run" is probably meant as steps


class Schedule(Settings):
    """The base class of schedules. Call a schedule with the step count to get its value.

    Attributes:
        unit: What lengths count: `"steps"` summed over environments, finished `"episodes"`, or
            `"run"` for fractions of the whole run, which `absolute` turns into steps.

    Examples:
        >>> config = {"type": "linear", "start": 1, "end": 0, "over": 0.5, "unit": "run"}
        >>> float(purerl.schedules.Schedule.from_config(config).absolute(steps=1000)(250))
        0.5
    """

    tagged: ClassVar[bool] = True
    unit: Literal["steps", "episodes", "run"] = "steps"

    def __call__(self, steps: Array | int, episodes: Array | int = 0) -> Array:
        """Return the value, as a float32 scalar, after this many steps and finished episodes.

        It reads the count that `unit` names, and raises an `InputError` if that is still `"run"`.
        """
        if self.unit == "run":
            raise InputError(
                "A schedule with unit 'run' needs the run's length: use agent.absolute(steps)."
            )
        count = jnp.asarray(episodes if self.unit == "episodes" else steps)
        return jnp.asarray(self._at(count), jnp.float32)

    def validate(self) -> None:
        """Raise a `SettingError` if the unit is `"run"` and a length is over 10 runs."""
        lengths = [length for length in self._lengths() if isinstance(length, float)]
        if self.unit == "run" and max(lengths, default=0) > _MAX_RUNS:
            problem = (
                f"is 'run', so {max(lengths):g} means that many whole runs. Set it to 'steps'."
            )
            raise SettingError("unit", problem)

    def absolute(self, steps: int) -> Self:
        """Return this schedule with fractions of the run converted to steps, out of `steps`."""
        return self.replace(unit="steps", **self._scaled(steps)) if self.unit == "run" else self

    @property
    def length(self) -> float:
        """The schedule's duration (`over`, `every` or the last point), or 0 for a function."""
        return max(self._lengths(), default=0)

    def stretched(self, length: float) -> Self:
        """Return this schedule rescaled in time, so that its duration is `length`."""
        return self.replace(**self._scaled(length / self.length))

    def unending(self) -> Self:
        """Return a version for a run of unknown length; by default the schedule itself.

        `Linear` and `Piecewise` raise their final value to at least a tenth of their largest.
        """
        return self

    def extremes(self) -> tuple[float, ...]:
        """Return values that include the schedule's minimum and maximum; by default none."""
        return ()

    def _lengths(self) -> tuple[float, ...]:
        return ()

    def _at(self, count: Array) -> Array:
        raise NotImplementedError

    def _scaled(self, steps: float) -> dict[str, Any]:
        raise NotImplementedError


class Linear(Schedule, kw_only=False):
    """A schedule that goes linearly from `start` to `end` in `over` units, and then stays there.

    Examples:
        >>> epsilon = purerl.schedules.Linear(1.0, 0.5, over=100)
        >>> [float(epsilon(step)) for step in (0, 50, 200)]
        [1.0, 0.75, 0.5]
    """

    start: Real
    end: Real
    over: Positive

    def unending(self) -> Self:
        """Return a copy whose `end` is at least a tenth of `start`, for a run of unknown length."""
        return self.replace(end=max(self.end, self.start / 10))

    def extremes(self) -> tuple[float, ...]:
        """Return `start` and `end`, which bound the schedule."""
        return self.start, self.end

    def _at(self, count: Array) -> Array:
        done = jnp.clip(count / self.over, 0, 1)
        return (1 - done) * self.start + done * self.end

    def _lengths(self) -> tuple[float, ...]:
        return (self.over,)

    def _scaled(self, steps: float) -> dict[str, Any]:
        return {"over": max(1, round(self.over * steps))}


class Exponential(Schedule, kw_only=False):
    """A schedule with the value `start * factor ** (count / every)`, until that reaches `end`.

    Examples:
        >>> rate = purerl.schedules.Exponential(8.0, 1.0, factor=0.5, every=100)
        >>> [float(rate(step)) for step in (0, 100, 1000)]
        [8.0, 4.0, 1.0]
    """

    start: Positive
    end: NonNegative
    factor: Positive
    every: Positive = 1

    def validate(self) -> None:
        """Raise a `SettingError` if `factor` moves the value away from `end`."""
        super().validate()
        numbers = (self.start, self.end, self.factor)
        plain = all(isinstance(number, float) for number in numbers)
        if plain and (self.end - self.start) * (self.factor - 1) < 0:
            problem = f"{self.factor} leads from {self.start} away from the end, {self.end}."
            raise SettingError("factor", problem)

    def extremes(self) -> tuple[float, ...]:
        """Return `start` and `end`, which bound the schedule."""
        return self.start, self.end

    def _at(self, count: Array) -> Array:
        value = self.start * jnp.power(self.factor, count / self.every)
        return jnp.clip(value, jnp.minimum(self.start, self.end), jnp.maximum(self.start, self.end))

    def _lengths(self) -> tuple[float, ...]:
        return (self.every,)

    def _scaled(self, steps: float) -> dict[str, Any]:
        return {"every": self.every * steps}


class Piecewise(Schedule, kw_only=False):
    """A schedule that interpolates linearly between `points` of (count, value).

    With `interpolate=False`, it holds each value until the next point.

    Examples:
        >>> rate = purerl.schedules.Piecewise([(0, 0.0), (10, 1.0), (110, 0.0)])
        >>> [float(rate(step)) for step in (5, 10, 85)]
        [0.5, 1.0, 0.25]
    """

    points: tuple[tuple[NonNegative, Real], ...]
    interpolate: bool = True

    def validate(self) -> None:
        """Raise a `SettingError` unless there are points and their counts strictly increase."""
        super().validate()
        counts = [count for count, _ in self.points]
        if not counts or counts != sorted(set(counts)):
            raise SettingError("points", "should be [count, value] pairs with rising counts.")

    def extremes(self) -> tuple[float, ...]:
        """Return the values of all points, which bound the schedule."""
        return tuple(value for _, value in self.points)

    def unending(self) -> Self:
        """Return a copy whose final value is at least a tenth of its largest value."""
        *earlier, (count, value) = self.points
        return self.replace(points=[*earlier, (count, max(value, max(self.extremes()) / 10))])

    def _at(self, count: Array) -> Array:
        counts, values = jnp.asarray(self.points, jnp.float32).T
        if self.interpolate:
            return jnp.interp(count, counts, values)
        return values[jnp.sum(count[..., None] >= counts[1:], axis=-1)]

    def _lengths(self) -> tuple[float, ...]:
        return tuple(count for count, _ in self.points)

    def _scaled(self, steps: float) -> dict[str, Any]:
        return {"points": [(count * steps, value) for count, value in self.points]}


class Function(Schedule, kw_only=False):
    """A schedule given by any traceable function of an int32 count, such as an optax schedule.

    Examples:
        >>> epsilon = purerl.schedules.Function(lambda count: 1 / (1 + count), unit="episodes")
        >>> float(epsilon(steps=500, episodes=3))
        0.25
    """

    function: Callable[[Array], Any]

    def validate(self) -> None:
        """Raise a `SettingError` if the unit is `"run"`, since a function cannot be rescaled."""
        if self.unit == "run":
            raise SettingError("unit", "a function counts 'steps' or 'episodes', not 'run'.")

    def _at(self, count: Array) -> Array:
        return self.function(count)


def _number_or_schedule(value: Any, check_number: Callable[[Any], Any]) -> Any:
    if callable(value) and not isinstance(value, Schedule):
        return Function(value)
    if not isinstance(value, Schedule | Mapping):
        return check_number(value)
    schedule = Schedule.from_config(value)
    for extreme in schedule.extremes():
        if isinstance(extreme, float):
            check_number(extreme)
    return schedule


if TYPE_CHECKING:
    Scheduled: TypeAlias = T | Schedule | Callable[[Array], Any]
else:
    Scheduled = Annotated[T, pydantic.WrapValidator(_number_or_schedule)]
