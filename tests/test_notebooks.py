"""Each notebook runs in a real kernel, with its step counts overridden by smaller ones."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parent.parent / "notebooks"
DQN = str(FOLDER.parent / "benchmarks/policies/breakout-dqn.npz")
PICTURE, VIDEO, TABLE = "image/png", "<video", "<table"
CASES = {
    "1-quick-start": ("STEPS = 1_000", [PICTURE, VIDEO, TABLE]),
    "2-your-own-loop": ("ROUNDS = 20", [PICTURE]),
    "3-priorities-and-n-step": ("SEEDS, STEPS = 2, 2_048; VARIANTS.pop('3-step')", [PICTURE]),
    "4-inside-an-atari-agent": (
        f"TRAINED, WATCHED, SAVED_EVERY = {DQN!r}, 300, 2",
        [PICTURE, VIDEO],
    ),
    "5-why-does-it-not-learn": ("STEPS = 1_500", [PICTURE, "wrong-targets", "gradients-not"]),
}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.long
def test_a_notebook_runs_and_shows_its_pictures(path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(Path.cwd()))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook, (smaller, wanted) = nbformat.read(path, 4), CASES[path.stem]
    kept = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in kept), "Run: make notebooks"
    assert all(kind in str([cell.outputs for cell in kept]) for kind in wanted)
    sizes = next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    sizes.source += f"\n{smaller}"
    NotebookClient(notebook, timeout=300).execute()
    cells = [str(cell.outputs) for cell in notebook.cells if cell.cell_type == "code"]
    assert all(any(kind in outputs for outputs in cells) for kind in wanted)
    assert not [outputs for outputs in cells if "stderr" in outputs]
    # The live curve changes in place.
    assert max(outputs.count(PICTURE) for outputs in cells) == 1
