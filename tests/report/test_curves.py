from pathlib import Path

import numpy as np
import pytest

from purerl.errors import return_text
from purerl.report.plots import moving_average, thresholds_of
from purerl.run import hooks
from purerl.run.progress import Pacer
from tests.helpers import invoke, small


def test_the_moving_average_starts_with_what_there_is():
    assert moving_average(np.array([2.0, 4, 6, 20]), 3).tolist() == [2, 3, 4, 10]


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ((1234.56,), "1,234.6"),
        ((0.96, 0.04), "0.96 ± 0.04"),
        ((0.96, 25), "1.0 ± 25.0"),
        ((-0.00123,), "-0.0012"),
        ((0, 0), "0.0 ± 0.0"),
        ((np.nan,), "nan"),
        ((-np.inf, np.nan), "-inf ± nan"),
    ],
)
def test_a_small_return_is_printed_with_its_digits(numbers, text):
    assert return_text(*numbers) == text


def test_thresholds():
    assert thresholds_of("InvertedPendulumSwingupBulletEnv-v0") == (400, 500, 600)
    assert (thresholds_of("CartPole-v0"), thresholds_of("LunarLander-v2")) == ((195,), (200,))
    assert thresholds_of("Unheard-v0") == ()


@pytest.mark.parametrize(
    ("x", "column"), [("steps", "steps"), ("episodes", "episode"), ("time", "seconds")]
)
def test_the_plot_shows_the_episodes_against_each_axis(run, x, column):
    dots, average, _, *thresholds = run.plot(x=x).axes[0].lines
    episodes = run.history.episodes
    np.testing.assert_array_equal(dots.get_data(), (episodes[column], episodes["return"]))
    assert average.get_ydata()[-1] == pytest.approx(episodes["return"][-100:].mean())
    assert [line.get_ydata()[0] for line in thresholds] == [195, 475]


def test_several_runs_share_a_figure_and_their_names_stay_text(run):
    Path("plot.png").write_text("the user's")
    assert invoke("plot", run.path, run.path, "--threshold", 30) == "Wrote plot-2.png\n"
    assert Path("plot-2.png").read_bytes().startswith(b"\x89PNG")
    plot = run.plot(run, thresholds=30)
    assert len({line.get_color() for line in plot.axes[0].lines[:6]}) == 2
    assert plot.legends[0].get_texts()[0].get_text() == str(run.path)


@pytest.mark.long
def test_the_folders_curve_grows_during_training(monkeypatch):
    monkeypatch.setattr(hooks, "Pacer", lambda *_: Pacer(0, np.inf))
    curve, seen = Path("run/curve.png"), set()
    small(steps=256, out="run", callbacks=lambda _: curve.exists() and seen.add(curve.read_bytes()))
    assert len(seen) == 3


def test_the_history_is_a_table(run):
    history = run.history
    assert history["steps"][-1] == 2048
    assert np.isnan(history["loss"][0])
    assert all(part in history._repr_html_() for part in ("<th>loss</th>", "2,048", "32 rows"))
