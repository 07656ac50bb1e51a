"""The `purerl` command. Exit status: 0 done, 1 failed run or findings, 2 bad input."""

import atexit
import gc
import io
import sys
import warnings
from typing import Any

from purerl import InputError, RunError
from purerl.cli import experiments, runs, transfer
from purerl.cli.shared import app, report
from purerl.errors import printable
from purerl.system import fast_paths, user_modules

__all__ = ["main"]

_COMMANDS: dict[str, Any] = {
    "train": runs.train,
    "resume": runs.resume,
    "eval": runs.evaluate,
    "play": runs.play,
    "plot": runs.plot,
    "report": runs.report,
    "doctor": runs.doctor,
    "sweep": experiments.sweep,
    "tune": experiments.tune,
    "compare": experiments.compare,
    "export": runs.export,
    "import": transfer.import_file,
    "record": transfer.record,
    "presets": runs.presets,
}
for _name, _function in _COMMANDS.items():
    app.command(_name)(_function)
app.command("job", hidden=True)(experiments.job)


def main() -> None:
    """Run the `purerl` command line, printing an `InputError` or `RunError` without a traceback.

    Those exit with status 2 and 1. It also shortens warnings and tunes the garbage collector.
    """
    freezes = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a redirected stream cannot encode γ
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"purerl: warning: {printable(message)}\n"
    # A full disk leaves truncated cache entries. Those programs are simply compiled again.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    try:
        if fast_paths.enabled("gc_freeze"):
            gc.set_threshold(50_000, 40)  # importing and tracing make many objects, little garbage
            freezes = "jax" not in sys.modules
        app(prog_name="purerl")
    except (InputError, RunError) as error:
        sys.exit(report(error))
    finally:
        # Skip Python's slow final garbage collection, unless a user's module may have open files.
        if freezes and not user_modules.imported:
            atexit.register(gc.freeze)
