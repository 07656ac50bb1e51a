import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purerl
from purerl import InputError, Trainer, envs
from purerl.envs import goals
from purerl.envs.spaces import spec_from_spaces, unpack
from purerl.schedules import Linear
from tests.helpers import KEY, play, tiny
from tests.tasks import Line


def sampled(env, length=30, **settings):
    """A batch from a replay that has wrapped around, and that replay's episodes from each row."""
    kind = purerl.DQN if env.spec.discrete else purerl.SAC
    agent = kind(
        widths=[],
        gamma=0.5,
        batch_size=500,
        capacity=length * 3,
        rollout_length=length,
        hindsight=True,
        **settings,
    )
    trainer = Trainer(agent, env)
    state = trainer.init(KEY)
    replay = state.replay
    for _ in range(2):
        state, rollout = trainer.collect(state)
        replay = agent.store(state.train, replay, rollout)
    batch, replay = jax.device_get((jax.jit(agent.sample)(state.train, replay, KEY), replay))

    def rest(index):
        row, column = divmod(index, 2)
        rows = [row]
        while not (replay.last[rows[-1], column] or rows[-1] == replay.head):
            rows.append((rows[-1] + 1) % len(replay.last))
        return unpack(env.spec, replay.frame[rows, column])

    return batch, list(map(rest, batch.indices))


@pytest.mark.parametrize(("setting", "n_step"), [(1, 1), (Linear(3, 5, over=10**6), 3)])
def test_a_made_over_row_is_what_the_environment_would_have_given(setting, n_step):
    env = envs.make("purerl/BitFlip-v0", 2, options={"bits": 4})
    batch, episodes = sampled(env, n_step=setting, hindsight_share=1)
    now, later = unpack(env.spec, batch.obs), unpack(env.spec, batch.next_obs)
    np.testing.assert_array_equal(now["desired_goal"], later["desired_goal"])
    for i, episode in enumerate(episodes):
        achieved = episode["achieved_goal"]
        steps = 1 + (achieved[1:] == now["desired_goal"][i]).all(axis=-1).tolist().index(True)
        used = min(steps, n_step)
        assert batch.reward[i] == -sum(0.5**t for t in range(min(steps - 1, n_step)))
        assert batch.discount[i] == (0.5**n_step if steps > n_step else 0)
        assert (now["achieved_goal"][i] == achieved[0]).all()
        assert (later["achieved_goal"][i] == achieved[used]).all()


@pytest.mark.parametrize("batches", [True, False])
def test_goals_are_drawn_evenly_from_the_rest_of_the_episode(batches):
    env = envs.make(functools.partial(Line, batches), 2)
    batch, episodes = sampled(env)
    later = unpack(env.spec, batch.next_obs)
    places = []
    for goal, episode in zip(later["desired_goal"], episodes, strict=True):
        if goal != episode["desired_goal"][0]:
            ahead = episode["achieved_goal"][1:, 0].tolist()
            places.append((ahead.index(goal[0]) + 0.5) / len(ahead))
    assert (len(places) / 500, np.mean(places)) == pytest.approx((0.8, 0.5), abs=0.05)
    wanted = Line().compute_reward(later["achieved_goal"], later["desired_goal"], {})
    np.testing.assert_array_equal(batch.reward, wanted)
    assert (batch.discount == 0.5).all()


@pytest.mark.long
def test_the_final_goal_of_a_long_episode():
    env = envs.make("purerl/BitFlip-v0", 2, options={"bits": 150})
    batch, episodes = sampled(env, 140, hindsight_goal="final", hindsight_share=1)
    assert max(len(episode["achieved_goal"]) for episode in episodes) > 64
    finals = [episode["achieved_goal"][-1] for episode in episodes]
    np.testing.assert_array_equal(unpack(env.spec, batch.obs)["desired_goal"], finals)


@pytest.mark.parametrize("name", ["FetchReach-v4", "FetchReachDense-v4"])
def test_fetchs_rewards_are_envpools(name):
    def reach(timestep):
        obs = unpack(env.spec, timestep.obs)
        return np.pad(5 * (obs["desired_goal"] - obs["achieved_goal"]), ((0, 0), (0, 1)))

    steps = play(env := envs.make(name, 2), 20, reach)
    obs = unpack(env.spec, steps.obs[1:].reshape(40, -1))
    rewards, _ = env.spec.goals(obs["achieved_goal"], obs["desired_goal"])
    np.testing.assert_allclose(rewards, steps.reward[1:].ravel(), atol=1e-5)
    assert steps.info["is_success"][[1, -1]].tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    "keys",
    [
        {"env": "CartPole-v1"},
        {
            "env": "purerl/BitFlip-v0",
            "wrappers": [{"gymnasium.wrappers:ClipReward": {"max_reward": 0}}],
        },
    ],
)
def test_it_is_refused_without_goals(keys):
    with pytest.raises(InputError, match=r"agent\.hindsight: needs observations with an achieved"):
        tiny(algorithm="dqn", agent={"hindsight": True}, **keys)


SAC = {"hindsight": True, "widths": [4], "warmup": 10, "batch_size": 8, "capacity": 200}


class Corridor(gymnasium.Env):
    """Walk to the goal. Action 3 crashes. Its `compute_reward` takes one goal at a time."""

    box = gymnasium.spaces.Box(-9, 9, (1,))
    observation_space = gymnasium.spaces.Dict(achieved_goal=box, desired_goal=box)
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, goal_ends=False, bonus=0):
        self.goal_ends, self.bonus = goal_ends, bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.goal = np.float32(self.np_random.choice(3, (2, 1), replace=False))
        return {"achieved_goal": self.x, "desired_goal": self.goal}, {}

    def step(self, action):
        self.x = self.x if action == 3 else np.float32(np.clip(self.x + action - 1, 0, 2))
        reached = self.compute_reward(self.x, self.goal, {})
        reward = (1 + self.bonus) * reached - 50 * (action == 3)
        ends = bool(action == 3 or (self.goal_ends and reached))
        return {"achieved_goal": self.x, "desired_goal": self.goal}, reward, ends, False, {}

    def compute_reward(self, achieved, desired, info):
        assert achieved.shape == (1,)
        return float(achieved[0] == desired[0]) - info.get("penalty", 0.0)


@pytest.mark.long
@pytest.mark.parametrize("goal_ends", [False, True])
def test_relabelled_rows_keep_a_penalty_and_end_as_the_task_does(goal_ends):
    settings = {"n_step": 1, "rollout_length": 200, "batch_size": 500, "hindsight_share": 1}
    agent = purerl.DQN(hindsight=True, widths=[], **settings)
    trainer = purerl.Trainer(agent, envs.make(functools.partial(Corridor, goal_ends), 2))
    state, rollout = trainer.collect(trainer.init(KEY))
    batch = agent.sample(state.train, agent.store(state.train, state.replay, rollout), KEY)
    reached, crashed = batch.next_obs[:, 0] == batch.next_obs[:, 1], batch.action == 3
    assert (reached & ~crashed).any()
    np.testing.assert_allclose(batch.reward, reached - 50.0 * crashed)
    np.testing.assert_array_equal(batch.discount == 0, crashed | (reached & goal_ends))


def test_a_reward_for_the_goal_that_compute_reward_lacks_is_refused():
    env = functools.partial(Corridor, bonus=500)
    with pytest.raises(InputError, match="the difference depends on the goal"):
        tiny(env, purerl.Run, "dqn", agent=SAC)


@pytest.mark.long
def test_a_run_with_hindsight_resumes_and_exports():
    first = tiny("tests.tasks:OwnLine-v0", algorithm="sac", agent=SAC, out="run").summary
    run = purerl.resume("run", steps=100, progress=False)
    assert run.summary["updates"] > first["updates"] > 0
    assert 0 <= purerl.load(run.export("p.npz")).evaluate(2)["success_rate"] <= 1


@pytest.mark.long
def test_it_solves_the_bits_that_dqn_alone_does_not():
    def success(hindsight):
        keys = {"env_options.bits": 12, "steps": 40_000, "agent.hindsight": hindsight}
        return purerl.train("dqn-bitflip", progress=False, **keys).summary["success_rate"]

    assert success(False) < 0.5 < 0.9 < success(True)


class Near(Line):
    """Its `reset` derives the reward's threshold from `precision`. `spread` only places goals."""

    precision, spread, ends_within = 5, 1.0, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.within, self.goal = 1 / self.precision, self.spread * self.goal
        return self._see(), {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.abs(achieved_goal - desired_goal)[..., 0] > self.within)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return np.abs(achieved_goal - desired_goal)[..., 0] < self.ends_within


class NearInJax(envs.Task):
    box = gymnasium.spaces.Box(-9, 9, (1,))
    spec = spec_from_spaces("Near", gymnasium.spaces.Dict(achieved_goal=box, desired_goal=box), box)
    max_episode_steps, precision, spread = 6, 5, 1.0

    def start(self, key):
        return jnp.zeros(1), self.spread * jax.random.normal(key, (1,))

    def observe(self, state):
        return {"achieved_goal": state[0], "desired_goal": state[1]}

    def advance(self, state, action, key):
        state = state[0] + action / 9, state[1]
        return state, self.compute_reward(*state, {}), False

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (jnp.abs(achieved_goal - desired_goal)[0] > 1 / self.precision)


@pytest.mark.parametrize("task", [Near, NearInJax()], ids=["gymnasium", "jax"])
@pytest.mark.long
def test_relabelled_rewards_are_those_of_the_parameters(task):
    env = envs.make(task, 2, parameters={"precision": 2})
    batch, _ = sampled(env, n_step=1)
    later = unpack(env.spec, batch.next_obs)
    distance = np.abs(later["achieved_goal"] - later["desired_goal"])[:, 0]
    assert ((distance > 0.2) & (distance < 0.5)).any()
    np.testing.assert_array_equal(batch.reward, -1.0 * (distance > 0.5))


def test_fetchs_relabelled_rewards_have_its_threshold():
    env = envs.make("FetchReach-v4", parameters={"distance_threshold": 0.5})
    assert env.spec.goals(np.zeros((2, 3)), np.eye(2, 3) * [[0.4], [0.6]])[0].tolist() == [0, -1]


@pytest.mark.parametrize(
    ("task", "first", "harmless", "harmful"),
    [
        (Near, {"precision": 100, "spread": 1}, {"spread": 0.01}, {"precision": 105}),
        (Near, {"ends_within": 0, "spread": 1}, {"spread": 2}, {"ends_within": 0.1}),
        (NearInJax(), {"precision": 2, "spread": 1}, {"spread": 2}, {"precision": 3}),
        (
            "FetchReach-v4",
            {"distance_threshold": 0.1, "target_range": 0.1},
            {"target_range": 0.2},
            {"distance_threshold": 0.2},
        ),
    ],
)
def test_only_a_change_to_what_goals_pay_is_refused(task, first, harmless, harmful):
    env, agent = envs.make(task, parameters=first), purerl.SAC(hindsight=True)
    goals.refuse_other_rewards(agent, env, first | harmless)
    goals.refuse_other_rewards(purerl.SAC(), env, harmful)
    with pytest.raises(InputError, match="one reward for a goal"):
        purerl.Trainer(agent, env).set_env_parameters(None, **harmful)


def test_a_curriculum_over_the_reward_is_refused_at_the_start():
    levels = {"levels": [{"precision": 2}, {"precision": 9}], "at_least": 0}
    with pytest.raises(InputError, match=r"level 1.*one reward for a goal"):
        tiny(Near, purerl.Run, "sac", agent=SAC, curriculum=levels)


@pytest.mark.long
def test_a_run_with_hindsight_moves_its_goals_but_not_its_threshold():
    def tighten(metrics, controls):
        if metrics["level"] == 1:
            controls.set_env(precision=9)

    levels = {"levels": [{"spread": 0.5}, {"spread": 1}], "metric": "steps", "at_least": 1}
    keys = {"curriculum": levels, "env_parameters": {"precision": 2}, "log_every": 10}
    with pytest.raises(InputError, match="one reward for a goal"):
        tiny(Near, algorithm="sac", agent=SAC, out="run", callbacks=tighten, **keys)
    summary = purerl.resume("run", env=Near, progress=False).summary
    assert [summary[key] for key in ("level", "env_spread", "env_precision")] == [1, 1, 2]
