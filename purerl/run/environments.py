"""The environments that a run trains, is evaluated and is filmed in."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax

from purerl.agents import TrainState
from purerl.config.schema import Config
from purerl.envs import Env
from purerl.envs.gymnasium.copies import Copies, moving_attributes, own_holders, snapshot
from purerl.envs.gymnasium.env import Gymnasium
from purerl.envs.gymnasium.groups import CannotOpen
from purerl.errors import RunError
from purerl.health.preflight import Trajectory, check_goal_rewards, drift_warning, preflight_check
from purerl.loops.evaluation import scores
from purerl.report.playback import check_can_watch
from purerl.run import seeds
from purerl.store.archives import MilestoneSnapshots
from purerl.store.folder import RunFolder
from purerl.store.provenance import is_redefined
from purerl.types import Spec


class Environments(contextlib.ExitStack):
    """`train` and `eval`, and `video` if evaluations record one. `close` frees all of them.

    Attributes:
        take_turns: Whether the simulator can exist only once, so that they are never open together.
        train_was_closed: Whether that has cut off the training episode.
    """

    take_turns = train_was_closed = _rehearsed = _outdated = False
    _when_new: Trajectory | None = None
    _moving: set[str] | None = None

    def __init__(self, config: Config) -> None:
        super().__init__()
        with contextlib.ExitStack() as stack:
            self.train = stack.enter_context(config.make_env(render=config.render))
            self.eval = stack.enter_context(config.make_eval_env())
            self.video = None
            if config.eval.video:
                self.video = stack.enter_context(config.make_eval_env(num_envs=1, render=True))
            if config.render:
                check_can_watch()
            # One that has no picture is refused now, and not an hour into the run.
            for env in filter(None, (self.video, self.train if config.render else None)):
                with contextlib.closing(env):
                    env.render(env.reset(seeds.key_for(0, seeds.PLAY))[0])
            self.push(stack.pop_all())
        # What the user can change without reaching the environments that are stepped.
        self._copied = config.env.originals if isinstance(config.env, Copies) else []
        if config.processes and isinstance(self.train.core, Gymnasium):
            self._copied += own_holders(self.train.core.classes)
        self._env = config.env
        self.remember_settings()

    @property
    def may_change(self) -> bool:
        """Whether they run Python of the user's, which any other code of the user's can change."""
        return isinstance(self.train.core, Gymnasium) and not self.train.core.free_of_jax

    def read_as(self, trained_on: Spec) -> None:
        for env in filter(None, (self.train, self.eval, self.video)):
            env.read_as(trained_on)

    def rehearse(self, config: Config) -> None:
        """Once training's are open: warn of what would be lost or misread."""
        if (
            self._rehearsed or self.eval.core.spec.frames > 1
        ):  # the Atari protocols are purerl's own
            return
        self._rehearsed, agent = True, config.agent
        auto_torso = agent.torso == "auto" and agent.network is None
        arguments = bool(getattr(agent, "normalize_obs", False)), auto_torso
        texts: list[str] = []
        try:
            texts, self._when_new = preflight_check(self.eval, *arguments)
        except CannotOpen:
            self._take_turns(config)
            with self.turn_of(self.eval) as env:
                texts, self._when_new = preflight_check(env, *arguments)
        except RunError:
            pass  # training meets it again, and says at which step
        if getattr(agent, "hindsight", False):
            with contextlib.suppress(RunError), self.turn_of(self.eval) as env:
                check_goal_rewards(env)
        for text in (*texts, *_redefinitions(config)):
            warnings.warn(text, stacklevel=1)

    def remember_settings(self) -> None:
        """Note the attributes of the object that was copied, and of what subprocesses have anew."""
        self._settings = snapshot(self._copied)

    def note_changes(self) -> None:
        """Note whether the user has set any of those since. Playing the object sets none."""
        before, self._settings = self._settings, snapshot(self._copied)
        changed = {name for name, value in self._settings.items() if value != before.get(name)}
        if changed and self._moving is None:
            self._moving = moving_attributes(self._env, self._copied)
        self._outdated |= bool(changed - (self._moving or set()))

    @contextlib.contextmanager
    def noting_changes(self) -> Iterator[None]:
        """Note any of those attributes that the user's code sets within the block."""
        self.remember_settings()
        yield
        self.note_changes()

    def follow_changes(self) -> bool:
        """After a change that was noted, have the environments made anew, and return True."""
        outdated, self._outdated = self._outdated, False
        if outdated:
            for env in filter(None, (self.train, self.eval, self.video)):
                env.close()
            self.train_was_closed, self._when_new = True, None
        return outdated

    def warn_of_drift(self) -> None:
        """Of training's own state. It resets them, so it is for when training is over."""
        if self._when_new and not self.take_turns and jax.process_count() == 1:
            with contextlib.suppress(RunError):
                if text := drift_warning(self.train, self._when_new):
                    warnings.warn(text, stacklevel=1)

    def make_room(self) -> None:
        """Close training's, if no other can exist beside them."""
        if self.take_turns:
            self.train.close()
            self.train_was_closed = True

    @contextlib.contextmanager
    def turn_of(self, env: Env) -> Iterator[Env]:
        """`eval` or `video`, ready to be reset."""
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
        """A periodic evaluation, or the `final` one, each on seeds of its own."""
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

        with self.turn_of(self.eval) as env:
            return scores(config.agent, state, env, key, episodes, watch, config.deterministic)

    def _take_turns(self, config: Config) -> None:
        self.take_turns = True
        self.train.close()
        self.eval = self.enter_context(config.make_eval_env(num_envs=1))
        self.eval.read_as(self.train.spec)
        if config.eval.every:
            warnings.warn(
                f"No further {self.train.name} could be made, so training and evaluation take "
                "turns. Each evaluation cuts the training episodes short, as a time limit does. "
                "eval.every=0 leaves only the final one.",
                stacklevel=1,
            )


def _redefinitions(config: Config) -> Iterator[str]:
    if is_redefined(config):
        yield (
            f"This program has registered {config.env} anew, so only a program that does the same "
            "can evaluate or resume the run. Register it in a module, and name it as module:Id."
        )
