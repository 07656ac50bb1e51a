"""The configs that ship with the package. Listing them does not import JAX."""

from pathlib import Path

from purerl.errors import InputError, suggest

_PACKAGE = Path(__file__).parent.parent
# A wheel has them inside the package, and a checkout beside it.
_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def list_presets() -> dict[str, Path]:
    """Each preset's file, by name."""
    return dict(sorted((path.stem, path) for path in _FOLDER.glob("*.yaml")))


def read_preset(name: str) -> str:
    """A preset's YAML. Its first line is a comment that describes it."""
    if name not in (files := list_presets()):
        raise InputError(f"There is no preset '{name}'.{suggest(name, files)}")
    return files[name].read_text(encoding="utf-8")
