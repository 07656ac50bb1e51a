"""The health metrics and findings of purerl's own runs."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purerl
from purerl import check
from purerl.doctor import catalogue
from purerl.health.findings import RANKED
from purerl.health.runs import diagnose_rows, facts_from_config, facts_from_summary
from tests.counters import Counter
from tests.helpers import KEY, SPEC, invoke, plain, small


def ids(run):
    return [finding.id for finding in check.run(run, raises=False).findings]


def test_health_metrics_have_their_known_values():
    agent = plain(purerl.DQN)(widths=[4], prioritized=True, capacity=8)
    state = agent.init(KEY, SPEC)
    hidden = {"kernel": jnp.array([[1.0, 0, 0, -1]]), "bias": jnp.array([0.0, 0, 1, 0])}
    head = {"kernel": jnp.array([[1.0, 0], [0, 0], [0, 2.5], [0, 0]]), "bias": jnp.zeros(2)}
    state = state.replace(params={"params": {"torso": {"Dense_0": hidden}, "actions": head}})
    replay = agent.init_replay(state, 1)
    replay = replay.replace(priorities=purerl.replay.Priorities.create(jnp.array([1.0, 3, 0])))
    metrics = agent.vitals(state, replay, jnp.array([[1.0], [2], [2], [4.5]]))
    wanted = {"dead_units": 0.75, "action_spread": 0.25, "obs_diversity": 0.75, "value_mean": 3}
    wanted |= {"value_spread": 0.75**0.5, "priority_evenness": 0.8, "replay_diversity": 0.25}
    assert {name: float(metrics[name]) for name in wanted} == pytest.approx(wanted)


@pytest.mark.long
def test_a_failing_run_prints_each_finding_once_and_its_folder_and_report_agree(capsys):
    agent = {"widths": [8], "warmup": 100, "capacity": 1000, "learning_rate": 3}
    agent |= {"layer_norm": False, "normalize_obs": False, "dueling": False, "rollout_length": 8}
    agent |= {"gamma": 0.99, "target_period": 500, "noise_span": 1}
    agent |= {"epsilon": {"type": "linear", "start": 1, "end": 0.05, "over": 0.2, "unit": "run"}}
    small(steps=6000, agent=agent, out="run", progress=True)
    purerl.resume("run", steps=7000)
    output = capsys.readouterr().out
    told = re.findall(r"\[([a-z-]+)\]", output)
    assert output.index("unusual-settings") < output.index("evaluation")
    assert sorted(told) == sorted(set(told))
    assert {"unusual-settings", "units-dead", "values-collapsed"} <= set(ids("run")) <= set(told)
    invoke("report", "run")
    assert "The network has collapsed" in Path("run/report.html").read_text()


@pytest.mark.long
def test_a_run_that_ended_in_a_nan_says_so():
    with pytest.raises(purerl.RunError):
        small(Counter, env_options={"fault": "reward", "at": 50}, out="run")
    (finding,) = check.run("run", raises=False).findings
    assert finding.evidence == "Counter gave a NaN or infinite reward at step 472."


@pytest.mark.long
def test_the_doctor_changes_no_parameter_and_can_be_turned_off():
    on, off = small(), small(doctor=False)
    jax.tree.map(np.testing.assert_array_equal, on.state, off.state)
    assert ("value_spread" in on.history, "value_spread" in off.history) == (True, False)
    assert "Without value_spread" in invoke("doctor", off.path)


def evaluation_findings(evaluations, final=None, std=0, **agent):
    """Of a run whose training returns on Pong rise from −21 to 17."""
    rows = [{"steps": 10_000 * i, "return_mean": min(-25 + 4 * i, 17)} for i in range(1, 21)]
    for row, score in zip(rows[::-1], evaluations[::-1], strict=False):
        row |= {"eval_return_mean": score, "eval_return_std": std}
    facts = facts_from_config({"agent": agent, "eval": {"episodes": 4}}, images=True)
    if final is not None:
        facts |= facts_from_summary({"return_mean": final, "return_std": std, "episodes": 4})
    return diagnose_rows("", rows, facts).findings


@pytest.mark.parametrize(
    ("slope", "finding", "excuse"),
    [
        (0, "no-reward-signal", lambda i: {"reward_min": -1, "reward_max": 1}),
        (-1, "not-improving", lambda i: {"level": i // 10}),
        (-1, "not-improving", lambda i: {"env_wind": i}),
        (-1, "not-improving", lambda i: {"info_return_fox": i, "info_return_hen": -3 * i}),
    ],
)
def test_returns_are_not_judged_between_rivals_or_across_tasks(slope, finding, excuse):
    def found(more):
        rows = [{"steps": 10_000 * i, "return_mean": slope * i} | more(i) for i in range(1, 21)]
        return [each.id for each in diagnose_rows("", rows, {"finished": True}).findings]

    assert found(excuse) == []
    assert found(lambda i: {"env_wind": 2, "info_return_a": i, "info_return_b": i}) == [finding]


def test_an_evaluation_against_another_opponent_is_not_compared_with_training():
    rows = [{"steps": 10_000 * i, "return_mean": min(i / 10, 1)} for i in range(1, 21)]
    for opponent, count in ((None, 1), ("random", 1), ("rival:perfect", 0)):
        facts = facts_from_config({"opponent": "random", "eval": {"opponent": opponent}}, False)
        assert len(diagnose_rows("", rows, facts | {"final_return": -1}).findings) == count


def test_an_evaluation_far_below_training_is_a_finding():
    (finding,) = evaluation_findings([], final=-21.0, eval_policy="greedy")
    assert finding.id == "evaluation-disagrees"
    assert "from -21 to 17, but evaluation gives -21" in finding.evidence
    assert "eval_policy=sampled" in finding.fix
    (finding,) = evaluation_findings([-21, -20, -12], eval_epsilon=0.05)
    assert "greed" not in finding.cause


@pytest.mark.parametrize(
    ("evaluations", "final"), [([-21, -21], None), ([-21, 15, -21], None), ([-21] * 3, 16), ([], 0)]
)
def test_a_passing_or_small_gap_to_training_is_none(evaluations, final):
    assert not evaluation_findings(evaluations, final)


@pytest.mark.parametrize(("evaluations", "final"), [([-15] * 3, None), ([], -15)])
def test_a_gap_to_training_has_to_stand_clear_of_the_evaluations_noise(evaluations, final):
    assert evaluation_findings(evaluations, final, std=2)
    assert not evaluation_findings(evaluations, final, std=12)


@pytest.mark.long
def test_a_run_reports_that_its_final_evaluation_disagrees(capsys):
    class Stubborn(purerl.PPO):
        def act(self, state, obs, key, memory=None, mode="train"):
            action, memory, extras = super().act(state, obs, key, memory, mode)
            return action if mode == "train" else 0 * action, memory, extras

    keys = {"steps": 30_000, "eval": {"every": 0, "final_episodes": 5}}
    run = purerl.train(Stubborn(learning_rate=3e-3), env="purerl/CartPole-v1", **keys)
    assert "[evaluation-disagrees]" in capsys.readouterr().out
    assert ids(run.path) == ["evaluation-disagrees"]


def test_every_finding_has_its_section_in_order():
    root = Path(purerl.__file__).parent
    page = (root.parent / "docs/findings.md").read_text(encoding="utf-8")
    assert tuple(re.findall(r"^### (.+)$", page, re.MULTILINE)) == RANKED
    paths = [*root.glob("doctor/**/*.py"), *root.glob("health/*.py")]
    source = "".join(path.read_text(encoding="utf-8") for path in paths)
    source += "".join(f'"{fault.id}"' for fault in catalogue.read()["faults"].values())
    assert [name for name in RANKED if source.count(f'"{name}"') < 2] == []
