"""One log file of another library, as curves over steps."""

import dataclasses
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from purerl.doctor.logs import names
from purerl.doctor.run import practice
from purerl.errors import InputError
from purerl.store import tables
from purerl.store.lines import read_text, rows_of

_MOST_BYTES = 500e6
_ATARI = re.compile(r"NoFrameskip|^ALE/")


@dataclasses.dataclass
class Log:
    """What a file holds.

    Attributes:
        curves: By tag, each indexed by steps.
        episodes: A monitor's return `r`, length `l` and time `t`. It counts no steps.
        tags: All that it names, known to the doctor or not.
        notes: What was left out, or may be misread.
    """

    curves: dict[str, pd.Series] = dataclasses.field(default_factory=dict)
    episodes: pd.DataFrame | None = None
    tags: list[str] = dataclasses.field(default_factory=list)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)


def read(file: Path) -> Log:
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise InputError(f"{file} is over {_MOST_BYTES / 1e6:.0f} MB, the most for a log.")
        if "tfevents" in file.name:
            return _events(file)
        return _evaluations(file) if file.suffix == ".npz" else _table(file)
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from error


def _table(file: Path) -> Log:
    cells = _cells(text := read_text(file), file)
    log = Log(tags=list(cells.columns))
    counts = [tag for tag in log.tags if names.counts_steps(tag)]
    if not counts:
        if all(re.fullmatch(r"[-+\d.,e]+", tag) for tag in log.tags):
            raise InputError(f"{file} has no header. Name its columns in a first row, as in r,l,t.")
        raise InputError(f"{file} has no column of steps, such as total_timesteps or global_step.")
    axis = min(counts, key=lambda tag: ((*names.STEPS, "l").index(names.plain(tag)), len(tag)))
    monitor = names.plain(axis) == "l"
    times = [tag for tag in log.tags if monitor and names.plain(tag) == "t"]
    known = [tag for tag in log.tags if names.sign(tag)]
    columns, unread = tables.numbers(cells, [axis, *known, *times], [axis], file)
    log.notes += [f"{unread} Those are left out."] if unread else []
    steps = columns[axis][columns[axis].between(0, 1e15)]
    rows = pd.Index(sorted({row for tag in known for row in columns[tag].index}))
    if len(lost := rows.difference(steps.index)):
        log.notes.append(f"In {file}, {_rows(lost)} no usable {axis}. Those are left out.")
    returns = [tag for tag in known if names.sign(tag) == "episode_return"]
    if monitor and returns:
        if len(blank := steps.index.difference(cells.columns[returns[0]].index)):
            log.notes.append(f"In {file}, {_rows(blank)} no return. Those are left out.")
        start = re.search(r't_start"*: *(\d+\.?\d*)', text[:1000])
        time = columns[times[0]] + float(start[1] if start else 0) if times else np.nan
        log.episodes = pd.DataFrame({"r": columns[returns[0]], "l": steps, "t": time}, steps.index)
        log.episodes["read"] = steps.index.isin(columns[returns[0]].index)
        known.remove(returns[0])
    steps = steps.cumsum() if monitor else steps
    if 0 < len(back := steps.index[steps.diff() < 0]) < len(steps) / 2:  # not just sorted anew
        log.notes.append(
            f"In {file}, the steps go back at row {back[0]}, so it may hold several runs. They "
            "are read as one."
        )
    for tag in known:
        values = columns[tag][columns[tag].index.isin(steps.index)]
        log.curves[tag] = values.set_axis(steps[values.index].to_numpy())
    return log


def _rows(rows: pd.Index) -> str:
    return f"row {rows[0]} has" if len(rows) == 1 else f"{len(rows):,} rows from {rows[0]} on have"


def _cells(text: str, file: Path) -> tables.Cells:
    if "\0" in text:
        raise InputError(f"{file} is not text. Save it as CSV or JSON Lines.")
    if not (rows := rows_of(text)):
        raise InputError(f"{file} is empty.")
    first = next(iter(rows.values())).lstrip()
    if first.startswith("["):
        raise InputError(f"{file} is one JSON array. Save it with one object on each line.")
    if first.startswith("{"):
        return _json_cells(rows, file)
    cells = tables.split(text, file, names.counts_steps)
    if list(cells.columns) == ["Wall time", "Step", "Value"]:  # TensorBoard's download of a curve
        name = next((name for name in names.CURVES if file.stem.lower().endswith(name)), "Value")
        cells.columns[name] = cells.columns.pop("Value")
    return cells


def _json_cells(rows: Mapping[int, str], file: Path) -> tables.Cells:
    columns: dict[str, dict[int, str]] = {}
    for place, (number, line) in enumerate(rows.items(), 1):
        try:
            row = json.loads(line.rstrip(", \t"), parse_int=str, parse_float=_exactly)
            for tag, value in _leaves(dict(row)):
                columns.setdefault(tag, {})[number] = str(value)
        except (ValueError, TypeError, RecursionError) as error:
            if not (1 < place == len(rows) and line.count("{") > line.count("}")):  # cut short
                raise InputError(f"{file}, row {number}, is not a JSON object: {error}.") from error
    return tables.Cells({tag: pd.Series(column, dtype=str) for tag, column in columns.items()})


def _exactly(number: str) -> str:
    """JSON's 1.500 has decimals, whatever its column."""
    return f"{number}e0" if number[-4:-3] == "." and number[-3:].isdigit() else number


def _leaves(row: Mapping[str, Any], parents: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{parents}{key}/")
        elif isinstance(value, str | float):
            yield f"{parents}{key}", value


def _evaluations(file: Path) -> Log:
    """What Stable-Baselines3's `EvalCallback` saves: the returns `[evaluations, episodes]`."""
    try:
        with file.open("rb") as data, np.lib.npyio.NpzFile(data, allow_pickle=False) as archive:
            steps, returns = archive["timesteps"].astype(float), archive["results"].astype(float)
        means = pd.Series(returns.reshape(len(steps), -1).mean(axis=1), steps)
    except (ValueError, KeyError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{file} is no evaluations.npz, with arrays of numbers named timesteps and results."
        ) from error
    return Log({"mean_reward": means}, tags=["timesteps", "results"])


def _events(file: Path) -> Log:
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    log, points = Log(), dict[str, list[tuple[int, float]]]()
    for event in EventFileLoader(str(file)).Load():  # it stops at a record that is cut short
        for entry in event.summary.value:
            value = make_ndarray(entry.tensor)
            if entry.tag.startswith("hyperparameters") and value.size:
                log.facts |= _hyperparameters(bytes(value.flat[0]).decode(errors="replace"))
            elif value.size == 1 and value.dtype.kind in "if" and 0 <= event.step < 1e15:
                points.setdefault(entry.tag, []).append((event.step, value.item()))
    log.tags = list(points)
    for tag in filter(names.sign, points):
        steps, values = np.array(points[tag], float).T
        log.curves[tag] = pd.Series(values, steps)
    return log


def _hyperparameters(table: str) -> dict[str, Any]:
    """CleanRL logs its arguments as a Markdown table."""
    cells = dict(re.findall(r"^\|(\w+)\|(.*)\|$", table, re.MULTILINE))
    numbers = pd.to_numeric(pd.Series(cells, dtype=str), errors="coerce").dropna()
    facts = {practice.ALIASES.get(name, name): float(value) for name, value in numbers.items()}
    facts = {name: value for name, value in facts.items() if name in practice.SETTINGS}
    return facts | {"images": bool(_ATARI.search(cells.get("env_id", "")))}
