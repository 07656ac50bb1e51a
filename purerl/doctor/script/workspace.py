"""Where a script runs under the doctor, and how places there are named to the user."""

import json
import os
import re
import shutil
from pathlib import Path

from purerl.errors import InputError

_MOST_FILES, _MOST_BYTES = 50_000, 2e9  # of a copy. The rest is linked, and can only be read.
_LIBRARIES = (".git", "node_modules", "site-packages")
_MAGIC = re.compile(r"(?m)^(\s*)(?:[!%].*|\w+\s*=\s*[!%].*|get_ipython\(\).*)$")


class Workspace:
    """The script's files as it is to see them, and the folder `home` that `inside` reports to.

    Args:
        copied: Whether it runs in copies of its folder and the current one, or else in place.

    Attributes:
        script: The file to run. A notebook's cells are one program.
        cwd: The current folder, or its copy.
        path: What has to come first on Python's path, besides the script's folder.
        variables: Environment variables that lead libraries' caches to where they can be written.
    """

    def __init__(self, original: Path, home: Path, copied: bool) -> None:
        self.home, self._original = home, original
        self._cells: list[tuple[int, int]] = []  # each line's cell, and its line within that
        self._files = self._bytes = 0
        (home / "reports").mkdir()
        (home / "stacks").touch()
        file, here = original.resolve(), Path.cwd().resolve()
        self.script, self.cwd = file, here
        self.path: list[Path] = []
        self.variables: dict[str, str] = {}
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
            self.script.write_text(self._program(original), encoding="utf-8")
        text = self.script.read_text(errors="replace")
        words = set(re.findall(r"\w+", text))
        imported = [each for each in file.parent.glob("*.py") if each.stem in words]
        texts = [text, *(each.read_text(errors="replace") for each in imported if each.is_file())]
        (home / "sources").write_text("\n".join(texts))

    def where(self, file: str, line: int) -> tuple[str, int]:
        """A place in a copy, as the user knows it."""
        if Path(file) == self.script and 0 < line <= len(self._cells):
            cell, line = self._cells[line - 1]
            return f"{self._original}, cell {cell}", line
        if Path(file) == self.script:
            return str(self._original), line
        return self.as_original(file), line

    def as_original(self, text: str) -> str:
        """`text` with each path in a copy as that of the original."""
        text = text.replace(str(self.script), str(self._original))
        return text.replace(f"{self.cwd}{os.sep}", "").replace(str(self.home / "copy"), "")

    def _copy_of(self, path: Path) -> Path:
        return self.home / "copy" / path.relative_to(path.anchor)

    def _copy(self, roots: list[Path]) -> None:
        """Copy these folders, nearest files first, and link what lies beside and above them."""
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
        if self._files > _MOST_FILES or not os.access(entry, os.R_OK):
            return False
        if entry.is_dir():
            foreign = entry.name in _LIBRARIES or (entry / "pyvenv.cfg").exists()
            return not (foreign or entry.is_symlink())
        fits = entry.is_file() and self._bytes + entry.stat().st_size < _MOST_BYTES
        self._bytes += entry.stat().st_size if fits else 0
        return fits

    def _program(self, notebook: Path) -> str:
        """Its code cells, without shell commands and magics."""
        try:
            cells = json.loads(notebook.read_bytes())["cells"]
            texts = {
                n: "".join(c["source"]) for n, c in enumerate(cells, 1) if c["cell_type"] == "code"
            }
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{notebook} is no Jupyter notebook: {error!r}.") from error
        lines = []
        for number, text in texts.items():
            if text.startswith("%%") and not text.startswith(("%%time", "%%capture")):
                continue
            for place, line in enumerate(_MAGIC.sub(r"\1pass", text).splitlines(), 1):
                lines.append(line)
                self._cells.append((number, place))
        return "\n".join(lines) + "\n"
