"""`Session`: all the mutable state of one run in training, which `loop.train` drives."""

import contextlib
import copy
import dataclasses
import functools
import math
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from purerl.agents import TrainState
from purerl.config.inheritance import takes_policy_only
from purerl.config.resolve import describe_edits, refuse_other_levels, with_total_steps
from purerl.config.schema import BestOrLatest, Config, refuse_unsaved
from purerl.data import reading
from purerl.envs import goals
from purerl.errors import InputError, NotFiniteError, RunError
from purerl.health.data import dataset_for
from purerl.jax_utils import current_device
from purerl.loops import LoopState
from purerl.loops.evaluation import held_out_states, vital_signs
from purerl.run import metrics, seeds, steering
from purerl.run.environments import Environments
from purerl.run.hosts import Hosts
from purerl.run.progress import CompileClock, Progress
from purerl.run.signals import Interrupted, Signals
from purerl.store import checkpoints, provenance, trees
from purerl.store.checkpoints import Best, Checkpoint, open_saved
from purerl.store.folder import RunFolder
from purerl.store.policy_transfer import adopt_policy
from purerl.types import Metrics, PyTree, Spec, TimeStep
from purerl.version import __version__

if TYPE_CHECKING:
    from purerl.run.hooks import Hook

Callback = Callable[..., Any]  # of a row of metrics, and perhaps of `Controls`
Callbacks = Callback | Iterable[Callback]
_CHUNK_SECONDS = 1.0  # how long progress and Ctrl-C may have to wait
_ROWS_BETWEEN_VITALS = 4


class Session:
    """A run's environments, trainer, state and progress, while it trains.

    It trains in chunks of rounds. Neither their lengths nor an interrupt changes the parameters, or
    the steps at which the run logs, evaluates and stops.

    Args:
        folder: The run's folder. The session resumes from its newest intact checkpoint.
        new_folder: For a new run, a function that creates its folder once every check has passed.
            `folder` then only says which disk that will be on.
        envs: Another session's environments, since a batch of runs shares them.
        trained: For a new run, a train state to go on from.
    """

    state: LoopState

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        new_folder: Callable[[], RunFolder] | None = None,
        envs: Environments | None = None,
        trained: TrainState | None = None,
    ) -> None:
        self.folder, self.progress = folder, Progress(eval_limit=config.eval_limit)
        self.checkpoint: Path | None = None
        self.best: Best | None = None
        self.best_is_in_doubt = False  # the environment may have changed since it was scored
        self.batched_replay: Callable[[], PyTree] | None = None  # copies it out of a batch
        self.error: Exception | None = None
        self.broken_off = False  # it ended within a chunk, so it must resume from a checkpoint
        self.most_seconds = math.inf  # for a run of so many minutes, with its final evaluation
        self._evaluation_seconds = 0.0  # of the latest periodic one
        # `begin` sets these anew for each fit.
        self.done, self.saved_at = True, 0
        self.hooks: list[Hook] = []
        self._interrupted, self._clock = Signals(), CompileClock()
        self._callbacks: Sequence[Callback] = ()
        self._started = self._compiled_before = 0.0
        self._first_step, self._chunk, self._other_code = 0, 1, False

        self._build(config, envs)
        with contextlib.ExitStack() as on_error:
            on_error.callback(reading.forget)
            if envs is None:
                on_error.push(self.envs)
            if trained:
                self._adopt(trained)
            elif new_folder:
                self._start()
            else:
                self._restore_newest()
            self._refuse_other_data()
            self.envs.preflight(self.config)
            if new_folder:
                self.refuse_small_disk()
                self.folder = new_folder()
                self.hosts.create(self.folder, self.config)
            on_error.pop_all()
        reading.forget()

    def _build(self, config: Config, envs: Environments | None, spec: Spec | None = None) -> None:
        """Check `config`, and set the trainer, hosts and environments, adopting any `spec`."""
        refuse_unsaved(config)
        with contextlib.ExitStack() as on_error:
            envs = envs or on_error.enter_context(Environments(config))
            if spec:
                envs.adopt_spec(spec)
            self.trainer = config.make_trainer(envs.train, dataset_for(config, envs.train))
            metrics.check(config, self.trainer)
            self.envs, self.hosts = envs, Hosts(self.trainer)
            # Whether Python can be stepped safely in the fused loop depends on the machine.
            open_choice = envs.train.core.in_python and self.trainer.loop == "fused"
            loop = config.loop if open_choice or config.agent.offline else self.trainer.loop
            self.config = config.replace(loop=loop, lag=self.trainer.lag)
            on_error.pop_all()

    def _start(self) -> None:
        """Set a fresh `state`, with the parameters and normalisers of any `init_from` run."""
        config, spec = self.config, self.envs.train.spec
        saved = open_saved(config.init_from) if config.init_from else None
        if saved and saved.spec != spec:
            with contextlib.suppress(
                InputError
            ):  # other spaces will do, if the parameters fit them
                self._build(config, self.envs, saved.spec)
        if saved:
            checkpoints.refuse_other_units(saved.spec, self.envs.train.spec, config.init_from)
        self.state = self.trainer.init(seeds.key_for(config.seed, seeds.TRAINING))
        if saved:
            only_policy = takes_policy_only(saved.config, config.algorithm)
            adopt = adopt_policy if only_policy else trees.adopt_parameters
            self._put(adopt(self.train_state(), saved.arrays, config.init_from))

    def _put(self, train: TrainState) -> None:
        state = self.state.replace(train=train)
        self.state = self.trainer.devices.place(state, self.envs.train.pure)

    def _adopt(self, trained: TrainState) -> None:
        """Set a fresh `state` around a train state from elsewhere, and count its steps."""
        if trained.spec != self.envs.train.spec:
            self._build(self.config, self.envs, trained.spec)
        self.state = self.trainer.init(seeds.key_for(self.config.seed, seeds.TRAINING))
        self._put(trees.adopt_state(self.train_state(), trained))
        steps, updates = int(trained.steps), int(trained.updates)
        self.progress.latest |= {"steps": steps, "updates": updates}
        self.progress.steps_elsewhere, self.progress.logged_updates = steps, updates

    def _refuse_other_data(self) -> None:
        """Record the checksum of any data, or raise if the run has been trained on other data."""
        arrays = jax.tree.leaves(self.trainer.data)
        checksum = functools.reduce(lambda so_far, x: zlib.crc32(x.ravel(), so_far), arrays, 0)
        if self.checkpoint and checksum != self.progress.data_checksum:
            raise InputError(
                f"{self.config.data} has changed since {self.folder.path} was trained on it. "
                "Restore it, or start a new run from this one with init_from."
            )
        self.progress.data_checksum = checksum

    def _restore_newest(self) -> None:
        """Load the newest intact checkpoint. With none, start afresh, or raise if it had one."""
        if checkpoints.paths(self.folder):
            checkpoints.open_newest(self.folder, self._restore)
        elif self.folder.was_saved:
            raise InputError(
                f"The checkpoints of {self.folder.path} are gone, so it cannot go on. To repeat "
                "the run, train its config.yaml."
            )
        else:
            self._start()

    def _restore(self, checkpoint: Checkpoint) -> None:
        config = self.config
        provenance.refuse_other_task(self.folder, config)
        if changed := describe_edits(checkpoint.config, config):
            raise InputError(
                f"{self.folder.config} has been edited: {changed}. That cannot change within a "
                "run. Undo it, or start a new run from this one with init_from."
            )
        if checkpoint.spec != self.envs.train.spec:
            self._build(config, self.envs, checkpoint.spec)
        progress, best = checkpoint.progress(Progress.from_json), checkpoint.best(config.agent)
        refuse_other_levels(checkpoint.config, config, progress.level)
        key = seeds.key_for(config.seed, seeds.TRAINING)
        self._follow(progress)
        self.state = checkpoint.loop_state(self.trainer, key, not config.checkpoint.replay)
        self.best_is_in_doubt = True
        self.best, self.progress, self.checkpoint = best, progress, checkpoint.path

    def _follow(self, progress: Progress) -> None:
        """Give the trainer, and the environments' next resets, the values in `progress`."""
        if progress.env_parameters:
            self.envs.set_parameters(progress.env_parameters)
        if progress.agent_settings:
            self.trainer.agent = steering.in_use(self.config, progress).agent

    def _steer(self, controls: steering.Controls, ends: bool) -> None:
        """Apply the changes of the callbacks and the curriculum. On an error none is kept."""
        before, progress = self.progress, copy.deepcopy(self.progress)
        steering.advance(self.config, progress, controls, ends)
        values = steering.in_use(self.config, progress).env_parameters
        is_new_task = values != self.config.first_parameters | before.env_parameters
        if is_new_task or progress.next_parameters:
            planned = values | progress.next_parameters
            goals.refuse_other_rewards(self.config.agent, self.envs.train, planned)
        if is_new_task or progress.agent_settings != before.agent_settings:
            if jax.process_count() > 1:
                raise InputError("A run on several hosts cannot be steered.")
            self._follow(progress)
        changed = dict(progress.agent_settings.items() - before.agent_settings.items())
        self.best_is_in_doubt |= any(name.startswith("eval_") for name in changed)
        if is_new_task:
            self.best = None  # its score was on another task
            if self.envs.train_was_closed or self.envs.train.core.resets_for_parameters:
                self.envs.train_was_closed = True
            else:
                self.state = self.trainer.set_env_parameters(self.state, **values)
        vars(before).update(vars(progress))

    @property
    def in_use(self) -> Config:
        """The config, with what callbacks and the curriculum have changed so far."""
        return steering.in_use(self.config, self.progress)

    def train_state(self, which: BestOrLatest = "latest") -> TrainState:
        """Return the latest or best train state on one device. With no best yet, the latest."""
        best = which == "best" and self.best
        return best.state if best else self.trainer.devices.first_share(self.state.train)

    @property
    def is_current(self) -> bool:
        """Whether the folder has no checkpoint, or this session saved or loaded its newest."""
        return checkpoints.paths(self.folder)[:1] in ([], [self.checkpoint])

    def reconfigure(self, config: Config) -> None:
        """Switch to a config with another length, other stop conditions or another time limit.

        A new time limit rebuilds the environments and trainer, and restarts a host simulator's
        episodes.
        """
        if config.steps != self.config.steps or config.stop != self.config.stop:
            self.most_seconds = math.inf  # the user has asked for another length
        if config.max_episode_steps == self.config.max_episode_steps:
            if (agent := steering.in_use(config, self.progress).agent) != self.trainer.agent:
                self.trainer.agent = agent  # as when its schedules have been stretched
            self.config = config
            return
        (old := self.envs).train.close()  # first, in case there can be only one
        self._build(config, None, old.train.spec)
        old.close()
        self._follow(self.progress)
        if not self.envs.train.pure:
            self.state = self.trainer.restart(self.state)
        self.envs.preflight(config)

    def refuse_small_disk(self) -> None:
        """Raise unless the disk has room for three of the replay buffer, as full as it gets.

        With `checkpoint.replay` off, it never raises.
        """
        capacity = getattr(self.config.agent, "capacity", 1)
        filled = min(self.config.steps / capacity, 1) * self.config.checkpoint.replay
        checkpoints.refuse_small_disk(self.folder, int(filled * self.trainer.replay_bytes))

    def reopen(self) -> None:
        """Start new episodes if the training environments have been closed since the last step."""
        if self.envs.train_was_closed:
            self.state, self.envs.train_was_closed = self.trainer.restart(self.state), False

    def begin(
        self, interrupted: Signals, callbacks: Sequence[Callback], clock: CompileClock
    ) -> None:
        """Begin a fit with these callbacks and clocks, and make the folder agree with this state.

        It deletes the summary and any later log rows, sets later checkpoints aside, and writes the
        config and provenance.
        """
        self.hooks = []
        self.done, self._interrupted, self._callbacks = False, interrupted, callbacks
        self._clock, self._compiled_before = clock, self.progress.compile_seconds
        self._started = time.perf_counter() - self.progress.seconds
        self._first_step = self.saved_at = self.progress.steps
        self._chunk = 1
        self.folder.summary.unlink(missing_ok=True)
        self.folder.write_config(self.config)
        if self.checkpoint:
            checkpoints.set_aside_newer(self.folder, self.checkpoint)
        self.folder.rewind(self.progress.mark)
        self._other_code = self._record_provenance()
        self.best_is_in_doubt |= self.envs.may_change
        self.envs.note_changes()

    def _record_provenance(self) -> bool:
        """Append a provenance record if the code, libraries or simulator differ from the last.

        Return whether the environment's code has changed.
        """
        steps, now = self.progress.steps, provenance.make_record(self.config)
        now["simulator"] = self.envs.train.simulator
        records = self.folder.read_provenance() if steps else []
        if steps and not records:
            records = [{"steps": 0}]  # it began in format 1, which did not keep this
        last = records[-1] if records else {}
        if last.get("simulator") != now["simulator"] or provenance.first_difference(last, now):
            self.folder.write_provenance([*records, {"steps": steps, **now}])
        return last.get("env", now["env"]) != now["env"]

    def next_rounds(self) -> int:
        """Return the rounds in the next chunk, which ends no later than anything that is due."""
        return min(self._chunk, self.progress.rounds_until_due(self.config, self.trainer))

    def record(self, state: LoopState, arrays: Metrics, rounds: int, seconds: float) -> None:
        """Check a finished chunk, log its episodes, and adopt its state and metrics.

        `seconds` is the chunk's duration, not counting compilation. It also sets the next chunk's
        size, to last about a second. If the check fails, it tries to save the earlier state, and
        raises.
        """
        progress = self.progress
        try:
            values = {name: value.item() for name, value in jax.device_get(arrays).items()}
            self.trainer.check(state)
        except Exception:
            self.rescue()
            raise
        wanted = min(_CHUNK_SECONDS, *(hook.most_seconds for hook in self.hooks))
        self._chunk = max(1, min(int(rounds * wanted / seconds), 2 * self._chunk))
        self._read_clocks()
        returns = []
        if values["episodes"] > (before := progress.latest["episodes"]):
            episodes, now = self.trainer.episodes(state, before), progress.seconds
            ends = np.interp(
                episodes.steps, [progress.steps, values["steps"]], [now - seconds, now]
            )
            self.folder.append_episodes(before + 1, episodes, ends)
            returns = episodes.returns.tolist()
        self.state = state
        progress.add(values, returns, seconds, self.config)

    def do_what_is_due(self) -> None:
        """Evaluate, log and save as the config says. At the run's end, also write its result.

        It first rescores the best state if that is in doubt. On an interrupt or an error before the
        final evaluation, it saves and raises again.
        """
        self._shorten_if_late()
        config, progress = self.config, self.progress
        try:
            self.check_signals()
            self.best_is_in_doubt |= self.envs.follow_changes()
            self._rescore_best()
            callback_stop = progress.steps > progress.logged_at and self._evaluate_and_log()
            if progress.steps > self._first_step:
                self._tell_hooks("after_rounds")
            self.best_is_in_doubt |= self.envs.follow_changes()
            if self.envs.may_change and (callback_stop or progress.reason_to_stop(config)):
                self._choose_between_best_and_latest()
        except BaseException:  # an interrupt, or a failed evaluation or callback
            self.save()
            raise
        reason = progress.reason_to_stop(config) or ("callback" if callback_stop else None)
        if reason or progress.crossed(config.checkpoint.every, self.saved_at):
            self.save()
        if reason:
            metrics.warn_if_unseen(config, self.envs.train, self.envs.eval)
            result = self._on_held_out_data(state := self.train_state(config.eval.checkpoint))
            if config.env is not None:
                result |= self._evaluate(state, final=True) | steering.describe(config, progress)
            self._end(stopped_by=reason, checkpoint_steps=int(state.steps), **result)

    def _shorten_if_late(self) -> None:
        """Make this step the last, if the evaluations that end the run use up `most_seconds`.

        The stored config gets that length and keeps its schedules, so it still repeats the run.
        """
        config, progress = self.config, self.progress
        final = config.eval.final_episodes / max(config.eval.episodes, config.eval.num_envs)
        is_late = progress.seconds + (1 + final) * self._evaluation_seconds > self.most_seconds
        if is_late and 0 < progress.steps < config.steps:
            self.config = with_total_steps(config, progress.steps)
            self.folder.write_config(self.config)

    def _rescore_best(self) -> None:
        config, progress = self.config, self.progress
        rules = config.eval_limit, config.eval.best_by
        if self.best_is_in_doubt or rules != (progress.eval_limit, progress.best_by):
            again = functools.partial(self._evaluate, snapshots=False)
            self.best = metrics.rescored(
                self.best, progress.best_by, config, again, self._other_code
            )
        self.best_is_in_doubt = self._other_code = False
        progress.eval_limit, progress.best_by = rules

    def _choose_between_best_and_latest(self) -> None:
        """Rescore an earlier best state, and replace it with the latest if that is as good.

        A callback may have changed the task since it was scored.
        """
        if self.best and int(self.best.state.steps) != self.progress.steps:
            self.best_is_in_doubt = True
            self._rescore_best()
            self._keep_if_best()

    def _keep_if_best(self) -> None:
        score = metrics.score(self.progress.figures, self.config.eval.best_by)
        if score is not None and (self.best is None or score >= self.best.score):
            self.best = Best(self.train_state(), score)

    def _evaluate_and_log(self) -> bool:
        """Evaluate and log if either is due, and return whether a callback asks to stop.

        `progress` changes only at the end, so work that an interrupt cuts short is due again later.
        A row also goes to the callbacks and hooks, and may make this state the best.
        """
        config, progress = self.config, self.progress
        scores, ending = {}, progress.reason_to_stop(config) is not None
        if ending or progress.crossed(config.eval.every, progress.evaluated_at):
            scores = self._score_latest()
        if not (ending or scores or progress.crossed(config.log_every, progress.logged_at)):
            return False
        self._read_clocks()
        row, period = progress.row(config), (config.log_every or 0) * _ROWS_BETWEEN_VITALS
        if config.agent.offline:
            del row["return_mean"]
            row |= self._on_held_out_data(self.train_state())
        elif config.doctor and (ending or progress.crossed(period, progress.logged_at)):
            state = self.trainer.devices.first_share(self.state.replace(replay=self._replay()))
            row |= vital_signs(self.in_use.agent, state, self._held_out, config.deterministic)
        row |= steering.describe(config, progress)
        controls = steering.Controls(config, progress, self.envs.train.spec, row)
        try:
            with self.envs.noting_changes():
                answers = [steering.call(each, row | scores, controls) for each in self._callbacks]
        except Exception as error:
            error.add_note("A callback raised this. The run is saved, and can go on.")
            self.error = error
            raise
        callback_stop, row = any(map(means_stop, answers)), row | steering.logged_by(controls)
        if not scores and (callback_stop or metrics.stops_met(metrics.settled(row), config.stop)):
            scores = self._score_latest()
        self.folder.append_metrics(row | scores)
        progress.mark_logged(row | scores)
        self._keep_if_best()
        self._tell_hooks("after_row", row | scores)
        if self._callbacks or config.curriculum.levels:
            self._steer(controls, callback_stop or progress.reason_to_stop(config) is not None)
        return callback_stop

    def _score_latest(self) -> dict[str, float]:
        # An earlier best needs a comparison.
        if self.config.env is None or not (self.config.eval.every or self.best):
            return {}
        start = self._clock.now()
        result = self._evaluate(self.train_state())
        self._evaluation_seconds = self._clock.now() - start
        self._tell_hooks("after_evaluation")
        return metrics.of_evaluation(result)

    def _on_held_out_data(self, state: TrainState) -> dict[str, float]:
        found = self.trainer.held_out_metrics(self.state.replace(train=state))
        return {name: float(value) for name, value in found.items()}

    def _evaluate(
        self, state: TrainState, final: bool = False, snapshots: bool = True
    ) -> dict[str, float]:
        def each_step(_: Any, timestep: TimeStep, __: Any) -> None:
            self.check_signals()
            self._tell_hooks("in_evaluation", timestep)

        self._tell_hooks("before_evaluation")
        return self.envs.evaluate(self.in_use, state, final, self.folder, each_step, snapshots)

    def save(self, with_replay: bool = True) -> None:
        """Write a checkpoint, with the replay buffer if `with_replay` and the config both say so.

        If that fails and the run has none yet, it saves one without the replay buffer before
        raising.
        """
        with self._interrupted.saving():
            self._tell_hooks("before_checkpoint")
            self._read_clocks()
            self.progress.log_sizes = self.folder.log_sizes()
            replay = self._replay() if with_replay and self.config.checkpoint.replay else None
            state = self.hosts.gather(self.state).replace(train=self.train_state(), replay=replay)
            rest = self.envs.train.pure, self.best, dataclasses.asdict(self.progress)
            try:
                self.checkpoint = checkpoints.save(
                    self.folder, state, *rest, self.hosts.write_replay, self.config
                )
            except OSError:
                if with_replay and not checkpoints.paths(self.folder):  # the parameters may fit
                    self.save(with_replay=False)
                raise
            self.saved_at = self.progress.steps

    def rescue(self, salvage: bool = False) -> None:
        """Save the state from before a failed chunk, unless that would lose a saved buffer.

        Errors are ignored. With `salvage`, it first tries to recover the donated replay buffer.
        """
        has_replay = self.config.checkpoint.replay and self.trainer.replay_bytes > 0
        with contextlib.suppress(Exception):  # the chunk's error is the one to report
            alone = not self.batched_replay and self.config.devices == 1
            salvage = salvage and has_replay and alone
            replay = self.trainer._salvage_replay(self.state) if salvage else None
            if replay is not None:
                self.state = self.state.replace(replay=replay)
            lost = has_replay and replay is None
            if self.progress.steps > self.saved_at and not (lost and self.checkpoint):
                self.save(with_replay=not lost)

    def check_signals(self, *_: Any) -> None:
        if self._interrupted.is_set():
            raise Interrupted

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """End this session on an interrupt or an error in the block.

        Only `KeyboardInterrupt` and `SystemExit` are raised again.
        """
        try:
            try:
                yield
            except (Interrupted, KeyboardInterrupt, SystemExit) as error:
                self.interrupt()
                if not isinstance(error, Interrupted):
                    raise
        except Exception as error:
            self.fail(error)

    def interrupt(self) -> None:
        self._end(stopped_by="interrupt", checkpoint_steps=self.saved_at)

    def fail(self, error: Exception) -> None:
        """End the session, keep `error` without raising it, and write its cause to the summary."""
        from_disk = isinstance(error, OSError) and error is not self.error  # not from a callback
        self.done, self.error = True, self.folder.resume_error(error) if from_disk else error
        # One line only: a traceback has local paths, and run folders get shared.
        cause = str(error).split("\n")[0] if isinstance(error, RunError) else type(error).__name__
        with contextlib.suppress(OSError):  # the first error is the one to report
            self._end(stopped_by="error", error=cause, not_finite=isinstance(error, NotFiniteError))

    def _end(self, **outcome: Any) -> None:
        self.done = True
        self.envs.remember_settings()
        self._read_clocks()
        facts = {"device": current_device().device_kind, "version": __version__}
        self.folder.write_summary(self.progress.summary() | outcome | facts)
        self._tell_hooks("after_summary")

    def _tell_hooks(self, event: str, *arguments: Any) -> None:
        for hook in self.hooks:
            getattr(hook, event)(*arguments)

    def _read_clocks(self) -> None:
        self.progress.seconds = time.perf_counter() - self._started
        self.progress.compile_seconds = self._compiled_before + self._clock.seconds

    def _replay(self) -> PyTree:
        return self.batched_replay() if self.batched_replay else self.state.replay

    @functools.cached_property
    def _held_out(self) -> jax.Array:
        """The fixed observations on which the health metrics are measured."""
        key = seeds.key_for(self.config.seed, seeds.VITALS)
        with self.envs.exclusive(self.envs.eval) as env:
            return jax.device_put(held_out_states(env, key))


def as_callbacks(callbacks: Any) -> list[Callback]:
    several = isinstance(callbacks, Iterable) and not isinstance(callbacks, str | Mapping)
    functions = list(callbacks) if several else [callbacks]
    if not all(map(callable, functions)):
        raise InputError(f"callbacks should be functions of the metrics, not {callbacks!r}.")
    return functions


def means_stop(answer: Any) -> bool:
    """Return whether a callback's result is the boolean True. A number, as from `write`, is not."""
    is_flag = isinstance(answer, np.generic | np.ndarray | jax.Array) and answer.dtype == bool
    return answer is True or (is_flag and answer.shape == () and bool(answer))
