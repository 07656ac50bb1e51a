import csv
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from PIL import Image

from benchmarks.reliability.intervals import SHAPES
from purerl import InputError, compare
from purerl.experiments import comparison
from purerl.experiments.comparison import compare_folders
from purerl.store.folder import RunFolder
from tests.experiments.fake_runs import runs
from tests.helpers import invoke

OUT = [Path("out")]


def two_methods():
    random = np.random.default_rng(0)
    return random.gamma(2, size=(2, 3, 10)).round(1) * [[1], [2], [5]] + [[[1]], [[0]]]


def test_the_estimates_are_scipys():
    new, old = two_methods()
    iqm = comparison.interquartile_mean(list(new))
    assert iqm.value == pytest.approx(np.sort(new, axis=None)[7:-7].mean())
    chance = comparison.probability_of_improvement(list(new), list(old))
    assert chance.value == pytest.approx(scipy.stats.mannwhitneyu(new, old, axis=1)[0].mean() / 100)


@pytest.mark.parametrize("seeds", [5, 8, 10, 20])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_intervals_cover_at_the_stated_rate(shape, seeds):
    random, draw = np.random.default_rng(1), SHAPES[shape]
    truth = scipy.stats.trim_mean(draw(random, 1_000_000), 0.25)
    scores, others = draw(random, (2, 4_000, seeds))
    iqm = comparison.interquartile_mean([scores])
    assert 0.94 <= np.mean((iqm.low <= truth) & (truth <= iqm.high)) < 0.99
    for shift in (0, 1):
        truth = np.mean(draw(random, 1_000_000) + shift > draw(random, 1_000_000)) if shift else 0.5
        chance = comparison.probability_of_improvement([scores + shift], [others])
        assert np.mean((chance.low <= truth) & (truth <= chance.high)) >= 0.94


def test_the_intervals_cover_over_several_tasks_and_need_five_seeds():
    scores = np.random.default_rng(1).normal(size=(5, 2_000, 5)) + np.arange(-2, 3)[:, None, None]
    iqm = comparison.interquartile_mean(list(scores))  # by symmetry, the truth is 0
    assert 0.94 <= np.mean((iqm.low < 0) & (iqm.high > 0)) < 0.995
    assert np.isnan(comparison.interquartile_mean([scores[0, 0, :4]]).low)
    assert comparison.probability_of_improvement([np.arange(5) + 5], [np.arange(5)]).low > 0.5


@pytest.mark.parametrize(
    ("score", "text"), [(123.45, " 123.5 "), (0.96, "0.960"), (2e-4, "0.000200")]
)
def test_a_table_keeps_the_digits_of_a_small_score(score, text):
    runs("a", [score] * 2)
    assert text in invoke("compare", "out")


def test_a_failed_run_ranks_last():
    runs("a", [5] * 10, num_envs=1)
    runs("b", [9] + [None] * 9, num_envs=2)
    for seed in range(1, 10):
        RunFolder(f"out/b-CartPole-v1-{seed}").write_summary({"stopped_by": "error"})
    result = compare_folders(OUT)
    assert result.panels[0].iqm["num_envs=2"].value == 0
    assert [(x.probability.value, x.verdict) for x in result.improvements] == [(0.1, "worse")]
    assert "ranked last" in invoke("compare", "out")


@pytest.mark.parametrize(
    ("keys", "verdict"),
    [
        ({"env_options": {"pay": 2}}, "none: they differ in env_options.pay"),
        ({"max_episode_steps": 9}, "none: they differ in max_episode_steps"),
        ({"wrappers": ["mine:Shaping"]}, "none: they differ in wrappers"),
        ({"wrappers": [{"gymnasium.wrappers:ClipReward": {"max_reward": 1}}]}, "better"),
    ],
)
def test_scores_of_different_tasks_get_no_verdict(keys, verdict):
    runs("a", range(10))
    runs("b", range(10, 20), **keys)
    assert compare_folders(OUT).improvements[0].verdict == verdict


def test_groups_are_named_by_the_fewest_settings_that_differ_on_one_environment():
    for env, gamma in (("A-v0", 0.9), ("B-v0", 0.99)):
        runs("dqn", range(10), env, agent={"gamma": gamma, "n_step": 3}, device="cpu")
        runs("ppo", range(20, 30), env, algorithm="ppo", agent={"gamma": gamma, "epochs": 4})
    runs("again", [99], "A-v0", agent={"gamma": 0.9, "n_step": 3}, log_every=5)
    runs("other", [None], "A-v0")
    result = compare_folders(OUT)
    assert [(p.title, sorted(p.iqm)) for p in result.panels] == [
        (env, ["algorithm=dqn", "algorithm=ppo"]) for env in ("A-v0", "B-v0")
    ]
    assert result.panels[1].iqm["algorithm=dqn"].value == 4.5
    assert [(i.new, i.verdict) for i in result.improvements] == [("algorithm=ppo", "better")] * 2
    notes = " ".join(result.notes)
    assert all(words in notes for words in ("repeats", "also differ", "their end: out/other"))
    by_curve = compare_folders(OUT, "curve").panels[1].iqm["algorithm=dqn"]
    assert by_curve.value == 0.75 * 4.5


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        ([1], [9], "too few"),
        ([1, 2, 3], [7, 8, 9], "too few"),
        (range(10), range(1, 11), "no clear"),
    ],
)
def test_it_says_when_it_cannot_tell(low, high, verdict):
    runs("a", low, num_envs=1)
    runs("b", high, num_envs=2)
    output = invoke("compare", "out")
    assert verdict in output
    assert "  better" not in output
    assert "nan" not in output


def test_atari_games_are_normalised_and_pooled():
    runs("a", [14.6] * 2, "Pong-v5")
    runs("a", [1.7] * 2, "ALE/Breakout-v5")
    total, breakout, pong = compare_folders(OUT).panels
    values = [panel.iqm["algorithm=dqn"].value for panel in (total, breakout, pong)]
    assert (total.title, values) == ("Atari, 2 games", [0.5, 0, 1])


def test_a_group_with_the_five_games_gets_the_atari_5_estimate():
    # Dopamine's Rainbow after 2.5 million steps, which is below random on DoubleDunk.
    games = {"BattleZone": 20_209, "DoubleDunk": -18.9, "NameThisGame": 8_604, "Phoenix": 4_830}
    for game, score in (games | {"Qbert": 5_354}).items():
        runs("all", [score - 1, score + 1], f"ALE/{game}-v5", algorithm="rainbow")
    for game, score in (games | {"Pong": 21}).items():
        runs("four", [score], f"ALE/{game}-v5")
    assert compare_folders(OUT).atari_5 == {"algorithm=rainbow": (pytest.approx(43, abs=0.5), 2)}
    assert not compare_folders(OUT, "curve").atari_5
    assert re.search(r"Atari-5 +algorithm=rainbow +2 +43\.1", compare("out", csv="t.csv"))
    assert ",algorithm=rainbow,,2,43.1" in Path("t.csv").read_text()


def test_exports_keep_users_text_as_text():
    for name in ("a|<b>", "$x$"):
        runs(len(name), range(5), "=cmd()", init_from=name)
    invoke("compare", "out", "--csv", "t.csv", "--markdown", "t.md")
    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert [(row["task"], row["value"]) for row in rows] == [
        ("'=cmd()", v) for v in ("2", "2", "0.5")
    ]
    assert r"| init_from=a\|\<b\> | 5 | 2.00 |" in Path("t.md").read_text()
    assert Image.open("out/compare.png").width > 800


def test_a_folder_without_results_is_refused():
    with pytest.raises(InputError, match="no run in out"):
        compare_folders(OUT)
    runs("a", [None])
    with pytest.raises(InputError, match="None of the 1 runs has finished"):
        compare_folders(OUT)


def two_tasks():
    for name, envs, gain in (("a", 1, 0), ("b", 2, 1)):
        runs(name, 100 * (np.arange(5) / 10 + gain), num_envs=envs)
        runs(name, 10 * (np.arange(5) / 10 + gain) - 20, "Acrobot-v1", num_envs=envs)


def test_tasks_are_pooled_by_the_users_scales_and_given_as_data():
    two_tasks()
    labels = {"num_envs=2": "Ours", "num_envs=1": "Theirs"}
    scales = {"CartPole-v1": (0, 100), "Acrobot-v1": (-20, -10)}
    tables = compare("out", labels=labels, normalize=scales)
    pooled = tables.scores[tables.scores.task == "All, 2 tasks"]
    assert pooled.group.tolist() == ["Ours", "Theirs"]
    assert pooled.value.tolist() == pytest.approx([1.2, 0.2])
    assert tables.improvements[["group", "value", "verdict"]].values.tolist() == [
        ["Theirs", 0, "worse"]
    ]
    curve = tables.curves.query("task == 'CartPole-v1' and group == 'Ours'")
    assert curve[["steps", "value"]].values.ravel() == pytest.approx([250, 0, 1_000, 1.2])
    assert len(set(tables.runs.path)) == 20


def test_labels_stay_text_in_latex():
    two_tasks()
    Path("scales.yaml").write_text("CartPole-v1: [0, 100]")
    options = "--latex", "t.tex", "--normalize", "scales.yaml"
    invoke("compare", "out", *options, "--label", r"num_envs=1=[a]_5% & \input{b}")
    text = Path("t.tex").read_text()
    assert r"{[a]\_5\% \& \textbackslash{}input\{b\}} & 5 & 0.20 &" in text
    assert text.count(r"\begin{tabular}") == text.count(r"\bottomrule") == 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"labels": {"out": "All"}}, "The groups are: num_envs=1; num_envs=2"),
        ({"labels": {"num_envs=1": "num_envs=2"}}, "one label"),
        ({"labels": {"out/a-Acrobot-v1-0": "A", "./out/a-Acrobot-v1-0": "B"}}, "both 'A' and 'B'"),
        ({"normalize": {"CartPole-v0": (0, 1)}}, "Did you mean 'CartPole-v1'"),
        ({"normalize": {"CartPole-v1": (1, 1)}}, "the better one"),
        ({"normalize": {"CartPole-v1": 500}}, "two scores"),
    ],
)
def test_labels_and_scales_that_fit_no_runs_are_refused(keys, message):
    two_tasks()
    with pytest.raises(InputError, match=message):
        compare("out", **keys)


@pytest.mark.parametrize(
    ("labels", "scores"),
    [
        ({"plain": "Theirs", "steered": "Ours"}, {"Theirs": 2, "Ours": 12}),
        ({"steered": "Ours"}, {"Ours": 12, "algorithm=dqn": 2}),
        ({"algorithm=dqn": "Theirs", "steered": "Ours"}, {"Theirs": 2, "Ours": 12}),
    ],
)
def test_a_labelled_folder_is_a_group_though_others_have_its_config_and_seeds(labels, scores):
    for name, gain in (("plain", 0), ("steered", 10)):
        runs(name, np.arange(5) + gain)
        Path("out").rename(name)
    found = compare("plain", "steered", labels=labels).scores
    assert found[["group", "value", "seeds"]].values.tolist() == [[*x, 5] for x in scores.items()]


def climbed(name, levels, **keys):
    runs(name, levels, curriculum={"levels": [{"map": "a"}, {"map": "b"}], "at_least": 1}, **keys)
    for seed, level in enumerate(levels):
        summary = {"return_mean": 9, "stopped_by": "steps", "level": level}
        failed = {"stopped_by": "error"}
        RunFolder(f"out/{name}-CartPole-v1-{seed}").write_summary(
            failed if level is None else summary
        )


def test_scores_on_different_levels_give_no_number_in_any_table():
    climbed("a", [0, 0, 0, 1, 1], num_envs=1)
    climbed("b", [1] * 5, num_envs=2)
    tables = compare("out", csv="t.csv")
    assert re.search(r"num_envs=1 +5 +none +none\n", tables)
    assert re.search(r"none +none +none: they differ in env_map", tables)
    assert "num_envs=1 has no IQM on CartPole-v1" in tables
    rows = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert [row["value"] for row in rows] == ["", "9", ""]
    assert tables.improvements.value.isna().all()
    by_level = compare("out", by="level")
    assert by_level.scores.value.tolist() == pytest.approx([1 / 3, 1])
    assert by_level.improvements.value.tolist() == [0.8]


def test_a_failed_run_is_on_no_level():
    climbed("a", [None, 1, 1, 1, 1])
    assert compare("out").scores.value.tolist() == [9]
