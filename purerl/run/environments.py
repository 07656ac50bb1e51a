"""A run's environments for training, evaluation and video."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from purerl.agents import TrainState
from purerl.config.schema import Config
from purerl.envs import Env, goals
from purerl.envs.gymnasium.copies import (
    Copies,
    attributes_changed_by_play,
    snapshot,
    user_classes_and_modules,
)
from purerl.envs.gymnasium.env import Gymnasium
from purerl.envs.gymnasium.groups import CannotOpen
from purerl.errors import InputError, RunError
from purerl.health.preflight import (
    Trajectory,
    check_goal_rewards,
    drift_warning,
    preflight_check,
    random_trajectory,
)
from purerl.loops.evaluation import scores
from purerl.report.playback import check_can_watch
from purerl.run import seeds, steering
from purerl.settings import SettingError
from purerl.store.archives import MilestoneSnapshots
from purerl.store.folder import RunFolder
from purerl.store.provenance import is_redefined
from purerl.types import Spec


class Environments(contextlib.ExitStack):
    """Holds a run's `train`, `eval` and optional `video` environments. `close` frees them all.

    Attributes:
        take_turns: Whether the simulator can exist only once, so that only one batch is ever open.
        train_was_closed: Whether the training environments were closed, and so need a restart.
    """

    take_turns = train_was_closed = _preflight_done = _outdated = False
    _when_new: Trajectory | None = None
    _moving: set[str] | None = None

    def __init__(self, config: Config) -> None:
        super().__init__()
        if config.curriculum.levels:
            _check_levels(config)
        with contextlib.ExitStack() as stack:
            self.train = stack.enter_context(config.make_env(render=config.render))
            self.eval = stack.enter_context(config.make_eval_env())
            self.video = None
            if config.eval.video:
                self.video = stack.enter_context(config.make_eval_env(num_envs=1, render=True))
            if config.render:
                check_can_watch()
            # Refuse an environment that cannot render now, and not an hour into the run.
            for env in filter(None, (self.video, self.train if config.render else None)):
                with contextlib.closing(env):
                    env.render(env.reset(seeds.key_for(0, seeds.PLAY))[0])
            self.push(stack.pop_all())
        # Objects that the user can change without affecting the copies that are stepped.
        self._copied = config.env.originals if isinstance(config.env, Copies) else []
        if config.processes not in (0, "auto") and isinstance(self.train.core, Gymnasium):
            self._copied += user_classes_and_modules(self.train.core.classes)
        self._env = config.env
        self.remember_settings()

    @property
    def may_change(self) -> bool:
        """Whether the environments run user code, whose behaviour a callback could change."""
        return isinstance(self.train.core, Gymnasium) and not self.train.core.stock

    def adopt_spec(self, trained_on: Spec) -> None:
        for env in filter(None, (self.train, self.eval, self.video)):
            env.adopt_spec(trained_on)

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Make these the parameters with which each batch starts, when it is next reset."""
        for env in filter(None, (self.eval, self.video, self.train)):
            env.set_parameters(None, values)
        self._when_new = None  # a change from the start is intended

    def preflight(self, config: Config) -> None:
        """Run the preflight checks once, and warn of problems. Call it after training's reset.

        It skips stacked frames, several agents, and offline agents, which must not play at random.
        It raises for wrong hindsight rewards. If no second simulator can be opened, training and
        evaluation take turns from then on.
        """
        skipped = config.agent.offline or self.eval.core.spec.frames > 1 or self.eval.spec.players
        if self._preflight_done or skipped:
            return
        self._preflight_done, agent = True, config.agent
        auto_torso = agent.torso == "auto" and agent.network is None
        arguments = bool(getattr(agent, "normalize_obs", False)), auto_torso
        texts: list[str] = []
        try:
            texts, self._when_new = preflight_check(self.eval, *arguments)
        except CannotOpen:
            self._take_turns(config)
            with self.exclusive(self.eval) as env:
                texts, self._when_new = preflight_check(env, *arguments)
        except RunError:
            pass  # training meets it again, and says at which step
        if getattr(agent, "hindsight", False):
            with contextlib.suppress(RunError), self.exclusive(self.eval) as env:
                check_goal_rewards(env)
        for text in (*texts, *_redefinitions(config)):
            warnings.warn(text, stacklevel=1)

    def remember_settings(self) -> None:
        """Record the attributes of the user's objects that the environments were copied from."""
        self._settings = snapshot(self._copied)

    def note_changes(self) -> None:
        """Mark the environments as outdated if the user's original objects have changed.

        Attributes that play itself changes do not count. The current values are then recorded.
        """
        before, self._settings = self._settings, snapshot(self._copied)
        changed = {name for name, value in self._settings.items() if value != before.get(name)}
        if changed and self._moving is None:
            self._moving = attributes_changed_by_play(self._env, self._copied)
        self._outdated |= bool(changed - (self._moving or set()))

    @contextlib.contextmanager
    def noting_changes(self) -> Iterator[None]:
        """Mark the environments as outdated if the block changes the user's original objects."""
        self.remember_settings()
        yield
        self.note_changes()

    def follow_changes(self) -> bool:
        """Close all environments if outdated, so a reset rebuilds them. Return whether so."""
        outdated, self._outdated = self._outdated, False
        if outdated:
            for env in filter(None, (self.train, self.eval, self.video)):
                env.close()
            self.train_was_closed, self._when_new = True, None
        return outdated

    def warn_of_drift(self) -> None:
        """Warn if the training environments behave unlike new ones. This resets them.

        It does nothing without a preflight trajectory, with a singleton simulator, or on several
        hosts.
        """
        if self._when_new and not self.take_turns and jax.process_count() == 1:
            with contextlib.suppress(RunError):
                if text := drift_warning(self.train, self._when_new):
                    warnings.warn(text, stacklevel=1)

    def make_room(self) -> None:
        """Close the training environments if the simulator can exist only once."""
        if self.take_turns:
            self.train.close()
            self.train_was_closed = True

    @contextlib.contextmanager
    def exclusive(self, env: Env) -> Iterator[Env]:
        """Yield `env`. For a singleton simulator, close training's before and `env` after."""
        self.make_room()
        with contextlib.closing(env) if self.take_turns else contextlib.nullcontext():
            yield env

    def evaluate(
        self,
        config: Config,
        state: TrainState,
        final: bool,
        folder: RunFolder,
        each_step: Callable,
        snapshots: bool,
    ) -> dict[str, float]:
        """Run a periodic or the `final` evaluation, on its own seeds, and return its metrics.

        `each_step` is called at every step. With `snapshots`, Atari milestones are saved in
        `folder`.
        """
        stream = (
            (seeds.FINAL_EVALUATION,) if final else (seeds.PERIODIC_EVALUATION, int(state.steps))
        )
        key = seeds.key_for(config.seed, *stream)
        episodes = config.eval.final_episodes if final else config.eval.episodes
        period = config.eval.snapshot_every if snapshots else None
        milestones = MilestoneSnapshots(folder.snapshots, state, period)

        def watch(*step: Any) -> None:
            each_step(*step)
            milestones(*step)

        with self.exclusive(self.eval) as env:
            return scores(config.agent, state, env, key, episodes, watch, config.deterministic)

    def _take_turns(self, config: Config) -> None:
        self.take_turns = True
        self.train.close()
        self.eval = self.enter_context(config.make_eval_env(num_envs=1))
        self.eval.adopt_spec(self.train.spec)
        if values := self.train.core.parameters:
            self.eval.set_parameters(None, values)
        if config.eval.every:
            warnings.warn(
                f"No further {self.train.name} could be made, so training and evaluation take "
                "turns. Each evaluation cuts the training episodes short, as a time limit does. "
                "eval.every=0 leaves only the final one.",
                stacklevel=1,
            )


def _check_levels(config: Config) -> None:
    """Try each level on an environment of its own, so that a bad one does not fail hours later."""
    agent = config.agent
    with config.make_eval_env(num_envs=1) as env:
        steps = 0 if agent.offline or env.spec.players else 1  # those cannot play at random
        for number, level in enumerate(config.curriculum.levels):
            try:
                steering.as_json("it", level)
                if number:
                    goals.refuse_other_rewards(agent, env, level)
                    env.set_parameters(None, level)
                if not env.pure:  # a task in JAX has been traced with them
                    random_trajectory(env, steps, alike=False)
                if steps and getattr(agent, "hindsight", False) and env.spec.goals:
                    check_goal_rewards(env)
                    env.close()  # the next level's check makes another, and there may be only one
            except (InputError, RunError) as error:
                problem = f"level {number}, {level}, cannot be used: {error}"
                raise SettingError("curriculum.levels", problem) from error


def _redefinitions(config: Config) -> Iterator[str]:
    if is_redefined(config):
        yield (
            f"This program has registered {config.env} anew, so only a program that does the same "
            "can evaluate or resume the run. Register it in a module, and name it as module:Id."
        )
