"""What a callback or a curriculum may change while a run trains."""

import inspect
import json
import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import jax
import numpy as np

from purerl.agents.contract import switched_off
from purerl.config.schema import Config
from purerl.errors import InputError, suggest
from purerl.run.progress import Progress
from purerl.schedules import Schedule
from purerl.types import Spec


class Controls:
    """The second argument of a callback that takes two, through which it steers the run.

    Changes take effect after the callback's row, and are saved with the run.

    Attributes:
        env: The present values of the run's `env_parameters`.
        state: A dict of the callback's own, such as a curriculum's progress. It is saved as JSON
            in each checkpoint, and is the same after a resume.

    Examples:
        >>> def stop_exploring(metrics, controls: purerl.Controls):
        ...     controls.log(thousands=metrics["steps"] / 1_000)
        ...     if metrics["return_mean"] > 400:
        ...         controls.set_agent(entropy_weight=0.0)
    """

    def __init__(self, config: Config, progress: Progress, spec: Spec, row: Mapping) -> None:
        self._config, self._spec, self._row = in_use(config, progress), spec, row
        self.env: Mapping[str, Any] = MappingProxyType(
            self._config.env_parameters | progress.next_parameters
        )
        self.state: dict[str, Any] = json.loads(progress.callback_state)
        self._metrics: dict[str, float] = {}
        self._agent: dict[str, float] = {}
        self._env: dict[str, Any] = {}

    def log(self, **metrics: float) -> None:
        """Add numbers to this row of `metrics.jsonl`, and so to plots and loggers."""
        for name, value in metrics.items():
            if name in self._row or name.startswith("eval_"):
                raise InputError(f"The run logs '{name}' itself. Choose another name.")
            self._metrics[name] = float(_number(name, value))

    def set_agent(self, **settings: float) -> None:
        """Change numbers among the agent's settings, in place of any schedule that they have."""
        agent = self._config.agent
        agent.refuse_unknown(settings)
        for name, value in settings.items():
            number, old = _number(f"agent.{name}", value), getattr(agent, name)
            one, other = (jax.tree.leaves(agent.replace(**{name: x})) for x in (number, old))
            is_static = one == other and number != old
            if (
                is_static
                or name in agent._fixed_at_start
                or not isinstance(old, int | float | Schedule)
            ):
                raise InputError(f"agent.{name} shapes the train state, so a run cannot change it.")
            self._agent[name] = agent.convert(name, number)
            if name in (unused := switched_off(agent) | agent._unused(self._spec)):
                raise InputError(f"agent.{name} has no effect, since {unused[name]}.")

    def set_env(self, **parameters: Any) -> None:
        """Change some of the run's `env_parameters`, for training and for evaluation."""
        for name in parameters.keys() - self.env.keys():
            hint = suggest(name, self.env) if self.env else ""
            raise InputError(
                f"'{name}' is not among the run's env_parameters. Give it a first value there, as "
                f"in env_parameters.{name}=1.{hint}"
            )
        self._env |= json.loads(as_json("set_env", parameters))


def advance(config: Config, progress: Progress, controls: Controls, ends: bool) -> None:
    """Record what the callbacks have changed, and go on to the next level if this one is done.

    `progress` has the row that they were given. A run that `ends` with it stays on its task, so
    that its result is for one that it was trained on.
    """
    plan = config.curriculum
    progress.callback_state = as_json("controls.state", controls.state, allow_nan=True)
    progress.agent_settings |= controls._agent
    progress.next_parameters |= controls._env
    if ends:
        return
    figure = progress.figures.get(plan.metric, -math.inf)
    if progress.level + 1 < len(plan.levels) and figure >= (plan.at_least or 0):
        progress.start_next_level(running=config.num_envs)
        progress.env_parameters |= plan.levels[progress.level]
    progress.env_parameters |= progress.next_parameters
    progress.next_parameters = {}


def logged_by(controls: Controls) -> dict[str, float]:
    return controls._metrics


def call(callback: Callable[..., Any], row: Mapping[str, float], controls: Controls) -> Any:
    """Call a callback with the row, and also with `controls` if it needs a second argument."""
    try:
        inspect.signature(callback).bind(row)
    except TypeError:
        return callback(row, controls)
    except ValueError:  # a built-in function that has no signature
        pass
    return callback(row)


def in_use(config: Config, progress: Progress) -> Config:
    """Return `config` with the agent's settings and the `env_parameters` that hold by now."""
    return config.steered(progress.agent_settings, progress.env_parameters)


def describe(config: Config, progress: Progress) -> dict[str, float]:
    """Return any curriculum's `level`, and each of the `env_parameters` that is a number."""
    numbers = numbers_of(config.first_parameters | progress.env_parameters)
    return ({"level": progress.level} if config.curriculum.levels else {}) | numbers


def numbers_of(parameters: Mapping[str, Any]) -> dict[str, float]:
    return {f"env_{name}": x for name, x in parameters.items() if isinstance(x, int | float)}


def _number(name: str, value: Any) -> float:
    array = np.asarray(value)
    if array.shape or array.dtype.kind not in "biuf":
        raise InputError(f"{name} should be a number, not {value!r:.60}.")
    return array.item()


def as_json(name: str, value: Any, allow_nan: bool = False) -> str:
    """Return `value` as JSON, or raise if it would come back as something else."""
    try:
        return json.dumps(_plain(value), allow_nan=allow_nan)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot take {value!r:.60}: {error}") from error


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | jax.Array) and not value.shape:
        value = value.item()
    if type(value) is list:
        return list(map(_plain, value))
    if type(value) is dict:
        for key in (key for key in value if not isinstance(key, str)):
            raise ValueError(f"the key {key!r} would come back as text. Use str(key).")
        return {key: _plain(each) for key, each in value.items()}
    if value is not None and type(value) not in (bool, int, float, str):
        kind = type(value).__name__
        raise ValueError(f"a run can save numbers, text, lists and dicts, but no {kind}.")
    return value
