"""The object that a notebook or a script holds."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import jax
import numpy as np

from purerl.agents import Agent, TrainState
from purerl.envs.spaces import pack
from purerl.errors import InputError, suggest
from purerl.loops.evaluation import choose_actions, values_of
from purerl.report.history import History, Table
from purerl.report.playback import Playback
from purerl.run.keeper import Keeper, Length
from purerl.store import policy
from purerl.store.resolve import Source
from purerl.training import playing, seeds
from purerl.training.driver import Callback
from purerl.types import PyTree, Spec

if TYPE_CHECKING:
    from purerl.report.figures import Plot

PathLike = str | os.PathLike[str]
Callbacks = Callback | Iterable[Callback]
ActMode = Literal["greedy", "eval"]


class Run:
    """An agent with its environment and its folder. A new one is untrained until `fit`.

    Args:
        config: An agent object, a preset, a YAML file, an algorithm's name or a mapping.
        env: An id, a Gymnasium environment, a function that makes one, a `Task`, or the result
            of `purerl.envs.make`. The run steps copies of an object, never the object itself.
        out: The run folder; by default a new one under `runs/`.
        progress: Whether `fit` shows its progress and its result.
        overrides: Config keys, such as `seed=1` or `agent={"n_step": 3}`.
    """

    def __init__(
        self,
        config: Source,
        /,
        env: Any = None,
        *,
        out: PathLike | None = None,
        progress: bool = True,
        **overrides: Any,
    ) -> None:
        keys = overrides if env is None else overrides | {"env": env}
        self._keeper = Keeper.create(config, keys, out, progress)

    @classmethod
    def _of(cls, keeper: Keeper) -> Self:
        run = object.__new__(cls)
        run._keeper = keeper
        return run

    @functools.cached_property
    def _act_keys(self) -> Iterator[jax.Array]:
        key_for = functools.partial(seeds.key_for, self._keeper.config.seed, seeds.ACT)
        return map(key_for, itertools.count())  # unlike a generator, threads can share it

    @property
    def path(self) -> Path:
        """The run folder, or the exported file."""
        return self._keeper.path

    @property
    def agent(self) -> Agent:
        return self._keeper.config.agent

    @property
    def state(self) -> TrainState:
        """The train state behind the run's result; within a callback, the latest one."""
        return self._keeper.state

    @property
    def config(self) -> dict[str, Any]:
        """Every setting, as in `config.yaml`."""
        return self._keeper.config.to_config()

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of `summary.json`."""
        return self._keeper.folder.read_summary()

    @property
    def history(self) -> History:
        """The columns of `metrics.jsonl` by name, and as `episodes` those of `episodes.csv`."""
        history = History.of_rows(self._keeper.folder.read_metrics())
        history.episodes = Table(self._keeper.folder.read_episodes())
        return history

    def fit(
        self,
        steps: int | None = None,
        *,
        episodes: int | None = None,
        max_episode_steps: int | None = None,
        reset: bool = False,
        callbacks: Callbacks = (),
    ) -> Self:
        """Train on from the latest state, then evaluate. Interrupting it loses nothing.

        Args:
            steps: So many more. With no length, it finishes an interrupted fit, or else the
                length that the run was made with.
            episodes: Until so many more have finished; with `steps`, whichever comes first.
            max_episode_steps: The run's time limit from now on, in evaluation too.
            reset: Start over, in a new folder beside the old one.
            callbacks: Functions of each row of metrics. One that returns True stops the run.
        """
        length = Length(steps=steps, episodes=episodes, max_episode_steps=max_episode_steps)
        functions = as_callbacks(callbacks)
        if reset:
            self._keeper.start_over()
        self._keeper.fit(functools.partial(length.added_to, self._keeper.planned), functions)
        return self

    def act(self, obs: Any, mode: ActMode = "greedy") -> np.ndarray:
        """Raw observations `[B, ...]` → actions `[B, ...]`, ready for `env.step`.

        Those of a `Dict` or `Tuple` space are a dict or tuple of such arrays.

        Args:
            mode: `"greedy"` is deterministic. `"eval"` is the policy whose score is reported. It
                may sample or take random actions, and draws afresh at each call.
        """
        actions, memory = self.act_with_memory(obs, mode=mode)
        if memory is not None:
            raise InputError(
                f"{type(self.agent).__name__} has a memory, which act would drop. Call "
                "actions, memory = run.act_with_memory(obs, memory), with None at first."
            )
        return actions

    def act_with_memory(
        self, obs: Any, memory: PyTree = None, starts: Any = False, mode: ActMode = "greedy"
    ) -> tuple[np.ndarray, PyTree]:
        """As `act`, for any agent. Also returns the memory to pass with the next observations.

        Args:
            memory: None at the start of an episode.
            starts: `[B]`, which observations are the first of a new episode.
        """
        if mode not in (modes := get_args(ActMode)):
            raise InputError(f"Unknown mode '{mode}'.{suggest(mode, modes)}")
        batch = _batch(obs, self.state.spec)
        _check_memory(memory, len(batch))
        if np.shape(starts) not in ((), (len(batch),)):
            raise InputError(f"starts should have shape [{len(batch)}], not {np.shape(starts)}.")
        starts = np.broadcast_to(np.asarray(starts, bool), len(batch))
        with jax.default_device(self._keeper.device):
            key = next(self._act_keys) if mode == "eval" else jax.random.key(0)
            actions, memory = choose_actions(
                self.agent, self.state, batch, memory, starts, key, mode
            )
        return np.asarray(actions), memory

    def values(self, obs: Any, memory: PyTree = None) -> np.ndarray:
        """Raw observations `[B, ...]` → action values `[B, A]`, or state values `[B]`."""
        batch = _batch(obs, self.state.spec)
        _check_memory(memory, len(batch))
        with jax.default_device(self._keeper.device):
            return np.asarray(values_of(self.agent, self.state, batch, memory))

    def evaluate(
        self,
        episodes: int | None = None,
        *,
        seed: int | None = None,
        env: Any = None,
        snapshot: Any = None,
        snapshot_every: float | None = None,
    ) -> dict[str, float]:
        """Play whole episodes, and return `return_mean`, `return_std` and `episodes`.

        With no arguments this repeats the run's final evaluation.

        Args:
            env: Another environment with the same observations and actions.
            snapshot: An Atari snapshot, or its file, to start from. Returns count from there.
            snapshot_every: Save an Atari game whenever its score passes the next multiple of this.
        """
        options = playing.Options(
            episodes=episodes, seed=seed, env=env, snapshot=snapshot, snapshot_every=snapshot_every
        )
        keeper = self._keeper
        with jax.default_device(keeper.device):
            return playing.score(keeper.config, self.state, options, keeper.snapshots)

    def play(
        self,
        video: PathLike | None = None,
        *,
        episodes: int = 1,
        max_steps: int | None = None,
        seed: int | None = None,
        env: Any = None,
        snapshot: Any = None,
        snapshot_every: float | None = None,
        window: bool | None = None,
    ) -> Playback:
        """Record episodes, which a notebook shows as a video. Other arguments are `evaluate`'s.

        Args:
            video: An `.mp4` or `.gif` file to write.
            max_steps: Stop after so many in all.
            window: Show them live; by default where there is a screen, no notebook and no `video`.
        """
        options = playing.Options(
            episodes=episodes,
            max_steps=max_steps,
            seed=seed,
            env=env,
            snapshot=snapshot,
            snapshot_every=snapshot_every,
        )
        keeper = self._keeper
        with jax.default_device(keeper.device):
            return playing.show(keeper.config, self.state, options, keeper.snapshots, video, window)

    def plot(
        self,
        *others: "Run",
        x: str = "steps",
        window: int | None = None,
        thresholds: Sequence[float] | float | None = None,
    ) -> "Plot":
        """The learning curve, with those of `others`, as a matplotlib figure.

        Args:
            x: `"steps"`, `"episodes"` or `"time"`.
            window: Episodes in the moving average; by default up to 100.
            thresholds: Returns to mark; by default the environment's own.
        """
        from purerl.report.curves import learning_curves  # `load` has no need of matplotlib

        if strays := [other for other in others if not isinstance(other, Run)]:
            raise InputError(f"plot takes other runs, and keywords such as x=, not {strays[0]!r}.")
        folders = [run._keeper.folder for run in (self, *others)]
        return learning_curves(folders, x, window, thresholds)

    def export(self, path: PathLike, *, half: bool = False) -> Path:
        """Write the policy as one file that `load` opens; with `half`, as float16."""
        policy.export(path, self._keeper.config, self.state, half)
        return Path(path)

    def close(self) -> None:
        """Free the replay and the simulators. A later `fit` goes on from the checkpoint."""
        self._keeper.close()

    def __repr__(self) -> str:
        return f"<Run of {self._keeper.describe()}>"


def as_callbacks(callbacks: Any) -> list[Callback]:
    several = isinstance(callbacks, Iterable) and not isinstance(callbacks, str | Mapping)
    functions = list(callbacks) if several else [callbacks]
    if not all(map(callable, functions)):
        raise InputError(f"callbacks should be functions of the metrics, not {callbacks!r}.")
    return functions


def _check_memory(memory: PyTree, rows: int) -> None:
    if any(np.shape(leaf)[:1] != (rows,) for leaf in jax.tree.leaves(memory)):
        raise InputError(f"memory should be what act_with_memory gave for {rows} observations.")


def _batch(obs: Any, spec: Spec) -> np.ndarray:
    packed = getattr(obs, "shape", ())[1:] == spec.obs_shape and obs.dtype.kind == "f"
    if spec.parts and not packed:
        return pack(spec, obs)
    batch = np.asarray(obs)
    if batch.ndim == 0 or batch.shape[1:] != spec.obs_shape:
        hint = " For a single one, pass obs[None]." if batch.shape == spec.obs_shape else ""
        wanted = ", ".join(["B", *map(str, spec.obs_shape)])
        raise InputError(f"Observations should have shape [{wanted}], not {batch.shape}.{hint}")
    if spec.obs_dtype == "uint8" and (batch.astype(np.uint8) != batch).any():
        raise InputError("Observations should be raw: whole numbers from 0 to 255, not scaled.")
    return batch.astype(spec.obs_dtype, copy=False)
