"""`auto`, `minutes` and `agent.gamma=auto`, from what a user gives to a stored run."""

import math
from pathlib import Path

import chex
import pytest

import purerl
from purerl import InputError
from purerl.auto import planning, trials
from purerl.config.resolve import resolve
from tests.helpers import invoke
from tests.tasks import Jobs

POLE = "purerl/CartPole-v1"


def plan(source, **overrides):
    return planning.plan(source, overrides, lambda line: None)


@pytest.fixture
def thousand_a_second(monkeypatch):
    """Training at a known speed, on a clock that stands still."""
    monkeypatch.setattr(trials, "time_training", lambda *_: trials.Speed(1e-4, 1e-3, 0))
    monkeypatch.setattr(planning.Request, "seconds_left", property(lambda self: self.seconds))


def test_minutes_fix_the_steps_and_the_schedules(thousand_a_second):
    config, reasons, most_seconds = plan("ppo", env=POLE, minutes=10)
    assert 0.86 * 600_000 < config.steps < 0.98 * 600_000
    assert config.steps % (32 * 64) == 0
    assert config.agent.learning_rate.length == config.steps
    assert f"{config.steps:,} steps" in reasons[-1]
    assert 600 < most_seconds < 720


@pytest.mark.parametrize("minutes", [1, 60])
def test_a_stored_configs_schedules_are_fitted_too(minutes, thousand_a_second):
    stored = resolve("pqn", {"env": POLE}).to_config()
    config = plan(stored | {"search": {}}, minutes=minutes).config
    assert config.agent.epsilon.length == pytest.approx(0.2 * config.steps, abs=1)
    assert config.agent.learning_rate.length == config.steps != stored["steps"]
    assert round(config.steps / config.eval.every) == 10


def test_costly_evaluations_are_cut_unless_the_user_has_set_them(thousand_a_second):
    keys = {"env": POLE, "max_episode_steps": 10_000, "minutes": 1}
    config = plan("ppo", **keys).config
    assert config.eval.final_episodes < 100
    assert config.steps / config.eval.every < 5
    assert plan("ppo", **keys, eval={"final_episodes": 50}).config.eval.final_episodes == 50
    with pytest.raises(InputError, match="minutes: is too short"):
        plan("ppo", **keys, eval={"final_episodes": 500_000})


def test_a_warm_up_leaves_time_to_learn_or_is_refused(thousand_a_second):
    preset = {"algorithm": "dqn", "env": POLE, "steps": 1e7, "agent": {"warmup": 1e6}}
    config = plan(preset, minutes=1).config
    assert config.agent.warmup == config.steps // 4
    with pytest.raises(InputError, match=r"too few for an agent\.warmup of 1,000,000"):
        plan(purerl.DQN(warmup=1_000_000), env=POLE, minutes=1)


def test_what_auto_chose_yields_to_the_users_torso_and_says_so():
    agent = {"torso": purerl.networks.MLP(), "gamma": 0.9}
    config, reasons, _ = plan("auto", env="Pendulum-v1", steps=2_000, agent=agent)
    assert (config.algorithm, config.agent.torso) == ("simbav2", agent["torso"])
    assert reasons[-1] == "Your own values replace its choice of agent.gamma."


def test_an_override_of_steps_replaces_a_files_minutes(thousand_a_second):
    Path("own.yaml").write_text(f"algorithm: auto\nenv: {POLE}\nminutes: 10\n")
    assert plan("own.yaml").config.steps > 500_000
    assert plan("own.yaml", steps=5_000)[::2] == (
        plan("auto", env=POLE, steps=5_000).config,
        math.inf,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train ppo minutes=1 steps=10", "only one of the two"),
        ("train ppo minutes=0", "minutes: should be greater than 0"),
        ("train ppo minutes=soon", "minutes: should be"),
        ("train ppo minute=1", "Did you mean 'minutes'"),
        ("train auto algorithm=sac", "is what auto chooses"),
        ("train auto agent.atoms=5 steps=1e6", "The algorithm is ppo"),
        ("sweep auto seed=0,1", "go on from its config.yaml"),
        ("sweep ppo minutes=1,2", "go on from its config.yaml"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(arguments, message):
    with pytest.raises(InputError, match=message):
        invoke(*arguments.split(), f"env={POLE}")
    assert not list(Path().iterdir())


def test_any_agents_discount_can_follow_the_episodes():
    for limit, gamma in ((None, 0.996), (100, 0.98)):
        keys = {"env": POLE, "max_episode_steps": limit, "agent.gamma": "auto"}
        assert plan("dqn", **keys).config.agent.gamma == gamma


def test_auto_does_not_depend_on_a_name_and_the_users_keys_win():
    named = plan("auto", env="MountainCar-v0", steps=1e6).config
    unnamed = plan("auto", env=purerl.envs.make("MountainCar-v0").task, steps=1e6).config
    assert named.agent == unnamed.agent
    assert named.agent.exploration_bonus is not None
    own = plan("auto", env="MountainCar-v0", steps=1e6, num_envs=3, agent={"gamma": 0.5}).config
    assert (own.num_envs, own.agent.gamma) == (3, 0.5)


@pytest.mark.long
def test_a_run_that_is_late_ends_there_and_its_config_repeats_it(monkeypatch):
    keys = {"env": POLE, "steps": 20_000, "eval": {"final_episodes": 2, "checkpoint": "latest"}}
    config = resolve("a2c", keys)
    with monkeypatch.context() as patch:
        patch.setattr("purerl.run.run.plan", lambda *_: planning.Plan(config, most_seconds=0))
        late = purerl.train("a2c", progress=False)
    assert 0 < late.summary["steps"] == late.config["steps"] < late.config["planned_steps"]
    again = purerl.train(
        late.path / "config.yaml", out=late.path.with_name("again"), progress=False
    )
    chex.assert_trees_all_equal(again.state, late.state)


@pytest.mark.long
def test_auto_learns_a_users_task_by_its_mask_says_why_and_leaves_an_ordinary_run(capsys):
    run = purerl.train("auto", env=Jobs, steps=15_000)
    assert run.summary["return_mean"] > 3.8  # a random order of the jobs earns 2.1
    reasons = (run.path / "reasons.txt").read_text().splitlines()
    printed = capsys.readouterr().out
    assert any("mask" in line for line in reasons)
    assert all(line in printed for line in reasons)
    assert (run.config["algorithm"], run.config["action_mask"]) == ("dqn", True)


@pytest.mark.long
def test_training_is_timed_after_its_warm_up_and_trials_are_scored():
    agent = {"warmup": 90_000, "widths": [8], "critic_widths": [8], "updates_per_step": 2}
    config = resolve("simbav2", {"env": "Pendulum-v1", "agent": agent})
    speed = trials.time_training(config, 0.4)
    assert 0 < 3 * speed.warmup < speed.learning  # one has no updates, and the other two a step
    assert -2_000 < trials.score_training(config.replace(steps=100)).mean < -700
