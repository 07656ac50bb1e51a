"""The operating system's means of keeping a script's writes away from the user's files.

They change the calling process for good, so `supervisor` uses them only in the script's own.
"""

import contextlib
import ctypes
import os
import re
import shutil
import struct
from collections.abc import Iterable
from pathlib import Path

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = -100, 0x8000, 1
_PR_SET_NO_NEW_PRIVS = 38
# These system calls have the same numbers on every processor.
_MOUNT_SETATTR, _LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 442, 444, 445, 446
_WRITE_FILE = 1 << 1
_EVERY_CHANGE = _WRITE_FILE | 0x7FF0  # removing, making, linking and truncating too

_KERNELS_OWN = tuple(map(Path, ("/dev", "/proc", "/sys")))
_SHARED_MEMORY = Path("/dev/shm")
_LARGEST_COPY = 100e6  # bytes


def call(function: str, *arguments: object) -> int:
    """Call a function of the C library, and raise its error as an `OSError`."""
    widened = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := getattr(ctypes.CDLL(None, use_errno=True), function)(*widened)) < 0:
        raise OSError(number := ctypes.get_errno(), f"{function}: {os.strerror(number)}")
    return result


class Overlay:
    """A copy-on-write view of all files, at `root`, in a mount namespace of this process's own.

    Args:
        home: It gets the view and the layers, and is itself the same inside and outside.
        folders: Those in which the script is likely to write.

    Attributes:
        layers: The folder that receives whatever is written in the view.
    """

    def __init__(self, home: Path, folders: Iterable[Path]) -> None:
        self._privileged, self._count = _unshare(), 0
        self._folders = [folder.resolve() for folder in folders]
        self._mounts = _mount_points()
        self.root, self.layers = home / "view", home / "layers"
        for folder in (self.root, self.layers):
            folder.mkdir(exist_ok=True)
        try:
            self._overlay(home / "reports", self.root)
        except OSError:  # not every file system can hold a layer; a container's usually cannot
            _mount("tmpfs", self.layers, "tmpfs")
            self._overlay(home / "reports", self.root)
        _mount("tmpfs", self.root, "tmpfs")
        self._show(Path("/"))
        for folder in _KERNELS_OWN:
            _mount(folder, self._inside(folder), flags=_MS_BIND | _MS_REC)
        if _SHARED_MEMORY.is_dir():
            self._overlay(_SHARED_MEMORY, self._inside(_SHARED_MEMORY.resolve()))
        _mount(home, self._inside(home), flags=_MS_BIND)

    def _show(self, path: Path) -> None:
        """Make a file or a folder appear in the view, with everything that is mounted within it."""
        place = self._inside(path)
        inner = [mount for mount in self._mounts if path in mount.parents]
        if path.is_symlink():
            place.symlink_to(path.readlink())
        elif path in _KERNELS_OWN:
            place.mkdir(exist_ok=True)
        elif path.is_file() and path.stat().st_size < _LARGEST_COPY:
            shutil.copy2(path, place)
        elif not path.is_dir():
            place.touch()
            _bind_read_only(path, place)
        else:
            place.mkdir(exist_ok=True)
            try:
                self._overlay(path, place)
                rest = [m for m in inner if not any(other in m.parents for other in inner)]
            except OSError:
                if not inner:
                    return _bind_read_only(path, place)
                rest = list(path.iterdir())  # only root may overlay a folder with mounts in it
            for each in rest:
                with contextlib.suppress(OSError):  # then the script cannot reach it either
                    self._show(each)

    def _overlay(self, folder: Path, place: Path) -> None:
        self._count += 1
        upper, work = (self.layers / f"{name}-{self._count}" for name in ("upper", "work"))
        upper.mkdir()
        work.mkdir()
        # A user namespace cannot copy up a folder of another owner, so those are made beforehand.
        for wanted in self._folders:
            if wanted.is_relative_to(folder) and not self._privileged:
                (upper / wanted.relative_to(folder)).mkdir(parents=True, exist_ok=True)
        # By descriptor, since a comma or a colon in a path would be read as a separator.
        descriptors = [os.open(each, os.O_PATH) for each in (folder, upper, work)]
        try:
            layers = "lowerdir={0}{1},upperdir={0}{2},workdir={0}{3}"
            extra = ",redirect_dir=on" if self._privileged else ",userxattr"
            options = layers.format("/proc/self/fd/", *descriptors) + extra
            _mount("overlay", place, "overlay", options=options)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _inside(self, path: Path) -> Path:
        return self.root / path.relative_to("/")


def deny_writes(home: Path) -> None:
    """Let this process and its children write only in `home`, in shared memory and to devices."""
    if (version := call("syscall", _LANDLOCK_CREATE, None, 0, 1)) < 3:
        raise OSError(f"version {version} of Landlock does not stop a file from being truncated")
    rules = call("syscall", _LANDLOCK_CREATE, struct.pack("Q", _EVERY_CHANGE), 8, 0)
    allowed = {home: _EVERY_CHANGE, _SHARED_MEMORY: _EVERY_CHANGE, Path("/dev"): _WRITE_FILE}
    for folder, rights in allowed.items():
        rule = struct.pack("=Qi", rights, os.open(folder, os.O_PATH))
        call("syscall", _LANDLOCK_ADD, rules, 1, rule, 0)
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("syscall", _LANDLOCK_RESTRICT, rules, 0)


def sandbox_exec(home: Path) -> list[str]:
    """The words that, before a command on macOS, let it write only in `home` and to devices."""
    profile = (
        "(version 1) (allow default) (deny file-write*) "
        '(allow file-write* (subpath (param "HOME")) (subpath "/dev"))'
    )
    return ["/usr/bin/sandbox-exec", "-D", f"HOME={home}", "-p", profile]


def _unshare() -> bool:
    """Enter a new mount namespace. Return whether that took no user namespace."""
    user, group, privileged = os.geteuid(), os.getegid(), True
    try:
        call("unshare", _CLONE_NEWNS)
    except PermissionError:
        privileged = False
        call("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", Path("/"), flags=_MS_REC | _MS_PRIVATE)  # so that no mount is seen outside
    # Root within someone else's user namespace, as in a rootless container, has no more rights.
    return privileged and Path("/proc/self/uid_map").read_text().split()[2] == str(2**32 - 1)


def _mount_points() -> set[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escape = re.compile(rb"\\([0-7]{3})")
    names = (escape.sub(lambda found: bytes([int(found[1], 8)]), x.split()[4]) for x in lines)
    return {Path(os.fsdecode(name)) for name in names}


def _mount(
    source: str | Path, place: Path, kind: str = "", flags: int = 0, options: str = ""
) -> None:
    call("mount", os.fsencode(source), os.fsencode(place), kind.encode(), flags, options.encode())


def _bind_read_only(path: Path, place: Path) -> None:
    _mount(path, place, flags=_MS_BIND | _MS_REC)
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    try:
        call("syscall", _MOUNT_SETATTR, _AT_FDCWD, bytes(place), _AT_RECURSIVE, attributes, 32)
    except OSError as error:  # no OSError, which would be passed over with the mount still writable
        raise RuntimeError(f"{path} cannot be made read-only: {error}") from error
