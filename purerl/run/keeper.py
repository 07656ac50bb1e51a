"""What stands behind a `Run`: its config, its folder, and its state in memory or on the disk."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax

from purerl.agents import TrainState
from purerl.errors import InputError
from purerl.settings import Count, Settings
from purerl.store import policy
from purerl.store.config import Config, Which, title
from purerl.store.folder import RunFolder
from purerl.store.resolve import Source, resolve
from purerl.store.revise import follow, refuse_changes, reopen
from purerl.store.saved import open_saved
from purerl.training.device import choose_device, training_device
from purerl.training.driver import Callback
from purerl.training.fitting import fit
from purerl.training.ledger import Ledger
from purerl.training.live import LiveRun
from purerl.training.process import deferred_signals

Plan = Callable[[Config, Ledger], Config]


class Length(Settings):
    """The arguments of `Run.fit`, checked."""

    steps: Count | None = None
    episodes: Count | None = None
    max_episode_steps: Count | None = None

    def added_to(self, planned: Config, config: Config, ledger: Ledger) -> Config:
        """The config of a run that goes on for this long from where `ledger` stands."""
        config = config.replace(
            max_episode_steps=self.max_episode_steps or config.max_episode_steps
        )
        if not (self.steps or self.episodes):
            if ledger.reason_to_stop(config):
                config = config.replace(steps=planned.steps, stop=planned.stop)
            if ledger.reason_to_stop(config):
                raise InputError("This run has finished. To train on, give steps= or episodes=.")
            return config
        stops = dict.fromkeys(ledger.stops_met(config.stop))
        stops["episodes"] = self.episodes and ledger.latest["episodes"] + self.episodes
        steps = ledger.steps + self.steps if self.steps else config.most_steps
        return config.replace(steps=steps, stop=config.stop.replace(**stops))


class Keeper:
    """Keeps the live run from one `fit` to the next, and falls back on the checkpoints when a
    `fit` has failed or another process has trained in the folder.

    Attributes:
        planned: The config that this was made with. Each fit sets a length of its own.
    """

    def __init__(
        self, config: Config, place: RunFolder | Path, device: str, progress: bool = True
    ) -> None:
        self.config = self.planned = config
        self.device = choose_device(device)
        self._place = self._first_place = place
        self._progress = progress
        self._on_disk = place.read_config() if isinstance(place, RunFolder) else {}
        self._which: Which | None = None
        self._live: LiveRun | None = None
        self._state: TrainState | None = None
        self._fitting = False

    @classmethod
    def create(
        cls, source: Source, overrides: Mapping[str, Any], out: Any, progress: bool = True
    ) -> Self:
        """A new run. Its folder is written last, once nothing else can be refused."""
        config = resolve(source, overrides)
        device = training_device(config)  # first, since asking for the hosts starts JAX
        if out is not None:
            RunFolder(out).refuse_if_taken()
        elif jax.process_count() > 1:
            raise InputError("Several hosts need --out, a folder on storage that they share.")
        name = Path(source).stem if isinstance(source, str | Path) else config.algorithm
        with jax.default_device(choose_device(device)):
            live, folder = _begin(config, lambda: RunFolder(out) if out else RunFolder.unused(name))
        keeper = cls(live.config, folder, device, progress)
        keeper._live = live
        return keeper

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        which: Which | None,
        device: str,
        objects: Mapping[str, Any],
    ) -> Self:
        """A run folder or an exported policy, with the Python `objects` that it could not hold."""
        saved = open_saved(path, which)
        config = reopen(saved.config, objects)
        keeper = cls(config, saved.folder or Path(path), device)
        with jax.default_device(keeper.device):
            exported = saved.folder is None
            keeper._state = policy.restore(saved.arrays, config.agent, saved.spec, path, exported)
        keeper._which = which
        return keeper

    @property
    def path(self) -> Path:
        return self._place.path if isinstance(self._place, RunFolder) else self._place

    @property
    def folder(self) -> RunFolder:
        if not isinstance(self._place, RunFolder):
            raise InputError(
                f"{self.path} is an exported policy, with no logs and nothing to train on with. "
                "Open its run folder, or start a new run from it with init_from."
            )
        return self._place

    @property
    def snapshots(self) -> Path:
        return self._place.snapshots if isinstance(self._place, RunFolder) else Path("snapshots")

    @property
    def state(self) -> TrainState:
        which = self._which or self.config.eval.checkpoint
        if self._live:
            return self._live.chosen("latest" if self._fitting else which)
        if self._state is None:
            saved = open_saved(self.folder.root, which)
            with jax.default_device(self.device):
                self._state = policy.restore(saved.arrays, self.config.agent, saved.spec, self.path)
        return self._state

    def describe(self) -> str:
        state = self._live.train if self._live else self._state
        step = "" if state is None else f" at step {int(state.steps):,}"
        return f"{title(self.config.to_config())}{step} in {self.path}"

    def fit(self, plan: Plan, callbacks: Sequence[Callback]) -> None:
        """Train under the config that `plan` makes of the present one and the run's progress."""
        folder = self.folder
        lock = contextlib.nullcontext() if jax.process_index() else folder.locked()
        with deferred_signals() as interrupted, lock, jax.default_device(self.device):
            live = self._wake(folder)
            live.change(plan(live.config, live.ledger))
            self.config, self._state, self._which, self._fitting = live.config, None, None, True
            try:
                live.team.meet()  # all have read the folder
                if live.team.leads:
                    with live.team.leading():
                        fit(live, folder, interrupted, callbacks, self._progress)
                else:
                    live.state = live.team.follow(live.state, folder)
            except BaseException:
                self._fitting = False
                self.close()  # its train states are whole, though its replay may be spent
                raise
            finally:
                self._fitting, self._on_disk = False, folder.read_config()
                if jax.process_count() > 1:  # only the first knows the best state
                    self.close()
                    self._state = None

    def start_over(self) -> None:
        """Go back to the config that this began with, in a new folder if the old one is used."""
        if not self.folder.metrics.exists():
            return
        config, first = self.planned, self._first_place
        self.close()
        if jax.process_count() > 1:
            raise InputError("A run on several hosts cannot start over. Make a new one.")
        stem = first.root if isinstance(first, RunFolder) else first
        with jax.default_device(self.device):
            live, folder = _begin(config, lambda: RunFolder.beside(stem))
        self.config, self._place, self._live = live.config, folder, live
        self._on_disk = folder.read_config()

    def close(self) -> None:
        if self._live:
            self._state = self.state
            self._live.close()
        self._live = None

    def _wake(self, folder: RunFolder) -> LiveRun:
        if (saved := folder.read_config()) != self._on_disk:
            self.close()
            self.config, self._on_disk = follow(self.config, self._on_disk, saved), saved
        if self._live is None or not self._live.is_current(folder):
            self.close()
            refuse_changes(saved, self.config.to_config())
            with _closed_on_error(self.config) as live:
                live.restore(folder)
            self._live = live
        return self._live


def _begin(config: Config, new_folder: Callable[[], RunFolder]) -> tuple[LiveRun, RunFolder]:
    with _closed_on_error(config) as live:
        live.start()
        folder = new_folder()
        live.team.meet()  # all have seen that the folder is free
        if live.team.leads:
            folder.create(live.config)
        live.team.meet()
    return live, folder


@contextlib.contextmanager
def _closed_on_error(config: Config) -> Iterator[LiveRun]:
    live = LiveRun(config)
    try:
        yield live
    except BaseException:
        live.close()
        raise
