import json
import re
from pathlib import Path

import chex
import flax.linen as nn
import gymnasium
import numpy as np
import optax
import pytest

import purerl
from purerl.agents.state import obs_moments
from purerl.run import session
from purerl.store.folder import RunFolder
from tests.counters import Counter
from tests.helpers import SMALL, contents, logs, small, tiny


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return small(out=tmp_path_factory.mktemp("runs") / "a run")


def test_the_folder_tells_the_whole_run(run):
    summary, rows = run.summary, logs(run)
    assert (summary["format"], summary["steps"], summary["episodes"]) == (5, 2048, 7)
    assert summary["seconds"] > summary["compile_seconds"] >= 0
    assert [row["steps"] for row in rows] == list(range(64, 2049, 64))
    assert [row["steps"] for row in rows if "eval_return_mean" in row] == [704, 1408, 2048]
    assert ["loss" in row for row in rows[:3]] == [False, False, True]
    episodes = RunFolder(run.path).read_episodes()
    assert episodes["episode"].tolist() == list(range(1, summary["train_episodes"] + 1))
    assert rows[-1]["return_mean"] == pytest.approx(episodes["return"][-100:].mean())
    assert (run.path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_a_loaded_run_acts_and_scores_as_the_trained_one(run):
    loaded, obs = purerl.load(run.path), np.random.default_rng(0).normal(size=(5, 4))
    np.testing.assert_array_equal(loaded.values(obs), run.values(obs))
    np.testing.assert_array_equal(loaded.act(obs), run.values(obs).argmax(axis=1))
    assert loaded.evaluate().items() <= run.summary.items()
    assert loaded.evaluate(3, seed=5)["episodes"] == 3
    assert purerl.load(run.path, checkpoint="latest").state.steps == 2048
    real = gymnasium.make("CartPole-v1")
    assert real.step(loaded.act(real.reset()[0][None])[0])[1] == 1


def test_misuse_of_a_run_is_explained(run):
    with pytest.raises(purerl.InputError, match=r"\[B, 4\], not \(4,\).*obs\[None\]"):
        run.act(np.zeros(4))
    with pytest.raises(purerl.InputError, match="trained on"):
        run.evaluate(env="Acrobot-v1")
    with pytest.raises(purerl.InputError, match="not a run folder"):
        purerl.load("nowhere")


def test_a_saved_config_repeats_the_run_after_defaults_and_chunks_change(run, monkeypatch):
    changed = {"steps": 9, "num_envs": 3, "agent": {"gamma": 0.1, "widths": [99], "tau": 0.1}}
    monkeypatch.setattr(purerl.DQN, "task_defaults", {"vector": changed})
    monkeypatch.setattr(session, "_CHUNK_SECONDS", 0)
    assert purerl.load(run.path).config == run.config
    again = purerl.train(run.path / "config.yaml", progress=False)
    chex.assert_trees_all_equal(again.state, run.state)
    assert logs(again) == logs(run)


def test_a_folder_that_holds_a_run_is_left_alone(run):
    before = contents(run.path)
    with pytest.raises(purerl.InputError, match="already holds a run"):
        small(out=run.path, seed=3)
    assert contents(run.path) == before


@pytest.mark.long
def test_a_failed_run_gives_up_its_folder_only_if_it_never_took_a_step():
    for out, at in (("at once", 0), ("later", 20)):
        with pytest.raises(purerl.RunError, match="the sensor fell off"):
            small(Counter, out=out, env_options={"fault": "raise", "at": at})
    with pytest.raises(purerl.InputError, match="already holds a run"):
        small(Counter, out="later")
    mended = small(Counter, out="at once")
    assert (mended.summary["stopped_by"], logs(mended)[0]["steps"]) == ("steps", 64)
    assert purerl.load("at once", env=Counter).config["env_options"] == {}


@pytest.mark.parametrize(
    ("stop", "steps"),
    [({"episodes": 17}, 192), ({"return_mean": 5, "window": 9}, 128), ({"eval_return": 5}, 704)],
)
def test_reasons_to_stop(stop, steps):
    summary = small(Counter, stop=stop).summary
    assert (summary["stopped_by"], summary["steps"]) == (next(iter(stop)), steps)


@pytest.mark.long
def test_a_nan_stops_the_run_and_keeps_the_last_good_state():
    with pytest.raises(purerl.RunError, match="reward at step 952"):
        small(Counter, env_options={"fault": "reward", "at": 100}, out="run")
    assert json.loads(Path("run/summary.json").read_text())["stopped_by"] == "error"
    assert purerl.load("run").state.steps == 704
    assert purerl.load("run", checkpoint="latest").state.steps == 896


@pytest.mark.long
def test_a_run_with_python_objects_loads_as_far_as_it_can():
    agent = purerl.DQN(optimizer=optax.lion, epsilon=lambda step: 1 / (1 + step), capacity=500)
    run, obs = small(Counter, agent=agent, steps=128), np.ones((1, 2))
    loaded = purerl.load(run.path)
    np.testing.assert_array_equal(loaded.values(obs), run.values(obs))
    np.testing.assert_array_equal(loaded.act(obs), run.act(obs))
    with pytest.raises(purerl.InputError, match="Python object Counter"):
        loaded.evaluate()
    with pytest.raises(purerl.InputError, match=r"agent\.optimizer: was the Python object lion"):
        purerl.train(run.path / "config.yaml", env=Counter)
    assert purerl.load(run.path, env=Counter).evaluate()["return_mean"] == 5


def test_a_module_of_ones_own_has_to_be_passed_again():
    agent = purerl.DQN(network=nn.Dense(2), capacity=500)
    run = small(agent=agent, steps=128)
    with pytest.raises(purerl.InputError, match="Python object Dense"):
        purerl.load(run.path)
    chex.assert_trees_all_equal(purerl.load(run.path, agent=agent).state, run.state)


@pytest.mark.long
def test_normalisers_are_saved_and_evaluation_leaves_them_alone():
    settings = {"agent": {"widths": [8]}, "steps": 4096, "eval": {"every": 0, "final_episodes": 2}}
    settings["num_envs"] = 32  # no episode ends, so every step is a row
    plain = purerl.train("ppo", env="Pendulum-v1", progress=False, **settings)
    settings["eval"] |= {"every": 2048, "checkpoint": "latest"}
    evaluated = purerl.train("ppo", env="Pendulum-v1", progress=False, **settings)
    chex.assert_trees_all_equal(evaluated.state, plain.state)
    assert obs_moments(plain.state).rows == 4096

    loaded, obs = purerl.load(plain.path), np.random.default_rng(0).normal(size=(5, 3))
    mean = plain.agent.policy(plain.state, obs)[0].mean
    np.testing.assert_allclose(loaded.act(obs), 2 * mean, atol=1e-6)
    assert loaded.values(obs).shape == (5,)


def test_an_exported_policy_acts_and_scores_as_its_run(run):
    policy, obs = (
        purerl.load(run.export("policy.npz")),
        np.random.default_rng(0).normal(size=(5, 4)),
    )
    np.testing.assert_array_equal(policy.values(obs), run.values(obs))
    assert policy.evaluate().items() <= run.summary.items()
    assert not [name for name in np.load("policy.npz") if name.startswith(("opt", "target"))]
    rounded = purerl.load(run.export("half.npz", half=True)).values(obs)
    assert 0 < np.abs(rounded - run.values(obs)).max() < 0.02
    with pytest.raises(purerl.InputError, match=r"exported policy.*init_from"):
        policy.fit(10)


def test_loading_never_unpickles(run):
    class Trap:
        def __reduce__(self):
            return Path("sprung").touch, ()

    arrays = dict(np.load(run.export("policy.npz")))
    np.savez("trap.npz", **arrays | {"steps": np.array(Trap(), object)})
    with pytest.raises(purerl.InputError, match="not a purerl policy"):
        purerl.load("trap.npz")
    assert not Path("sprung").exists()


@pytest.mark.parametrize("exported", [False, True])
def test_a_new_run_starts_from_anothers_parameters(run, exported):
    source = run.export("policy.npz") if exported else run.path
    state = purerl.Run("dqn", "CartPole-v1", agent={"widths": [8]}, init_from=source).state
    chex.assert_trees_all_equal(state.params, state.target_params, run.state.params)
    assert (state.steps, state.updates) == (0, 0)


@pytest.mark.long
def test_the_network_of_the_run_started_from_replaces_todays_default_one():
    earlier = tiny(
        "CartPole-v1",
        algorithm="dqn",
        agent=purerl.DQN(widths=[3], capacity=99).without_task_defaults(),
    )
    agent = purerl.Run("dqn", "CartPole-v1", init_from=earlier.path).agent
    assert (agent.widths, agent.normalize_obs, agent.dueling) == ((3,), False, False)
    assert agent.double_q


def test_a_runs_config_from_before_a_setting_repeats_the_run_without_it(run):
    text = (run.path / "config.yaml").read_text()
    Path("copy.yaml").write_text(re.sub(r"  (normalize_obs|noise_span): .*\n", "", text))
    agent = purerl.Run("copy.yaml").agent
    assert (run.agent.normalize_obs, agent.normalize_obs, agent.noise_span) == (True, False, 1)


def test_parameters_that_do_not_fit_are_refused_before_anything_is_written(run):
    with pytest.raises(purerl.InputError, match=r"does not fit this agent.*\(8, 2\).*\(9, 2\)"):
        purerl.Run("dqn", "CartPole-v1", agent={"widths": [9]}, init_from=run.path)
    assert not Path("runs").exists()


@pytest.mark.long
def test_act_is_greedy_unless_the_evaluations_policy_is_asked_for():
    run = small(steps=200, agent=SMALL["agent"] | {"eval_epsilon": 0.5})
    obs = np.zeros((400, 4))
    greedy, first, second = run.act(obs), run.act(obs, mode="eval"), run.act(obs, mode="eval")
    assert len(set(greedy)) == 1
    assert (first != greedy).mean() == pytest.approx(0.25, abs=0.07)
    assert (first != second).any()
    np.testing.assert_array_equal(purerl.load(run.path).act(obs, mode="eval"), first)
    with pytest.raises(purerl.InputError, match="Unknown mode 'evaluation'"):
        run.act(obs, mode="evaluation")
