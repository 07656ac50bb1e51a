"""Logs that Stable-Baselines3 and PyTorch's writer really wrote, saved again as people do."""

import codecs
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from hypothesis import given, strategies
from stable_baselines3 import PPO
from stable_baselines3.common import logger
from stable_baselines3.common.monitor import Monitor
from torch.utils.tensorboard import SummaryWriter

from benchmarks.doctor.faults import ppo
from purerl import InputError, check
from purerl.doctor import logs
from tests.helpers import invoke


@pytest.fixture(scope="module")
def collapsed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sb3")
    # The agent is given each reward with the wrong sign.
    env = gymnasium.wrappers.TransformReward(Monitor(gymnasium.make("CartPole-v1")), lambda r: -r)
    model = PPO("MlpPolicy", env, 0.01, n_steps=256, batch_size=128, n_epochs=4, seed=0)
    model.set_logger(log := logger.configure(str(folder), ["csv", "json", "tensorboard"]))
    model.learn(7_000)
    log.close()
    return folder


def ids(path):
    return [finding.id for finding in check.run(path, raises=False).findings]


@pytest.mark.parametrize("pattern", ["*.csv", "*.json", "*tfevents*", None])
def test_each_of_stable_baselines3s_formats_shows_the_collapse(collapsed, pattern):
    path = next(collapsed.glob(pattern)) if pattern else collapsed
    diagnosis = check.run(path, raises=False)
    assert diagnosis.findings[-1].id == "policy-collapsed"
    assert any("Without dead_units" in note for note in diagnosis.skipped)


SAVED = {
    "bom and crlf": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "tabs in utf-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "a sep line, quotes and spaces": lambda t: (
        "sep=,\n" + re.sub(r"([^,\n]+)", r' "\1"', t)
    ).encode(),
    "a title, and no last newline": lambda text: f"My run\n{text.rstrip()}".encode(),
    "thousands": lambda t: re.sub(r"(?<![\d.])(\d)(\d{3})(?![\d.])", r'"\1,\2"', t).encode(),
    "blank lines and a last one cut short": lambda text: (text + "\n\n0.5,1").encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_csv_reads_the_same_however_it_was_saved(collapsed, save):
    Path("saved.csv").write_bytes(save((collapsed / "progress.csv").read_text()))
    clean = logs.read_log(collapsed / "progress.csv").series
    np.testing.assert_equal(logs.read_log(Path("saved.csv")).series, clean)


@pytest.mark.parametrize("pattern", ["*.json", "*tfevents*"])
def test_other_logs_that_are_cut_short_lose_only_their_end(collapsed, pattern):
    whole = next(collapsed.glob(pattern))
    Path(whole.name).write_bytes(whole.read_bytes()[:-9])
    assert ids(whole.name) == ids(whole)


def test_cleanrls_tags_and_its_table_of_arguments():
    with SummaryWriter("runs/mine") as writer:
        writer.add_text("hyperparameters", "|param|value|\n|-|-|\n|ent_coef|2.0|\n|track|False|")
        ppo.train("old from the new network", gymnasium.make("CartPole-v1"), 1_536, writer=writer)
    assert ids("runs") == ["ratio-always-one", "unusual-settings"]


@pytest.mark.parametrize(
    ("losses", "found"), [("nan nan 1 2", []), ("nan 1 nan inf", ["not-finite"])]
)
def test_only_a_nan_that_stays_is_a_finding(losses, found):
    rows = (f"{step},{loss}\n" for step, loss in enumerate(losses.split()))
    Path("log.csv").write_text("step,loss\n" + "".join(rows))
    assert ids("log.csv") == found


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"PK\x03\x04\x00\x00", "is not text"),
        (b"loss,entropy\n1,2\n", "no column of steps"),
        (b"step,colour\n1,2\n", "It has step, colour"),
        (b"step,loss\n1,2,3\n", "row 2, has more cells"),
        (b'{"step": 1}\n{oops\n{"step": 2}\n', "row 2, is not a JSON object"),
        (b'[{"step": 1}]', "one JSON array"),
    ],
)
def test_a_log_that_cannot_be_read_says_why(data, message):
    Path("log.csv").write_bytes(data)
    with pytest.raises(InputError, match=message):
        invoke("doctor", "log.csv")


PIECES = [
    "step",
    "loss",
    "std",
    "r",
    "l",
    ",",
    ";",
    "\n",
    '"',
    "{",
    "}",
    ":",
    "nan",
    "-1",
    "1e999",
    "7",
]


@given(strategies.lists(strategies.sampled_from(PIECES), max_size=30), strategies.booleans())
def test_any_text_gives_a_diagnosis_or_a_message(tmp_path_factory, pieces, header):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("step,loss\n" * header + "".join(pieces))
    try:
        outcome = check.run(path, raises=False).subject
    except InputError as error:
        outcome = str(error)
    assert outcome.startswith(str(path))
