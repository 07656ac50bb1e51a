"""`train`, `load` and the `Run` that both return."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purerl import __version__
from purerl.agents import Agent, TrainState
from purerl.envs import Env
from purerl.errors import InputError, RunError
from purerl.loops import Evaluation, Trainer, evaluate
from purerl.report.progress import Display
from purerl.settings import SettingError, Unsaved
from purerl.store import checkpoints
from purerl.store.config import Config, Which
from purerl.store.folder import RunFolder
from purerl.store.resolve import Source, refuse_unsaved, resolve
from purerl.training import seeds
from purerl.training.driver import Driver
from purerl.training.process import CompileClock, choose_device, deferred_interrupt
from purerl.types import Array


class Run:
    """A trained agent with its folder. Get one from `train` or `load`.

    Attributes:
        path: The run folder.
        agent: The hyperparameters.
        state: The train state of the chosen checkpoint.
    """

    def __init__(self, folder: RunFolder, config: Config, which: Which, device: Any) -> None:
        self._folder, self._config, self._device = folder, config, device
        self.path, self.agent = folder.path, config.agent
        with jax.default_device(device):
            self.state = checkpoints.restore(checkpoints.find(folder, which), config.agent)

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, as in `config.yaml`."""
        return self._config.to_config()

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of `summary.json`."""
        return self._folder.read_summary()

    def act(self, obs: Any) -> np.ndarray:
        """Raw observations `[B, ...]` → greedy actions `[B, ...]`, ready for `env.step`."""
        with jax.default_device(self._device):
            return np.asarray(_greedy(self.agent, self.state, self._batch(obs)))

    def values(self, obs: Any) -> np.ndarray:
        """Raw observations `[B, ...]` → action values `[B, A]`, or state values `[B]`."""
        with jax.default_device(self._device):
            return np.asarray(_values(self.agent, self.state, self._batch(obs)))

    def evaluate(
        self, episodes: int | None = None, *, seed: int | None = None, env: Any = None
    ) -> dict[str, float]:
        """Play whole episodes, and return `return_mean`, `return_std` and `episodes`.

        With no arguments this repeats the run's final evaluation. `env` names another
        environment with the same observations and actions.
        """
        config = self._config if seed is None else self._config.replace(seed=seed)
        if episodes is not None:
            if episodes < 1:
                raise InputError(f"episodes should be at least 1, not {episodes}.")
            config = config.replace(eval=config.eval.replace(final_episodes=episodes))
        if env is not None:
            config = config.replace(env=env, env_options={}, simulator="auto", atari="auto")
        if isinstance(config.env, Unsaved):
            raise SettingError("env", config.env.problem)
        refuse_unsaved(config.env_options, "env_options.")
        with jax.default_device(self._device), config.make_eval_env() as eval_env:
            if eval_env.spec != self.state.spec:
                raise InputError(
                    f"{eval_env.name} has {eval_env.spec}, but the run was trained on "
                    f"{self.state.spec}."
                )
            return _final_evaluation(config, self.state, eval_env).summary()

    def __repr__(self) -> str:
        return f"<Run of {_title(self._config)} at step {int(self.state.steps):,} in {self.path}>"

    def _batch(self, obs: Any) -> np.ndarray:
        spec, batch = self.state.spec, np.asarray(obs)
        if batch.ndim == 0 or batch.shape[1:] != spec.obs_shape:
            hint = " For a single one, pass obs[None]." if batch.shape == spec.obs_shape else ""
            wanted = ", ".join(["B", *map(str, spec.obs_shape)])
            raise InputError(f"Observations should have shape [{wanted}], not {batch.shape}.{hint}")
        if spec.obs_dtype == "uint8" and (batch.astype(np.uint8) != batch).any():
            raise InputError("Observations should be raw: whole numbers from 0 to 255, not scaled.")
        return batch.astype(spec.obs_dtype, copy=False)


def train(
    config: Source,
    /,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **overrides: Any,
) -> Run:
    """Train an agent, as `purerl train` does.

    Args:
        config: A preset, a YAML file, an algorithm's name, or a mapping of config keys.
        out: The run folder; by default a new one under `runs/`.
        progress: Whether to print progress and the result.
        overrides: Config keys, such as `seed=1` or `agent={"n_step": 3}`. `agent` may also be an
            agent object, and `env` a function that makes a Gymnasium environment.

    Raises:
        InputError: Before anything is compiled or written.
        RunError: If training cannot go on. The checkpoints so far stay usable.
    """
    return train_with(config, overrides, out, progress)


def train_with(
    source: Source, overrides: Mapping[str, Any], out: Any = None, progress: bool = True
) -> Run:
    """`train` with the overrides in a mapping, where no key can be taken for an argument."""
    config = resolve(source, overrides)
    device = choose_device(config.device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_device(device))
        env = stack.enter_context(config.make_env())
        eval_env = stack.enter_context(config.make_eval_env())
        trainer = Trainer(config.agent, env, config.loop, config.lag)
        config = config.replace(loop=trainer.loop, lag=trainer.lag)
        name = config.algorithm if isinstance(source, Mapping) else Path(source).stem
        folder = RunFolder.unused(name) if out is None else RunFolder(out)
        folder.create(config)
        stack.enter_context(_disk_errors(folder))

        display = Display(config.steps, progress)
        display.say(
            f"{_title(config)}: device {device.device_kind}, {trainer.loop} loop, "
            f"{env.num_envs} environments on {env.simulator}"
        )
        stack.enter_context(display)
        compiling = stack.enter_context(CompileClock())
        driver = Driver(config, trainer, eval_env, folder, display, compiling)
        outcome: dict[str, Any] = {"stopped_by": "error"}
        try:
            with deferred_interrupt() as interrupted:
                outcome["stopped_by"] = driver.train(interrupted)
            if outcome["stopped_by"] == "interrupt":
                display.say(f"Interrupted. The latest parameters are saved in {folder.path}")
                raise KeyboardInterrupt
            run = Run(folder, config, config.eval.checkpoint, device)
            outcome["checkpoint_steps"] = int(run.state.steps)
            outcome |= _final_evaluation(config, run.state, eval_env).summary()
        except KeyboardInterrupt:
            outcome["stopped_by"] = "interrupt"
            raise
        finally:
            _conclude(folder, config, driver.totals() | outcome | {"device": device.device_kind})
    display.say(_result(folder))
    return run


def load(
    path: str | os.PathLike[str],
    *,
    checkpoint: Which | None = None,
    device: str = "auto",
    agent: Agent | None = None,
    env: Any = None,
) -> Run:
    """Open a run folder, with the settings that it was trained with.

    Args:
        checkpoint: `"best"` or `"latest"`; by default the one behind the run's result.
        agent: The agent again, if it held a Flax module of your own, which no config can.
        env: The environment again, if it was a Python object and is to be evaluated on.
    """
    if checkpoint not in (None, "best", "latest"):
        raise InputError(f"checkpoint should be 'best' or 'latest', not {checkpoint!r}.")
    folder = RunFolder(Path(path))
    data = folder.read_config()
    checkpoints.find(folder, "latest")  # a newer format is named before its keys are refused
    if agent is not None:
        data |= {"agent": agent, "algorithm": type(agent).__name__.lower()}
    config = Config.from_config(data if env is None else data | {"env": env})
    return Run(folder, config, checkpoint or config.eval.checkpoint, choose_device(device))


@contextlib.contextmanager
def _disk_errors(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"The run in {folder.path} cannot go on: {error}") from error


def _final_evaluation(config: Config, state: TrainState, env: Env) -> Evaluation:
    key = seeds.key_for(config.seed, seeds.FINAL_EVALUATION)
    return evaluate(config.agent, state, env, key, config.eval.final_episodes)


def _conclude(folder: RunFolder, config: Config, facts: dict[str, Any]) -> None:
    from purerl.report.plots import learning_curve  # `load` has no need of matplotlib

    no_result = dict.fromkeys(("return_mean", "return_std", "episodes"))
    folder.write_summary(no_result | facts | {"version": __version__})
    learning_curve(folder, f"{_title(config)}, seed {config.seed}").savefig(folder.curve)


def _title(config: Config) -> str:
    env = config.env
    name = env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
    return f"{type(config.agent).__name__} on {env.name if isinstance(env, Unsaved) else name}"


def _result(folder: RunFolder) -> str:
    return (
        "Return {return_mean:,.1f} ± {return_std:,.1f} over {episodes} fresh episodes, with the "
        "parameters of step {checkpoint_steps:,}\n"
        "{steps:,} steps and {updates:,} updates in {seconds:,.1f} s "
        "({compile_seconds:,.1f} s compiling), {steps_per_second:,.0f} steps/s\n"
        "Learning curve: {curve}"
    ).format(curve=folder.curve, **folder.read_summary())


@jax.jit
def _greedy(agent: Agent, state: TrainState, obs: Array) -> Array:
    memory = agent.init_memory(state.spec, len(obs))
    return state.spec.to_env(agent.act(state, obs, jax.random.key(0), memory, "greedy")[0])


@jax.jit
def _values(agent: Agent, state: TrainState, obs: Array) -> Array:
    return agent.values(state, obs)
