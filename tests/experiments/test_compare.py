import csv
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from PIL import Image

from purerl import InputError
from purerl.experiments import estimates
from purerl.experiments.comparison import compare_folders
from tests.experiments.made_up import runs
from tests.helpers import invoke

OUT = [Path("out")]


def two_methods():
    random = np.random.default_rng(0)
    return random.gamma(2, size=(2, 3, 10)).round(1) * [[1], [2], [5]] + [[[1]], [[0]]]


def test_the_estimates_are_scipys_and_the_intervals_rliables():
    new, old = two_methods()
    iqm = estimates.interquartile_mean(list(new))
    assert iqm.value == pytest.approx(np.sort(new, axis=None)[7:-7].mean())
    chance = estimates.probability_of_improvement(list(new), list(old))
    assert chance.value == pytest.approx(scipy.stats.mannwhitneyu(new, old, axis=1)[0].mean() / 100)
    # What rliable 1.2.0 gives for these scores. The rest is the noise of resampling.
    assert iqm[1:] == pytest.approx((3.269, 5.338), abs=0.05)
    assert chance[1:] == pytest.approx((0.448, 0.743), abs=0.01)


def test_the_intervals_cover_at_about_the_stated_rate():
    scores = np.random.default_rng(1).normal(size=(5, 400, 10)) + np.arange(-2, 3)[:, None, None]
    iqm = estimates.interquartile_mean(list(scores), 500)  # by symmetry, the truth is 0
    assert 0.9 < np.mean((iqm.low < 0) & (iqm.high > 0)) < 0.98
    chance = estimates.probability_of_improvement([scores[2]], [scores[3] - 1], 500)
    assert 0.9 < np.mean((chance.low < 0.5) & (chance.high > 0.5)) < 0.98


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
    assert all(words in notes for words in ("repeats", "also differ", "no result: out/other"))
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
