"""purerl's cache folder, and a store in it whose entries are valid until a source file changes.

Only the `purerl` command opens the store, and importing a user's module closes it, since that code
could change what any function does. This module must not import JAX.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

MOST_BYTES = 1_000_000_000  # of one folder of compiled programs


def home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "purerl"


def make_private(folder: Path) -> bool:
    """Create a folder or restrict it to this user, and return whether it is now private.

    Compiled programs are loaded from it, so it is emptied if others could write to it.
    """
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.name != "posix":  # a profile's folders are its user's already
            return True
        if (facts := folder.stat()).st_uid != os.geteuid():
            return False
        if facts.st_mode & 0o077:
            folder.chmod(0o700)
        for entry in folder.iterdir() if facts.st_mode & 0o022 else ():
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    except OSError:
        return False
    return True


def trim(folder: Path) -> None:
    """Delete the least recently used files in `folder`, until the rest fit in `MOST_BYTES`."""
    with contextlib.suppress(OSError):  # another command may be doing the same
        files = [(entry.stat(), entry.path) for entry in os.scandir(folder) if entry.is_file()]
        files.sort(key=lambda file: max(file[0].st_atime, file[0].st_mtime))
        excess = sum(facts.st_size for facts, _ in files) - MOST_BYTES
        for facts, path in files:
            if excess > 0:
                Path(path).unlink()
                excess -= facts.st_size


_VARIABLES = ("JAX_", "XLA_", "PURERL_")


class _Open(NamedTuple):
    folder: Path
    since: int  # in nanoseconds
    setup: bytes


_open: _Open | None = None


def enable_for_command() -> None:
    """Point JAX's compilation cache at a private folder, trim it, and open purerl's store in it.

    It sets environment variables, and leaves alone those that are set already.
    """
    own, variable = home() / "jax", "JAX_COMPILATION_CACHE_DIR"
    if variable not in os.environ and make_private(own):
        os.environ[variable] = str(own)
        trim(own)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.01")
    folder = os.environ.get(variable)
    if folder and "://" not in folder and make_private(kept := Path(folder, "kept")):
        trim(kept)
        open_in(kept)


def open_in(folder: Path) -> None:
    """Open the store in `folder`, unless JAX is imported already and so may have been patched."""
    global _open
    if "jax" not in sys.modules:
        variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
        setup = sys.executable, sys.version, sys.path, sys.flags, sorted(sys.modules), variables
        _open = _Open(folder.absolute(), time.time_ns(), repr(setup).encode())


def close() -> None:
    global _open
    _open = None


def is_open() -> bool:
    return _open is not None


def get(key: bytes) -> Any:
    """Return the value stored under `key`, or None if it is missing, damaged or out of date."""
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
    """Store `value` under `key` with a stamp of each module's file, ignoring disk errors.

    Nothing is stored if one of those files is missing, or has changed since the store opened.
    """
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
    """Return each imported module's file by name, without triggering lazy imports."""
    found = {}
    for name, module in sys.modules.copy().items():
        with contextlib.suppress(AttributeError, KeyError):
            found[name] = object.__getattribute__(module, "__dict__")["__file__"]
    return {name: path for name, path in found.items() if path and os.sep in path}


@functools.cache
def _stamp(path: str) -> tuple[str, int, int, int] | None:
    """Return a file's path, size and times, or None if missing or newer than the open store."""
    assert _open
    try:
        facts = os.stat(path)  # noqa: PTH116  (there are thousands, and a Path is slow to make)
    except OSError:
        return None
    times = facts.st_mtime_ns, facts.st_ctime_ns
    return (path, facts.st_size, *times) if max(times) < _open.since else None
