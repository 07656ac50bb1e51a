"""Runs a script until there is evidence enough, and gives the verdict."""

import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from purerl.doctor.findings import Diagnosis, Finding
from purerl.doctor.run import rules
from purerl.doctor.script import supervisor
from purerl.doctor.script.catalogue import Reports
from purerl.doctor.script.inside.evidence import VARIABLE, is_users
from purerl.doctor.script.workspace import Workspace
from purerl.errors import InputError, RunError

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_SECONDS_FOR_A_CAUSE = 1.5  # after a first finding, which may be only its effect
_SECONDS_OF_LEARNING = 15.0
_SILENT_SECONDS = 40.0
_VARIABLES = {
    "MPLBACKEND": "Agg",
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "WANDB_MODE": "disabled",  # a shortened run is not one to publish
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONUNBUFFERED": "1",
}


def check(
    script: Path, arguments: Sequence[str], seconds: float | None, unprotected: bool = False
) -> Diagnosis:
    """With `seconds`, it is watched for so long unless something is found, and else for 120."""
    if not script.is_file():
        raise InputError(f"There is no file {script}.")
    if os.name != "posix":
        raise InputError("Watching a script needs Linux or macOS.")
    protection = supervisor.best_protection()
    if protection == "none" and not unprotected:
        raise InputError(
            f"This system cannot keep {script} from changing your files: it allows neither an "
            "overlay in a mount namespace nor Landlock or sandbox-exec. To run the script in a "
            "copy of its folder, with other files open to it, add --unprotected, or in Python "
            "unprotected=True."
        )
    with tempfile.TemporaryDirectory(prefix="purerl-doctor-") as home:
        space = Workspace(script, Path(home).resolve(), copied=protection != "overlay")
        with _running(space, arguments, protection) as process:
            ending = _wait(process, space, seconds)
        return _verdict(script, space, _reports(space), ending)


@contextlib.contextmanager
def _running(
    space: Workspace, arguments: Sequence[str], protection: supervisor.Protection
) -> Iterator[psutil.Popen]:
    listed = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = Path(__file__).with_name("startup"), *space.path, *(Path(x).absolute() for x in listed)
    # Threads of PyTorch's that wait for one another are slow on small networks and few cores.
    variables = {"OMP_NUM_THREADS": "1"} | os.environ | _VARIABLES | space.variables
    variables |= {VARIABLE: str(space.home), supervisor.PATH: os.pathsep.join(map(str, path))}
    script = sys.executable, str(space.script), *arguments
    with (space.home / "output").open("wb") as output:
        process = psutil.Popen(
            supervisor.command(protection, space.home, space.cwd, *script),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=variables,
            start_new_session=True,  # so that it outlives a signal to the doctor's whole group
        )
        try:
            yield process
        finally:
            process.stdin.close()
            process.wait()


def _family(process: psutil.Popen) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return process.children(recursive=True)
    return []


def _wait(process: psutil.Popen, space: Workspace, seconds: float | None) -> str:
    """Returns why the watch has ended: `finished`, `crashed`, `hung` or `stopped`."""
    start = moved = time.monotonic()
    counts: dict[str, int] = {}
    since: dict[str, float] = {}
    while (status := process.poll()) is None:
        time.sleep(_POLL_SECONDS)
        reports, now = _reports(space), time.monotonic()
        if reports.counts != counts:
            counts, moved = reports.counts, now
        watched = counts.get("backwards") or (counts.get("steps") and "torch" not in reports.kinds)
        for name, holds in (("learning", watched), ("settled", reports.is_settled())):
            if holds:
                since.setdefault(name, now)
            else:
                since.pop(name, None)
        waited = {name: now - at for name, at in since.items()}
        # What takes many steps to show, such as a target that is never synced, gets longer.
        patience = _SECONDS_OF_LEARNING * (3 if reports.awaits() else 1)
        enough = seconds is None and waited.get("learning", 0) > patience
        if enough or waited.get("settled", 0) > _SECONDS_FOR_A_CAUSE:
            return "stopped"
        if now - moved > min(_SILENT_SECONDS, seconds or _SILENT_SECONDS):
            for member in _family(process):
                with contextlib.suppress(psutil.Error):
                    member.send_signal(signal.SIGURG)
                    time.sleep(0.1)
            return "hung"
        if now - start > (seconds or 120):
            return "stopped"
    return "crashed" if status else "finished"


def _reports(space: Workspace) -> Reports:
    files = sorted((space.home / "reports").glob("*.json"))
    return Reports(json.loads(file.read_text()) for file in files)


def _verdict(script: Path, space: Workspace, reports: Reports, ending: str) -> Diagnosis:
    reports.conclude(ending == "finished")
    findings = [
        f.at(*space.where(f.file, f.line)) if f.file and f.line else f for f in reports.findings()
    ]
    steps, updates = (reports.counts.get(name, 0) for name in ("steps", "backwards"))
    output = (space.home / "output").read_bytes()[-200_000:].decode(errors="replace")
    notes = []
    if ending in ("crashed", "hung") or (not steps and "Traceback" in output):
        problem = _hang(space) if ending == "hung" else _crash(output, space)
        problem = f"After {steps:,} steps of its environment, {script} {problem}"
        if not findings:
            raise RunError(problem)
        notes.append(problem)
    if not steps and not updates:
        raise RunError(
            f"{script} has ended without a step in any environment. Does it need arguments? "
            f"Give them after --. It printed:\n{space.as_original(output[-600:]).rstrip()}"
        )
    verified, unchecked = reports.topics()
    if not updates:
        others = sorted(reports.kinds & {"jax", "keras", "tensorflow"})
        why = (
            f"It uses {others[0]}, and only PyTorch is watched"
            if others
            else "No PyTorch loss had its backward"
        )
        notes.append(f"{why}, so batches, targets, losses and parameters were not checked.")
        findings += _in_logs(space)
    notes += [f"Whether {text}." for text in unchecked]
    if reports.failures:
        notes.append(f"Some updates could not be examined: {reports.failures[0].splitlines()[-1]}")
        _log.debug("%s", "\n".join(dict.fromkeys(reports.failures)))
    _log.debug("%s %s", reports.counts, {k: v[:2] for k, v in reports.votes.items() if v[0]})
    verified = [f"{text[0].upper()}{text[1:]}." for text in verified]
    return Diagnosis(str(script), findings, notes, verified=verified, in_order=True)


def _in_logs(space: Workspace) -> list[Finding]:
    """Of the TensorBoard files that the script has written, as `purerl doctor` reads them."""
    from purerl.doctor.logs import series

    began = (space.home / "sources").stat().st_mtime
    found = (file for file in space.home.rglob("*tfevents*") if not file.is_symlink())
    written = [file for file in found if file.is_file() and file.stat().st_mtime > began]
    with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):
        for file in written[:1]:
            signs = series.read(file)
            signs.facts = {**signs.facts, "finished": False}
            return rules.check("", signs).findings
    return []


def _crash(output: str, space: Workspace) -> str:
    last = (
        output[output.rfind("Traceback (most recent call last)") :] if "Traceback" in output else ""
    )
    places = [
        (f, int(n))
        for f, n in re.findall(r'File "(.*)", line (\d+)', last or output[-2_000:])
        if is_users(f)
    ]
    where = " at {}, line {}".format(*space.where(*places[-1])) if places else ""
    if "EOFError: EOF when reading a line" in last:
        return f"asked for input{where}. The doctor gives it none: pass the answer as an argument."
    lines = last.splitlines()[1:] or (output.splitlines()[-1:] if places else [])  # a syntax error
    errors = [line for line in lines if line[:1].strip()]
    cause = (
        errors[0]
        if errors
        else "\n".join(output.strip().splitlines()[-5:]) or "It printed nothing."
    )
    return f"failed{where}: {space.as_original(cause)}"


def _hang(space: Workspace) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', (space.home / "stacks").read_text())
    own = [(file, int(line)) for file, line in frames if is_users(file)]
    where = " It waits at {}, line {}.".format(*space.where(*own[0])) if own else ""
    return f"took no further step and made no update for a long time, and was stopped.{where}"
