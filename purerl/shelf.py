"""A folder of results that hold for as long as no source file changes.

Only the `purerl` command opens it, and importing a module of the user's closes it: their code
could change what any function does, by anything that it reads.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_VARIABLES = ("JAX_", "XLA_", "PURERL_")


class _Open(NamedTuple):
    folder: Path
    since: int  # in nanoseconds
    setup: bytes


_open: _Open | None = None
_put_off: list[Callable[[], Any]] = []


def open_in(folder: Path) -> None:
    """Unless JAX has been imported already, and so may have been changed."""
    global _open
    if "jax" not in sys.modules:
        variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
        setup = sys.executable, sys.version, sys.path, sys.flags, sorted(sys.modules), variables
        _open = _Open(folder.absolute(), time.time_ns(), repr(setup).encode())


def close() -> None:
    global _open
    _open = None
    while _put_off:
        _put_off.pop()()


def on_close(function: Callable[[], Any]) -> None:
    """Call this before any module of the user's is imported."""
    _put_off.append(function)


def is_open() -> bool:
    return _open is not None


def get(key: bytes) -> Any:
    """What was `put` there by the very same code, or None."""
    try:
        with _path(key).open("rb") as file:
            checksum, data = file.read(32), file.read()
    except OSError:
        return None
    if hashlib.sha256(data).digest() != checksum:
        return None
    sources, value = pickle.loads(data)
    now = _files()
    stamps = ((_stamp(now.get(name, stamp[0])), stamp) for name, stamp in sources.items())
    return value if all(found == stamp for found, stamp in stamps) else None


def put(key: bytes, value: Any) -> None:
    """With a stamp of every module's file. A full or read-only disk is no error."""
    _stamp.cache_clear()
    sources = {name: _stamp(path) for name, path in _files().items()}
    if None in sources.values():
        return
    data, path = pickle.dumps((sources, value)), _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (draft := Path(scratch, "draft")).write_bytes(hashlib.sha256(data).digest() + data)
            draft.replace(path)


def _path(key: bytes) -> Path:
    assert _open
    return _open.folder / hashlib.sha256(_open.setup + key).hexdigest()


def _files() -> dict[str, str]:
    """By module. Some modules import others when they are asked for an attribute."""
    found = {}
    for name, module in sys.modules.copy().items():
        with contextlib.suppress(AttributeError, KeyError):
            found[name] = object.__getattribute__(module, "__dict__")["__file__"]
    return {name: path for name, path in found.items() if path and os.sep in path}


@functools.cache
def _stamp(path: str) -> tuple[str, int, int, int] | None:
    """None if the file has changed since the start, when it may have been read already."""
    assert _open
    try:
        facts = os.stat(path)  # noqa: PTH116  (there are thousands, and a Path is slow to make)
    except OSError:
        return None
    times = facts.st_mtime_ns, facts.st_ctime_ns
    return (path, facts.st_size, *times) if max(times) < _open.since else None
