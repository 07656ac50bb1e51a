import numpy as np
import pytest

from purerl import InputError, check


def tabular(fault):
    def train(env, gamma):
        q, (obs, _) = np.zeros((2, 2)), env.reset(seed=0)
        env.action_space.seed(0)

        def row(obs):
            return (obs[..., 0] > 0).astype(int) * (fault != "blind")

        for _ in range(3000):
            after, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
            end = {"no mask": False, "limit": terminated or truncated}.get(fault, terminated)
            future = {"myopic": 0}.get(fault, gamma) * (not end) * q[row(after)].max()
            at = row(obs), 1 - action if fault == "other action" else action
            q[at] += 0.03 * (reward + future - q[at])
            obs = env.reset()[0] if terminated or truncated else after
        return lambda obs: q[row(obs)]

    return train


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        ("none", []),
        ("no mask", ["cannot-learn-value"]),
        ("blind", ["ignores-observation"]),
        ("myopic", ["wrong-discounting"]),
        ("other action", ["cannot-choose-action"]),
        ("limit", ["no-bootstrap-at-time-limit"]),
    ],
)
def test_the_first_ability_that_fails_is_named(fault, found):
    assert [finding.id for finding in check.agent(tabular(fault), raises=False).findings] == found


def test_a_training_function_that_does_not_fit_is_explained():
    with pytest.raises(InputError, match="has to take gamma"):
        check.agent(lambda env: None)
    with pytest.raises(InputError, match="should return a function"):
        check.agent(lambda env_id, gamma: None)
