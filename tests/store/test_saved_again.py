"""Run folders that Git on Windows, a spreadsheet, an editor or another person has changed."""

import codecs
import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import purerl
from purerl import InputError
from purerl.store.archives import read_archive
from purerl.store.folder import (
    _AS_WRITTEN,
    EPISODE_HEADER,
    RunFolder,
    episodes_text,
    read_log_until,
)
from tests.helpers import command, command_line, contents, invoke, tiny


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out, agent = tmp_path_factory.mktemp("original"), {"widths": [4], "learning_rate": 1e-3}
    return tiny(
        "purerl/CartPole-v1", steps=1_280, log_every=256, agent=agent, doctor=False, out=out
    )


@pytest.fixture
def run(original):
    return shutil.copytree(original.path, Path("run"))


def resume(path, **keys):
    return purerl.resume(path, steps=1_536, progress=False, **keys)


def reversed_rows(text):
    header, *rows = text.splitlines(keepends=True)
    return header + "".join(reversed(rows))


ANY_TEXT = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no last newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode(),
}
SPREADSHEET = {
    "semicolons": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "quotes": lambda t: "".join(f'"{r}"\r\n'.replace(",", '","') for r in t.split()).encode(),
    "sorted": lambda text: reversed_rows(text).encode(),
    "empty cells": lambda text: (text.replace("\n", ",,\n") + ",,,,,,\n").encode(),
}


@pytest.mark.parametrize("save", (ANY_TEXT | SPREADSHEET).values(), ids=ANY_TEXT | SPREADSHEET)
def test_episodes_are_kept_however_they_were_saved(run, save):
    text = (log := run / "episodes.csv").read_text()
    log.write_bytes(save(text))
    assert read_log_until(log, np.inf).text == text


@pytest.mark.parametrize("name", ["crlf", "utf-16", "no last newline"])
def test_a_folder_that_was_saved_again_resumes_without_a_gap(run, original, name):
    for file in run.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".csv", ".yaml"):
            file.write_bytes(ANY_TEXT[name](file.read_text()))
    with warnings.catch_warnings(action="error", category=UserWarning):
        history = resume(run).history
    assert history["steps"].tolist() == list(range(256, 1_537, 256))
    assert (
        (run / "episodes.csv").read_text().startswith((original.path / "episodes.csv").read_text())
    )
    assert (np.diff(history.episodes["episode"]) == 1).all()


def test_a_log_that_is_saved_again_in_training_goes_on_and_notes_are_kept(run):
    log = run / "episodes.csv"

    def annotate(row):
        log.write_text(log.read_text().replace(",", ";").replace("length\n", "length;note\n"))

    with pytest.warns(UserWarning, match=r"without 'note', kept in .*episodes\.csv\.saved-1"):
        episodes = resume(run, callbacks=annotate).history.episodes["episode"]
    assert episodes.tolist() == list(range(1, len(episodes) + 1))


def test_what_a_power_cut_leaves_after_a_checkpoint_is_dropped(run):
    for name in ("episodes.csv", "metrics.jsonl"):
        with (run / name).open("ab") as log:
            log.write(b"12,\0\0\0\0\n\0\0")
    assert resume(run).summary["steps"] == 1_536


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("episodes.csv", lambda t: t.replace("\n3,", "\n#N/A,"), "'#N/A'.*Fix it"),
        ("episodes.csv", lambda t: t.replace("return", "score"), "no column 'return'"),
        ("metrics.jsonl", lambda t: t.replace(", ", ",\n"), "row 1 should be one JSON object"),
        ("config.yaml", lambda t: t.partition("  lam:")[0], r"cut short.*lacks agent"),
        ("config.yaml", lambda t: t.partition("  replay:")[0], r"cut short.*checkpoint\.replay"),
        ("config.yaml", lambda t: t.replace("gamma: 0.99", "gamma: 0.5"), r"gamma was 0\.99"),
    ],
)
def test_what_cannot_be_read_is_refused_before_anything_changes(run, name, change, message):
    (run / name).write_text(change((run / name).read_text()))
    before = contents(run)
    with pytest.raises(InputError, match=message):
        resume(run)
    assert contents(run) == before


def test_a_load_names_an_edit_and_a_copied_checkpoint_is_none(run):
    shutil.copytree(newest := next(run.glob("checkpoints/0*")), f"{newest} (copy)")
    (run / "config.yaml").write_text(
        (run / "config.yaml").read_text().replace("seed: 0", "seed: 4")
    )
    with pytest.warns(UserWarning, match="seed was 0, and is now 4"):
        purerl.load(run)


HELPER = "import pathlib, purerl\npathlib.Path('ran').touch()\nclass X(purerl.A2C): pass\n"


def as_if_trained_with(run, config):
    (run / "config.yaml").write_text(text := purerl.config.yaml_io.dump(config))
    for meta in run.glob("checkpoints/*/meta.json"):
        meta.write_text(json.dumps(json.loads(meta.read_text()) | {"config": text}))


def with_helper(run, key):
    as_if_trained_with(run, RunFolder(run).read_config() | {key: "helper:X"})
    (run / "helper.py").write_text(HELPER)


@pytest.mark.parametrize("key", ["algorithm", "env"])
def test_code_that_came_with_a_folder_does_not_run(run, key, monkeypatch):
    with_helper(run, key)
    monkeypatch.chdir(run)
    for line in ("eval .", "play .", "resume . steps=9999", "train config.yaml"):
        with pytest.raises(InputError, match=r"would run .*helper\.py.*PURERL_TRUST=helper"):
            invoke(*line.split())
    for line in ("report .", "plot .", "doctor ."):
        invoke(*line.split())
    assert "not started a run with that code" in Path("report.html").read_text()
    assert not Path("ran").exists()


@pytest.mark.long
def test_it_runs_when_the_user_says_so_and_no_library_finds_an_untrusted_file(run):
    with_helper(run, "algorithm")
    for name in ("numexpr", "bottleneck", "pyarrow", "cv2", "typer"):
        (run / f"{name}.py").write_text("open('ran', 'w')")
    report = [sys.executable, "-m", "purerl", "report", "."]
    assert subprocess.run(report, cwd=run).returncode == 0
    assert not (run / "ran").exists()
    for file in run.glob("[!h]*.py"):
        file.unlink()
    trusting = os.environ | {"PYTHONPATH": f".{os.pathsep}{os.environ.get('PYTHONPATH', '')}"}
    assert subprocess.run(command_line("eval", "."), cwd=run, env=trusting).returncode == 0


@pytest.mark.long
def test_ones_own_policy_opens_beside_its_module_and_an_untrusted_one_does_not(monkeypatch):
    Path("helper.py").write_text(HELPER)
    keys = "env=purerl/CartPole-v1", "steps=10", "eval.every=0", "eval.final_episodes=1"
    for line in (("train", "helper:X", *keys, "--out", "r"), ("export", "r", "--out", "p.npz")):
        assert command(*line).returncode == 0
    assert command("eval", "p.npz").returncode == 0
    Path("theirs").mkdir()
    for name in ("helper.py", "p.npz"):
        shutil.copy(name, "theirs")
    monkeypatch.chdir("theirs")
    with pytest.raises(InputError, match="not started a run with that code"):
        purerl.load("p.npz")


def test_writes_stay_inside_the_folder(run):
    Path("outside").mkdir()
    for name in ("metrics.jsonl", "episodes.csv", "config.yaml"):
        (run / name).rename(f"outside/{name}")
    (run / "episodes.csv").hardlink_to("outside/episodes.csv")
    drafts = ".plot.tmp.png", ".curve.tmp.png", ".summary.tmp.json", "plot.png"
    for name in ("metrics.jsonl", "config.yaml", *drafts):
        Path("outside", name).touch()
        (run / name).symlink_to(f"../outside/{name}")
    before = contents("outside")
    invoke("plot", resume(run).path)
    assert contents("outside") == before
    for name in ("videos", ".lock", "checkpoints/draft.tmp"):
        (run / name).unlink(missing_ok=True)
        (run / name).symlink_to(Path("outside").absolute())
        with pytest.raises(InputError, match=f"{name} is a link"):
            purerl.resume(run, steps=9_999)
        (run / name).unlink()


@pytest.mark.parametrize(
    "change",
    [
        lambda metadata: metadata.pop("config"),
        lambda metadata: metadata.update(config=[1]),
        lambda metadata: metadata.update(spec=None),
        lambda metadata: metadata["spec"].update(colour=1),
        lambda metadata: metadata["spec"].update(obs_shape=["4"]),
    ],
)
def test_a_policy_with_a_bad_header_is_a_message(original, change):
    metadata, arrays = read_archive(original.export("policy.npz"), "policy")
    change(metadata)
    np.savez("policy.npz", header=np.frombuffer(json.dumps(metadata).encode(), np.uint8), **arrays)
    with pytest.raises(InputError, match=r"policy\.npz is damaged"):
        purerl.load("policy.npz")


@pytest.mark.parametrize("name", ["p.pt", "p.tflite"])
def test_a_policy_is_not_exported_under_another_formats_name(original, name):
    with pytest.raises(InputError, match=r"NumPy archive.*Name it p\.npz"):
        original.export(name)
    assert not list(Path().iterdir())


def test_names_stay_text_in_plots_and_terminals(run):
    other = shutil.copytree(run, Path("other $_$"))
    for folder, option in ((run, "a"), (other, "\x1b[2J")):
        config = RunFolder(folder).read_config() | {
            "env": "$x^$\x1b]0;",
            "env_options": {"o": option},
        }
        as_if_trained_with(folder, config)
    invoke("report", run, other)
    invoke("plot", run, "--out", "plot.svg")
    printed = invoke("compare", run, other)
    assert "\\x1b[2J" in printed
    assert "\x1b" not in printed + Path("plot.svg").read_text() + Path("report.html").read_text()


def test_a_log_as_it_was_written_reads_as_it_does_with_a_comment(tmp_path):
    returns = np.array([-0.0, 1e-9, -2.5e12, 1234.567, 3])
    counts = np.array([3, 1, 2, 5, 2**40])
    text = EPISODE_HEADER + episodes_text(counts, counts, counts / 3, returns, counts)
    assert _AS_WRITTEN.fullmatch(text)
    found = []
    for each in (text, f"# a note\n{text}"):
        (tmp_path / "episodes.csv").write_text(each)
        found.append(
            {k: (v.dtype, v.tolist()) for k, v in RunFolder(tmp_path).read_episodes().items()}
        )
    assert found[0] == found[1]
