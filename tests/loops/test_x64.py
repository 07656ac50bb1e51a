"""With `jax_enable_x64`, every agent trains, and its state keeps its types."""

import chex
import jax
import pytest

from purerl import Trainer, evaluate
from tests.agents.small import each_agent, env_for
from tests.helpers import KEY


@pytest.mark.long
@each_agent
@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("loop", ["fused", "pipelined"])
def test_an_agent_trains(agent, loop):
    with jax.enable_x64():
        trainer = Trainer(agent, env_for(agent), loop=loop)
        state, metrics = trainer.step(first := trainer.init(KEY), 4)
        trainer.check(state)
        assert metrics["updates"] > 0
        chex.assert_trees_all_equal_dtypes(state.train, first.train)
        assert len(evaluate(agent, state.train, trainer.env, KEY, 2).returns) == 2
