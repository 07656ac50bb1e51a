"""Default settings that depend on the task, and are filled in once the task is known."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_args

from purerl.agents.contract import differs
from purerl.agents.sb3_names import refuse_sb3_names
from purerl.schedules import Schedule
from purerl.settings import Settings
from purerl.types import Spec

TaskKind = Literal["vector", "continuous", "pixels"]
# Default config values for each kind of task. Those under "agent" also apply in a `Trainer`.
TaskDefaults = Mapping[TaskKind, Mapping[str, Any]]
# Nothing is learnt while one of these is 0.
STEP_SIZES = ("learning_rate", "clip_range")


class Unset(NamedTuple):
    """The `names` of settings that still need a task's default, and the run's `steps` if known."""

    names: tuple[str, ...] = ()
    steps: int | None = None


class TaskSettings(Settings):
    """Settings that remember which of them were given, so that a task can fill in the others.

    A public method that is passed a spec or a train state first applies `for_task` to that spec. So
    a script can pass an agent straight to `jit` or `evaluate`.
    """

    task_defaults: ClassVar[TaskDefaults] = {}
    _extra_attributes: ClassVar[tuple[str, ...]] = ("_unset",)

    # This is not a field, but `dataclasses.replace` passes it on.
    _unset: dataclasses.InitVar[Any] = None

    def __new__(cls, **given: Any) -> Self:
        agent = super().__new__(cls)
        refuse_sb3_names(cls, given)
        by_task = {
            name for kind in get_args(TaskKind) for name in class_defaults(cls, kind)["agent"]
        }
        unset = Unset(tuple(sorted(by_task - given.keys())))
        if (earlier := given.pop("_unset", None)) is not None:
            usual = {field.name: field.default for field in dataclasses.fields(cls)}
            kept = tuple(name for name in earlier.names if not differs(given[name], usual[name]))
            unset = Unset(kept, earlier.steps if kept else None)
        vars(agent).update(_unset=unset, _given=frozenset(given) - {*unset.names})
        return agent

    def __init_subclass__(cls, **options: Any) -> None:
        if own := vars(cls).get("__post_init__"):  # it knows nothing of `_unset`
            cls.__post_init__ = lambda self, _=None: own(self)  # type: ignore[method-assign, assignment]
        super().__init_subclass__(**options)

    def __post_init__(self, _unset: Any = None) -> None:
        super().__post_init__()

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if inspect.ismethod(found) and name[0] != "_" and name != "for_task" and self._pending:
            return _with_task_defaults(self, name, found)
        return found

    @classmethod
    def refuse_unknown(cls, data: Mapping[str, Any]) -> None:
        """Raise a `SettingError` for a key that is no setting, with the name that was meant."""
        refuse_sb3_names(cls, data)
        super().refuse_unknown(data)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed. They then count as given."""
        names = tuple(name for name in self._pending if name not in changes)
        unset = vars(self)["_unset"]._replace(names=names)
        return self._copy(unset, self._given_names | changes.keys(), changes)

    def for_task(self, task: Any) -> Self:
        """Return this agent with a task's defaults in place of the settings that were not given.

        The task is an `Env` or a `Spec`. The defaults' schedules span the length given to
        `absolute`. Without one they span the default `steps`, and the learning rate ends at a tenth
        of its start, so that a longer loop still learns.

        Examples:
            >>> purerl.PPO(epochs=2).for_task(purerl.envs.make("purerl/CartPole-v1")).normalize_obs
            True
        """
        spec = getattr(task, "spec", task).seen
        if not (self._pending or spec.standardized):
            return self
        key = task_kind(spec), spec.standardized
        if key not in (known := vars(self).setdefault("_by_task", {})):
            steps = vars(self)["_unset"].steps
            config = self._task_config(spec, dict(self.items()), steps)
            values = {k: value for k, value in config["agent"].items() if k in self._pending}
            for name, value in values.items():
                if isinstance(value, Schedule):
                    value = value.unending() if not steps and name in STEP_SIZES else value
                    values[name] = value.absolute(steps or config["steps"])
            known[key] = self._copy(Unset(), self._given_names, values)._adapted_to(spec)
        return known[key]

    def without_task_defaults(self) -> Self:
        """Return this agent with its class's own defaults, mostly the paper's, on every task."""
        return self._copy(Unset(), self._given_names, {})

    @property
    def _pending(self) -> tuple[str, ...]:
        """The names of the settings that have yet to take a task's default."""
        return vars(self)["_unset"].names

    @property
    def _given_names(self) -> frozenset[str]:
        """The names of the settings that the user has given. A copy made by JAX has none."""
        return vars(self).get("_given", frozenset())

    @classmethod
    def _task_config(
        cls, spec: Spec, given: Mapping[str, Any], steps: int | None
    ) -> dict[str, Any]:
        """Return the class's default config for the spec's kind of task. Subclasses adjust it."""
        return class_defaults(cls, task_kind(spec))

    def _adapted_to(self, spec: Spec) -> Self:
        """Return these settings with any changes that the task demands; by default none."""
        return self

    def _with_defaults(self, **changes: Any) -> Self:
        """Return a copy with some settings changed, which do not count as given."""
        return self._copy(vars(self)["_unset"], self._given_names, changes)

    def _with_run_length(self, steps: int, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes` applied, whose task-default schedules will span `steps`.

        Changes to settings that still await a default are dropped, and an earlier length is kept.
        """
        unset = vars(self)["_unset"]
        changes = {name: value for name, value in changes.items() if name not in unset.names}
        return self._copy(unset._replace(steps=unset.steps or steps), self._given_names, changes)

    def _decided(self) -> dict[str, Any]:
        return {name: value for name, value in self.items() if name not in self._pending}

    def _as_layer(self) -> dict[str, Any]:
        if self._pending and "_given" in vars(self):
            return {name: value for name, value in self.items() if name in self._given_names}
        return self._decided()

    def _copy(self, unset: Unset, given: frozenset[str], changes: Mapping[str, Any]) -> Self:
        usual: Any = {f.name: f.default for f in dataclasses.fields(self) if f.name in unset.names}
        copy = dataclasses.replace(self, **usual, **changes, _unset=unset)
        vars(copy)["_given"] = given
        return copy


def task_kind(spec: Spec) -> TaskKind:
    """Classify a task: `"pixels"` with images, else `"vector"` if discrete, else `"continuous"`."""
    return "pixels" if spec.has_images else "vector" if spec.discrete else "continuous"


def class_defaults(kind: type, task: TaskKind) -> dict[str, Any]:
    """Return the `task_defaults` for `task` from the nearest class in `kind`'s MRO that has any.

    A setting that a subclass of that class declares again is left out.
    """
    declared: set[str] = set()
    for base in kind.__mro__:
        if found := vars(base).get("task_defaults", {}).get(task):
            agent = {k: v for k, v in found.get("agent", {}).items() if k not in declared}
            return {**found, "agent": agent}
        declared |= inspect.get_annotations(base).keys()
    return {"agent": {}}


def _with_task_defaults(agent: Any, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method to run on `agent.for_task(spec)` whenever an argument is or has a spec."""

    @functools.wraps(method)
    def call(*arguments: Any, **named: Any) -> Any:
        for argument in (*arguments, *named.values()):
            if isinstance(spec := getattr(argument, "spec", argument), Spec):
                return getattr(agent.for_task(spec), name)(*arguments, **named)
        return method(*arguments, **named)

    return call
