"""The folder in which commands keep compiled programs and the list of the user's own modules."""

import contextlib
import os
import shutil
from pathlib import Path

MOST_BYTES = 1_000_000_000  # of one folder of compiled programs


def home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "purerl"


def make_private(folder: Path) -> bool:
    """Make a folder of purerl's one that only the user can write to, and return whether it is.

    Programs are loaded from it. So if others could write to it, all that it holds is dropped.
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
    """Remove the files that have been unused for longest, until the rest fit in `MOST_BYTES`."""
    with contextlib.suppress(OSError):  # another command may be doing the same
        files = [(entry.stat(), entry.path) for entry in os.scandir(folder) if entry.is_file()]
        files.sort(key=lambda file: max(file[0].st_atime, file[0].st_mtime))
        excess = sum(facts.st_size for facts, _ in files) - MOST_BYTES
        for facts, path in files:
            if excess > 0:
                Path(path).unlink()
                excess -= facts.st_size
