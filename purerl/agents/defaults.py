"""The values that an agent's settings take on a task, unless the user has given them."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from purerl.types import Spec

TaskKind = Literal["vector", "continuous", "pixels"]
# For each kind of task, the keys of a config. Those under "agent" hold in a `Trainer` too.
TaskDefaults = Mapping[TaskKind, Mapping[str, Any]]

# Nothing is learnt while one of these is 0.
STEP_SIZES = ("learning_rate", "clip_range")
LEAST_WARMUP = 1_000  # steps, where a short run cannot have the task's


class Unset(NamedTuple):
    """The `names` of the settings that wait for a task, and the run's `steps` if they are known."""

    names: tuple[str, ...] = ()
    steps: int | None = None


def task_kind(spec: Spec) -> TaskKind:
    """`"pixels"` if observations are images; else `"vector"` for discrete actions."""
    return "pixels" if spec.has_images else "vector" if spec.discrete else "continuous"


def of_class(kind: type, task: TaskKind) -> dict[str, Any]:
    """The defaults of the nearest class that has any for the task, as the keys of a config.

    A setting that a subclass of that class declares again is left out.
    """
    declared: set[str] = set()
    for base in kind.__mro__:
        if found := vars(base).get("task_defaults", {}).get(task):
            agent = {k: v for k, v in found.get("agent", {}).items() if k not in declared}
            return {**found, "agent": agent}
        declared |= inspect.get_annotations(base).keys()
    return {"agent": {}}


def task_dependent(kind: type) -> frozenset[str]:
    """The settings of a class to which some kind of task gives a value."""
    tasks: tuple[TaskKind, ...] = "vector", "continuous", "pixels"
    return frozenset(name for task in tasks for name in of_class(kind, task)["agent"])


def on_its_task(agent: Any, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """An agent's method, as that of `agent.for_task` wherever an argument tells the task."""

    @functools.wraps(method)
    def call(*arguments: Any, **named: Any) -> Any:
        for argument in (*arguments, *named.values()):
            if isinstance(spec := getattr(argument, "spec", argument), Spec):
                return getattr(agent.for_task(spec), name)(*arguments, **named)
        return method(*arguments, **named)

    return call
