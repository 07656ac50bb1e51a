"""Atomic writes, and a reader for JSON that accepts any common encoding."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from purerl.errors import InputError

FORMAT = 5


class DamagedError(InputError):
    """A file that purerl wrote is corrupt, incomplete or changed."""


def sync(path: Path) -> None:
    """Flush a file's contents, or a folder's entries, with fsync. Off POSIX, do nothing."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.stem}.tmp{path.suffix}")
    draft.unlink(missing_ok=True)  # it may be a link to a file elsewhere
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def output(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path`. An `OSError` becomes `InputError`."""
    try:
        with replacing(Path(path).expanduser().absolute()) as draft:
            yield draft
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}.") from error


def refuse_links(folder: Path, *patterns: str) -> None:
    """Raise if one of the `patterns` in `folder` is a symbolic link that leads outside it."""
    for pattern in patterns:
        parent, _, name = pattern.rpartition("/")
        for path in (folder / parent).glob(name) if name == "*" else [folder / pattern]:
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(
                folder.resolve()
            ):
                raise InputError(
                    f"{path} is a link to {path.readlink()}, and purerl writes only inside "
                    f"{folder.name}. Remove the link, or put what it points to in its place."
                )


def write_bytes(path: Path, data: bytes) -> None:
    """Replace the file at `path` with `data`, atomically."""
    with replacing(path) as draft:
        draft.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    """Replace the file at `path` with `text` in UTF-8, atomically."""
    write_bytes(path, text.encode())


def to_json(data: Any, indent: int | None = None) -> str:
    """Return `data` as JSON, with null for NaN and infinity, except within lists."""

    def finite(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: finite(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(data), indent=indent)


def read_json(path: Path) -> dict[str, Any]:
    """Read one of purerl's JSON files, and raise if it is damaged or its format is too new."""
    try:
        return check_format_version(json.loads(path.read_bytes()), path)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: {error}.") from error


@contextlib.contextmanager
def parse_errors_as_damaged(source: object) -> Iterator[None]:
    """Raise `DamagedError`, naming `source`, if the block fails to parse stored data."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise DamagedError(f"{source} is damaged: it lacks {error}.") from error
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise DamagedError(f"{source} is damaged, or is from a newer purerl: {error}.") from error


def check_format_version(data: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return `data`, or raise if its `format` is newer than this version of purerl can read."""
    if data["format"] > FORMAT:
        raise InputError(
            f"{path} has format {data['format']}, and this version of purerl reads up to "
            f"{FORMAT}. Upgrade purerl."
        )
    return data
