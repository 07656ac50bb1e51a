"""Numbers as spreadsheets mark them, and the files and folders that other libraries leave."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from hypothesis import given, strategies
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from purerl import InputError, check
from purerl.doctor import logs


def monitor(*returns, separator=",", path="monitor.csv", start=0):
    rows = [("r", "l", "t"), *((f'"{r}"', "10", str(t)) for t, r in enumerate(returns))]
    lines = [f'#{{"t_start": {start}}}', *map(separator.join, rows), ""]
    Path(path).write_text("\n".join(lines), encoding="utf-8")
    return Path(path)


def values(path, name="episode_return"):
    return logs.read_log(Path(path)).series[name].values.tolist()


@pytest.mark.parametrize(
    ("cells", "wanted"),
    [
        (["1,500", "2,340", "3,100.75"], [1500, 2340, 3100.75]),
        (["1.500", "2.340", "3.100,75"], [1500, 2340, 3100.75]),
        (["1,500", "0,25"], [1.5, 0.25]),
        (["1.500", "2.340"], [1.5, 2.34]),
        (["1 500,5", "−2", "1,5E+03"], [1500.5, -2, 1500]),
    ],
)
def test_a_file_has_one_decimal_mark(cells, wanted):
    assert values(monitor(*cells)) == wanted


@pytest.mark.parametrize(
    ("cells", "separator"), [(["1,500", "2,340"], ","), (["1.500"], ";"), (["0.5", "0,5"], ";")]
)
def test_a_mark_that_is_ambiguous_is_named(cells, separator):
    with pytest.raises(InputError, match=f"ambiguous.*'{cells[0]}' \\(r, row 3\\)"):
        values(monitor(*cells, separator=separator))


@given(
    strategies.lists(strategies.integers(-(10**9), 10**9), min_size=1, max_size=4),
    strategies.sampled_from([",.", ".,", " ,", "'."]),
    strategies.integers(0, 3),
    strategies.sampled_from(";\t"),
)
def test_any_marks_give_the_numbers_or_a_message(tmp_path_factory, whole, marks, digits, separator):
    numbers = [number / 10**digits for number in whole]
    cells = [f"{n:,.{digits}f}".translate(str.maketrans(",.", marks)) for n in numbers]
    path = monitor(*cells, separator=separator, path=tmp_path_factory.getbasetemp() / "marks.csv")
    try:
        found = values(path)
    except InputError as error:
        found = numbers if "ambiguous" in str(error) else str(error)
    assert found == numbers


def test_rows_that_are_dropped_are_counted_and_named_and_keep_their_steps():
    path = monitor("1", "(250.5)", "#N/A", "4")
    with pytest.warns(UserWarning, match=r"2 rows.*'\(250\.5\)' \(r, row 4\), '#N/A'"):
        metrics = logs.read_log(path)
    assert np.array(metrics.series["episode_return"]).tolist() == [[10, 40], [1, 4]]
    Path("log.csv").write_text("step,loss\n#N/A,1\n,2\n3,3\n")
    with pytest.warns(UserWarning, match="left out"):
        assert "2 rows from 2 on have no usable step" in str(check.run("log.csv"))


def test_monitors_are_merged_by_time_and_an_evaluations_is_left_out():
    Path("logs").mkdir()
    for name, returns, start in (("0", (1, 3), 0), ("1", (2, 4), 0.5), ("eval", (9,), 0)):
        monitor(*returns, path=f"logs/{name}.monitor.csv", start=start)
    Path("logs/progress.csv").write_text("episodes,steps\n1,2\n")
    assert values("logs") == [1, 2, 3, 4]


RLLIB = {
    "old": lambda i: {
        "evaluation": {"episode_reward_mean": -i},
        "episode_reward_mean": i,
        "timesteps_total": 100 * i,
        "info": {"learner": {"default_policy": {"learner_stats": {"vf_loss": 2 * i, "kl": 0}}}},
        "config": {"env_config": {"steps": 5}, "learning_rate": 9},
    },
    "new": lambda i: {
        "env_runners": {"episode_return_mean": i, "num_env_steps_sampled_lifetime": 100 * i},
        "evaluation": {"env_runners": {"episode_return_mean": -i}},
        "num_env_steps_sampled_lifetime": 100 * i,
        "learners": {"default_policy": {"vf_loss": 2 * i}},
        "hostname": "a,b",
    },
}


def slashed(row, parents=""):
    for key, value in row.items():
        nested = isinstance(value, dict)
        yield from slashed(value, f"{parents}{key}/") if nested else [(parents + key, value)]


@pytest.mark.parametrize("row", RLLIB.values(), ids=RLLIB)
@pytest.mark.parametrize("target", ["PPO", "PPO/trial/result.json", "PPO/trial/progress.csv"])
def test_rllibs_logs(row, target):
    (trial := Path("PPO/trial")).mkdir(parents=True)
    rows = [row(i) for i in (1, 2, 3)]
    (trial / "result.json").write_text("".join(json.dumps(each) + "\n" for each in rows))
    lines = [dict(slashed(rows[0])), *(dict(slashed(each)).values() for each in rows)]
    text = "".join(",".join(map(json.dumps, line)) + "\n" for line in lines)
    (trial / "progress.csv").write_text(text)
    found = {k: np.array(v).tolist() for k, v in logs.read_log(Path(target)).series.items()}
    wanted = {"return_mean": [1, 2, 3], "eval_return_mean": [-1, -2, -3], "value_loss": [2, 4, 6]}
    assert found == {name: [[100, 200, 300], curve] for name, curve in wanted.items()}


def test_spinning_ups_log_and_several_seeds():
    for seed in (0, 1):
        Path(f"ppo/ppo_s{seed}").mkdir(parents=True)
        rows = "".join(f"{i}\t{20 - i}.5\t3\t{4_000 * i}\t0.01\n" for i in range(1, 20))
        header = "Epoch\tAverageEpRet\tStdEpRet\tTotalEnvInteracts\tKL\n"
        Path(f"ppo/ppo_s{seed}/progress.txt").write_text(header + rows)
    assert [f.id for f in check.run("ppo/ppo_s0", raises=False).findings] == ["not-improving"]
    with pytest.raises(InputError, match="several runs"):
        check.run("ppo")


def test_a_folder_as_stable_baselines3_leaves_it():
    env = make_vec_env("CartPole-v1", 2, seed=0, monitor_dir="logs")
    judge = Monitor(gymnasium.make("CartPole-v1"))
    evaluations = EvalCallback(judge, None, None, 2, 50, log_path="logs", verbose=0)
    A2C("MlpPolicy", env, tensorboard_log="logs/tb", seed=0).learn(300, evaluations, 10)
    means = np.load("logs/evaluations.npz")["results"].mean(axis=1).tolist()
    assert values("logs/evaluations.npz", "return_mean") == means
    assert values("logs", "eval_return_mean") == means
    episodes = sum(len(each) for each in env.env_method("get_episode_rewards"))
    assert len(values("logs")) == episodes
    assert values("logs", "value_loss")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("step,loss,my_score\n1,2,3\n", "returns of log.csv were not read. If 'my_score'"),
        ("step,loss\n1,1\n2,1\n3,1\n1,1\n2,1\n", "go back at row 5"),
    ],
)
def test_what_may_be_misread_is_a_warning(text, words):
    Path("log.csv").write_text(text)
    with pytest.warns(UserWarning, match=words):
        check.run("log.csv")


def test_a_log_without_a_header_and_a_pickled_archive_are_refused():
    Path("monitor.csv").write_text("20.0,20,0.37\n21.0,21,0.74\n")
    np.savez("evaluations.npz", timesteps=[1], results=np.array([{}]))
    for name, message in (
        ("monitor.csv", "has no header"),
        ("evaluations.npz", "arrays of numbers"),
    ):
        with pytest.raises(InputError, match=message):
            check.run(name)


@pytest.mark.parametrize("first", [1, 80])
def test_event_files_are_one_run_only_if_the_later_goes_on_from_the_earlier(first):
    from torch.utils.tensorboard import SummaryWriter

    for suffix, points in ((".a", range(1, 100)), (".b", range(first, 200))):
        with SummaryWriter("logs", filename_suffix=suffix) as writer:
            for point in points:
                writer.add_scalar("rollout/ep_rew_mean", 4 * point, 2_048 * point)
    if first > 1:
        assert check.run("logs")
    else:
        with pytest.raises(InputError, match="several runs"):
            check.run("logs")
