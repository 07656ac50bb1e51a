"""What `auto` chooses from given measurements."""

import dataclasses

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from purerl.agents.base import agent_class
from purerl.agents.contract import refuse_unused
from purerl.auto import rules
from purerl.auto.measurements import Measurements
from purerl.auto.trials import Score
from purerl.config.resolve import nest
from purerl.envs import spec_from_spaces
from purerl.envs.goals import Distance

VECTOR, GRID = spaces.Box(-1, 1, (6,)), spaces.Box(0, 9, (5, 5, 2), np.int64)
PIXELS, BOARD = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Box(0, 1, (10, 10, 4))
GOALS = spaces.Dict(achieved_goal=VECTOR, desired_goal=VECTOR)
CHOICE, CHOICES, FORCES = spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))
UNBOUNDED = spaces.Box(-np.inf, np.inf, (2,))
TEN_MINUTES = rules.Budget(600, 100e9)
SPARSE = {"usual_reward": 0.0, "unusual_share": 0.0, "largest_reward": 0.0}


def task(obs=VECTOR, action=CHOICE, **changes):
    spec = spec_from_spaces("Task", obs, action)
    usual = {
        "spec": dataclasses.replace(spec, goals=Distance(0.1, True) if obs is GOALS else None),
        **{"step_seconds": 30e-6, "time_limit": 1_000, "episode_length": 50, "terminations": 1},
        **{"random_return": 0, "usual_reward": 0.3, "unusual_share": 1, "largest_reward": 2},
        **{"goal_distance": 0.5 * (obs is GOALS), "goal_motion": 0.01 * (obs is GOALS)},
        **{"cells": 50 * (obs is GRID), "hidden_share": 0},
    }
    return Measurements(**usual | changes)


def keys(measurements, budget=TEN_MINUTES):
    return rules.choose(measurements, budget)[0].keys


@pytest.mark.parametrize(
    ("measurements", "algorithm"),
    [
        (task(), "ppo"),
        (task(step_seconds=0.01), "dqn"),
        (task(action=CHOICES, step_seconds=0.01), "ppo"),
        (task(action=FORCES), "simbav2"),
        (task(action=FORCES, step_seconds=0.01), "sac"),
        (task(spaces.Box(-1, 1, (300,)), FORCES, step_seconds=0.01), "simbav2"),
        (task(action=UNBOUNDED), "ppo"),
        (task(action=FORCES, hidden_share=0.5), "recurrentppo"),
        (task(PIXELS), "qrdqn"),
        (task(BOARD), "ppo"),
        (task(BOARD, step_seconds=0.01), "qrdqn"),
        (task(GRID), "ppo"),
        (task(GOALS), "dqn"),
    ],
)
def test_the_algorithm(measurements, algorithm):
    assert keys(measurements)["algorithm"] == algorithm


@given(
    st.sampled_from([VECTOR, GRID, PIXELS, GOALS]),
    st.sampled_from([CHOICE, CHOICES, FORCES, UNBOUNDED]),
    st.fixed_dictionaries(
        {
            "step_seconds": st.sampled_from([1e-7, 1e-5, 1e-3, 1.0]),
            "time_limit": st.sampled_from([None, 1, 50, 1_000, 10**9]),
            "terminations": st.sampled_from([0, 1]),
            "hidden_share": st.sampled_from([0, 1]),
        }
    ),
    st.sampled_from([{}, SPARSE]),
    st.sampled_from([rules.Budget(10, 1e9), TEN_MINUTES, rules.Budget(1e5, 5e11, 1_000)]),
)
def test_every_choice_is_an_agent_that_suits_the_task_and_uses_each_setting(
    obs, action, changes, rewards, budget
):
    measurements = task(obs, action, **changes, **rewards)
    for choice in rules.choose(measurements, budget):
        data = nest(choice.keys)
        agent = agent_class(data["algorithm"])(**data.get("agent", {})).for_task(measurements.spec)
        agent.check(measurements.spec, data.get("num_envs", 8))
        refuse_unused(agent, measurements.spec)
        assert choice.reasons


def test_the_discount_follows_the_episodes():
    limits = 10, 50, 200, 1_000, 5_000
    assert [rules.discount(task(time_limit=n)) for n in limits] == [0.95, 0.96, 0.99, 0.998, 0.999]
    assert rules.discount(task(time_limit=None, episode_length=100)) == 0.995


def test_a_costlier_simulator_gets_more_updates_and_more_time_a_wider_critic():
    cheap, costly = (
        keys(task(action=FORCES, step_seconds=s, terminations=0)) for s in (1e-5, 1e-2)
    )
    assert (cheap["agent.updates_per_step"], costly["agent.updates_per_step"]) == (1 / 4, 2)
    brief = (task(action=FORCES, step_seconds=s, terminations=0) for s in (1e-5, 1e-3))
    assert [keys(x, rules.Budget(60, 100e9))["agent.critic_widths"] for x in brief] == [[32], [64]]
    hour = keys(task(action=FORCES, terminations=0), rules.Budget(3_600, 100e9))
    assert hour["agent.critic_widths"] > cheap["agent.critic_widths"]


def test_only_a_reward_that_random_play_cannot_tell_apart_gets_a_bonus():
    constant = {"usual_reward": 1.0, "unusual_share": 0.0}
    cases = task(), task(**SPARSE), task(**constant), task(**constant, terminations=0)
    assert ["agent.exploration_bonus" in keys(each) for each in cases] == [False, True, False, True]


def test_sparse_goals_are_shaped_in_proportion_to_what_is_at_stake():
    sparse = task(GOALS, FORCES, usual_reward=-1.0, unusual_share=0.05, time_limit=60)
    assert keys(sparse)["agent.goal_shaping"] == pytest.approx(2 / 3 * 30 / 0.5, rel=0.01)
    assert keys(sparse)["agent.goal_motion_bonus"].extremes() == (3, 0)
    assert "agent.goal_motion_bonus" not in keys(dataclasses.replace(sparse, goal_motion=0.9))
    assert "agent.goal_shaping" not in keys(task(GOALS, FORCES))


def test_a_longer_horizon_is_tried_only_where_episodes_run_their_length_and_has_to_win_clearly():
    endless = task(action=FORCES, terminations=0)
    assert [c.keys["agent.gamma"] for c in rules.choose(endless, TEN_MINUTES)] == [0.99, 0.998]
    assert len(rules.choose(task(action=FORCES), TEN_MINUTES)) == 1
    rivals = Score(55, 1), Score(65, 1), Score(65, 20), Score(10, 1)
    assert [rules.winner([Score(40, 1), rival], endless) for rival in rivals] == [0, 1, 0, 0]
