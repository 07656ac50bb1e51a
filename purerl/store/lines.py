"""The lines of a text file, however an editor or a spreadsheet has saved it."""

import io
import json
import re
from pathlib import Path

_NOT_A_ROW = re.compile(r'[\s,;|"]*$|\s*"?(#(?![A-Z/0]{3,}\b)|//|```)')  # #N/A is a cell


def read_text(file: Path, most_bytes: int | None = None) -> str:
    """The file in UTF-8 or UTF-16, with any line ends as `\\n`."""
    data = file.read_bytes()[:most_bytes]
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()


def rows_of(text: str) -> dict[int, str]:
    """The lines by their numbers, without blank ones and comments."""
    return {n: line for n, line in enumerate(text.split("\n"), 1) if not _NOT_A_ROW.match(line)}
