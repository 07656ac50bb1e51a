"""The run folder. `docs/run-folder.md` describes its format."""

import contextlib
import itertools
import os
import shlex
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import filelock
import numpy as np

from purerl.config import yaml_io
from purerl.config.strangers import code_in, refuse_strangers_code, remember_as_own
from purerl.errors import InputError, RunError
from purerl.store import logs
from purerl.store.files import FORMAT, Damaged, read_json, refuse_links, sync, to_json, write_text
from purerl.store.migrations import migrate, migrate_summary, missing_key

if TYPE_CHECKING:  # reading a folder does not wait for JAX
    from purerl.config.schema import Config
    from purerl.loops.state import Episodes

# Other files are replaced whole, which replaces a link too.
_WRITTEN_THROUGH = (
    *(".lock", "checkpoints", "checkpoints/*", "videos", "snapshots"),
    *("tensorboard", "tensorboard/*", "wandb"),
)
_ENDS = ("steps", "episodes", "return_mean", "eval_return", "at_least", "at_most")


class Mark(NamedTuple):
    """Where a checkpoint stands: its steps, its last row of metrics, and each log's bytes."""

    steps: int
    logged_at: int
    episodes: int
    sizes: Mapping[str, int]


class RunFolder:
    """The files of one run. Logs are appended whole lines at a time, and closed in between."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        root = self.path.absolute()  # a notebook may change its working directory
        self.marker = root / "run.json"
        self.config = root / "config.yaml"
        self.metrics = root / "metrics.jsonl"
        self.episodes = root / "episodes.csv"
        self.summary = root / "summary.json"
        self.provenance = root / "provenance.json"
        self.curve = root / "curve.png"
        self.checkpoints = root / "checkpoints"
        self.draft = self.checkpoints / "draft.tmp"
        self.videos = root / "videos"
        self.snapshots = root / "snapshots"
        self.root = root
        self._written: dict[Path, Any] = {}

    @classmethod
    def unused(cls, name: str) -> Self:
        """A new, empty folder under `runs/`, named for the config and the time."""
        return cls.beside(f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}")

    @classmethod
    def beside(cls, stem: str | Path) -> Self:
        """A new, empty folder: `stem`, or the first of `stem-2`, `stem-3`, … that is free."""
        for number in itertools.count(1):
            folder = cls(stem if number == 1 else f"{stem}-{number}")
            with folder._writable(), contextlib.suppress(FileExistsError):
                folder.root.parent.mkdir(parents=True, exist_ok=True)
                folder.root.mkdir()
                return folder
        raise AssertionError

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        """A run folder in a format that this version reads."""
        folder = cls(path)
        if folder.marker.exists():
            read_json(folder.marker)
        if not folder.config.is_file():
            raise InputError(f"{folder.path} is not a run folder: it has no config.yaml.")
        return folder

    def refuse_if_taken(self) -> None:
        """A run that failed before its first step has nothing to lose, and gives way."""
        files = self.config, self.metrics, self.episodes, self.summary, self.curve, self.checkpoints
        if (taken := [path.name for path in files if path.exists()]) and not self._never_began():
            raise InputError(
                f"{self.path} already holds a run ({taken[0]} is there). Choose another folder, "
                "or resume that run."
            )

    def create(self, config: "Config") -> None:
        """Start a run here, unless that would overwrite anything. The config comes last."""
        self.refuse_if_taken()
        with self._writable():
            self.root.mkdir(parents=True, exist_ok=True)
            with self.locked():
                self.refuse_if_taken()
                for log in (self.metrics, self.episodes, self.curve, self.summary, self.provenance):
                    log.unlink(missing_ok=True)
                write_text(self.marker, to_json({"format": FORMAT, "id": os.urandom(8).hex()}))
                self.write_config(config)
        remember_as_own(*code_in(dict(config.items())))

    @contextlib.contextmanager
    def locked(self, patience: float = 0) -> Iterator[None]:
        """Keep other writers out, or wait so many seconds for one. A kill frees the lock."""
        refuse_links(self.root, *_WRITTEN_THROUGH)
        lock = filelock.FileLock(self.root / ".lock", timeout=patience)
        with self._writable():
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"Another process is training in {self.path}. Wait for it, or stop it first."
                ) from None
        try:
            yield
        finally:
            lock.release()

    @property
    def id(self) -> str:
        """A name for the run that no other has, and that a resume keeps."""
        return read_json(self.marker)["id"]

    @property
    def was_saved(self) -> bool:
        """Whether the run has ever had a checkpoint."""
        return not self.marker.exists() or read_json(self.marker).get("saved", False)

    def mark_saved(self) -> None:
        if self.marker.exists():
            old = read_json(self.marker)
            if (new := old | {"format": FORMAT, "saved": True}) != old:
                write_text(self.marker, to_json(new))

    def read_config(self) -> dict[str, Any]:
        return migrate(yaml_io.read(self.config))

    def trained_config(self) -> dict[str, Any]:
        """That of the newest checkpoint, which no edit of `config.yaml` changes."""
        for meta in sorted(self.checkpoints.glob("[0-9]*[0-9]/meta.json"), key=_folder_name)[::-1]:
            with contextlib.suppress(InputError, OSError, KeyError, TypeError):
                return migrate({**yaml_io.parse_value(read_json(meta)["config"] or "", str(meta))})
        return self.read_config()

    def read_provenance(self) -> list[dict[str, Any]]:
        """A record for each version of the code that has trained here. Format 1 has none."""
        if not self.provenance.exists():
            return []
        records = read_json(self.provenance).get("records")
        if not (isinstance(records, list) and all(isinstance(each, dict) for each in records)):
            raise Damaged(f"{self.provenance} is damaged: it has no list of records.")
        return records

    def write_provenance(self, records: list[dict[str, Any]]) -> None:
        write_text(self.provenance, to_json({"format": FORMAT, "records": records}, indent=2))

    def config_to_train(self) -> dict[str, Any]:
        """`read_config`, if it is whole and names no stranger's code."""
        config = self.read_config()
        refuse_strangers_code(self.path, *code_in(config))
        if key := missing_key(config):
            raise Damaged(
                f"{self.path / self.config.name} is cut short or has lost lines: it lacks {key}. "
                "The run would go on with other settings. Restore the file."
            )
        return config

    def write_config(self, config: "Config") -> None:
        write_text(self.config, yaml_io.dump(config.to_config()))

    def log_sizes(self) -> dict[str, int]:
        """The bytes in each log, all of which are on the disk when this returns."""
        for log in (both := (self.metrics, self.episodes)):
            self._append(log, "")
            sync(log)
        return {log.name: log.stat().st_size for log in both}

    def logs_until(self, mark: Mark) -> dict[Path, logs.Kept]:
        """Each log as it was at a checkpoint. One that is unreadable raises. It writes nothing."""
        ends = {self.metrics: mark.logged_at, self.episodes: mark.episodes}
        try:
            return {
                log: logs.keep(log, end, mark.sizes.get(log.name, 0)) for log, end in ends.items()
            }
        except Damaged as error:
            raise Damaged(f"{error} Mend it, or move it away to go on without its rows.") from error

    def rewind(self, mark: Mark) -> None:
        """Drop what was written after a checkpoint: the run is about to write it again."""
        for log, kept in self.logs_until(mark).items():
            if len(kept.text) < mark.sizes.get(log.name, 0):
                warnings.warn(f"{log} has lost rows, and will have a gap.", stacklevel=2)
            logs.rewrite(log, kept)
            self._written[log] = _stamp(log)
        for path in list(self.videos.glob("[0-9]" * 10 + ".*")):
            if int(path.name[:10]) > mark.steps:
                path.unlink()

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        self._append(self.metrics, logs.metrics_text([row]))

    def read_metrics(self) -> list[dict[str, Any]]:
        return logs.read_metrics(self.metrics)

    def append_episodes(self, first: int, episodes: "Episodes", seconds: np.ndarray) -> None:
        """Add episodes that are numbered from `first`, and that ended at these `seconds`."""
        columns = episodes.steps, seconds, episodes.returns, episodes.lengths
        self._append(self.episodes, logs.episodes_text(first + np.arange(len(seconds)), *columns))

    def read_episodes(self) -> dict[str, np.ndarray]:
        """One array for each of `logs.EPISODE_COLUMNS`."""
        return logs.read_episodes(self.episodes)

    def _append(self, log: Path, text: str) -> None:
        if log in self._written and self._written[log] != _stamp(log):  # saved again meanwhile
            logs.recover(log)
        with log.open("ab") as file:
            file.write(text.encode())
        self._written[log] = _stamp(log)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_text(self.summary, to_json({"format": FORMAT, **summary}, indent=2) + "\n")

    def read_summary(self) -> dict[str, Any]:
        """The summary; empty while the run is under way."""
        try:
            return migrate_summary(read_json(self.summary)) if self.summary.exists() else {}
        except Damaged as error:
            warnings.warn(f"{error} A resume writes it again.", stacklevel=2)
            return {}

    @property
    def finished(self) -> bool:
        """Whether the run has reached the end that its config sets, and has its result."""
        return self.read_summary().get("stopped_by") in _ENDS

    @property
    def command(self) -> str:
        return f"purerl resume {shlex.quote(str(self.path))}"

    def cannot_go_on(self, cause: Exception) -> RunError:
        advice = f"No checkpoint was harmed. Once that is mended: {self.command}"
        return RunError(f"The run in {self.path} cannot go on: {cause}. {advice}")

    def _never_began(self) -> bool:
        with contextlib.suppress(InputError):
            summary = read_json(self.summary) if self.summary.exists() else {}
            failed = summary.get("stopped_by") == "error" and summary.get("steps") == 0
            return failed and not self.was_saved
        return False

    @contextlib.contextmanager
    def _writable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"A run cannot be written to {self.path}: {error.strerror}."
            ) from error


def _folder_name(path: Path) -> str:
    return path.parent.name


def _stamp(log: Path) -> tuple[int, int] | None:
    """What changes when someone else saves the file."""
    try:
        return (facts := log.lstat()).st_ino, facts.st_size
    except FileNotFoundError:
        return None
