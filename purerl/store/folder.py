"""The run folder and its two logs, in the format that `docs/run-folder.md` describes.

The logs are written in one form, and can still be read after an editor or a spreadsheet has
re-saved them.
"""

import contextlib
import itertools
import json
import math
import os
import re
import shlex
import shutil
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import filelock
import numpy as np

from purerl.config import yaml_io
from purerl.config.trust import code_names, refuse_untrusted_code, remember_as_trusted
from purerl.errors import InputError, RunError
from purerl.store.files import (
    FORMAT,
    DamagedError,
    read_json,
    refuse_links,
    sync,
    to_json,
    write_text,
)
from purerl.store.migrations import migrate, migrate_summary, missing_key
from purerl.system.text import data_lines, read_text

if TYPE_CHECKING:  # reading a folder must not import JAX
    from purerl.config.schema import Config
    from purerl.loops.state import Episodes

# A write to one of these would follow a link. Other files are replaced, link and all.
_MUST_NOT_LINK_OUTSIDE = (
    *(".lock", "checkpoints", "checkpoints/*", "videos", "snapshots", "policies"),
    *("tensorboard", "tensorboard/*", "wandb"),
)
_FINISHED_REASONS = ("steps", "episodes", "return_mean", "eval_return", "at_least", "at_most")
EPISODE_COLUMNS = ("episode", "steps", "seconds", "return", "length")
EPISODE_HEADER = ",".join(EPISODE_COLUMNS) + "\n"
_COUNT_COLUMNS = ("episode", "steps", "length")
# A log in this form is parsed without pandas, which is slow to import.
_AS_WRITTEN = re.compile(
    EPISODE_HEADER + r"(?:[0-9]{1,15},[0-9]{1,15},[0-9]{1,15}\.[0-9]{2},"
    r"-?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?,[0-9]{1,15}\n)*+"
)


class LogPosition(NamedTuple):
    """How far the logs had got when a checkpoint was written.

    Attributes:
        logged_at: The step of the last row of metrics.
        sizes: The size of each log in bytes, by file name.
    """

    steps: int
    logged_at: int
    episodes: int
    sizes: Mapping[str, int]


class LogContents(NamedTuple):
    """The rows of a log that are to be kept.

    Attributes:
        text: The rows, in the form that purerl writes.
        last: The step or the episode number of the last row, or 0 if there is none.
        extra_columns: Columns that the user added, which `text` leaves out.
    """

    text: str
    last: int
    extra_columns: tuple[str, ...] = ()


class Table(dict[str, np.ndarray]):
    """Columns `[N]` by name, as `pandas.DataFrame` takes them. A missing value is NaN."""

    @classmethod
    def of_rows(cls, rows: Sequence[Mapping[str, Any]]) -> Self:
        """Return the table with these rows, each a mapping from column names to values."""
        names = dict.fromkeys(name for row in rows for name in row)
        return cls(
            (name, np.array([np.nan if row.get(name) is None else row[name] for row in rows]))
            for name in names
        )

    def __repr__(self) -> str:
        length = max(map(len, self.values()), default=0)
        return f"<{length:,} rows of {', '.join(self) or 'nothing yet'}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        import pandas as pd  # slow to import

        formatters = dict.fromkeys(self, _format_cell)
        return pd.DataFrame(self).to_html(
            formatters=formatters, na_rep="", index=False, max_rows=10, show_dimensions=True
        )


class History(Table):
    """The columns of a run's `metrics.jsonl`.

    Attributes:
        episodes: The columns of its `episodes.csv`.
    """

    episodes: Table


class RunFolder:
    """Reads and writes the files of one run. No log is held open between appends."""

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
        self.reasons = root / "reasons.txt"
        self.checkpoints = root / "checkpoints"
        self.draft = self.checkpoints / "draft.tmp"
        self.videos, self.policies = root / "videos", root / "policies"
        self.snapshots = root / "snapshots"
        self.root = root
        self._last_written: dict[Path, Any] = {}

    @classmethod
    def new_timestamped(cls, name: str) -> Self:
        """Create and return an empty folder under `runs/`, named after `name` and the time."""
        return cls.new_numbered(f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}")

    @classmethod
    def new_numbered(cls, stem: str | Path) -> Self:
        """Create an empty folder at the first free one of `stem`, `stem-2`, `stem-3`, …."""
        for number in itertools.count(1):
            folder = cls(stem if number == 1 else f"{stem}-{number}")
            with folder._os_errors_as_input_errors(), contextlib.suppress(FileExistsError):
                folder.root.parent.mkdir(parents=True, exist_ok=True)
                folder.root.mkdir()
                return folder
        raise AssertionError

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        """Return the run folder at `path`, or raise if there is none or its format is too new."""
        folder = cls(path)
        if folder.marker.exists():
            read_json(folder.marker)
        if not folder.config.is_file():
            raise InputError(f"{folder.path} is not a run folder: it has no config.yaml.")
        return folder

    def refuse_if_taken(self) -> None:
        """Raise if the folder already holds a run, unless that failed before its first step."""
        files = self.config, self.metrics, self.episodes, self.summary, self.curve, self.checkpoints
        if (
            taken := [path.name for path in files if path.exists()]
        ) and not self._failed_before_first_step():
            raise InputError(
                f"{self.path} already holds a run ({taken[0]} is there). Choose another folder, "
                "or resume that run."
            )

    def create(self, config: "Config") -> None:
        """Make the folder, write `run.json` and `config.yaml`, and trust the code that it names.

        It raises if a run is there, but clears the logs of one that failed before its first step.
        """
        self.refuse_if_taken()
        with self._os_errors_as_input_errors():
            self.root.mkdir(parents=True, exist_ok=True)
            with self.locked():
                self.refuse_if_taken()
                for log in (self.metrics, self.episodes, self.curve, self.summary, self.provenance):
                    log.unlink(missing_ok=True)
                write_text(self.marker, to_json({"format": FORMAT, "id": os.urandom(8).hex()}))
                self.write_config(config)
        remember_as_trusted(*code_names(dict(config.items())))

    @contextlib.contextmanager
    def locked(self, timeout: float = 0) -> Iterator[None]:
        """Hold the folder's write lock, waiting up to `timeout` seconds. A kill releases it.

        It raises `InputError` if the lock stays taken, or if a link in the folder leads outside it.
        """
        refuse_links(self.root, *_MUST_NOT_LINK_OUTSIDE)
        lock = filelock.FileLock(self.root / ".lock", timeout=timeout)
        with self._os_errors_as_input_errors():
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
        """The run's unique id, which stays the same after a resume."""
        return read_json(self.marker)["id"]

    @property
    def was_saved(self) -> bool:
        """Whether the run has ever had a checkpoint. True if there is no `run.json` to tell."""
        return not self.marker.exists() or read_json(self.marker).get("saved", False)

    def mark_saved(self) -> None:
        """Record in `run.json`, if there is one, that the run has had a checkpoint."""
        if self.marker.exists():
            old = read_json(self.marker)
            if (new := old | {"format": FORMAT, "saved": True}) != old:
                write_text(self.marker, to_json(new))

    def read_config(self) -> dict[str, Any]:
        """Return `config.yaml` as plain data, migrated to the current release."""
        return migrate(yaml_io.read(self.config))

    def trained_config(self) -> dict[str, Any]:
        """Return the config in the newest checkpoint, or `config.yaml` if none has one."""
        for meta in sorted(self.checkpoints.glob("[0-9]*[0-9]/meta.json"), reverse=True):
            with contextlib.suppress(InputError, OSError, KeyError, TypeError):
                return migrate({**yaml_io.parse_value(read_json(meta)["config"] or "", str(meta))})
        return self.read_config()

    def read_provenance(self) -> list[dict[str, Any]]:
        """Return a record for each version of the code that trained the run, or [] with no file."""
        if not self.provenance.exists():
            return []
        records = read_json(self.provenance).get("records")
        if not (isinstance(records, list) and all(isinstance(each, dict) for each in records)):
            raise DamagedError(f"{self.provenance} is damaged: it has no list of records.")
        return records

    def write_provenance(self, records: list[dict[str, Any]]) -> None:
        write_text(self.provenance, to_json({"format": FORMAT, "records": records}, indent=2))

    def config_to_train(self) -> dict[str, Any]:
        """Return `config.yaml` as plain data, or raise if it lacks keys or names untrusted code."""
        config = self.read_config()
        refuse_untrusted_code(self.path, *code_names(config))
        if key := missing_key(config):
            raise DamagedError(
                f"{self.path / self.config.name} is cut short or has lost lines: it lacks {key}. "
                "The run would resume with other settings. Restore the file."
            )
        return config

    def write_config(self, config: "Config") -> None:
        write_text(self.config, yaml_io.dump(config.to_config()))

    def log_sizes(self) -> dict[str, int]:
        """Flush both logs to the disk, and return their sizes in bytes by file name."""
        for log in (both := (self.metrics, self.episodes)):
            self._append(log, "")
            sync(log)
        return {log.name: log.stat().st_size for log in both}

    def logs_until(self, position: LogPosition) -> dict[Path, LogContents]:
        """Return each log's rows up to a checkpoint, or raise if one is unreadable.

        Nothing is written.
        """
        ends = {self.metrics: position.logged_at, self.episodes: position.episodes}
        try:
            return {
                log: read_log_until(log, end, position.sizes.get(log.name, 0))
                for log, end in ends.items()
            }
        except DamagedError as error:
            raise DamagedError(
                f"{error} Fix it, or move it away to resume without its rows."
            ) from error

    def rewind(self, position: LogPosition) -> None:
        """Delete log rows, videos and policies from after a checkpoint. Warn of lost rows."""
        for log, contents in self.logs_until(position).items():
            if len(contents.text) < position.sizes.get(log.name, 0):
                warnings.warn(f"{log} has lost rows, and will have a gap.", stacklevel=2)
            rewrite_log(log, contents)
            self._last_written[log] = _inode_and_size(log)
        by_step = "[0-9]" * 10 + ".*"
        for path in [*self.videos.glob(by_step), *self.policies.glob(by_step)]:
            if int(path.name[:10]) > position.steps:
                path.unlink()

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        self._append(self.metrics, metrics_text([row]))

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the rows of `metrics.jsonl` in order of steps."""
        return _parse_metrics(self.metrics)

    def append_episodes(self, first: int, episodes: "Episodes", seconds: np.ndarray) -> None:
        """Append episodes to `episodes.csv`, numbered from `first` and ending at `seconds`."""
        columns = episodes.steps, seconds, episodes.returns, episodes.lengths
        self._append(self.episodes, episodes_text(first + np.arange(len(seconds)), *columns))

    def read_episodes(self) -> dict[str, np.ndarray]:
        """Return `episodes.csv` as one array for each of `EPISODE_COLUMNS`, in episode order."""
        return _parse_episodes(self.episodes, None)[0]

    def _append(self, log: Path, text: str) -> None:
        if log in self._last_written and self._last_written[log] != _inode_and_size(
            log
        ):  # another program saved it
            _recover_log(log)
        with log.open("ab") as file:
            file.write(text.encode())
        self._last_written[log] = _inode_and_size(log)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        write_text(self.summary, to_json({"format": FORMAT, **summary}, indent=2) + "\n")

    def read_summary(self) -> dict[str, Any]:
        """Return `summary.json`, or an empty dict if it is missing or, with a warning, damaged."""
        try:
            return migrate_summary(read_json(self.summary)) if self.summary.exists() else {}
        except DamagedError as error:
            warnings.warn(f"{error} A resume writes it again.", stacklevel=2)
            return {}

    @property
    def finished(self) -> bool:
        """Whether the summary says `steps` or `stop` ended the run. A callback does not count."""
        return self.read_summary().get("stopped_by") in _FINISHED_REASONS

    @property
    def resume_command(self) -> str:
        """The shell command that resumes this run."""
        return f"purerl resume {shlex.quote(str(self.path))}"

    def resume_error(self, cause: Exception) -> RunError:
        """Return the error that tells the user why the run stopped, and how to resume it."""
        advice = f"No checkpoint was harmed. Once that is fixed: {self.resume_command}"
        return RunError(f"The run in {self.path} cannot continue: {cause}. {advice}")

    def _failed_before_first_step(self) -> bool:
        with contextlib.suppress(InputError):
            summary = read_json(self.summary) if self.summary.exists() else {}
            failed = summary.get("stopped_by") == "error" and summary.get("steps") == 0
            return failed and not self.was_saved
        return False

    @contextlib.contextmanager
    def _os_errors_as_input_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"A run cannot be written to {self.path}: {error.strerror}."
            ) from error


def _inode_and_size(log: Path) -> tuple[int, int] | None:
    """Return a file's inode and size, which show if another program saved it. None if absent."""
    try:
        return (stat := log.lstat()).st_ino, stat.st_size
    except FileNotFoundError:
        return None


def _parse_metrics(log: Path, max_bytes: int | None = None) -> list[dict[str, Any]]:
    """Return a metrics log's rows in order of steps, without a last row that is incomplete."""
    rows = []
    with _log_errors_as_damaged(log):
        text = read_text(log, max_bytes) if log.exists() else ""
        unfinished_line = text.count("\n") + 1
        for number, line in data_lines(text).items():
            if number != unfinished_line or line.rstrip().endswith("}"):
                rows.append(_parse_metrics_row(line, number))
    return sorted(rows, key=lambda row: row["steps"])


def metrics_text(rows: Iterable[Mapping[str, Any]]) -> str:
    """Return rows of metrics as JSON Lines."""
    return "".join(to_json(row) + "\n" for row in rows)


def episodes_text(*columns: np.ndarray) -> str:
    """Return CSV lines without a header, from arrays in the order of `EPISODE_COLUMNS`."""
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return "".join("{},{},{:.2f},{:.7g},{}\n".format(*row) for row in rows)


def read_log_until(log: Path, last: float, size: int | None = None) -> LogContents:
    """Return a log's rows up to the step or episode number `last`. A missing log has none.

    `size` is the log's size in bytes at that row. Damage after it is ignored, and other damage
    raises.
    """
    try:
        return _read_until(log, last, None) if log.exists() else _empty_log(log)
    except DamagedError:
        if size is not None:  # a power cut can leave anything after a checkpoint
            with contextlib.suppress(DamagedError):
                if len((contents := _read_until(log, last, size)).text) >= size:
                    return contents
        raise


def rewrite_log(log: Path, contents: LogContents) -> None:
    """Replace a log with `contents`, after backing it up if the user has edited it.

    It warns if columns that the user added are dropped. A link becomes a regular file.
    """
    if log.exists():
        own_file = not log.is_symlink() and log.stat().st_nlink == 1
        if own_file and log.read_bytes() == contents.text.encode():
            return
        if contents.last and not read_text(log).startswith(contents.text.removesuffix("\n")):
            copy = _back_up(log)
            if contents.extra_columns:
                names = ", ".join(map(repr, contents.extra_columns))
                warnings.warn(f"{log} continues without {names}, kept in {copy}.", stacklevel=2)
    write_text(log, contents.text)


def _recover_log(log: Path) -> None:
    """Rewrite a log that was re-saved during training, so that rows can be appended to it.

    A log that cannot be parsed is backed up and starts again empty, with a warning.
    """
    try:
        contents = read_log_until(log, math.inf)
        if not contents.last:
            warnings.warn(f"{log} has lost rows, and will have a gap.", stacklevel=2)
    except DamagedError as error:
        warnings.warn(f"{error} It starts again. Its rows are in {_back_up(log)}.", stacklevel=2)
        contents = _empty_log(log)
    rewrite_log(log, contents)


def _back_up(log: Path) -> Path:
    """Copy a log to the first free name `NAME.saved-N`, and return the copy's path."""
    for number in itertools.count(1):
        copy = log.with_name(f"{log.name}.saved-{number}")
        with contextlib.suppress(FileExistsError), copy.open("xb") as new, log.open("rb") as old:
            shutil.copyfileobj(old, new)
            break
    return copy


def _empty_log(log: Path) -> LogContents:
    return LogContents(EPISODE_HEADER if log.suffix == ".csv" else "", 0)


def _read_until(log: Path, last: float, max_bytes: int | None) -> LogContents:
    if log.suffix != ".csv":
        rows = [row for row in _parse_metrics(log, max_bytes) if row["steps"] <= last]
        return LogContents(metrics_text(rows), rows[-1]["steps"] if rows else 0)
    columns, extra_columns = _parse_episodes(log, max_bytes)
    wanted = columns["episode"] <= last
    text = episodes_text(*(column[wanted] for column in columns.values()))
    return LogContents(
        EPISODE_HEADER + text, int(columns["episode"][wanted].max(initial=0)), extra_columns
    )


def _parse_episodes(
    log: Path, max_bytes: int | None
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """Return an episode log's columns in episode order, and the names of any extra columns."""
    with _log_errors_as_damaged(log):
        text = read_text(log, max_bytes) if log.exists() else ""
    if _AS_WRITTEN.fullmatch(text := text if text.strip() else EPISODE_HEADER):
        cells = np.array(text.replace(",", " ").split()[len(EPISODE_COLUMNS) :], float)
        columns = cells.reshape(-1, len(EPISODE_COLUMNS)).T
        arrays, extra_columns = dict(zip(EPISODE_COLUMNS, columns, strict=True)), tuple[str, ...]()
    else:
        arrays, extra_columns = _parse_resaved_episodes(text, log)
    order = np.argsort(arrays["episode"], kind="stable")
    return {
        k: v[order].astype(int if k in _COUNT_COLUMNS else float) for k, v in arrays.items()
    }, extra_columns


def _parse_resaved_episodes(text: str, log: Path) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """Return a re-saved episode log's arrays and extra column names. Raise on a bad cell."""
    from purerl.data import tables  # pandas is slow to import

    with _log_errors_as_damaged(log):
        cells = tables.read_cells(text, log, lambda name: name.strip().lower() == "episode")
        cells = cells._replace(columns={k.lower(): v for k, v in cells.columns.items()})
        if lacking := [name for name in EPISODE_COLUMNS if name not in cells.columns]:
            raise ValueError(f"it has no column '{lacking[0]}'.")
        columns, unread = tables.parse_numbers(cells, EPISODE_COLUMNS, _COUNT_COLUMNS, log)
        if unread:
            raise InputError(unread)
        rows = columns["episode"].index
        for name, column in columns.items():
            # A last line that a kill has cut just after a separator has all cells but one.
            if name == "length" and not text.endswith("\n") and column.index.equals(rows[:-1]):
                continue
            if not column.index.equals(rows):
                row = column.index.symmetric_difference(rows)[0]
                raise ValueError(f"row {row} has an empty cell.")
        count = len(columns["length"])
        arrays = {name: columns[name].to_numpy()[:count] for name in EPISODE_COLUMNS}
        for name in (*_COUNT_COLUMNS, "seconds"):
            values = arrays[name]
            if not (np.abs(values) < 2**53).all() or (
                name in _COUNT_COLUMNS and (values % 1).any()
            ):
                raise ValueError(f"its {name} should be finite, and a count should be whole.")
    return arrays, tuple(name for name in cells.columns if name not in EPISODE_COLUMNS)


def _parse_metrics_row(line: str, number: int) -> dict[str, Any]:
    row = None
    with contextlib.suppress(json.JSONDecodeError):
        row = json.loads(line, parse_int=lambda text: int(text) if len(text) < 18 else float(text))
    numeric = isinstance(row, dict) and all(isinstance(v, int | float | None) for v in row.values())
    if not (row and numeric and isinstance(row.get("steps"), int)):
        raise ValueError(f"row {number} should be one JSON object of numbers, with steps.")
    return row


@contextlib.contextmanager
def _log_errors_as_damaged(log: Path) -> Iterator[None]:
    """Raise `DamagedError`, naming `log`, if the block fails to read or parse it."""
    try:
        yield
    except (OSError, ValueError, TypeError, RecursionError) as error:
        cause = str(error).replace(f"In {log}, ", "").replace(str(log), "it").replace("it, ", "")
        raise DamagedError(f"{log} is damaged: {cause}") from error


def _format_cell(value: Any) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
