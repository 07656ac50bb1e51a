import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl import PQN
from tests.helpers import KEY, SPEC, rollout_of


class Signed(nn.Module):
    """Action 1 is worth the observation, and action 0 its negative."""

    def __call__(self, obs):
        return obs * jnp.array([-1, 1])


@pytest.mark.parametrize(("end", "final"), [("last", 2), ("terminal", 0)])
def test_targets_mix_the_best_value_with_the_next_return_and_never_cross_an_end(end, final):
    agent, rollout = (
        PQN(network=Signed(), gamma=0.5, lam=0.25),
        rollout_of([1, 1, 0, 8, 8], **{end: [2]}),
    )
    state = agent.init(KEY, SPEC)
    extras = jax.vmap(lambda obs: agent.act(state, obs, KEY)[2])(rollout.timesteps.obs[:-1])
    batch = agent.batch(state, rollout._replace(extras=extras))
    second, fifth = 1 + final / 2, 8 + 5 / 2
    expected = [
        1 + (0.75 * 1 + 0.25 * second) / 2,
        second,
        8 + (0.75 * 4 + 0.25 * fifth) / 2,
        fifth,
    ]
    np.testing.assert_allclose(batch.target[batch.valid], expected, rtol=1e-6)


def test_it_has_normalised_layers_and_no_replay_or_target():
    state = jax.eval_shape(lambda: PQN().init(KEY, SPEC))
    assert sorted(state.params["params"]["torso"]) == [
        "Dense_0",
        "Dense_1",
        "LayerNorm_0",
        "LayerNorm_1",
    ]
    assert (state.copies, PQN().init_replay(state, 1)) == ((), None)
