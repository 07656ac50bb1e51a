import shutil
import signal
from pathlib import Path

import chex
import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

import purerl
from tests.counters import Counter
from tests.helpers import contents

AGENT = purerl.DQN(widths=[8], warmup=64, capacity=500, epsilon=lambda step: jnp.exp(-step / 500))
QUICK = {"eval": {"every": 256, "episodes": 2, "final_episodes": 2}, "log_every": 64}


def new(env="purerl/CartPole-v1", agent=AGENT, **keys):
    return purerl.Run(agent, env, progress=False, **QUICK | keys)


def latest(run):
    return purerl.load(run.path, checkpoint="latest", agent=run.agent).state


@pytest.mark.parametrize("env", ["purerl/CartPole-v1", "CartPole-v1"])
@pytest.mark.long
def test_fits_add_up_whatever_interrupts_them(env, compilations):
    whole, parts = new(env).fit(768), new(env).fit(256)
    compilations.clear()
    with pytest.raises(KeyboardInterrupt):
        parts.fit(512, callbacks=lambda row: row["steps"] == 384 and signal.raise_signal(2))
    assert not compilations
    assert parts.act(np.zeros((3, 4))).shape == (3,)
    chex.assert_trees_all_equal(latest(parts.fit()), latest(whole))
    np.testing.assert_allclose(
        parts.history["epsilon"], np.exp(-np.arange(64, 769, 64) / 500), 1e-6
    )


@pytest.mark.long
def test_reset_starts_over_and_keeps_the_old_folder():
    run = new(out="run").fit(128, reset=True)
    first, before = latest(run), contents("run")
    assert run.fit(128, reset=True).path.name == "run-2"
    chex.assert_trees_all_equal(latest(run), first)
    assert contents("run") == before


@pytest.mark.long
def test_episodes_with_a_time_limit_in_an_environment_object():
    env = Counter(length=50)
    run = new(env, num_envs=1).fit(episodes=2)
    run.fit(episodes=3, max_episode_steps=7)
    assert run.history.episodes["length"].tolist() == [50, 50, 7, 7, 7]
    assert (run.summary["stopped_by"], run.summary["return_mean"]) == ("episodes", 7)
    assert run.summary["checkpoint_steps"] == run.summary["steps"]  # the best was scored anew
    assert run.fit(steps=20).summary["stopped_by"] == "steps"
    assert env.calls == 0


@pytest.mark.long
def test_other_environment_objects():
    batch = purerl.envs.make("CartPole-v1", 4, max_episode_steps=9)
    assert [new(batch).config[key] for key in ("num_envs", "max_episode_steps")] == [4, 9]
    run = new(gymnasium.make("CartPole-v1"))
    assert repr(run).startswith("<Run of DQN on CartPole-v1 at step 0 in runs/dqn-")
    assert run.values(np.zeros((3, 4))).shape == (3, 2)


@pytest.mark.long
def test_callbacks_get_each_row_and_only_true_stops_the_run():
    run, rows, seen = new(), [], []
    callbacks = [rows.append, len, lambda row: (row, np.ones(2) > 0)]
    callbacks += [lambda _: seen.append(int(run.state.steps))]
    run.fit(10_000, callbacks=[*callbacks, lambda row: np.int32(row["steps"]) >= 320])
    assert [row["steps"] for row in rows] == seen == run.history["steps"].tolist()
    assert (run.summary["stopped_by"], run.summary["steps"]) == ("callback", 320)
    assert run.history["loss"][-1] == rows[-1]["loss"]
    assert np.isfinite(run.history["eval_return_mean"]).tolist() == [False] * 3 + [True] * 2


@pytest.mark.long
def test_a_callback_that_fails_costs_nothing():
    run = new()
    with pytest.raises(FileNotFoundError):
        run.fit(256, callbacks=lambda row: row["steps"] == 128 and Path("nowhere").read_text())
    assert run.state.steps == 128
    assert run.fit().history["steps"].tolist() == [64, 128, 192, 256]


@pytest.mark.long
def test_a_fit_goes_on_from_what_another_has_trained_in_the_folder():
    run = new().fit(64)
    purerl.resume(run.path, steps=128, agent=AGENT.replace(learning_rate=0.25), progress=False)
    assert run.fit(64).history["steps"].tolist() == [64, 128, 192]
    assert (run.agent.learning_rate, run.agent.epsilon) == (0.25, AGENT.epsilon)
    with pytest.raises(purerl.InputError, match=r"agent\.gamma: was 0\.99"):
        purerl.load(run.path, agent=AGENT.replace(gamma=0.5)).fit(64)
    shutil.rmtree(run.path / "checkpoints")
    assert run.fit(64).summary["steps"] == 256


def test_a_fit_with_no_length_ends_where_the_run_was_made_to():
    run = new(steps=256).fit(episodes=1)
    assert run.fit().summary["steps"] == 256
    with pytest.raises(purerl.InputError, match="has finished"):
        run.fit()


def test_bad_arguments_are_named():
    run = new()
    for call, message in [
        (lambda: run.fit(0), "steps: should be greater than or equal to 1"),
        (lambda: run.fit(episodes=2.5), "episodes: should be a valid integer"),
        (lambda: run.fit(9, callbacks="print"), "callbacks should be functions"),
        (lambda: run.plot("time"), "plot takes other runs"),
        (lambda: run.plot(x="tim"), "Did you mean 'time'"),
        (lambda: run.play("clip.avi"), r"should end in \.mp4 or \.gif"),
        (lambda: run.evaluate(snapshot_every=5), "for Atari games"),
        (lambda: new(render=True), "no screen"),
        (lambda: new(Counter, eval={"video": True}), "cannot be drawn"),
    ]:
        with pytest.raises(purerl.InputError, match=message):
            call()
