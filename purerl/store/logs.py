"""A run's two logs. They are read however they were saved again, and written in one form."""

import contextlib
import itertools
import json
import math
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from purerl.errors import InputError
from purerl.store.files import Damaged, to_json, write_text
from purerl.store.lines import read_text, rows_of

EPISODE_COLUMNS = ("episode", "steps", "seconds", "return", "length")
EPISODE_HEADER = ",".join(EPISODE_COLUMNS) + "\n"

_COUNTS = ("episode", "steps", "length")
_AS_WRITTEN = re.compile(
    EPISODE_HEADER + r"(?:[0-9]{1,15},[0-9]{1,15},[0-9]{1,15}\.[0-9]{2},"
    r"-?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?,[0-9]{1,15}\n)*+"
)


class Kept(NamedTuple):
    """What stays of a log: its `text` in purerl's own form, and the number of its `last` row."""

    text: str
    last: int
    strays: tuple[str, ...] = ()  # columns that someone has added


def read_metrics(log: Path, most_bytes: int | None = None) -> list[dict[str, Any]]:
    """The rows in order of steps, without a last one that is still being written."""
    rows = []
    with _reading(log):
        text = read_text(log, most_bytes) if log.exists() else ""
        unended = text.count("\n") + 1
        for number, line in rows_of(text).items():
            if number != unended or line.rstrip().endswith("}"):
                rows.append(_metrics_row(line, number))
    return sorted(rows, key=lambda row: row["steps"])


def read_episodes(log: Path) -> dict[str, np.ndarray]:
    """One array for each of `EPISODE_COLUMNS`, in order of episodes."""
    return _episodes(log, None)[0]


def metrics_text(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(to_json(row) + "\n" for row in rows)


def episodes_text(*columns: np.ndarray) -> str:
    """Lines without a header, from arrays in the order of `EPISODE_COLUMNS`."""
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return "".join("{},{},{:.2f},{:.7g},{}\n".format(*row) for row in rows)


def keep(log: Path, last: float, size: int | None = None) -> Kept:
    """The rows up to the step, or the episode, `last`. They once took `size` bytes."""
    try:
        return _keep(log, last, None) if log.exists() else _empty(log)
    except Damaged:
        if size is not None:  # a power cut can leave anything after a checkpoint
            with contextlib.suppress(Damaged):
                if len((kept := _keep(log, last, size)).text) >= size:
                    return kept
        raise


def rewrite(log: Path, kept: Kept) -> None:
    """Make the log a file of its own that holds `kept`. Someone's edits are kept beside it."""
    if log.exists():
        own_file = not log.is_symlink() and log.stat().st_nlink == 1
        if own_file and log.read_bytes() == kept.text.encode():
            return
        if kept.last and not read_text(log).startswith(kept.text.removesuffix("\n")):
            copy = _set_aside(log)
            if kept.strays:
                names = ", ".join(map(repr, kept.strays))
                warnings.warn(f"{log} goes on without {names}. {copy} has that.", stacklevel=2)
    write_text(log, kept.text)


def recover(log: Path) -> None:
    """Make a log that someone has saved again during training fit to be added to."""
    try:
        kept = keep(log, math.inf)
        if not kept.last:
            warnings.warn(f"{log} has lost rows, and will have a gap.", stacklevel=2)
    except Damaged as error:
        warnings.warn(f"{error} It starts anew, and {_set_aside(log)} has its rows.", stacklevel=2)
        kept = _empty(log)
    rewrite(log, kept)


def _set_aside(log: Path) -> Path:
    """Copy the log to a name that nothing has."""
    for number in itertools.count(1):
        copy = log.with_name(f"{log.name}.saved-{number}")
        with contextlib.suppress(FileExistsError), copy.open("xb") as new, log.open("rb") as old:
            shutil.copyfileobj(old, new)
            break
    return copy


def _empty(log: Path) -> Kept:
    return Kept(EPISODE_HEADER if log.suffix == ".csv" else "", 0)


def _keep(log: Path, last: float, most_bytes: int | None) -> Kept:
    if log.suffix != ".csv":
        rows = [row for row in read_metrics(log, most_bytes) if row["steps"] <= last]
        return Kept(metrics_text(rows), rows[-1]["steps"] if rows else 0)
    columns, strays = _episodes(log, most_bytes)
    wanted = columns["episode"] <= last
    text = episodes_text(*(column[wanted] for column in columns.values()))
    return Kept(EPISODE_HEADER + text, int(columns["episode"][wanted].max(initial=0)), strays)


def _episodes(log: Path, most_bytes: int | None) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    with _reading(log):
        text = read_text(log, most_bytes) if log.exists() else ""
    if _AS_WRITTEN.fullmatch(text := text if text.strip() else EPISODE_HEADER):
        cells = np.array(text.replace(",", " ").split()[len(EPISODE_COLUMNS) :], float)
        columns = cells.reshape(-1, len(EPISODE_COLUMNS)).T
        arrays, strays = dict(zip(EPISODE_COLUMNS, columns, strict=True)), tuple[str, ...]()
    else:
        arrays, strays = _saved_again(text, log)
    order = np.argsort(arrays["episode"], kind="stable")
    return {k: v[order].astype(int if k in _COUNTS else float) for k, v in arrays.items()}, strays


def _saved_again(text: str, log: Path) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    from purerl.store import tables  # pandas is slow to import

    with _reading(log):
        cells = tables.split(text, log, lambda name: name.strip().lower() == "episode")
        cells = cells._replace(columns={k.lower(): v for k, v in cells.columns.items()})
        if lacking := [name for name in EPISODE_COLUMNS if name not in cells.columns]:
            raise ValueError(f"it has no column '{lacking[0]}'.")
        columns, unread = tables.numbers(cells, EPISODE_COLUMNS, _COUNTS, log)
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
        for name in (*_COUNTS, "seconds"):
            values = arrays[name]
            if not (np.abs(values) < 2**53).all() or (name in _COUNTS and (values % 1).any()):
                raise ValueError(f"its {name} should be finite, and a count should be whole.")
    return arrays, tuple(name for name in cells.columns if name not in EPISODE_COLUMNS)


def _metrics_row(line: str, number: int) -> dict[str, Any]:
    row = None
    with contextlib.suppress(json.JSONDecodeError):
        row = json.loads(line, parse_int=lambda text: int(text) if len(text) < 18 else float(text))
    numeric = isinstance(row, dict) and all(isinstance(v, int | float | None) for v in row.values())
    if not (row and numeric and isinstance(row.get("steps"), int)):
        raise ValueError(f"row {number} should be one JSON object of numbers, with steps.")
    return row


@contextlib.contextmanager
def _reading(log: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, RecursionError) as error:
        cause = str(error).replace(f"In {log}, ", "").replace(str(log), "it").replace("it, ", "")
        raise Damaged(f"{log} is damaged: {cause}") from error
