"""Files that appear whole or not at all, and that say which format they have."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from purerl.errors import InputError

FORMAT = 2

_HEADER = "header"


class Damaged(InputError):
    """A file that purerl wrote is no longer as it was written."""


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's names, are on the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` once the block ends without an error."""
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
    """`replacing`, for a path that the user chose."""
    try:
        with replacing(Path(path).expanduser().absolute()) as draft:
            yield draft
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}.") from error


def refuse_links(folder: Path, *patterns: str) -> None:
    """Raise if a write to one of these places in `folder` would land outside it."""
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
    with replacing(path) as draft:
        draft.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def to_json(data: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: finite(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(data), indent=indent)


def read_json(path: Path) -> dict[str, Any]:
    """A JSON file that names its format."""
    try:
        return _readable(json.loads(path.read_bytes()), path)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise Damaged(f"{path} is damaged: {error}.") from error


def write_archive(
    path: str | os.PathLike[str], kind: str, facts: Mapping[str, Any], arrays: Mapping[str, Any]
) -> None:
    """One `.npz` file of named arrays, with `facts` as JSON beside them."""
    header = np.frombuffer(json.dumps({"format": FORMAT, "kind": kind, **facts}).encode(), np.uint8)
    with output(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **{_HEADER: header, **arrays})


@contextlib.contextmanager
def understanding(what: object) -> Iterator[None]:
    """Within the block, stored data of the wrong form is `Damaged`, and no traceback."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise Damaged(f"{what} is damaged: it lacks {error}.") from error
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise Damaged(f"{what} is damaged, or is from a newer purerl: {error}.") from error


def read_archive(path: Path, kind: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The facts and arrays of `write_archive`. Nothing is unpickled."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        facts = _readable(json.loads(bytes(arrays.pop(_HEADER))), path)
        found = facts["kind"]
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy have a dozen kinds between them
        raise Damaged(f"{path} is not a {kind} of purerl's, or is damaged.") from error
    if found != kind:
        raise InputError(f"{path} is a {found}, not a {kind}.")
    return facts, arrays


def _readable(data: dict[str, Any], path: Path) -> dict[str, Any]:
    if data["format"] > FORMAT:
        raise InputError(
            f"{path} has format {data['format']}, and this version of purerl reads up to "
            f"{FORMAT}. Upgrade purerl."
        )
    return data
