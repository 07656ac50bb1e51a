import json
import shutil

import chex
import jax.numpy as jnp
import pytest

from purerl import DQN, InputError, Trainer, envs
from purerl.store import checkpoints
from purerl.store.folder import RunFolder
from tests.helpers import KEY, SPEC

AGENT = DQN(widths=[4], warmup=0, capacity=100, target_period=7)


@pytest.fixture
def folder():
    return RunFolder("run")


def test_a_run_split_by_saving_and_loading_has_identical_parameters(folder):
    trainer = Trainer(AGENT, envs.make("purerl/CartPole-v1", 3))
    whole, _ = trainer.step(trainer.init(KEY), 40)
    half, _ = trainer.step(trainer.init(KEY), 20)
    checkpoints.save(folder, half.train, None)
    loaded = checkpoints.restore(checkpoints.find(folder, "latest"), AGENT)
    chex.assert_trees_all_equal(trainer.step(half.replace(train=loaded), 20)[0].train, whole.train)


def test_the_latest_and_the_best_are_kept(folder):
    state = AGENT.init(KEY, SPEC)
    for steps, score in [(1, 5.0), (2, 9.0), (3, 9.0), (4, -1.0), (5, None)]:
        checkpoints.save(folder, state.replace(steps=jnp.int32(steps)), score)
    assert sorted(int(path.name) for path in folder.checkpoints.iterdir()) == [3, 5]
    assert [checkpoints.find(folder, which).steps for which in ("best", "latest")] == [3, 5]


def test_checkpoints_that_cannot_be_used_say_why(folder):
    with pytest.raises(InputError, match="no checkpoint yet"):
        checkpoints.find(folder, "best")
    checkpoints.save(folder, AGENT.init(KEY, SPEC), None)
    checkpoint = checkpoints.find(folder, "best")
    with pytest.raises(InputError, match=r"does not fit this agent.*\(4, 2\).*\(5, 2\)"):
        checkpoints.restore(checkpoint, AGENT.replace(widths=[5]))
    shutil.rmtree(checkpoint.path / "state")
    with pytest.raises(InputError, match="damaged"):
        checkpoints.restore(checkpoint, AGENT)
    (checkpoint.path / "meta.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="format 99"):
        checkpoints.find(folder, "best")
