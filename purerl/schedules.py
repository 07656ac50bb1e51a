"""Values that move during a run. Each is a pure function of the counters, and holds at its end.

Wherever a schedule is accepted, so is a plain number or any traceable function of the step.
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

_MOST_RUNS = 10  # a longer schedule in runs is a step count that has kept the wrong unit


class Schedule(Settings):
    """The base of all schedules.

    Attributes:
        unit: What lengths count: `"steps"` summed over environments, finished `"episodes"`, or
            `"run"` for fractions of the whole run, which `absolute` turns into steps.
    """

    tagged: ClassVar[bool] = True
    unit: Literal["steps", "episodes", "run"] = "steps"

    def __call__(self, steps: Array | int, episodes: Array | int = 0) -> Array:
        """The value, as a float32, after this many steps and finished episodes."""
        if self.unit == "run":
            raise InputError(
                "A schedule with unit 'run' needs the run's length: use agent.absolute(steps)."
            )
        count = jnp.asarray(episodes if self.unit == "episodes" else steps)
        return jnp.asarray(self._at(count), jnp.float32)

    def validate(self) -> None:
        """Refuse a length that does not suit the unit."""
        lengths = [length for length in self._lengths() if isinstance(length, float)]
        if self.unit == "run" and max(lengths, default=0) > _MOST_RUNS:
            problem = (
                f"is 'run', so {max(lengths):g} means that many whole runs. Set it to 'steps'."
            )
            raise SettingError("unit", problem)

    def absolute(self, steps: int) -> Self:
        """This schedule in steps, for a run of `steps` steps."""
        return self.replace(unit="steps", **self._scaled(steps)) if self.unit == "run" else self

    @property
    def length(self) -> float:
        """The longest count that it names; 0 for a function."""
        return max(self._lengths(), default=0)

    def stretched(self, length: float) -> Self:
        """The same course over another `length`."""
        return self.replace(**self._scaled(length / self.length))

    def unending(self) -> Self:
        """For a run of unknown length: ending at a tenth of its largest value, and not lower."""
        return self

    def extremes(self) -> tuple[float, ...]:
        """Values that bound the schedule; none if they cannot be known."""
        return ()

    def _lengths(self) -> tuple[float, ...]:
        return ()

    def _at(self, count: Array) -> Array:
        raise NotImplementedError

    def _scaled(self, steps: float) -> dict[str, Any]:
        raise NotImplementedError


class Linear(Schedule, kw_only=False):
    """A straight line from `start` to `end`, which it reaches after `over` units."""

    start: Real
    end: Real
    over: Positive

    def unending(self) -> Self:
        """For a run of unknown length: ending at a tenth of `start`, and not lower."""
        return self.replace(end=max(self.end, self.start / 10))

    def extremes(self) -> tuple[float, ...]:
        """Values among which are the least and the greatest."""
        return self.start, self.end

    def _at(self, count: Array) -> Array:
        done = jnp.clip(count / self.over, 0, 1)
        return (1 - done) * self.start + done * self.end

    def _lengths(self) -> tuple[float, ...]:
        return (self.over,)

    def _scaled(self, steps: float) -> dict[str, Any]:
        return {"over": max(1, round(self.over * steps))}


class Exponential(Schedule, kw_only=False):
    """`start` times `factor` for each `every` units, smoothly, until it reaches `end`."""

    start: Positive
    end: NonNegative
    factor: Positive
    every: Positive = 1

    def validate(self) -> None:
        """Refuse a factor that leads away from the end."""
        super().validate()
        numbers = (self.start, self.end, self.factor)
        plain = all(isinstance(number, float) for number in numbers)
        if plain and (self.end - self.start) * (self.factor - 1) < 0:
            problem = f"{self.factor} leads from {self.start} away from the end, {self.end}."
            raise SettingError("factor", problem)

    def extremes(self) -> tuple[float, ...]:
        """Values among which are the least and the greatest."""
        return self.start, self.end

    def _at(self, count: Array) -> Array:
        value = self.start * jnp.power(self.factor, count / self.every)
        return jnp.clip(value, jnp.minimum(self.start, self.end), jnp.maximum(self.start, self.end))

    def _lengths(self) -> tuple[float, ...]:
        return (self.every,)

    def _scaled(self, steps: float) -> dict[str, Any]:
        return {"every": self.every * steps}


class Piecewise(Schedule, kw_only=False):
    """Through `points` of (count, value): in straight lines, or in jumps without `interpolate`."""

    points: tuple[tuple[NonNegative, Real], ...]
    interpolate: bool = True

    def validate(self) -> None:
        """Refuse points that are not in order."""
        super().validate()
        counts = [count for count, _ in self.points]
        if not counts or counts != sorted(set(counts)):
            raise SettingError("points", "should be [count, value] pairs with rising counts.")

    def extremes(self) -> tuple[float, ...]:
        """Values among which are the least and the greatest."""
        return tuple(value for _, value in self.points)

    def unending(self) -> Self:
        """For a run of unknown length: ending at a tenth of its largest value, and not lower."""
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
    """Any traceable function of an int32 count, such as an optax schedule."""

    function: Callable[[Array], Any]

    def validate(self) -> None:
        """Refuse a unit that a function cannot count in."""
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


# A field that holds a number of type T, or a schedule whose values are in T's range.
if TYPE_CHECKING:
    Scheduled: TypeAlias = T | Schedule | Callable[[Array], Any]
else:
    Scheduled = Annotated[T, pydantic.WrapValidator(_number_or_schedule)]
