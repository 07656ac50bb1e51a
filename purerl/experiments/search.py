"""The `search` section of a config: the keys that `purerl tune` may set, and their ranges."""

from collections.abc import Mapping
from typing import Any

from purerl.errors import InputError
from purerl.experiments import grid
from purerl.settings import Real, SettingError, Settings

_BOUNDS = {"low", "high", "log"}


class Range(Settings):
    """From `low` to `high`, both included."""

    low: Real
    high: Real
    log: bool = False

    def validate(self) -> None:
        if self.low >= self.high:
            raise SettingError("high", f"should be above low, {self.low:g}, not {self.high:g}.")
        if self.log and self.low <= 0:
            raise SettingError("low", f"should be above 0 on a log scale, not {self.low:g}.")


class Space:
    """Each dotted key has a `Range`, or a list of choices.

    Attributes:
        whole: The keys that take whole numbers only.
    """

    def __init__(self, section: Any) -> None:
        if not (isinstance(section, Mapping) and section):
            raise InputError(
                "There is nothing to tune. Give the config a section such as "
                "search: {agent.learning_rate: {low: 1e-4, high: 1e-2, log: true}}"
            )
        self._options: dict[str, Range | dict[str, Any]] = {}
        self.whole: set[str] = set()
        self._add(section, "")

    def edges(self) -> list[dict[str, Any]]:
        """Every choice and every end of a range, each as an override."""
        return [
            {key: value}
            for key, options in self._options.items()
            for value in (
                (options.low, options.high) if isinstance(options, Range) else options.values()
            )
        ]

    def suggest(self, trial: Any) -> dict[str, Any]:
        """The overrides of an Optuna trial, new or finished."""

        def value(key: str, options: Range | dict[str, Any]) -> Any:
            if not isinstance(options, Range):  # by name: Optuna stores only plain values
                return options[trial.suggest_categorical(key, list(options))]
            if key in self.whole:
                return trial.suggest_int(key, int(options.low), int(options.high), log=options.log)
            drawn = trial.suggest_float(key, options.low, options.high, log=options.log)
            return min(max(float(f"{drawn:.4g}"), options.low), options.high)

        return {key: value(key, options) for key, options in self._options.items()}

    def _add(self, section: Mapping[str, Any], parents: str) -> None:
        for name, value in section.items():
            key = f"{parents}{name}"
            try:
                if key in ("seed", "env"):
                    raise SettingError("", "is not a setting to tune.")
                if isinstance(value, list) and value:
                    self._options[key] = {grid.label({"": each})[1:]: each for each in value}
                elif not (isinstance(value, Mapping) and value):
                    raise SettingError("", "should be a list of choices, or have low and high.")
                elif _BOUNDS & set(value):
                    self._options[key] = Range.from_config(value)
                else:
                    self._add(value, f"{key}.")
            except SettingError as error:
                if error.key.startswith("search."):
                    raise
                raise error.under(f"search.{key}") from None
