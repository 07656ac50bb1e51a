"""The docstrings, and the API reference that is built from them."""

import doctest
import inspect
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import purerl
from purerl.envs.atari.ale import Snapshot
from purerl.loops import Evaluation, LoopState
from purerl.loops.state import Episodes
from purerl.report.playback import Playback
from purerl.types import Part, Transitions
from tests.manual import ROOT, page
from tests.test_api import NAMES

RETURNED = Episodes, Evaluation, LoopState, Part, Playback, Snapshot, Transitions


def public():
    return [(k, v) for k, v in NAMES.items() if inspect.isfunction(v) or inspect.isclass(v)]


def with_members():
    for name, value in [*public(), *((kind.__name__, kind) for kind in RETURNED)]:
        yield name, value
        for owner in value.__mro__ if inspect.isclass(value) else ():
            for member, function in vars(owner).items() if "purerl" in owner.__module__ else ():
                function = inspect.unwrap(getattr(function, "fget", function))
                ours = inspect.isfunction(function) and function.__module__.startswith("purerl")
                if (
                    ours
                    and member[0] != "_"
                    and not any(
                        member in vars(k) for k in value.__mro__[: value.__mro__.index(owner)]
                    )
                ):
                    yield f"{owner.__name__}.{member}", function


DOCUMENTED = dict(with_members())
EXAMPLES = {
    name: value
    for name, value in DOCUMENTED.items()
    if ">>>" in (value.__doc__ or "") and name not in NAMES
}


def test_everything_public_has_a_docstring_with_the_shapes_of_its_arrays():
    assert [name for name, value in DOCUMENTED.items() if not value.__doc__] == []
    no_shapes = []
    for name, value in DOCUMENTED.items():
        hints = value.__annotations__ if inspect.isfunction(value) else {}
        arrays = [n for n, hint in hints.items() if hint in (jax.Array, np.ndarray) and n != "key"]
        if arrays and not re.search(r"\[.*\]|scalar|shape|key", value.__doc__):
            no_shapes.append(name)
    assert no_shapes == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_methods_example_gives_what_it_shows(name):
    names = {"jax": jax, "np": np, "purerl": purerl}
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name].__doc__, names, name, None, None)
    assert doctest.DocTestRunner().run(example).failed == 0


def build(config):
    line = [sys.executable, "-m", "mkdocs", "build", "--config-file", config, "--site-dir"]
    return subprocess.run([*line, config.parent / "site"], capture_output=True, text=True)


@pytest.mark.long
def test_the_reference_has_every_public_name_and_a_broken_link_fails_it(tmp_path):
    shutil.copy(ROOT / "mkdocs.yml", tmp_path)
    shutil.copytree(ROOT / "docs/reference", tmp_path / "docs/reference")
    (tmp_path / "purerl").symlink_to(ROOT / "purerl")
    assert "mkdocs build" in page("Makefile")
    result = build(tmp_path / "mkdocs.yml")
    assert result.returncode == 0, result.stderr
    built = "".join(path.read_text("utf-8") for path in tmp_path.glob("site/*.html"))
    assert [name for name, _ in public() if f'id="{name}"' not in built] == []

    for path in tmp_path.glob("docs/reference/*.md"):
        path.write_text("[`Trainer`][purerl.Trainee]")
    result = build(tmp_path / "mkdocs.yml")
    assert (result.returncode, "purerl.Trainee" in result.stderr) == (1, True)
