import dataclasses
import re
from pathlib import Path

import pytest

from benchmarks.tables import with_tables
from purerl.store import presets
from purerl.store.config import Checkpointing, Config, Eval, Stop, algorithms

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def script(name, heading):
    return re.search(rf"## {heading}\n.*?```python\n(.*?)```", page(name), re.DOTALL)[1]


@pytest.mark.parametrize(
    "heading", ["A loop around the train step", "Collect, sample and update yourself"]
)
def test_the_research_scripts_learn(heading):
    names = {}
    exec(script("docs/scripts.md", heading), names)
    assert names["score"] > 150  # chance is 22


def test_every_key_and_preset_is_documented():
    sections = {"": Config, "eval.": Eval, "stop.": Stop, "checkpoint.": Checkpointing}
    for prefix, kind in sections.items():
        for field in dataclasses.fields(kind):
            assert re.search(rf"`{prefix}{field.name}[`.]", page("docs/commands.md")), field.name
    for kind in algorithms().values():
        for field in dataclasses.fields(kind) if kind.__module__.startswith("purerl") else ():
            assert f"`{field.name}`" in page("docs/algorithms.md"), field.name
    for preset in presets.presets():
        assert f"`{preset}`" in page("docs/performance.md"), preset


def test_the_tables_of_figures_are_those_of_the_results():
    figures = page("docs/performance.md")
    emptied = re.sub(r"(?m)^\|.*\n(?=(\|.*\n)*<!-- end)", "", figures)
    assert emptied != figures == with_tables(emptied)


def test_the_example_of_whole_runs():
    names = {}
    exec(script("docs/python.md", "Whole runs"), names)
    assert (names["values"].shape, names["result"]["episodes"]) == ((5, 2), 10)


def test_the_example_of_a_run_in_pieces():
    names = {}
    exec(script("docs/python.md", "A run in pieces"), names)
    assert names["run"].summary["stopped_by"] == "episodes"


def test_the_doctors_examples():
    for heading in ("Your function", "Your environment", "Your agent", "Your own loop"):
        exec(script("docs/doctor.md", heading), {})


def test_the_readmes_finding_is_what_the_doctor_says():
    code, output = re.search(
        r"```python\n(.*?)```\n+```\n(.*?)\n```", page("README.md"), re.DOTALL
    ).groups()
    with pytest.raises(AssertionError) as failure:
        exec(code, {})
    assert str(failure.value.diagnosis.findings[0]) == output


def test_the_sweep_over_seeds_and_learning_rates():
    names = {}
    exec(script("docs/scripts.md", "Many seeds and learning rates at once"), names)
    slow, fast = names["returns"].tolist()
    assert max(slow) < 40 < 150 < min(fast)
    assert len(set(fast)) == 3


def test_the_readmes_script_learns():
    names = {}
    exec(script("README.md", "Your own loop"), names)
    assert names["metrics"]["return_mean"] > 100


def test_an_agent_of_ones_own_learns_and_resumes():
    names, agent = {"__name__": __name__}, script("docs/own-agent.md", "The agent")
    exec(agent + script("docs/own-agent.md", "Train it"), names)
    assert len(agent.splitlines()) < 80
    assert names["run"].summary["steps"] >= 160_000
    assert names["run"].summary["return_mean"] > 150  # chance is 22


def test_a_task_of_ones_own_is_learnt():
    names = {}
    exec(script("docs/environments.md", "A task of your own"), names)
    assert names["run"].summary["return_mean"] == 1
