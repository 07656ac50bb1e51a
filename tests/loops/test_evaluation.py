import itertools

import jax
import pytest

from purerl import DQN, InputError, RunError, envs, evaluate
from tests.counters import Counter
from tests.helpers import KEY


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


def test_under_jit_and_vmap_it_plays_the_same_episodes():
    env, agent = envs.make("purerl/CartPole-v1", 3), DQN(widths=[], eval_epsilon=0.5)
    state, keys = agent.init(KEY, env.spec), jax.random.split(KEY)

    def play(key):
        result = evaluate(agent, state, env, key, 7)
        return result, result.summary()["return_mean"]

    together, means = jax.jit(jax.vmap(play))(keys)
    for key, returns, lengths, mean in zip(keys, *together, means, strict=True):
        alone, wanted = play(key)
        assert returns.tolist() == lengths.tolist() == alone.returns.tolist()
        assert mean == pytest.approx(wanted)
    with pytest.raises(InputError, match="needs an in-JAX environment"):
        jax.eval_shape(lambda: evaluated(envs.make(Counter), 1))
