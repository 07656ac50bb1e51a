"""Reads a table of steps, in CSV or Parquet, by the names of its columns."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from purerl.data import tables
from purerl.data.options import DataOptions
from purerl.data.steps import FLAGS, Steps, find_roles, is_known_name, refuse_too_large
from purerl.errors import InputError, import_extra
from purerl.system.text import read_text

# As spreadsheets write them in English, German, French, Spanish and Italian.
_TRUE = ("1", "true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero")
_FALSE = ("0", "false", "f", "no", "n", "falsch", "faux", "falso", "nan", "")
_COPIES_OF_TEXT, _COPIES_OF_NUMBERS = 10, 6  # that are in memory at once


def read_csv(path: Path, options: DataOptions) -> Steps:
    """Read text whose separator is a comma, a semicolon, a tab or a bar."""
    refuse_too_large(path, _COPIES_OF_TEXT * path.stat().st_size)
    given = {name for _, names in options.items() if isinstance(names, tuple) for name in names}
    cells = tables.read_cells(read_text(path), path, lambda n: n in given or is_known_name(n))
    roles = find_roles(cells.header, options, path)
    for name in roles.get("step", ()):
        cells.columns[name] = _dates_as_seconds(cells.columns[name])
    wanted = [n for role, names in roles.items() if role not in (*FLAGS, "episode") for n in names]
    numbers, unread = tables.parse_numbers(cells, wanted, (), path)
    if unread:
        raise InputError(unread)
    used = {name: cells.columns[name] for names in roles.values() for name in names}
    return _steps(path, pd.DataFrame(used | numbers).sort_index(), roles)


def _dates_as_seconds(column: pd.Series) -> pd.Series:
    """Return a column of ISO dates and times as seconds from the first, and any other as it is."""
    if not column.head(1).astype(str).str.match(r"\d{4}-\d\d-\d\d").any():
        return column
    times = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    return (times - times.min()).dt.total_seconds()


def read_parquet(path: Path, options: DataOptions) -> Steps:
    """Read a Parquet file, in which a column may also hold a whole vector."""
    parquet = import_extra("pyarrow.parquet", "data", "A Parquet file")
    try:
        about = parquet.read_metadata(path)
        groups = map(about.row_group, range(about.num_row_groups))
        values = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
        refuse_too_large(path, _COPIES_OF_NUMBERS * 8 * values)
        frame = parquet.read_table(path).to_pandas(ignore_metadata=True)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not Parquet, or is damaged: {error}") from error
    return _steps(path, frame.set_axis(frame.index + 1), find_roles(list(frame), options, path))


def _steps(path: Path, frame: pd.DataFrame, roles: dict[str, list[str]]) -> Steps:
    if frame.empty:
        raise InputError(f"{path} has no rows.")
    found: dict[str, Any] = {}
    for role, names in roles.items():
        if role in FLAGS:
            found[role] = _flags(frame[names[0]], path)
        elif role == "episode":  # a spreadsheet may have it only on an episode's first row
            found[role] = pd.factorize(frame[names[0]].ffill(), sort=True)[0]
        else:
            values = np.column_stack([_numbers(frame[name], path) for name in names])
            found[role] = values[:, 0] if role in ("reward", "step") else values
    final = np.isnan(found["action"]).all(axis=1)
    final &= np.isnan(found["reward"]) if "reward" in found else True
    return Steps(path, frame.index.to_numpy(), final=final, **found)


def _numbers(column: pd.Series, path: Path) -> np.ndarray:
    """Return a column as floats `[N]`, or as `[N, D]` if each cell is a list."""
    try:
        if column.dtype == object and isinstance(column.iloc[0], np.ndarray):
            return np.stack(column.tolist()).astype(np.float32).reshape(len(column), -1)
        return column.to_numpy(float, na_value=np.nan)
    except (ValueError, TypeError) as error:
        raise InputError(f"In {path}, {column.name} should be numbers: {error}.") from error


def _flags(column: pd.Series, path: Path) -> np.ndarray:
    """Return a column as booleans `[N]`, in which an empty cell is false."""
    codes, values = pd.factorize(column)
    words = [re.sub(r"(?<=^[01])[.,]0*(e\+0+)?$", "", str(x).strip().lower()) for x in values]
    for code, word in enumerate(words):
        if word not in (*_TRUE, *_FALSE):
            row = column.index[(codes == code).argmax()]
            raise InputError(f"In {path}, {column.name} is {word!r:.40} in row {row}, not 0 or 1.")
    return np.array([word in _TRUE for word in words] + [False])[codes]
