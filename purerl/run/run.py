"""The object that a notebook or a script holds."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax

from purerl.agents import TrainState
from purerl.config.resolve import Source, resolve
from purerl.config.revise import follow, refuse_changes
from purerl.config.schema import Config, Which
from purerl.errors import InputError
from purerl.report.history import History, Table
from purerl.run import loop
from purerl.run.callbacks import Callbacks, as_callbacks
from purerl.run.device import training_device
from purerl.run.opening import new_session, restored_session
from purerl.run.policy import PathLike, Policy
from purerl.run.progress import Length, Progress
from purerl.run.session import Session
from purerl.run.signals import Interrupted, Signals, deferred_signals
from purerl.store.folder import RunFolder
from purerl.store.saved import open_saved, saved_config

if TYPE_CHECKING:
    from purerl.report.figures import Plot


class Run(Policy):
    """An agent with its environment and its folder. A new one is untrained until `fit`.

    Args:
        config: An agent object, a preset, a YAML file, an algorithm's name or a mapping.
        env: An id, a Gymnasium environment, a function that makes one, a `Task`, or the result
            of `purerl.envs.make`. The run steps copies of an object, never the object itself.
        out: The run folder; by default a new one under `runs/`.
        progress: Whether `fit` shows its progress and its result.
        overrides: Config keys, such as `seed=1` or `agent={"n_step": 3}`.
    """

    _session: Session | None = None  # kept from one `fit` to the next
    _which: Which | None = None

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
        overrides = overrides if env is None else overrides | {"env": env}
        resolved = resolve(config, overrides, saved_config)
        super().__init__(resolved, None, training_device(resolved))  # before JAX is asked of hosts
        if out is not None:
            RunFolder(out).refuse_if_taken()
        elif jax.process_count() > 1:
            raise InputError("Several hosts need --out, a folder on storage that they share.")
        name = Path(config).stem if isinstance(config, str | Path) else resolved.algorithm
        new_folder = functools.partial(RunFolder, out) if out else lambda: RunFolder.unused(name)
        folder = self._create(resolved, new_folder, RunFolder(out or "runs/new"))
        self._planned, self._stem, self._visible = self._config, folder.root, progress

    def _create(
        self, config: Config, new_folder: Callable[[], RunFolder], near: RunFolder
    ) -> RunFolder:
        """The folder, on the disk of `near`, is written last, once nothing else can be refused."""
        with jax.default_device(self._device), contextlib.ExitStack() as on_error:
            on_error.push((session := new_session(config)).envs)
            session.refuse_small_disk(near)
            session.folder = folder = new_folder()
            session.hosts.create(folder, session.config)
            on_error.pop_all()
        self._session, self._config, self._place = session, session.config, folder
        self._on_disk = folder.read_config()
        return folder

    @classmethod
    def _existing(cls, config: Config, place: Any, device: str, progress: bool = True) -> Self:
        """Of a `RunFolder`, or of an exported policy's `Path`."""
        Policy.__init__(run := object.__new__(cls), config, None, device)
        run._planned, run._place, run._visible = config, place, progress
        run._source = place.root if isinstance(place, RunFolder) else place.expanduser().absolute()
        if isinstance(place, RunFolder):
            run._stem, run._on_disk = place.root, place.read_config()
        return run

    @property
    def path(self) -> Path:
        """The run folder, or the exported file."""
        return getattr(self._place, "path", self._place)  # type: ignore[arg-type]

    @property
    def _folder(self) -> RunFolder:
        if not isinstance(self._place, RunFolder):
            raise InputError(
                f"{self.path} is an exported policy, with no logs and nothing to train on with. "
                "Open its run folder, or start a new run from it with init_from."
            )
        return self._place

    @property
    def _snapshots(self) -> Path:  # type: ignore[override]
        return getattr(self._place, "snapshots", Policy._snapshots)

    @property
    def state(self) -> TrainState:
        """The train state behind the run's result; within a callback, the latest one."""
        which = self._which or self._config.eval.checkpoint
        if self._session:
            return self._session.train_state(which)
        if self._state is None:
            with jax.default_device(self._device):
                self._state = open_saved(self._folder.root, which).train_state(self.agent)
        return self._state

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
        """The columns of `metrics.jsonl` by name, and as `episodes` those of `episodes.csv`."""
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
        """Train on from the latest state, then evaluate. Interrupting it loses nothing.

        Args:
            steps: So many more. With no length, it finishes an interrupted fit, or else the
                length that the run was made with.
            episodes: Until so many more have finished; with `steps`, whichever comes first.
            max_episode_steps: The run's time limit from now on, in evaluation too.
            reset: Start over, in a new folder beside the old one.
            callbacks: Functions of each row of metrics. One that returns True stops the run.
        """
        length, functions = Length(steps, episodes, max_episode_steps), as_callbacks(callbacks)
        if reset and self._folder.metrics.exists():
            self.close()
            if jax.process_count() > 1:
                raise InputError("A run on several hosts cannot start over. Make a new one.")
            self._create(
                self._planned, lambda: RunFolder.beside(self._stem), RunFolder(self._stem.parent)
            )
        with self._training(functools.partial(length.added_to, self._planned)) as (session, stop):
            loop.train([session], stop, functions, self._visible)
        return self

    @contextlib.contextmanager
    def _training(
        self, plan: Callable[[Config, Progress], Config] = lambda config, _: config
    ) -> Iterator[tuple[Session, Signals]]:
        """With the folder locked: a session under `plan`'s config, and the flag of a signal."""
        folder = self._folder
        lock = contextlib.nullcontext() if jax.process_index() else folder.locked()
        with deferred_signals() as interrupted, lock, jax.default_device(self._device):
            session = self._current_session(folder)
            if not jax.process_index():
                folder.logs_until(session.progress.mark)  # refused now, while nothing has changed
            session.reconfigure(plan(session.config, session.progress))
            session.refuse_small_disk(folder)
            self._config, self._which, failed = session.config, "latest", True
            try:
                yield session, interrupted
                failed = False
            finally:
                self._which, self._on_disk = None, folder.read_config()
                # Its train states are whole, though its replay may be spent.
                if failed or session.broken_off or interrupted.fatal:
                    with contextlib.suppress(Exception, Interrupted):  # there is a first cause
                        self.close()
                if jax.process_count() > 1:  # only the first knows the best state
                    self.close()
                    self._state = None

    def _current_session(self, folder: RunFolder) -> Session:
        """The last fit's, unless that failed or another process has trained in the folder."""
        if (saved := folder.config_to_train()) != self._on_disk:
            self.close()
            self._config, self._on_disk = follow(self._config, self._on_disk, saved), saved
        if self._session is None or not self._session.is_current:
            self.close()
            refuse_changes(saved, self._config.to_config())
            self._session = restored_session(self._config, folder)
        return self._session

    def plot(
        self,
        *others: "Run",
        x: str = "steps",
        window: int | None = None,
        thresholds: Sequence[float] | float | None = None,
    ) -> "Plot":
        """The learning curve, with those of `others`. The arguments are `purerl.plot`'s."""
        from purerl.report.curves import learning_curves  # `load` has no need of matplotlib

        if strays := [other for other in others if not isinstance(other, Run)]:
            raise InputError(f"plot takes other runs, and keywords such as x=, not {strays[0]!r}.")
        return learning_curves([run._folder for run in (self, *others)], x, window, thresholds)

    def close(self) -> None:
        """Free the replay and the simulators. A later `fit` goes on from the checkpoint."""
        if self._session:
            self._state, session, self._session = self.state, self._session, None
            session.envs.close()

    def _make_room(self) -> None:
        if self._session:
            self._session.envs.make_room()

    def __repr__(self) -> str:
        state = self._session.train_state() if self._session else self._state
        step = "" if state is None else f" at step {int(state.steps):,}"
        return f"<Run of {self._config.title}{step} in {self.path}>"
