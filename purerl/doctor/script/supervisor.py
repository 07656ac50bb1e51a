"""The process between the doctor and a script. It confines the script, and ends all of its
processes once its own standard input closes, which also happens when the doctor is killed.

    python supervisor.py PROTECTION HOME FOLDER COMMAND...
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal, get_args

import psutil

if __name__ == "__main__":  # the script's Python may have no purerl installed
    sys.path.append(str(Path(__file__).parents[3]))

from purerl.doctor.script import sandbox

Protection = Literal["overlay", "landlock", "sandbox-exec", "none"]

PATH = "PURERL_SCRIPT_PATH"  # the variable with the PYTHONPATH that only the script is to have

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LINUX = sys.platform == "linux"


def command(protection: Protection, home: Path, folder: Path, *script: str) -> list[str]:
    """The command that runs `script` in `folder`. Keep its standard input open while it runs."""
    return [sys.executable, "-P", __file__, protection, str(home), str(folder), *script]


def best_protection() -> Protection:
    """The first kind that `works` on this machine."""
    return next(filter(works, get_args(Protection)[:-1]), "none")


def works(protection: Protection) -> bool:
    """Whether Python can be started under it, in the current folder."""
    with tempfile.TemporaryDirectory(prefix="purerl-doctor-") as name:
        (Path(name) / "reports").mkdir()
        trial = command(protection, Path(name).resolve(), Path.cwd(), sys.executable, "-V")
        pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
        with subprocess.Popen(trial, stdin=pipe, stdout=quiet, stderr=quiet) as process:
            return process.wait() == 0


def _supervise(protection: str, home: Path, folder: Path, script: list[str]) -> int:
    """Run the script, and return its exit status."""
    doctor = os.getppid()
    if protection == "sandbox-exec":
        script = [*sandbox.sandbox_exec(home), *script]

    def prepare() -> None:
        """In the script's process alone: this one removes `home`, and must see no mount in it."""
        if protection == "overlay":
            likely = folder, Path(script[1]).absolute().parent, Path.home(), home.parent
            os.chroot(sandbox.Overlay(home, (*likely, Path("/var/tmp"))).root)
        elif protection == "landlock":
            sandbox.deny_writes(home)
        os.chdir(folder)
        if _LINUX:
            sandbox.call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)

    if _LINUX:  # a process whose parent has ended becomes this one's child, and is still found
        sandbox.call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    variables = dict(os.environ)
    variables["PYTHONPATH"] = variables.pop(PATH, "")
    process = subprocess.Popen(
        script, stdin=subprocess.DEVNULL, env=variables, preexec_fn=prepare, process_group=0
    )
    try:
        while process.poll() is None and not select.select([sys.stdin], [], [], 0.05)[0]:
            pass
    finally:
        _end_all(process.pid)
        if os.getppid() != doctor:
            for work in home.glob("layers/work-*/work"):  # which the kernel makes unreadable
                work.chmod(0o700)
            shutil.rmtree(home, ignore_errors=True)
    return int(process.returncode != 0)


def _end_all(group: int) -> None:
    family = psutil.Process().children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    while family:
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()
        psutil.wait_procs(family, timeout=1)
        family = psutil.Process().children(recursive=True)


if __name__ == "__main__":
    sys.exit(_supervise(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:]))
