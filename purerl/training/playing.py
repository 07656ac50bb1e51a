"""A policy at play outside training: to be scored, or to be looked at."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purerl.agents import TrainState
from purerl.agents.uniform import Uniform
from purerl.envs import Env
from purerl.envs.ale import Ale, Snapshot
from purerl.errors import InputError
from purerl.loops import evaluate
from purerl.programs import repeatable
from purerl.report import playback, screens
from purerl.report.notebook import in_notebook
from purerl.report.playback import Playback
from purerl.report.video import check_format
from purerl.settings import Count, Positive, Settings, Whole
from purerl.store.config import Config, title
from purerl.store.revise import with_env
from purerl.store.snapshots import Milestones, load_snapshot
from purerl.training import seeds
from purerl.types import Spec


class Options(Settings):
    """The arguments of `Run.evaluate` and `Run.play`, checked."""

    episodes: Count | None = None
    max_steps: Count | None = None
    seed: Whole | None = None
    env: Any = None
    snapshot: Any = None
    snapshot_every: Positive | None = None

    def apply(self, config: Config) -> Config:
        config = config if self.env is None else with_env(config, self.env)
        return config if self.seed is None else config.replace(seed=self.seed)


def score(config: Config, state: TrainState, options: Options, snapshots: Path) -> dict[str, float]:
    """With no options, the run's final evaluation. Any new snapshots go into that folder."""
    config = options.apply(config)
    if options.episodes:
        config = config.replace(eval=config.eval.replace(final_episodes=options.episodes))
    key = seeds.key_for(config.seed, seeds.FINAL_EVALUATION)
    watch = milestones(state, options.snapshot_every, snapshots)
    with _environment(config, state.spec, options) as env, repeatable(config.deterministic):
        return evaluate(config.agent, state, env, key, config.eval.final_episodes, watch).summary()


def play(
    config: Config,
    state: TrainState | None,
    options: Options,
    snapshots: Path,
    window: bool = False,
    draw: bool = True,
) -> Playback:
    """Record whole episodes in one environment. With no `state`, actions are random."""
    config = options.apply(config)
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(
            _environment(config, state.spec if state else None, options, num_envs=1, render=draw)
        )
        agent = config.agent if state else Uniform()
        state = state or Uniform().state_for(env.spec)
        screen = None
        if window:
            screen = screens.Window(title(config.to_config()), env.fps)
            stack.callback(screen.close)
        key = seeds.key_for(config.seed, seeds.PLAY)
        watch = milestones(state, options.snapshot_every, snapshots)
        episodes = options.episodes or 1
        result = playback.record(
            agent, state, env, key, episodes, options.max_steps, screen, watch, draw
        )
    result.snapshots = watch.paths if watch else []
    return result


def show(
    config: Config,
    state: TrainState | None,
    options: Options,
    snapshots: Path,
    video: str | os.PathLike[str] | None,
    window: bool | None,
) -> Playback:
    """`play`, into a file or else by default in a window, if there is a screen and no notebook."""
    if video is not None:
        check_format(video)
    if window is None:
        window = video is None and screens.has_screen() and not in_notebook()
    result = play(config, state, options, snapshots, window)
    if video is not None:
        result.save(video)
    return result


def random_config(env: str) -> Config:
    return Config(algorithm="uniform", agent=Uniform(), env=env)


def milestones(state: TrainState, every: float | None, folder: Path) -> Milestones | None:
    return Milestones(folder, int(state.steps), every) if every else None


@contextlib.contextmanager
def _environment(
    config: Config, spec: Spec | None, options: Options, **changes: Any
) -> Iterator[Env]:
    origin = options.snapshot
    if isinstance(origin, str | os.PathLike):
        origin = load_snapshot(origin)
    if not isinstance(origin, Snapshot | None):
        raise InputError(f"snapshot should be a snapshot or its file, not {origin!r}.")
    if origin or options.snapshot_every:
        changes["simulator"] = "ale"
    with config.make_eval_env(**changes) as env:
        if spec and env.spec != spec:
            raise InputError(f"{env.name} has {env.spec}, but the run was trained on {spec}.")
        if origin and isinstance(env, Ale):
            env.start_from(origin)
        yield env
