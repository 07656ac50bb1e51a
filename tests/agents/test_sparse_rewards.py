"""The exploration bonus, goal shaping and cell codes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purerl
from purerl import A2C, DQN, PPO, PQN, SAC, Batch, InputError, SimbaV2, Trainer, envs
from purerl.networks import CellMLP
from purerl.novelty import VisitCounts
from purerl.replay.hindsight import goal_distance
from purerl.types import Part, columns
from tests.helpers import KEY, SPEC, plain, rollout_of
from tests.tasks import Line


def test_novelty_is_one_over_the_root_of_the_visits_to_like_observations_less_its_mean():
    obs = np.float32([[0, 0]] * 9 + [[3, -2]] * 4 + [[-5, 7], [9, 9]])
    visits, novelty = VisitCounts.create((2,)).visit(obs, np.arange(15) < 14)
    first = np.array([1 / 3] * 9 + [1 / 2] * 4 + [1])
    np.testing.assert_allclose(novelty, [*(first - first.mean()), 0], atol=1e-6)
    again, second = visits.visit(obs[:14], np.ones(14, bool))[1], first / 2**0.5
    np.testing.assert_allclose(again, second - (first + second).mean() / 2, atol=1e-6)


@pytest.mark.long
def test_the_replay_buffer_keeps_the_bonus_of_every_step_across_rollouts():
    agent = plain(DQN)(exploration_bonus=0.5, warmup=99, capacity=9, widths=[])
    state = agent.init(KEY, SPEC)
    state = state.replace(visits=state.visits.visit(np.zeros((99, 1)), np.ones(99, bool))[0])
    replay = agent.init_replay(state, 1)
    for start in (0, 2):
        state, replay, _ = agent.learn(state, replay, rollout_of([1, 1], start=start), KEY)
    rewards = replay.get(np.arange(4), gamma=1.0).reward
    assert ((rewards > 1.1) & (rewards < 1.5)).all()


def test_a_bonus_is_refused_if_a_users_init_leaves_out_the_counts():
    class Own(DQN):
        abstract = True

        def init(self, key, spec):
            return super().init(key, spec).replace(visits=None)

    with pytest.raises(purerl.InputError, match="exploration_bonus: has no effect"):
        Trainer(Own(exploration_bonus=1.0), envs.make("purerl/CartPole-v1"))


@pytest.mark.long
@pytest.mark.parametrize("kind", [A2C, PQN, DQN])
def test_a_loop_and_a_script_count_each_step_once_and_scores_have_no_bonus(kind):
    env = envs.make("MountainCar-v0", 4, max_episode_steps=3)
    trainer = Trainer(kind(exploration_bonus=1.0, widths=[4]), env)
    start = trainer.init(KEY)
    _, rollout = trainer.collect(start)
    own = jax.jit(trainer.agent.learn)(start.train, start.replay, rollout, KEY)[0]
    state, metrics = trainer.step(start)
    steps = rollout.transitions().valid.sum()
    assert own.visits.counts.sum() == state.train.visits.counts.sum() == steps
    assert metrics["return_mean"] == -3


class Corridor(envs.Task):
    """Only the far end pays, and a random walk gets there in under one of 100,000 episodes."""

    spec, max_episode_steps = SPEC, 36

    def start(self, key):
        return jnp.zeros(1)

    def observe(self, place):
        return place

    def advance(self, place, action, key):
        place = jnp.maximum(place + 2 * action - 1, 0)
        return place, 1.0 * (place[0] == 30), place[0] == 30


@pytest.mark.long
def test_the_bonus_finds_a_reward_that_ppo_alone_does_not_and_is_not_exported():
    keys = {"env": Corridor(), "steps": 100_000, "progress": False, "doctor": False}
    keys["eval"] = {"every": 0, "final_episodes": 1}
    alone = purerl.train(PPO(widths=[8]), **keys)
    bonus = purerl.schedules.Linear(0.05, 0, over=0.7, unit="run")
    curious = purerl.train(PPO(widths=[8], exploration_bonus=bonus), **keys)
    assert (alone.history.episodes["return"].max(), curious.summary["return_mean"]) == (0, 1)
    assert purerl.load(curious.export("policy.npz"), env=keys["env"]).state.visits is None


@pytest.mark.long
def test_goal_shaping_adds_the_fall_of_a_potential_over_n_steps_after_relabelling():
    settings = {"hindsight": True, "n_step": 3, "warmup": 999, "widths": [4], "rollout_length": 30}
    trainer = Trainer(DQN(**settings), envs.make("purerl/BitFlip-v0", 4, options={"bits": 4}))
    state, _ = trainer.step(trainer.init(KEY))
    agents = trainer.agent, trainer.agent.replace(goal_shaping=2.0)
    bare, shaped = (agent.sample(state.train, state.replay, KEY) for agent in agents)
    before, after = (np.sqrt(np.abs(x[:, :4] - x[:, 4:]).sum(1)) for x in (bare.obs, bare.next_obs))
    np.testing.assert_allclose(goal_distance(state.train.spec, bare.obs), before)
    wanted = bare.reward + 2 * (before - bare.discount * after)
    np.testing.assert_allclose(shaped.reward, wanted, atol=1e-5)
    with pytest.raises(InputError, match=r"agent\.goal_shaping: needs observations with"):
        Trainer(DQN(goal_shaping=1.0), envs.make("purerl/CartPole-v1"))


def test_the_bonus_for_motion_is_in_proportion_up_to_a_25th_of_the_goals_spread():
    spec = envs.make(Line).spec
    obs = np.zeros((4, 3), np.float32)
    obs[:, columns(spec.layout, "achieved_goal")] = [[-50], [50], [-50], [50]]
    batch = Batch(obs, obs[:, :1], np.ones(4), np.ones(4), obs + np.c_[[0, -1, 2, 30]])
    agent = plain(SAC)(goal_motion_bonus=3.0, widths=[])
    assert agent._shaped(agent.init(KEY, spec), batch).reward.tolist() == [1, 2.5, 4, 4]
    with pytest.raises(InputError, match="goal_motion_bonus: adds rewards that the support"):
        SimbaV2(goal_motion_bonus=3.0, atoms=11).check(spec, 1)


def test_cells_are_one_hot_and_no_other_value_is_lost():
    parts = Part(("grid",), (5,)), Part(("room",), (), choices=(2,), first=(0,))
    obs = np.float32([[0, 14, 15, -1, 0.5, 1, 0]])
    features = CellMLP((), parts=parts).apply({}, obs)[0]
    wanted = np.zeros((5, 16))
    wanted[[0, 1], [0, 14]], wanted[2:, 15] = 1, [15, -1, 0.5]
    np.testing.assert_array_equal(features, [*wanted.ravel(), 1, 0])


def test_cells_are_never_normalised():
    assert not PPO(torso="cells").for_task(SPEC).normalize_obs
    with pytest.raises(InputError, match="cells needs whole numbers"):
        Trainer(PPO(torso="cells", normalize_obs=True), envs.make("purerl/CartPole-v1"))
