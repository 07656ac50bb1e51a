"""Reads text as editors and spreadsheets save it."""

import io
import json
import re
from pathlib import Path

_BLANK_OR_COMMENT = re.compile(r'[\s,;|"]*$|\s*"?(#(?![A-Z/0]{3,}\b)|//|```)')  # #N/A is a cell


def read_text(file: Path, max_bytes: int | None = None) -> str:
    """Return up to `max_bytes` of a UTF-8 or UTF-16 file as text, with `\\n` line endings."""
    data = file.read_bytes()[:max_bytes]
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()


def data_lines(text: str) -> dict[int, str]:
    """Return the lines of `text` that are neither blank nor comments, by line number from 1."""
    return {
        n: line for n, line in enumerate(text.split("\n"), 1) if not _BLANK_OR_COMMENT.match(line)
    }
