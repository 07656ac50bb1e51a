"""Tables of numbers, as programs write them and as spreadsheets and editors save them again."""

import io
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from purerl.errors import InputError
from purerl.store.lines import rows_of

_SEPARATORS = ",;\t|"
_WORDS = r"(?i:[-+]?(?:nan|inf|infinity))"
_EITHER_WAY = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_THOUSANDS = {".": ",", ",": "."}  # by the decimal mark
_NUMBER = {
    mark: rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other}]\d{{2,3}})*[{other}]\d{{3}})(?:[{mark}]\d*)?"
    rf"|[{mark}]\d+)(?:[eE][-+]?\d+)?|{_WORDS}"
    for mark, other in _THOUSANDS.items()
}


class Cells(NamedTuple):
    """A table's columns by name, each indexed by its line in the file and without empty cells."""

    columns: dict[str, pd.Series]
    separator: str = ","


def split(text: str, file: Path, is_name: Callable[[str], bool]) -> Cells:
    """A CSV with any separator. Its header is the first line with a cell that `is_name`.

    A last line that a kill has cut short is left out.
    """
    rows = rows_of(text)
    if not (numbers := list(rows)):
        raise InputError(f"{file} is empty.")
    named = (n for n in numbers[:10] if any(map(is_name, re.split(r'[,;\t|"]', rows[n]))))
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
    return Cells({name: frame[place].dropna() for place, name in first_of_each}, separator)


def numbers(
    cells: Cells, wanted: Collection[str], whole: Collection[str], file: Path
) -> tuple[dict[str, pd.Series], str]:
    """The `wanted` columns as floats, and a sentence on the cells that are no numbers, if any.

    A file has one decimal mark. The columns in `whole` hold counts.
    """
    texts = {
        name: column.astype(str).str.replace(r"[\s'’]", "", regex=True).str.replace("−", "-")
        for name, column in cells.columns.items()
        if column.dtype.kind not in "iuf"
    }
    texts = {name: column[column != ""] for name, column in texts.items()}
    own = {name: column for name, column in texts.items() if name in wanted}
    mark = _shown_mark(own, whole, file) or _usual_mark(texts, own, whole, cells.separator, file)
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
    return columns, f"In {file}, {count} no number: {', '.join(examples)}."


def _evidence(texts: Mapping[str, pd.Series], whole: Collection[str]) -> dict[str, str]:
    """For each decimal mark, a cell that can only be read with it."""
    found: dict[str, str] = {}
    for name, column in texts.items():
        column = column[column.str.contains("[.,]")]
        fits = {mark: column.str.fullmatch(pattern) for mark, pattern in _NUMBER.items()}
        for mark, other in _THOUSANDS.items():
            only = fits[mark] & ~fits[other]
            if name in whole:  # 1,500 steps are not one and a half
                only |= column.str.fullmatch(rf"[1-9]\d{{0,2}}[{other}](?!000)\d{{3}}")
            if only.any():
                found.setdefault(mark, f"'{column[only].iloc[0]}' ({name}, row {only.idxmax()})")
    return found


def _shown_mark(texts: Mapping[str, pd.Series], whole: Collection[str], file: Path) -> str | None:
    if len(found := _evidence(texts, whole)) > 1:
        raise InputError(
            f"The decimal mark of {file} is ambiguous: it is a point in {found['.']}, and a comma "
            f"in {found[',']}. Save it with one mark, and none between thousands."
        )
    return next(iter(found), None)


def _usual_mark(
    texts: Mapping[str, pd.Series],
    wanted: Mapping[str, pd.Series],
    whole: Collection[str],
    separator: str,
    file: Path,
) -> str:
    """Where no wanted cell settles it: by the other columns, or else as programs write."""
    doubtful = {name: each[each.str.fullmatch(_EITHER_WAY)] for name, each in wanted.items()}
    doubtful = {name: each for name, each in doubtful.items() if len(each)}
    if not doubtful:
        return "."
    if len(found := _evidence(texts, whole)) == 1:
        return next(iter(found))
    for name in doubtful.keys() & whole:
        return "." if "," in doubtful[name].iloc[0] else ","
    for name, column in doubtful.items():
        if len(column := column[column.str.contains("," if separator == "," else "[.,]")]):
            raise InputError(
                f"The decimal mark of {file} is ambiguous: '{column.iloc[0]}' ({name}, row "
                f"{column.index[0]}) may have thousands or decimals, and no other cell shows "
                "which. Save it with a decimal point, and no mark between thousands."
            )
    return "."
