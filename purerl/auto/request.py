"""What a user has given for a run whose settings have yet to be measured."""

import functools
import time
from collections.abc import Mapping
from typing import Any

from purerl.agents import Agent
from purerl.config.resolve import (
    AUTO,
    Source,
    agent_as_mapping,
    environment_config,
    merge,
    nest,
    read_source,
    resolve,
    sets_key,
)
from purerl.config.schema import Config
from purerl.settings import Positive, SettingError, Settings
from purerl.store.checkpoints import saved_config

_DEFAULT_MINUTES = 5.0
_START_AND_END_SECONDS = 4.0  # for the imports, the last checkpoint and the curve


class Request:
    """A source and its overrides, and the clock of the time that they allow.

    Attributes:
        has_own_length: Whether the source has `steps`, for which its other lengths were written.
        gamma: The discount for `agent.gamma=auto`, once it has been measured.
    """

    def __init__(self, source: Source, overrides: Mapping[str, Any]) -> None:
        self._started, self._source, self._later = time.perf_counter(), source, nest(overrides)
        own = nest(read_source(source))
        self.given, self.minutes = merge(own, self._later), _minutes(own, self._later)
        agent, self.has_own_length = self.given.get("agent"), "steps" in own
        self.is_auto = self.given.get("algorithm") == AUTO
        self.follows_episodes = isinstance(agent, Mapping) and agent.get("gamma") == AUTO
        if own.get("algorithm") == AUTO and (not self.is_auto or isinstance(agent, Agent)):
            raise SettingError("algorithm", "is what auto chooses. Put yours in the place of auto.")
        if self.is_auto and "steps" not in self.given:
            self.minutes = self.minutes or _DEFAULT_MINUTES
        self.seconds = 60 * (self.minutes or _DEFAULT_MINUTES)
        self.gamma: float | None = None

    @functools.cached_property
    def blank(self) -> Config:
        """The config without an agent, which makes the environments."""
        return environment_config(self.given)

    @property
    def seconds_left(self) -> float:
        return self.seconds - (time.perf_counter() - self._started) - _START_AND_END_SECONDS

    def sets(self, key: str) -> bool:
        """Return whether the user has set this dotted key, other than for another run's length."""
        for_another = self.has_own_length and self.minutes
        return sets_key(agent_as_mapping(self._later if for_another else self.given), key)

    def config(self, chosen: Mapping[str, Any], **keys: Any) -> Config:
        """Return the config with the user's keys over what `auto` has `chosen`, and then `keys`."""
        keys["minutes"] = None
        if self.follows_episodes:
            keys["agent"] = {"gamma": self.gamma}
        if not self.is_auto:
            return resolve(self._source, merge(self._later, keys), saved_config)
        users = {k: value for k, value in self.given.items() if k not in ("algorithm", "search")}
        return resolve(chosen, merge(users, keys), saved_config, as_preset=True)


class _Length(Settings):
    minutes: Positive | None


def _minutes(own: Mapping[str, Any], later: Mapping[str, Any]) -> float | None:
    """Return the minutes that were asked for. An override of `steps` replaces a file's minutes."""
    layer = later if later.keys() & {"minutes", "steps"} else own
    minutes = _Length(minutes=layer.get("minutes")).minutes
    if minutes and "steps" in layer:
        raise SettingError("minutes", "sets steps, so give only one of the two.")
    return minutes
