import itertools

import pytest

from purerl import DQN, RunError, envs, evaluate
from tests.helpers import KEY, Counter


def evaluated(env, episodes):
    agent = DQN(widths=[])
    return evaluate(agent, agent.init(KEY, env.spec), env, KEY, episodes)


@pytest.mark.parametrize(("episodes", "expected"), [(5, [1, 1, 1, 30, 30]), (1, [1])])
def test_episodes_are_shared_out_in_advance_so_short_ones_are_not_favoured(episodes, expected):
    lengths = itertools.cycle([30, 1])  # the first goes to the sample that `make` inspects
    result = evaluated(envs.make(lambda: Counter(next(lengths)), 2), episodes)
    assert sorted(result.returns) == sorted(result.lengths) == expected
    assert result.summary()["episodes"] == episodes


@pytest.mark.parametrize("fault", ["reward", "observation"])
def test_a_nan_is_an_error_not_a_score(fault):
    with pytest.raises(RunError, match=f"{fault} in the evaluation"):
        evaluated(envs.make(Counter, options={"fault": fault}), 1)
