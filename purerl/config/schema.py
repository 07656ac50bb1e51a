"""The keys of a config. An agent's keys are the fields of its class."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import gymnasium
import pydantic

from purerl import envs
from purerl.agents import Agent
from purerl.agents.base import agent_class, algorithms
from purerl.agents.defaults import Unset
from purerl.config import literals
from purerl.config.plain import title
from purerl.envs.atari.games import Resize, Rewards
from purerl.envs.gymnasium.copies import Copies
from purerl.envs.ids import atari_game
from purerl.envs.info import chosen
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
from purerl.types import MAX_STEPS

Device = Literal["auto", "cpu", "gpu"]
Which = Literal["best", "latest"]

_LITERALS = pydantic.BeforeValidator(literals.read)
_ENV_KEYS = (
    *("num_envs", "simulator", "processes", "env_groups", "max_episode_steps"),
    *("atari", "atari_resize", "atari_rewards", "wrappers", "info", "action_mask", "uint8"),
)


class Eval(Settings):
    """Evaluation, on environments and seeds of its own.

    Attributes:
        every: Steps between evaluations; by default a tenth of the run, and 0 for none.
        episodes: Episodes in each of those.
        final_episodes: Episodes in the evaluation that gives the run's result.
        checkpoint: The parameters that the result, `load` and `purerl eval` use.
        best_by: The logged figure that the best of them is highest in, or after a `-`, lowest.
        video: Whether each periodic evaluation also records an episode, of up to `video_steps`.
        snapshot_every: Save an Atari game whenever its score passes the next multiple of this.
    """

    every: Whole | None = None
    episodes: Count = 10
    final_episodes: Count = 100
    num_envs: Count = 10
    max_episode_steps: Count | None = None
    checkpoint: Which = "best"
    best_by: str = "eval_return_mean"
    video: bool = False
    video_steps: Count = 2_000
    snapshot_every: Positive | None = None


class Checkpointing(Settings):
    """When a checkpoint is written, besides at the end and on Ctrl-C or SIGTERM.

    Attributes:
        seconds: Between checkpoints; by default 60, or more if saving would take over 1%.
        every: Steps between further ones.
        replay: Whether they hold the replay.
    """

    seconds: Positive | None = None
    every: Count | None = None
    replay: bool = True


class Stop(Settings):
    """Reasons to stop before `steps`.

    Attributes:
        episodes: This many training episodes have finished.
        return_mean: The mean return of the last `window` training episodes has reached this.
        eval_return: The mean return of a periodic evaluation has reached this.
        at_least: One of these logged figures, by name, has risen to its value.
        at_most: One has fallen to its value.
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
    if not (isinstance(value, str | envs.Task) or callable(value)):
        raise ValueError("should be an id, an environment, a function that makes one, or a Task")
    return value


def _absolute_path(value: Any) -> Any:
    """So that a resume finds it from any folder."""
    is_path = isinstance(value, str | os.PathLike)
    return str(Path(value).expanduser().absolute()) if is_path else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


def _reworded(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        try:
            return read(value)
        except InputError as error:
            raise SettingError(
                "", str(error).removeprefix("info: ").removeprefix("info ")
            ) from None

    return check


class Config(Settings):
    """A whole run. The environment's keys are the arguments of `purerl.envs.make`."""

    algorithm: str
    env: Annotated[Any, pydantic.AfterValidator(_check_env)]
    env_options: Annotated[dict[str, Any], _LITERALS] = dataclasses.field(default_factory=dict)
    wrappers: Annotated[Any, _LITERALS, pydantic.AfterValidator(_reworded(listed))] = ()
    info: Annotated[Any, pydantic.AfterValidator(_reworded(chosen))] = None
    action_mask: bool = False
    uint8: Uint8 = "auto"
    simulator: SimulatorName = "auto"
    processes: Whole = 0
    env_groups: Count = 1
    atari: AtariProtocol = "auto"
    atari_resize: Resize | None = None
    atari_rewards: Rewards | None = None
    max_episode_steps: Count | None = None
    num_envs: Count = 8
    steps: Count = 100_000
    planned_steps: Count | None = None  # what the schedules span, where a `fit` has set `steps`
    seed: Whole = 0
    device: Device = "auto"
    devices: Count = 1
    deterministic: bool = False
    loop: LoopName = "auto"
    lag: Whole | None = None
    init_from: Annotated[str | None, pydantic.BeforeValidator(_absolute_path)] = None
    log_every: Count | None = None
    loggers: Annotated[
        tuple[Literal["tensorboard", "wandb"], ...], pydantic.BeforeValidator(_listed)
    ] = ()
    render: bool = False
    doctor: bool = True
    agent: Agent
    eval: Eval = Eval()
    stop: Stop = Stop()
    checkpoint: Checkpointing = Checkpointing()

    @classmethod
    def from_config(cls, data: Any) -> Self:
        cls.refuse_unknown(data)
        if not isinstance(agent := data.get("agent"), Agent):
            agent = build_agent(agent_class(data.get("algorithm")), data)
        # A config is whole: a setting that it lacks has its field's default, on any task.
        return super().from_config({**data, "agent": agent._copy(Unset(), frozenset(), {})})

    def to_config(self) -> dict[str, Any]:
        options = {key: literals.write(value) for key, value in self.env_options.items()}
        written = {"env_options": options, "wrappers": literals.write(list(self.wrappers))}
        return super().to_config() | as_plain(written)

    @classmethod
    def refuse_unknown(cls, data: Mapping[str, Any]) -> None:
        own = {field.name for field in dataclasses.fields(cls)}
        agents = {
            field.name for kind in algorithms().values() for field in dataclasses.fields(kind)
        }
        for key in data:
            if key in agents - own:
                raise SettingError(key, f"unknown key. Did you mean 'agent.{key}'?")
        super().refuse_unknown(data)

    @property
    def title(self) -> str:
        return title(self.to_config())

    @property
    def most_steps(self) -> int:
        return MAX_STEPS - 1 - self.agent.rollout_length * self.num_envs

    @property
    def eval_limit(self) -> int | None:
        """The time limit in evaluation, where it is not the environment's own."""
        return self.eval.max_episode_steps or self.max_episode_steps

    def validate(self) -> None:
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
        for key, name in self.figures():
            if name.startswith("eval_") and self.eval.every == 0:
                raise SettingError(key, "needs evaluations, but eval.every is 0.")

    def figures(self) -> list[tuple[str, str]]:
        """The logged figures that the user has named, each after the key that names it."""
        stop, best_by = self.stop, self.eval.best_by
        named = [
            (f"stop.{k}", name) for k in ("at_least", "at_most") for name in getattr(stop, k) or ()
        ]
        return named + [("eval.best_by", best_by.removeprefix("-"))] * (best_by != Eval.best_by)

    def absolute(self) -> Self:
        """This config with the lengths that depend on `steps`, and Atari's frames, written out."""
        every = max(self.steps // 10, 1) if self.eval.every is None else self.eval.every
        return self.replace(
            atari_resize=self.atari_resize or ("area" if atari_game(self.env) else None),
            agent=self.agent.absolute(self.steps),
            log_every=self.log_every or max(self.steps // 200, 1),
            eval=self.eval.replace(every=every),
        )

    def make_env(self, **changes: Any) -> envs.Env:
        refuse_unsaved({name: getattr(self, name) for name in ("env", "env_options", "wrappers")})
        arguments: dict[str, Any] = {name: getattr(self, name) for name in _ENV_KEYS} | {
            "options": self.env_options
        }
        return envs.make(self.env, **arguments | changes)

    def make_trainer(self, env: envs.Env) -> Trainer:
        names = "loop", "lag", "devices", "deterministic"
        return Trainer(self.agent, env, **{name: getattr(self, name) for name in names})

    def make_eval_env(self, **changes: Any) -> envs.Env:
        count = min(self.eval.num_envs, max(self.eval.episodes, self.eval.final_episodes))
        simulator = "ale" if self.eval.snapshot_every else self.simulator
        changes = {"num_envs": count, "env_groups": 1, "simulator": simulator} | changes
        env = self.make_env(max_episode_steps=self.eval_limit, **changes)
        check_environments(env, "eval.num_envs")
        if self.eval_limit is None and not env.time_limited:
            env = self.make_env(max_episode_steps=LONGEST_EVALUATION_EPISODE, **changes)
            env.time_limited = False  # not by any choice of the user's
        return env


def build_agent(kind: type[Agent], data: Mapping[str, Any]) -> Agent:
    """From the section `agent` of a config as plain data. An error names the whole key."""
    try:
        return kind.from_config(data.get("agent", {}))
    except UnknownKey as error:  # in a sweep over algorithms, it may be right for another
        problem = f"{error.problem} (The algorithm is {data['algorithm']}.)"
        raise SettingError(error.key, problem).under("agent") from None
    except SettingError as error:
        raise error.under("agent") from None


def refuse_unsaved(data: Mapping[str, Any] | Settings, parents: str = "") -> None:
    """A saved config only names its Python objects, which is enough to load but not to train."""
    for key, value in data.items():
        if isinstance(value := Unsaved.read(value), Unsaved):
            raise SettingError(f"{parents}{key}", value.problem)
        if key == "wrappers" and not parents and isinstance(value, list | tuple):
            value = dict(enumerate(value))
        if isinstance(value, Mapping | Settings):
            refuse_unsaved(value, f"{parents}{key}.")
