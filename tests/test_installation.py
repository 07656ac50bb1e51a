"""What a plain install has, and what happens where a part of it is missing."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import pytest
from hatchling.builders.wheel import WheelBuilder

from purerl import DQN, Trainer, envs
from purerl.config import list_presets
from purerl.config.devices import device_note
from tests.helpers import KEY

ROOT = Path(__file__).parent.parent
# Run from an unpacked wheel, with envpool and every extra hidden.
BARE = """
import sys
sys.modules |= dict.fromkeys("envpool torch ray optuna distributed wandb gymnax pybullet".split())
sys.path.insert(0, "site")
import purerl, purerl.cli
from purerl.experiments import grid
assert "site" in purerl.__file__ and len(grid.atari_suite("atari-5")) == 5
print(purerl.envs.make("Pong-v5"))
purerl.cli.main()
"""


@pytest.mark.long
def test_the_wheel_trains_a_preset_even_without_envpool_and_says_so():
    (wheel,) = WheelBuilder(str(ROOT)).build(directory="dist", versions=["standard"])
    zipfile.ZipFile(wheel).extractall("site")
    assert Path("site/purerl/py.typed").exists()
    assert {path.stem for path in Path("site/purerl/configs").glob("*.yaml")} == {*list_presets()}
    line = [sys.executable, "-c", BARE, "train", "dqn-cartpole-per", "steps=1100", "doctor=false"]
    result = subprocess.run(line, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("envpool cannot be imported") == 1
    assert "Pong-v5 on ale-py" in result.stdout
    assert "fused loop, 8 environments on Gymnasium" in result.stdout


@pytest.mark.parametrize("hidden", ["platform", "module"])
def test_without_envpools_xla_interface_it_is_stepped_from_python(hidden, monkeypatch):
    envs.make("CartPole-v1", simulator="envpool")
    with monkeypatch.context() as patch:
        if hidden == "platform":
            patch.setattr("purerl.envs.envpool.env.sys", type("sys", (), {"platform": "darwin"}))
        else:
            patch.setitem(sys.modules, "envpool.python.xla_template", None)
        with pytest.warns(UserWarning, match="no XLA interface"):
            env = envs.make("CartPole-v1", 2, simulator="envpool")
    monkeypatch.delattr("envpool.python.lax.XlaMixin.xla")
    trainer = Trainer(DQN(widths=[], rollout_length=1), env)
    assert (trainer.loop, trainer.collect(trainer.init(KEY))[0].train.steps) == ("pipelined", 2)


def test_an_nvidia_gpu_that_jax_cannot_use_gets_a_hint(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    for listing, hinted in (("No devices were found", False), ("GPU 0: NVIDIA H100", True)):
        Path("nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
        Path("nvidia-smi").chmod(0o755)
        assert ("jax[cuda13]" in (device_note(jax.devices("cpu")[0]) or "")) == hinted
