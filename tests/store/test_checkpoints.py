import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purerl import DQN, InputError, Trainer, envs
from purerl.store import checkpoints, trees
from purerl.store.checkpoints import Best
from purerl.store.folder import RunFolder
from tests.helpers import KEY

AGENT = DQN(widths=[4], warmup=0, capacity=100, target_period=7)


@pytest.fixture
def folder():
    return RunFolder("run")


@pytest.fixture(scope="module")
def trainer():
    return Trainer(AGENT, envs.make("purerl/CartPole-v1", 3), loop="pipelined", lag=1)


def newest(folder):
    return checkpoints.open_newest(folder, lambda checkpoint: checkpoint)


@pytest.mark.long
def test_a_split_keeps_the_rollout_that_the_learner_has_not_yet_seen(folder, trainer, monkeypatch):
    monkeypatch.setattr(trees, "BLOCK_BYTES", 100)
    whole, _ = trainer.step(trainer.init(KEY), 60)
    checkpoints.save(folder, trainer.step(trainer.init(KEY), 20)[0], True, None, {})
    joined, _ = trainer.step(newest(folder).loop_state(trainer, KEY), 40)
    chex.assert_trees_all_equal((joined.train, joined.replay), (whole.train, whole.replay))


def test_two_are_kept_and_each_holds_the_best(folder, trainer):
    state = trainer.init(KEY)
    best = Best(state.train.replace(steps=jnp.int32(1)), 9.0)
    for steps in (1, 2, 3, 3):
        train = state.train.replace(steps=jnp.int32(steps))
        checkpoints.save(folder, state.replace(train=train), True, best, {})
    assert [path.name for path in checkpoints.paths(folder)] == ["0000000003-0002", "0000000003"]
    steps = [newest(folder).train_state(which, AGENT).steps for which in ("best", "latest")]
    assert (steps, newest(folder).best(AGENT).score) == ([1, 3], 9.0)


def test_checkpoints_that_cannot_be_used_say_why(folder, trainer):
    with pytest.raises(InputError, match="no checkpoint yet"):
        newest(folder)
    path = checkpoints.save(folder, trainer.init(KEY), True, None, {})
    with pytest.raises(InputError, match=r"does not fit this agent.*\(4, 2\).*\(5, 2\)"):
        newest(folder).train_state("best", AGENT.replace(widths=[5]))
    next(path.glob("state/params*kernel/0*")).unlink()
    with pytest.raises(InputError, match=r"damaged: state/params.* is missing"):
        newest(folder).train_state("best", AGENT)


def test_a_replay_buffer_is_restored_in_place_and_its_empty_part_takes_no_room(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(trees, "BLOCK_BYTES", 1 << 16)
    rows = np.zeros((1000, 4096), np.uint8)
    rows[:90] = np.random.default_rng(0).integers(256, size=(90, 4096))
    trees.write_replay(tmp_path / "replay", jnp.array(rows))
    assert (tmp_path / "replay/replay.npy").stat().st_blocks * 512 < rows.size / 4
    np.testing.assert_array_equal(np.load(tmp_path / "replay/replay.npy"), rows)
    empty = jax.block_until_ready(jnp.ones_like(rows))
    address = empty.unsafe_buffer_pointer()
    restored = trees.read_replay(tmp_path / "replay", empty)
    assert restored.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(restored, rows)
