"""The vital signs of this project's own runs."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purerl
from purerl import check
from purerl.doctor.findings import RANKED
from tests.helpers import KEY, SPEC, Counter, invoke, small


def ids(run):
    return [finding.id for finding in check.run(run, raises=False).findings]


def test_vital_signs_have_their_known_values():
    agent = purerl.DQN(widths=[4], prioritized=True, capacity=8)
    state = agent.init(KEY, SPEC)
    hidden = {"kernel": jnp.array([[1.0, 0, 0, -1]]), "bias": jnp.array([0.0, 0, 1, 0])}
    head = {"kernel": jnp.array([[1.0, 0], [0, 0], [0, 2.5], [0, 0]]), "bias": jnp.zeros(2)}
    state = state.replace(params={"params": {"torso": {"Dense_0": hidden}, "actions": head}})
    replay = agent.init_replay(state, 1)
    replay = replay.replace(priorities=purerl.replay.Priorities.create(jnp.array([1.0, 3, 0])))
    signs = agent.vitals(state, replay, jnp.array([[1.0], [2], [2], [4.5]]))
    wanted = {"dead_units": 0.75, "action_spread": 0.25, "obs_diversity": 0.75, "value_mean": 3}
    wanted |= {"value_spread": 0.75**0.5, "priority_evenness": 0.8, "replay_diversity": 0.25}
    assert {name: float(signs[name]) for name in wanted} == pytest.approx(wanted)


def test_a_sick_run_hears_of_each_finding_once_and_its_folder_and_report_agree(capsys):
    agent = {"widths": [8], "warmup": 100, "capacity": 1000, "learning_rate": 3}
    small(steps=6000, agent=agent, out="run", progress=True)
    purerl.resume("run", steps=7000)
    output = capsys.readouterr().out
    told = re.findall(r"\[([a-z-]+)\]", output)
    assert output.index("unusual-settings") < output.index("evaluation")
    assert sorted(told) == sorted(set(told))
    assert {"unusual-settings", "units-dead", "values-collapsed"} <= set(ids("run")) <= set(told)
    invoke("report", "run")
    assert "The network has collapsed" in Path("run/report.html").read_text()


def test_a_run_that_ended_in_a_nan_says_so():
    with pytest.raises(purerl.RunError):
        small(Counter, env_options={"fault": "reward", "at": 50}, out="run")
    (finding,) = check.run("run", raises=False).findings
    assert finding.evidence == "Counter gave a NaN or infinite reward at step 472."


def test_the_doctor_changes_no_parameter_and_can_be_turned_off():
    on, off = small(), small(doctor=False)
    jax.tree.map(np.testing.assert_array_equal, on.state, off.state)
    assert ("value_spread" in on.history, "value_spread" in off.history) == (True, False)
    assert "Without value_spread" in invoke("doctor", off.path)


def test_every_finding_has_its_section_in_order():
    root = Path(purerl.__file__).parent
    page = (root.parent / "docs/findings.md").read_text(encoding="utf-8")
    assert tuple(re.findall(r"^### (.+)$", page, re.MULTILINE)) == RANKED
    source = "".join(path.read_text(encoding="utf-8") for path in (root / "doctor").rglob("*.py"))
    assert [name for name in RANKED if source.count(f'"{name}"') < 2] == []
