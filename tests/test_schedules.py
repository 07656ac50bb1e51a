import jax
import pytest

from purerl import DQN, InputError
from purerl.schedules import Exponential, Function, Linear, Piecewise, Schedule

POINTS = [(10, 1.0), (20, 3.0), (40, 0.0)]


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (Linear(1, 0.1, over=100), {0: 1, 50: 0.55, 100: 0.1, 2**31 - 1: 0.1}),
        (Exponential(1, 0.1, factor=0.5, every=10), {0: 1, 20: 0.25, 2**31 - 1: 0.1}),
        (Exponential(1, 8, factor=2), {2: 4, 2**31 - 1: 8}),
        (Piecewise(POINTS), {0: 1, 15: 2, 30: 1.5, 99: 0}),
        (Piecewise(POINTS, interpolate=False), {0: 1, 19: 1, 20: 3, 39: 3, 40: 0}),
        (Function(lambda step: 2 * step), {4: 8}),
    ],
)
def test_values(schedule, values):
    at = jax.jit(lambda schedule, step: schedule(step, 7))
    assert {step: at(schedule, step).item() for step in values} == pytest.approx(values)


def test_counting_episodes():
    epsilon = Exponential(1, 0.1, factor=0.996, unit="episodes")
    assert epsilon(steps=10**6, episodes=100) == pytest.approx(0.996**100, rel=1e-5)
    assert epsilon(steps=0, episodes=1000) == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("relative", "absolute"),
    [
        (Linear(1, 0, over=0.1, unit="run"), Linear(1, 0, over=100)),
        (Exponential(1, 0, 0.5, every=0.5, unit="run"), Exponential(1, 0, 0.5, every=500)),
        (Piecewise([(0, 1), (0.5, 0)], unit="run"), Piecewise([(0, 1), (500, 0)])),
    ],
)
def test_fractions_of_the_run_become_steps(relative, absolute):
    assert DQN(epsilon=relative).absolute(1000).epsilon == absolute
    assert Schedule.from_config(relative.to_config()) == relative
    with pytest.raises(InputError, match="absolute"):
        relative(5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Linear(1, 0, over=0), "over: should be greater than 0"),
        (lambda: Exponential(1, 0.1, factor=2), "factor"),
        (lambda: Piecewise([(5, 1), (2, 0)]), "rising"),
        (lambda: DQN(epsilon=Linear(2, 0, over=5)), "epsilon: should be less than or equal to 1"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(InputError, match=message):
        build()
