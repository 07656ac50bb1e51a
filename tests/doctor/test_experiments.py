"""The experiments that tell the code from the settings from the task, and their measures."""

import copyreg
import math
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import purerl
from purerl.doctor.script.control import _copy
from purerl.doctor.script.curves import Curve, Scale
from purerl.doctor.script.experiments import Experiments, Script, Trial, Verdict, format_return
from purerl.doctor.script.recipe import Recipe, read_recipe
from purerl.doctor.script.reports import Reports
from purerl.doctor.script.watchers.recording import as_transition, with_truncation
from purerl.doctor.script.watchers.timeline import as_numbers

SCALE = Scale(random=20, good=500, noise=5)
USUAL = {
    "learning_rate": 1e-3,
    "gamma": 0.99,
    "epsilon": {"type": "piecewise", "points": [[0, 0.1]]},
}


@pytest.mark.parametrize(("score", "text"), [(499.6, "500"), (21.34, "21.3"), (0.004, "0.0040")])
def test_a_small_return_is_not_rounded_to_nothing(score, text):
    assert format_return(score) == text


def curve(steps, learns_at=math.inf):
    ends = np.arange(100, steps + 1, 100)
    return Curve(ends, np.where(ends > learns_at, 500.0, 20.0))


class Lab:
    """Agents that learn after `needs` steps, unless their discount is low."""

    def __init__(self, settings, steps=50_000, finished=True, needs=10_000, learns_at=math.inf):
        recipe = Recipe("dqn", USUAL | settings, set(USUAL | settings))
        self.own, self.needs = Script(curve(steps, learns_at), recipe, finished), needs

    def script(self, wait=False):
        return self.own

    def train(self, trial, bar, seed):
        learns = trial.settings.get("gamma", 0.99) > 0.9 and trial.settings.get("normalize_obs", 1)
        return curve(trial.steps, self.needs if learns else math.inf)

    def defaults(self, algorithm):
        return USUAL

    def findings(self):
        return []

    def say(self, text):
        pass


def decide(*arguments, **keywords):
    """The verdict, or none if it does not stand against the script's curve."""
    verdict = Experiments(lab := Lab(*arguments, **keywords), SCALE).decide()
    return verdict if verdict.stands(lab.own.curve, SCALE, lab.own.finished) else Verdict(None)


def test_the_code_is_blamed_if_the_same_settings_learn():
    assert decide({}).blame == "code"


def test_the_code_is_not_blamed_if_the_learning_rate_could_not_be_read():
    (lab := Lab({})).own.recipe.read.remove("learning_rate")
    verdict = Experiments(lab, SCALE).decide()
    assert (verdict.blame, "learning_rate could not be read" in verdict.note) == (None, True)


def test_a_task_that_random_play_always_solves_is_not_blamed():
    assert Experiments(Lab({}, needs=math.inf), Scale(20, 20, 0)).decide().blame is None


def test_the_setting_that_hurts_is_named_and_not_the_most_unusual_one():
    verdict = decide({"gamma": 0.5, "learning_rate": 1.0})
    assert (verdict.blame, verdict.setting) == ("settings", "gamma")
    assert "gamma 0.5" in verdict.findings[0].cause


def test_groups_that_hurt_only_together_are_all_named():
    class Picky(Lab):
        def train(self, trial, bar, seed):
            hurt = {"gamma", "learning_rate"} & trial.settings.keys()
            return curve(trial.steps, math.inf if hurt else self.needs)

    (found,) = Experiments(Picky({"gamma": 0.5, "learning_rate": 1.0}), SCALE).decide().findings
    assert found.cause == "The script has gamma 0.5, learning_rate 1."


def test_the_task_is_blamed_for_observations_that_only_have_to_be_scaled():
    verdict = decide({"normalize_obs": False})
    assert (verdict.blame, verdict.findings[0].id) == ("task", "wild-scale")


def test_a_task_whose_returns_never_vary_is_blamed_while_the_script_runs_on():
    lab = Lab({}, needs=math.inf, finished=False)
    lab.train = lambda trial, *_: Curve(curve(trial.steps).steps, 0 * curve(trial.steps).returns)
    lab.own = lab.own._replace(curve=lab.train(Trial("dqn", {}, 50_000, 0)))
    assert "same return" in Experiments(lab, Scale(0, 0, 0)).decide().findings[0].message


@pytest.mark.parametrize(
    ("steps", "returns", "finished", "stands"),
    [
        (1_000_000, [20, 20, 250], True, True),  # it gets there a hundred times later
        (60_000, [20, 20, 250], True, False),
        (1_000_000, [20, 20, 500], True, False),
        (200_000, [20, 30, 60], False, False),  # still on its way
        (200_000, [20, 20, 20], False, True),
    ],
)
def test_a_slow_learner_is_accused_only_if_it_is_far_behind(steps, returns, finished, stands):
    ends = curve(steps).steps
    own = Curve(ends, np.interp(ends, np.linspace(0, steps, 3), returns))
    assert Verdict("settings", bar=190, steps=8_000).stands(own, SCALE, finished) == stands


@pytest.mark.parametrize(
    ("kinds", "algorithm"), [({"optimizer"}, "dqn"), ({"optimizer", "continuous"}, "sac")]
)
def test_the_control_runs_agent_suits_the_actions_whatever_the_source_mentions(kinds, algorithm):
    (reports := Reports([])).kinds = kinds
    assert read_recipe(reports, "import sac, dqn").algorithm == algorithm


def test_settings_that_fail_in_a_longer_run_too_are_blamed_in_a_script_that_is_too_short():
    late = [Verdict(blame, bar=190, steps=100_000) for blame in ("settings", "code")]
    assert [each.stands(curve(20_000), SCALE, True) for each in late] == [True, False]


def test_an_environment_that_holds_a_file_is_copied(monkeypatch):
    monkeypatch.setattr("copyreg.pickle", partial(monkeypatch.setitem, copyreg.dispatch_table))
    with Path("log").open("w") as file:
        other = _copy(env := SimpleNamespace(log=file, state=[0]))
    assert (other.log is file, other.state is env.state) == (True, False)


def test_no_group_of_settings_is_named_on_the_word_of_one_seed():
    class OutOfTime(Lab):
        def train(self, trial, bar, seed):
            between = trial.settings and "gamma" not in trial.settings
            return curve(100) if between and seed else super().train(trial, bar, seed)

    verdict = Experiments(OutOfTime({"gamma": 0.5}), SCALE).decide()
    assert (verdict.blame, verdict.setting) == ("settings", "")


@pytest.mark.parametrize(("needs", "words"), [(100_000, "more steps"), (math.inf, "either")])
def test_the_task_is_blamed_if_the_defaults_fail_too(needs, words):
    verdict = decide({}, needs=needs)
    assert verdict.blame == "task"
    assert words in verdict.findings[0].message


FALLING = {"type": "piecewise", "points": [[step, 1 - step / 10] for step in range(5)]}


@pytest.mark.parametrize(
    "lab",
    [
        {"settings": {}, "learns_at": 40_000},  # later than purerl, but it learns
        {"settings": {}, "steps": 15_000, "finished": False},
        {"settings": {}, "needs": math.inf, "finished": False},
        {"settings": {"gamma": 0.5, "epsilon": FALLING}, "finished": False},
    ],
)
def test_a_script_that_learns_or_may_yet_learn_is_not_accused(lab):
    assert decide(**lab).blame is None


def test_short_episodes_that_reach_the_goal_count_beside_long_and_noisy_random_ones():
    lengths = np.random.default_rng(0).geometric(1 / 160, 125)
    chance = Curve(lengths.cumsum(), 1.1 - 0.1 * lengths)
    solved = Curve(np.arange(1, 1_001) * 6, np.full(1_000, 0.5))
    assert chance.noise > 0.5 - chance.returns.mean()
    assert Scale(chance.returns.mean(), 0.5, chance.noise_for(solved)).share(solved.best) == 1
    assert chance.noise_for(Curve.of([])) == chance.noise


def test_chance_does_not_count_as_learning():
    random = np.random.default_rng(0)
    chance, *others = (
        Curve(np.arange(1, 5_001) * 8, 1.0 * (random.random(5_000) < 0.05)) for _ in range(20)
    )
    scale = Scale(0.05, 0.7, chance.noise)
    assert all(scale.share(each.best) < 0.2 and each.rise() is None for each in others)
    assert curve(20_000, 10_000).rise() == (20, 500)
    assert curve(20_000, 10_000).steps_to(500) == 12_000
    lucky = Curve(np.arange(1, 301) * 200, 1.0 * (np.arange(300) == 200))
    assert (lucky.rise(), Scale(0, lucky.best, 0).is_learning(lucky)) == (None, False)
    assert (Curve.of([]).best, Curve.of([]).rise()) == (-math.inf, None)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (([1], 2.0, False, {}), ([1], 2.0, False, {})),
        ((2.0, True, 70), (None, 2.0, True)),  # a reward, an end and a score
        ((2.0, [1], True), ([1], 2.0, True)),
        ((3, 0.5), None),  # an agent's action and its probability
        (None, None),
    ],
)
def test_a_plain_class_may_return_its_results_in_any_order(result, expected):
    assert as_transition(result) == expected


@pytest.mark.parametrize(
    ("rest", "ends"),
    [
        ((True,), (True, False)),
        ((True, {"TimeLimit.truncated": True}), (False, True)),
        ((True, 70), (True, False)),  # a score
        ((False, True, {}), (False, True)),
        ((False, None, None), (False, False)),
    ],
)
def test_every_interface_tells_termination_from_truncation(rest, ends):
    assert with_truncation(([1], 2.0, *rest))[2:4] == ends


def test_an_observation_may_be_any_nest_of_numbers_and_text():
    assert as_numbers([{"x": 1, "y": [2, 3]}, (4, [5, 6])]).tolist() == [1, 2, 3, 4, 5, 6]
    assert as_numbers("left") == as_numbers("left") != as_numbers("right")


def test_an_agents_action_log_probability_and_value_are_no_transition():
    assert as_transition((np.int64(1), np.float32(-0.7), np.float32(3)), certain=False) is None


def test_a_class_whose_actions_are_objects_runs_with_its_keywords():
    text = """import enum
Move = enum.Enum("Move", "LEFT RIGHT")
class Game:
    def play_step(self, action):
        return 1.0, False, 0
class Agent:
    def play(self, env):
        env.play_step(Move.LEFT)
game = Game()
for _ in range(100):
    Agent().play(env=game)
"""
    Path("train.py").write_text(text)
    diagnosis = purerl.check.script("train.py", seconds=30, raises=False)
    assert ("No update was seen" in diagnosis.inconclusive, diagnosis.skipped) == (True, [])


CORRIDOR = """import random
import gymnasium
import numpy as np

class Corridor:
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self):
        self.place, self.time = 0, 0
        return self.place

    def step(self, action):
        self.place, self.time = max(self.place + 2 * action - 1, 0), self.time + 1
        return self.place, float(self.place == 5) - 0.02, self.place == 5 or self.time == 50

alpha, gamma = 0.1, 0.95
env, q, epsilon = Corridor(), np.zeros((6, 2)), 1.0
for episode in range(1_500):
    state, done = env.reset(), False
    while not done:
        action = random.randrange(2) if random.random() < epsilon else int(q[state].argmax())
        later, reward, done = env.step(action)
        target = {reward} + gamma * (later < 5) * q[later].max()
        q[state, action] += alpha * (target - q[state, action])
        state = later
    epsilon = max(0.05, 0.99 * epsilon)
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("reward", "expected"),
    [("reward", None), ("reward - 0.3 * later**2", "fault-in-code")],
)
def test_the_control_run_trains_on_the_scripts_own_class(reward, expected):
    Path("train.py").write_text(CORRIDOR.format(reward=reward))
    diagnosis = purerl.check.script("train.py", raises=False)
    assert [finding.id for finding in diagnosis.findings] == [expected] * bool(expected)
    assert expected or "Its return reaches" in diagnosis.verified[0]
