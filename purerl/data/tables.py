"""Reads CSV files of numbers, also after a spreadsheet or an editor has re-saved them.

pandas splits the cells. The decimal mark is found here, because pandas has to be told it, and
silently reads `0,25` as 25 if it is told that commas separate thousands.
"""

import io
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from purerl.errors import InputError
from purerl.system.text import data_lines

_SEPARATORS = ",;\t|"
_NOT_FINITE = r"(?i:[-+]?(?:nan|inf|infinity))"
_AMBIGUOUS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_THOUSANDS = {".": ",", ",": "."}  # the thousands separator for each decimal mark
_NUMBER = {
    mark: rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}]\d{{2,3}})*[{other}]\d{{3}})(?:[{mark}]\d*)?"
    rf"|[{mark}]\d+)(?:[eE][-+]?\d+)?|{_NOT_FINITE}"
    for mark, other in _THOUSANDS.items()
}


class Cells(NamedTuple):
    """A table's columns by name, each indexed by its line in the file and without empty cells.

    `header` has all of the names. Of a name that it repeats, `columns` has the first.
    """

    columns: dict[str, pd.Series]
    separator: str = ","
    header: tuple[str, ...] = ()


def read_cells(text: str, file: Path, is_column_name: Callable[[str], bool]) -> Cells:
    """Split CSV text into columns, whether its separator is a comma, semicolon, tab or bar.

    The header is the first line with a cell that satisfies `is_column_name`. An incomplete last
    line is left out.
    """
    rows = data_lines(text)
    if not (numbers := list(rows)):
        raise InputError(f"{file} is empty.")
    named = (n for n in numbers[:10] if any(map(is_column_name, re.split(r'[,;\t|"]', rows[n]))))
    header = next(named, numbers[0])
    numbers = numbers[numbers.index(header) :]
    separator = max(_SEPARATORS, key=rows[header].count)
    lengths = [rows[n].count(separator) + 1 for n in numbers]
    if not text.endswith("\n") and lengths[-1] < lengths[0]:
        numbers.pop()
    # Where no cell can hold a comma, pandas reads the numbers too, which is far quicker.
    plain = separator == "," and '"' not in text

    def parse(lines: list[int], as_text: bool) -> pd.DataFrame:
        return pd.read_csv(
            io.StringIO("\n".join(rows[n] for n in lines)),
            sep=separator,
            names=range(max(lengths)),
            dtype=str if as_text else None,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )

    try:
        names = parse([header], as_text=True).iloc[0].dropna().str.strip()
        frame = parse(numbers[1:], as_text=not plain)
    except (ValueError, IndexError) as error:
        raise InputError(f"{file} is not CSV: {str(error).strip()}.") from error
    whole_lines = len(frame) == len(numbers) - 1  # unless a quoted cell spans lines
    frame.index = pd.Index(numbers[1:] if whole_lines else frame.index + header + 1)
    beyond = frame.loc[:, max(names.index, default=-1) + 1 :].dropna(how="all")
    if len(beyond):
        raise InputError(
            f"{file}, row {beyond.index[0]}, has more cells than the {len(names)} names."
        )
    first_of_each = names.drop_duplicates().items()
    columns = {name: frame[place].dropna() for place, name in first_of_each}
    return Cells(columns, separator, tuple(names))


def parse_numbers(
    cells: Cells, wanted: Collection[str], count_columns: Collection[str], file: Path
) -> tuple[dict[str, pd.Series], str]:
    """Return the `wanted` columns as floats, and a message about cells that are not numbers.

    Such cells are left out, and the message is empty if there are none. `count_columns` hold whole
    numbers, which helps to find the decimal mark. An ambiguous mark raises.
    """
    texts = {
        name: _without_spaces(column.astype(str)).str.replace("−", "-")
        for name, column in cells.columns.items()
        if column.dtype.kind not in "iuf"
    }
    texts = {name: column[column != ""] for name, column in texts.items()}
    own = {name: column for name, column in texts.items() if name in wanted}
    mark = _decimal_mark(texts, own, count_columns, cells.separator, file)
    columns = {name: cells.columns[name].astype(float) for name in wanted if name not in own}
    unread = []
    for name, column in own.items():
        readable = column.str.fullmatch(_NUMBER[mark])
        plain = column[readable].str.replace(_THOUSANDS[mark], "").str.replace(mark, ".")
        columns[name] = pd.to_numeric(plain, errors="coerce").astype(float)
        unread += [(row, name) for row in column.index[~readable]]
    if not unread:
        return columns, ""
    examples = (f"{cells.columns[name][row]!r:.40} ({name}, row {row})" for row, name in unread[:3])
    rows = len({row for row, _ in unread})
    count = "1 row has a cell that is" if rows == 1 else f"{rows:,} rows have a cell that is"
    return columns, f"In {file}, {count} not a number: {', '.join(examples)}."


def _without_spaces(column: pd.Series) -> pd.Series:
    """Return the cells without spaces and apostrophes, except those that list several numbers."""
    listed = column.str.contains(r"\d\s+(?:\d{1,2}|\d{4,})(?:\D|$)")
    return column.where(listed, column.str.replace(r"[\s'’]", "", regex=True))


def _decimal_mark(
    columns: Mapping[str, pd.Series],
    wanted: Mapping[str, pd.Series],
    count_columns: Collection[str],
    separator: str,
    file: Path,
) -> str:
    """Return the decimal mark of the `wanted` columns, or raise if their cells are ambiguous.

    If those cells could have either mark, as `1,500` could, the file's other `columns` decide, and
    then the whole numbers in `count_columns`. With no evidence or doubt, it is a point.
    """
    if len(found := _decimal_mark_evidence(wanted, count_columns)) > 1:
        raise InputError(
            f"The decimal mark of {file} is ambiguous: it is a point in {found['.']}, and a comma "
            f"in {found[',']}. Save it with one mark, and none between thousands."
        )
    ambiguous = {name: each[each.str.fullmatch(_AMBIGUOUS)] for name, each in wanted.items()}
    ambiguous = {name: each for name, each in ambiguous.items() if len(each)}
    if ambiguous and not found:
        found = _decimal_mark_evidence(columns, count_columns)
    if len(found) == 1:
        return next(iter(found))
    for name in ambiguous.keys() & count_columns:
        return "." if "," in ambiguous[name].iloc[0] else ","
    for name, column in ambiguous.items():
        if len(column := column[column.str.contains("," if separator == "," else "[.,]")]):
            raise InputError(
                f"The decimal mark of {file} is ambiguous: '{column.iloc[0]}' ({name}, row "
                f"{column.index[0]}) may have thousands or decimals, and no other cell shows "
                "which. Save it with a decimal point, and no mark between thousands."
            )
    return "."


def _decimal_mark_evidence(
    texts: Mapping[str, pd.Series], count_columns: Collection[str]
) -> dict[str, str]:
    """Return, for each decimal mark, a description of a cell that only that mark can explain."""
    found: dict[str, str] = {}
    for name, column in texts.items():
        column = column[column.str.contains("[.,]")]
        fits = {mark: column.str.fullmatch(pattern) for mark, pattern in _NUMBER.items()}
        for mark, other in _THOUSANDS.items():
            only = fits[mark] & ~fits[other]
            if name in count_columns:  # 1,500 steps are not one and a half
                only |= column.str.fullmatch(rf"[1-9]\d{{0,2}}[{other}](?!000)\d{{3}}")
            if only.any():
                found.setdefault(mark, f"'{column[only].iloc[0]}' ({name}, row {only.idxmax()})")
    return found
