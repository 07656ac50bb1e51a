"""`Run`, and the functions that train, resume, load and report on whole runs."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from purerl.agents import Agent, TrainState
from purerl.agents.exploration import Uniform
from purerl.auto.planning import plan
from purerl.config.devices import training_device
from purerl.config.resolve import (
    Source,
    apply_changes,
    nest,
    refuse_changes,
    reopen,
    with_total_steps,
)
from purerl.config.schema import BestOrLatest, Config
from purerl.config.trust import refuse_untrusted_code
from purerl.config.yaml_io import flatten
from purerl.errors import InputError, RunError
from purerl.report.playback import Playback
from purerl.report.progress import Display
from purerl.run import loop
from purerl.run.hooks import result_text
from purerl.run.policy import PathLike, Policy
from purerl.run.progress import Length, Progress
from purerl.run.session import Callbacks, Session, as_callbacks
from purerl.run.signals import Interrupted, Signals, deferred_signals
from purerl.settings import SettingError
from purerl.store.checkpoints import Saved, open_saved
from purerl.store.files import write_text
from purerl.store.folder import History, RunFolder, Table

if TYPE_CHECKING:
    from purerl.report.plots import Plot


_REPORTED_STEPS = 1_000  # keeps a report to a few megabytes


class _Stored(NamedTuple):
    """A stored run, which `load` and `resume` pass to `Run` in place of a config.

    Attributes:
        place: The run folder, or the exported policy's file.
        saved: The policy to act with, if not the one behind the run's result.
    """

    config: Config
    place: RunFolder | Path
    device: str
    saved: Saved | None = None
    which: BestOrLatest | None = None


class _Trained(NamedTuple):
    """A train state from elsewhere, which `run_from_state` passes to `Run` in place of a config.

    Attributes:
        notes: Lines on where it came from, for the user and for `reasons.txt`.
    """

    agent: Agent
    state: TrainState
    notes: Sequence[str]


class Run(Policy):
    """An agent with its environment and its run folder. A new run is untrained until `fit`.

    Args:
        config: An agent object, a preset, a YAML file, an algorithm's name, `"auto"` or a mapping.
        env: An id, a Gymnasium environment, a function that makes one, a `Task`, or the result
            of `purerl.envs.make`. The run steps copies of an object, never the object itself.
        out: The run folder; by default a new one under `runs/`.
        progress: Whether `fit` shows its progress and its result.
        overrides: Config keys, such as `seed=1`, `minutes=2` or `agent={"n_step": 3}`.

    Examples:
        >>> run = purerl.Run("ppo-lunarlander")  # doctest: +SKIP
        >>> run.fit(steps=2_000)  # doctest: +SKIP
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
        self._session: Session | None = None  # kept from one `fit` to the next
        self._which: BestOrLatest | None = None
        self._on_disk: dict[str, Any] = {}  # the stored config, to tell when it has been revised
        self._place: RunFolder | Path
        if isinstance(config, _Stored):
            self._open_stored(config, progress)
        else:
            self._open_new(config, overrides | ({} if env is None else {"env": env}), out, progress)
        self._planned, self._stem = self._config, self._root

    def _open_new(
        self, config: Any, overrides: dict[str, Any], out: PathLike | None, progress: bool
    ) -> None:
        if out is not None:
            RunFolder(out).refuse_if_taken()
        config, trained, notes = config if isinstance(config, _Trained) else (config, None, ())
        resolved, reasons, most_seconds = plan(config, overrides, Display(None, progress).say)
        # The device is chosen first, before JAX is asked how many hosts there are.
        super().__init__(resolved, None, training_device(resolved), progress)
        if out is None and jax.process_count() > 1:
            raise InputError("Several hosts need --out, a folder on storage that they share.")
        name = Path(config).stem if isinstance(config, str | Path) else resolved.algorithm
        new_folder = (
            functools.partial(RunFolder, out) if out else lambda: RunFolder.new_timestamped(name)
        )
        session = self._start_session(resolved, RunFolder(out or "runs/new"), new_folder, trained)
        session.most_seconds = most_seconds
        for line in notes:
            Display(None, progress).say(line)
        if reasons := (*notes, *reasons):
            write_text(session.folder.reasons, "".join(f"{line}\n" for line in reasons))

    def _open_stored(self, stored: _Stored, progress: bool) -> None:
        self._place, self._which = stored.place, stored.which
        super().__init__(stored.config, None, stored.device, progress, source=self._root)
        self._on_disk = stored.saved.config if stored.saved else self._folder.read_config()
        if stored.saved:
            with jax.default_device(self._device):
                self._adopt(stored.saved)

    def _adopt(self, saved: Saved) -> None:
        self._state = saved.train_state(self._config.agent)
        self._progress = Progress.from_json(saved.progress) if saved.progress else Progress()

    def _start_session(
        self,
        config: Config,
        near: RunFolder,
        new_folder: Callable[[], RunFolder],
        trained: TrainState | None = None,
    ) -> Session:
        with jax.default_device(self._device):
            self._session = session = Session(config, near, new_folder, trained=trained)
        self._config, self._place = session.config, session.folder
        self._on_disk = session.folder.read_config()
        return session

    @property
    def _root(self) -> Path:
        place = self._place
        return place.root if isinstance(place, RunFolder) else place.expanduser().absolute()

    @property
    def path(self) -> Path:
        """The run folder, or the exported file."""
        return getattr(self._place, "path", self._place)  # type: ignore[arg-type]

    @property
    def _folder(self) -> RunFolder:
        if not isinstance(self._place, RunFolder):
            raise InputError(
                f"{self.path} is an exported policy, with no logs and no training state. "
                "Open its run folder, or start a new run from it with init_from."
            )
        return self._place

    @property
    def _snapshots(self) -> Path:
        return getattr(self._place, "snapshots", super()._snapshots)

    @property
    def state(self) -> TrainState:
        """The train state that gave the run's result, or within a callback the latest one."""
        which = self._which or self._config.eval.checkpoint
        if self._session:
            return self._session.train_state(which)
        if self._state is None:
            with jax.default_device(self._device):
                self._adopt(open_saved(self._folder.root, which))
        return self._state

    @property
    def _steering(self) -> Progress:
        if self._session:
            return self._session.progress
        _ = self.state  # which reads the checkpoint, if that has not been done
        return self._progress

    @property
    def config(self) -> dict[str, Any]:
        """A copy of every setting, as in `config.yaml`."""
        return self._config.to_config()

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of `summary.json`."""
        return self._folder.read_summary()

    @property
    def history(self) -> History:
        """The logged metrics as columns by name, with `episodes.csv`'s columns in `.episodes`."""
        history = History.of_rows(self._folder.read_metrics())
        history.episodes = Table(self._folder.read_episodes())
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
        """Continue training from the latest state, then evaluate. An interrupt saves the run.

        Args:
            steps: The number of further steps. With neither this nor `episodes`, it finishes an
                interrupted fit, or else trains to the configured length.
            episodes: The number of further episodes. With `steps`, whichever comes first applies.
            max_episode_steps: The run's time limit from now on, in evaluation too.
            reset: Start over, in a new folder beside the old one.
            callbacks: Functions called with each row of metrics, and with `Controls` if they take
                two arguments. Returning True stops the run.
        """
        length, functions = Length(steps, episodes, max_episode_steps), as_callbacks(callbacks)
        if reset and self._folder.metrics.exists():
            self.close()
            if jax.process_count() > 1:
                raise InputError("A run on several hosts cannot start over. Make a new one.")
            near = RunFolder(self._stem.parent)
            self._start_session(self._planned, near, lambda: RunFolder.new_numbered(self._stem))
        with self._training(functools.partial(length.added_to, self._planned)) as (session, stop):
            loop.train([session], stop, functions, self._visible)
        return self

    @contextlib.contextmanager
    def _training(
        self, revise: Callable[[Config, Progress], Config] = lambda config, _: config
    ) -> Iterator[tuple[Session, Signals]]:
        """Lock the folder, and yield a session with `revise`'s config and the interrupt flag.

        `revise` maps the current config and progress to the new config. Signals are deferred within
        the block. The session is closed after a failure, a fatal signal, or on several hosts.
        """
        folder = self._folder
        lock = contextlib.nullcontext() if jax.process_index() else folder.locked()
        with deferred_signals() as interrupted, lock, jax.default_device(self._device):
            session = self._current_session(folder)
            if not jax.process_index():
                folder.logs_until(session.progress.mark)  # raises before anything changes
            session.reconfigure(revise(session.config, session.progress))
            session.refuse_small_disk()
            self._config, self._which, failed = session.config, "latest", True
            try:
                yield session, interrupted
                failed = False
            finally:
                self._config, self._which = session.config, None  # it may have been cut short
                self._on_disk = folder.read_config()
                # The session's train states are intact, but its replay buffer may be donated.
                if failed or session.broken_off or interrupted.fatal:
                    with contextlib.suppress(Exception, Interrupted):  # report the first error
                        self.close()
                if jax.process_count() > 1:  # only the first host knows the best state
                    self.close()
                    self._state = None

    def _current_session(self, folder: RunFolder) -> Session:
        """Return the last fit's session, or restore a new one if that failed or is out of date.

        Edits to `config.yaml` are adopted. A setting that a resume may not change raises.
        """
        if (saved := folder.config_to_train()) != self._on_disk:
            self.close()
            self._config, self._on_disk = apply_changes(self._config, self._on_disk, saved), saved
        if self._session is None or not self._session.is_current:
            self.close()
            refuse_changes(saved, self._config.to_config())
            self._session = Session(self._config, folder)
        return self._session

    def plot(
        self,
        *others: "Run",
        x: str = "steps",
        window: int | None = None,
        thresholds: Sequence[float] | float | None = None,
    ) -> "Plot":
        """Plot this run's learning curve with those of `others`, as `purerl.plot` does."""
        from purerl.report.plots import learning_curves

        if strays := [other for other in others if not isinstance(other, Run)]:
            raise InputError(f"plot takes other runs, and keywords such as x=, not {strays[0]!r}.")
        return learning_curves([run._folder for run in (self, *others)], x, window, thresholds)

    def close(self) -> None:
        """Free the replay buffer and simulators, but keep the policy. A later `fit` resumes."""
        if self._session:
            self._state, session, self._session = self.state, self._session, None
            self._progress = session.progress
            session.envs.close()

    def _make_room(self) -> None:
        if self._session:
            self._session.envs.make_room()

    def __repr__(self) -> str:
        state = self._session.train_state() if self._session else self._state
        step = "" if state is None else f" at step {int(state.steps):,}"
        return f"<Run of {self._config.title}{step} in {self.path}>"


def train(
    config: Source,
    /,
    *,
    out: PathLike | None = None,
    progress: bool = True,
    callbacks: Callbacks = (),
    **overrides: Any,
) -> Run:
    """Make a `Run`, train it to its end, and return it closed. See `Run` and `Run.fit`.

    Raises:
        InputError: Before anything is written.
        RunError: If training cannot go on. The checkpoints so far stay usable.

    Examples:
        >>> run = purerl.train("ppo", env="purerl/CartPole-v1", steps=1, progress=False)
        >>> purerl.load(run.path).act(np.zeros((3, 4))).shape
        (3,)
    """
    if overrides.get("env", "") is None:
        raise SettingError("env", "should name an environment, not None.")
    functions, run = as_callbacks(callbacks), Run(config, out=out, progress=progress, **overrides)
    with contextlib.closing(run), run._training() as (session, interrupted):
        loop.train([session], interrupted, functions, progress)
        if not interrupted.is_set():
            session.envs.warn_of_drift()
    return run


def run_from_state(
    agent: Agent,
    state: TrainState,
    /,
    env: Any = None,
    *,
    out: PathLike | None = None,
    progress: bool = True,
    notes: Sequence[str] = (),
    **overrides: Any,
) -> Run:
    """Save and evaluate a train state of your own as a finished run, and return that run.

    It can then be loaded, exported and resumed like any other. It keeps the state's optimiser and
    its count of steps, and starts with no episodes and an empty replay buffer.

    Args:
        notes: Lines on where the state came from, which are printed and kept in `reasons.txt`.
        overrides: Config keys, as for `Run`.

    Examples:
        >>> trainer = purerl.Trainer(purerl.PPO(), env := purerl.envs.make("purerl/CartPole-v1", 8))
        >>> state, _ = trainer.step(trainer.init(jax.random.key(0)))
        >>> purerl.run_from_state(trainer.agent, state.train, env, progress=False).summary["steps"]
        512
    """
    if not isinstance(state, TrainState):
        hint = " Pass its field train." if hasattr(state, "train") else ""
        raise InputError(f"state should be a TrainState, not a {type(state).__name__}.{hint}")
    for key in nest(overrides).keys() & {"steps", "minutes", "init_from"}:
        raise SettingError(key, "is for training. Make the run first, and then resume it.")
    steps = max(int(state.steps), 1)  # a loop of the user's own may not have counted them
    trained: Any = _Trained(agent, state.replace(steps=jnp.int32(steps)), notes)
    run = Run(trained, env, out=out, progress=progress, steps=steps, **overrides)
    with contextlib.closing(run), run._training() as (session, interrupted):
        loop.train([session], interrupted, (), progress)
    return run


def resume(
    path: PathLike, /, *, progress: bool = True, callbacks: Callbacks = (), **overrides: Any
) -> Run:
    """Continue a run from its latest checkpoint, as `purerl resume` does, and return it.

    If the run has finished and no setting changes, it only prints the result.

    Args:
        overrides: Config keys that may change, such as `steps`, which is a total. `agent` and
            `env` also pass the Python objects that a config could not hold.

    Examples:
        >>> run = purerl.resume(run.path, steps=160_000)  # doctest: +SKIP
    """
    functions, folder = as_callbacks(callbacks), RunFolder.existing(path)
    config = reopen(saved := folder.config_to_train(), overrides)
    run = Run(_Stored(config, folder, training_device(config)), progress=progress)  # type: ignore[arg-type]
    if flatten(config.to_config()).items() >= flatten(saved).items() and folder.finished:
        hint = "This run has finished. To train on, resume it with a larger steps=N."
        Display(None, progress).say(f"{result_text(folder)}\n{hint}")
        return run

    def extend(config: Config, so_far: Progress) -> Config:
        """Return `config` with its schedules stretched to its `steps`, if that is a new total.

        Stop conditions already met are dropped unless given again, and so is a callback's value for
        a setting that is given. A total already reached raises.
        """
        if isinstance(settings := nest(overrides).get("agent"), Mapping):
            for name in settings:
                so_far.agent_settings.pop(name, None)
        if config.steps == saved.get("steps"):
            return config
        if config.steps <= so_far.steps:
            raise SettingError("steps", f"is a total, and the run has {so_far.steps:,} already.")
        passed = set(so_far.stops_met(config.stop)) - set(nest(overrides).get("stop") or ())
        planned = config.planned_steps or saved["steps"]
        stop = config.stop.replace(**dict.fromkeys(passed))
        config = config.replace(planned_steps=planned, stop=stop)
        given = [k for k, v in config.agent.to_config().items() if v != saved["agent"].get(k)]
        return with_total_steps(
            config, config.steps, so_far.steps, so_far.latest["episodes"], given
        )

    with contextlib.closing(run), run._training(extend) as (session, interrupted):
        loop.train([session], interrupted, functions, progress)
        if not interrupted.is_set():
            session.envs.warn_of_drift()
    return run


def load(
    path: PathLike,
    *,
    checkpoint: BestOrLatest | None = None,
    device: str = "auto",
    agent: Agent | None = None,
    env: Any = None,
) -> Run:
    """Open a run folder or an exported policy, with the settings that it was trained with.

    Args:
        checkpoint: `"best"` or `"latest"`; by default the one that gave the run's result.
        agent: The agent, needed if it held Python objects, which a config cannot store.
        env: The environment, needed if it was a Python object.

    Examples:
        >>> run = purerl.load("runs/first")  # doctest: +SKIP
        >>> result = run.evaluate(episodes=10)  # doctest: +SKIP
    """
    saved = open_saved(path, checkpoint)
    objects = {key: value for key, value in (("agent", agent), ("env", env)) if value is not None}
    if agent is None:
        refuse_untrusted_code(path, saved.config.get("algorithm"))
    config = reopen(saved.config, objects)
    if saved.edits:
        warnings.warn(
            f"The config of {path} has been edited: {saved.edits}. The policy is loaded with the "
            "settings that it was trained with.",
            stacklevel=2,
        )
    return Run(_Stored(config, saved.folder or Path(path), device, saved, checkpoint))  # type: ignore[arg-type]


def play_random(env: Any, /, video: PathLike | None = None, **arguments: Any) -> Playback:
    """Record episodes of uniformly random actions. The arguments are those of `Run.play`.

    Examples:
        >>> episode = purerl.play_random("purerl/ProbeValue-v0", render=False)
        >>> [float(score) for score in episode.returns]
        [1.0]
    """
    config = Config(algorithm="uniform", agent=Uniform(), env=env)
    return Policy(config, None).play(video, **arguments)


def write_report(*folders: PathLike, out: PathLike) -> None:
    """Write one self-contained HTML page, with each run's curves, findings and an episode.

    Examples:
        >>> purerl.write_report("runs/lander", "runs/lander-2", out="report.html")  # doctest: +SKIP
    """
    from purerl.report import page, plots  # matplotlib is slow to import

    runs = plots.existing_folders(folders)
    page.write(out, [page.ReportedRun(run, _episode_for_report(run)) for run in runs])


def _episode_for_report(folder: RunFolder) -> Playback | str:
    """Play up to 1,000 steps of a run, with video if possible. On failure, return the message."""
    try:
        run = load(folder.path)
        try:
            return run.play(max_steps=_REPORTED_STEPS, window=False)
        except (InputError, RunError):
            return run.play(max_steps=_REPORTED_STEPS, render=False)
    except (InputError, RunError) as error:
        return str(error)
