import dataclasses
import os
import re
import shutil
import time
from pathlib import Path

import dask
import numpy as np
import pytest

import purerl
from benchmarks import tables
from purerl.agents.base import algorithms
from purerl.config import list_presets, yaml_io
from purerl.config.resolve import resolve
from purerl.config.schema import Checkpointing, Config, Eval, Stop
from purerl.data.options import DataOptions
from purerl.store.folder import RunFolder
from tests import manual
from tests.manual import ROOT, page

PAGES = [
    path.relative_to(ROOT).as_posix()
    for at in ("*.md", "docs/*.md", "benchmarks/*.md")
    for path in ROOT.glob(at)
]


def sweeps_rates_and_seeds(names):
    slow, fast = names["returns"].tolist()
    return max(slow) < 40 < 150 < min(fast) and len(set(fast)) == 3


def has_just_been_reset(names):
    history = names["resetting"].history
    (row,) = np.flatnonzero(history["resets"] > 0)
    after = purerl.load(names["resetting"].path, checkpoint="latest").state
    heads = [
        params["params"]["actions"]["kernel"] for params in (after.params, after.target_params)
    ]
    return (
        history["steps"][row] >= 21_000 and np.abs(heads[0]).max() < 0.13 < np.abs(heads[1]).max()
    )


def has_batch_statistics(names):
    statistics = names["sac"].state.params["network"]["batch_stats"]
    first, second = (statistics[f"critics_{n}"]["norm"]["mean"] for n in (0, 1))
    return np.abs(first).max() > 0.1 and np.abs(first - second).max() > 0.1


# What has to hold after the Python under a heading. On CartPole, chance is 22.
OUTCOMES = {
    "A loop around the train step": lambda names: names["score"] > 150,
    "Collect, sample and update yourself": lambda names: names["score"] > 150,
    "Many seeds and learning rates at once": sweeps_rates_and_seeds,
    "Whole runs": lambda n: (n["values"].shape, n["result"]["episodes"]) == ((5, 2), 10),
    "A run in pieces": lambda names: names["run"].summary["stopped_by"] == "episodes",
    "A task of your own": lambda names: names["run"].summary["return_mean"] == 1,
    "Train and export": lambda n: (
        n["run"].summary["success_rate"] > 0.95 and n["run"].summary["info_waiting"] < 20.1
    ),
    "Act without JAX": lambda names: names["action"].tolist() == [0, 2],
    "Train it": lambda n: (
        n["run"].summary["steps"] >= 160_000 and n["run"].summary["return_mean"] > 150
    ),
    "An auxiliary loss": lambda n: (
        np.divide(*n["denoising"].history["reconstruction"][[-1, 0]]) < 0.3
    ),
    "Something after each gradient step": has_just_been_reset,
    "Your own networks": has_batch_statistics,
    "Training and evaluation in one program": lambda names: names["scores"].min() > 100,
    "A log of your own": lambda names: abs(names["power"].item() - 1) < 0.1,
    "A task with two parts": lambda n: n["action"]["tool"].tolist() == [0, 1],
    "A set of things": lambda names: names["answers"].tolist() == [1, 0],
    "A callback": lambda names: names["run"].history["env_force_mag"][-1] < 10,
    "A research script": lambda names: names["metrics"]["return_mean"] > 100,
}
# These end in an error or need Slurm, and have tests of their own.
APART = "Your own functions", "A cluster"


def python_under(name, heading):
    return next(t for h, language, t in manual.blocks(name) if (h, language) == (heading, "python"))


@pytest.mark.filterwarnings("ignore:The learning rate has reached 0")
@pytest.mark.parametrize("name", sorted(name for name in PAGES if any(manual.blocks(name))))
@pytest.mark.long
def test_every_block_of_a_page_works(name, monkeypatch, offline_wandb):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("logs/PPO_1").mkdir(parents=True)
    Path("logs/PPO_1/progress.csv").write_text("time/total_timesteps,train/loss\n1,2\n")
    if "runs/lander" in page(name) and name != "README.md":
        manual.run("train", "ppo-lunarlander", "--out", "runs/lander")
        shutil.copytree("runs/lander", "runs/lander-2")
    names = {"__name__": __name__}
    for heading, language, text in manual.blocks(name):
        if file := re.match(r"# (\w+\.(py|ya?ml))\n", text):  # a later command uses it
            Path(file[1]).write_text(text)
        elif language == "yaml":
            resolve("dqn-cartpole", yaml_io.parse_value(text, name))
        elif language == "sh":
            for line in text.splitlines():
                manual.type_in(line)
        elif heading not in APART:
            exec(text, names)
            assert OUTCOMES.get(heading, bool)(names), heading
    if name == "docs/experiments.md":
        tuned = resolve("runs/search/best.yaml", {}).to_config()["agent"]
        assert RunFolder("runs/search/trials/0,seed=0").read_config()["agent"] == tuned


def test_each_outcome_has_its_heading_and_a_whole_agent_is_short():
    assert {*OUTCOMES, *APART} <= {block[0] for name in PAGES for block in manual.blocks(name)}
    assert len(python_under("docs/own-agent.md", "A whole agent").splitlines()) < 80
    for heading in ("An auxiliary loss", "Something after each gradient step", "Your own networks"):
        assert len(python_under("docs/changing-agents.md", heading).splitlines()) < 30


def test_the_readmes_finding_is_what_the_doctor_says():
    with pytest.raises(AssertionError) as failure:
        exec(python_under("README.md", APART[0]), {})
    assert f"```\n{failure.value.diagnosis.findings[0]}\n```" in page("README.md")


@pytest.mark.long
def test_the_readmes_script_gets_the_finding_shown():
    Path("train.py").write_text(python_under("README.md", "Why does it not learn?"))
    (finding,) = purerl.check.script("train.py", raises=False).findings
    assert f"```\n{finding}\n```" in page("README.md")


def test_the_slurm_script_asks_for_workers_that_the_sweep_can_use(monkeypatch):
    for name, script in (("sbatch", 'cp "$1" job.$$; mv job.$$ job; echo $$'), ("scancel", "")):
        Path(name).write_text(f"#!/bin/sh\n{script}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("DASK_CONFIG", str(Path.cwd()))

    def sweep(line):
        manual.type_in(line)
        deadline = time.monotonic() + 30
        while not Path("job").exists() and time.monotonic() < deadline:
            time.sleep(0.05)

    monkeypatch.setattr(os, "system", sweep)
    loopback = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with dask.config.set({"jobqueue.slurm.scheduler-options": loopback}):
        exec(python_under("docs/scaling.md", APART[1]), {})
    assert re.search(
        r"worker tcp://127\.0\.0\.1.* --resources CPU=8,GPU=1", Path("job").read_text()
    )


def test_every_link_leads_somewhere():
    for name in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page(name)):
            target = (ROOT / name).parent / path if path else ROOT / name
            assert target.exists(), (name, path)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", page(target).lower())
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], (
                    name
                )


def test_every_key_and_preset_is_documented():
    sections = {"": Config, "eval.": Eval, "stop.": Stop, "checkpoint.": Checkpointing}
    for prefix, kind in sections.items():
        for field in dataclasses.fields(kind):
            assert re.search(rf"`{prefix}{field.name}[`.]", page("docs/commands.md")), field.name
    for field in dataclasses.fields(DataOptions):
        assert f"`{field.name}`" in page("docs/data.md"), field.name
    for kind in algorithms().values():
        for field in dataclasses.fields(kind) if kind.__module__.startswith("purerl") else ():
            assert f"`{field.name}`" in page("docs/algorithms.md"), field.name
    for preset in list_presets():
        assert f"`{preset}`" in page("docs/performance.md") + page("docs/atari.md"), preset


@pytest.mark.parametrize("name", [path.relative_to(ROOT).as_posix() for path in tables.PAGES])
def test_the_tables_match_the_stored_results(name):
    text = page(name)
    emptied = re.sub(r"(?m)^\|.*\n(?=(\|.*\n)*<!-- end)", "", text)
    assert emptied != text == tables.with_tables(emptied)
