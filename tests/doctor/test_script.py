"""Scripts that nobody has edited: what is found in them, and that watching does no harm."""

import json
import re
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import purerl
from benchmarks.doctor.script_faults import CASES
from purerl import InputError, RunError
from purerl.doctor import catalogue
from purerl.doctor.script import sandbox
from purerl.health.findings import RANKED
from tests.helpers import command, command_line, contents

LOOP = """import gymnasium as gym
env = gym.make("CartPole-v1", render_mode="human")
env.reset()
for _ in range({steps}):
    if any(env.step(env.action_space.sample())[2:4]) and {resets}:
        env.reset()
"""


def check(text, name="train.py", **arguments):
    Path(name).write_text(text)
    return purerl.check.script(name, raises=False, **arguments)


def test_every_fault_that_is_voted_on_is_in_the_catalogue():
    files = Path(catalogue.__file__).parent.rglob("*.py")
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    voted = set(re.findall(r'\b(?:vote|judge|finding)\(\s*"([\w-]+)"', source))
    faults = catalogue.read()["faults"]
    assert voted <= faults.keys()
    for name, fault in faults.items():
        assert fault.id in RANKED
        assert f'"{name}"' in source or name.endswith("-of-other-action")


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        *("dqn", "reinforce", "ppo", "sac", "a3c, rollouts of four"),
        *("stack resized as RGBA", "tail dropped", "by sample, bare clipped term"),
        *("gradients not cleared", "last observation not carried", "weights inside the loss"),
        *("mask inverted", "sync reversed", "no minus", "GAE without its mask", "stale α"),
        *("bare clipped term", "no tanh correction", "τ swapped"),
        *("by sample, p over p", "stored, weights inside", "stored, targets by item"),
        *("sample_a3c", "by sample, γⁿ everywhere", "stored, no backward"),
        *("dueling dqn", "dueling, no mask", "no minus, beside a critic that broadcasts"),
        *("keras_dqn", "Keras, whole columns", "table, ε reversed", "table, no subtraction"),
        *("Keras, optimiser made again", "Keras, never fitted", "no action space, ε reversed"),
        *("ddpg", "ddpg, fresh action", "ε starts again"),
    ],
)
def test_a_fault_is_named_with_its_line_and_a_correct_script_has_none(name):
    script, words = CASES[name].write(Path("scripts")), CASES[name].words
    seconds = {None: 20, "never decays": 45}.get(words, 90)  # a mild fault waits for the end
    diagnosis = purerl.check.script(script, seconds=seconds, raises=False)
    assert not any("fault in purerl" in note for note in diagnosis.skipped)
    if words is None:
        assert diagnosis.findings == []
        assert len(diagnosis.verified) >= 5
    else:
        assert words in (first := diagnosis.findings[0]).message
        assert Path(first.file).read_text().splitlines()[first.line - 1].strip()


@pytest.mark.long
def test_watching_changes_no_number():
    text = CASES["ppo"].write(Path()).read_text().replace("range(500)", "range(3)")
    text = text.replace("envs.reset()", "envs.reset(seed=0)").replace(
        "args =", "torch.manual_seed(0)\nargs ="
    )
    text += "weights = str([p.tolist() for p in actor.parameters()])\n"
    plain = [sys.executable, "-c", text + "open('weights', 'w').write(weights)", "--lr", "0.003"]
    subprocess.run(plain, check=True)
    diagnosis = check(
        text + "assert open('weights').read() == weights", args=["--lr", 0.003], seconds=30
    )
    assert not diagnosis.findings
    assert "AssertionError" not in str(diagnosis)


@pytest.mark.long
def test_the_environments_side_is_checked_without_pytorch_and_in_a_notebook():
    code = {"cell_type": "code", "source": ["%matplotlib inline\n", "!pip install gym\n"]}
    code["source"] += ["odd = (7\n", "  %len('ab')\n", "  != 0)\n"]  # these lines are no magics
    cells = [code, code | {"source": LOOP.format(steps=500, resets=False)}]
    Path("train.ipynb").write_text(json.dumps({"cells": cells}))
    result = command("doctor", "train.ipynb", "--json")
    found = json.loads(result.stdout)
    first = found["findings"][0]
    assert (result.returncode, "running train.ipynb" in result.stderr) == (1, True)
    assert (first["id"], first["file"], first["line"]) == (
        "episode-not-reset",
        "train.ipynb, cell 2",
        5,
    )


def test_an_action_that_is_repeated_past_the_end_of_an_episode_is_no_missing_reset():
    text = """import gymnasium as gym
env = gym.make("CartPole-v1")
env.reset()
for _ in range(500):
    if any([env.step(1) for _ in range(6)][-1][2:4]):
        env.reset()
        env.step(0)
"""
    assert not any(each.id == "episode-not-reset" for each in check(text, seconds=30).findings)


def test_a_script_whose_updates_were_not_seen_is_inconclusive_and_gets_its_piped_input():
    text = "assert input() == 'train'\n" + LOOP.format(steps=100, resets=True)
    Path("train.py").write_text(text.replace("CartPole-v1", "CartPole-v7"))
    line = command_line("doctor", "train.py", "--seconds", "30")
    result = subprocess.run(line, input="train\n", capture_output=True, text=True)
    assert result.returncode == 3
    assert result.stdout.startswith("train.py: inconclusive. No update was seen in 100 steps.")


@pytest.mark.long
@pytest.mark.parametrize(
    ("imports", "name"), [("", "HalfCheetah-v2"), ("import pybullet_envs", "HopperBulletEnv-v0")]
)
def test_retired_simulators_are_replaced(imports, name):
    pytest.importorskip("pybullet_envs_gymnasium" if imports else "mujoco")
    text = LOOP.format(steps=100, resets=True).replace("CartPole-v1", name)
    assert "in 100 steps" in check(f"{imports}\n{text}", seconds=30).inconclusive


@pytest.mark.long
def test_the_steps_of_a_gymnax_task_are_seen_within_compiled_code():
    pytest.importorskip("gymnax")
    text = """import gymnax, jax
env, params = gymnax.make("CartPole-v1")
def step(state, key):
    return env.step(key, state, jax.random.randint(key, (), 0, 2), params)[1], None
def play(key):
    return jax.lax.scan(step, env.reset(key, params)[1], jax.random.split(key, 500))
jax.block_until_ready(jax.jit(jax.vmap(play))(jax.random.split(jax.random.key(0), 8)))
"""
    assert "in 4,000 steps" in check(text, seconds=30).inconclusive


def sleeping(seconds):
    lines = (each.info["cmdline"] for each in psutil.process_iter(["cmdline"]))
    return ["sleep", str(seconds)] in lines


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder, with a database and a link, and with other folders beside it."""
    for name in ("project/model", "project/runs/best", "out/model", "out/linked", "common/x.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("X = 1")
    Path("project/link").symlink_to(tmp_path / "out")
    sqlite3.connect("project/.db").executescript("create table t(x); insert into t values(1)")
    monkeypatch.chdir("project")
    return tmp_path


IN_ITS_FOLDER = """import os, shutil, sqlite3, subprocess, sys
sys.path.append("..")
from common.x import X
assert open("model").read() == open("../out/model").read() == "X = 1"
for name in ("model", "new"):
    open(name, "w").write("spoilt")
assert open("model").read() == "spoilt"
subprocess.run("rm -r runs && mkdir runs", shell=True, check=True)
assert not os.listdir("runs")
sqlite3.connect(".db").executescript("delete from t")
"""
ELSEWHERE = """
for harm in (
    lambda: open("link/linked", "w").write("spoilt"),
    lambda: os.truncate("{top}/project/model", 0),
    lambda: shutil.rmtree("{top}/out"),
):
    try:
        harm()
        assert {succeeds}
    except PermissionError:
        assert not {succeeds}
"""


@pytest.mark.parametrize("protection", ["overlay", "landlock"])
def test_no_file_changes_whatever_the_script_does(project, protection, monkeypatch):
    if not sandbox.works(protection):
        pytest.skip(f"this system has no {protection}")
    monkeypatch.setattr(sandbox, "best_protection", lambda: protection)
    text = IN_ITS_FOLDER + ELSEWHERE.format(top=project, succeeds=protection == "overlay")
    Path("train.py").write_text(text + LOOP.format(steps=100, resets=True))
    before = contents(project)
    assert purerl.check.script("train.py", seconds=30, raises=False).inconclusive
    assert contents(project) == before


def test_without_protection_a_script_runs_only_if_the_user_allows_it(project, monkeypatch):
    monkeypatch.setattr(sandbox, "best_protection", lambda: "none")
    text = IN_ITS_FOLDER + LOOP.format(steps=100, resets=True)
    with pytest.raises(InputError, match="--unprotected"):
        check(text)
    before = contents(project)
    assert check(text, seconds=30, unprotected=True).inconclusive
    assert contents(project) == before


@pytest.mark.long
def test_no_process_is_left():
    text = "import os\nos.system('setsid sleep 987 &')\n"
    assert check(text + LOOP.format(steps=10**9, resets=True), seconds=3).inconclusive
    assert not sleeping(987)


@pytest.mark.long
def test_the_script_ends_and_its_folder_goes_when_the_doctor_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    Path("train.py").write_text("import os\nos.system('setsid sleep 986 & sleep 985')\n")
    with subprocess.Popen(command_line("doctor", "train.py")) as doctor:
        assert soon(lambda: sleeping(986) and sleeping(985))
        doctor.kill()
    assert soon(lambda: not (sleeping(986) or sleeping(985) or list(Path().glob("purerl-*"))))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\n1 / 0\n", r"failed at train\.py, line 2: ZeroDivisionError"),
        ("def f(:\n", r"failed at train\.py, line 1: SyntaxError"),
        ("input('go?')\n", r"asked for input at train\.py, line 1"),
        ("import time\ntime.sleep(99)\n", r"waits at train\.py, line 2"),
        ("print('usage')\n", r"(?s)without a step.*usage"),
    ],
)
def test_a_script_that_does_not_train_gets_a_plain_message(text, message):
    with pytest.raises(RunError, match=message):
        check(text, seconds=2)


def test_bad_arguments_are_refused():
    with pytest.raises(InputError, match=r"no file missing\.py"):
        purerl.check.script("missing.py")
    with pytest.raises(InputError, match="list of arguments"):
        purerl.check.script("missing.py", "--lr 1")
    with pytest.raises(InputError, match="not a Jupyter notebook"):
        check("print()", "train.ipynb")
