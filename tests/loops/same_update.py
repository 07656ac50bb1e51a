"""A program for each host: learning on 4 devices against one device, on the same data."""

import json
import sys

import jax
import numpy as np

from purerl import DQN, PPO, Batch, Trainer, envs
from purerl.loops.devices import ROLLOUT
from purerl.loops.sharded import Sharded
from purerl.training.hosts import connect

ROWS = []


class Watched(PPO):
    def loss(self, params, state, batch):
        ROWS.append(len(batch.obs))
        return super().loss(params, state, batch)


def learn_on_each(agent, num_envs, max_episode_steps=None):
    """The first train state, the rollout, and what learning from it on 4 devices gives."""
    env = envs.make("purerl/CartPole-v1", num_envs, max_episode_steps=max_episode_steps)
    trainer = Trainer(agent, env, devices=4)
    devices = trainer.devices
    state, rollout = trainer.collect(trainer.init(jax.random.key(0)))
    arguments = Sharded(agent, devices.mesh), state.train, state.replay, rollout, state.actor.key
    program = jax.jit(Sharded.learn).lower(*arguments).compile()
    after = program(*arguments)[0]
    copies = [[s.data for s in leaf.addressable_shards] for leaf in jax.tree.leaves(after)]
    assert all(np.array_equal(each[0], copy) for each in copies for copy in each)
    assert rollout.action.sharding.spec == ROLLOUT.action
    return *devices.gather((state.train, rollout, after)), program.cost_analysis()["flops"]


def gap(ours, theirs):
    pairs = zip(*map(jax.tree.leaves, jax.device_get((ours, theirs))), strict=True)
    return max(float(np.abs(a - b).max()) for a, b in pairs)


def ppo():
    """One minibatch, so shuffles play no part. Episodes end, so devices have unequal counts."""
    normalized = {"normalize_obs": True, "normalize_rewards": True, "optimizer": "sgd"}
    agent = Watched(rollout_length=32, epochs=1, learning_rate=0.1, **normalized)
    before, rollout, after, flops = learn_on_each(agent, 8)
    rows, valid = ROWS[-1], np.asarray(rollout.transitions().valid).reshape(32, 4, 2).sum((0, 2))
    arguments = agent, before, agent.init_replay(before, 8), rollout, jax.random.key(1)
    alone = jax.jit(Watched.learn).lower(*arguments).compile()
    return {
        "gap": gap(after, alone(*arguments)[0]),
        "moved": gap(after.params, before.params),
        "rows": [rows, ROWS[-1]],
        "work": flops / alone.cost_analysis()["flops"],
        "valid": valid.tolist(),
    }


def dqn():
    """Each device's replay holds one transition, so sampling plays no part."""
    once = {"warmup": 0, "batch_size": 4, "updates_per_step": 0.25, "capacity": 40}
    agent = DQN(prioritized=True, optimizer="sgd", learning_rate=0.1, widths=[8], **once)
    before, rollout, after, _ = learn_on_each(agent, 4)
    steps = jax.tree.map(lambda rows: rows[0], rollout.transitions())
    batch = Batch(steps.obs, steps.action, steps.reward, 0.99 * steps.discount, steps.next_obs)
    return {
        "gap": gap(after, jax.jit(agent.update)(before, batch)[0]),
        "moved": gap(after.params, before.params),
    }


if __name__ == "__main__":
    if len(sys.argv) > 1:
        connect(sys.argv[2], int(sys.argv[4]), int(sys.argv[6]))
    print(json.dumps({"ppo": ppo(), "dqn": dqn()}))
