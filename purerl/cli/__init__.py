"""The `purerl` command. Exit status: 0 done, 1 failed run, 2 bad input, 130 interrupted."""

import sys

from purerl.cli.commands import app
from purerl.errors import InputError, RunError

__all__ = ["main"]


def main() -> None:
    sys.path.append("")  # so that env=module:Id finds a module in the current folder
    try:
        app(prog_name="purerl")
    except (InputError, RunError) as error:
        print(f"purerl: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
