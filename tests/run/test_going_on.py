"""Further steps teach something, and what is stored and loaded is what ran."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest

import purerl
from purerl import InputError, RunError
from purerl.config.resolve import resolve, with_total_steps
from purerl.config.trust import refuse_untrusted_code, remember_as_trusted
from purerl.schedules import Linear
from purerl.store import provenance
from purerl.store.checkpoints import saved_config
from purerl.system import cache
from tests.counters import Counter
from tests.helpers import KEY, command, small, tiny

ENV = "purerl/CartPole-v1"


@pytest.mark.parametrize(
    ("rate", "steps", "done", "wanted"),
    [
        (Linear(1, 0, 1, unit="run"), 500, 100, Linear(1, 0, 1_000)),
        (Linear(1, 0, 1, unit="run"), 4_000, 1_000, Linear(1, 0, 4_000)),
        (Linear(1, 0, 1, unit="run"), 1_010, 1_000, Linear(1, 0, 1_500)),
        (Linear(1, 0, 1, unit="run"), None, 1_000, Linear(1, 0.1, 1_500)),
        (Linear(1, 0.01, 1, unit="run"), 4_000, 1_000, Linear(1, 0.01, 4_000)),
        (Linear(1, 0.01, 300), 4_000, 1_000, Linear(1, 0.01, 300)),
        (Linear(1, 0, 300), 4_000, 1_000, Linear(1, 0, 4_000)),
    ],
)
def test_a_step_size_that_spanned_the_run_spans_the_longer_one(rate, steps, done, wanted):
    groups = {"value": {"learning_rate": rate}}
    agent = purerl.PPO(learning_rate=rate, clip_range=rate, param_groups=groups)
    agent = with_total_steps(resolve(agent, {"env": ENV, "steps": 1_000}), steps, done).agent
    assert agent.learning_rate == agent.clip_range == wanted
    frozen_early = rate == Linear(1, 0, 300)
    assert agent.param_groups["value"].learning_rate == (rate if frozen_early else wanted)


def test_schedules_that_are_given_with_the_steps_stay_as_they_are():
    config = {"algorithm": "ppo", "env": ENV, "steps": 1_000}
    config["agent"] = {"learning_rate": Linear(1, 0, 0.5, unit="run")}
    agent = resolve(config, {"steps": 8_000, "agent.clip_range": Linear(1, 0, 2_000)}).agent
    assert (agent.learning_rate.over, agent.clip_range.over) == (4_000, 2_000)


def test_a_preset_with_more_steps_learns_in_them_and_a_spent_function_is_refused():
    assert resolve("breakout-cpu", {"steps": 20_000_000}).agent.learning_rate.over == 20_000_000
    config = resolve(purerl.PPO(learning_rate=lambda step: 1.0 * (step < 9)), {"env": ENV})
    with pytest.raises(InputError, match="would teach nothing"):
        with_total_steps(config, 10**6, 500_000)


@pytest.mark.long
def test_each_fit_past_the_plan_learns_and_can_be_resumed():
    run = tiny(ENV, steps=64, out="run")
    for length in ({"steps": 64}, {"steps": 16}, {"episodes": 3}):
        rows = len(run.history["steps"])
        assert run.fit(**length).history["update_norm"][rows] > 1e-4
    run.close()
    assert purerl.resume("run", steps=2_000, progress=False).history["update_norm"][-2] > 0


@pytest.mark.long
def test_init_from_goes_on_with_the_loaded_policy():
    settings = {"widths": [8], "activation": "tanh", "min_return": 0, "max_return": 9, "atoms": 5}
    old = tiny(ENV, algorithm="rainbow", agent=settings)
    run = purerl.Run("rainbow-lunarlander", ENV, init_from=old.path)
    obs = np.random.default_rng(0).normal(size=(300, 4)).astype("f")
    np.testing.assert_allclose(run.values(obs), old.values(obs), rtol=1e-5)
    assert not run.agent.warming_up(run.state)
    keys = {"env": ENV, "init_from": old.path}
    assert resolve("rainbow", keys, saved_config).agent.epsilon == 0.03
    assert resolve("rainbow", keys | {"agent.epsilon": 0.5}, saved_config).agent.epsilon == 0.5
    with pytest.raises(InputError, match="another changes its policy"):
        resolve("rainbow", keys | {"agent.activation": "relu"}, saved_config)


def test_init_from_refuses_actions_in_other_units():
    def pushing(most):
        return lambda: Counter(actions=gymnasium.spaces.Box(-most, most, (1,)))

    with pytest.raises(InputError, match="would mean something else"):
        tiny(pushing(9), init_from=tiny(pushing(1)).path)


class Lever(Counter):
    wage = 10.0

    def step(self, action):
        return super().step(action)[0], Lever.wage, True, False, {}


@pytest.mark.long
def test_a_best_score_is_measured_again_when_the_reward_may_have_changed(monkeypatch):
    def best_score():
        return json.loads(max(Path("run").glob("checkpoints/*/meta.json")).read_text())[
            "best_score"
        ]

    tiny(Lever, out="run", eval={"every": 16, "episodes": 1, "final_episodes": 1})
    assert best_score() == 10
    monkeypatch.setattr(Lever, "wage", 2.0)
    run = purerl.resume("run", steps=100, env=Lever, progress=False)
    assert (best_score(), run.summary["checkpoint_steps"]) == (2, run.summary["steps"])
    run.fit(64, callbacks=lambda _: setattr(Lever, "wage", Lever.wage - 0.25))
    assert best_score() < 2


def test_a_policy_loads_with_its_checkpoints_config():
    run, obs = tiny(ENV, agent={"widths": [4], "activation": "tanh"}), np.ones((1, 4))
    config = run.path / "config.yaml"
    config.write_text(config.read_text().replace("activation: tanh", "activation: relu"))
    with pytest.warns(UserWarning, match="loaded with the settings that it was trained with"):
        loaded = purerl.load(run.path)
    assert loaded.values(obs) == run.values(obs)
    assert saved_config(run.path)["agent"]["activation"] == "tanh"
    assert purerl.load(loaded.export("policy.npz")).values(obs) == run.values(obs)


OPTIONS = {
    "size": (3, (4, 5)),
    "table": {1: "a", (0, 1): [2]},
    "grid": np.eye(2, dtype=np.float32),
    "rate": np.float32(0.1),
    "cells": {1, 2},
    "file": Path("map.txt"),
}


def test_options_are_the_same_values_after_a_resume_and_an_export():
    seen = []

    def make(**options):
        seen.append(options)
        return Counter()

    run = tiny(make, env_options=OPTIONS)
    purerl.resume(run.path, env=make, steps=99, progress=False)
    purerl.load(run.export("policy.npz"), env=make).evaluate(1)
    assert {repr(options) for options in seen} == {repr(OPTIONS)}


@pytest.fixture
def own_agent(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("sizes.py").write_text("KEY = 'secret'\nWIDTH = 4\n")
    Path("slim.py").write_text(
        "import purerl\nfrom sizes import WIDTH\nclass Slim(purerl.A2C):\n    widths = (WIDTH,)\n"
    )
    yield "slim:Slim"
    for module in ("slim", "sizes"):
        sys.modules.pop(module, None)


def test_a_run_records_its_code_libraries_and_simulator(own_agent):
    text = (tiny(ENV, algorithm=own_agent).path / "provenance.json").read_text()
    (record,) = json.loads(text)["records"]
    assert (record["simulator"], record["libraries"]["jax"]) == ("JAX", jax.__version__)
    assert list(record["agent"]) == ["sizes", "slim"]
    assert record["source"]["slim:Slim"].startswith("class Slim")
    assert "secret" not in text
    assert str(Path.cwd()) not in text


def test_an_agent_in_its_environments_module_is_no_part_of_the_task(monkeypatch):
    def record(gamma, wage):
        Path("both.py").write_text(
            "import gymnasium, purerl\nfrom tests.counters import Counter\n"
            f"class Patient(purerl.A2C):\n    gamma = {gamma}\n"
            f"class Paid(Counter):\n    wage = {wage}\n"
        )
        sys.modules.pop("both", None)
        both = importlib.import_module("both")
        return provenance.make_record(resolve(both.Patient(), {"env": both.Paid}))

    monkeypatch.syspath_prepend(Path.cwd())
    first, other_agent, other_task = record(0.5, 1), record(0.75, 1), record(0.5, 100)
    assert first["agent"] != other_agent["agent"]
    assert first["task"] == other_agent["task"] != other_task["task"]


@pytest.mark.long
def test_a_sweep_takes_no_result_of_other_code_for_its_own(own_agent):
    words = "sweep", own_agent, f"env={ENV}", "steps=64", "eval.final_episodes=1", "--out", "out"
    assert command(*words, "seed=0").returncode == 0
    Path("sizes.py").write_text("# The same code.\nKEY = 'secret'\nWIDTH = 4\n")
    assert "have finished already" in command(*words, "seed=0").stdout
    Path("sizes.py").write_text("KEY = 'other'\nWIDTH = 4\n")
    again = command(*words, "seed=0")
    assert (again.returncode, "other code in sizes" in again.stderr) == (2, True)


def test_a_stored_config_imports_only_what_the_user_has_run_or_trusts(own_agent, monkeypatch):
    Path("elsewhere").mkdir()
    for name in (own_agent, "this:Anything", "pip.__main__:Anything"):
        with pytest.raises(InputError, match="not started a run with that code"):
            refuse_untrusted_code("elsewhere", name)
    remember_as_trusted(own_agent)
    monkeypatch.setenv("PURERL_TRUST", "this")
    refuse_untrusted_code("elsewhere", own_agent, "this:Anything", "gymnasium.wrappers:TimeLimit")
    assert "this" not in sys.modules


def test_the_cache_is_private_and_bounded(monkeypatch):
    (folder := Path("cache")).mkdir()
    folder.chmod(0o777)
    (folder / "planted").touch()
    assert cache.make_private(folder)
    assert (folder.stat().st_mode & 0o777, list(folder.iterdir())) == (0o700, [])
    for age in range(5):
        (folder / str(age)).write_bytes(bytes(10))
        os.utime(folder / str(age), (99 - age, 99 - age))
    monkeypatch.setattr(cache, "MOST_BYTES", 25)
    cache.trim(folder)
    assert sorted(file.name for file in folder.iterdir()) == ["0", "1"]
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert not cache.make_private(folder)


def test_a_disk_too_small_for_three_replays_is_known_before_training(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=60_000)  # two of this replay
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"3 copies of the replay.*checkpoint\.replay=false"):
        small(out="run")
    assert not Path("run").exists()


def test_too_many_environments_for_evaluation_are_refused():
    with pytest.raises(InputError, match=r"Lower eval\.num_envs"):
        tiny(ENV, eval={"num_envs": 10**9, "final_episodes": 10**9})


@pytest.mark.long
def test_a_nan_is_an_error_in_acting_and_beneath_a_dead_unit():
    agent = purerl.DQN(widths=[8, 8], layer_norm=False, warmup=0, capacity=99)
    run = tiny(ENV, algorithm=agent, agent={}, out="run")
    for use in (run.act, run.values):
        with pytest.raises(InputError, match="Row 1 of the observations has a NaN"):
            use([[0, 0, 0, 0], [0, np.nan, 0, 0]])
    trainer = purerl.Trainer(agent, env := purerl.envs.make(ENV, 2))
    state = trainer.init(KEY)
    params = jax.tree.map(np.array, state.train.params)
    params["params"]["torso"]["Dense_0"]["bias"][0] = -1e9
    params["params"]["torso"]["Dense_1"]["kernel"][0, 0] = np.nan
    broken = state.train.with_params(params)
    with pytest.raises(RunError, match="NaN or infinite"):
        trainer.check(trainer.step(state.replace(train=broken))[0])
    with pytest.raises(RunError, match="NaN or infinite"):
        purerl.evaluate(agent, broken, env, KEY, 1)


def test_a_character_that_the_output_cannot_encode_is_spelt_out(monkeypatch):
    with Path("log").open("w", encoding="cp1252") as log:
        monkeypatch.setattr(sys, "stdout", log)
        tiny(ENV, agent={"widths": [4], "gamma": 0.3}, progress=True)
    assert r"\u03b3" in Path("log").read_text("cp1252")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert command("presets", "pqn-pong").returncode == 0
