"""Offline agents, data beside a replay buffer, and the ways from a run to data and back."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree

import purerl
from purerl import BC, IQL, InputError, ReBRAC
from purerl.agents.base import algorithms
from purerl.agents.offline import LoggedBatch
from purerl.agents.state import weights
from tests.helpers import KEY, invoke

QUIET = {"progress": False, "eval": {"final_episodes": 10, "episodes": 2}}


def corridor(continuous, name="log.npz", episodes=300):
    """Two steps. The first pays nothing, and a positive action leads to 1 in place of 0.2."""
    random = np.random.default_rng(0)
    action = (
        random.uniform(-1, 1, (episodes, 2)) if continuous else random.random((episodes, 2)) > 0.7
    )
    good, zero = action[:, 0] > 0, np.zeros(episodes)
    np.savez(
        name,
        observations=np.eye(3)[np.column_stack([zero, 1 + good]).astype(int).ravel()],
        actions=action.ravel(),
        rewards=np.column_stack([zero, np.where(good, 1, 0.2)]).ravel(),
        terminals=np.tile([0, 1], episodes),
        timeouts=np.zeros(2 * episodes),
    )
    return name


def fitted(agent, data, rounds=150):
    trainer = purerl.Trainer(agent.absolute(10 * rounds), data=purerl.read_data(data))
    return trainer.agent, trainer.step(trainer.init(KEY), rounds)[0].train


def test_cloning_learns_the_logged_frequencies():
    agent, state = fitted(BC(widths=[8], learning_rate=0.01), corridor(False), 30)
    chances = jax.nn.softmax(agent.policy(state.params, state.spec, np.eye(3)).logits)
    np.testing.assert_allclose(chances[0], [0.7, 0.3], atol=0.06)


@pytest.mark.long
@pytest.mark.parametrize(("kind", "continuous"), [(IQL, False), (IQL, True), (ReBRAC, True)])
def test_a_critic_finds_the_delayed_reward_that_most_of_the_data_misses(kind, continuous):
    agent, state = fitted(kind(widths=[32, 32], gamma=0.5, tau=0.05), corridor(continuous))
    assert agent.act(state, np.eye(3), KEY, None, "greedy")[0].ravel()[0] > 0.2
    np.testing.assert_allclose(agent.values(state, np.eye(3)), [0.5, 0.2, 1], atol=0.05)


def constant(state, **outputs):
    """The state with no weights, and these biases in the output layers of the networks named."""

    def value(path, array):
        names = [getattr(part, "key", "") for part in path]
        return array * 0 + (outputs.get(names[1], 0) if names[-1] == "bias" else 0)

    return state.with_params(jax.tree.map_with_path(value, state.params))


def test_the_losses_have_their_known_values():
    spec = purerl.envs.make("Pendulum-v1").spec
    obs, ones = np.zeros((2, 3), np.float32), np.ones(2, np.float32)
    action = np.float32([[0.5], [-0.5]])
    batch = LoggedBatch(obs, action, ones / 10, ones / 2, obs, 2 * action, np.array([True, False]))
    # With no rewards seen their unit is 0.1, so these are 1.
    iql = IQL(widths=[], expectile=0.9).without_task_defaults()
    state = constant(iql.init(KEY, spec), critics_0=3, critics_1=5, value=4)
    found = iql.loss(state.params, state, batch)[1]
    assert found["expectile_loss"] == pytest.approx(0.1 * (3 - 4) ** 2)
    assert found["value_loss"] == pytest.approx(((3 - 3) ** 2 + (3 - 5) ** 2) / 2)
    assert found["policy_loss"] == pytest.approx(0.5**2 / 2 + np.log(2 * np.pi) / 2)

    penalties = {"actor_penalty": 2, "critic_penalty": 0.2, "target_noise": 0, "policy_delay": 1}
    rebrac = ReBRAC(widths=[], **penalties).without_task_defaults()
    state = constant(rebrac.init(KEY, spec), critics_0=4, critics_1=6)
    found = rebrac.loss(state.params, state, batch)[1]
    targets = 1 + 0.5 * (4 - np.array([2, 0]))  # only the first row has a next action
    assert found["value_loss"] == pytest.approx(
        ((targets - 4) ** 2 + (targets - 6) ** 2).mean() / 2
    )
    assert found["policy_loss"] == pytest.approx(2 * 0.5**2 - 1)


@pytest.mark.long
@pytest.mark.parametrize("name", ["bc", "iql", "rebrac"])
def test_with_no_simulator_a_run_has_a_held_out_loss_and_never_a_return(name):
    keys = {"data": corridor(True), "steps": 200, "agent.widths": [8], "progress": False}
    whole = purerl.train(name, **keys)
    assert whole.summary["return_mean"] is None
    assert whole.summary["updates"] == 200
    assert np.isfinite(whole.summary["held_out_loss"])
    assert {"loss", "held_out_loss"} <= whole.history.keys()
    assert not [key for key in whole.history if "return" in key]
    with pytest.raises(InputError, match="no simulator"):
        whole.evaluate()

    half = purerl.train(name, **keys, callbacks=lambda row: row["steps"] >= 100)
    assert not list(half.path.glob("checkpoints/*/replay/**/*.npy"))
    chex.assert_trees_all_equal(purerl.resume(half.path, progress=False).state, whole.state)
    corridor(True, episodes=301)
    with pytest.raises(InputError, match=r"has changed since|was trained on"):
        purerl.resume(half.path, steps=300)

    Path("log.npz").unlink()  # a policy does not need its data
    exported = purerl.load(whole.export("policy.npz"))
    np.testing.assert_array_equal(exported.act(np.eye(3)), purerl.load(whole.path).act(np.eye(3)))
    whole.export("policy.onnx")
    invoke("report", whole.path)


@pytest.mark.long
@pytest.mark.parametrize("kind", [kind for kind in algorithms().values() if kind.offline])
def test_every_offline_agent_trains_under_jit_and_vmap(kind):
    data = purerl.read_data(corridor(True))

    def change(key, rate):
        trainer = purerl.Trainer(kind(widths=[8], learning_rate=rate).absolute(100), data=data)
        start = trainer.init(key)
        before, after = (weights(each.train) for each in (start, trainer.step(start, 2)[0]))
        return ravel_pytree(after)[0] - ravel_pytree(before)[0]

    keys = jnp.stack([KEY, KEY, jax.random.key(1), KEY])
    one, same, other, still = jax.jit(jax.vmap(change))(keys, jnp.array([0.01, 0.01, 0.01, 0]))
    np.testing.assert_allclose(one, same, atol=1e-6)
    assert np.abs(one - other).max() > 1e-4
    np.testing.assert_allclose(still, 0, atol=1e-6)


@pytest.mark.long
def test_minutes_need_no_simulator():
    run = purerl.Run(BC(widths=[4]), data=corridor(False), minutes=5, progress=False)
    assert run.config["eval"]["every"] == 0
    assert "fill minutes=5" in (run.path / "reasons.txt").read_text()


@pytest.mark.long
def test_offline_runs_can_be_swept_and_compared():
    invoke("sweep", "bc", f"data={corridor(False)}", "steps=50", "seed=0,1", "--out", "runs")
    with pytest.raises(InputError, match="--by=-held_out_loss"):
        invoke("compare", "runs")
    assert "held_out_loss" in invoke("compare", "runs", "--by=-held_out_loss")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bc env=CartPole-v1", "data: is missing"),
        ("dqn data=log.npz", "env: is missing"),
        ("rebrac data=log.npz", "needs continuous actions"),
        ("bc data=log.npz num_envs=4", "trains without acting"),
        ("bc data=log.npz eval.every=5", "needs a simulator"),
        ("auto data=log.npz", "auto has to play it"),
        ("bc data=absent.csv", "there is no file"),
        ("dqn env=CartPole-v1 agent.data_share=0.2", "there is no data"),
    ],
)
def test_what_cannot_work_is_refused(line, message):
    corridor(False)
    with pytest.raises(InputError, match=message):
        invoke("train", *line.split())
    assert not Path("runs").exists()


def marked_data():
    rows = {"obs_0": 7.0, "obs_1": 0, "obs_2": 0, "obs_3": 0, "action": 1, "reward": 5.0}
    pd.DataFrame(rows | {"terminated": [1] * 20, "truncated": 0}).to_csv("log.csv", index=False)
    return "log.csv"


@pytest.mark.long
def test_a_share_of_each_batch_is_from_the_data_and_has_no_priority():
    env = purerl.envs.make("purerl/CartPole-v1", 2)
    data = purerl.read_data(marked_data(), env)
    agent = purerl.DQN(widths=[4], warmup=8, batch_size=8, data_share=0.25, prioritized=True)
    trainer = purerl.Trainer(agent, env, data=data)
    state, _ = trainer.step(trainer.init(KEY), 4)
    batch = trainer.agent.sample(state.train, state.replay, KEY)
    assert (
        (batch.obs[:, 0] == 7).tolist() == (batch.reward == 5).tolist() == [True] * 2 + [False] * 6
    )
    assert batch.valid.all()
    later = trainer.agent.reprioritize(state.replay, batch, np.float32([99] * 2 + [0] * 6))
    assert later.priorities.largest < 99
    with pytest.raises(InputError, match="no replay buffer"):
        purerl.Trainer(purerl.PPO(), env, data=data)


@pytest.mark.long
def test_a_run_with_data_beside_its_buffer_resumes_exactly():
    keys = {"env": "purerl/CartPole-v1", "data": marked_data(), "steps": 640, **QUIET}
    keys |= {"agent": {"widths": [4], "warmup": 64}}
    whole = purerl.train("dqn", **keys)
    half = purerl.train("dqn", **keys, callbacks=lambda row: row["steps"] >= 320)
    chex.assert_trees_all_equal(purerl.resume(half.path, progress=False).state, whole.state)


@pytest.mark.long
def test_a_recording_has_the_unclipped_rewards():
    clip = {"gymnasium.wrappers:ClipReward": {"min_reward": -0.01, "max_reward": 0}}
    result = purerl.Run("a2c", "Pendulum-v1", wrappers=[clip], **QUIET).record("log", 1)
    (episode,) = minari.MinariDataset("log/data")
    cos, sin, speed = episode.observations[:-1].T
    cost = np.arctan2(sin, cos) ** 2 + speed**2 / 10 + episode.actions[:, 0] ** 2 / 1000
    np.testing.assert_allclose(episode.rewards, -cost, atol=1e-3)
    assert result["return_mean"] == pytest.approx(-cost.sum(), rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("env", ["CartPole-v1", "Hopper-v3", "MiniGrid-Empty-5x5-v0"])
def test_minari_opens_a_recording_which_reads_back(env, monkeypatch):
    run = purerl.train("a2c", env=env, steps=1, out="run", agent={"eval_policy": "greedy"}, **QUIET)
    result = run.record("mine-v0", 3, explore=True)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    dataset = minari.load_dataset("mine-v0")
    assert (len(dataset), dataset.total_steps) == (3, result["steps"])
    assert np.mean([each.rewards.sum() for each in dataset]) == pytest.approx(result["return_mean"])
    assert dataset[0].terminations[-1] != dataset[0].truncations[-1]
    assert purerl.read_data("mine-v0", env).trained_on.sum() == result["steps"]
    with pytest.raises(InputError, match="exists already"):
        invoke("record", "run", "--episodes", 1, "--out", "mine-v0")

    invoke("record", "run", "--episodes", 1, "--out", "greedy")
    (episode,) = minari.MinariDataset("greedy/data")
    before = jax.tree.map(lambda rows: rows[:-1], episode.observations)
    np.testing.assert_allclose(run.act(before), episode.actions, atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize(
    ("offline", "online", "env"),
    [
        ("bc", "ppo", "CartPole-v1"),
        ("iql", "ppo", "Pendulum-v1"),
        ("bc", "sac", "Pendulum-v1"),
        ("rebrac", "td3", "Pendulum-v1"),
        ("bc", "iql", "Pendulum-v1"),
    ],
)
def test_an_offline_policy_goes_on_unchanged_in_another_agent(offline, online, env):
    purerl.train("a2c", env=env, steps=1, **QUIET).record("data", 5, explore=True)
    cloned = purerl.train(offline, data="data", steps=50, agent={"widths": [8]}, progress=False)
    obs = np.random.default_rng(0).normal(size=(50, *cloned.state.spec.obs_shape))
    more = {"data": "data"} if online == "iql" else {}
    run = purerl.Run(online, env, init_from=cloned.path, **more, **QUIET)
    np.testing.assert_allclose(run.act(obs), cloned.act(obs), atol=1e-5)
    assert cloned.evaluate(2, env=env)["episodes"] == 2
    if online != "iql":  # the values learn first, while the policy waits
        start = run.state
        run.fit(steps=5_120)
        pairs = zip(*map(jax.tree.leaves_with_path, (start.params, run.state.params)), strict=True)
        moved = {jax.tree_util.keystr(a[0]) for a, b in pairs if (a[1] != b[1]).any()}
        assert any("value" in name for name in moved)
        assert not [x for x in moved if "params']['torso" in x or "'head'" in x or "'policy'" in x]


@pytest.mark.parametrize("kind", [purerl.PPO, purerl.SAC])
@pytest.mark.long
def test_an_anchor_holds_the_policy_that_a_run_started_with(kind):
    env, drifts = purerl.envs.make("Pendulum-v1", 4), []
    size = {"warmup": 64, "rollout_length": 16} if kind is purerl.SAC else {"batch_size": 32}
    for weight in (0.0, 100.0):
        agent = kind(widths=[8], anchor_weight=weight, normalize_obs=False, **size)
        trainer = purerl.Trainer(agent, env)
        state, _ = trainer.step(trainer.init(jax.random.key(0)), rounds=8)
        drifts.append(trainer.step(state)[1]["anchor_drift"])
    assert 0 < 5 * drifts[1] < drifts[0]


@pytest.mark.long
def test_a_train_state_of_ones_own_becomes_a_run():
    trainer = purerl.Trainer(
        purerl.PPO(widths=[8]), env := purerl.envs.make("purerl/CartPole-v1", 8)
    )
    state = trainer.step(trainer.init(KEY), 2)[0]
    run = purerl.run_from_state(trainer.agent, state.train, env, out="run", **QUIET)
    loaded = purerl.load("run").state
    chex.assert_trees_all_equal(loaded, state.train.replace(episodes=loaded.episodes))
    assert run.evaluate()["return_mean"] == run.summary["return_mean"]
    assert purerl.resume("run", steps=1_536, progress=False).history["steps"].tolist() == [
        1_024,
        1_536,
    ]
    for agent, given, message in (
        (trainer.agent, state, "Pass its field train"),
        (purerl.PPO(widths=[9]), state.train, "does not fit this agent"),
        (trainer.agent.replace(normalize_obs=False), state.train, "has no params-obs_moments"),
    ):
        with pytest.raises(InputError, match=message):
            purerl.run_from_state(agent, given, env, out="other")
    assert not Path("other").exists()
