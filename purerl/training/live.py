"""A run in memory: its environments, its trainer and all that a checkpoint holds."""

import contextlib
import dataclasses
import functools
from pathlib import Path

import jax

from purerl.agents import TrainState
from purerl.envs import Env
from purerl.errors import InputError
from purerl.loops import LoopState, Trainer
from purerl.loops.vitals import held_out_states
from purerl.report.screens import check_can_watch
from purerl.store import checkpoints, policy
from purerl.store.checkpoints import Best, Checkpoint
from purerl.store.config import Config, Which, refuse_unsaved
from purerl.store.files import Damaged
from purerl.store.folder import RunFolder
from purerl.store.saved import open_saved
from purerl.training import seeds
from purerl.training.hosts import Team
from purerl.training.ledger import Ledger


class LiveRun:
    """Making one checks the config and writes nothing. `start` or `restore` then gives it a state.

    It borrows the in-JAX environments of a run that it is `like`, and so their compiled programs.

    Attributes:
        config: With the loop and lag that are used.
        video_env: One environment that can be drawn, if evaluations record a video.
    """

    config: Config
    state: LoopState
    trainer: Trainer
    team: Team
    eval_env: Env
    batched = False

    def __init__(self, config: Config, like: "LiveRun | None" = None) -> None:
        self.best: Best | None = None
        self.ledger = Ledger(eval_limit=config.eval_limit)
        self._envs = contextlib.ExitStack()
        self._saved_as: Path | None = None
        self._build(config, like)

    @property
    def train(self) -> TrainState:
        """The latest train state, on one device."""
        return self.trainer.devices.first_share(self.state.train)

    def whole_state(self) -> LoopState:
        return self.state

    def first_share(self) -> LoopState:
        """The state as far as the first device holds it."""
        return self.trainer.devices.first_share(self.whole_state())

    def start(self) -> None:
        config = self.config
        saved = open_saved(config.init_from) if config.init_from else None
        self.state = self.trainer.init(seeds.key_for(config.seed, seeds.TRAINING))
        if saved:
            state = self.state.replace(
                train=policy.adopt(self.train, saved.arrays, config.init_from)
            )
            self.state = self.trainer.devices.place(state, self.trainer.env.pure)

    def restore(self, folder: RunFolder) -> None:
        """Go back to the newest intact checkpoint, or to the start if there is none yet."""
        if checkpoints.paths(folder):
            checkpoints.open_newest(folder, self._read)
        elif folder.was_saved:
            raise InputError(
                f"The checkpoints of {folder.path} are gone, so it cannot go on. To repeat the "
                "run, train its config.yaml."
            )
        else:
            self.start()

    def is_current(self, folder: RunFolder) -> bool:
        """Whether no one else has trained in the folder since this was saved or restored."""
        return checkpoints.paths(folder)[:1] in ([], [self._saved_as])

    def take_over(self, folder: RunFolder) -> None:
        """Make the folder agree with this state and config, for the run to go on in it."""
        folder.summary.unlink(missing_ok=True)
        folder.write_config(self.config)
        if self._saved_as:
            checkpoints.set_aside_newer(folder, self._saved_as)
        folder.rewind(self.ledger.steps, self.ledger.log_sizes)

    def change(self, config: Config) -> None:
        """Go on with another length, other reasons to stop or another time limit."""
        if config.max_episode_steps == self.config.max_episode_steps:
            self.config = config
            return
        self._build(config)
        if not self.trainer.env.pure:
            self.state = self.trainer.restart(self.state)

    def save(self, folder: RunFolder, replay: bool = True) -> None:
        self.ledger.log_sizes = folder.log_sizes()
        kept = self.whole_state().replay if replay and self.config.checkpoint.replay else None
        state = self.team.gather(self.state).replace(train=self.train, replay=kept)
        pure, progress = self.trainer.env.pure, dataclasses.asdict(self.ledger)
        self._saved_as = checkpoints.save(
            folder, state, pure, self.best, progress, self.team.write_replay
        )

    @functools.cached_property
    def held_out(self) -> jax.Array:
        """The observations on which vital signs are taken."""
        key = seeds.key_for(self.config.seed, seeds.VITALS)
        return jax.device_put(held_out_states(self.eval_env, key))

    def chosen(self, which: Which) -> TrainState:
        return self.best.state if which == "best" and self.best else self.train

    def close(self) -> None:
        self._envs.close()

    def _build(self, config: Config, like: "LiveRun | None" = None) -> None:
        refuse_unsaved(config)
        if config.devices < (count := jax.process_count()):
            raise InputError(
                f"devices counts those of all {count} hosts, so cannot be {config.devices}."
            )
        with contextlib.ExitStack() as stack:
            if like:
                env, eval_env = like.trainer.env, like.eval_env
            else:
                env = stack.enter_context(config.make_env(render=config.render))
                eval_env = stack.enter_context(config.make_eval_env())
            video_env = None
            if config.eval.video:
                video_env = stack.enter_context(config.make_eval_env(num_envs=1, render=True))
                _try_drawing(video_env)
            if config.render:
                check_can_watch()
                _try_drawing(env)
            self.trainer = Trainer(
                config.agent,
                env,
                loop=config.loop,
                lag=config.lag,
                devices=config.devices,
                deterministic=config.deterministic,
            )
            self.team = Team(self.trainer)
            self.config = config.replace(loop=self.trainer.loop, lag=self.trainer.lag)
            self.eval_env, self.video_env = eval_env, video_env
            self._envs.close()
            self._envs = stack.pop_all()

    def _read(self, checkpoint: Checkpoint) -> None:
        env = self.trainer.env
        if checkpoint.spec != env.spec:
            raise InputError(
                f"{env.name} has {env.spec}, but the run was trained on {checkpoint.spec}."
            )
        try:
            ledger = Ledger.from_json(checkpoint.meta["progress"])
        except (TypeError, AttributeError) as error:
            raise Damaged(f"The checkpoint {checkpoint.path} has a damaged meta.json.") from error
        best = checkpoint.best(self.config.agent)
        key = seeds.key_for(self.config.seed, seeds.TRAINING)
        self.state = checkpoint.loop_state(self.trainer, key, not self.config.checkpoint.replay)
        self.best, self.ledger, self._saved_as = best, ledger, checkpoint.path


def _try_drawing(env: Env) -> None:
    """So that an environment with no picture is refused now, and not an hour into the run."""
    env.render(env.reset(seeds.key_for(0, seeds.PLAY))[0])
