"""What `docs/architecture.md` promises about the shape of the code."""

import ast
import importlib
import traceback
from pathlib import Path

import pytest

import purerl
from purerl.loops import state
from tests.helpers import invoke

PACKAGE = Path(purerl.__file__).parent


class Arrived(BaseException):
    pass


@pytest.mark.parametrize(
    "override", ["env=purerl/CartPole-v1", "env=CartPole-v1", "loop=pipelined"]
)
def test_the_command_is_five_files_and_seven_frames_from_the_jitted_step(override, monkeypatch):
    def arrive(*_):
        raise Arrived

    monkeypatch.setattr(state, "round_key", arrive)  # the first thing that a rollout traces
    with pytest.raises(Arrived) as caught:
        invoke("train", "dqn-cartpole", "agent.widths=[1]", override)
    path = []
    for frame, _ in traceback.walk_tb(caught.tb):
        file = Path(frame.f_code.co_filename)
        if path and (file.parent.name == "_accel" or PACKAGE not in file.parents):
            break
        if PACKAGE in file.parents:
            path.append(file.relative_to(PACKAGE).as_posix())
    assert path[0] == "cli/runs.py"
    assert path[-1] in ("loops/fused.py", "loops/pipelined.py")
    assert len(set(path)) <= 5
    assert len(path) <= 7


def test_the_commands_use_only_public_names():
    used = set()
    for file in (PACKAGE / "cli").glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("purerl"):
                used |= {(node.module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Attribute):
                assert not node.attr.startswith("_") or ast.unparse(node) == "os._exit"
                if ast.unparse(node.value) in ("purerl", "purerl.check"):
                    used.add((ast.unparse(node.value), node.attr))
    public = ["purerl", *(f"purerl.{name}" for name in purerl.__all__)]
    private = {
        (module, name)
        for module, name in used
        if not module.startswith("purerl.cli")
        and not (module in public and name in importlib.import_module(module).__all__)
    }
    plumbing = {
        ("purerl.system", "user_modules"),
        ("purerl.errors", "printable"),
        ("purerl.errors", "return_text"),
    }
    plumbing |= {("purerl.system", "cache"), ("purerl.system", "fast_paths")}
    plumbing.add(("purerl.doctor.logs", "diagnose_log"))  # check.run, without JAX
    assert private == {*plumbing, ("purerl.experiments.jobs", "serve")}  # a sweep's own process
