"""Each format, and each way of saving a table, gives the same dataset or names the cause."""

import dataclasses
from pathlib import Path

import chex
import gymnasium
import minari
import numpy as np
import pandas as pd
import pytest

import purerl
from purerl import InputError
from purerl.data import steps
from tests.helpers import invoke


def logged(env="Pendulum-v1", episodes=6, limit=60):
    """Random play as a table, in which each step is a row."""
    env, rows = gymnasium.make(env, max_episode_steps=limit), []
    env.action_space.seed(0)
    for episode in range(episodes):
        obs, ended, step = env.reset(seed=episode)[0], False, 0
        while not ended:
            following, reward, terminated, truncated, _ = env.step(
                action := env.action_space.sample()
            )
            row = {"episode": episode, "step": step} | {f"obs_{i}": x for i, x in enumerate(obs)}
            row |= {"action": np.ravel(action)[0], "reward": np.float32(reward)}
            row |= {"terminated": terminated, "truncated": truncated}
            rows.append(row | {f"next_obs_{i}": x for i, x in enumerate(following)})
            obs, ended, step = following, terminated or truncated, step + 1
    return pd.DataFrame(rows)


TABLE = logged()
BARE = TABLE.filter(regex="^(obs|action|reward|term|trunc)")


def read(table, env="Pendulum-v1", **options):
    table.to_csv("log.csv", index=False)
    return purerl.read_data("log.csv", env, **options)


def assert_same(one, other):
    chex.assert_trees_all_close(*(dataclasses.replace(x, name="") for x in (one, other)), atol=1e-6)


def findings(table, env="Pendulum-v1"):
    table.to_csv("log.csv", index=False)
    diagnosis = purerl.check.data("log.csv", env, raises=False)
    return {each.id: each.evidence for each in diagnosis.findings}


def test_rows_become_time_steps_and_only_a_real_end_stops_the_bootstrap():
    table = pd.DataFrame(
        {"obs": [1, 2, 3, 4, 5], "action": [0.5, 1, 0, 1, 0], "reward": [1, 2, 3, 4, 5]}
    )
    table = table.assign(terminated=[0, 1, 0, 0, 0], truncated=[0, 0, 0, 0, 1])
    data = read(table, None, held_out=0)
    replay = purerl.replay.Replay.of(data, data.spec)
    batch = replay.get(np.flatnonzero(data.trained_on), gamma=0.5)
    # The truncated episode's last row has no next observation, and so is no transition.
    assert batch.obs.ravel().tolist() == batch.reward.tolist() == [1, 2, 3, 4]
    assert batch.discount.tolist() == [0.5, 0, 0.5, 0.5]
    assert batch.next_obs.ravel()[np.array([0, 2, 3])].tolist() == [2, 4, 5]
    assert data.spec.to_env(batch.action).ravel().tolist() == [0.5, 1, 0, 1]


def test_every_format_gives_the_same(monkeypatch):
    wanted = read(TABLE)
    assert repr(wanted) == "<360 steps in 6 episodes from log.csv>"
    obs, following = (TABLE.filter(regex=name).to_numpy() for name in ("^obs", "^next"))
    np.savez(
        "log.npz",
        **{"observations": obs, "next_observations": following, "actions": TABLE[["action"]]},
        **{"rewards": TABLE.reward, "terminals": TABLE.terminated, "timeouts": TABLE.truncated},
    )
    cuts = np.arange(1, 7) * 60
    np.savez(
        "imitation.npz",
        **{"obs": np.insert(obs, cuts, following[cuts - 1], axis=0), "acts": TABLE[["action"]]},
        **{"rews": TABLE.reward, "indices": cuts[:-1], "terminal": np.zeros(6, bool)},
    )
    TABLE.to_parquet("log.parquet")
    vectors = TABLE.filter(regex="^(?!obs|next)").assign(
        state=list(obs), next_state=list(following)
    )
    vectors.to_parquet("vectors.parquet")

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    for kind in ("hdf5", "arrow"):
        env = minari.DataCollector(
            gymnasium.make("Pendulum-v1", max_episode_steps=60), data_format=kind
        )
        for episode, rows in TABLE.groupby("episode"):
            env.reset(seed=episode)
            for action in rows.action:
                env.step(np.float32([action]))
        with pytest.warns(UserWarning, match="None"):
            env.create_dataset(f"{kind}-v0")
    for name in (
        "log.npz",
        "imitation.npz",
        "log.parquet",
        "vectors.parquet",
        "hdf5-v0",
        "arrow-v0/data",
    ):
        found = purerl.read_data(name, "Pendulum-v1")
        assert_same(
            *(dataclasses.replace(x, action=x.action * ~x.last[:, None]) for x in (found, wanted))
        )
    for name, option in (("hdf5-v0", "action_low"), ("imitation.npz", "reward")):
        with pytest.raises(InputError, match=f"{option} has no effect"):
            purerl.read_data(name, **{option: "rews" if option == "reward" else -5})


SAVED = {
    "German Excel": lambda t: (
        t.replace({True: "WAHR", False: "FALSCH"})
        .to_csv(sep=";", decimal=",", index=False)
        .encode("utf-8-sig")
    ),
    "Unicode text": lambda t: t.to_csv(sep="\t", index=False, lineterminator="\r\n").encode(
        "utf-16"
    ),
    "an index and quotes": lambda t: t.to_csv(quoting=1).encode(),
    "a comment and blank lines": lambda t: f"# rig 4\n\n{t.to_csv(index=False)}\n,,,\n".encode(),
    "shuffled rows and columns": lambda t: (
        t.sample(frac=1, random_state=0).iloc[:, ::-1].to_csv(index=False).encode()
    ),
    "newest first, with no episode": lambda t: (
        t[::-1].drop(columns="episode").to_csv(index=False).encode()
    ),
    "newest first, with a clock": lambda t: (
        t.assign(t=t.index / 10)[::-1].drop(columns=["episode", "step"]).to_csv().encode()
    ),
    "the logging policy's odds": lambda t: t.assign(action_log_prob=-1).to_csv().encode(),
    "capitals, notes and text labels": lambda t: (
        t.assign(episode="run " + t.episode.astype(str), note="a, b")
        .rename(columns=str.upper)
        .to_csv(index=False)
        .encode()
    ),
    "flags left blank": lambda t: (
        t.assign(terminated=None, truncated=t.truncated.map({True: 1})).to_csv(index=False).encode()
    ),
    "NumPy's savetxt": lambda t: (
        t.astype(float).to_csv(sep="\t", float_format="%.18e", index=False).encode()
    ),
    "flags with decimals": lambda t: (
        t.astype(float).to_csv(sep=";", decimal=",", float_format="%.9f", index=False).encode()
    ),
    "dates and times, newest first": lambda t: (
        t.assign(step=pd.date_range("2024", periods=len(t), freq="50ms"))[::-1].to_csv().encode()
    ),
    "obs_next": lambda t: t.to_csv().replace("next_obs", "obs_next").encode(),
    "names that end in next": lambda t: (
        t.rename(columns={f"next_obs_{i}": f"obs_{i}_next" for i in range(3)}).to_csv().encode()
    ),
    "next_obs named in another order": lambda t: (
        t.iloc[:, [*range(9), 11, 9, 10]].to_csv().replace("obs_", "obs_x").encode()
    ),
    "one done": lambda t: (
        t.assign(done=t.truncated)
        .drop(columns=["terminated", "truncated"])
        .to_csv(index=False)
        .encode()
    ),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_as_people_save_it_gives_the_same(how):
    env = purerl.envs.make("Pendulum-v1", max_episode_steps=60)
    Path("saved.csv").write_bytes(SAVED[how](TABLE))
    assert_same(purerl.read_data("saved.csv", env), read(TABLE, env))


def test_a_row_with_only_the_final_observation_stands_for_next_obs():
    ends = TABLE[TABLE.truncated]
    final = ends.filter(regex="^next").rename(columns=lambda name: name[5:])
    final = final.assign(episode=ends.episode, step=ends.step + 1)
    found, wanted = read(pd.concat([TABLE.filter(regex="^(?!next)"), final])), read(TABLE)
    assert_same(
        *(dataclasses.replace(x, action=x.action * ~x.last[:, None]) for x in (found, wanted))
    )


@pytest.mark.parametrize("labels", [["episode"], []])
def test_a_flag_beside_the_final_observation_ends_the_step_before(labels):
    poles = logged("CartPole-v1")
    final = poles[poles.terminated].filter(regex="^(next|episode|term)")
    rows = poles.filter(regex="^(obs|act|rew|episode)")
    rows = pd.concat([rows, final.rename(columns=lambda name: name.removeprefix("next_"))])
    rows = rows.sort_index(kind="stable").filter(regex="|".join(["obs|act|rew|term", *labels]))
    found, wanted = read(rows, "CartPole-v1"), read(poles, "CartPole-v1")
    assert (found.discount == 0).sum() == 6
    np.testing.assert_array_equal(found.discount, wanted.discount)


def test_next_obs_follows_the_obs_that_were_listed():
    found = read(TABLE, None, obs=["obs_2", "obs_0"], held_out=0)
    np.testing.assert_array_equal(found.frame, read(TABLE).frame[:, [2, 0]])
    assert read(BARE.assign(obs_next_piece=1.0).iloc[:, 3:], None).spec.obs_shape == (1,)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("obs,obs,action\n1,2,0\n3,4,1\n", "2 columns named 'obs'"),
        ("obs,action\n1 2 3,0\n12 0 3,1\n", "not a number: '1 2 3'"),
    ],
)
def test_cells_that_would_be_lost_or_joined_are_refused(text, message):
    Path("log.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        purerl.read_data("log.csv")


def test_an_archives_nan_flag_is_a_blank_one():
    flags = np.where(TABLE.truncated, 1, np.nan)
    obs = TABLE.filter(regex="^obs")
    np.savez("log.npz", obs=obs, action=TABLE.action, reward=TABLE.reward, terminals=flags)
    assert (purerl.read_data("log.npz", ends="terminated").discount == 0).sum() == 6


@pytest.mark.parametrize("step", [TABLE.index // 8, TABLE.step.to_numpy()[::-1] ** 2 % 17, 0])
@pytest.mark.parametrize("columns", ["^(obs|act)", "^(obs|act|episode|trunc)"])
def test_cloning_keeps_every_row_whatever_their_order(step, columns):
    data = read(TABLE.filter(regex=columns).assign(step=step), held_out=0)
    found = np.column_stack([data.frame, 2 * data.action])[data.trained_on]
    wanted = TABLE.filter(regex="^(obs|act)").to_numpy()
    np.testing.assert_allclose(*(x[np.argsort(x[:, 3])] for x in (found, wanted)), atol=1e-6)


def test_data_without_rewards_is_refused_to_a_critic():
    data = read(BARE.drop(columns="reward"), None)
    purerl.Trainer(purerl.BC(), data=data)
    with pytest.raises(InputError, match="has no reward, which IQL needs"):
        purerl.Trainer(purerl.IQL(), data=data)


def test_an_empty_list_says_that_no_column_has_a_role():
    assert_same(read(BARE.assign(T=BARE.obs_0), step=[]), read(BARE))


@pytest.mark.parametrize("rows", [2, 5, 19])
def test_a_short_log_has_a_row_held_out_and_one_to_train_on(rows):
    data = read(BARE.iloc[:rows, :4], None)
    assert len(data.held_out) >= 1
    assert data.trained_on.sum() == rows - len(data.held_out) >= 1


@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize("order", ["as played", "every other", "shuffled"])
def test_stacks_of_frames_are_rebuilt_as_the_file_has_them(padding, order):
    stack = gymnasium.wrappers.FrameStackObservation
    env, stacks = stack(gymnasium.make("Pendulum-v1"), 3, padding_type=padding), []
    for seed in range(4):
        stacks += [env.reset(seed=seed)[0], *(env.step(np.ones(1))[0] for _ in range(9))]
    index = {"as played": slice(None), "every other": slice(None, None, 2)}
    stacks = np.array(stacks)[index.get(order, np.random.default_rng(0).permutation(40))]
    columns = {"obs": stacks, "action": np.linspace(-2, 2, len(stacks))}
    np.savez("log.npz", **columns)
    env = purerl.envs.make("Pendulum-v1", wrappers=[{stack: {"stack_size": 3}}])
    data = purerl.read_data("log.npz", env)
    assert (data.spec.frames, data.steps) == (3, len(stacks))
    batch = purerl.replay.Replay.of(data, data.spec).get(np.flatnonzero(data.trained_on), 1.0)
    np.testing.assert_array_equal(batch.obs, stacks)
    np.testing.assert_allclose(2 * batch.action.ravel(), columns["action"], atol=1e-6)
    if order == "shuffled":  # a critic needs the next observation
        np.savez("log.npz", **columns, reward=np.ones(40), terminals=np.zeros(40))
        with pytest.raises(InputError, match="stack of frames does not follow on"):
            purerl.read_data("log.npz", env)


CLIP = {"gymnasium.wrappers:ClipReward": {"min_reward": -3, "max_reward": 0}}
HALVE = {"gymnasium.wrappers:TransformReward": {"func": lambda reward: reward / 2}}


@pytest.mark.parametrize("simulator", ["auto", "gymnasium"])
def test_rewards_are_clipped_as_the_environments_are(simulator):
    raw = read(TABLE).reward
    # A wrapper beneath the clip changes the score, which is what a dataset holds.
    for wrappers, scale in (([CLIP], 1), ([HALVE, CLIP], 1), ([CLIP, HALVE], 0.5)):
        env = purerl.envs.make("Pendulum-v1", wrappers=wrappers, simulator=simulator)
        np.testing.assert_allclose(read(TABLE, env).reward, scale * raw.clip(-3, 0))


def test_ataris_rewards_are_clipped_and_normalised_ones_refused():
    raw = np.float32([0, 25, -3])
    for keys, wanted in (({}, [0, 1, -1]), ({"atari_rewards": "raw"}, raw)):
        with purerl.envs.make("Pong-v5", **keys) as env:
            np.testing.assert_array_equal(env.rewards_to_learn(raw), wanted)
    env = purerl.envs.make("Pendulum-v1", wrappers=["gymnasium.wrappers:NormalizeReward"])
    with pytest.raises(InputError, match="NormalizeReward changes the rewards"):
        read(TABLE, env)


def test_other_names_are_given_or_asked_for():
    own = BARE.set_axis(["cos", "sin", "spin", "torque", "profit", "failed", "timeout"], axis=1)
    with pytest.raises(InputError, match=r"has no obs.*data_options\.obs=.*cos, sin, spin"):
        read(own)
    names = {"obs": ["cos", "sin", "spin"], "action": "torque", "reward": "profit"}
    assert_same(read(own, **names, terminated="failed"), read(BARE))
    with pytest.raises(InputError, match=r"has no 'torq'\. Did you mean 'torque'"):
        read(own, **names | {"action": "torq"})


@pytest.mark.parametrize("column", ["obs_speed", "state", "action_brake"])
def test_a_column_that_may_belong_to_a_vector_is_not_left_out_unasked(column):
    with pytest.raises(InputError, match=rf"{column}, which are not named alike.*data_options"):
        read(BARE.assign(**{column: 1.0}), None)


def test_without_an_environment_the_spaces_come_from_the_values():
    spec = read(TABLE, None).spec
    assert (spec.discrete, spec.action_low, spec.action_high) == (False, (-2,), (2,))
    assert read(logged("CartPole-v1"), None).spec == purerl.Spec.with_choices(2, obs_shape=(4,))
    assert read(TABLE, None, action_high=5).spec.action_high == (5,)


def test_whole_episodes_are_held_out_only_without_a_simulator():
    assert not len(read(TABLE).held_out)
    data = read(TABLE, None)
    assert data.held_out.tolist() == list(range(3 * 61, 3 * 61 + 60))
    assert data.trained_on.sum() == 300
    assert not data.trained_on[data.held_out].any()


def changed(table, column, row, value):
    table = table.astype({column: object})
    table.loc[row, column] = value
    return table


def test_the_doctor_names_each_fault_and_its_row():
    assert findings(TABLE) == findings(BARE) == {}
    assert (
        findings(
            poles := logged("CartPole-v1", 30).filter(regex="^(obs|act|rew|ter)"), "CartPole-v1"
        )
        == {}
    )
    assert "obs in row 9" in findings(changed(TABLE, "obs_1", 7, None))["data-not-finite"]
    assert "reward in row 9" in findings(changed(TABLE, "reward", 7, "inf"))["data-not-finite"]
    assert "[3.] in row 9" in findings(changed(TABLE, "action", 7, 3))["actions-outside-bounds"]
    assert "row 9" in findings(changed(TABLE, "step", 7, 6))["data-out-of-order"]
    assert [*findings(poles.assign(action=poles.action + 1), "CartPole-v1")] == [
        "actions-outside-bounds"
    ]


def test_it_tells_shuffled_rows_and_missing_ends_from_the_observations():
    for rows in (BARE.sample(frac=1, random_state=0), BARE.sort_values("obs_0")):
        assert [*findings(rows)] == ["data-out-of-order"]
    for rows in (BARE.iloc[:, :5], BARE.assign(truncated=False)):
        assert [*findings(rows)] == ["data-ends-missing"]


def test_training_refuses_what_the_doctor_finds_and_writes_nothing():
    changed(TABLE, "action", 7, 3).to_csv("log.csv", index=False)
    with pytest.raises(InputError, match="clip_actions"):
        invoke("train", "iql", "data=log.csv", "env=Pendulum-v1")
    assert not Path("runs").exists()
    assert purerl.read_data("log.csv", "Pendulum-v1", clip_actions=True).action[7] == 1
    with pytest.raises(InputError, match=r"'n/a\?' \(obs_0, row 9\)"):
        read(changed(TABLE, "obs_0", 7, "n/a?"))
    with pytest.raises(InputError, match=r"shape \(3,\), for observations: 2 numbers"):
        read(TABLE, "MountainCarContinuous-v0")


@pytest.mark.parametrize("column", ["done", "episode"])
def test_ends_of_no_stated_kind_are_refused_until_it_is_given(column):
    rows = BARE.iloc[:, :5].assign(
        **{column: TABLE.truncated if column == "done" else TABLE.episode}
    )
    with pytest.raises(InputError, match=r"data_options\.ends"):
        read(rows, None)
    length = len(TABLE) // 6
    for kind, real in (("truncated", 0), (length, 0), ("terminated", 6 - (column == "episode"))):
        assert (purerl.read_data("log.csv", ends=kind).discount == 0).sum() == real


def test_an_episode_that_ends_without_its_timeout_is_not_taken_for_truncated():
    rows = logged("CartPole-v1").drop(columns="terminated")
    with pytest.raises(InputError, match=r"data_options\.ends"):
        read(rows, "CartPole-v1")
    assert (read(rows, "CartPole-v1", ends="terminated").discount == 0).sum() == 5


def test_a_stated_time_limit_overrules_terminated():
    rows = TABLE.assign(terminated=TABLE.truncated).drop(columns="truncated")
    for options in ({}, {"ends": "truncated"}, {"ends": 61}):
        with pytest.warns(UserWarning, match=r"data_options\.ends=60"):
            read(rows, **options)
    assert_same(read(rows, ends=60), read(TABLE))


@pytest.mark.parametrize(("clock", "missing"), [(False, [0, 70, 71, 130]), (True, [70, 71, 130])])
def test_missing_rows_do_not_turn_a_time_limit_into_a_real_end(clock, missing):
    rows = TABLE.assign(done=TABLE.truncated).drop(columns=["terminated", "truncated"])
    rows = rows.assign(step=rows.index / 20) if clock else rows
    assert read(rows.drop(index=missing), ends=60).discount.all()


@pytest.mark.parametrize("name", ["log.csv", "log.parquet", "log.npz"])
def test_data_that_cannot_fit_is_refused_before_it_is_read(name, monkeypatch):
    TABLE.to_csv("log.csv")
    TABLE.to_parquet("log.parquet")
    np.savez_compressed("log.npz", anything=np.zeros(10_000))
    monkeypatch.setattr(steps, "free_memory", lambda: 100_000)
    with pytest.raises(InputError, match="GB of memory to read"):
        purerl.read_data(name)
