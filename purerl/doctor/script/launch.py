"""Runs a user's script in a sandbox, watches it until the evidence suffices, and diagnoses it."""

import contextlib
import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from purerl.doctor.script import sandbox
from purerl.doctor.script.faults import Reports
from purerl.doctor.script.watchers.evidence import HOME_VARIABLE, is_user_code
from purerl.errors import InputError, RunError
from purerl.health import rules
from purerl.health.findings import Diagnosis, Finding

_MAX_COPIED_FILES, _MAX_COPIED_BYTES = 50_000, 2e9  # the rest is linked, read-only
_LIBRARIES = (".git", "node_modules", "site-packages")
_MAGIC = re.compile(r"(?m)^(\s*)(?:!(?!=).*|%+\w.*|\w+\s*=\s*[!%].*|get_ipython\(\).*)$")
_log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2
_SECONDS_FOR_A_CAUSE = 1.5  # the first finding may be the effect of a fault that shows later
_SECONDS_OF_LEARNING = 15.0
_SILENT_SECONDS = 40.0
_ENVIRONMENT_VARIABLES = {
    "MPLBACKEND": "Agg",
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "WANDB_MODE": "disabled",  # a shortened run is not one to publish
    "TORCHDYNAMO_DISABLE": "1",
    "PYTHONUNBUFFERED": "1",
}


class Workspace:
    """Prepares the files that a watched script runs on, and maps their paths back to the user's.

    Args:
        original: The user's script or notebook.
        home: A temporary folder, into which the watchers write their reports.
        copied: Whether the script runs in copies of its folder and the current one, or in place.
    """

    def __init__(self, original: Path, home: Path, copied: bool) -> None:
        self.home, self._original = home, original
        self._cells: list[tuple[int, int]] = []  # each line's cell, and its line within that
        self._files = self._bytes = 0
        (home / "reports").mkdir()
        (home / "stacks").touch()
        file, here = original.resolve(), Path.cwd().resolve()
        self.script, self.cwd = file, here
        self.path: list[Path] = []  # extra entries for the script's PYTHONPATH
        self.variables: dict[str, str] = {}  # these point libraries' caches to a writable folder
        if copied:
            self.script, self.cwd = self._copy_of(file), self._copy_of(here)
            self._copy([file.parent, here])
            self.script.unlink(missing_ok=True)  # it may be a link
            shutil.copyfile(file, self.script)
            (scratch := home / "scratch").mkdir()
            names = "TMPDIR", "XDG_CACHE_HOME", "MPLCONFIGDIR"
            self.variables = dict.fromkeys(names, str(scratch))
        if original.suffix == ".ipynb":
            self.script, self.path = home / f"{file.name}.py", [self.script.parent]
            self.script.write_text(self._notebook_as_script(original), encoding="utf-8")
        text = self.script.read_text(errors="replace")
        words = set(re.findall(r"\w+", text))
        imported = [each for each in file.parent.glob("*.py") if each.stem in words]
        texts = [text, *(each.read_text(errors="replace") for each in imported if each.is_file())]
        (home / "sources").write_text("\n".join(texts))

    def where(self, file: str, line: int) -> tuple[str, int]:
        """Translate a file and line of the running script to the user's file, or notebook cell."""
        if Path(file) == self.script and 0 < line <= len(self._cells):
            cell, line = self._cells[line - 1]
            return f"{self._original}, cell {cell}", line
        if Path(file) == self.script:
            return str(self._original), line
        return self.as_original(file), line

    def as_original(self, text: str) -> str:
        """Return `text` with copies' paths made the originals', relative if under the cwd."""
        text = text.replace(str(self.script), str(self._original))
        return text.replace(f"{self.cwd}{os.sep}", "").replace(str(self.home / "copy"), "")

    def _copy_of(self, path: Path) -> Path:
        return self.home / "copy" / path.relative_to(path.anchor)

    def _copy(self, roots: list[Path]) -> None:
        """Copy the `roots`, shallowest files first, and symlink the files beside and above them.

        Libraries, and whatever lies beyond 50,000 files or 2 GB, are linked too.
        """
        above = {parent for root in roots for parent in root.parents}
        waiting = [*roots, *(each for each in above if not any(map(each.is_relative_to, roots)))]
        for folder in (*roots, *above):
            self._copy_of(folder).mkdir(parents=True, exist_ok=True)
        for folder in waiting:
            wanted = any(map(folder.is_relative_to, roots))
            for entry in sorted(folder.iterdir()) if os.access(folder, os.R_OK) else ():
                copy = self._copy_of(entry)
                if entry in above and wanted:
                    waiting.append(entry)
                elif os.path.lexists(copy) or entry == self.home:
                    continue
                elif not (wanted and self._is_worth_copying(entry)):
                    copy.symlink_to(entry)
                elif entry.is_dir():
                    copy.mkdir()
                    waiting.append(entry)
                else:
                    shutil.copy2(entry, copy)

    def _is_worth_copying(self, entry: Path) -> bool:
        self._files += 1
        if self._files > _MAX_COPIED_FILES or not os.access(entry, os.R_OK):
            return False
        if entry.is_dir():
            foreign = entry.name in _LIBRARIES or (entry / "pyvenv.cfg").exists()
            return not (foreign or entry.is_symlink())
        fits = entry.is_file() and self._bytes + entry.stat().st_size < _MAX_COPIED_BYTES
        self._bytes += entry.stat().st_size if fits else 0
        return fits

    def _notebook_as_script(self, notebook: Path) -> str:
        """Return a notebook's code cells as one script, and note each line's cell and place in it.

        Magics and shell commands become `pass`, and `%%` cells are dropped, except `%%time` and
        `%%capture`. A malformed notebook raises `InputError`.
        """
        try:
            cells = json.loads(notebook.read_bytes())["cells"]
            texts = {
                n: "".join(c["source"]) for n, c in enumerate(cells, 1) if c["cell_type"] == "code"
            }
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{notebook} is not a Jupyter notebook: {error!r}.") from error
        lines = []
        for number, text in texts.items():
            if text.startswith("%%") and not text.startswith(("%%time", "%%capture")):
                continue
            for place, line in enumerate(_MAGIC.sub(r"\1pass", text).splitlines(), 1):
                lines.append(line)
                self._cells.append((number, place))
        return "\n".join(lines) + "\n"


def check_script(
    script: Path, arguments: Sequence[str], seconds: float | None, unprotected: bool = False
) -> Diagnosis:
    """Run `script` with `arguments` in a sandbox, watch it train, and return the diagnosis.

    Watching stops soon after a serious finding, or after `seconds`: by default 15 to 45 of learning
    and 120 in all. It raises `RunError` if the script crashes or hangs with no finding, or never
    steps or updates, and `InputError` if files cannot be protected, unless `unprotected`.
    """
    if not script.is_file():
        raise InputError(f"There is no file {script}.")
    if os.name != "posix":
        raise InputError("Watching a script needs Linux or macOS.")
    protection = sandbox.best_protection()
    if protection == "none" and not unprotected:
        raise InputError(
            f"This system cannot keep {script} from changing your files: it allows neither an "
            "overlay in a mount namespace nor Landlock or sandbox-exec. To run the script in a "
            "copy of its folder, with other files open to it, add --unprotected, or in Python "
            "unprotected=True."
        )
    with tempfile.TemporaryDirectory(prefix="purerl-doctor-") as home:
        space = Workspace(script, Path(home).resolve(), copied=protection != "overlay")
        with _start_script(space, arguments, protection) as process:
            ending = _watch(process, space, seconds)
        return _diagnose(script, space, _read_reports(space), ending)


@contextlib.contextmanager
def _start_script(
    space: Workspace, arguments: Sequence[str], protection: sandbox.Protection
) -> Iterator[psutil.Popen]:
    """Start the sandboxed script, yield its supervisor, and end all its processes on leaving."""
    listed = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = Path(__file__).with_name("startup"), *space.path, *(Path(x).absolute() for x in listed)
    # Several PyTorch threads are slower than one on small networks and few cores.
    variables = {"OMP_NUM_THREADS": "1"} | os.environ | _ENVIRONMENT_VARIABLES | space.variables
    variables |= {
        HOME_VARIABLE: str(space.home),
        sandbox.PYTHONPATH_VARIABLE: os.pathsep.join(map(str, path)),
    }
    script = sys.executable, str(space.script), *arguments
    with (space.home / "output").open("wb") as output:
        process = psutil.Popen(
            sandbox.supervisor_command(protection, space.home, space.cwd, *script),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=variables,
            start_new_session=True,  # so that the supervisor survives Ctrl-C, and cleans up
        )
        try:
            yield process
        finally:
            process.stdin.close()
            process.wait()


def _descendants(process: psutil.Popen) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return process.children(recursive=True)
    return []


def _watch(process: psutil.Popen, space: Workspace, seconds: float | None) -> str:
    """Wait until watching can end, and return why: `finished`, `crashed`, `hung` or `stopped`.

    `stopped` means 1.5 seconds after a serious fault, or after `seconds`: by default 15 to 45 of
    learning and 120 in all. `hung` means that no counter has moved for 40 seconds, or a shorter
    `seconds`; the script is then made to dump its stacks.
    """
    start = moved = time.monotonic()
    counts: dict[str, int] = {}
    since: dict[str, float] = {}
    while (status := process.poll()) is None:
        time.sleep(_POLL_SECONDS)
        reports, now = _read_reports(space), time.monotonic()
        if reports.counts != counts:
            counts, moved = reports.counts, now
        watched = counts.get("backwards") or (counts.get("steps") and "torch" not in reports.kinds)
        for name, holds in (("learning", watched), ("settled", reports.is_settled())):
            if holds:
                since.setdefault(name, now)
            else:
                since.pop(name, None)
        waited = {name: now - at for name, at in since.items()}
        # Wait longer for faults that show slowly, such as a target that is never synced.
        patience = _SECONDS_OF_LEARNING * (3 if reports.needs_more_time() else 1)
        enough = seconds is None and waited.get("learning", 0) > patience
        if enough or waited.get("settled", 0) > _SECONDS_FOR_A_CAUSE:
            return "stopped"
        if now - moved > min(_SILENT_SECONDS, seconds or _SILENT_SECONDS):
            for member in _descendants(process):
                with contextlib.suppress(psutil.Error):
                    member.send_signal(signal.SIGURG)
                    time.sleep(0.1)
            return "hung"
        if now - start > (seconds or 120):
            return "stopped"
    return "crashed" if status else "finished"


def _read_reports(space: Workspace) -> Reports:
    files = sorted((space.home / "reports").glob("*.json"))
    return Reports(json.loads(file.read_text()) for file in files)


def _diagnose(script: Path, space: Workspace, reports: Reports, ending: str) -> Diagnosis:
    reports.conclude(ending == "finished")
    findings = [
        f.at(*space.where(f.file, f.line)) if f.file and f.line else f for f in reports.findings()
    ]
    steps, updates = (reports.counts.get(name, 0) for name in ("steps", "backwards"))
    output = (space.home / "output").read_bytes()[-200_000:].decode(errors="replace")
    notes = []
    if ending in ("crashed", "hung") or (not steps and "Traceback" in output):
        problem = _describe_hang(space) if ending == "hung" else _describe_crash(output, space)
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
            else "backward was never called on a PyTorch loss"
        )
        notes.append(f"{why}, so batches, targets, losses and parameters were not checked.")
        findings += _tensorboard_findings(space)
    notes += [f"Whether {text}." for text in unchecked]
    if reports.failures:
        notes.append(f"Some updates could not be examined: {reports.failures[0].splitlines()[-1]}")
        _log.debug("%s", "\n".join(dict.fromkeys(reports.failures)))
    _log.debug("%s %s", reports.counts, {k: v[:2] for k, v in reports.votes.items() if v[0]})
    verified = [f"{text[0].upper()}{text[1:]}." for text in verified]
    return Diagnosis(str(script), findings, notes, verified=verified, in_order=True)


def _tensorboard_findings(space: Workspace) -> list[Finding]:
    """Return the findings in the script's first TensorBoard file, as an unfinished run, or []."""
    from purerl.doctor import logs  # pandas is slow to import

    began = (space.home / "sources").stat().st_mtime
    found = (file for file in space.home.rglob("*tfevents*") if not file.is_symlink())
    written = [file for file in found if file.is_file() and file.stat().st_mtime > began]
    with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):
        for file in written[:1]:
            metrics = logs.read_log(file)
            metrics.facts = {**metrics.facts, "finished": False}
            return rules.diagnose_metrics("", metrics).findings
    return []


def _describe_crash(output: str, space: Workspace) -> str:
    last = (
        output[output.rfind("Traceback (most recent call last)") :] if "Traceback" in output else ""
    )
    places = [
        (f, int(n))
        for f, n in re.findall(r'File "(.*)", line (\d+)', last or output[-2_000:])
        if is_user_code(f)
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


def _describe_hang(space: Workspace) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', (space.home / "stacks").read_text())
    own = [(file, int(line)) for file, line in frames if is_user_code(file)]
    where = " It waits at {}, line {}.".format(*space.where(*own[0])) if own else ""
    return f"took no further step and made no update for a long time, and was stopped.{where}"
