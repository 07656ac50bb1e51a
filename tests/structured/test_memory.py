import jax
import numpy as np
import onnxruntime
import pytest

import purerl
from purerl import InputError
from purerl.replay import Replay
from purerl.replay.sequences import sample_sequences
from tests.helpers import KEY, SPEC, rollout_of, tiny

SMALL = {"widths": [4], "warmup": 32, "capacity": 64, "batch_size": 8, "memory_size": 3}
SMALL |= {"sequence_length": 4, "burn_in": 2}


@pytest.mark.long
def test_sequences_have_the_transitions_that_single_draws_have():
    replay = Replay.create(SPEC, 16, 1).add(rollout_of(range(12), last=[5]))
    replay = replay.add(rollout_of(range(12, 22), terminal=[17], start=12))
    batch, later = sample_sequences(replay, KEY, 64, 2, 4, 3, 0.5)
    valid, row = np.array(batch.valid), np.array(batch.obs[:, 0])
    assert (batch.history.obs[later] == batch.next_obs)[valid].all()
    assert set(row[valid]) == set(range(8, 22)) - {17}  # the oldest two are only ever burnt in
    # None runs on from the newest step to the oldest.
    first = np.tile(batch.history.obs[:64, 0], 4)
    assert (row == first + 2 + np.repeat(np.arange(4), 64))[valid].all()


@pytest.mark.parametrize("kind", [purerl.DQN, purerl.SAC])
@pytest.mark.long
def test_training_sees_the_features_that_acting_saw(kind):
    agent = kind(**SMALL, cell="lstm", learning_rate=0.0, normalize_obs=False, n_step=1)
    trainer = purerl.Trainer(agent, purerl.envs.make("purerl/Recall-v0", 1, options={"delay": 6}))
    state, _ = trainer.step(trainer.init(KEY), rounds=12)
    agent, train, replay = trainer.agent, state.train, state.replay
    memory, acted = agent.init_memory(train.spec, 1), []
    for row in range(int(replay.head) + 1):
        _, features, memory = agent._recall(train, replay.frame[row], memory)
        memory = agent.init_memory(train.spec, 1) if replay.last[row, 0] else memory
        acted.append(features[0])
    batch = agent.replace(batch_size=128).sample(train, replay, KEY)
    valid = np.array(batch.valid)
    for later, features in enumerate((batch.obs, batch.next_obs)):
        wanted = np.array(acted)[batch.indices[valid] + later]
        assert np.allclose(features[valid], wanted, atol=1e-5)


@pytest.mark.long
def test_only_the_critics_train_sacs_encoder():
    class Actor(purerl.SAC):
        abstract = True

        def critic_loss(self, params, state, batch, next_action, bonus):
            return 0.0, batch.reward

    for kind, moves in ((purerl.SAC, True), (Actor, False)):
        trainer = purerl.Trainer(kind(**SMALL, cell="gru"), purerl.envs.make("Pendulum-v1", 2))
        before = (state := trainer.init(KEY)).train.params["memory"]["params"]
        after = trainer.step(state, rounds=12)[0].train.params["memory"]["params"]
        assert jax.tree.all(jax.tree.map(np.array_equal, before, after)) != moves


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_a_run_with_memory_resumes_exactly_and_is_exported(algorithm):
    keys = {"algorithm": algorithm, "agent": SMALL | {"cell": "gru", "learning_rate": 1e-2}}
    keys |= {"steps": 96, "log_every": 48}
    whole = tiny("purerl/Recall-v0", **keys)
    half = tiny("purerl/Recall-v0", callbacks=lambda row: row["steps"] >= 48, **keys)
    resumed = purerl.resume(half.path, steps=95, progress=False)
    assert jax.tree.all(jax.tree.map(np.array_equal, resumed.state.params, whole.state.params))
    obs = np.array([[1, 0]], np.float32)
    action, memory = purerl.load(whole.export("policy.npz")).act_with_memory(obs)
    session = onnxruntime.InferenceSession(whole.export("policy.onnx"))
    found = session.run(["action", "next_memory_0"], {"obs": obs, "memory_0": 0 * np.array(memory)})
    assert found[0] == action
    assert np.allclose(found[1], memory, atol=1e-5)
    assert whole.values(obs, memory).ravel()[0] != whole.values(obs).ravel()[0]


def test_ppo_with_a_cell_is_recurrent_ppo():
    states = [agent.init(KEY, SPEC) for agent in (purerl.PPO(cell="gru"), purerl.RecurrentPPO())]
    assert jax.tree.all(jax.tree.map(np.array_equal, *states))


def test_what_a_cell_cannot_do_is_refused():
    for kind, settings in ((purerl.DQN, {"prioritized": True}), (purerl.CrossQ, {})):
        with pytest.raises(InputError, match="cell"):
            kind(cell="gru", **settings)
    with pytest.raises(InputError, match=r"agent\.cell is not set"):
        tiny("purerl/Recall-v0", algorithm="dqn", agent={"burn_in": 9})


@pytest.mark.long
def test_dqn_recalls_a_cue_from_before_its_sequences():
    keys = {"env": "purerl/Recall-v0", "steps": 20_000, "progress": False}
    assert purerl.train("dqn", agent={"cell": "gru"}, **keys).summary["return_mean"] == 1
