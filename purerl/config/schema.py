"""The keys of a config, with their types and defaults. An agent's keys are its class's fields."""

import dataclasses
import difflib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import gymnasium
import numpy as np
import pydantic

from purerl import envs
from purerl.agents import Agent
from purerl.agents.base import agent_class, algorithms
from purerl.agents.defaults import Unset
from purerl.agents.sb3_names import SB3_NAMES, sb3_hint
from purerl.config.yaml_io import title
from purerl.data import reading
from purerl.data.options import DataOptions
from purerl.envs.atari.games import Resize, Rewards
from purerl.envs.gymnasium.copies import Copies
from purerl.envs.ids import atari_game
from purerl.envs.info import chosen
from purerl.envs.no_simulator import NoSimulator
from purerl.envs.registry import AtariProtocol, SimulatorName
from purerl.envs.spaces import Uint8
from purerl.envs.wrappers import listed
from purerl.errors import InputError, Unsaved
from purerl.loops.checks import check_environments, rollout_setting
from purerl.loops.evaluation import LONGEST_EVALUATION_EPISODE
from purerl.loops.trainer import LoopName, Trainer
from purerl.settings import (
    Count,
    Positive,
    Real,
    SettingError,
    Settings,
    UnknownKey,
    Whole,
    as_plain,
)
from purerl.types import MAX_STEPS, Dataset

# YAML and JSON have no form for these types, which `env_options` and wrappers' arguments may have.
# Each is stored as a mapping with one of these keys, so it is the same value after a resume.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "python/tuple": tuple,
    "python/set": set,
    "python/frozenset": frozenset,
    "python/dict": dict,  # as pairs, where a key is not text
    "python/range": lambda parts: range(*parts),
    "python/path": Path,
    "numpy/array": lambda parts: np.array(parts[2], parts[0]).reshape(parts[1]),
    "numpy/scalar": lambda parts: np.dtype(parts[0]).type(parts[1]),
}


Device = Literal["auto", "cpu", "gpu"]
BestOrLatest = Literal["best", "latest"]

_ENV_KEYS = (
    *("num_envs", "simulator", "processes", "env_groups", "max_episode_steps"),
    *("atari", "atari_resize", "atari_rewards", "wrappers", "info", "action_mask", "uint8"),
    *("max_set_size", "critic_only", "opponent"),
)


def encode_literals(value: Any) -> Any:
    """Return `value` with tuples, sets, arrays and the like as mappings that YAML can hold."""
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: encode_literals(item) for key, item in value.items()}
        return {
            "python/dict": [
                [encode_literals(key), encode_literals(item)] for key, item in value.items()
            ]
        }
    if isinstance(value, list):
        return list(map(encode_literals, value))
    if type(value) in (tuple, set, frozenset):
        items = value if isinstance(value, tuple) else sorted(value, key=repr)
        return {f"python/{type(value).__name__}": list(map(encode_literals, items))}
    if isinstance(value, tuple):  # a named tuple cannot be rebuilt
        return {"python": type(value).__qualname__}
    if isinstance(value, range):
        return {"python/range": [value.start, value.stop, value.step]}
    if isinstance(value, Path):
        return {"python/path": str(value)}
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return {"numpy/scalar": [value.dtype.name, value.item()]}
    if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind in "biuf":
        return {"numpy/array": [array.dtype.name, list(array.shape), array.ravel().tolist()]}
    return value


def decode_literals(value: Any) -> Any:
    """Restore the tuples, sets, arrays and other values that `encode_literals` encoded."""
    if isinstance(value, list):
        return list(map(decode_literals, value))
    if type(value) is not dict:
        return value
    if len(value) == 1 and (key := next(iter(value))) in _DECODERS:
        try:
            return _DECODERS[key](decode_literals(value[key]))
        except (TypeError, LookupError) as error:
            raise ValueError(f"should be a valid {key}") from error
    return {key: decode_literals(item) for key, item in value.items()}


def _check_opponent(value: Any) -> Any:
    if not (isinstance(value, str | Unsaved | None) or callable(value)):
        raise ValueError("should be random, a function, or its module:name")
    return value


Opponent = Annotated[Any, pydantic.AfterValidator(_check_opponent)]


class Eval(Settings):
    """The settings of evaluation, which has its own environments and random seeds.

    Attributes:
        every: Steps between evaluations; by default a tenth of the run, and 0 for none.
        episodes: Episodes in each periodic evaluation.
        final_episodes: Episodes in the evaluation that gives the run's result.
        checkpoint: The parameters that the result, `load` and `purerl eval` use.
        best_by: The logged metric that picks the best checkpoint; with a `-` in front, the lowest.
        video: Whether each periodic evaluation also records an episode, of up to `video_steps`.
        snapshot_every: Save an Atari game whenever its score passes the next multiple of this.
        opponent: In a game of two players, who plays the other; by default the run's `opponent`.
    """

    every: Whole | None = None
    episodes: Count = 10
    final_episodes: Count = 100
    num_envs: Count = 10
    max_episode_steps: Count | None = None
    checkpoint: BestOrLatest = "best"
    best_by: str = "eval_return_mean"
    video: bool = False
    video_steps: Count = 2_000
    snapshot_every: Positive | None = None
    opponent: Opponent = None


class Checkpointing(Settings):
    """When a checkpoint is written, besides at the end and on Ctrl-C or SIGTERM.

    Attributes:
        seconds: Time between checkpoints; by default 60, or more if saving would take over 1%.
        every: Steps between checkpoints, in addition to `seconds`.
        replay: Whether checkpoints include the replay buffer.
        keep: Whether the policy of each periodic evaluation is kept, in the folder `policies`.
    """

    seconds: Positive | None = None
    every: Count | None = None
    replay: bool = True
    keep: bool = False


class Curriculum(Settings):
    """Levels of a task, through which a run advances as it masters them.

    Attributes:
        levels: The `env_parameters` that each level changes, from the first level on.
        metric: The logged metric that says whether a level is mastered.
        at_least: The value of that metric at which the next level begins.
    """

    levels: tuple[dict[str, Any], ...] = ()
    metric: str = "return_mean"
    at_least: Real | None = None

    def validate(self) -> None:
        if self.levels and self.at_least is None:
            raise SettingError("at_least", f"is missing. At which {self.metric} is a level done?")
        if not self.levels and (self.at_least is not None or self.metric != Curriculum.metric):
            raise SettingError("levels", "is missing, as in [{size: 5}, {size: 8}].")


class Stop(Settings):
    """Reasons to stop before `steps`.

    Attributes:
        episodes: This many training episodes have finished.
        return_mean: The mean return of the last `window` training episodes has reached this.
        eval_return: The mean return of a periodic evaluation has reached this.
        at_least: One of these logged metrics has risen to the given value.
        at_most: One of these logged metrics has fallen to the given value.
    """

    episodes: Count | None = None
    return_mean: Real | None = None
    window: Count = 100
    eval_return: Real | None = None
    at_least: dict[str, Real] | None = None
    at_most: dict[str, Real] | None = None


def _check_env(value: Any) -> Any:
    if isinstance(value, gymnasium.Env):
        return Copies(value)
    if not (isinstance(value, str | envs.Task | None) or callable(value)):
        raise ValueError("should be an id, an environment, a function that makes one, or a Task")
    return value


def _absolute_path(value: Any) -> Any:
    """Return a path as an absolute one, so that a resume finds it from any working directory."""
    is_path = isinstance(value, str | os.PathLike)
    return str(Path(value).expanduser().absolute()) if is_path else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


def _as_setting_validator(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `read` so that its `InputError` becomes a `SettingError`, for the key to be added."""

    def check(value: Any) -> Any:
        try:
            return read(value)
        except InputError as error:
            raise SettingError(
                "", str(error).removeprefix("info: ").removeprefix("info ")
            ) from None

    return check


_LITERALS = pydantic.BeforeValidator(decode_literals)


class Config(Settings):
    """All settings of a run. The environment's keys are the arguments of `purerl.envs.make`."""

    algorithm: str
    env: Annotated[Any, pydantic.AfterValidator(_check_env)] = None
    env_options: Annotated[dict[str, Any], _LITERALS] = dataclasses.field(default_factory=dict)
    wrappers: Annotated[Any, _LITERALS, pydantic.AfterValidator(_as_setting_validator(listed))] = ()
    info: Annotated[Any, pydantic.AfterValidator(_as_setting_validator(chosen))] = None
    action_mask: bool = False
    uint8: Uint8 = "auto"
    max_set_size: Count | None = None
    critic_only: Annotated[tuple[str, ...], pydantic.BeforeValidator(_as_list)] = ()
    opponent: Opponent = None
    env_parameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    simulator: SimulatorName = "auto"
    processes: Whole | Literal["auto"] = "auto"
    env_groups: Count = 1
    atari: AtariProtocol = "auto"
    atari_resize: Resize | None = None
    atari_rewards: Rewards | None = None
    max_episode_steps: Count | None = None
    num_envs: Count = 8
    steps: Count = 100_000
    planned_steps: Count | None = None  # the schedules' length, if `fit` has changed `steps`
    seed: Whole = 0
    device: Device = "auto"
    devices: Count = 1
    deterministic: bool = False
    loop: LoopName = "auto"
    lag: Whole | None = None
    init_from: Annotated[str | None, pydantic.BeforeValidator(_absolute_path)] = None
    data: Annotated[str | None, pydantic.BeforeValidator(_absolute_path)] = None
    log_every: Count | None = None
    loggers: Annotated[
        tuple[Literal["tensorboard", "wandb"], ...], pydantic.BeforeValidator(_as_list)
    ] = ()
    render: bool = False
    doctor: bool = True
    agent: Agent
    eval: Eval = Eval()
    stop: Stop = Stop()
    checkpoint: Checkpointing = Checkpointing()
    curriculum: Curriculum = Curriculum()
    data_options: DataOptions = DataOptions()

    @classmethod
    def from_config(cls, data: Any) -> Self:
        cls.refuse_unknown(data)
        if not isinstance(agent := data.get("agent"), Agent):
            agent = build_agent(agent_class(data.get("algorithm")), data)
        # No task defaults apply here: a missing setting takes its field's default.
        return super().from_config({**data, "agent": agent._copy(Unset(), frozenset(), {})})

    def to_config(self) -> dict[str, Any]:
        options = {key: encode_literals(value) for key, value in self.env_options.items()}
        written = {"env_options": options, "wrappers": encode_literals(list(self.wrappers))}
        return super().to_config() | as_plain(written)

    @classmethod
    def refuse_unknown(cls, data: Mapping[str, Any]) -> None:
        """Raise if `data` has an unknown key, and suggest `agent.KEY` for an agent's setting."""
        own = {field.name for field in dataclasses.fields(cls)}
        agents = {
            field.name for kind in algorithms().values() for field in dataclasses.fields(kind)
        }
        for key in data:
            if key in agents - own:
                raise SettingError(key, f"unknown key. Did you mean 'agent.{key}'?")
            if key not in own and key in SB3_NAMES:
                kind = algorithms().get(str(data.get("algorithm")))
                raise SettingError(key, sb3_hint(key, kind, "agent."))
            if key not in own and difflib.get_close_matches(str(key), ["minutes"], cutoff=0.8):
                meant = "unknown key. Did you mean 'minutes'?"
                raise SettingError(key, "is only for a new run." if key == "minutes" else meant)
        super().refuse_unknown(data)

    @property
    def title(self) -> str:
        return title(self.to_config())

    @property
    def most_steps(self) -> int:
        """The largest `steps` for which the step counter cannot overflow."""
        return MAX_STEPS - 1 - self.agent.rollout_length * self.num_envs

    @property
    def eval_limit(self) -> int | None:
        """The episode step limit in evaluation, or None for the environment's own limit."""
        return self.eval.max_episode_steps or self.max_episode_steps

    @property
    def first_parameters(self) -> dict[str, Any]:
        """The `env_parameters` with which the run starts: on any curriculum's first level."""
        return self.env_parameters | (self.curriculum.levels or [{}])[0]

    def steered(self, agent: Mapping[str, Any], parameters: Mapping[str, Any]) -> Self:
        """Return the config that stays at these values of agent settings and `env_parameters`."""
        if not (agent or parameters or self.curriculum.levels):
            return self
        fixed = {"env_parameters": self.first_parameters | dict(parameters), "curriculum": {}}
        return self.replace(agent=self.agent.replace(**agent), **fixed)

    def validate(self) -> None:
        self._validate_data()
        for name in {k for x in self.curriculum.levels for k in x} - self.first_parameters.keys():
            raise SettingError("curriculum.levels", f"the first level has no value for '{name}'.")
        if "max_episode_steps" in self.first_parameters and self.eval_limit:
            key = "eval.max_episode_steps" if self.eval.max_episode_steps else "max_episode_steps"
            raise SettingError(key, "has no effect, since a parameter of that name sets the limit.")
        if self.checkpoint.keep and self.eval.every == 0:
            raise SettingError("checkpoint.keep", "needs evaluations, but eval.every is 0.")
        if self.opponent is not None and getattr(self.agent, "self_play", False):
            raise SettingError(
                "opponent", "would replace self-play. For scores, set eval.opponent."
            )
        if (most := self.most_steps) < MAX_STEPS // 2:
            length = self.agent.rollout_length
            raise SettingError(
                "num_envs" if self.num_envs >= length else f"agent.{rollout_setting(self.agent)}",
                f"is too large: one rollout of {length:,} steps in {self.num_envs:,} environments "
                "would fill the memory and the step counter.",
            )
        if self.steps > most:
            raise SettingError("steps", f"would overflow the step counter; the most is {most:,}.")
        if self.eval.video and self.eval.every == 0:
            raise SettingError("eval.video", "needs evaluations, but eval.every is 0.")
        if self.stop.eval_return is not None and self.eval.every == 0:
            raise SettingError("stop.eval_return", "needs evaluations, but eval.every is 0.")
        for key, name in self.named_metrics():
            if name.startswith("eval_") and self.eval.every == 0:
                raise SettingError(key, "needs evaluations, but eval.every is 0.")

    def _validate_data(self) -> None:
        """Raise a `SettingError` for a key that a run with or without `data` would ignore."""
        if self.env is None and self.data is None:
            raise SettingError("env", "is missing. Name an environment, as in env=CartPole-v1.")
        if self.data is None and self.data_options != DataOptions():
            raise SettingError("data_options", "has no effect, since there is no data.")
        bounds = self.data_options.action_low or self.data_options.action_high
        if self.env is not None and bounds:
            raise SettingError("data_options", "cannot give the actions' bounds, which env has.")
        of_acting = {"render": self.render, "num_envs": self.num_envs > 1}
        of_acting |= {
            f"stop.{k}": getattr(self.stop, k) is not None for k in ("episodes", "return_mean")
        }
        for key in (key for key in of_acting if of_acting[key] and self.agent.offline):
            raise SettingError(key, f"has no effect, since {self.algorithm} trains without acting.")
        of_env = {k: getattr(self, k) for k in ("env_options", "wrappers", "info", "action_mask")}
        of_env |= {k: getattr(self, k) for k in ("max_set_size", "critic_only", "opponent")}
        of_env |= {"env_parameters": self.first_parameters}
        of_env |= {"max_episode_steps": self.eval_limit, "eval.every": self.eval.every}
        for key in (key for key in of_env if of_env[key] and self.env is None):
            raise SettingError(key, "needs a simulator. Give an env.")

    def named_metrics(self) -> list[tuple[str, str]]:
        """Return `(key, metric)` for each metric that a stop, a curriculum or `best_by` names."""
        stop, best_by = self.stop, self.eval.best_by
        named = [
            (f"stop.{k}", name) for k in ("at_least", "at_most") for name in getattr(stop, k) or ()
        ]
        named += [("curriculum.metric", self.curriculum.metric)] * bool(self.curriculum.levels)
        return named + [("eval.best_by", best_by.removeprefix("-"))] * (best_by != Eval.best_by)

    def absolute(self) -> Self:
        """Return the config with schedule lengths, periods and Atari resizing made explicit.

        By default it evaluates 10 times and logs 200 times in a run, and resizes by area.
        """
        usual = 0 if self.env is None else max(self.steps // 10, 1)
        every = usual if self.eval.every is None else self.eval.every
        return self.replace(
            atari_resize=self.atari_resize or ("area" if atari_game(self.env) else None),
            agent=self.agent.absolute(self.steps),
            log_every=self.log_every or max(self.steps // 200, 1),
            eval=self.eval.replace(every=every),
        )

    def make_env(self, *, real: bool = False, **changes: Any) -> envs.Env:
        """Make the training environments. `changes` override arguments of `envs.make`.

        They are no twin in JAX if they have to be `real`, or if the loop is for a host's simulator.
        With no `env`, they only have the spaces of the data.
        """
        if self.env is None:
            steps = reading.read_steps(str(self.data), self.data_options)
            return NoSimulator(reading.spec_of(steps, self.data_options), Path(str(self.data)).name)
        refuse_unsaved({name: getattr(self, name) for name in ("env", "env_options", "wrappers")})
        arguments: dict[str, Any] = {name: getattr(self, name) for name in _ENV_KEYS}
        arguments |= {"options": self.env_options, "parameters": self.first_parameters, **changes}
        refuse_unsaved({"opponent": arguments["opponent"]})
        env = envs.make(self.env, **arguments)
        if env.core.is_twin and (real or self.loop == "pipelined" or self.lag):
            arguments["simulator"] = "envpool"
            return envs.make(self.env, **arguments)
        return env

    def make_trainer(self, env: envs.Env, data: Dataset | None = None) -> Trainer:
        names = "loop", "lag", "devices", "deterministic"
        return Trainer(self.agent, env, data=data, **{name: getattr(self, name) for name in names})

    def make_eval_env(self, **changes: Any) -> envs.Env:
        """Make the evaluation environments, with a limit of 100,000 steps if the task has none.

        `changes` override arguments of `envs.make`. It raises if they would not fit in memory.
        """
        count = min(self.eval.num_envs, max(self.eval.episodes, self.eval.final_episodes))
        simulator = "ale" if self.eval.snapshot_every else self.simulator
        changes = {
            "num_envs": count,
            "env_groups": 1,
            "simulator": simulator,
            "real": True,
            "opponent": self.eval.opponent or self.opponent,
        } | changes
        env = self.make_env(max_episode_steps=self.eval_limit, **changes)
        check_environments(env, "eval.num_envs")
        if self.eval_limit is None and not env.time_limited:
            env = self.make_env(max_episode_steps=LONGEST_EVALUATION_EPISODE, **changes)
            env.time_limited = False  # the limit is a safeguard, and not part of the task
        return env


def build_agent(kind: type[Agent], data: Mapping[str, Any]) -> Agent:
    """Build an agent of class `kind` from the `agent` section of a config's plain `data`."""
    try:
        return kind.from_config(data.get("agent", {}))
    except UnknownKey as error:  # in a sweep over algorithms, it may be right for another
        problem = f"{error.problem} (The algorithm is {data['algorithm']}.)"
        raise SettingError(error.key, problem).under("agent") from None
    except SettingError as error:
        raise error.under("agent") from None


def refuse_unsaved(data: Mapping[str, Any] | Settings, parents: str = "") -> None:
    """Raise if a config has only the name of a Python object where training needs the object."""
    for key, value in data.items():
        if isinstance(value := Unsaved.read(value), Unsaved):
            raise SettingError(f"{parents}{key}", value.problem)
        if key == "wrappers" and not parents and isinstance(value, list | tuple):
            value = dict(enumerate(value))
        if isinstance(value, Mapping | Settings):
            refuse_unsaved(value, f"{parents}{key}.")
